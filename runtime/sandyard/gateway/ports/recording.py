"""Records requests to a workspace's ports, and MCP tool calls, in its trace. No body, header or query is kept."""

import json
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import aiohttp
from aiohttp import hdrs, web

from sandyard.gateway.operations.tracing import Fields, TraceRecorder, describe_error
from sandyard.gateway.ports.access import MCP_PORT
from sandyard.spec.units import KIB
from sandyard.store.traces.events import MCP_CALL, PORT

MAX_READ_BODY = 256 * KIB  # of an MCP request, to find the tool's name
_MAX_TEXT = 512


class RecordedRequest:
    """One request to a port. It learns the status, and an MCP request's body, from the session that forwards it."""

    def __init__(self, request: web.Request, port: int) -> None:
        self._request = request
        self._is_mcp = port == MCP_PORT and request.method == hdrs.METH_POST
        self._body = bytearray()
        self._fields: Fields = {"port": port, "method": request.method[:_MAX_TEXT]}
        self._fields["path"] = request.rel_url.raw_path[:_MAX_TEXT]
        if request.headers.get(hdrs.UPGRADE, "").lower() == "websocket":
            self._fields["websocket"] = True
        self.observer = aiohttp.TraceConfig()
        self.observer.on_request_end.append(self._on_reply)
        if self._is_mcp:
            self.observer.on_request_chunk_sent.append(self._on_chunk)

    def note_status(self, status: int) -> None:
        self._fields["status"] = status

    @contextmanager
    def in_trace(self, trace: TraceRecorder) -> Iterator[None]:
        """Record the request when the block ends. A client that leaves once it has a reply is no error."""
        began = time.monotonic()
        try:
            yield
        except BaseException as error:
            if "status" not in self._fields or isinstance(error, Exception):
                self._fields["error"] = describe_error(error)
            raise
        finally:
            self._fields["seconds"] = round(time.monotonic() - began, 6)
            if (tool := self._tool() if self._is_mcp else None) is None:
                trace.emit(PORT, self._fields)
            else:
                trace.emit(MCP_CALL, {"tool": tool[:_MAX_TEXT], **self._fields})

    async def _on_reply(self, _session: object, _context: object, end: aiohttp.TraceRequestEndParams) -> None:
        self.note_status(end.response.status)

    async def _on_chunk(self, _session: object, _context: object, sent: aiohttp.TraceRequestChunkSentParams) -> None:
        self._body += sent.chunk[: MAX_READ_BODY - len(self._body)]

    def _tool(self) -> str | None:
        """Return the name of the tool that the request calls, if it calls one.

        Where the body is too long to read, the headers say, which clients send from MCP's 2026 revision on.
        """
        with suppress(ValueError, RecursionError, LookupError, TypeError):
            message = json.loads(self._body)
            return str(message["params"]["name"]) if message["method"] == "tools/call" else None
        headers = self._request.headers
        return headers.get("Mcp-Name") if headers.get("Mcp-Method") == "tools/call" else None
