"""Works out from measured use how much a host can take beyond its capacity. These are pure functions."""

from collections.abc import Iterable
from math import ceil

from sandyard.host.overcommit.meter import Measurement
from sandyard.spec.runtime.host import ADMITTED_SHARE, counted_use
from sandyard.spec.units import MIB
from sandyard.store.hosts.model import Amount
from sandyard.store.hosts.reservations import Size
from sandyard.store.workspaces.model import Workspace

# One that was just claimed or resumed has yet to show what it needs, so for a while it counts as this share at least.
YOUNG_SECONDS, YOUNG_SHARE = 30, 0.25
_STEP_MIB = 8  # so that a page more or less makes no new report


def counts_as(record: Workspace, measured: Measurement | None) -> Size:
    """Return what a workspace counts as: its full size until it is measured, and just what it holds while warm."""
    if measured is None or record.state == "ended":
        return record
    memory, disk = (_STEP_MIB * ceil(size / MIB / _STEP_MIB) for size in (measured.peak_memory, measured.own_disk))
    if record.state == "warm":
        return Amount(memory_mib=min(memory, record.memory_mib), disk_mib=min(disk, record.disk_mib))
    least = YOUNG_SHARE if measured.at - measured.since < YOUNG_SECONDS else 0
    return Amount(
        memory_mib=max(counted_use(memory, record.memory_mib), int(least * record.memory_mib)),
        disk_mib=max(counted_use(disk, record.disk_mib), int(least * record.disk_mib)),
    )


def total(sizes: Iterable[Size]) -> Amount:
    listed = list(sizes)
    return Amount(memory_mib=sum(each.memory_mib for each in listed), disk_mib=sum(each.disk_mib for each in listed))


def extra_room(capacity: Size, overcommit: float, reserved: Size, counted: Size) -> Amount:
    """Return what a host offers beyond its capacity, when workspaces of `reserved` in all count as `counted`.

    With it, another workspace fits if its full size and `counted` together are within `ADMITTED_SHARE` of the capacity.
    """

    def extra(whole: int, unused: int) -> int:
        return int(max(0, min(unused - (1 - ADMITTED_SHARE) * whole, (overcommit - 1) * whole)))

    return Amount(
        memory_mib=extra(capacity.memory_mib, reserved.memory_mib - counted.memory_mib),
        disk_mib=extra(capacity.disk_mib, reserved.disk_mib - counted.disk_mib),
    )
