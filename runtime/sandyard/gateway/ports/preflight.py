"""Answers browsers' CORS preflights for a workspace's ports.

A preflight carries no token, so it must neither reach nor wake the guest. Allowing it only lets the real request be
sent: that still needs its token, and the app's own answer decides whether the page may read it.
"""

from aiohttp import hdrs, web

from sandyard.gateway.errors import invalid
from sandyard.gateway.routing import Target, target_of_host

_REPEATED = {
    hdrs.ORIGIN: hdrs.ACCESS_CONTROL_ALLOW_ORIGIN,
    hdrs.ACCESS_CONTROL_REQUEST_METHOD: hdrs.ACCESS_CONTROL_ALLOW_METHODS,
    hdrs.ACCESS_CONTROL_REQUEST_HEADERS: hdrs.ACCESS_CONTROL_ALLOW_HEADERS,
}


def answer_preflight(request: web.Request, target: Target) -> web.Response | None:
    """Return the answer to a preflight, or None for any other request."""
    asked = {name: request.headers[name] for name in _REPEATED if name in request.headers}
    if request.method != hdrs.METH_OPTIONS or not {hdrs.ORIGIN, hdrs.ACCESS_CONTROL_REQUEST_METHOD} <= asked.keys():
        return None
    if not all(value.isascii() and value.isprintable() for value in asked.values()):
        raise invalid("a preflight's origin, method and header names must be printable ASCII")
    response = web.Response(status=204, headers={_REPEATED[name]: value for name, value in asked.items()})
    response.headers[hdrs.VARY] = ", ".join(_REPEATED)
    response.headers[hdrs.ACCESS_CONTROL_MAX_AGE] = "7200"
    # To a browser all workspaces are one site, so it would send an app's cookies for another workspace's page.
    page = target_of_host(asked[hdrs.ORIGIN].partition("://")[2])
    if page is None or page.workspace_id == target.workspace_id:
        response.headers[hdrs.ACCESS_CONTROL_ALLOW_CREDENTIALS] = "true"
    return response


def answer_unnamed_preflight() -> web.Response:
    """Allow a request that will name its workspace in headers, which a preflight leaves out. It may have no cookies.

    This is how the console reaches a workspace through CloudFront.
    """
    headers = {**dict.fromkeys(_REPEATED.values(), "*"), hdrs.ACCESS_CONTROL_MAX_AGE: "7200"}
    return web.Response(status=204, headers=headers)
