"""Checks who may reach a workspace's ports, and removes the platform's tokens from what the guest sees."""

from contextlib import closing
from urllib.parse import unquote

from aiohttp import hdrs, web
from multidict import CIMultiDict

from sandyard.gateway.agent import Agent
from sandyard.gateway.errors import RefusalError
from sandyard.gateway.ports import code_interpreter
from sandyard.gateway.ports.cookies import split_cookies
from sandyard.gateway.routing import ID_HEADER, PORT_HEADER, RELAYED_HEADER, origin_form, preview_prefix, target_of_host
from sandyard.gateway.tokens import ACCESS_TOKEN, bearer_token, token_matches
from sandyard.guest.protocol import DATA, AgentError, ReadFile
from sandyard.spec.runtime.settings import PlatformSettings
from sandyard.store.workspaces.model import Workspace

TRAFFIC_TOKEN = "e2b-traffic-access-token"  # as a header, a query parameter or a cookie
PREVIEW_TOKEN = "x-daytona-preview-token"  # the same token, as Daytona's header
_TOKEN_PARAMETERS = (TRAFFIC_TOKEN, "DAYTONA_SANDBOX_AUTH_KEY")
# Where E2B's SDK looks for the MCP endpoint, and for its token.
MCP_PORT = 50005
MCP_TOKEN_FILE = "/etc/mcp-gateway/.token"


def has_port_access(request: web.Request, workspace: Workspace, port: int, settings: PlatformSettings) -> bool:
    """Return whether the port is public, or the request carries the workspace's traffic token.

    A port that is named in the path shares its web origin with others, so it takes the token in a header only.
    """
    in_headers = [request.headers.get(name) for name in (TRAFFIC_TOKEN, PREVIEW_TOKEN)]
    if preview_prefix(request):
        return any(token_matches(token, workspace.traffic_token) for token in in_headers)
    offered = (*in_headers, _token_in_query(request), *_own_cookies(request, workspace))
    return _is_public(workspace, port, settings) or any(
        token_matches(token, workspace.traffic_token) for token in offered
    )


def port_refusal(port: int) -> RefusalError:
    """Return the 401 for a port, which says how to authenticate."""
    if port == MCP_PORT:
        return RefusalError("unauthenticated", "send what get_mcp_token() gives, as `Authorization: Bearer TOKEN`")
    return RefusalError(
        "unauthenticated",
        f"send this workspace's traffic_access_token in the {TRAFFIC_TOKEN} or {PREVIEW_TOKEN} header, "
        f"or open this address once with ?{TRAFFIC_TOKEN}=TOKEN",
    )


async def check_mcp_access(request: web.Request, agent: Agent) -> None:
    """Refuse a request unless its bearer token is the workspace's MCP token.

    The SDK generates that token and gives it only to the workspace, so it is read from there.
    """
    try:
        call, _ = await agent.open(ReadFile(MCP_TOKEN_FILE, "root"))
        with closing(call):
            kind, token = await call.receive()
    except AgentError as error:
        if error.code == "unavailable":
            raise
        raise port_refusal(MCP_PORT) from None
    if kind != DATA or not token_matches(bearer_token(request), token.decode(errors="replace").strip()):
        raise port_refusal(MCP_PORT)


def browser_sign_in(request: web.Request, workspace: Workspace) -> web.Response | None:
    """Return a redirect that moves the traffic token from a page's URL into a cookie, or None if there is no need.

    The page's scripts could read the URL. They cannot read the cookie, which is for that one host name.
    """
    token = _token_in_query(request)
    is_page = request.method == hdrs.METH_GET and "text/html" in request.headers.get(hdrs.ACCEPT, "")
    if not (is_page and target_of_host(request.host) and token_matches(token, workspace.traffic_token)):
        return None
    # With two slashes it would lead to another site.
    location = "/" + path_for_guest(request).lstrip("/\\")
    response = web.Response(status=303, headers={hdrs.LOCATION: location, hdrs.CACHE_CONTROL: "no-store"})
    secure = request.headers.get(hdrs.X_FORWARDED_PROTO) == "https"
    response.set_cookie(TRAFFIC_TOKEN, token, httponly=True, samesite="Lax", secure=secure)
    return response


def path_for_guest(request: web.Request) -> str:
    """Return the request's path and query without the traffic token, and without the part that names the port."""
    path, mark, query = origin_form(request).removeprefix(preview_prefix(request)).partition("?")
    path = path or "/"
    kept = [pair for pair in query.split("&") if unquote(pair.partition("=")[0]) not in _TOKEN_PARAMETERS]
    return path + mark + "&".join(kept) if kept else path


def headers_for_guest(request: web.Request, workspace: Workspace, port: int) -> CIMultiDict[str]:
    """Return the request's headers without the platform's tokens and routing headers, and with any masked Host."""
    headers = request.headers.copy()
    for name in (TRAFFIC_TOKEN, PREVIEW_TOKEN, ID_HEADER, PORT_HEADER, RELAYED_HEADER, hdrs.COOKIE):
        headers.popall(name, None)
    # The guest's own server may use a header of this name.
    if any(token_matches(token, workspace.token) for token in headers.getall(ACCESS_TOKEN, [])):
        del headers[ACCESS_TOKEN]
    if kept := [cookie for cookie in split_cookies(request) if cookie.partition("=")[0].strip() != TRAFFIC_TOKEN]:
        headers[hdrs.COOKIE] = "; ".join(kept)
    if host := workspace.network.host_for(port):
        headers[hdrs.HOST], headers[hdrs.X_FORWARDED_HOST] = host, request.host
    return headers


def cookies_to_check(request: web.Request, workspace: Workspace) -> list[str]:
    """Return the cookies that another workspace could have set, which is all but the right traffic token."""
    own = f"{TRAFFIC_TOKEN}={workspace.traffic_token}"
    return [cookie for cookie in split_cookies(request) if cookie and not token_matches(cookie, own)]


def _token_in_query(request: web.Request) -> str:
    return next((request.query[name] for name in _TOKEN_PARAMETERS if name in request.query), "")


def _is_public(workspace: Workspace, port: int, settings: PlatformSettings) -> bool:
    """Return whether a port needs no token.

    For a port that image.yaml lists, its `auth` decides, unless `allow_public_traffic=False` closes every port. For any
    other, the workspace's network options decide.
    """
    image = settings.images.get(workspace.image)
    if access := image.spec.ports.get(port) if image else None:
        return access.auth == "none" and workspace.network.allow_public_traffic
    # These two run whatever they are sent, and their clients always have a token.
    return workspace.network.public_ports and port not in (MCP_PORT, code_interpreter.PORT)


def _own_cookies(request: web.Request, workspace: Workspace) -> list[str]:
    """Return the traffic tokens in a request's cookies, unless it comes from a page outside this workspace.

    To a browser all workspaces are one site, so it sends the cookie with another workspace's requests too.
    """
    if origin := request.headers.get(hdrs.ORIGIN):
        origin_target = target_of_host(origin.partition("://")[2])
        if not origin_target or origin_target.workspace_id != workspace.id:
            return []
    # There can be several, if another workspace's page has set one of this name for the parent domain.
    cookies = (cookie.partition("=") for cookie in split_cookies(request))
    return [value.strip('"') for name, _, value in cookies if name == TRAFFIC_TOKEN]
