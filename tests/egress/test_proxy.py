import os
import socket
import ssl
import threading
import time
from contextlib import closing, suppress

import dns.query
import dns.rcode
import pytest

from sandyard.spec.egress.restriction import NetworkRestriction
from tests.support.control_plane.records import claim_workspace
from tests.support.egress.egress_lab import PRIVATE, PUBLIC, exchange
from tests.support.egress.egress_servers import BANNER_PORT
from tests.support.waiting import eventually

pytestmark = pytest.mark.slow


def client_hello(name):
    outgoing = ssl.MemoryBIO()
    session = ssl.create_default_context().wrap_bio(ssl.MemoryBIO(), outgoing, server_hostname=name)
    with suppress(ssl.SSLWantReadError):
        session.do_handshake()
    return outgoing.read()


def greeted(guest):
    stream = guest.connect("db.test", BANNER_PORT)
    assert stream.recv(100) == b"hello\n"
    return stream


def resolves(guest, name):
    return guest.ask(name).rcode() == dns.rcode.NOERROR


def test_tls_is_opened_on_443_unless_the_rule_says_passthrough(guest, lab):
    def issuer(name, port=443):
        with guest.tls(name, port) as stream:
            return stream.getpeercert()["issuer"]

    assert issuer("www.test") == issuer("a.wild.test") == issuer("api.test") != issuer("pinned.test")
    assert issuer("pinned.test") == issuer("a.pinned.wild.test") == issuer("www.test", 8443)
    for name in ("a.b.wild.test", "pinned.test"):
        assert guest.request(name).status == 200
        assert guest.events(host=name, port=443, protocol="tls", allowed=True, address=PUBLIC)


@pytest.mark.parametrize("in_records", [False, True])
def test_a_client_hello_may_come_in_pieces(guest, in_records):
    hello = client_hello("www.test")
    if in_records:
        parts = [hello[start : start + 40] for start in range(5, len(hello), 40)]
        hello = b"".join(hello[:3] + len(part).to_bytes(2) + part for part in parts)
    with guest.connect("www.test", 443) as stream:
        for start in range(0, len(hello), 3):
            stream.sendall(hello[start : start + 3])
            time.sleep(0.001)
        assert stream.recv(1) == b"\x16"


def test_another_protocol_may_speak_first_and_close_one_side(guest):
    sent = os.urandom(24 * 2**20)
    with greeted(guest) as stream:

        def send():
            stream.sendall(sent)
            stream.shutdown(socket.SHUT_WR)

        threading.Thread(target=send).start()
        time.sleep(0.3)  # so that every buffer on the way fills
        assert stream.makefile("rb").read() == sent + b"bye\n"


def test_urgent_data_does_not_jam_a_connection(guest):
    with greeted(guest) as stream:
        stream.sendall(b"one!", socket.MSG_OOB)
        stream.sendall(b"two\n")
        assert stream.makefile("rb").readline() == b"one!two\n"


@pytest.mark.parametrize("over", [dns.query.udp, dns.query.tcp])
@pytest.mark.parametrize("name", ["evil.test", "wild.test", "xwww.test", "www.test.evil.test", "platform.test"])
def test_a_denied_name_is_never_looked_up(guest, lab, name, over):
    reply = guest.ask(name, server=PUBLIC, over=over)
    assert reply.rcode() == dns.rcode.NXDOMAIN
    assert f"nothing granted to team red covers {name}" in reply.options[0].text
    with pytest.raises(ssl.SSLError, match="ACCESS_DENIED"):
        guest.tls(name, address=PUBLIC)
    refused = guest.request(name, port=80, address=PUBLIC)
    assert (refused.status, refused.body) == (403, f"sandyard: nothing granted to team red covers {name}\n".encode())
    assert lab.lookups == []
    assert [event["protocol"] for event in guest.events(host=name, allowed=False)] == ["dns", "tls", "http"]


def test_dns_carries_nothing_out_even_for_an_allowed_name(guest, lab):
    for kind in ("TXT", "AAAA", "ANY", "NS"):
        reply = guest.ask("secret.wild.test", kind)
        assert (reply.rcode(), reply.answer) == (dns.rcode.NOERROR, [])
    assert guest.address_of("SECRET.Wild.test.") == guest.address_of("secret.wild.test") != PUBLIC
    assert not resolves(guest, r"a\.wild.test")
    assert lab.lookups == []


def test_an_allowed_name_cannot_be_sent_to_another_address(guest, servers):
    for address in (PUBLIC, guest.address_of("a.wild.test")):
        for name in ("www.test", "api.test"):
            with pytest.raises(ssl.SSLError, match="ACCESS_DENIED"):
                guest.tls(name, address=address)
        assert b"is not the address" in guest.request("www.test", port=80, address=address).body
    assert servers.requests == []


def test_an_allowed_address_cannot_be_asked_for_another_name(guest, servers):
    for port in (443, 8443):
        with pytest.raises(ssl.SSLError, match="ACCESS_DENIED"):
            guest.tls("evil.test", port, address=guest.address_of("www.test"))
    with closing(guest.http("www.test", 80)) as client:
        assert exchange(client).status == 200
        assert exchange(client, headers={"Host": "evil.test"}).status == 403
    assert guest.request("www.test", port=8443).status == 200
    assert {request.host for request in servers.requests} == {"www.test"}


@pytest.mark.parametrize("port", [443, 8443])
def test_a_name_cannot_hide_in_a_client_hello_that_is_too_long(guest, port):
    context = guest.trusting()
    context.set_alpn_protocols(["x" * 200] * 200)
    with pytest.raises(ssl.SSLError, match="ACCESS_DENIED"):
        context.wrap_socket(guest.connect("www.test", port), server_hostname="evil.test")
    assert guest.events(cause="limit", port=port)


def test_a_bare_address_and_an_ungranted_port_lead_nowhere(guest, servers):
    assert b"by name only" in guest.request(PUBLIC, port=80, address=PUBLIC).body
    with pytest.raises(ssl.SSLError, match="ACCESS_DENIED"):
        guest.tls(PUBLIC, address=PUBLIC)
    for address in (PUBLIC, guest.address_of("www.test")):
        with pytest.raises(ConnectionResetError), guest.connect(None, BANNER_PORT, address=address) as stream:
            stream.recv(1)
    assert b"on port 5432, not 80" in guest.request("db.test", port=80).body
    assert servers.requests == []


def test_the_resolved_address_is_checked(guest, lab, servers):
    lab.names |= {"in.corp.test": PRIVATE, "in.wild.test": PRIVATE, "out.corp.test": "10.30.9.1"}
    lab.names |= {"self.corp.test": "127.0.0.1", "peer.corp.test": guest.slot.address}
    for name in ("in.wild.test", "out.corp.test", "self.corp.test", "peer.corp.test"):
        for port in (80, 443):
            refused = guest.request(name, port=port)
            assert (refused.status, b"resolves to" in refused.body) == (403, True)
    lab.names["in.pinned.wild.test"] = PRIVATE
    with pytest.raises(ssl.SSLError, match="ACCESS_DENIED"):
        guest.tls("in.pinned.wild.test")
    assert servers.requests == []
    assert guest.request("in.corp.test").status == 200
    assert lab.lookups.count("in.corp.test") == 1


def test_a_server_that_is_not_there_is_told_from_a_denial(guest, lab):
    lab.names["gone.wild.test"] = None
    failed = guest.request("gone.wild.test", port=80)
    assert (failed.status, b"cannot resolve" in failed.body) == (502, True)

    def answer():
        """None if the request came late: the proxy listens only briefly before it resets."""
        with suppress(ConnectionError), guest.connect("www.test", 9) as stream:
            stream.sendall(b"GET / HTTP/1.1\r\n\r\n")
            return stream.makefile("rb").read()

    assert eventually(answer).endswith(b"sandyard: cannot connect to www.test\n")
    assert not guest.events(allowed=False)


def test_only_a_claimed_workspace_gets_out_and_at_once(lab, servers):
    guest = lab.guest(team=None)
    assert not resolves(guest, "www.test")
    claim_workspace(lab.store, lab.store.workspaces.get(guest.id))
    with greeted(guest) as stream:
        lab.store.workspaces.kill(guest.id, "red", time.time())
        with pytest.raises(ConnectionResetError):
            stream.recv(1)
    assert not resolves(guest, "www.test")


def test_a_build_gets_its_images_access_and_a_paused_workspace_none(guest, lab, servers):
    claimed = lab.store.workspaces.get(guest.id)
    lab.store.workspaces.add(build := claimed.model_copy(update={"id": "build", "team": None, "build": "base"}))
    guest.become(build)
    assert guest.request("git.test").status == 200
    assert "Authorization" in servers.requests[0].headers
    assert "the build of base" in guest.ask("www.test").options[0].text

    lab.store.workspaces.add(paused := claimed.model_copy(update={"id": "paused", "state": "paused"}))
    guest.become(paused)
    assert not resolves(guest, "git.test")


def test_a_reused_address_inherits_nothing(guest, lab):
    address = guest.address_of("www.test")
    with greeted(guest) as stream:
        guest.become(lab.record("blue"))
        assert guest.request("www.test", port=80, address=address).status == 403
        with pytest.raises(ConnectionResetError):
            stream.recv(1)


def test_a_restriction_cuts_what_it_no_longer_allows_and_adds_nothing(guest, lab):
    with greeted(guest) as stream, closing(guest.http("www.test")) as kept, closing(guest.http("api.test")) as keyed:
        assert exchange(keyed).status == 200
        restriction = NetworkRestriction(allow_out=["evil.test", "www.test"])
        lab.store.workspaces.set_network(guest.id, "red", time.time(), restriction)
        with pytest.raises(ConnectionResetError):
            stream.recv(1)
        eventually(lambda: guest.events(host="api.test", cut=True))
        with pytest.raises((ConnectionError, ssl.SSLError)):
            exchange(keyed)
        assert exchange(kept).status == 200
    assert not resolves(guest, "evil.test")
    assert guest.events(host="db.test", cause="narrowed", cut=True)


def test_a_restriction_by_range_goes_by_the_real_address(lab, servers):
    guest = lab.guest(network=NetworkRestriction(deny_out=[f"{PUBLIC}/32"]))
    assert b"deny_out" in guest.request("www.test", port=80).body
    assert guest.request("tickets.corp.test", port=80).status == 200
    assert not resolves(lab.guest(network=NetworkRestriction(allow_internet_access=False)), "www.test")


def test_a_new_host_serves_the_same_root(guest, lab):
    loaded_before = guest.trusting()
    lab.stop()
    for file in lab.host.machine.proxy_ca_file.parent.glob("*.pem"):
        file.unlink()
    lab.start()
    with loaded_before.wrap_socket(guest.connect("www.test", 443), server_hostname="www.test") as stream:
        assert stream.version()


def test_addresses_and_the_ca_outlive_a_restart(guest, lab):
    addresses = {name: guest.address_of(name) for name in ("x.wild.test", "api.test", "db.test")}
    certificate = lab.host.machine.proxy_ca_file.read_text()
    lab.stop()
    lab.start()
    assert lab.host.machine.proxy_ca_file.read_text() == certificate
    with guest.connect(None, BANNER_PORT, address=addresses.pop("db.test")) as stream:
        assert stream.recv(100) == b"hello\n"
    for name, address in addresses.items():
        assert guest.request(name, address=address).status == 200


def test_report_mode_lets_names_through_until_it_ends(guest, lab):
    lab.names["inside.test"] = PRIVATE
    lab.publish(mode="report")
    try:
        eventually(lambda: resolves(guest, "new.test"), interval=0.2)
        assert guest.request("inside.test", port=80).status == 403
        assert guest.request(PUBLIC, port=80, address=PUBLIC).status == 403
        stream = guest.connect("new.test", BANNER_PORT)
        assert stream.recv(100) == b"hello\n"
        assert guest.events(host="new.test", port=BANNER_PORT, allowed=False, enforced=False)
    finally:
        lab.publish()
    with stream, pytest.raises(ConnectionResetError):
        stream.recv(1)


def test_public_internet_reaches_any_public_server_and_is_traced(guest, lab):
    lab.publish(red=["open"])
    try:
        eventually(lambda: resolves(guest, "any.test"), interval=0.2)
        assert guest.request("any.test").status == guest.request("other.test", port=80).status == 200
        with guest.connect("third.test", BANNER_PORT) as stream:
            assert stream.recv(100) == b"hello\n"
        assert guest.events(host="any.test", port=443, allowed=True, address=PUBLIC)
        assert not resolves(lab.guest("blue"), "any.test")
        # The lab's one public server now plays the stack's own load balancer.
        lab.publish(red=["open"], load_balancer="balancer.test")
        eventually(lambda: guest.request("other.test", port=80).status == 403, interval=0.2)
    finally:
        lab.publish()
    eventually(lambda: not resolves(guest, "any.test"), interval=0.2)
