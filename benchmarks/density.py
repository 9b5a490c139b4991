"""Count the idle 2 GiB workspaces that one host admits, against its memory divided by 2 GiB.

The host's memory is bounded by its cgroup. It admits more as the earlier ones prove idle, so the count takes a while.
"""

import time
from contextlib import suppress
from typing import Any

from e2b import RateLimitException, Sandbox

from benchmarks.support.stack import deployed_stack
from sandyard.host.drivers.linux.cgroup_usage import memory_use
from sandyard.host.overcommit.offer import YOUNG_SECONDS
from sandyard.spec.stack.config import DEFAULT_OVERCOMMIT
from sandyard.spec.units import GIB, MIB
from tests.support.control_plane.platform import publish
from tests.support.stack.bounded_memory import bounded_memory
from tests.support.stack.local_fleet import LocalFleet
from tests.support.stack.local_host import LocalHost

HOST_MEMORY, SIZE = 16 * GIB, 2 * GIB
TARGET = 5
_LONGEST_SECONDS = 150


def run() -> dict[str, Any]:
    stack = deployed_stack()
    fleet = LocalFleet(stack)
    try:
        _use_one_host_and_no_pool(fleet)
        host = LocalHost(stack, stack.hosts()[0].id)
        with bounded_memory(stack, host, HOST_MEMORY) as cgroup:
            boxes = _create_until_full(host)
            held_mib = memory_use(cgroup).held / len(boxes) / MIB
            assert all(box.commands.run("echo alive").stdout == "alive\n" for box in boxes)
            records = [fleet.record(box) for box in boxes]
            assert all((each.host, each.generation, each.restart) == (host.id, 0, None) for each in records)
    finally:
        fleet.kill_all()
        fleet.ticking_until(lambda: not any(each.claimed for each in stack.hosts()))
        fleet.restore()
    ratio = len(boxes) / (HOST_MEMORY / SIZE)
    print(
        f"A host of {HOST_MEMORY // GIB} GiB runs {len(boxes)} idle 2 GiB containers, each holding {held_mib:.0f} MiB"
    )
    print(f"  {ratio:.1f} times its memory divided by 2 GiB (target: at least {TARGET})")
    return {"workspaces": len(boxes), "held MiB each": held_mib, "ratio": ratio}


def _use_one_host_and_no_pool(fleet: Any) -> None:
    """Overcommit as a fleet of microVMs does by default, and let a create ask for 2 GiB."""
    fleet.kill_all()
    fleet.change(overcommit=DEFAULT_OVERCOMMIT, min_hosts=1, max_hosts=1, workspaces_per_host=100)
    settings = fleet.store.settings.current(max_age=0)
    images = {name: each.model_copy(update={"warm": 0, "warm_max": 0}) for name, each in settings.images.items()}
    teams = {name: each.model_copy(update={"max_memory_mib": SIZE // MIB}) for name, each in settings.teams.items()}
    publish(fleet.store, settings.model_copy(update={"images": images, "teams": teams}))
    fleet.ticking_until(lambda: [(host.overcommit > 1, host.used_slots) for host in fleet.stack.hosts()] == [(True, 0)])


def _create_until_full(host: Any) -> list[Sandbox]:
    """Create only while the host has room, since a refusal would grow the fleet once its settings are restored."""
    boxes: list[Sandbox] = []
    began = admitted_at = time.monotonic()
    while time.monotonic() < min(began + _LONGEST_SECONDS, admitted_at + YOUNG_SECONDS + 15):
        with suppress(RateLimitException):  # its report may change between the two
            while host.record.capacity.free_mib >= SIZE // MIB:
                boxes.append(Sandbox.create("base", memory_mb=SIZE // MIB, timeout=3600, retries=0))
                boxes[-1].commands.run("true")
                admitted_at = time.monotonic()
        time.sleep(1)
    return boxes
