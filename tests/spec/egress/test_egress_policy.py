import pytest
from pydantic import ValidationError

from sandyard.scheduler.routes.e2b.network import from_create, updated
from sandyard.spec.egress.credentials import PLACEHOLDER, Credential
from sandyard.spec.egress.decision import decide
from sandyard.spec.egress.policy import EgressConfig, EgressPolicy, Grantee, compile_policy
from sandyard.spec.egress.restriction import NetworkRestriction

RED, BLUE, BUILD = Grantee("team", "red"), Grantee("team", "blue"), Grantee("build", "mono")
API = Credential(
    host="api.example.com", secret="keys/{team}", header="x-api-key", placeholder_env="API_KEY", only="GET /"
)
APP = Credential(github_app={"secret": "app", "repos": ["example/mono"], "permissions": {"contents": "read"}})


def policy(mode="enforce", private=("10.30.8.0/24",), **changes):
    groups = {"web": ["*.example.com", "example.org"], "db": ["db.example.net:5432"], "spare": ["spare.example.net"]}
    config = EgressConfig(mode=mode, groups=groups, private_hosts={"*.corp.example.com": list(private)})
    grants = {"teams": {"red": ["web", "db", "api"], "blue": ["api"]}, "builds": {"mono": ["app"]}}
    return compile_policy(
        config, {"api": API, "app": APP, "api2": API}, platform_hosts=["aws.test"], **grants | changes
    )


def of_hosts(hosts):
    return compile_policy(EgressConfig(groups={"g": hosts}), {}, teams={"red": ["g"]})


def test_spellings_give_the_same_policy():
    clean = of_hosts(["*.example.com", "db.example.com:5432", "xn--bcher-kva.example"])
    typed = ["\u00a0Bücher.example. ", "bu\u0308cher\u3002example", "*.EXAMPLE.com.", " db.example.com. : 5432"]
    assert of_hosts([*typed, "*.example.com"]) == clean
    assert of_hosts(typed).hash == clean.hash != of_hosts(typed[2:]).hash
    assert of_hosts("example.com") == of_hosts(["\ufeffexample.com"])


def test_two_spellings_of_a_private_host_keep_both_ranges():
    config = EgressConfig(private_hosts={"A.corp.": "10.0.0.7/24", "a.corp": ["10.1.0.0/16"]})
    assert config.private_hosts == {"a.corp": ["10.0.0.0/24", "10.1.0.0/16"]}


@pytest.mark.parametrize(
    ("written", "shown"),
    [
        ("https://api.example.com/v1?x", "write api.example.com"),
        ("api.example.com/v1", "write api.example.com"),
        ("postgres://me:pw@db.example.com:5432/app", "write db.example.com:5432"),
        ("*", "as in *.example.com"),
        ("*:443", "as in *.example.com"),
        ("api.*.acme.io", "write *.acme.io"),
        ("*acme.io", "write *.acme.io"),
        ("api-*.acme.io", "write *.acme.io"),
        (".acme.io", "write *.acme.io"),
        ("*.*.acme.io", "write *.acme.io"),
        ("10.0.0.0/8", "not an address"),
        ("10.0.0.1:5432", "not an address"),
        ("0x7f.1", "not an address"),
        ("::1", "not an address"),
        ("a.com:0", "1 to 65535"),
        ("a.com:80,443", "one port"),
        ("a.com b.com", "such as api.example.com"),
        ('a.com"; pass', "such as api.example.com"),
        ("", "such as api.example.com"),
        ("a." * 100_000, "at most 253"),
    ],
    ids=lambda value: value[:30],
)
def test_a_problem_shows_the_right_form(written, shown):
    with pytest.raises(ValidationError) as raised:
        of_hosts([written])
    assert shown in raised.value.errors()[0]["msg"]


@pytest.mark.parametrize(
    ("grants", "shown"),
    [
        ({"teams": {"red": ["wbe"]}}, r'sandyard:teams.red.access: got "wbe", .* did you mean web\?'),
        ({"teams": {"red": ["api", "api2"]}}, "both keys for api.example.com:443"),
        ({"builds": {"mono": ["api"]}}, "sandyard:images.mono.build_access: .* a build has no team"),
    ],
)
def test_a_wrong_grant_names_its_key(grants, shown):
    with pytest.raises(ValueError, match=shown):
        policy(**grants)


def test_what_others_take_from_the_policy():
    stored = EgressPolicy.model_validate_json(policy().model_dump_json())
    assert (stored, stored.hash) == (policy(), policy().hash)
    assert stored.secret_names == ["app", "keys/blue", "keys/red"]
    assert (stored.placeholders("red"), stored.placeholders("other")) == ({"API_KEY": PLACEHOLDER}, {})
    assert ("aws.test" in stored.vpc_rules, "spare.example.net" in stored.vpc_rules) == (True, False)


@pytest.mark.parametrize(
    ("who", "host", "port", "allowed", "credential"),
    [
        (RED, "A.b.Example.com.", 443, True, None),
        (RED, "example.com", 443, False, None),
        (RED, "notexample.com", 443, False, None),
        (RED, "www.example.org", 443, False, None),
        (RED, "example.org", 22, False, None),
        (RED, "db.example.net", 5432, True, None),
        (RED, "db.example.net", None, True, None),
        (RED, "db.example.net", 443, False, None),
        (RED, "api.example.com", 443, True, "api"),
        (RED, "api.example.com", 80, True, None),
        (BLUE, "api.example.com", 80, False, None),
        (BLUE, "example.org", 443, False, None),
        (RED, "aws.test", 443, False, None),
        (RED, "github.com", 443, False, None),
        (BUILD, "api.github.com", 443, True, "app"),
        (Grantee("team", "mono"), "github.com", 443, False, None),
        (RED, "evil.test\0.example.com", 443, False, None),
    ],
)
def test_names(who, host, port, allowed, credential):
    verdict = decide(policy(), who, host, port)
    assert (verdict.allowed, verdict.credential) == (allowed, credential)
    assert not decide(EgressPolicy(), who, host, port).allowed


@pytest.mark.parametrize("mode", ["enforce", "report"])
@pytest.mark.parametrize(
    "address",
    [
        *("169.254.169.254", "169.254.169.253", "169.254.170.2", "fd00:ec2::254", "::ffff:169.254.169.254"),
        *("127.0.0.1", "0.0.0.0", "198.18.63.1", "198.18.64.2", "224.0.0.1", "255.255.255.255", "::1"),
    ],
)
def test_nothing_allows_metadata_addresses_or_the_host(mode, address):
    everything = NetworkRestriction(allow_out=["0.0.0.0/0", "::/0"])
    verdict = decide(
        policy(mode, ["0.0.0.0/0"]), RED, "a.corp.example.com", 80, restriction=everything, address=address
    )
    assert (verdict.allowed, verdict.cause) == (False, "address")


@pytest.mark.parametrize("address", ["10.30.8.1", "172.16.0.1", "192.168.0.1", "100.64.0.1", "169.254.1.1"])
def test_a_private_address_must_be_listed_for_that_name(address):
    listed = policy(private=[address])
    assert decide(listed, RED, "a.corp.example.com", 443, address=address).allowed
    assert not decide(listed, RED, "a.example.com", 443, address=address).allowed
    assert not decide(listed, RED, "a.corp.example.com", 443, address="10.30.8.2").allowed
    assert not decide(listed, BLUE, "a.corp.example.com", 443, address=address).allowed


@pytest.mark.parametrize(
    ("body", "reached"),
    [
        ({"network": None, "allow_internet_access": True}, ["example.org", "a.example.com"]),
        ({"allow_internet_access": False}, []),
        ({"network": {"denyOut": ["0.0.0.0/0"]}}, []),
        ({"network": {"allowOut": []}}, []),
        ({"network": {"allowOut": [" Example.ORG. ", "evil.test"], "denyOut": ["0.0.0.0/0"]}}, ["example.org"]),
        ({"network": {"allowOut": ["*.example.com"]}, "allow_internet_access": False}, ["a.example.com"]),
        ({"network": {"allowOut": ["0.0.0.0/0"]}}, ["example.org", "a.example.com"]),
        ({"network": {"allowOut": ["192.88.99.1"]}}, ["example.org"]),
        ({"network": {"denyOut": ["192.88.99.1"], "rules": {}, "dnsServers": []}}, ["a.example.com"]),
    ],
)
def test_the_sdk_only_narrows(body, reached):
    restriction = from_create(body)
    hosts = {"example.org": "192.88.99.1", "a.example.com": "192.88.99.2", "evil.test": "192.88.99.1"}
    verdicts = {host: decide(policy(), RED, host, 443, restriction=restriction, address=hosts[host]) for host in hosts}
    assert [host for host in hosts if verdicts[host].allowed] == reached


@pytest.mark.parametrize(
    "network",
    [
        {"rules": {"a.com": []}},
        {"egressProxy": {"address": "a:1"}},
        {"dnsServers": ["192.88.99.1"]},
        {"maskRequestHost": "a\r\nb: c"},
        {"httpsPorts": [1]},
        {"exposeLocalhostPorts": False},
        {"allowPublicTraffic": "no"},
        {"denyOut": ["example.com"]},
        {"allowOut": ["example.com:443"]},
        {"allowOut": "example.com"},
        {"allowOut": ["a.com"] * 257},
        {"newOption": False},
    ],
    ids=lambda network: next(iter(network)),
)
def test_an_option_that_cannot_be_honoured_is_refused_by_name(network):
    with pytest.raises(ValueError, match=next(iter(network))):
        from_create({"network": network})
    with pytest.raises(ValueError, match=next(iter(network))):
        updated(NetworkRestriction(), network)


def test_an_update_replaces_only_the_outbound_options():
    created = from_create({"network": {"allowOut": ["a.com"], "allowPublicTraffic": False}})
    assert updated(created, {}) == NetworkRestriction(allow_public_traffic=False)
    closed = updated(created, {"allow_internet_access": False})
    assert not closed.allow_internet_access
    for unnamed in ({}, {"denyOut": ["10.0.0.0/8"]}, {"allow_internet_access": None}):
        assert updated(closed, unnamed).refuses("a.com")
    assert not updated(closed, {"allow_internet_access": True}).refuses("a.com")
