"""Works out how many hosts a fleet's workspaces and pools need. These are pure functions."""

from collections.abc import Callable, Sequence
from math import ceil, inf

from sandyard.scheduler.fleet.pool_plan import Pool, warm_use
from sandyard.spec.runtime.host import ADMITTED_SHARE
from sandyard.store.hosts.model import Amount, Host
from sandyard.store.hosts.reservations import Size


def hosts_for_load(
    pools: Sequence[Pool], waiting: Sequence[Size], alive: Sequence[Host], current: Sequence[Host], slots: int
) -> int:
    """Return the hosts needed for claimed workspaces plus full pools, so the fleet grows before pools run out.

    Instance types differ in size. Each current host counts at its own, and further hosts at that of the newest.
    """
    pools = [pool for pool in pools if not pool.is_incoming]
    needed = ceil((sum(host.claimed for host in alive) + sum(pool.size for pool in pools) + len(waiting)) / slots)
    newest = max((host for host in alive if host.capacity_mib), key=lambda host: host.first_seen_at, default=None)
    if newest is None:
        return needed

    # In the order in which they would be kept: the fleet's plan removes the newest of those that are unused.
    kept = sorted((host for host in current if host.capacity_mib), key=lambda h: (not h.claimed, h.first_seen_at))
    sized = [*kept, newest]
    of_claimed = [Amount(memory_mib=host.claimed_mib, disk_mib=host.claimed_disk_mib) for host in alive]
    in_use = [host.claimed_use or whole for host, whole in zip(alive, of_claimed, strict=True)]

    def for_resource(of: Callable[[Size], int], capacities: list[float]) -> int:
        whole = sum(map(of, [*of_claimed, *waiting])) + sum(pool.size * of(pool.version) for pool in pools)
        at_full_size = _hosts_to_hold(whole, capacities)
        if (overcommit := min(host.overcommit for host in sized)) <= 1:
            return at_full_size
        used = sum(map(of, [*in_use, *waiting])) + sum(pool.size * of(warm_use(pool.version, alive)) for pool in pools)
        # The last workspace that a host starts needs room for its full size.
        largest = max((of(pool.version) for pool in pools if pool.size), default=0)
        by_use = _hosts_to_hold(used, [max(ADMITTED_SHARE * capacity - largest, 1) for capacity in capacities])
        by_limit = _hosts_to_hold(whole, [overcommit * capacity for capacity in capacities])
        return min(at_full_size, max(by_use, by_limit))

    for_memory = for_resource(lambda size: size.memory_mib, [host.capacity_mib for host in sized])
    for_disk = for_resource(lambda size: size.disk_mib, [host.disk_capacity_mib or inf for host in sized])
    return max(needed, for_memory, for_disk)


def _hosts_to_hold(amount: float, capacities: Sequence[float]) -> int:
    """Return how many hosts it takes to fit `amount`, given each one's capacity. Further hosts are like the last."""
    for count, capacity in enumerate(capacities[:-1]):
        if amount <= 0:
            return count
        amount -= capacity
    return len(capacities) - 1 + ceil(max(amount, 0) / capacities[-1])
