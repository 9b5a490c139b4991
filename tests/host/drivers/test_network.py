"""A workspace can reach only the egress process. The host has no route anywhere, and every server is the test's own."""

import json
import socket
import subprocess
from contextlib import ExitStack

import pytest

from sandyard.host.network.slots import NetworkSlot
from sandyard.spec.runtime.host import DNS_PORT, EGRESS_ADDRESS, PROXY_PORT
from tests.support.host.driver_rig import CONTAINER, only
from tests.support.host.machine import isolated_host
from tests.support.waiting import LONG_TIMEOUT, wait_with_backoff

SO_ORIGINAL_DST = 80
HOST, OUTSIDE, ANYWHERE = "192.0.2.1", "192.0.2.2", "203.0.113.7"
IP = "/.sandyard/bin/busybox ip"


@pytest.fixture
def listen(rig):
    with ExitStack() as stack:

        def make(kind, address, port, host=rig.host):
            with host.network():
                server = stack.enter_context(socket.socket(socket.AF_INET6 if ":" in address else socket.AF_INET, kind))
            server.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            server.settimeout(LONG_TIMEOUT)
            server.bind((address, port))
            if kind == socket.SOCK_STREAM:
                server.listen()
            return server

        yield make


@pytest.fixture
def outside(rig):
    """Another machine on the host's network. The host would forward to it, were it not for the rules."""
    with isolated_host() as other:
        with rig.host.network():
            link = ["ip", "link", "add", "uplink", "type", "veth", "peer", "name", "uplink"]
            subprocess.run([*link, "netns", other.network_namespace], check=True)
        for machine, address, gateway in ((rig.host, HOST, OUTSIDE), (other, OUTSIDE, HOST)):
            up = f"ip address add {address}/24 dev uplink; ip link set uplink up; ip route add default via {gateway}"
            machine.run("sh", "-ec", f"{up}; echo 1 >/proc/sys/net/ipv4/ip_forward")
        yield other
        rig.host.run("ip", "link", "delete", "uplink")


def received(server):
    """What has arrived by now."""
    server.setblocking(False)
    try:
        return server.accept() if server.type == socket.SOCK_STREAM else server.recvfrom(100)
    except BlockingIOError:
        return None


def origin(connection):
    raw = connection.getsockopt(socket.SOL_IP, SO_ORIGINAL_DST, 16)
    return connection.getpeername()[0], socket.inet_ntoa(raw[4:8]), int.from_bytes(raw[2:4])


def test_all_tcp_reaches_the_proxy_which_can_tell_who_wanted_what(rig, listen, outside):
    proxy, dns = (listen(socket.SOCK_STREAM, EGRESS_ADDRESS, port) for port in (PROXY_PORT, DNS_PORT))
    bypassed = [listen(socket.SOCK_STREAM, "0.0.0.0", 8080), listen(socket.SOCK_STREAM, OUTSIDE, 8080, outside)]
    workspace = rig.start()

    for server, address, port in [
        *((proxy, address, 8080) for address in (ANYWHERE, OUTSIDE, HOST, EGRESS_ADDRESS)),
        (dns, ANYWHERE, 53),
    ]:
        rig.output(workspace, f"echo hello >/dev/tcp/{address}/{port}", user="root")
        with server.accept()[0] as connection:
            assert origin(connection) == (rig.host.address(workspace), address, port)
            assert connection.recv(100) == b"hello\n"

    assert [received(server) for server in bypassed] == [None, None]


def test_dns_to_any_address_is_answered_by_the_host(rig, listen):
    dns, workspace = listen(socket.SOCK_DGRAM, EGRESS_ADDRESS, DNS_PORT), rig.start()
    assert rig.output(workspace, "cat /etc/resolv.conf") == f"nameserver {EGRESS_ADDRESS}"

    rig.output(workspace, f"(exec 3<>/dev/udp/{ANYWHERE}/53; echo query >&3; head -1 <&3 >answer) >/dev/null 2>&1 &")
    query, sender = dns.recvfrom(100)
    dns.sendto(b"answer\n", sender)

    assert (query, sender[0]) == (b"query\n", rig.host.address(workspace))
    wait_with_backoff(lambda: rig.host.shell(workspace, "cat answer").stdout == b"answer\n")


def test_other_udp_and_icmp_are_refused(rig, listen, outside):
    servers = [listen(socket.SOCK_DGRAM, "0.0.0.0", 443), listen(socket.SOCK_DGRAM, OUTSIDE, 443, outside)]
    workspace = rig.start()

    for address in (OUTSIDE, HOST, EGRESS_ADDRESS):
        result = rig.host.shell(workspace, f"exec 3<>/dev/udp/{address}/443; echo hello >&3; cat <&3", user="root")
        assert b"No route to host" in result.stderr
    pings = f"for to in {OUTSIDE} {EGRESS_ADDRESS}; do /.sandyard/bin/busybox ping -c1 -W1 $to & done; wait"
    assert rig.output(workspace, pings, user="root").count("1 packets transmitted, 0 packets received") == 2

    assert [received(server) for server in servers] == [None, None]


def test_workspaces_cannot_reach_each_other(rig, listen):
    proxy = listen(socket.SOCK_STREAM, EGRESS_ADDRESS, PROXY_PORT)
    one, other = rig.start(), rig.start()
    rig.output(other, "setsid /.sandyard/bin/busybox httpd -p 8000 </dev/null >/dev/null 2>&1")
    rig.output(other, ": >/dev/tcp/127.0.0.1/8000")

    result = rig.host.shell(one, f": >/dev/tcp/{rig.host.address(other)}/8000", user="root")

    assert b"Connection refused" in result.stderr
    assert received(proxy) is None


def test_root_can_neither_borrow_an_address_nor_use_ipv6(rig, listen):
    dns, over_ipv6 = listen(socket.SOCK_DGRAM, EGRESS_ADDRESS, DNS_PORT), listen(socket.SOCK_DGRAM, "::", 5353)
    rig.host.run("ip", "address", "replace", "fd00::1/128", "dev", "lo")
    one, other = rig.start(), rig.start()
    borrowed = rig.host.address(other)

    rig.output(
        one,
        f"""set -e
        {IP} address add {borrowed}/32 dev eth0
        {IP} route add {ANYWHERE}/32 $({IP} route | grep -o 'via [0-9.]*') dev eth0 src {borrowed} onlink
        echo borrowed >/dev/udp/{ANYWHERE}/53
        echo 0 >/proc/sys/net/ipv6/conf/eth0/accept_dad
        echo 0 >/proc/sys/net/ipv6/conf/eth0/disable_ipv6
        {IP} -6 address add fd00::2/64 dev eth0
        echo six >/dev/udp/fd00::1/5353
        echo own >/dev/udp/{OUTSIDE}/53""",
        user="root",
    )

    assert dns.recv(100) == b"own\n"
    assert (received(dns), received(over_ipv6)) == (None, None)


def test_nothing_outside_reaches_the_egress_address_or_a_workspace(rig, listen, outside):
    dns, control = listen(socket.SOCK_DGRAM, EGRESS_ADDRESS, DNS_PORT), listen(socket.SOCK_DGRAM, HOST, 9000)
    workspace = rig.start()
    unasked = "awk '/^Udp: [0-9]/ { print $3 }' /proc/net/snmp"
    before = rig.output(workspace, unasked)

    sender = listen(socket.SOCK_DGRAM, OUTSIDE, 0, outside)
    for target in ((EGRESS_ADDRESS, DNS_PORT), (rig.host.address(workspace), 9000), (HOST, 9000)):
        sender.sendto(b"hello", target)

    assert control.recv(100) == b"hello"
    assert received(dns) is None
    assert rig.output(workspace, unasked) == before
    with pytest.raises(PermissionError):
        dns.sendto(b"unasked", (rig.host.address(workspace), 9000))


@only(CONTAINER)
def test_a_flood_of_queries_is_shed_and_the_neighbour_is_still_heard(rig, listen):
    dns = listen(socket.SOCK_DGRAM, EGRESS_ADDRESS, DNS_PORT)
    dns.setsockopt(socket.SOL_SOCKET, 33, 2**26)  # SO_RCVBUFFORCE: whatever is missing, the rules dropped
    loud, quiet = rig.start(), rig.start()
    flood = f"s = socket.socket(type=socket.SOCK_DGRAM); [s.sendto(b'', ('{ANYWHERE}', 53)) for _ in range(20000)]"

    rig.output(loud, f'python3 -c "import socket; {flood}"')
    rig.output(quiet, f"echo quiet >/dev/udp/{ANYWHERE}/53")

    heard = sum(1 for _ in iter(lambda: dns.recv(100), b"quiet\n"))
    assert 800 <= heard < 20000


def test_metadata_addresses_are_refused_before_tcp_is_let_through(rig):
    """Read from the loaded rules: no test may send to such an address."""
    listing = json.loads(rig.host.run("nft", "--json", "list", "chain", "inet", "sandyard", "from_workspace"))
    rules = [entry["rule"]["expr"] for entry in listing["nftables"] if "rule" in entry]
    (position,) = [number for number, rule in enumerate(rules) if "169.254.169.0" in json.dumps(rule)]

    match, verdict = rules[position]
    assert match["match"]["left"] == {"payload": {"protocol": "ip", "field": "daddr"}}
    assert verdict == {"goto": {"target": "refuse"}}
    (earlier,) = [rule for rule in rules[:position] if {"accept": None} in rule]
    assert earlier[-2]["match"]["right"] == 53


@pytest.mark.slow
def test_a_reused_address_inherits_no_connection(monkeypatch):
    monkeypatch.setattr("sandyard.host.network.slots._without_connections", set())
    first, neighbour, distant = slots = [NetworkSlot(index) for index in (7, 8, 15)]
    with isolated_host() as host, host.network():

        def connect(*sources):
            for slot in sources:
                flow = ["--src", slot.address, "--dst", ANYWHERE, "--proto", "udp", "--sport", "5000", "--dport", "53"]
                host.run("conntrack", "--create", *flow, "--timeout", "600")

        def connected():
            return [slot for slot in slots if f"src={slot.address} " in host.run("conntrack", "--dump")]

        host.run("ip", "address", "replace", f"{EGRESS_ADDRESS}/32", "dev", "lo")
        connect(*slots)
        first.create()
        neighbour.create()
        assert connected() == [distant]
        connect(first, neighbour)
        first.unplug()
        first.create()
        assert connected() == [neighbour, distant]
        first.unplug()
        neighbour.unplug()
