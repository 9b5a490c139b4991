"""Hosts that crash, are cut off, are drained or vanish."""

import asyncio
import json
import secrets
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

from e2b import AsyncSandbox, Sandbox

from sandyard.client.traces import assess_trace
from sandyard.spec.runtime.snapshots import MANIFESTS_PREFIX
from sandyard.spec.runtime.trace import SEGMENTS_PREFIX
from sandyard.store.runs.model import Run
from sandyard.store.traces import events
from sandyard.store.traces.bucket import Traces
from tests.support.stack.demo_api import CALL, echoing_api
from tests.support.stack.deployment import output, wait_until_it_says
from tests.support.stack.local_host import PROCESSES
from tests.support.waiting import eventually

WRITE = "DynamoDB_20120810.(UpdateItem|TransactWriteItems)"
UNTIL_GO = "until [ -e go ]; do sleep 0.2; done; echo finished"


def stream_through_each_host(fleet, box):
    """The load balancer takes turns."""
    return [box.commands.run(UNTIL_GO, background=True, timeout=0) for _ in fleet.hosts]


def finish(box, streams):
    box.files.write("go", "")
    assert [stream.wait().stdout for stream in streams] == ["finished\n"] * len(streams)


def test_the_leak_check_sees_all_that_a_forgotten_workspace_holds(two_hosts):
    host = two_hosts.hosts[0]
    box = two_hosts.create_on(host)
    box.commands.run("true")
    (host.run_dir / "agents" / box.sandbox_id).unlink()
    assert host.leaks().keys() >= {"records", "processes", "cgroups", "mounts", "loop devices", "links", "folders"}


def test_fault_04_a_hosts_processes_are_killed_at_each_step_of_a_workspaces_life(two_hosts):
    host = two_hosts.hosts[0]

    @contextmanager
    def crashing_at(what, *call):
        """The host cannot get past that call, so it dies with the step half done."""
        with two_hosts.cloud.losing(what, *call, sender=host.address) as struck:
            yield
            eventually(struck)
            host.kill(*PROCESSES)
        host.wait_until_serving()

    with crashing_at("request", WRITE, "was_warm"):
        box = two_hosts.create_on(host)  # which the pool replaces
    box.files.write("work", "kept")
    box.commands.run("exec sleep 4242", background=True, timeout=0).disconnect()

    with ThreadPoolExecutor(1) as thread:
        claiming = thread.submit(two_hosts.create_on, host)
        eventually(host.is_booting_one, interval=0.002)
        host.kill(*PROCESSES)
        host.wait_until_serving()
        assert output(claiming.result(), "echo claimed") == "claimed"

        for name in PROCESSES:
            host.kill(name)
            host.wait_until_serving()
            assert "sleep 4242" in output(box, "ps -eo args"), name

        with crashing_at("request", WRITE, '"starting"', "origin"):
            [fork] = box.fork()
        assert fork.files.read("work") == "kept"

        with crashing_at("request", f"^PUT .*/{MANIFESTS_PREFIX}"):
            with crashing_at("request", WRITE, box.sandbox_id, "paused_at"):
                pausing = thread.submit(box.pause, request_timeout=300)
            assert not pausing.done(), "it is not in S3 yet"
        pausing.result()
        eventually(lambda: two_hosts.record(box).is_released)

        with crashing_at("request", WRITE, box.sandbox_id, "origin"):
            connecting = thread.submit(box.connect, request_timeout=300)
        assert connecting.result().files.read("work") == "kept"

    with crashing_at("reply", WRITE, box.sandbox_id, "is_released"):
        box.kill()
    assert two_hosts.record(box).end_reason == "killed"
    assert "complete" in two_hosts.stack.sandyard("trace", box.sandbox_id, "--verify").stdout


def test_fault_03_a_host_is_cut_from_the_store_and_reconnects(two_hosts):
    cut, other = two_hosts.hosts
    two_hosts.stack.set_secret("sandyard/demo-api", secrets.token_hex(16))
    stranded, survivor = two_hosts.create_on(cut), two_hosts.create_on(other)
    # One of these keeps the instance from ending once it is lost.
    streams = stream_through_each_host(two_hosts, survivor)

    def on_record():
        return cut.record, two_hosts.store.workspaces.get_many(held), two_hosts.store.workspaces.ids_on_host(cut.id)

    with echoing_api(two_hosts.cloud) as keys_sent:
        calls = stranded.commands.run(f"for n in $(seq 600); do {CALL}; sleep 0.5; done", background=True, timeout=0)
        wait_until_it_says(calls, "you sent Bearer")
        two_hosts.settle()
        with two_hosts.cloud.cutting_off(cut.address):
            held = cut.workspaces()
            wait_until_it_says(calls, "lost touch")
            sent_in_all = len(keys_sent)
            eventually(lambda: two_hosts.healthy() == {other.id}, interval=0.5)
            assert [output(survivor, "echo served") for _ in range(4)] == ["served"] * 4

            two_hosts.ticking_until(lambda: cut.record.lost_at and not two_hosts.store.workspaces.ids_on_host(cut.id))
            assert two_hosts.record(stranded).end_reason == "lost"
            assert cut.workspaces() == held, "silence alone destroys nothing"
            as_lost = on_record()
        eventually(lambda: "lease is lost" in cut.log() and not cut.workspaces())
        assert len(keys_sent) == sent_in_all
    assert on_record() == as_lost
    finish(survivor, streams)


def test_fault_06_a_host_is_drained_during_claims_and_relayed_streams(two_hosts):
    leaving, staying = two_hosts.hosts
    last, streamer = two_hosts.create_on(leaving), two_hosts.create_on(staying)
    streams, done = stream_through_each_host(two_hosts, streamer), threading.Event()

    def keep_claiming():
        rounds = 0
        while not (rounds and done.wait(0.3)):
            with Sandbox.create() as box:
                assert output(box, "hostname") == box.sandbox_id
            rounds += 1

    with ThreadPoolExecutor(2) as threads:
        claimers = [threads.submit(keep_claiming) for _ in range(2)]
        try:
            two_hosts.drain(leaving.id)
            two_hosts.ticking_until(lambda: leaving.workspaces() == {last.sandbox_id})
            assert (two_hosts.instances()[leaving.id], output(last, "echo kept")) == ("InService", "kept")
            last.kill()
            two_hosts.ticking_until(lambda: leaving.id not in two_hosts.healthy())
        finally:
            done.set()
    for claimer in claimers:
        claimer.result()
    two_hosts.stack.tick()
    assert leaving.id in two_hosts.cloud.status().hosts, "it holds nothing, but still relays a stream"
    finish(streamer, streams)
    two_hosts.ticking_until(lambda: leaving.id not in two_hosts.cloud.status().hosts)


async def test_fault_08_a_host_is_lost_in_the_middle_of_a_trace(two_hosts):
    host, traces = two_hosts.hosts[0], Traces(two_hosts.store)
    box = await AsyncSandbox.connect(two_hosts.create_on(host).sandbox_id)
    for number in range(3):
        await box.commands.run(f"echo step-{number}")
    eventually(lambda: b"step-2" in b"".join(traces.read(box.sandbox_id)), interval=0.5)
    with two_hosts.cloud.losing("request", f"^PUT .*/{SEGMENTS_PREFIX}", sender=host.address):
        await box.commands.run("echo step-3")
        streams = [await box.commands.run(UNTIL_GO, background=True, timeout=0) for _ in two_hosts.hosts]
        host.unplug()
    two_hosts.change(min_hosts=1)

    # No reset comes, so only the gateway that relays one of them can tell.
    waits = [asyncio.ensure_future(stream.wait()) for stream in streams]
    [relayed], _ = await asyncio.wait(waits, timeout=120, return_when=asyncio.FIRST_COMPLETED)
    assert relayed.exception()
    for wait, stream in zip(waits, streams, strict=True):
        wait.cancel()
        await stream.disconnect()
    await asyncio.to_thread(two_hosts.ticking_until, lambda: two_hosts.record(box).end_reason == "lost")
    assert not await box.is_running()

    lines = list(traces.read(box.sandbox_id))
    assert [json.loads(line)["number"] for line in lines] == list(range(1, len(lines) + 1))
    assert [b"step-%d" % number in b"".join(lines) for number in range(4)] == [True, True, True, False]
    is_intact, summary = assess_trace(events.verify(box.sandbox_id, lines), Run.of(two_hosts.record(box)))
    assert (is_intact, "is truncated" in summary, "Its host was lost" in summary) == (False, True, True)
