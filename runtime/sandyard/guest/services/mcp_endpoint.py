"""The workspace's one MCP endpoint: streamable HTTP without sessions, on loopback. The gateway checks the token."""

import json
import queue
import signal
import socket
import sys
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

from sandyard.guest.services import mcp_catalog
from sandyard.guest.services.mcp_choice import READY_PATH, read_choice, read_servers
from sandyard.guest.services.mcp_protocol import (
    INTERNAL_ERROR,
    INVALID_REQUEST,
    MISSING_CAPABILITY,
    NO_SUCH_METHOD,
    Json,
    RpcError,
    check_stateless,
    is_stateless,
    rpc,
)
from sandyard.guest.services.mcp_servers import MAX_MESSAGE, CommandServer, RemoteServer, Server

PATH = "/mcp"
# A load balancer closes a connection that stays silent.
_KEEP_ALIVE_SECONDS = 15
_STATELESS_STATUSES = {NO_SUCH_METHOD: 404, MISSING_CAPABILITY: 400}


class Endpoint(ThreadingHTTPServer):
    """The HTTP server that answers MCP requests from the image's servers."""

    request_queue_size = 128

    def __init__(self, folder: str, port: int) -> None:
        super().__init__(("127.0.0.1", port), _Handler)
        self._folder = folder
        declared: dict[str, Any] = read_servers(folder)
        self.commands = [CommandServer(name, each["argv"]) for name, each in declared.items() if "argv" in each]
        self._remotes = [RemoteServer(name, each["url"]) for name, each in declared.items() if "url" in each]

    def server_bind(self) -> None:
        # HTTPServer's own would look the address up in DNS.
        self.socket.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        self.socket.bind(self.server_address)

    def answer(self, request: Json, stateless: bool) -> Json:
        """Return the JSON-RPC response to one request."""
        try:
            chosen = read_choice(self._folder)
            servers: list[Server] = [*self.commands, *self._remotes]
            servers = [server for server in servers if server.name in chosen or not chosen]
            answer = mcp_catalog.answer_stateless if stateless else mcp_catalog.answer_with_handshake
            result = answer(servers, str(request["method"]), dict(request.get("params") or {}))
            return rpc(id=request["id"], result=result)
        except RpcError as error:
            return rpc(id=request["id"], error=error.error)
        except Exception as error:
            return rpc(id=request["id"], error=RpcError(INTERNAL_ERROR, repr(error)).error)


class _Handler(BaseHTTPRequestHandler):
    server: Endpoint
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self) -> None:
        if self.path != READY_PATH:
            return self._refuse(405 if self._is_mcp() else 404, f"POST to {PATH}")
        try:
            for server in self.server.commands:
                server.capabilities()
        except RpcError as error:
            return self._refuse(503, str(error))
        return self._reply(200, {})

    def do_DELETE(self) -> None:
        self._refuse(405, "there are no sessions")

    def do_POST(self) -> None:
        if not self._is_mcp():
            return self._refuse(404, f"POST to {PATH}")
        try:
            message = json.loads(self._body())
        except (ValueError, RecursionError):
            message = None
        if not isinstance(message, dict):
            return self._refuse(400, f"expected one JSON-RPC message of at most {MAX_MESSAGE} bytes")
        if "method" not in message or "id" not in message:
            return self._reply(202, None)
        if stateless := is_stateless(message, self.headers):
            try:
                check_stateless(message, self.headers)
            except RpcError as error:
                return self._reply(400, rpc(id=message["id"], error=error.error))
        return self._answer(message, stateless)

    def log_message(self, format: str, *args: Any) -> None:
        """Log nothing, since requests are in the trace."""

    def _is_mcp(self) -> bool:
        return self.path.partition("?")[0].rstrip("/") == PATH

    def _body(self) -> bytes:
        if "chunked" not in self.headers.get("Transfer-Encoding", "").lower():
            return self._read(int(self.headers.get("Content-Length", "0")), MAX_MESSAGE)
        body = bytearray()
        while size := int(self.rfile.readline(100).partition(b";")[0], 16):
            body += self._read(size, MAX_MESSAGE - len(body))
            self.rfile.readline(2)
        self.rfile.readline(2)
        return bytes(body)

    def _read(self, size: int, most: int) -> bytes:
        if not 0 <= size <= most:
            raise ValueError(size)
        return self.rfile.read(size)

    def _answer(self, request: Json, stateless: bool) -> None:
        answers = queue.SimpleQueue[Json]()
        threading.Thread(target=lambda: answers.put(self.server.answer(request, stateless)), daemon=True).start()
        can_stream = "text/event-stream" in self.headers.get("Accept", "")
        with suppress(queue.Empty):
            answer = answers.get(timeout=_KEEP_ALIVE_SECONDS if can_stream else None)
            status = _STATELESS_STATUSES.get(answer.get("error", {}).get("code"), 200) if stateless else 200
            return self._reply(status, answer)
        self._begin(200, {"Content-Type": "text/event-stream", "Connection": "close"})
        while True:
            try:
                self.wfile.write(b"data: %s\n\n" % json.dumps(answers.get(timeout=_KEEP_ALIVE_SECONDS)).encode())
                return None
            except queue.Empty:
                self.wfile.write(b": working\n\n")

    def _refuse(self, status: int, reason: str) -> None:
        self._reply(status, rpc(id=None, error=RpcError(INVALID_REQUEST, reason).error), Connection="close")

    def _reply(self, status: int, message: Json | None, **headers: str) -> None:
        body = b"" if message is None else json.dumps(message).encode()
        self._begin(status, {"Content-Type": "application/json", "Content-Length": str(len(body)), **headers})
        self.wfile.write(body)

    def _begin(self, status: int, headers: dict[str, str]) -> None:
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()


def serve(folder: str, port: str) -> None:
    """Run the endpoint until SIGTERM, then stop the servers that it started."""
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    with Endpoint(folder, int(port)) as endpoint:
        try:
            while True:
                endpoint.handle_request()  # unlike `serve_forever`, it sleeps until there is one
        finally:
            for server in endpoint.commands:
                server.close()
