"""MCP's messages and revisions.

Up to 2025-11-25 a client begins with a handshake, `initialize`. From 2026-07-28 the protocol is stateless: each request
names its revision and its client's capabilities in `_meta`, and over HTTP repeats its method and name in headers.
"""

import binascii
import json
import re
from collections.abc import Iterator
from email.message import Message
from typing import Any

Json = dict[str, Any]

STATELESS_VERSION = "2026-07-28"
HANDSHAKE_VERSIONS = ("2025-11-25", "2025-06-18", "2025-03-26", "2024-11-05")
VERSIONS = (STATELESS_VERSION, *HANDSHAKE_VERSIONS)
IDENTITY = {"name": "sandyard", "version": "1"}

INVALID_REQUEST, NO_SUCH_METHOD, INVALID_PARAMS, INTERNAL_ERROR = -32600, -32601, -32602, -32603
HEADER_MISMATCH, MISSING_CAPABILITY, UNSUPPORTED_VERSION = -32020, -32021, -32022
NO_SUCH_RESOURCE = -32002  # with a handshake. The stateless revision has INVALID_PARAMS for it.

VERSION_HEADER = "MCP-Protocol-Version"
# In a tool's schema, it asks clients to repeat an argument in a header.
HEADER_ANNOTATION = "x-mcp-header"

_RESERVED = "io.modelcontextprotocol/"
_VERSION, _CAPABILITIES = _RESERVED + "protocolVersion", _RESERVED + "clientCapabilities"
_CLIENT, _SERVER = _RESERVED + "clientInfo", _RESERVED + "serverInfo"
_NAMED_BY = {"tools/call": "name", "prompts/get": "name", "resources/read": "uri"}
_ENCODED = re.compile(r"=\?base64\?(.*)\?=")


class RpcError(Exception):
    """A JSON-RPC error. `error` is the object to send to the client."""

    def __init__(self, code: int, message: str, data: object = None) -> None:
        super().__init__(message)
        self.code = code
        self.error = {"code": code, "message": message, **({} if data is None else {"data": data})}


def rpc(**fields: object) -> Json:
    """Return a JSON-RPC message with these fields."""
    return {"jsonrpc": "2.0", **fields}


def is_stateless(request: Json, headers: Message) -> bool:
    """Return whether a request claims a revision that has no handshake."""
    has_newer_header = headers.get(VERSION_HEADER, HANDSHAKE_VERSIONS[0]) not in HANDSHAKE_VERSIONS
    return request["method"] != "initialize" and (has_newer_header or _VERSION in _meta_of(request.get("params")))


def check_stateless(request: Json, headers: Message) -> None:
    """Raise unless a request has all that the stateless revision demands, and headers that agree with it."""
    meta = _meta_of(request.get("params"))
    if not isinstance(meta.get(_VERSION), str) or not isinstance(meta.get(_CAPABILITIES), dict):
        raise RpcError(INVALID_PARAMS, f"params._meta needs {_VERSION} and {_CAPABILITIES}")
    for name, value in _repeated_in_headers(request).items():
        if [_decoded(each) for each in headers.get_all(name, [])] != [value]:
            raise RpcError(HEADER_MISMATCH, f"the header {name} must be sent once, and agree with the body")
    if meta[_VERSION] != STATELESS_VERSION:
        versions = {"supported": VERSIONS, "requested": meta[_VERSION]}
        raise RpcError(UNSUPPORTED_VERSION, "Unsupported protocol version", versions)


def stateless_result(method: str, result: Json) -> Json:
    """Return a result with the fields that the stateless revision adds. None may be cached: servers come and go."""
    is_cacheable = method.endswith(("/list", "/read", "/discover")) and result.get("resultType") != "input_required"
    hints = {"ttlMs": 0, "cacheScope": "private"} if is_cacheable else {}
    return {"resultType": "complete", **result, **hints, "_meta": _meta_of(result) | {_SERVER: IDENTITY}}


def stateless_params(params: Json) -> Json:
    """Return a request's parameters for a stateless server. A stateless client's own capabilities are passed on."""
    return params | {"_meta": {_CAPABILITIES: {}, _CLIENT: IDENTITY, **_meta_of(params), _VERSION: STATELESS_VERSION}}


def handshake_params(params: Json) -> Json:
    """Return a request's parameters for a server that had a handshake, which would refuse the newer `_meta`."""
    meta = {key: value for key, value in _meta_of(params).items() if not key.startswith(_RESERVED)}
    return {key: value for key, value in params.items() if key != "_meta"} | ({"_meta": meta} if meta else {})


def stateless_headers(request: Json, input_schema: object) -> dict[str, str]:
    """Return the HTTP headers of a stateless request. `input_schema` is that of the tool that it calls, if any."""
    repeated = _repeated_in_headers(request) | dict(_argument_headers(input_schema, request["params"].get("arguments")))
    return {name: _encoded(value) for name, value in repeated.items()}


def without_header_annotations(schema: object) -> object:
    """Return a tool's schema without its requests for headers, which only the tool's own server needs."""
    if not isinstance(schema, dict):
        return schema
    kept = {key: value for key, value in schema.items() if key != HEADER_ANNOTATION}
    if isinstance(properties := schema.get("properties"), dict):
        kept["properties"] = {name: without_header_annotations(each) for name, each in properties.items()}
    return kept


def _argument_headers(schema: object, value: object) -> Iterator[tuple[str, str]]:
    if not isinstance(schema, dict):
        return
    if HEADER_ANNOTATION in schema and isinstance(value, str | int):
        yield f"Mcp-Param-{schema[HEADER_ANNOTATION]}", value if isinstance(value, str) else json.dumps(value)
    if isinstance(value, dict) and isinstance(properties := schema.get("properties"), dict):
        for name in properties.keys() & value.keys():
            yield from _argument_headers(properties[name], value[name])


def _repeated_in_headers(request: Json) -> dict[str, str]:
    method, params = str(request["method"]), request["params"]
    name = {"Mcp-Name": str(params.get(_NAMED_BY[method]))} if method in _NAMED_BY else {}
    return {VERSION_HEADER: params["_meta"][_VERSION], "Mcp-Method": method, **name}


def _meta_of(holder: object) -> Json:
    return meta if isinstance(holder, dict) and isinstance(meta := holder.get("_meta"), dict) else {}


def _encoded(value: str) -> str:
    if value.isascii() and value.isprintable() and value == value.strip() and not _ENCODED.fullmatch(value):
        return value
    return f"=?base64?{binascii.b2a_base64(value.encode(), newline=False).decode()}?="


def _decoded(header: str) -> str | None:
    try:
        match = _ENCODED.fullmatch(header)
        return binascii.a2b_base64(match[1], strict_mode=True).decode() if match else header
    except ValueError:
        return None
