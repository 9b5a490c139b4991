"""Creates and removes the network namespace of each workspace."""

import os
import re
import socket
import subprocess
import threading
from ipaddress import IPv4Network
from pathlib import Path

from sandyard.base_files.kernel import TAP_ADDRESS, VM_ADDRESS
from sandyard.host.network.commands import NetworkError, run
from sandyard.spec.runtime.host import EGRESS_ADDRESS, WORKSPACE_NETWORK

LINK_PREFIX = "sandyard"
_NETWORK = IPv4Network(WORKSPACE_NETWORK)
SLOT_COUNT = _NETWORK.num_addresses - 2

# Every clone of a snapshot has the same addresses, which its slot translates.
TAP = "tap0"
TAP_MAC, VM_MAC = "02:00:c6:12:3e:01", "02:00:c6:12:3e:02"

# Both ends of a link have this address, so the host needs no ARP and answers none.
_LINK_MAC = "02:00:c6:12:3f:01"

USER_IDS = 65536

_BLOCK_PREFIX = 28
_plugging = threading.Lock()  # an address with no link can start no connection while this is held
_without_connections: set[int] = set()  # slots that have had no link since their connections were forgotten


class NetworkSlot:
    """One workspace's address and network namespace, joined to the host by its own veth link.

    The namespaces are kept open by descriptor, not by a mount, because many mounts slow every start down.
    """

    def __init__(self, index: int) -> None:
        self.index = index
        self.address = str(_NETWORK[index + 1])
        self._link = f"{LINK_PREFIX}{index}"
        self._namespaces: dict[str, int] = {}

    def create(self, *, first_uid: int | None = None) -> None:
        """Create the namespace, its link and its routes.

        With `first_uid`, the network belongs to a new user namespace, whose root is that id on the host.
        """
        self._make_namespaces(first_uid)
        on_host = f"""
            link add {self._link} address {_LINK_MAC} arp off type veth \
                peer name eth0 address {_LINK_MAC} netns {self.namespace("net")}
            link set {self._link} addrgenmode none
            link set {self._link} up
            route replace {self.address}/32 dev {self._link} src {EGRESS_ADDRESS}
        """
        inside = f"""
            link set lo up
            link set eth0 addrgenmode none arp off
            link set eth0 up
            address add {self.address}/32 dev eth0
            route add default via {EGRESS_ADDRESS} dev eth0 onlink
        """
        with _plugging:
            self._forget_old_connections()
            run("ip", "-batch", "-", script=on_host)
        self._run_inside("ip", "-batch", "-", script=inside)

    def add_tap(self, owner: int) -> None:
        """Add a tap device for a microVM, and NAT from the microVM's fixed address to the slot's."""
        tap = f"""
            tuntap add {TAP} mode tap user {owner} group {owner}
            link set {TAP} address {TAP_MAC} addrgenmode none
            link set {TAP} up
            address add {TAP_ADDRESS}/30 dev {TAP}
            neighbour add {VM_ADDRESS} lladdr {VM_MAC} dev {TAP} nud permanent
        """
        translation = f"""
            table ip sandyard {{
                chain leaving {{
                    type nat hook postrouting priority srcnat
                    oifname eth0 ip saddr {VM_ADDRESS} snat to {self.address}
                }}
            }}
        """
        self._run_inside("ip", "-batch", "-", script=tap)
        self._run_inside("sh", "-c", "echo 1 >/proc/sys/net/ipv4/ip_forward && exec nft -f -", script=translation)

    def namespace(self, kind: str) -> str:
        """Return a path by which another of root's processes can join the `net` or `user` namespace."""
        return f"/proc/{os.getpid()}/fd/{self._namespaces[kind]}"

    def close_namespaces(self) -> None:
        """Close the descriptors, so that the namespaces last only as long as the processes in them."""
        while self._namespaces:
            os.close(self._namespaces.popitem()[1])

    def unplug(self) -> None:
        """Delete the link to the host, and close the namespaces."""
        # The kernel removes a link itself, a little after the last process has left its other end.
        try:
            run("ip", "link", "delete", self._link)
        except NetworkError:
            if self.index in plugged_slots():
                raise
        self.close_namespaces()

    def _forget_old_connections(self) -> None:
        """Make the host forget the connections of the last workspace that had this address.

        That walks the kernel's whole table, so it is done for the neighbouring addresses too if none is in use.
        """
        if self.index not in _without_connections:
            block = IPv4Network((self.address, _BLOCK_PREFIX), strict=False)
            indexes = {int(address) - int(_NETWORK[1]) for address in block}
            is_unused = indexes.isdisjoint(plugged_slots())
            sources = str(block) if is_unused else self.address
            run("conntrack", "--delete", "--orig-src", sources, harmless="0 flow entries")
            _without_connections.update(indexes if is_unused else ())
        _without_connections.discard(self.index)

    def _make_namespaces(self, first_uid: int | None) -> None:
        kinds = ["net"] if first_uid is None else ["user", "net"]
        argv = ["unshare", *(f"--{kind}" for kind in kinds), "sh", "-c", "echo; read _"]
        with subprocess.Popen(argv, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.STDOUT) as holder:
            assert holder.stdout is not None
            if complaint := holder.stdout.readline().strip():
                raise NetworkError(f"cannot make a workspace's namespaces: {complaint.decode(errors='replace')}")
            if first_uid is not None:
                for name in ("uid_map", "gid_map"):
                    Path(f"/proc/{holder.pid}/{name}").write_text(f"0 {first_uid} {USER_IDS}\n")
            for kind in kinds:
                self._namespaces[kind] = os.open(f"/proc/{holder.pid}/ns/{kind}", os.O_RDONLY)

    def _run_inside(self, *argv: str, script: str) -> None:
        run("nsenter", f"--net={self.namespace('net')}", *argv, script=script)


def plugged_slots() -> set[int]:
    """Return the indexes of the network slots that have a link on this host."""
    links = (re.fullmatch(rf"{LINK_PREFIX}([0-9]+)", name) for _, name in socket.if_nameindex())
    return {int(link[1]) for link in links if link}
