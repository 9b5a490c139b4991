"""Pause, resume, snapshots and forks through the SDK, on a small fleet."""

import os
import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from unittest import mock

import httpx
import pytest
from botocore.exceptions import EndpointConnectionError
from e2b import RateLimitException, Sandbox, SandboxException, SandboxNotFoundException, ServiceBusyException

from sandyard.gateway.store_cache import is_running
from sandyard.scheduler.cleanup.retention import GRACE_SECONDS, Retention
from sandyard.spec.runtime.settings import TeamSettings
from sandyard.store.snapshots.bucket import Snapshots
from sandyard.store.traces.secrets import TraceSecrets
from tests.support.control_plane.platform import make_settings, publish
from tests.support.waiting import eventually

pytestmark = pytest.mark.slow


def saved(store, box):
    eventually(lambda: store.workspaces.get(box.sandbox_id).is_released)


def sweep(store, later):
    for passes in range(2):
        Retention(store, time.time() + later + passes * (GRACE_SECONDS + 1)).run(time.monotonic() + 60)


def pause_without_s3(store, box):
    """The request gives up at once, and the pause goes on."""
    with (
        mock.patch("sandyard.scheduler.lifecycle.deadline.WAIT_SECONDS", 0),
        pytest.raises(SandboxException, match="504"),
    ):
        box.pause(retries=0)
    eventually(lambda: store.workspaces.get(box.sandbox_id).state == "paused")


def test_pause_answers_only_once_the_checkpoint_is_in_s3(store, box, s3_outage):
    pause_without_s3(store, box)
    url, key = os.environ["E2B_API_URL"], {"X-API-Key": os.environ["E2B_API_KEY"]}
    with mock.patch("sandyard.scheduler.lifecycle.deadline.WAIT_SECONDS", 1):
        late = httpx.post(f"{url}/sandboxes/{box.sandbox_id}/pause", headers=key, json={}, timeout=60)
    assert (late.status_code, late.headers["Retry-After"], "not in S3 yet" in late.text) == (504, "1", True)
    s3_outage.clear()
    box.pause()
    assert store.checkpoints.get(store.workspaces.get(box.sandbox_id).source).is_saved


def test_resume_prefers_its_host_and_says_when_memory_was_lost(store, fleet, box):
    fleet.add_host("i-2", fingerprint="another")
    fleet.wait_until_warm()
    assert [box.pause(), box.pause()] == [True, False]
    assert box.get_info().state.value == "paused"
    saved(store, box)
    box.connect()
    assert fleet.machines_of(box.sandbox_id) is fleet.hosts["i-1"].machines
    assert box.get_info().metadata == {"job": "7"}

    box.pause()
    saved(store, box)
    fleet.lose_host("i-1")
    eventually(lambda: all(host.lost_at or host.id == "i-2" for host in store.hosts.all()))
    box.connect()
    assert fleet.disk(box.sandbox_id).endswith(" work")
    assert box.get_info().metadata == {"job": "7", "sandyard.memory": "lost"}


def test_a_failed_upload_is_retried_and_protects_its_host_until_then(store, fleet, host, box, s3_outage):
    pause_without_s3(store, box)
    store.hosts.cordon("i-1", time.time())
    eventually(lambda: host.record.heartbeat_at > host.record.cordoned_at + 1)
    checkpoint = store.workspaces.get(box.sandbox_id).source
    assert (store.checkpoints.get(checkpoint).is_saved, host.record.is_drained, fleet.terminated) == (False, False, [])
    s3_outage.clear()
    eventually(lambda: "i-1" in fleet.terminated)
    assert store.checkpoints.get(checkpoint).is_saved


def test_before_the_upload_it_resumes_in_place_and_is_lost_with_its_host(store, fleet, box, s3_outage):
    pause_without_s3(store, box)
    box.connect()
    assert fleet.disk(box.sandbox_id).endswith(" work")
    pause_without_s3(store, box)
    fleet.lose_host("i-1")
    eventually(lambda: store.workspaces.get(box.sandbox_id).end_reason == "lost")


@pytest.fixture
def slow_capture(host, monkeypatch):
    """Requests run out of time at once, and captures wait until the event is set."""
    may_finish, capture = threading.Event(), host.machines.capture
    monkeypatch.setattr("sandyard.scheduler.lifecycle.deadline.WAIT_SECONDS", 0)
    monkeypatch.setattr(
        host.machines, "capture", lambda *more, **options: may_finish.wait() and capture(*more, **options)
    )
    yield may_finish
    may_finish.set()


def test_a_snapshot_whose_upload_outlasts_the_call_has_its_name_and_can_be_used(store, fleet, box, s3_outage):
    with mock.patch("sandyard.scheduler.lifecycle.deadline.WAIT_SECONDS", 1):
        snapshot = box.create_snapshot("prepared")
    assert [each.names for each in (snapshot, *Sandbox.list_snapshots().next_items())] == [["prepared"]] * 2
    assert box.kill()
    assert fleet.disk(Sandbox.create("prepared").sandbox_id).endswith(" work")
    assert not store.checkpoints.get(snapshot.snapshot_id).is_saved

    s3_outage.clear()
    saved(store, box)
    sweep(store, later=1000)
    assert store.checkpoints.find_snapshot("red", "prepared").is_saved


def test_a_fork_that_outlasts_the_call_has_its_children_and_a_kill_waits_for_it(store, fleet, box, slow_capture):
    forks = box.fork(count=2)
    with pytest.raises(ServiceBusyException, match="still being saved"):
        box.kill(retries=0)
    assert [store.workspaces.get(each.sandbox_id).state for each in forks] == ["starting"] * 2
    assert not is_running(store.workspaces.get(box.sandbox_id)), "the gateway would let a later write into the forks"

    slow_capture.set()
    with mock.patch("sandyard.scheduler.lifecycle.deadline.WAIT_SECONDS", 50):
        assert box.kill()
    assert all(fleet.disk(each.sandbox_id).endswith(" work") for each in forks)


def test_a_promised_snapshot_that_fails_ends_what_waits_for_it_and_is_removed(store, host, box, slow_capture):
    host.machines.broken = {"capture": "the volume is full"}
    box.create_snapshot("prepared")
    waiting = Sandbox.create("prepared")
    slow_capture.set()

    assert "did not start" in eventually(lambda: store.workspaces.get(waiting.sandbox_id).end_detail)
    assert box.get_info().metadata["sandyard.problem"] == "the volume is full"
    sweep(store, later=1000)
    assert store.checkpoints.find_snapshot("red", "prepared") is None


def test_what_is_kept_is_shrunk_first_and_every_upload_is_sealed(host, box):
    box.fork()
    box.create_snapshot(mode="filesystem")
    box.pause()
    assert host.machines.shrunk == [(box.sandbox_id, False), (box.sandbox_id, True)]
    assert len(host.machines.sealed) >= 3


def test_a_pause_or_resume_that_fails_loses_nothing(store, fleet, host, box):
    host.machines.broken = {"capture, once frozen": "the volume is full"}
    with pytest.raises(SandboxException, match="it runs on: the volume is full"):
        box.pause()
    assert not host.machines.frozen
    host.machines.broken = {"start": "no memory"}
    box.pause()
    with pytest.raises(SandboxException, match="is still paused: it did not resume: no memory"):
        box.connect()
    assert box.get_info().metadata["sandyard.problem"] == "it did not resume: no memory"
    host.machines.broken = {}
    box.connect()
    assert fleet.disk(box.sandbox_id).endswith(" work")


def test_a_resume_that_outlasts_its_timeout_is_paused_again_whoever_wants_its_permit(store, fleet, host, box):
    box.pause()
    publish(store, make_settings(teams={"red": TeamSettings(images=["base"], max_running=1)}))
    host.stop()
    with (
        mock.patch("sandyard.scheduler.lifecycle.deadline.WAIT_SECONDS", 1),
        pytest.raises(SandboxException, match="still resuming"),
    ):
        box.connect(timeout=1, retries=0)
    with pytest.raises(RateLimitException, match="over quota"):
        Sandbox.create(retries=0)
    assert store.workspaces.expire(store.workspaces.get(box.sandbox_id), time.time()) is None
    host.start()
    eventually(lambda: box.get_info().metadata.get("sandyard.problem") == "it did not resume: its time-out came first")
    assert fleet.disk(box.connect().sandbox_id).endswith(" work")


def test_the_time_that_a_resume_takes_does_not_count_against_its_timeout(store, host, box, monkeypatch):
    box.pause()
    start, finished = host.machines.start, []

    def slowly(*arguments, **options):
        time.sleep(2)
        finished.append(time.time())
        return start(*arguments, **options)

    monkeypatch.setattr(host.machines, "start", slowly)
    box.connect(timeout=100)
    assert store.workspaces.get(box.sandbox_id).ends_at >= finished[0] + 100


def test_a_checkpoint_evicted_between_its_upload_and_its_record_is_still_saved(store, fleet, host, box, monkeypatch):
    mark_saved = store.checkpoints.mark_saved

    def fail_once(checkpoint_id):
        monkeypatch.setattr(store.checkpoints, "mark_saved", mark_saved)
        host.machines.cache.discard(f"checkpoints/{checkpoint_id}")
        raise EndpointConnectionError(endpoint_url="dynamodb")

    monkeypatch.setattr(store.checkpoints, "mark_saved", fail_once)
    box.pause()
    saved(store, box)
    assert fleet.disk(box.connect().sandbox_id).endswith(" work")


def test_memory_can_be_left_out_and_is_then_not_said_to_be_lost(store, fleet, host, box):
    def restored_memory(started):
        fleet.machines_of(started.sandbox_id)
        record = store.workspaces.get(started.sandbox_id)
        assert not record.memory_lost
        return record.restore_memory

    assert not restored_memory(Sandbox.create(box.create_snapshot(mode="filesystem").snapshot_id))
    box.pause(mode="filesystem")
    assert not restored_memory(box.connect())
    box.pause()
    assert not restored_memory(box.connect(on_resume="reboot"))
    box.beta_pause()
    assert restored_memory(box.connect())


def test_a_workspaces_own_retention_and_the_older_routes(store, box):
    def post(route, **body):
        url, key = os.environ["E2B_API_URL"], {"X-API-Key": os.environ["E2B_API_KEY"]}
        return httpx.post(f"{url}/sandboxes/{box.sandbox_id}/{route}", headers=key, json=body, timeout=60).status_code

    assert (post("resume"), post("refreshes", duration=3000)) == (409, 204)
    assert store.workspaces.get(box.sandbox_id).ends_at > time.time() + 2000
    box.pause()
    assert post("resume", timeout=100, autoPause=False) == 201
    box.set_paused_retention(3600)
    box.pause()
    info = box.get_info()
    assert round((info.paused_expires_at - info.end_at).total_seconds()) == 3600
    sweep(store, later=3700)
    assert store.workspaces.get(box.sandbox_id).end_reason == "expired"


def test_racing_pause_resume_and_kill_end_in_one_valid_state(store, fleet, host):
    chance = random.Random(7)

    def act(call, delay):
        time.sleep(delay)
        with suppress(SandboxNotFoundException):
            call()

    boxes = [Sandbox.create() for _ in range(4)]
    doomed = boxes[:2]
    calls = [call for box in boxes for call in (box.pause, box.connect, box.pause, box.connect)]
    calls += [box.kill for box in doomed]
    with ThreadPoolExecutor(len(calls)) as threads:
        list(threads.map(act, calls, [chance.uniform(0, 0.6) for _ in calls]))

    def is_at_rest():
        records = store.workspaces.get_many({box.sandbox_id for box in boxes})
        running = {each.id for each in records.values() if each.state == "running"}
        assert all(each.is_released for each in records.values() if each.id not in running)
        assert {each.id for each in records.values() if each.state == "ended"} == {box.sandbox_id for box in doomed}
        return (host.machines.workspaces(), host.record.used_slots) == (running, len(running))

    eventually(is_at_rest)
    assert [fleet.disk(box.connect().sandbox_id) for box in boxes[2:]] == [fleet.serving().id] * 2


def test_it_pauses_at_its_timeout_and_traffic_wakes_it_only_if_asked(store, fleet, host):
    waking, sleeping = (
        Sandbox.create(timeout=1, lifecycle={"on_timeout": "pause", "auto_resume": on}) for on in (True, False)
    )
    for box in (waking, sleeping):
        saved(store, box)
        store.ticks.ask_to_resume("tick", box.sandbox_id)
    assert [store.workspaces.get(box.sandbox_id).generation for box in (waking, sleeping)] == [1, 0]


def test_a_draining_host_pauses_what_is_left_at_its_deadline(store, fleet, box):
    publish(store, make_settings(fleet={"drain_seconds": 1}))
    fleet.add_host("i-2")
    fleet.wait_until_warm()
    store.hosts.cordon("i-1", time.time())
    eventually(lambda: "i-1" in fleet.terminated)
    store.ticks.ask_to_resume("tick", box.sandbox_id)
    assert fleet.machines_of(box.sandbox_id) is fleet.hosts["i-2"].machines
    assert fleet.disk(box.sandbox_id).endswith(" work")


def test_forks_start_equal_with_their_own_tokens_and_count_against_the_quota(store, fleet, box):
    publish(store, make_settings(teams={"red": TeamSettings(images=["base"], max_running=2)}))
    *forks, refused = box.fork(count=3)
    assert isinstance(refused, RateLimitException)
    assert {fleet.disk(each.sandbox_id) for each in forks} == {fleet.disk(box.sandbox_id)}
    records = store.workspaces.get_many({each.sandbox_id for each in (box, *forks)}).values()
    assert len({record.token for record in records}) == 3
    assert all((record.env, record.metadata) == ({"A": "b"}, {"job": "7"}) for record in records)


def test_snapshots_are_named_listed_used_and_deleted_by_their_team_alone(store, fleet, box):
    older = box.create_snapshot("prepared")
    fleet.write(box.sandbox_id, " more")
    newer = box.create_snapshot("prepared")
    paginator = Sandbox.list_snapshots(limit=1)
    assert [(each.snapshot_id, each.names) for _ in range(2) for each in paginator.next_items()] == [
        (newer.snapshot_id, ["prepared"]),
        (older.snapshot_id, []),
    ]
    assert not paginator.has_next
    assert fleet.disk(Sandbox.create(older.snapshot_id).sandbox_id).endswith(" work")
    assert fleet.disk(Sandbox.create("prepared").sandbox_id).endswith(" more")

    with pytest.raises(SandboxException, match="would be read as an image"):
        box.create_snapshot("base:prepared")

    stranger = {"api_key": store.api_keys.create("blue", "ci", 0)}
    assert Sandbox.list_snapshots(**stranger).next_items() == []
    assert not Sandbox.delete_snapshot(older.snapshot_id, **stranger)
    with pytest.raises(SandboxException, match="404"):
        Sandbox.create(older.snapshot_id, **stranger)
    assert [Sandbox.delete_snapshot("prepared") for _ in range(2)] == [True, False]


def test_retention_comes_from_the_stack_and_spares_what_is_needed(store, fleet, box):
    publish(store, make_settings(keep_paused_seconds=50_000, keep_checkpoints_seconds=20_000))
    snapshot = box.create_snapshot().snapshot_id
    for _ in range(2):
        box.connect().pause()
        saved(store, box)
    latest = store.workspaces.get(box.sandbox_id).source

    assert (store.workspaces.get(box.sandbox_id).token, "access-token") in TraceSecrets(store).get(latest).values
    sweep(store, later=1000)
    assert set(Snapshots(store).ids("checkpoints/")) == {f"checkpoints/{each}" for each in (snapshot, latest)}
    sweep(store, later=30_000)
    assert Snapshots(store).ids("checkpoints/") == [f"checkpoints/{latest}"]
    sweep(store, later=60_000)
    sweep(store, later=70_000)
    record = store.workspaces.get(box.sandbox_id)
    assert (record.end_reason, record.env, Snapshots(store).ids("checkpoints/")) == ("expired", {}, [])
    assert [TraceSecrets(store).get(each).values for each in (snapshot, latest)] == [[], []]


def test_the_paused_quota(store, fleet, box):
    publish(store, make_settings(teams={"red": TeamSettings(images=["base"], max_paused=1)}))
    other = Sandbox.create()
    box.pause()
    for over in (other.pause, lambda: Sandbox.create(lifecycle={"on_timeout": "pause"})):
        with pytest.raises(RateLimitException, match="over quota: team red may have 1 paused"):
            over()
    box.connect()
    assert other.pause()
