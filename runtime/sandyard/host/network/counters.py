"""Reads the kernel's counts of workspaces' outbound traffic."""

import re
import socket
import struct
from pathlib import Path

from sandyard.host.network.slots import LINK_PREFIX

_RECEIVED_AND_SENT = re.compile(rf"{LINK_PREFIX}(\d+): *(\d+)(?: +\d+){{7}} +(\d+)")
_ESTABLISHED_PEER = re.compile(r" ([0-9A-F]{8}):[0-9A-F]{4} 01 ")


def bytes_by_slot() -> dict[int, int]:
    """Return the bytes that have crossed each slot's link in either direction, by the slot's index."""
    links = _RECEIVED_AND_SENT.findall(Path("/proc/net/dev").read_text())
    return {int(index): int(received) + int(sent) for index, received, sent in links}


def connected_addresses() -> set[str]:
    """Return the addresses that have a TCP connection to this host. All of a workspace's end at the proxy."""
    peers = set(_ESTABLISHED_PEER.findall(Path("/proc/net/tcp").read_text()))
    return {socket.inet_ntoa(struct.pack("=I", int(peer, 16))) for peer in peers}
