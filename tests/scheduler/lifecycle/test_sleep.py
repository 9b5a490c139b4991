"""Idle workspaces, through the real SDK, API, tick, agent and snapshot store."""

import time

import pytest
from e2b import RateLimitException, Sandbox, SandboxNotFoundException

from sandyard.scheduler.cleanup.retention import Retention
from sandyard.scheduler.fleet.sleepers import has_sleepers
from sandyard.scheduler.tick import wake_workspace
from sandyard.spec.runtime.settings import TeamSettings
from sandyard.store.dynamo.table import key
from tests.support.control_plane.platform import make_settings, publish
from tests.support.waiting import eventually


@pytest.fixture(autouse=True)
def _quick_samples(monkeypatch):
    for name, value in {
        "meter.SAMPLE_SECONDS": 0.1,
        "manager.METER_SECONDS": 0.05,
        "pausing.RETRY_SECONDS": 0.2,
    }.items():
        monkeypatch.setattr(f"sandyard.host.overcommit.{name}", value)


def allow(store, **red):
    publish(store, make_settings(teams={"red": TeamSettings(images=["base"], **red)}))


def record_of(store, box):
    return store.workspaces.get(box.sandbox_id)


def put_to_sleep(store, box):
    asleep = eventually(lambda: store.pauses.put_to_sleep(record_of(store, box), memory=True))
    store.inboxes.notify_workspace_changed(asleep.host, asleep.id)
    return eventually(lambda: (record := record_of(store, box)).is_released and record)


def test_an_idle_workspace_sleeps_and_wakes_as_if_it_had_been_running(store, fleet, host, box):
    before, disk = box.get_info(), fleet.disk(box.sandbox_id)
    allow(store, idle_pause_seconds=1, max_running=1, max_paused=0, max_lifetime=1000)
    eventually(lambda: record_of(store, box).is_released)
    allow(store, max_running=1, max_paused=0, max_lifetime=1000)
    assert box.sandbox_id not in host.machines.workspaces()
    assert box.get_info() == before
    assert [each.state.value for each in Sandbox.list().next_items()] == ["running"]
    assert has_sleepers(store, "default", time.time())

    Sandbox.connect(box.sandbox_id, timeout=400)
    box.set_timeout(500)
    asleep = record_of(store, box)
    assert (asleep.state, asleep.ends_at - time.time()) == ("paused", pytest.approx(500, abs=10))

    wake_workspace(store, box.sandbox_id)
    assert fleet.disk(box.sandbox_id) == disk
    awake = record_of(store, box)
    assert (awake.ends_at, awake.run, awake.memory_lost) == (asleep.ends_at, asleep.run, False)
    assert not has_sleepers(store, "default", time.time())


def test_it_keeps_its_running_permit_until_its_owner_pauses_it(store, fleet, host):
    allow(store, max_running=1)
    box = Sandbox.create()
    put_to_sleep(store, box)
    with pytest.raises(RateLimitException, match="over quota"):
        Sandbox.create(retries=0)
    assert box.create_snapshot().snapshot_id, "which wakes it"
    put_to_sleep(store, box)
    with pytest.raises(RateLimitException, match="over quota"):
        Sandbox.create(retries=0)

    assert box.pause()
    assert box.get_info().state.value == "paused"
    assert not record_of(store, box).wakes_on_traffic(time.time())
    assert Sandbox.create().kill()
    assert box.connect().get_info().state.value == "running"


def test_its_timeout_kills_or_pauses_it_in_its_sleep(store, host):
    killed, paused = Sandbox.create(), Sandbox.create(lifecycle={"on_timeout": "pause"})
    for box in (killed, paused):
        put_to_sleep(store, box)
        box.set_timeout(1)
    eventually(lambda: paused.get_info().state.value == "paused")
    with pytest.raises(SandboxNotFoundException):
        killed.get_info()
    assert not killed.kill()
    ended_at = paused.get_info().end_at

    Retention(store, time.time()).run(time.monotonic() + 60)
    assert record_of(store, killed).end_reason == "expired"
    assert (record_of(store, paused).is_asleep, paused.get_info().end_at) == (False, ended_at)
    assert paused.connect().get_info().state.value == "running"


def test_it_stays_awake_while_it_has_work_or_would_lose_something(store, fleet, host):
    control, requests = host.machines.control, host.requests
    commanding, connected, requested, idle = boxes = [Sandbox.create() for _ in range(4)]
    control.with_commands.add(commanding.sandbox_id)
    control.connected.add(connected.sandbox_id)
    with requests.serving(requested.sandbox_id):
        host.machines.broken["saving memory"] = "the volume is full"
        allow(store, idle_pause_seconds=1)
        eventually(lambda: "the volume is full" in (record_of(store, idle).problem or ""))
        assert record_of(store, idle).paused_at is None

        older_host = key("hosts", "i-older")  # whose gateway would not wake it
        store.hosts._table.put(older_host | {"taken": 0})
        eventually(lambda: record_of(store, idle).state == "running")
        host.machines.broken.clear()
        time.sleep(1)
        assert [record_of(store, box).state for box in boxes] == ["running"] * 4

        store.hosts._table.delete(older_host)
        eventually(lambda: record_of(store, idle).is_released)
        assert [record_of(store, box).state for box in boxes[:3]] == ["running"] * 3


def test_auto_stop_pauses_it_in_plain_sight_once_requests_stop(store, fleet, host, box):
    host.machines.control.connected.add(box.sandbox_id)  # which does not count
    with host.requests.serving(box.sandbox_id):
        store.pauses.set_auto_stop(box.sandbox_id, "red", time.time(), 1)
        time.sleep(2)
        assert record_of(store, box).state == "running"
    eventually(lambda: box.get_info().state.value == "paused")
    assert not record_of(store, box).wakes_on_traffic(time.time())
