"""What the host agent does for creates that wait for a start."""

import asyncio
import threading

import pytest
from e2b import Sandbox

from sandyard.gateway.start_watch import watch_start
from sandyard.spec.image.model import ImageSpec, Resources
from sandyard.spec.runtime.settings import ImageSettings
from tests.support.control_plane.platform import make_settings, publish
from tests.support.waiting import eventually

pytestmark = pytest.mark.slow


@pytest.fixture
def host(store, fleet):
    spec = ImageSpec(resources=Resources(memory="128MiB", disk="1GiB"))
    publish(store, make_settings({"base": ImageSettings(spec=spec, warm=1)}))
    host = fleet.add_host("i-1")
    fleet.wait_until_warm()
    return host


def test_the_gateway_gets_a_start_that_the_inbox_has_not_announced(store, host, monkeypatch):
    monkeypatch.setattr("sandyard.host.agent.HEARTBEAT_SECONDS", 600)
    monkeypatch.setattr("sandyard.gateway.start_watch._LONGEST_SECONDS", 60)
    monkeypatch.setattr("sandyard.host.start_watchers.LONGEST_WATCH_SECONDS", 60)
    monkeypatch.setattr(store.inboxes, "notify_workspace_changed", lambda *_: None)
    host._running[0].start_watchers.listen(host._machine.start_socket)
    _, unpooled = Sandbox.create(), Sandbox.create().sandbox_id
    assert store.workspaces.get(unpooled).state == "starting"
    assert asyncio.run(watch_start(host._machine, unpooled))
    assert store.workspaces.get(unpooled).state == "running"


def test_a_pool_is_not_refilled_while_creates_queue(store, fleet, host, monkeypatch):
    may_start, start, reconciler = threading.Event(), host.machines.start, host._running[0]._reconciler
    monkeypatch.setattr(host.machines, "start", lambda *given, **more: may_start.wait(60) and start(*given, **more))
    monkeypatch.setattr("sandyard.host.reconciler.REFILLS_PER_VERSION", 0)
    try:
        boxes = [Sandbox.create() for _ in range(10)]  # one is warm, eight start at once, and one queues
        eventually(lambda: {box.sandbox_id for box in boxes[1:]} <= reconciler.records.keys())
        monkeypatch.setattr("sandyard.host.reconciler.REFILLS_PER_VERSION", 2)
        heard_at = host.record.heartbeat_at
        for _ in range(2):
            heard_at = eventually(lambda since=heard_at: (now := host.record.heartbeat_at) > since and now)
        assert host.record.used_slots == len(boxes)
    finally:
        may_start.set()
    eventually(lambda: store.workspaces.warm_ids(fleet.serving().name, 1))
