"""Finds which workspace and port a request is for."""

import re
from typing import NamedTuple

from aiohttp import web

from sandyard.gateway.errors import invalid
from sandyard.spec.runtime.daytona import PREVIEW_PATH, TOOLBOX_PATH
from sandyard.spec.runtime.envd import ENVD_PORT

ID_HEADER = "E2b-Sandbox-Id"
PORT_HEADER = "E2b-Sandbox-Port"
# Each gateway that relays a request adds this header. One that sends "1" may strip Domain from the reply's cookies.
RELAYED_HEADER, RELAY_VERSION = "Sandyard-Relayed", "2"

_ID = r"[a-z0-9]{1,40}"
_HOST = re.compile(rf"([0-9]{{1,5}})-({_ID})\.")
_TOOLBOX = re.compile(rf"{TOOLBOX_PATH}/(?P<signature>[0-9a-f]{{64}})/(?P<id>{_ID})(?P<rest>/.*)")
_PREVIEW = re.compile(rf"{PREVIEW_PATH}/(?P<id>{_ID})/(?P<port>[0-9]{{1,5}})(?=/|$)")
TOOLBOX = 0  # in place of a port: Daytona's toolbox


class Target(NamedTuple):
    """The workspace and the port that a request names."""

    workspace_id: str
    port: int


def target_of_host(host: str) -> Target | None:
    """Parse a host name of the form `<port>-<id>.<domain>`. Return None for any other."""
    match = _HOST.match(host.lower())
    return Target(match[2], int(match[1])) if match else None


def find_target(request: web.Request) -> Target | None:
    """Return the target that a request names in its headers, its host name or its path, or None if it names none.

    The headers come first, since a load balancer's own name can look like a workspace's.
    """
    by_host = target_of_host(request.host)
    workspace_id = request.headers.get(ID_HEADER, by_host and by_host.workspace_id)
    port = request.headers.get(PORT_HEADER, str(by_host.port if by_host else ENVD_PORT))
    if workspace_id is None:
        if toolbox := _TOOLBOX.fullmatch(request.rel_url.raw_path):
            return Target(toolbox["id"], TOOLBOX)
        if not (preview := _PREVIEW.match(request.rel_url.raw_path)):
            return None
        workspace_id, port = preview["id"], preview["port"]
    if not re.fullmatch(_ID, workspace_id):
        raise invalid(f"{ID_HEADER} must be up to 40 lower-case letters and digits")
    if not re.fullmatch(r"[0-9]{1,5}", port) or not 1 <= int(port) <= 65535:
        raise invalid("the port must be a number from 1 to 65535")
    return Target(workspace_id, int(port))


def toolbox_path(request: web.Request) -> tuple[str, str]:
    """Return the signature in the path of a request to the toolbox, and the path below the toolbox's address."""
    match = _TOOLBOX.fullmatch(request.rel_url.raw_path)
    return (match["signature"], match["rest"]) if match else ("", "")


def preview_prefix(request: web.Request) -> str:
    """Return the start of a request's path that names its workspace and port, or "" if it names them otherwise."""
    is_named_otherwise = ID_HEADER in request.headers or target_of_host(request.host)
    match = None if is_named_otherwise else _PREVIEW.match(request.rel_url.raw_path)
    return match[0] if match else ""


def origin_form(request: web.Request) -> str:
    """Return a request's path and query as the client wrote them, without a scheme or host."""
    return request.raw_path if request.raw_path.startswith("/") else request.rel_url.raw_path_qs
