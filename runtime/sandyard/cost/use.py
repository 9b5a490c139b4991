"""How much of their size workspaces use, and so how many of them fit on a host that overcommits."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from sandyard.client.errors import CliError
from sandyard.spec.runtime.host import ADMITTED_SHARE, HEADROOM_SHARE

if TYPE_CHECKING:
    from sandyard.store.hosts.model import Host


@dataclass(frozen=True)
class Use:
    """What a claimed workspace uses on average. The shares are of its size, and include the headroom that it gets."""

    memory_share: float
    disk_share: float
    cpus: float  # how many it keeps busy
    measured_on: int = 0  # the number of workspaces, or 0 if it is assumed


# An agent that mostly waits for a model holds a quarter of its memory, and has written a tenth of its disk.
ASSUMED_USE = Use(memory_share=0.25 + HEADROOM_SHARE, disk_share=0.1 + HEADROOM_SHARE, cpus=0.1)


def measured_use(hosts: Sequence["Host"]) -> Use:
    """Return the average use of the workspaces that these hosts have now."""
    reports = [(host, host.claimed_use) for host in hosts if host.claimed_use and host.claimed_mib and not host.lost_at]
    if not reports:
        raise CliError("--measured: no host has a workspace to measure; run it while the stack is in use")
    count = sum(host.claimed for host, _ in reports)
    return Use(
        memory_share=sum(use.memory_mib for _, use in reports) / sum(host.claimed_mib for host, _ in reports),
        disk_share=sum(use.disk_mib for _, use in reports) / sum(host.claimed_disk_mib for host, _ in reports),
        cpus=sum(host.claimed_cpus for host, _ in reports) / count,
        measured_on=count,
    )


def how_many_fit(size: int, share: float, capacity: int, overcommit: float) -> int:
    """Return how many workspaces a host admits, by either memory or disk. The last needs room for its full size."""
    by_use = (ADMITTED_SHARE * capacity - size) // (share * size) + 1
    return int(max(capacity // size, min(by_use, overcommit * capacity // size)))
