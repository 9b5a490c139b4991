"""The asyncio client for a workspace's guest agent. Every failure is raised as an `AgentError`."""

import asyncio
import socket
from collections.abc import AsyncIterator, Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from sandyard.guest import client, protocol
from sandyard.guest.protocol import AgentError, Message
from sandyard.spec.units import MIB
from sandyard.splicing import SourceLostError, Splicer

ANSWER_SECONDS = 30
_RETRY_SECONDS = 0.01
_MAX_PARTS = 1024


class AgentCall:
    """One connection to an agent, which carries one request and its answers.

    It never reads ahead, so a slow reader slows the guest down, and the socket can be handed on after any frame.
    """

    def __init__(self, connection: socket.socket) -> None:
        self.socket = connection
        self._loop = asyncio.get_running_loop()
        self._parts: list[bytes] = []
        self._header: tuple[int, int] | None = None

    @classmethod
    async def connect(cls, socket_path: Path) -> "AgentCall":
        """Connect and complete the handshake, which shows that the agent is awake. The caller must close the call."""
        with _as_agent_error():
            call = cls(await _connect(socket_path))
        try:
            with _as_agent_error():
                await call._shake_hands()
        except BaseException:
            call.close()
            raise
        return call

    def close(self) -> None:
        self.socket.close()

    async def send(self, frame: bytes) -> None:
        with _as_agent_error():
            await self._loop.sock_sendall(self.socket, frame)

    async def receive(self) -> tuple[int, bytes]:
        """Return the next frame's kind and payload. Nothing is lost if this is cancelled."""
        kind, length = await self.peek()
        with _as_agent_error():
            payload = await self._receive_exactly(length)
        self._header = None
        return kind, payload

    async def peek(self) -> tuple[int, int]:
        """Return the next frame's kind and length, and leave its payload unread."""
        if self._header is None:
            await asyncio.sleep(0)  # a guest that never stops sending must not starve the event loop
            with _as_agent_error():
                self._header = protocol.parse_header(await self._receive_exactly(protocol.HEADER.size))
        return self._header

    async def splice(self, splicer: Splicer) -> None:
        """Pass the next frame's payload on through a splicer whose source is this call's socket."""
        _, length = await self.peek()
        try:
            await splicer.move(length)
        except SourceLostError as error:
            raise protocol.unanswered(error) from error
        self._header = None

    async def receive_message(self) -> Message:
        return protocol.parse_message(*await self.receive())

    def has_answered(self) -> bool:
        """Return whether the agent has sent something or hung up, without waiting or reading."""
        try:
            self.socket.recv(1, socket.MSG_PEEK)
        except OSError as error:
            return not isinstance(error, BlockingIOError)
        return True

    async def _shake_hands(self) -> None:
        await self.send(protocol.HANDSHAKE)
        line = b""
        while not line.endswith(b"\n") and len(line) < protocol.LONGEST_HANDSHAKE:
            line += await self._receive_exactly(1)
        if not line.startswith(b"OK "):
            raise protocol.garbled("handshake")

    async def _receive_exactly(self, size: int) -> bytes:
        missing = size - sum(map(len, self._parts))
        while missing:
            try:
                part = self.socket.recv(missing)
            except BlockingIOError:
                await self._until_readable()
                continue
            if not part:
                raise ConnectionResetError("the connection was closed")
            self._parts.append(part)
            missing -= len(part)
            if len(self._parts) > _MAX_PARTS:  # a byte at a time, each would cost a whole object
                self._parts = [b"".join(self._parts)]
        parts, self._parts = self._parts, []
        return b"".join(parts)

    async def _until_readable(self) -> None:
        """Wait for data without reading it. `loop.sock_recv` can lose what it has read when it is cancelled."""
        readable = asyncio.Event()
        descriptor = self.socket.fileno()
        self._loop.add_reader(descriptor, readable.set)
        try:
            await readable.wait()
        finally:
            self._loop.remove_reader(descriptor)


class Agent:
    """The client for one workspace's agent, for the length of one HTTP request.

    Its first call uses the connection that showed the workspace to be ready. Each later call opens a new one.
    """

    def __init__(self, socket_path: Path, connected: AgentCall) -> None:
        self._socket_path = socket_path
        self._connected: AgentCall | None = connected

    def close(self) -> None:
        if self._connected:
            self._connected.close()

    async def open(
        self, request: protocol.Request, timeout_seconds: float | None = ANSWER_SECONDS
    ) -> tuple[AgentCall, Message]:
        """Send a request, and return its call and its first answer. The caller must close the call."""
        frame = protocol.request_frame(request)
        with _as_agent_error():
            async with asyncio.timeout(timeout_seconds):
                call = self._connected or await AgentCall.connect(self._socket_path)
                self._connected = None
                try:
                    await call.send(frame)
                    return call, await call.receive_message()
                except BaseException:
                    call.close()
                    raise

    async def ask(self, request: protocol.Request, timeout_seconds: float | None = ANSWER_SECONDS) -> Message:
        """Send a request that has a single answer, and return that answer."""
        call, answer = await self.open(request, timeout_seconds)
        call.close()
        return answer

    async def answers(self, request: protocol.Request, max_bytes: int) -> AsyncIterator[Message]:
        """Send a request, and yield its answers until the empty one that ends them."""
        call, message = await self.open(request)
        remaining = max_bytes
        with closing(call):
            while message:
                yield message
                kind, payload = await call.receive()
                remaining -= len(payload)
                if remaining < 0:
                    raise AgentError("resource_exhausted", f"the answer is longer than {max_bytes // MIB} MiB")
                message = protocol.parse_message(kind, payload)


async def _connect(socket_path: Path) -> socket.socket:
    while True:
        try:
            return client.connect(socket_path, timeout=0)
        except BlockingIOError:  # a burst has filled the listener's backlog
            await asyncio.sleep(_RETRY_SECONDS)


@contextmanager
def _as_agent_error() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise protocol.unanswered(error) from error
