"""A Lambda worker's cached copy of the host index, which lists every host's free capacity."""

import random

from sandyard.scheduler.placement.catalog import Source
from sandyard.spec.runtime.snapshots import share_memory
from sandyard.store.connect import Store
from sandyard.store.hosts.model import HostCapacity
from sandyard.store.hosts.reservations import Size

HOSTS_PER_READ = 8
MAX_HOST_READS = 3
# An index of more than `HOSTS_PER_READ` hosts is read no more often than this. A smaller one is read for each request.
_CACHE_SECONDS = 1


class HostIndex:
    """Which hosts are open and likely to have capacity. It is only a hint: the reservation's write decides."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._capacities: dict[str, HostCapacity] = {}
        self._read_at = float("-inf")

    def refresh(self, now: float) -> None:
        """Read the index again, unless the cached copy is recent enough."""
        age = now - self._read_at  # 0 if this same request has read it
        if age < 0 or age > (_CACHE_SECONDS if len(self._capacities) > HOSTS_PER_READ else 0):
            self._capacities, self._read_at = self._store.hosts.index(), now

    def is_open(self, host_id: str, now: float) -> bool:
        return host_id in self._capacities and self._capacities[host_id].is_open(now)

    def count_open(self, fleet: str, now: float) -> int:
        return sum(capacity.is_open(now) for capacity in self._of(fleet).values())

    def has_room(self, fleet: str, size: Size, slots: int, now: float) -> bool:
        self.refresh(now)
        return any(capacity.is_open(now) and capacity.fits(size, slots) for capacity in self._of(fleet).values())

    def likely_hosts(self, fleet: str, source: Source, slots: int, now: float) -> list[str]:
        """Return the ids of the fleet's hosts to try: the one with the data, those that had capacity, then others.

        Among these, hosts that can restore the checkpoint's memory come first. Equal hosts come in random order, so
        that a burst of creates spreads out.
        """
        self.refresh(now)
        home, fingerprint = (
            (source.checkpoint.host, source.checkpoint.fingerprint) if source.checkpoint else (source.built_on, None)
        )

        def rank(host_id: str) -> tuple[bool, bool, bool, bool, float]:
            capacity = self._capacities[host_id]
            is_closed, is_full = not capacity.is_open(now), not capacity.fits(source.version, slots)
            loses_memory = fingerprint is not None and not share_memory(fingerprint, capacity.fingerprint)
            return host_id != home, is_closed, is_full, loses_memory, random.random()

        return sorted(self._of(fleet), key=rank)[: HOSTS_PER_READ * MAX_HOST_READS]

    def _of(self, fleet: str) -> dict[str, HostCapacity]:
        return {host_id: capacity for host_id, capacity in self._capacities.items() if capacity.fleet == fleet}
