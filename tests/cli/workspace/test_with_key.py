"""The commands that need only E2B_API_KEY and E2B_API_URL, against the real API."""

import json
from types import SimpleNamespace

import pytest
from e2b import Sandbox
from typer.testing import CliRunner

from sandyard.cli.main import app
from sandyard.client import api, traces
from sandyard.client.errors import CliError
from sandyard.spec.runtime.trace import MAX_KEPT_FILE
from tests.support.control_plane.platform import make_settings, publish, serve_api_to_sdk
from tests.support.control_plane.records import released
from tests.support.host.gateways import make_machine
from tests.support.host.traces import TracedHost, encoded

pytestmark = pytest.mark.slow

TRICKY = "\x1b[2J\x9b=&%\u202e"


def sandyard(*arguments):
    result = CliRunner().invoke(app, arguments, catch_exceptions=False)
    assert result.output.replace("\n", "").isprintable()
    return result


@pytest.fixture
def host(tmp_path, store, monkeypatch):
    def no_stack(_):
        raise CliError("`pulumi` is not on the PATH")

    monkeypatch.setattr(api, "open_stack", no_stack)
    with serve_api_to_sdk(store, monkeypatch):
        yield TracedHost(make_machine(tmp_path), store)


@pytest.fixture
def record(host):
    record = host.begin(metadata={TRICKY: TRICKY}, parent="p1")
    host.gateway.emit(record.id, "command", {"command": "c1", "argv": ["pytest", TRICKY]})
    host.deny(record, reason="no grant covers it")
    tail = {"stdout_tail_base64": encoded(b"\n" * 16384 + f"1 failed {TRICKY}".encode()), "stdout_omitted": 20000}
    ending = {"command": "c1", "pid": 7, "exit_code": 1, "stdout_base64": encoded(b"head\n"), **tail}
    host.gateway.emit(record.id, "command_exit", ending)
    host.round()
    return record


def test_runs_are_found_by_their_metadata(host, record):
    other = host.claim()
    host.kill(record)
    assert sandyard("runs", "-q").stdout.split() == [other.id, record.id]
    row = sandyard("runs", "-m", f"{TRICKY[:5]}=x", "--since", "1h", "--until", "2999-01-01").stdout
    assert row == "No runs.\n"
    tagged = host.claim(metadata={"job": TRICKY})
    assert sandyard("runs", "-q", "-m", f"job={TRICKY}", "--since", "1h").stdout.split() == [tagged.id]
    assert "killed" in sandyard("runs", "--parent", "p1", "--state", "ended").stdout
    newest = sandyard("runs", "--limit", "1", "--json")
    assert (len(json.loads(newest.stdout)), "--limit 0" in newest.stderr) == (1, True)
    with pytest.raises(CliError, match=r"endReason\.0: Input should be"):
        sandyard("runs", "--end-reason", "bored")


def test_a_trace_is_followed_to_its_end_and_verified(host, record, monkeypatch):
    host.gateway.emit(record.id, "file_write", {"path": "/a", "content_base64": encoded(b"\x01" * MAX_KEPT_FILE)})
    assert "Verified so far" in sandyard("trace", record.id, "--verify").stdout
    monkeypatch.setattr(traces, "time", SimpleNamespace(sleep=lambda _: host.end(record), time=traces.time.time))
    followed = sandyard("trace", record.id, "--follow", "--verify")
    assert "stdout| head\n      stdout| [20000 bytes left out]\n      stdout| 1 failed \\x1b[2J" in followed.stdout
    assert (followed.exit_code, "Verified: 6 events, complete" in followed.stdout) == (0, True)
    assert list(map(json.loads, sandyard("trace", record.id, "--json").stdout.splitlines())) == host.events(record)


def test_a_trace_is_exported_as_spans(host, record):
    host.end(record)
    (request,) = map(json.loads, sandyard("trace", record.id, "--format", "otlp").stdout.splitlines())
    run, command, denial = request["resourceSpans"][0]["scopeSpans"][0]["spans"]
    assert {(span["traceId"], span["parentSpanId"]) for span in (command, denial)} == {(run["traceId"], run["spanId"])}
    assert (len(run["traceId"]), len(run["links"]), command["name"][:6]) == (32, 1, "pytest")
    assert int(command["startTimeUnixNano"]) < int(denial["startTimeUnixNano"]) < int(command["endTimeUnixNano"])
    assert [span["status"]["message"] for span in (command, denial)] == [
        "exited with 1",
        "denied example.com:443: no grant covers it",
    ]
    assert {"key": "process.exit.code", "value": {"intValue": "1"}} in command["attributes"]


def test_another_teams_trace_takes_aws_credentials(host, store, monkeypatch):
    host.end(record := host.begin(team="blue"))
    for arguments in (
        ("trace", record.id),
        ("replay", record.id),
        ("egress", "explain", "a.example", "--team", "blue"),
    ):
        with pytest.raises(CliError, match=r"was not found|cannot see team"):
            sandyard(*arguments)
    monkeypatch.setattr(api, "open_stack", lambda _: SimpleNamespace(name="dev", store=store))
    result = sandyard("trace", record.id, "--verify")
    assert (result.exit_code, "asking stack dev" in result.stderr) == (0, True)


def test_images_and_egress_read_as_they_do_for_an_operator(host, store, monkeypatch):
    store.build_logs.add(store.builds.get(released(store).name), 0, f"one\n\n{TRICKY}\n")
    commands = [("image", "list"), ("image", "logs", "base"), ("egress", "explain", "a.example", "--team", "red")]
    with_key = [sandyard(*command).stdout for command in commands]
    monkeypatch.setattr(api, "open_stack", lambda _: SimpleNamespace(store=store))
    assert with_key == [sandyard(*command, "--stack", "dev").stdout for command in commands]
    assert ("current" in with_key[0], with_key[1][:5], "is denied" in with_key[2]) == (True, "one\n\n", True)


def test_a_ports_link_has_its_token(fleet, store):
    fleet.add_host("i-1")
    fleet.wait_until_warm()
    box = Sandbox.create()
    assert "curl -H 'E2b-Sandbox-Id: " in sandyard("port", box.sandbox_id, "8000").stdout
    publish(store, make_settings(domain="example.test"))
    link = sandyard("port", box.sandbox_id, "8000").stdout
    assert link.startswith(f"http://8000-{box.sandbox_id}.example.test:")
    assert link.endswith(f"/?e2b-traffic-access-token={box.traffic_access_token}\n")
