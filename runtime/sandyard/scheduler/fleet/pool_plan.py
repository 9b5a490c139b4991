"""Divides the warm pools among the hosts. This is a pure function."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import ceil, inf

from sandyard.spec.runtime.host import ADMITTED_SHARE, DEFAULT_FLEET
from sandyard.store.hosts.model import Amount, Host
from sandyard.store.hosts.reservations import Size
from sandyard.store.images.builds import Version

PoolTargets = dict[str, dict[str, int]]  # by host id, then by version name


@dataclass(frozen=True)
class Pool:
    """The warm pool that one image version should have across one fleet."""

    version: Version
    size: int
    is_incoming: bool = False  # it will take the place of another, so the fleet need not grow for it
    shards: int = 1
    fleet: str = DEFAULT_FLEET


def warm_use(version: Version, hosts: Sequence[Host]) -> Size:
    """Return what one warm workspace of a version holds: the most that a host has measured, or else its full size."""
    measured = [host.warm_use[version.image] for host in hosts if version.image in host.warm_use]
    if not measured:
        return version
    return Amount(
        memory_mib=min(max(each.memory_mib for each in measured), version.memory_mib),
        disk_mib=min(max(each.disk_mib for each in measured), version.disk_mib),
    )


class _Room:
    """How much of either memory or disk a host has left: for full sizes, and by measured use if it overcommits."""

    def __init__(self, capacity: float, overcommit: float, reserved: int, used: int) -> None:
        self._unreserved = capacity - reserved
        self._below_limit = overcommit * capacity - reserved
        self._unused = ADMITTED_SHARE * capacity - used

    def fits(self, size: int) -> bool:
        return size <= max(self._unreserved, min(self._below_limit, self._unused))

    def take(self, size: int, used: int) -> None:
        self._unreserved -= size
        self._below_limit -= size
        self._unused -= used


class _Space:
    """The slots, memory and disk that a host has left for warm workspaces."""

    def __init__(self, host: Host, slots: int) -> None:
        use = host.claimed_use or Amount(memory_mib=host.claimed_mib, disk_mib=host.claimed_disk_mib)
        disk_capacity = inf if host.disk_capacity_mib is None else host.disk_capacity_mib
        self._slots = 0 if host.not_admitting else slots - host.claimed
        self._memory = _Room(host.capacity_mib, host.overcommit, host.claimed_mib, use.memory_mib)
        self._disk = _Room(disk_capacity, host.overcommit, host.claimed_disk_mib, use.disk_mib)

    def fits(self, version: Version) -> bool:
        return self._slots > 0 and self._memory.fits(version.memory_mib) and self._disk.fits(version.disk_mib)

    def take(self, version: Version, use: Size) -> None:
        self._slots -= 1
        self._memory.take(version.memory_mib, use.memory_mib)
        self._disk.take(version.disk_mib, use.disk_mib)


def share_pools(
    pools: Sequence[Pool], hosts: Sequence[Host], slots: int, needed: int, *, is_rolling: bool = False
) -> PoolTargets:
    """Return how many warm workspaces of each version each host should keep.

    Each pool is split evenly among the `needed` busiest hosts. The others get only what is left, so that they can
    empty.

    During a rolling replacement there are more hosts than will stay. Each then gets the share of one of `needed`, so
    that a new host is warm before an old one gives its pool up.
    """
    hosts = sorted(hosts, key=lambda host: (host.first_seen_at, host.id))
    spare = {host.id for host in sorted(hosts, key=lambda host: -host.claimed)[needed:] if not is_rolling}
    space = {host.id: _Space(host, slots) for host in hosts}
    targets: PoolTargets = {
        host.id: {pool.version.name: 0 for pool in pools if host.can_start(pool.version)} for host in hosts
    }

    for pool in pools:
        name, use = pool.version.name, warm_use(pool.version, hosts)
        most = ceil(pool.size / max(needed, 1)) if is_rolling else pool.size
        left = most * len(hosts) if is_rolling else pool.size
        # A host that has the version keeps its share after a failed start, or it would never try again.
        told = [host for host in hosts if name in targets[host.id]]
        able = [host.id for host in told if name in host.versions or name not in host.version_problems]
        for takers in ([each for each in able if each not in spare], [each for each in able if each in spare]):
            for _ in range(min(most, left)):
                takers = [taker for taker in takers if space[taker].fits(pool.version)][:left]
                for taker in takers:
                    targets[taker][name] += 1
                    space[taker].take(pool.version, use)
                left -= len(takers)
    return targets
