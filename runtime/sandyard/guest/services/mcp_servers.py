"""Clients for the two kinds of MCP server that an image can declare."""

import itertools
import json
import os
import queue
import signal
import subprocess
import threading
import urllib.error
import urllib.request
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import suppress
from http.client import HTTPException, HTTPResponse
from typing import IO

from sandyard.guest.services.mcp_protocol import (
    HANDSHAKE_VERSIONS,
    IDENTITY,
    INTERNAL_ERROR,
    NO_SUCH_METHOD,
    VERSION_HEADER,
    Json,
    RpcError,
    handshake_params,
    rpc,
    stateless_headers,
    stateless_params,
)

MAX_MESSAGE = 32 * 2**20
CALL_SECONDS = 3600
INITIALIZE_SECONDS = 120
_MAX_PAGES = 100


class _SessionLostError(Exception):
    """The server has forgotten the session. It did not process the message, which is safe to send again."""


class _UnreachableError(RpcError):
    """The server gave no answer of its own, so asking it in another revision would not help."""


class Server(ABC):
    """The client for one MCP server. It connects when it is first needed, and again after the server has gone."""

    def __init__(self, name: str) -> None:
        self.name = name
        self._ids = itertools.count(1)
        self._initialize_result: Json | None = None  # or a stateless server's answer to `server/discover`
        self._is_stateless = False
        self._connecting = threading.Lock()

    @abstractmethod
    def _open(self) -> None: ...

    @abstractmethod
    def _exchange(self, message: Json, timeout: float) -> Json:
        """Send a message. Return the answer if it is a request, and an empty object if it is a notification."""

    def capabilities(self) -> Json:
        """Return the server's capabilities, connecting to it first if need be."""
        with self._connecting:
            if self._initialize_result is None:
                self._open()
                self._connect()
            return dict((self._initialize_result or {}).get("capabilities") or {})

    def request(self, method: str, params: Json) -> Json:
        """Send a request, and return its result. Reconnect once if the session was lost."""
        for _ in range(2):
            try:
                self.capabilities()
                return self._ask(method, params, CALL_SECONDS)
            except _SessionLostError:
                self._initialize_result = None
        raise self._failure("keeps losing its session")

    def items(self, method: str, key: str) -> Iterator[Json]:
        """Yield the items on every page of one of the server's lists."""
        params: Json = {}
        for _ in range(_MAX_PAGES):
            page = self.request(method, params)
            yield from page.get(key) or []
            if not page.get("nextCursor"):
                return
            params = {"cursor": page["nextCursor"]}

    def _connect(self) -> None:
        """Shake hands, or else go stateless. In the other order an old server might hang, or end."""
        hello = {"protocolVersion": HANDSHAKE_VERSIONS[0], "capabilities": {}, "clientInfo": IDENTITY}
        self._is_stateless = False
        try:
            self._initialize_result = self._ask("initialize", hello, INITIALIZE_SECONDS)
        except _UnreachableError:
            raise
        except RpcError as refusal:
            self._is_stateless = True
            try:
                self._initialize_result = self._ask("server/discover", {}, INITIALIZE_SECONDS)
            except RpcError:
                raise refusal from None
        else:
            self._exchange(rpc(method="notifications/initialized"), INITIALIZE_SECONDS)

    def _ask(self, method: str, params: Json, timeout: float) -> Json:
        params = stateless_params(params) if self._is_stateless else handshake_params(params)
        answer = self._exchange(rpc(id=next(self._ids), method=method, params=params), timeout)
        if isinstance(error := answer.get("error"), dict):
            raise RpcError(error.get("code", INTERNAL_ERROR), str(error.get("message")), error.get("data"))
        if not isinstance(result := answer.get("result"), dict):
            raise self._failure("gave no answer")
        return result

    def _failure(self, what: str, kind: type[RpcError] = RpcError) -> RpcError:
        return kind(INTERNAL_ERROR, f"the MCP server {self.name} {what}")


class CommandServer(Server):
    """An MCP server that runs as a child process and speaks over stdio. One process serves every client."""

    def __init__(self, name: str, argv: Sequence[str]) -> None:
        super().__init__(name)
        self._argv = argv
        self._child: subprocess.Popen[bytes] | None = None
        self._waiting: dict[object, queue.SimpleQueue[Json]] = {}
        self._sending = threading.Lock()

    def close(self) -> None:
        if self._child and self._child.returncode is None:
            with suppress(ProcessLookupError):
                os.killpg(self._child.pid, signal.SIGKILL)

    def _open(self) -> None:
        self.close()
        self._waiting = {}
        self._child = subprocess.Popen(self._argv, stdin=subprocess.PIPE, stdout=subprocess.PIPE, process_group=0)
        threading.Thread(target=self._read, args=(self._child, self._waiting), daemon=True).start()

    def _exchange(self, message: Json, timeout: float) -> Json:
        waiting, answers = self._waiting, queue.SimpleQueue[Json]()
        waiting[message.get("id")] = answers
        try:
            self._send(message)
            return answers.get(timeout=timeout) if "id" in message else {}
        except queue.Empty:
            raise self._failure(f"did not answer in {timeout:g} s", _UnreachableError) from None
        except (OSError, ValueError):
            self._initialize_result = None
            raise self._failure("has ended; see the log of the mcp service", _UnreachableError) from None
        finally:
            waiting.pop(message.get("id"), None)

    def _send(self, message: Json) -> None:
        assert self._child
        assert self._child.stdin
        with self._sending:
            self._child.stdin.write(json.dumps(message).encode() + b"\n")
            self._child.stdin.flush()

    def _read(self, child: subprocess.Popen[bytes], waiting: dict[object, queue.SimpleQueue[Json]]) -> None:
        assert child.stdin
        assert child.stdout
        while (line := child.stdout.readline(MAX_MESSAGE)).endswith(b"\n"):
            # Servers and login shells print banners.
            with suppress(OSError, ValueError, TypeError, AttributeError):
                message = json.loads(line)
                if "method" not in message and (answers := waiting.get(message.get("id"))):
                    answers.put(message)
                elif "method" in message and "id" in message:
                    self._send(_answer_for_server(message))
        with suppress(OSError):
            os.killpg(child.pid, signal.SIGKILL)
        with suppress(OSError):
            child.stdin.close()
        if child is self._child:
            self._initialize_result = None
        cause = f"sent more than {MAX_MESSAGE} bytes at once" if len(line) == MAX_MESSAGE else "has ended"
        ended = self._failure(f"{cause} (status {child.wait()}); see the log of the mcp service")
        for answers in list(waiting.values()):
            answers.put({"error": ended.error})


def _answer_for_server(request: Json) -> Json:
    if request["method"] == "ping":
        return rpc(id=request["id"], result={})
    return rpc(id=request["id"], error={"code": NO_SUCH_METHOD, "message": "not passed on to clients"})


class RemoteServer(Server):
    """An MCP server at a URL. It is reached through the egress proxy, which adds its credential."""

    def __init__(self, name: str, url: str) -> None:
        super().__init__(name)
        self._url = url
        self._session: str | None = None
        self._input_schemas: dict[object, object] = {}

    def request(self, method: str, params: Json) -> Json:
        self.capabilities()
        if self._is_stateless and method == "tools/call":  # a tool's schema says which headers its call needs
            tools = self.items("tools/list", "tools")
            self._input_schemas = {tool.get("name"): tool.get("inputSchema") for tool in tools}
        return super().request(method, params)

    def _open(self) -> None:
        self._session = None

    def _exchange(self, message: Json, timeout: float) -> Json:
        headers = {"Content-Type": "application/json", "Accept": "application/json, text/event-stream"}
        if self._session:
            headers["Mcp-Session-Id"] = self._session
        if self._is_stateless:
            headers |= stateless_headers(message, self._input_schemas.get(message["params"].get("name")))
        elif self._initialize_result:
            headers[VERSION_HEADER] = str(self._initialize_result.get("protocolVersion"))
        request = urllib.request.Request(self._url, json.dumps(message).encode(), headers)
        try:
            # A new opener reads the trusted authorities again, which change with the host.
            with urllib.request.build_opener().open(request, timeout=timeout) as response:
                self._session = response.headers.get("Mcp-Session-Id", self._session)
                answers = (each for each in _messages(response) if "method" not in each)
                return next(answers, {}) if "id" in message else {}
        except urllib.error.HTTPError as error:
            if error.code == 404 and self._session and self._initialize_result:
                raise _SessionLostError from None
            body = error.read(MAX_MESSAGE)
            with suppress(ValueError, KeyError, TypeError):  # a stateless server sends some errors with 400 or 404
                if self._is_stateless and isinstance((answer := json.loads(body))["error"]["code"], int):
                    return dict(answer)
            raise self._failure(f"answered {error.code}: {body[:300].decode(errors='replace')}") from None
        except (OSError, HTTPException, ValueError) as error:
            raise self._failure(f"cannot be reached: {error}", _UnreachableError) from None


def _messages(response: HTTPResponse) -> Iterator[Json]:
    is_stream = response.headers.get_content_type() == "text/event-stream"
    for data in _events(response) if is_stream else [response.read(MAX_MESSAGE)]:
        if data.strip() and isinstance(message := json.loads(data), dict):
            yield message


def _events(stream: IO[bytes]) -> Iterator[bytes]:
    data = b""
    while len(data) < MAX_MESSAGE and (line := stream.readline(MAX_MESSAGE)):
        if line.startswith(b"data:"):
            data += line[5:]
        elif not line.strip():
            yield data
            data = b""
