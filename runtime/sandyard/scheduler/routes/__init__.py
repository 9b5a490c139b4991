"""The API's HTTP routes. Each protocol has a folder, `e2b/` or `daytona/`, and neither imports the other.

To add a route:

1. Describe its body in its folder's `requests.py`, and its reply in `replies.py`.
2. Add a method to a group (such as `e2b/workspaces.py`), and bind its path in the group's `register`.
3. In the method, first call `self.caller()`, which authenticates and applies the rate limit. Then call `placement`,
   `lifecycle` or the store, and return `reply(...)` or raise `ApiError`.

Bind a route that is sandyard's own with `self.publish`, which also describes it in `/openapi.json`.

For a new topic or another protocol, subclass `context.Routes` and list it in `api.ROUTE_GROUPS`.
"""
