"""Every workspace of an overcommitted fleet grows to its full size at once, and an idle pool takes one host."""

from functools import partial

import pytest

from sandyard.spec.image.model import ImageSpec
from sandyard.spec.runtime.settings import ImageSettings, TeamSettings
from sandyard.spec.units import GIB
from sandyard.store.ticks import WOKEN
from tests.simulation.checks.invariants import Invariants
from tests.simulation.fakes.clock import Process
from tests.simulation.scenario import add_history
from tests.simulation.world import World, in_own_process
from tests.support.control_plane.platform import make_settings

MEMORY, DISK, COUNT, TIMEOUT = GIB, 8 * GIB, 16, 5000


def _world(warm=0):
    image = ImageSettings(spec=ImageSpec(resources={"memory": MEMORY, "disk": DISK}), warm=warm)
    fleet = {"min_hosts": 1, "max_hosts": 1, "overcommit": 8, "idle_seconds": 30}
    return World(0, make_settings({"base": image}, {"red": TeamSettings(images=["base"])}, fleet))


def _begin(world):
    with world.frozen():
        add_history(world)
    invariants = Invariants(world)
    world.functions.tick(WOKEN)
    world.start_schedule()
    world.clock.run_for(60)
    return invariants


def _allow_hosts(world, count):
    fleet = world.settings.fleet.model_copy(update={"max_hosts": count})
    world.publish(world.settings.model_copy(update={"fleet": fleet}))


def _create(world, ids):
    reply = world.functions.call("red", "POST", "/sandboxes", {"templateID": "base", "timeout": TIMEOUT})
    ids += [reply.body["sandboxID"]] if reply.status == 201 else []


def grow_all_at_once(goal, idle):
    """Gives the records, and what each workspace holds. The first `idle` do not grow."""
    world, ids = _world(), []
    with world.running():
        invariants = _begin(world)
        for _ in range(100):
            if len(ids) < COUNT:
                world.clock.spawn(partial(_create, world, ids), Process("operator"))
                world.clock.run_for(4)
        _allow_hosts(world, 6)
        world.goals |= dict.fromkeys(ids[idle:], goal)

        def is_done(name):
            has_grown = world.memory_held[name] >= goal[0] and world.disk_held[name] >= goal[1]
            return has_grown and invariants.workspaces[name]["state"] == "running"

        for _ in range(60):
            if not all(map(is_done, ids[idle:])):
                world.clock.run_for(10)
        assert not world.errors
        return [invariants.workspaces[name] | {"is_done": is_done(name)} for name in ids]


@pytest.mark.slow
@pytest.mark.parametrize("goal", [(MEMORY, 0), (0, DISK), (MEMORY, DISK)], ids=["memory", "disk", "both"])
def test_workspaces_that_all_grow_at_once_lose_nothing(goal):
    """The one host that they start on has memory for 8 of them, and disk for 6."""
    records = in_own_process(grow_all_at_once, goal, 2)
    idle, busy = records[:2], records[2:]
    assert len(records) == COUNT
    assert [each["state"] for each in idle if each["is_asleep"]] == ["paused"] * 2
    assert all(each["is_done"] for each in busy)
    assert len({each["host"] for each in busy}) > 1
    assert any(each["generation"] == 0 for each in busy), "only as many as necessary are moved"
    assert not any(each["memory_lost"] or each.keys() & {"restart", "rollback"} for each in records)
    assert all(each["restore_memory"] for each in records)


def fill_a_pool():
    world = _world(warm=30)
    with world.running():
        invariants = _begin(world)
        _allow_hosts(world, 6)
        world.clock.run_for(240)
        return len(world.group.machines), sum(each["state"] == "warm" for each in invariants.workspaces.values())


@pytest.mark.slow
def test_a_pool_takes_only_the_hosts_that_it_needs_for_what_it_holds():
    """At their full size, its 30 workspaces would take five hosts."""
    assert in_own_process(fill_a_pool) == (1, 30)
