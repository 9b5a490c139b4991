"""Checks the invariants about time: that repeated ticks change nothing, and what is left once the faults stop."""

from collections import Counter
from itertools import pairwise

from sandyard.scheduler import tick
from sandyard.scheduler.fleet.auto_scaling import AutoScaling
from sandyard.spec.runtime.templates import is_template
from tests.simulation.checks.invariants import counts_as_running, reservation_of
from tests.simulation.checks.violation import require
from tests.simulation.fakes.meter import WRITE_LIMIT

SETTLE_SECONDS = 1500
STILL_SECONDS = 70
# Each round may uncover one more step: a launch, its enrolment, a loss, its clearing up.
ROUNDS_TO_REST = 4


def check_repeated_ticks(world):
    """With time stopped, and so beside whichever tick is half way through its round."""
    clock, group = world.clock, world.group

    def state():
        items = (
            item for prefix in ("host", "releases", "builds", "workspace") for item in world.dynamo.peek_all(prefix)
        )
        return {repr(item) for item in items} | group.machines.keys()

    states, sizes = [], []
    while len(states) < 2 or states[-1] != states[-2]:
        if len(states) > ROUNDS_TO_REST:
            require(10, False, "ticks keep changing things", *states[-1] - states[-2])
        with world.frozen():
            tick.run_round(world.store, AutoScaling(world), clock.time())
        states.append(state())
        closed = {host["id"] for host in world.dynamo.peek_all("host#") if host.keys() & {"cordoned_at", "lost_at"}}
        sizes.append((group.desired, closed, set(group.leaving)))
    for earlier, later in pairwise(sizes):
        require(10, later[0] <= earlier[0] or later[1:] != earlier[1:], "a repeated tick grew the fleet", *sizes)


def _members(world):
    return filter(None, (world.dynamo.peek(f"host#{host_id}") for host_id in world.group.machines))


def check_settling(world, invariants, acknowledged):
    deadline = world.clock.now + SETTLE_SECONDS
    while (problem := next(_unsettled(world, invariants), None)) and world.clock.now < deadline:
        world.clock.run_for(10)
    require(problem and problem[0], not problem, f"after {SETTLE_SECONDS} s without faults", problem)
    for workspace_id in acknowledged:
        record = world.dynamo.peek(f"workspace#{workspace_id}")
        require(11, record and (record["state"] != "ended" or "end_reason" in record), "it vanished", workspace_id)
    for partition, units in world.dynamo.meter.peaks("write")[:1]:
        require(12, units < WRITE_LIMIT, f"{units} write units a second on {partition}")


def _unsettled(world, invariants):
    held = [record for record in invariants.workspaces.values() if not record["is_released"]]
    for record in held:
        if record["state"] not in ("warm", "running") or record.keys() & {"capture", "unsaved", "build"}:
            yield 11, "it is stuck", record
        if record["host"] not in world.group.machines:
            yield 11, "its host is gone, and it does not say so", record
    yield from _unfinished_templates(world)
    for record in invariants.workspaces.values():
        if record["state"] == "paused" and record.get("is_moving") and _could_resume(world, invariants, record):
            yield 11, "it left one host and never reached another", record
    if (index := {item["sk"] for item in world.dynamo.peek_all("hosts")}) != world.group.machines.keys():
        yield 13, "the host index is not the fleet", index
    for host in _members(world):
        machine, records = world.group.machines[host["id"]], [each for each in held if each["host"] == host["id"]]
        if host["health"] != "ready" or "cordoned_at" in host or machine.template != world.group.template:
            yield 13, "a host is on its way in or out", host
        if machine.kept or machine.running != {record["id"] for record in records}:
            yield 13, "an orphan", machine.running, records
        if host.get("rooms", set()) != {reservation_of(record).name for record in records}:
            yield 13, "a stray reservation", host, records
    yield from _unfilled_pools(world, held)
    if world.clock.now - world.group.changed_at < STILL_SECONDS:
        yield 13, "the fleet's size keeps changing"


def _unfinished_templates(world):
    if queue := list(world.dynamo.peek_all("build-queue")):
        yield 11, "a template's build is still in the queue", queue
    for build in world.dynamo.peek_all("builds#"):
        if is_template(build["image"]) and build["state"] in ("queued", "building"):
            yield 11, "a template's build was forgotten", build


def _could_resume(world, invariants, record):
    running = sum(
        each.get("team") == record["team"] and counts_as_running(each) for each in invariants.workspaces.values()
    )
    limit = world.settings.teams[record["team"]].max_running
    return (limit is None or running < limit) and len(world.group.machines) < world.settings.fleet.max_hosts


def _unfilled_pools(world, held):
    warm = Counter((record["image"], record["version"]) for record in held if record["state"] == "warm")
    releases = [release for release in world.dynamo.peek_all("releases") if "current" in release]
    wanted = Counter({(release["image"], release["current"]["id"]): release["pool_size"] for release in releases})
    shards = {release["image"]: release["pool_shards"] for release in releases}
    if any(record["state"] == "warm" and record["pool_shard"] >= shards[record["image"]] for record in held):
        yield 13, "a warm workspace is in a shard that nobody reads", shards
    is_full = len(world.group.machines) >= world.settings.fleet.max_hosts
    if warm - wanted or (wanted - warm and not is_full) or any("incoming" in release for release in releases):
        yield 13, "the pools are not as they should be", warm, wanted
