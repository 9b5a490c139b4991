"""Keeps all that a workspace serves out of every web origin but its own.

A request that names its workspace in headers or in its path may arrive under any name, and without TLS that is the name
of the API and the console. So a browser must not run the reply as that origin's page, cache it for that origin's URL,
or let it change that origin's settings.
"""

from aiohttp import hdrs, web

from sandyard.gateway.errors import RefusalError
from sandyard.gateway.routing import ID_HEADER, PORT_HEADER, target_of_host

# A page still runs, but in an origin of its own that has no storage.
_SANDBOX = "sandbox allow-scripts allow-forms allow-modals allow-popups allow-downloads"
_ADDED = {"Content-Security-Policy": _SANDBOX, hdrs.VARY: f"{ID_HEADER}, {PORT_HEADER}"}
# These outlast the reply, and apply to its whole origin.
_ORIGIN_WIDE = ("Alt-Svc", "Clear-Site-Data", "NEL", "Report-To", "Service-Worker-Allowed", "Strict-Transport-Security")


def refuse_foreign_service_worker(request: web.Request) -> None:
    """Refuse a service worker under a name that is not its workspace's. It would see that origin's later requests."""
    if "Service-Worker" in request.headers and not _is_own_origin(request):
        raise RefusalError("permission_denied", "a service worker needs its workspace's own name, <port>-<id>.<domain>")


async def isolate_foreign_reply(request: web.Request, response: web.StreamResponse) -> None:
    """Edit the headers of any reply under a name that is not its workspace's, just before it is sent."""
    if _is_own_origin(request):
        return
    for name in _ORIGIN_WIDE:
        response.headers.popall(name, None)
    for name, value in _ADDED.items():  # a browser obeys these as well as the server's own
        if value not in response.headers.getall(name, []):  # a relayed reply has them already
            response.headers.add(name, value)


def _is_own_origin(request: web.Request) -> bool:
    """Return whether a request's host name is a workspace's, and its headers name no other."""
    target = target_of_host(request.host)
    named = {ID_HEADER: target.workspace_id, PORT_HEADER: str(target.port)} if target else {}
    return bool(named) and all(request.headers.get(name, value) == value for name, value in named.items())
