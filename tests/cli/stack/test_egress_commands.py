import json
from types import SimpleNamespace

import pytest
import yaml
from typer.testing import CliRunner

from sandyard.cli.main import app
from sandyard.cli.stack import egress, secret
from sandyard.client import api
from sandyard.spec.egress.credentials import Credential
from sandyard.spec.egress.decision import decide
from sandyard.spec.egress.policy import EgressConfig, Grantee, compile_policy
from sandyard.store.secrets import Secrets
from sandyard.store.traces.bucket import Traces
from sandyard.store.traces.denials import Denial
from tests.support.control_plane.platform import make_settings, publish

GROUPS = {"web": ["*.example.com"]}
CREDENTIALS = {"api": Credential(host="api.test", secret="keys/{team}", header="x-api-key", only="GET /")}


@pytest.fixture
def sandyard(store, mocked_session, monkeypatch):
    teams = {"red": ["web", "api"], "blue": []}
    policy = compile_policy(EgressConfig(groups=GROUPS), CREDENTIALS, teams=teams, dns_firewall=True)
    publish(store, make_settings(egress=policy))
    for module in (api, egress, secret):
        monkeypatch.setattr(module, "open_stack", lambda _: SimpleNamespace(store=store, session=mocked_session))
    return lambda *arguments, stdin=None: CliRunner().invoke(app, arguments, input=stdin)


def test_explain(sandyard):
    allowed = sandyard("egress", "explain", "https://A.example.com./x", "--team", "red")
    assert (allowed.exit_code, "*.example.com in group web" in allowed.stdout) == (0, True)
    denied = sandyard("egress", "explain", "a.example.com:443", "--team", "blue", "--json")
    layers = {layer: verdict and verdict["allowed"] for layer, verdict in json.loads(denied.stdout)["layers"].items()}
    assert (denied.exit_code, layers) == (1, {"proxy": False, "dns-firewall": True, "network-firewall": None})
    for target in ("a.example.com:22", "192.88.99.1:80", "::1"):
        assert "is denied" in sandyard("egress", "explain", target, "--team", "red").stdout
    for target in ("a.com:x", "a.com:0", "*.example.com", ""):
        assert "is not HOST or HOST:PORT" in str(sandyard("egress", "explain", target).exception)
    assert "--team" in str(sandyard("egress", "explain", "a.com").exception)


def test_suggested_lines_allow_what_was_denied_and_hold_only_names(sandyard, monkeypatch):
    wanted = [("red", "new.test", None), ("red", "db.test", 5432), ("blue", "a.example.com", 443)]
    others = [
        "a.example.com",
        "192.88.99.1",
        "",
        'x"\n- "*.com',
        "\x1b[2J",
        "*.com",
        "1.0.0.10.in-addr.arpa",
        "db.test",
    ]
    denials = [Denial(*each, 2) for each in [*wanted, *(("red", host, None) for host in others), ("gone", "a.test", 1)]]
    monkeypatch.setattr(Traces, "recent_denials", lambda *_: denials)
    lines = yaml.safe_load(sandyard("egress", "suggest").stdout)
    groups = lines["sandyard:egress"]["groups"]
    assert groups == {"red-more": ["new.test", "db.test:5432"], "blue-more": ["a.example.com"]}
    teams = {name: team["access"] for name, team in lines["sandyard:teams"].items()}
    merged = compile_policy(EgressConfig(groups=GROUPS | groups), CREDENTIALS, teams=teams)
    assert all(
        decide(merged, Grantee("team", team), *target).allowed for team, *target in [*wanted, ("red", "api.test")]
    )
    assert "red" not in sandyard("egress", "suggest", "--team", "blue").stdout


def test_secret_set_stores_the_key_however_it_was_saved(sandyard, mocked_session):
    secrets = mocked_session.client("secretsmanager")
    for number, (encoding, end) in enumerate([("utf-8", ""), ("utf-8", "\n"), ("utf-8-sig", "\r\n")]):
        done = sandyard("secret", "set", "keys/red", stdin=f"sk-{number}{end}".encode(encoding))
        assert (done.exit_code, "sk-" in done.output) == (0, False)
        assert secrets.get_secret_value(SecretId="keys/red")["SecretString"] == f"sk-{number}"
    assert "save it as UTF-8" in str(sandyard("secret", "set", "keys/red", stdin="sk".encode("utf-16")).exception)
    assert "uses: keys/red" in sandyard("secret", "set", "keys/rde", stdin="sk").stderr


def test_a_slip_does_not_replace_a_secret(sandyard, mocked_session):
    sandyard("secret", "set", "keys/red", stdin="good")
    for arguments, stdin, shown in [
        (["keys/red"], "\n", "empty"),
        (["keys/red"], "sk-1\nsk-2", "one line"),
        (["keys/red"], "x" * 70_000, "at most 65536"),
        (["keys/red", "sk-1"], "x", "never an argument"),
        (["keys/{team}"], "x", "in place of"),
        (["keys red"], "x", "name of a secret"),
    ]:
        message = str(sandyard("secret", "set", *arguments, stdin=stdin).exception)
        assert (shown in message, "sk-1" in message) == (True, False)
    assert Secrets(mocked_session).get("keys/red") == "good"
