"""Who may call the toolbox, and how it answers through a relay, an entrance that times out, and a hostile guest."""

import re
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import httpx
import pytest

from sandyard.gateway.daytona import call, sessions
from sandyard.gateway.daytona.routes import ROUTES
from sandyard.gateway.operations import collecting
from sandyard.spec.runtime.daytona import PREVIEW_PATH, TOOLBOX_PATH, toolbox_signature
from sandyard.store.teams.api_keys import hash_key
from tests.support.control_plane.platform import make_settings
from tests.support.host.gateways import running_gateways
from tests.support.host.traces import TracedHost
from tests.support.waiting import eventually

KEY = "the-key"
CLOUDFRONT = {"Sandyard-Entrance": "sandbox"}


@pytest.fixture
def record(gateways, tmp_path, monkeypatch):
    monkeypatch.setattr(sessions, "SESSIONS_FOLDER", str(tmp_path))
    return gateways.add(env={"HOME": str(tmp_path)})


def toolbox(gateways, record, via=None, key=KEY, signed_for=KEY):
    address = f"{gateways.url(via)}{TOOLBOX_PATH}/{toolbox_signature(record.token, hash_key(signed_for))}/{record.id}"
    return lambda method, path, headers={}, **options: gateways.http.request(
        method, address + path, headers={"Authorization": f"Bearer {key}"} | headers, **options
    )


def test_to_another_key_every_route_is_the_404_of_a_sandbox_that_does_not_exist(gateways, record):
    unknown = record.model_copy(update={"id": "unknown"})
    for method, path in (route.replace("*", "x").split() for route in ROUTES):
        answer = toolbox(gateways, record, key="another")(method, path)
        assert answer.status_code == 404
        assert answer.text.replace(record.id, "unknown") == toolbox(gateways, unknown)(method, path).text


def test_an_address_serves_only_its_own_workspace(gateways, record):
    other = gateways.add().model_copy(update={"token": record.token})
    assert toolbox(gateways, other)("GET", "/work-dir").status_code == 404


def test_a_silent_command_outlasts_cloudfronts_timeout(gateways, record, via, monkeypatch):
    monkeypatch.setattr(call, "SILENT_SECONDS_BEHIND_CLOUDFRONT", 0.1)
    monkeypatch.setattr(call, "KEEPALIVE_SECONDS", 0.1)
    execute = partial(toolbox(gateways, record, via), "POST", "/process/execute", CLOUDFRONT)
    answer = execute(json={"command": "sleep 0.6; echo done"})
    assert (bool(re.match(" {2,}{", answer.text)), answer.json()) == (True, {"exitCode": 0, "result": "done\n"})
    with pytest.raises(httpx.TransportError):  # too late for a status, and it must not pass for a result
        execute(json={"command": "sleep 5", "timeout": 0.5})


def test_output_past_the_limit_is_refused_and_stops_counting(gateways, record, monkeypatch):
    monkeypatch.setattr(collecting, "MAX_COLLECTED", 100_000)
    execute = partial(toolbox(gateways, record), "POST", "/process/execute")
    assert "send long output to a file" in execute(json={"command": "head -c 200000 /dev/zero"}).json()["message"]
    assert execute(json={"command": "head -c 90000 /dev/zero"}).status_code == 200


def test_an_unknown_option_is_refused(gateways, record):
    answer = toolbox(gateways, record)("POST", "/process/execute", json={"command": "true", "user": "root"})
    assert (answer.status_code, answer.json()["message"][:5]) == (400, "user:")


def test_a_session_goes_on_through_any_gateway_and_outlives_what_its_commands_do(gateways, record):
    direct, relayed = toolbox(gateways, record), toolbox(gateways, record, gateways.other)

    def run(send, command, **options):
        return send("POST", "/process/session/s/exec", json={"command": command, **options}).json()

    direct("POST", "/process/session", json={"sessionId": "s"}).raise_for_status()
    assert run(direct, "a=1; trap 'echo bye' EXIT; set -u; IFS=:; umask 027")["stdout"] == "bye\n"
    assert run(relayed, "if then")["exitCode"] == 2
    killed = run(relayed, "kill -9 0", runAsync=True)["cmdId"]
    eventually(lambda: direct("GET", f"/process/session/s/command/{killed}").json().get("exitCode") == 137)
    ran = run(relayed, f"echo $a $# $(umask) {'x' * 200_000} | cut -c-10; echo $unset")
    assert (ran["stdout"], "unbound" in ran["stderr"]) == ("1 0 0027 x\n", True)


def test_the_trace_masks_a_callers_variables_and_not_the_toolboxs_own(store, tmp_path, monkeypatch):
    monkeypatch.setattr(sessions, "SESSIONS_FOLDER", str(tmp_path))
    with running_gateways(tmp_path, make_settings()) as gateways:
        host = TracedHost(gateways.owner, store)
        record = host.begin(gateways.add(env={"HOME": "/"}))
        post = partial(toolbox(gateways, record), "POST")
        post("/process/session", json={"sessionId": "s"})
        post("/process/session/s/exec", json={"command": "true"})
        post("/git/commit", json={"path": str(tmp_path), "message": "m", "author": "An Author", "email": "a@a.example"})
        post("/process/execute", json={"command": "true", "envs": {"KEY": "from-a-command"}})
        host.round()
        session, commit, command = (event["env"] for event in host.events(record, "command"))
    assert session["SANDYARD_SESSION"] == f"{tmp_path}/73/"
    assert (commit["GIT_AUTHOR_NAME"], commit["GIT_COMMITTER_EMAIL"]) == ("An Author", "a@a.example")
    assert command == {"KEY": "[masked:KEY]"}


def test_without_a_domain_a_preview_link_takes_its_token_in_a_header_only(gateways, record, via, tmp_path):
    (tmp_path / "page").write_text("hello")
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path)) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        url, token = f"{gateways.url(via)}{PREVIEW_PATH}/{record.id}/{server.server_port}", record.traffic_token
        assert gateways.http.get(f"{url}/page", headers={"x-daytona-preview-token": token}).text == "hello"
        assert "page" in gateways.http.get(url, headers={"x-daytona-preview-token": token}).text
        assert gateways.http.get(f"{url}/page", params={"DAYTONA_SANDBOX_AUTH_KEY": token}).status_code == 401
        server.shutdown()
