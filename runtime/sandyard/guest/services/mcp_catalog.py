"""Presents several MCP servers as one. Tools and prompts are named `<server>-<name>`, and resources keep their URIs."""

import sys
from collections.abc import Callable, Iterator, Sequence

from sandyard.guest.services.mcp_protocol import (
    HANDSHAKE_VERSIONS,
    IDENTITY,
    INTERNAL_ERROR,
    INVALID_PARAMS,
    NO_SUCH_METHOD,
    NO_SUCH_RESOURCE,
    VERSIONS,
    Json,
    RpcError,
    stateless_result,
    without_header_annotations,
)
from sandyard.guest.services.mcp_servers import Server

# The capability that each needs, and the key of its items.
_LISTS = {
    "tools/list": ("tools", "tools"),
    "prompts/list": ("prompts", "prompts"),
    "resources/list": ("resources", "resources"),
    "resources/templates/list": ("resources", "resourceTemplates"),
}
_CAPABILITIES: Json = {"tools": {}, "prompts": {}, "resources": {}}


def answer_stateless(servers: Sequence[Server], method: str, params: Json) -> Json:
    """Return the result of a request in the stateless revision."""
    if method == "server/discover":
        return stateless_result(method, {"supportedVersions": VERSIONS, "capabilities": _CAPABILITIES})
    try:
        return stateless_result(method, _from_servers(servers, method, params))
    except RpcError as error:
        if error.code == NO_SUCH_RESOURCE:
            raise RpcError(INVALID_PARAMS, str(error), error.error.get("data")) from None
        raise


def answer_with_handshake(servers: Sequence[Server], method: str, params: Json) -> Json:
    """Return the result of a request in one of the revisions that begin with `initialize`."""
    if method == "initialize":
        asked = params.get("protocolVersion")
        version = asked if asked in HANDSHAKE_VERSIONS else HANDSHAKE_VERSIONS[0]
        return {"protocolVersion": version, "capabilities": _CAPABILITIES, "serverInfo": IDENTITY}
    if method == "ping":
        return {}
    result = _from_servers(servers, method, params)
    if result.get("resultType", "complete") != "complete":
        raise RpcError(INTERNAL_ERROR, f"the server needs more input, which takes a client of revision {VERSIONS[0]}")
    return result


def _from_servers(servers: Sequence[Server], method: str, params: Json) -> Json:
    """Return the result of one request, from the server or servers that it concerns."""
    if method in _LISTS:
        lists = _from_each(servers, lambda server: list(_items(server, method)))
        return {_LISTS[method][1]: [item for items in lists for item in items]}
    if method in ("tools/call", "prompts/get"):
        return _by_name(servers, method, params)
    if method == "resources/read":
        return next(_from_each(servers, lambda server: [server.request(method, params)]), [{"contents": []}])[0]
    raise RpcError(NO_SUCH_METHOD, f"{method[:100]} is not offered")


def _from_each(servers: Sequence[Server], ask: Callable[[Server], list[Json]]) -> Iterator[list[Json]]:
    """Yield each server's answer, and skip the servers that fail. Raise only if all of them do."""
    errors = []
    for server in servers:
        try:
            yield ask(server)
        except RpcError as error:
            print(f"{server.name}: {error}", file=sys.stderr, flush=True)
            errors.append(error)
    if errors and len(errors) == len(servers):
        raise errors[0]


def _items(server: Server, method: str) -> Iterator[Json]:
    capability, key = _LISTS[method]
    if capability not in server.capabilities():
        return
    for item in server.items(method, key):
        if "inputSchema" in item:
            item["inputSchema"] = without_header_annotations(item["inputSchema"])
        yield item if capability == "resources" else {**item, "name": f"{server.name}-{item['name']}"}


def _by_name(servers: Sequence[Server], method: str, params: Json) -> Json:
    """Send a tool call or a prompt request to the server that its name begins with."""
    name = str(params.get("name"))
    candidates = [server for server in servers if name.startswith(f"{server.name}-")]
    if len(candidates) > 1:  # as for db-admin-drop, with servers db and db-admin
        listing = f"{method.partition('/')[0]}/list"
        candidates = [each for each in candidates if any(item["name"] == name for item in _items(each, listing))]
    if not candidates:
        known = ", ".join(server.name for server in servers)
        raise RpcError(INVALID_PARAMS, f"no server has {name[:100]!r}; names begin with their server's: {known}")
    return candidates[0].request(method, {**params, "name": name.removeprefix(f"{candidates[0].name}-")})
