"""Linux socket features that asyncio does not offer."""

import asyncio
import socket
import struct
from contextlib import suppress

_SO_ORIGINAL_DST = 80
TCP_KEEPALIVE_SECONDS = 60  # NAT gateways and Network Firewall forget a flow after 350


def tune(stream: socket.socket) -> socket.socket:
    """Set the options that every proxied socket needs, and return the socket."""
    stream.setblocking(False)
    stream.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    stream.setsockopt(socket.SOL_SOCKET, socket.SO_OOBINLINE, 1)  # so that what is checked is what is passed on
    stream.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    stream.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, TCP_KEEPALIVE_SECONDS)
    return stream


def original_destination(accepted: socket.socket) -> tuple[str, int]:
    """Return the address and port that the workspace dialled, before nftables redirected it here."""
    port, address = struct.unpack("!2xH4s8x", accepted.getsockopt(socket.IPPROTO_IP, _SO_ORIGINAL_DST, 16))
    return socket.inet_ntoa(address), port


def silent_seconds(stream: socket.socket) -> float:
    """Return the seconds since data last moved in either direction, from `struct tcp_info`."""
    sent, received = struct.unpack("44xI4xI", stream.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, 56))
    return float(min(sent, received) / 1000)


def reset_on_close(stream: socket.socket) -> None:
    """Make closing send a reset, so that the peer cannot mistake it for the end of the data."""
    with suppress(OSError):
        stream.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))


async def peek(stream: socket.socket, more_than: int, limit: int) -> bytes:
    """Wait for over `more_than` bytes, and return up to `limit` without consuming them.

    It returns fewer only if the peer has stopped sending.
    """
    with suppress(BlockingIOError):
        if len(data := stream.recv(limit, socket.MSG_PEEK)) > more_than:
            return data
    loop = asyncio.get_running_loop()
    readable = asyncio.Event()
    stream.setsockopt(socket.SOL_SOCKET, socket.SO_RCVLOWAT, more_than + 1)
    loop.add_reader(stream.fileno(), readable.set)
    try:
        await readable.wait()
    finally:
        loop.remove_reader(stream.fileno())
        stream.setsockopt(socket.SOL_SOCKET, socket.SO_RCVLOWAT, 1)
    return stream.recv(limit, socket.MSG_PEEK)
