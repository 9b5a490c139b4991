import multiprocessing
import time
from types import SimpleNamespace

from sandyard.gateway import relay_tracker
from sandyard.gateway.relay_tracker import LONGEST_WAIT_SECONDS, RelayTracker, shared_time
from sandyard.spec.runtime.host import GATEWAY_HEALTH_PATH
from sandyard.store.hosts.model import Host
from tests.support.control_plane.platform import make_settings
from tests.support.host.gateways import SH, running_gateways
from tests.support.waiting import eventually

SERVING = Host(id="i-2", first_seen_at=0, heartbeat_at=2)
DRAINED = SERVING.model_copy(update={"cordoned_at": 1})


def test_only_open_relays_are_reported_and_a_drained_host_waits_for_them_an_hour_at_most():
    reports = []
    hosts = SimpleNamespace(note_relaying=lambda _, now: reports.append(now) or DRAINED)
    open_relays = RelayTracker(SimpleNamespace(hosts=hosts), "i-2")
    open_relays.report(5)
    with open_relays.counting():
        for now in (10, 10 + LONGEST_WAIT_SECONDS, 11 + LONGEST_WAIT_SECONDS):
            open_relays.report(now)
    assert reports == [10, 10 + LONGEST_WAIT_SECONDS]


def test_a_worker_with_no_relay_of_its_own_leaves_the_load_balancer_with_the_others():
    store, drained_at = SimpleNamespace(hosts=SimpleNamespace(note_relaying=lambda *_: DRAINED)), shared_time()

    def relay():
        busy = RelayTracker(store, "i-2", drained_at)
        with busy.counting():
            busy.report(5)

    idle = RelayTracker(store, "i-2", drained_at)
    assert not idle.is_leaving
    worker = multiprocessing.get_context("fork").Process(target=relay)
    worker.start()
    worker.join()
    assert idle.is_leaving


def test_a_drained_host_leaves_the_load_balancer_and_finishes_what_it_relays(tmp_path, monkeypatch):
    monkeypatch.setattr(relay_tracker, "HEARTBEAT_SECONDS", 0.02)
    with running_gateways(tmp_path, make_settings({})) as gateways:
        record, reports = SERVING, {}
        gateways.store.hosts.note_relaying = lambda host_id, now: reports.update({host_id: now}) or record

        def health(machine):
            return gateways.http.get(gateways.url(machine) + GATEWAY_HEALTH_PATH).status_code

        box = gateways.sandbox(gateways.add(), via=gateways.other)
        command = box.commands.run("cat; echo whole", background=True, stdin=True, **SH)
        started_at = time.time()
        eventually(lambda: reports.get("i-2", 0) > started_at)
        assert (list(reports), health(gateways.other)) == (["i-2"], 200)
        record = DRAINED
        eventually(lambda: health(gateways.other) == 503)
        assert health(gateways.owner) == 200
        command.close_stdin()
        assert command.wait().stdout == "whole\n"
