"""The egress process on an isolated host, with a store, a resolver and a CA for the servers around it. Needs root."""

import json
import os
import socket
import ssl
import sys
import threading
from contextlib import ExitStack, closing, contextmanager
from http.client import HTTPConnection
from ipaddress import IPv4Address
from itertools import count

import boto3
import dns.message
import dns.query
import dns.rcode
import dns.rrset
from moto import mock_aws

from sandyard.egress.tls.authority import Authority
from sandyard.host.network import firewall
from sandyard.host.network.slots import NetworkSlot
from sandyard.local.linux import in_network
from sandyard.spec.runtime.host import CONFIG_DIR_VARIABLE, EGRESS, EGRESS_ADDRESS, HOST_FILE, MACHINE_FILE, HostConfig
from sandyard.store.secrets import Secrets
from sandyard.store.traces.feed import feed_directory
from sandyard.workers import worker_count
from tests.support.control_plane.platform import BUCKET, TABLE, create_store, make_settings, publish
from tests.support.control_plane.records import add_workspace, claim_for, ready_host
from tests.support.host.machine import isolated_host
from tests.support.moto_server import serve_moto
from tests.support.waiting import eventually

# Both sit on the isolated host's loopback. The first counts as global, though nobody has been given it.
PUBLIC = "192.88.99.1"
PRIVATE = "10.30.8.10"
TIMEOUT_SECONDS = 60

_WITH_LIMITS = "from sandyard.egress.__main__ import *; import json; main(Limits(**json.loads(sys.argv[1])))"


class Lab:
    """An isolated host on which tests start the egress process, add workspaces and read its log and trace."""

    def __init__(self, host, stack, policy_for):
        self.host = host
        self._stack = stack
        self._slots = count(1000)
        self.names = {}  # what the upstream resolver answers; other names below .test get PUBLIC
        self.lookups = []
        (host.folder / "servers").mkdir()
        self.servers_ca_file = host.folder / "servers/ca.pem"
        self.servers_authority = Authority(self.servers_ca_file)
        self.log_file = host.folder / "egress.log"
        self._policy_for = policy_for

        session = boto3.Session(region_name="us-east-1")
        self.store = create_store(self._settings(), session)
        self.secrets = Secrets(session)
        self._record = ready_host(self.store)
        with host.network():
            firewall.install()
            self._store_port = stack.enter_context(serve_moto())
            self._serve_names()
        for address in (PUBLIC, PRIVATE):
            host.run("ip", "address", "add", f"{address}/32", "dev", "lo")
        self._configure()

    def start(self, **limits):
        argv = ["-c", _WITH_LIMITS, json.dumps(limits)] if limits else ["-m", "sandyard.egress"]
        environment = {
            **os.environ,
            CONFIG_DIR_VARIABLE: str(self.host.folder),
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{self._store_port}",
        }
        starts = self.log().count("serving DNS")
        with self.log_file.open("a") as log:
            self.process = self.host.popen([sys.executable, *argv], env=environment, stderr=log)
        eventually(lambda: self.log().count("serving DNS") > starts or self.process.poll() is not None)
        assert self.process.poll() is None, self.log()

    def stop(self):
        self.process.kill()
        self.process.wait()
        eventually(lambda: EGRESS_ADDRESS not in self.host.run("ss", "--listening", "--numeric", "--tcp", "--udp"))

    def log(self):
        return self.log_file.read_text() if self.log_file.exists() else ""

    def events(self, workspace_id):
        files = sorted(feed_directory(self.host.machine, EGRESS).glob("*"))
        lines = [json.loads(line) for file in files for line in file.read_text().split("\n")[:-1]]
        return [line["fields"] for line in lines if line["workspace"] == workspace_id]

    def publish(self, **changes):
        publish(self.store, self._settings(**changes))

    def record(self, team="red", **fields):
        """Add a workspace's record to the store. With no team, the workspace is a warm one."""
        return add_workspace(self.store, self._record, team and claim_for(team, lasts=3600, **fields))

    def guest(self, team="red", worker=0, **fields):
        """Add a workspace. Unless told otherwise all share the first worker, where they compete with each other."""
        slots = map(NetworkSlot, self._slots)
        slot = next(slot for slot in slots if int(IPv4Address(slot.address)) % worker_count() == worker)
        with self.host.network():
            slot.create()
        self._stack.callback(slot.close_namespaces)
        guest = Guest(self, slot, team)
        guest.become(self.record(team, **fields))
        return guest

    @contextmanager
    def store_unreachable(self):
        rule = f"tcp dport {self._store_port} reject with tcp reset"
        self.host.run("nft", f"table ip outage {{ chain out {{ type filter hook output priority 0; {rule}; }}; }}")
        try:
            yield
        finally:
            self.host.run("nft", "delete table ip outage")

    def _settings(self, **changes):
        policy = self._policy_for(**{"trusted_ca": self.servers_ca_file.read_text(), **changes})
        return make_settings(egress=policy, fleet={"lost_after_seconds": 20})

    def _configure(self):
        folder, machine = self.host.folder, self.host.machine
        config = HostConfig(
            region="us-east-1", table=TABLE, bucket=BUCKET, bundle_key="", bundle_sha256="", driver="container"
        )
        (folder / HOST_FILE).write_text(config.model_dump_json())
        (folder / MACHINE_FILE).write_text(machine.model_dump_json())
        (folder / "resolv.conf").write_text("nameserver 127.0.0.1\n")
        self.host.run("mount", "--bind", folder / "resolv.conf", "/etc/resolv.conf")
        machine.state_dir(EGRESS).mkdir()
        machine.address_link("any").parent.mkdir(exist_ok=True)

    def _serve_names(self):
        server = self._stack.enter_context(socket.socket(type=socket.SOCK_DGRAM))
        server.bind(("127.0.0.1", 53))

        def serve():
            while (received := server.recvfrom(4096))[0]:
                reply = dns.message.make_response(dns.message.from_wire(received[0]), recursion_available=True)
                name = reply.question[0].name.to_text(omit_final_dot=True)
                self.lookups.append(name)
                if address := self.names.get(name, PUBLIC if name.endswith(".test") else None):
                    reply.answer.append(dns.rrset.from_text(f"{name}.", 0, "IN", "A", address))
                else:
                    reply.set_rcode(dns.rcode.NXDOMAIN)
                server.sendto(reply.to_wire(), received[1])

        thread = threading.Thread(target=serve, daemon=True)
        thread.start()
        self._stack.callback(thread.join)
        self._stack.callback(server.sendto, b"", ("127.0.0.1", 53))


class Guest:
    """A workspace's network and record, with this process acting inside it."""

    def __init__(self, lab, slot, team):
        self._lab = lab
        self.slot = slot
        self.team = team

    def become(self, workspace):
        self.id = workspace.id
        link = self._lab.host.machine.address_link(self.slot.address)
        link.unlink(missing_ok=True)
        link.symlink_to(self.id)

    def events(self, **wanted):
        return [event for event in self._lab.events(self.id) if wanted.items() <= event.items()]

    @contextmanager
    def network(self):
        with open(self.slot.namespace("net")) as inside, in_network(inside.fileno()):
            yield

    def ask(self, name, kind="A", *, server=EGRESS_ADDRESS, over=dns.query.udp):
        with self.network():
            return over(dns.message.make_query(name, kind, use_edns=0), server, timeout=TIMEOUT_SECONDS)

    def address_of(self, name):
        return self.ask(name).answer[0][0].address

    def connect(self, name, port, *, address=None):
        address = address or self.address_of(name)
        with self.network():
            stream = socket.create_connection((address, port), TIMEOUT_SECONDS)
        stream.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        return stream

    def trusting(self):
        context = ssl.create_default_context(cafile=self._lab.host.machine.proxy_ca_file)
        context.load_verify_locations(self._lab.servers_ca_file)
        context.verify_flags |= ssl.VERIFY_X509_STRICT
        return context

    def tls(self, name, port=443, **options):
        return self.trusting().wrap_socket(self.connect(name, port, **options), server_hostname=name)

    def http(self, name, port=443, **options):
        """Return an HTTP client on one connection, which does not reconnect."""
        client = HTTPConnection(name, port)
        client.default_port, client.auto_open = port, False
        client.sock = (self.connect if port == 80 else self.tls)(name, port, **options)
        return client

    def request(self, name, path="/echo", *, method="GET", port=443, address=None, **options):
        with closing(self.http(name, port, address=address)) as client:
            return exchange(client, path, method=method, **options)


def exchange(client, path="/echo", *, method="GET", **options):
    """Send a request, and return the response with its whole body in `body`."""
    client.request(method, path, **options)
    response = client.getresponse()
    response.body = response.read()
    return response


@contextmanager
def egress_lab(policy_for):
    """Yield a Lab whose policy is `policy_for(trusted_ca=..., **changes)`. Call its `start` to run the process."""
    with mock_aws(), isolated_host() as host, ExitStack() as stack:
        yield Lab(host, stack, policy_for)
