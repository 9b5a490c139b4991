"""Workspaces, and their clients, that take all that they can get."""

import json
import secrets
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from http.client import HTTPConnection
from urllib.parse import urlsplit

import httpx
import pytest

from sandyard.egress.limits import Limits
from sandyard.gateway.server import MAX_REQUESTS
from sandyard.host.drivers.container.spare import MAX_PROCESSES
from sandyard.spec.units import KIB, MIB
from sandyard.store.hosts.model import HEARTBEAT_SECONDS
from sandyard.workers import worker_count
from tests.support.stack.demo_api import CALL, echoing_api
from tests.support.stack.deployment import output, wait_until_it_says
from tests.support.waiting import eventually

# Each takes a bounded amount that is over its limit, says how it was stopped, and goes on holding what it got.
HOGS = {
    "cpu": (
        "for n in $(seq 16); do timeout 120 sh -c 'while :; do :; done' & done; echo spinning",
        "spinning",
    ),
    "memory": ("dd if=/dev/zero of=/dev/null bs=900M count=1 2>/dev/null; echo status $?", "status 137"),
    "disk": ("fallocate -l 5G too-much 2>&1", "No space left"),
    "processes": (
        f"""exec python3 -uc '
import threading, time
threading.stack_size(32768)
try:
    for _ in range({MAX_PROCESSES}):
        threading.Thread(target=time.sleep, args=(120,)).start()
except RuntimeError as error:
    print(error)'""",
        "can't start new thread",
    ),
    "connections": (
        f"""exec python3 -uc '
import select, socket, time
address = socket.gethostbyname("api.demo.test")
held = []
try:
    for _ in range({Limits.connections + 20}):
        held.append(socket.create_connection((address, 443)))
    select.select(held, [], [])[0][0].recv(1)
except ConnectionResetError as error:
    print(error)
time.sleep(120)'""",
        "reset by peer",
    ),
    "dns": (
        """exec python3 -uc '
import socket, time
asker = socket.socket(type=socket.SOCK_DGRAM)
asker.settimeout(2)
query = bytes.fromhex("0000 0100 0001 0000 0000 0000") + b"\\3api\\4demo\\4test\\0\\0\\1\\0\\1"
server = open("/etc/resolv.conf").read().split("nameserver")[1].split()[0]
for burst in range(100):
    for _ in range(3000):
        asker.sendto(query, (server, 53))
    print("flooding")
    time.sleep(0.5)'""",
        "flooding",
    ),
}

COOKIE_SERVER = """exec python3 -c '
from http.server import *
class Cookies(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200)
        self.send_header("Set-Cookie", "session=guest")
        self.end_headers()
        self.wfile.write(f"cookie: {self.headers.get("Cookie")}".encode())
HTTPServer(("127.0.0.1", 8000), Cookies).serve_forever()'"""


@pytest.fixture
def demo_key(two_hosts):
    two_hosts.stack.set_secret("sandyard/demo-api", secrets.token_hex(16))


def open_stream(fleet, box, pid):
    """As `commands.connect`, but it reads nothing beyond the head of the reply."""
    connection = HTTPConnection(urlsplit(fleet.stack.stack_outputs["apiUrl"]).netloc, timeout=60)
    connection.connect()
    connection.sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 65536)
    message = json.dumps({"process": {"pid": pid}}).encode()
    headers = {
        "E2b-Sandbox-Id": box.sandbox_id,
        "X-Access-Token": fleet.record(box).token,
        "Content-Type": "application/connect+json",
    }
    connection.request("POST", "/process.Process/Connect", b"\0" + len(message).to_bytes(4) + message, headers)
    return connection.getresponse()


def first_message(reply):
    return reply.read(int.from_bytes(reply.read(5)[1:]))


def test_fault_10_each_guest_limit_is_exceeded(two_hosts, demo_key):
    host = two_hosts.hosts[0]
    neighbour = two_hosts.create_on(host)
    with echoing_api(two_hosts.cloud):
        for limit, (command, verdict) in HOGS.items():
            with two_hosts.create_on(host) as hog:
                running = hog.commands.run(f"{command}; sleep 120", background=True, timeout=0)
                wait_until_it_says(running, verdict)
                assert "you sent" in output(neighbour, f"head -c 8M /dev/zero > room && {CALL}"), limit
                running.disconnect()

    with two_hosts.create_on(host) as hog, ExitStack() as held:
        idle = hog.commands.run("sleep 120", background=True, timeout=0)
        most = MAX_REQUESTS * worker_count()  # each of the gateway's workers counts its own
        replies = (held.enter_context(open_stream(two_hosts, hog, idle.pid)) for _ in range(most))
        refused = (number for number, reply in enumerate(replies, 1) if b"at most 256 requests" in first_message(reply))
        assert next(refused, 0) >= MAX_REQUESTS
        assert output(neighbour, "echo alive") == "alive"


def test_fault_11_a_hundred_and_fifty_streams_and_a_stalled_reader(two_hosts):
    host = two_hosts.hosts[0]
    box = two_hosts.create_on(host)
    ticker = box.commands.run("until [ -e go ]; do echo tick; sleep 1; done; echo last", background=True, timeout=0)
    flood = box.commands.run("until [ -e flood ]; do sleep 0.1; done; exec yes", background=True, timeout=0)
    flood.disconnect()
    before = [each.memory("gateway") for each in two_hosts.hosts]

    def written():
        return int(output(box, f"sed -n 's/wchar: //p' /proc/{flood.pid}/io"))

    with ThreadPoolExecutor(150) as threads, ExitStack() as held:
        held.callback(box.files.write, "go", "")
        streams = [threads.submit(box.commands.connect(ticker.pid, timeout=0).wait) for _ in range(150)]
        for _ in two_hosts.hosts:  # the load balancer takes turns, so one of these is relayed
            held.enter_context(open_stream(two_hosts, box, flood.pid))
        box.files.write("flood", "")
        began = time.time()
        while host.record.heartbeat_at < began + HEARTBEAT_SECONDS:
            assert [each.record.state(time.time()) for each in two_hosts.hosts] == ["ready", "ready"]
            time.sleep(0.5)
        eventually(lambda: written() > 256 * MIB, interval=0.5)  # it goes on without them
        assert max(each.memory("gateway") - was for each, was in zip(two_hosts.hosts, before, strict=True)) < 48 * MIB
        assert int(output(box, "awk '/RssAnon/ {print $2}' /proc/$PPID/status")) * KIB < 48 * MIB
        flood.kill()
    assert {stream.result().stdout[-10:] for stream in streams} == {"tick\nlast\n"}


def test_fault_12_forks_and_a_reused_slot_inherit_no_identity_policy_or_cookie(two_hosts, demo_key):
    host, url = two_hosts.hosts[0], two_hosts.stack.stack_outputs["apiUrl"]

    def cookies_heard_by(box):
        box.commands.run(COOKIE_SERVER, background=True, timeout=0).disconnect()
        headers = {"Host": box.get_host(8000), "E2b-Traffic-Access-Token": box.traffic_access_token}
        eventually(lambda: httpx.get(url, headers=headers, trust_env=False).is_success, interval=0.2)
        # The load balancer takes turns, so half of these are relayed.
        return {httpx.get(url, headers=headers, trust_env=False).text for _ in range(4)}

    def identity(box):
        ids = output(box, "hostname; cat /etc/machine-id /proc/sys/kernel/random/boot_id; head -c 9 /dev/urandom | od")
        return [*ids.splitlines()[:4], box.traffic_access_token, two_hosts.record(box).token]

    with echoing_api(two_hosts.cloud, "Cookie") as sent_upstream:
        parent = two_hosts.create_on(host)
        assert "you sent" in output(parent, CALL)
        [first], [second] = parent.fork(), parent.fork()
        first.update_network({"deny_out": ["0.0.0.0/0"]})
        eventually(lambda: "you sent" not in output(first, f"{CALL} || true"), interval=0.3)
        assert ["you sent" in output(box, CALL) for box in (parent, second)] == [True, True]
        identities = [identity(box) for box in (parent, first, second)]
        assert cookies_heard_by(first) == {"cookie: None"}

        first.kill()
        eventually(lambda: two_hosts.record(first).is_released)
        successor = two_hosts.create_on(host)
        assert "you sent" in output(successor, CALL)
        assert cookies_heard_by(successor) == {"cookie: None"}
    assert set(sent_upstream) == {""}
    assert [len(set(values)) for values in zip(*identities, identity(successor), strict=True)] == [4] * 6
