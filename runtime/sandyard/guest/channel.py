"""Sends and receives the guest protocol's frames over a blocking socket."""

import socket
import time

from sandyard.guest import protocol
from sandyard.guest.protocol import Message


class Channel:
    """One end of a connection between a host and an agent, with an optional deadline for the whole exchange.

    It never reads ahead, so the socket can be handed on after any frame.
    """

    def __init__(self, connection: socket.socket, deadline: float | None = None) -> None:
        self.socket = connection
        self._deadline = deadline

    def send_bytes(self, data: bytes | memoryview) -> None:
        self._limit_wait()
        self.socket.sendall(data)

    def send_message(self, message: Message) -> None:
        self.send_bytes(protocol.message_frame(message))

    def receive(self) -> tuple[int, bytes]:
        kind, length = protocol.parse_header(self._receive_exactly(protocol.HEADER.size))
        return kind, self._receive_exactly(length)

    def receive_message(self) -> Message:
        return protocol.parse_message(*self.receive())

    def receive_line(self) -> bytes:
        line = b""
        while not line.endswith(b"\n") and len(line) < protocol.LONGEST_HANDSHAKE:
            line += self._receive_exactly(1)
        return line

    def _receive_exactly(self, size: int) -> bytes:
        parts = []
        while size:
            self._limit_wait()
            part = self.socket.recv(size)
            if not part:
                raise ConnectionResetError("the connection was closed")
            parts.append(part)
            size -= len(part)
        return b"".join(parts)

    def _limit_wait(self) -> None:
        if self._deadline is not None:
            remaining = self._deadline - time.monotonic()
            if remaining <= 0:
                raise TimeoutError("timed out")
            self.socket.settimeout(remaining)
