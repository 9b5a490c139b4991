"""What a host offers, and which workspaces it pauses, for given measurements."""

import pytest
from pydantic import ValidationError

from sandyard.host.drivers.control import NetworkUse, Usage
from sandyard.host.overcommit.meter import Measurement
from sandyard.host.overcommit.offer import counts_as, extra_room
from sandyard.host.overcommit.pause_plan import Candidate, pauses_to_make_room
from sandyard.host.overcommit.pressure import Pressure, has_room_to_pause
from sandyard.spec.stack.config import FleetConfig, TeamConfig
from sandyard.spec.units import GIB, MIB
from sandyard.store.hosts.model import Amount, Host
from sandyard.store.workspaces.model import Workspace

NOW = 10_000


def record(name="a", state="running"):
    place = {"image": "base", "version": "v", "host": "i-1", "address": ""}
    return Workspace(id=name, state=state, team="red", cpus=2, memory_mib=2048, disk_mib=8192, **place)


def measured(mib, *, age=1000, idle=0, request_at=0):
    usage, network = Usage(mib * MIB, 0, 0), NetworkUse(0, False)
    return Measurement((0, "red"), NOW - age, NOW, usage, network, mib * MIB, 0, NOW, 0, request_at, NOW - idle, False)


def candidate(name, mib, state="running", **activity):
    is_running = state == "running"
    return Candidate(record(name, state), measured(mib, **activity), 0, not is_running, is_running)


@pytest.mark.parametrize(
    ("state", "measurement", "mib"),
    [
        ("starting", None, 2048),
        ("warm", measured(40, age=0), 40),
        ("running", measured(40, age=10), 512),
        ("running", measured(40), 168),
        ("running", measured(2300), 2048),
        ("ended", measured(40), 2048),
    ],
)
def test_what_a_workspace_counts_as(state, measurement, mib):
    assert counts_as(record(state=state), measurement).memory_mib == mib


@pytest.mark.parametrize(
    ("overcommit", "reserved", "counted", "free"),
    [(8, 20_000, 2000, 4000), (8, 6000, 6000, 2000), (1, 6000, 600, 2000), (3, 23_000, 2000, 1000)],
)
def test_a_host_admits_by_use_up_to_three_quarters_and_never_less_than_by_size(overcommit, reserved, counted, free):
    extra = extra_room(Amount(memory_mib=8000), overcommit, Amount(memory_mib=reserved), Amount(memory_mib=counted))
    host = Host(id="i-1", first_seen_at=0, capacity_mib=8000, used_mib=reserved, extra=extra)
    assert host.capacity.free_mib == free
    assert host.model_copy(update={"used_mib": 0}).capacity.free_mib == 8000, "its report outlasts its workspaces"


def test_the_idlest_go_first_and_those_with_an_open_request_last():
    candidates = [
        candidate("streaming", 900, request_at=NOW),
        candidate("small", 100),
        candidate("large", 500),
        candidate("idle", 100, idle=20),
        candidate("idlest", 100, idle=600),
    ]

    def chosen(mib, lasted, *more):
        return list(pauses_to_make_room([*candidates, *more], Pressure(mib * MIB, 0, NOW - lasted), NOW))

    assert chosen(50, 0) == ["idlest"]
    assert chosen(5000, 0) == ["idlest", "idle"], "the busy ones are only frozen at first"
    assert chosen(600, 10) == ["idlest", "idle", "large"]
    assert chosen(5000, 10) == ["idlest", "idle", "large", "small"]
    assert chosen(600, 10, candidate("leaving", 550, "pausing")) == ["idlest"]


def test_a_volume_must_have_room_for_a_pause():
    assert has_room_to_pause(200 * GIB, 22 * GIB)
    assert not has_room_to_pause(40 * GIB, 4 * GIB)


def test_the_settings():
    assert [FleetConfig(driver=driver).overcommit_limit for driver in ("firecracker", "container")] == [8, 1]
    written = [TeamConfig(images="base", idle_pause=each).idle_pause for each in ("5m", "never", False, None)]
    assert written == [300, 0, 0, None]
    with pytest.raises(ValidationError, match="a unit is needed"):
        FleetConfig(idle_pause=5)
