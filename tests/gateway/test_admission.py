import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import e2b
import pytest
from botocore.exceptions import EndpointConnectionError

from sandyard.gateway import ready_waiter, server
from sandyard.guest import protocol
from sandyard.spec.runtime.host import GATEWAY_HEALTH_PATH
from sandyard.store.workspaces.model import Capture, Workspace
from sandyard.store.workspaces.requests import RequestFiles
from tests.support.host.gateways import SH
from tests.support.host.guest_agent import running_agent
from tests.support.waiting import eventually


@pytest.fixture
def reads(gateways, monkeypatch):
    """The ids whose records the gateways have read."""
    seen = []
    monkeypatch.setattr(gateways.store.workspaces, "get", lambda key: (gateways.records.get(key), seen.append(key))[0])
    return seen


def test_another_workspaces_token_is_refused(gateways, via, tmp_path):
    mine, theirs = gateways.add(), gateways.add()
    for token in (theirs.token, mine.traffic_token):
        box = gateways.sandbox(mine, via, token)
        with pytest.raises(e2b.AuthenticationException):
            box.commands.run(f"touch {tmp_path}/ran")
        with pytest.raises(e2b.AuthenticationException):
            box.files.write(f"{tmp_path}/written", "")
        with pytest.raises(e2b.AuthenticationException):
            box.is_running()
    assert not list(tmp_path.iterdir())
    for token in ({}, {"X-Access-Token": ""}, {"X-Access-Token": "é".encode()}):
        reply = gateways.http.get(
            gateways.url(via) + "/files?path=/etc/hostname", headers={"E2b-Sandbox-Id": mine.id} | token
        )
        assert reply.status_code == 401
        assert not any(fact in reply.text for fact in (mine.token, mine.host, mine.address, mine.image))


@pytest.mark.parametrize(
    "change", [{"state": "warm"}, {"state": "ended"}, {"ends_at": 1.0}, {"team": None}, {"state": "paused"}]
)
def test_only_a_live_workspace_is_found(gateways, change):
    box = gateways.sandbox(gateways.add(**change))
    assert box.is_running() is False
    with pytest.raises(e2b.SandboxNotRunningException):
        box.commands.run("true")
    with pytest.raises(e2b.SandboxNotRunningException):
        box.files.read("/etc/hostname")


def test_a_claim_and_a_kill_both_show_at_once(gateways, via):
    record = gateways.add(state="warm")
    box = gateways.sandbox(record, via)
    assert box.is_running() is False
    gateways.change(record, state="running")
    assert box.commands.run("echo up", **SH).stdout == "up\n"
    assert box.is_running() is True
    gateways.change(record, state="ended")
    assert box.is_running() is False


@pytest.mark.parametrize("state", ["starting", "pausing", "paused"])
def test_a_request_waits_until_the_record_says_running(gateways, via, reads, state, tmp_path):
    record = gateways.add(state=state, auto_resume=True)
    with ThreadPoolExecutor() as pool:
        result = pool.submit(gateways.sandbox(record, via).commands.run, f"echo up | tee {tmp_path}/ran", **SH)
        eventually(lambda: reads.count(record.id) >= 3, interval=0.01)
        assert not (tmp_path / "ran").exists()
        gateways.change(record, state="running")
        assert result.result().stdout == "up\n"
    assert (record.id in gateways.woken) == (state == "paused")


def test_a_sleeping_workspace_is_running_to_its_client_until_its_timeout(gateways, via):
    record = gateways.add(state="paused", is_asleep=True)
    box = gateways.sandbox(record, via)
    assert box.is_running() is True
    assert record.id not in gateways.woken
    with ThreadPoolExecutor() as pool:
        result = pool.submit(box.commands.run, "echo up", **SH)
        eventually(lambda: record.id in gateways.woken, interval=0.01)
        gateways.change(record, state="running", is_asleep=False)
        assert result.result().stdout == "up\n"
    assert gateways.sandbox(gateways.add(state="paused", is_asleep=True, ends_at=1.0)).is_running() is False


def test_a_request_and_the_pause_of_an_idle_workspace_each_see_the_other(gateways, via, reads, tmp_path):
    record, requests = gateways.add(), RequestFiles(gateways.owner)
    box = gateways.sandbox(record, via)
    command = box.commands.run("cat", background=True, stdin=True, **SH)
    asked_at = time.time()
    assert requests.last_request_at(record.id) >= asked_at, "its stream is open"
    command.kill()

    requests.mark(record.id)
    reads.clear()
    with ThreadPoolExecutor() as pool:
        result = pool.submit(box.commands.run, f"echo up | tee {tmp_path}/ran", **SH)
        eventually(lambda: reads.count(record.id) >= 3, interval=0.01)
        assert not (tmp_path / "ran").exists()
        requests.unmark(record.id)
        assert result.result().stdout == "up\n"
    eventually(lambda: asked_at - 1 < requests.last_request_at(record.id) < time.time() - 0.05)


def test_a_request_waits_for_a_forks_checkpoint_and_not_for_one_that_is_only_compared(gateways, monkeypatch):
    forking, compared = (gateways.add(capture=Capture(kind="fork", is_for_changes=each)) for each in (False, True))
    assert gateways.sandbox(compared).commands.run("echo up", **SH).stdout == "up\n"
    monkeypatch.setattr(ready_waiter, "MAX_WAIT_SECONDS", 0.1)
    assert gateways.http.get(f"{gateways.url()}/files?path=/", headers=gateways.headers(forking)).status_code == 503


def test_only_a_request_with_a_token_wakes_a_workspace(gateways):
    record = gateways.add(state="paused", auto_resume=True)
    assert gateways.sandbox(record).is_running() is False
    with pytest.raises(e2b.AuthenticationException):
        gateways.sandbox(record, token="wrong").commands.run("true")
    for port, status in ((8000, 401), (50005, 502)):
        headers = {"Host": f"{port}-{record.id}.example.com", "Authorization": "Bearer guess"}
        assert gateways.http.get(gateways.url(), headers=headers).status_code == status
    assert record.id not in gateways.woken


@pytest.mark.parametrize("old_address", ["127.0.0.2", "127.0.0.3"], ids=["old host is up", "old host is gone"])
def test_a_request_follows_a_workspace_that_has_moved(gateways, via, old_address, tmp_path):
    owner = {"host": gateways.owner.instance_id, "address": gateways.owner.address}
    record = gateways.add(host="i-" + old_address[-1], address=old_address)
    for machine in (gateways.owner, gateways.other):
        assert gateways.sandbox(record, machine).is_running()  # so that both have the old record in their cache
    gateways.change(record, generation=1, **owner)
    gateways.sandbox(record, via).files.write(f"{tmp_path}/file", "whole")
    assert (tmp_path / "file").read_text() == "whole"


def test_a_request_to_a_frozen_workspace_learns_that_it_is_paused(gateways):
    record = gateways.add(has_agent=False)
    box = gateways.sandbox(record)
    with socket.create_server(str(gateways.owner.agent_socket(record.id)), family=socket.AF_UNIX):
        assert box.is_running()
        gateways.change(record, state="paused")
        with pytest.raises(e2b.SandboxNotRunningException, match="it is paused"):
            box.commands.run("true")


def test_a_waiting_request_learns_why_the_start_failed(gateways, reads):
    record = gateways.add(state="starting", has_agent=False)
    with ThreadPoolExecutor() as pool:
        result = pool.submit(gateways.sandbox(record).commands.run, "true")
        eventually(lambda: record.id in reads, interval=0.01)
        gateways.change(record, state="ended", end_detail="the disk is full")
        with pytest.raises(e2b.SandboxNotRunningException, match="the disk is full"):
            result.result()


def test_a_request_learns_why_a_resume_failed_and_does_not_cause_another(gateways, reads):
    record = gateways.add(state="starting", generation=1, auto_resume=True, has_agent=False)
    with ThreadPoolExecutor() as pool:
        result = pool.submit(gateways.sandbox(record).commands.run, "true")
        eventually(lambda: record.id in reads, interval=0.01)
        gateways.change(record, state="paused", problem="it did not resume: no root filesystem")
        with pytest.raises(e2b.SandboxNotRunningException, match="no root filesystem"):
            result.result()
    unbootable = gateways.add(state="paused", auto_resume=True, problem="no init", boot_failed_at=time.time())
    with pytest.raises(e2b.SandboxNotRunningException, match=f"(?s)no init.*rescue/{unbootable.id}"):
        gateways.sandbox(unbootable).commands.run("true")
    assert {record.id, unbootable.id}.isdisjoint(gateways.woken)


@pytest.mark.parametrize(
    ("change", "words"),
    [({"state": "ended", "end_reason": "killed"}, "was not found: killed"), ({"state": "paused"}, "paused during")],
)
def test_a_command_learns_that_its_workspace_was_stopped_under_it(gateways, via, change, words):
    record = gateways.add(has_agent=False)
    with running_agent(gateways.owner.agent_socket(record.id)):
        command = gateways.sandbox(record, via).commands.run("cat", background=True, stdin=True, **SH)
        gateways.change(record, **change)
    with pytest.raises(e2b.SandboxNotRunningException, match=words):
        command.wait()


def test_the_wait_is_bounded(gateways, monkeypatch):
    monkeypatch.setattr(ready_waiter, "MAX_WAIT_SECONDS", 0)
    with pytest.raises(e2b.SandboxException, match="has not started"):
        gateways.sandbox(gateways.add(state="starting", has_agent=False)).commands.run("true")


def test_an_outage_of_the_store_is_not_a_dead_workspace(gateways, box, monkeypatch):
    def fail(_):
        raise EndpointConnectionError(endpoint_url="table")

    monkeypatch.setattr(gateways.store.workspaces, "get", fail)
    with pytest.raises(e2b.SandboxException, match="cannot reach the platform's records"):
        box.is_running()


def test_a_record_that_cannot_be_read_stays_out_of_the_log(gateways, box, monkeypatch, caplog):
    monkeypatch.setattr(gateways.store.workspaces, "get", lambda _: Workspace.model_validate({"token": "its-token"}))
    with pytest.raises(e2b.SandboxException, match="the platform's records"):
        box.is_running()
    assert "ValidationError" in caplog.text
    assert "its-token" not in caplog.text


@pytest.mark.parametrize("address", ["127.0.0.2", "127.0.0.3"], ids=["another gateway", "no gateway"])
def test_a_relay_does_not_go_round_for_ever(gateways, address):
    box = gateways.sandbox(gateways.add(host="i-gone", address=address))
    with pytest.raises(e2b.SandboxException, match="does not answer"):
        box.files.read("/etc/hostname")


def test_one_workspaces_requests_are_limited_and_its_neighbours_are_not(gateways, box, monkeypatch):
    monkeypatch.setattr(server, "MAX_REQUESTS", 1)
    command = box.commands.run("cat", background=True, stdin=True, **SH)
    with pytest.raises(e2b.RateLimitException, match="at most 1 requests"):
        box.commands.run("true")
    assert gateways.sandbox(gateways.add()).commands.run("echo fine", **SH).stdout == "fine\n"
    monkeypatch.undo()
    command.close_stdin()
    assert command.wait().exit_code == 0


@pytest.mark.parametrize(
    "answer",
    [
        b"x" * 100,
        b"OK 1\n" + protocol.HEADER.pack(protocol.MESSAGE, 2**31),
        b"OK 1\n" + protocol.frame(protocol.MESSAGE, b"[" * 50_000),
        b"OK 1\n" + protocol.message_frame({"pid": 1}) + protocol.message_frame({"code": "none"}),
    ],
    ids=["handshake", "huge frame", "deep message", "exit status"],
)
def test_a_broken_agent_gets_a_clear_error(gateways, answer):
    record = gateways.add(has_agent=False)

    def serve(listener):
        with listener.accept()[0] as connection:
            connection.sendall(answer)
            done.wait()

    done = threading.Event()
    with socket.create_server(str(gateways.owner.agent_socket(record.id)), family=socket.AF_UNIX) as listener:
        threading.Thread(target=serve, args=[listener], daemon=True).start()
        with pytest.raises(e2b.SandboxException, match="agent sent a malformed"):
            gateways.sandbox(record).commands.run("true")
        done.set()


def test_requests_that_name_no_workspace(gateways):
    assert gateways.http.get(gateways.url() + GATEWAY_HEALTH_PATH).status_code == 200
    for headers in ({}, {"E2b-Sandbox-Id": "../x"}, {"Host": "70000-abc.example.com"}):
        assert gateways.http.get(gateways.url() + "/files", headers=headers).status_code == 400
    assert gateways.http.get(gateways.url(), headers={"Host": "80-unknown.example.com"}).status_code == 502


def test_a_removed_teams_tokens_are_refused(gateways, public_port):
    record = gateways.add(team="gone")
    with pytest.raises(e2b.AuthenticationException, match="team was removed"):
        gateways.sandbox(record).commands.run("true")
    headers = {"E2b-Sandbox-Id": record.id, "E2b-Sandbox-Port": str(public_port)}
    assert gateways.http.get(gateways.url(gateways.owner), headers=headers).status_code == 401
