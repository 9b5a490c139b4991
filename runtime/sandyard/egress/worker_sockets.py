"""The sockets on which the egress process's workers listen.

The kernel hands all of a workspace's packets to one worker, which it chooses by the source address. So that worker
alone has the workspace's synthetic addresses, connections and rate limits.
"""

import ctypes
import socket
import struct
from typing import NamedTuple

from sandyard.spec.runtime.host import DNS_PORT, EGRESS_ADDRESS, PROXY_PORT

_IP_FREEBIND = 15
_SO_ATTACH_REUSEPORT_CBPF = 51
# Instructions of classic BPF, and the offset at which a program finds the source in a packet's IP header.
_LOAD_WORD, _MODULO, _RETURN_RESULT = 0x20, 0x94, 0x16
_SOURCE_ADDRESS = -0x100000 + 12


class WorkerSockets(NamedTuple):
    """One worker's sockets: for DNS over UDP, for DNS over TCP, and for the proxy."""

    queries: socket.socket
    query_streams: socket.socket
    streams: socket.socket


def bind_workers(count: int) -> list[WorkerSockets]:
    """Return each worker's sockets. Worker n gets the source addresses that leave n when divided by `count`."""
    ports = [(socket.SOCK_DGRAM, DNS_PORT), (socket.SOCK_STREAM, DNS_PORT), (socket.SOCK_STREAM, PROXY_PORT)]
    workers = [WorkerSockets(*(_bind(kind, port) for kind, port in ports)) for _ in range(count)]
    for bound in workers[0]:
        _choose_by_source(bound, count)
    return workers


def _bind(kind: socket.SocketKind, port: int) -> socket.socket:
    """Return a listening socket. The address need not exist yet, since the host agent may add it later."""
    bound = socket.socket(socket.AF_INET, kind | socket.SOCK_NONBLOCK)
    bound.setsockopt(socket.IPPROTO_IP, _IP_FREEBIND, 1)
    bound.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
    if kind == socket.SOCK_STREAM:
        bound.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    bound.bind((EGRESS_ADDRESS, port))
    if kind == socket.SOCK_STREAM:
        bound.listen(4096)
    return bound


def _choose_by_source(bound: socket.socket, count: int) -> None:
    """Give the port a program whose result says which of its sockets, in order of binding, gets a packet."""
    program = [(_LOAD_WORD, _SOURCE_ADDRESS), (_MODULO, count), (_RETURN_RESULT, 0)]
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBi", kind, 0, 0, value) for kind, value in program))
    bound.setsockopt(
        socket.SOL_SOCKET, _SO_ATTACH_REUSEPORT_CBPF, struct.pack("HP", len(program), ctypes.addressof(code))
    )
