"""Passes a known number of bytes from one socket to another with splice(2), which keeps them in the kernel."""

import asyncio
import fcntl
import os
import socket
from collections.abc import Callable
from contextlib import ExitStack, suppress

_PIPE_BYTES = 256 * 1024


class SourceLostError(ConnectionError):
    """A splicer's source has ended or failed. Any other error is the sink's."""


class Splicer:
    """A pipe from one socket to another, given by their descriptors. The caller must close it.

    Whatever else uses the sockets must leave the source unread and the sink unwritten meanwhile.
    """

    def __init__(self, source: int, sink: int) -> None:
        self._loop = asyncio.get_running_loop()
        with ExitStack() as opened:
            # The event loop will not watch a descriptor that belongs to a transport, so these are duplicates.
            self._source, self._sink = (opened.enter_context(_duplicate(each)) for each in (source, sink))
            self._read_end, self._write_end = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
            opened.callback(os.close, self._read_end)
            opened.callback(os.close, self._write_end)
            self._opened = opened.pop_all()
        with suppress(PermissionError):  # this user's pipes have reached their total size, and a small one will do
            fcntl.fcntl(self._write_end, fcntl.F_SETPIPE_SZ, _PIPE_BYTES)

    def close(self) -> None:
        self._opened.close()

    async def receive(self, most: int) -> bytes:
        """Read at least one byte from the source, without passing it on."""
        try:
            data = await self._loop.sock_recv(self._source, most)
        except OSError as error:
            raise SourceLostError(error) from error
        if not data:
            raise SourceLostError("the connection was closed")
        return data

    async def send(self, data: bytes) -> None:
        """Write bytes of the caller's own to the sink."""
        await self._loop.sock_sendall(self._sink, data)

    async def move(self, size: int) -> None:
        """Pass exactly `size` bytes from the source to the sink."""
        while size:
            in_pipe = await self._fill_pipe(size)
            size -= in_pipe
            while in_pipe:
                try:
                    in_pipe -= os.splice(self._read_end, self._sink.fileno(), in_pipe)
                except BlockingIOError:
                    await _until_ready(self._sink, self._loop.add_writer, self._loop.remove_writer)

    async def _fill_pipe(self, most: int) -> int:
        while True:
            try:
                moved = os.splice(self._source.fileno(), self._write_end, most)
            except BlockingIOError:
                await _until_ready(self._source, self._loop.add_reader, self._loop.remove_reader)
                continue
            except OSError as error:
                raise SourceLostError(error) from error
            if not moved:
                raise SourceLostError("the connection was closed")
            return moved


def _duplicate(descriptor: int) -> socket.socket:
    duplicate = socket.socket(fileno=os.dup(descriptor))
    duplicate.setblocking(False)
    return duplicate


async def _until_ready(
    stream: socket.socket, watch: Callable[[int, Callable[[], None]], object], unwatch: Callable[[int], object]
) -> None:
    is_ready = asyncio.Event()
    watch(stream.fileno(), is_ready.set)
    try:
        await is_ready.wait()
    finally:
        unwatch(stream.fileno())
