"""E2B's API. Its paths, request bodies and reply shapes are here.

`workspaces`, `checkpoints` and `templates/` have the routes, `requests` their bodies, and `replies` their answers.
"""
