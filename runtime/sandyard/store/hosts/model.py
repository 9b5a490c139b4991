"""A host's record: what the host reports, what the tick asks of it, and how much of it is reserved."""

from typing import Literal

from pydantic import ConfigDict, Field

from sandyard.spec.base import StoredRecord
from sandyard.spec.runtime.host import DEFAULT_FLEET
from sandyard.spec.runtime.templates import is_template
from sandyard.store.hosts.reservations import Reservation, Size
from sandyard.store.images.builds import Version, version_name

HEARTBEAT_SECONDS = 5
SILENT_AFTER_SECONDS = 15
# Longer than either function can run, so whoever made a reservation this long ago will write no record for it.
WRITER_LIFE_SECONDS = 150
DEMAND_BUCKET_SECONDS = 10
DEMAND_MEMORY_SECONDS = 900
# This long before its scheduled event, a host pauses all of its workspaces at once, so that they move elsewhere.
EVACUATION_SECONDS = 15 * 60
# Our own values of `Host.scheduled_event`, beside EC2's codes.
SPOT_INTERRUPTION, GROUP_REMOVED = "spot-interruption", "group-removed"

Health = Literal["booting", "preparing", "unfit", "ready"]


class Demand(StoredRecord):
    """The recent creates of one image on one host, from which the tick sizes the warm pool."""

    creates: dict[int, int]  # by the number of the bucket of time that they fell in
    refill_seconds: float


class Amount(StoredRecord):
    """An amount of memory and of disk."""

    memory_mib: int = 0
    disk_mib: int = 0


class HostReport(StoredRecord):
    """The fields of a host's record that the host itself writes, with each heartbeat."""

    health: Health = "booting"
    problem: str | None = None
    address: str = ""
    ami: str = ""
    instance_type: str = ""
    is_spot: bool = False
    kernel: str = ""
    capacity_mib: int = 0
    disk_capacity_mib: int | None = None  # for workspaces' disks at their full size
    build_slots: int = 0  # how many templates it builds at once. A host that reports none cannot run them either
    # Reservations count each workspace at its full size. A host that overcommits takes `extra` beyond its capacity,
    # because it has measured that they leave that much unused. An older scheduler ignores it.
    overcommit: float = 1  # the most that its reservations may be, as a multiple of its capacity
    extra: Amount = Amount()
    claimed_use: Amount | None = None  # what `claimed` count as, by measurement and with their headroom
    claimed_cpus: float = 0  # how many they keep busy
    warm_use: dict[str, Amount] = {}  # what one warm workspace holds, by image
    is_under_pressure: bool = False  # it is freezing and pausing workspaces to make room
    not_admitting: str | None = None  # why it takes no more workspaces for now
    fingerprint: str | None = None  # memory is restored only where this is the same
    can_resize: bool = False  # an older release would start every workspace at its image's size
    # These three, like `pool_targets`, go by `Version.name`.
    versions: list[str] = []
    version_problems: dict[str, str] = {}
    warm: dict[str, int] = {}
    claimed: int = 0  # builds too
    claimed_mib: int = 0
    claimed_disk_mib: int = 0
    is_shutting_down: bool = False  # in an orderly way, as for a reboot
    has_unsent_traces: bool = False
    is_evacuated: bool = False  # it is being evacuated, and every workspace's disk is in S3
    demand: dict[str, Demand] = {}  # by image
    ready_at: float | None = None
    last_used_at: float = 0


class HostCapacity(StoredRecord):
    """A host's free capacity at its last heartbeat: its entry in the host index.

    It is small, so that the API can read the whole fleet's.
    """

    heard_at: float | None = None  # None while it takes nothing
    free_mib: int = 0
    free_disk: int | None = None
    taken: int = 0
    fleet: str = DEFAULT_FLEET
    fingerprint: str | None = None
    can_wake: bool = False  # an older release's gateway would refuse requests for a sleeping workspace

    def is_open(self, now: float) -> bool:
        """Return whether the host takes new workspaces and has sent a heartbeat recently."""
        return self.heard_at is not None and now - self.heard_at <= SILENT_AFTER_SECONDS

    def fits(self, size: Size, slots: int) -> bool:
        has_disk = self.free_disk is None or size.disk_mib <= self.free_disk
        return self.heard_at is not None and size.memory_mib <= self.free_mib and has_disk and self.taken < slots


class Host(HostReport):
    """A host's whole record: its own report, the tick's instructions, and its reservations."""

    model_config = ConfigDict(validate_by_name=True, serialize_by_alias=True)

    format: Literal[1] = 1
    id: str
    fleet: str = DEFAULT_FLEET
    first_seen_at: float
    heartbeat_at: float | None = None
    relaying_at: float | None = None  # when its gateway last had a request open to another host

    pool_targets: dict[str, int] | None = None  # every version that it should cache, even with no pool
    pool_shards: dict[str, int] = {}
    build: str | None = None
    scheduled_event: str | None = None  # what will take its instance away, such as a retirement that EC2 plans
    scheduled_event_at: float | None = None
    cordoned_at: float | None = None  # when the tick closed it to new work, to drain it
    suspected_at: float | None = None  # when a tick found it silent; a heartbeat clears this
    lost_at: float | None = None

    used_mib: int = 0
    used_slots: int = 0
    used_disk_mib: int = 0
    # Each `Reservation.name`; the three above are their sums. The attribute in DynamoDB is `rooms`.
    reservations: frozenset[str] = Field(default=frozenset(), validation_alias="rooms", serialization_alias="rooms")

    def silence(self, now: float) -> float:
        """Return the seconds since the last heartbeat, or 0 if there has been none."""
        return 0 if self.heartbeat_at is None else now - self.heartbeat_at

    def state(self, now: float) -> str:
        """Return "lost", "silent", "draining", "drained", or else the health that the host reports."""
        if self.lost_at is not None:
            return "lost"
        if self.silence(now) > SILENT_AFTER_SECONDS:
            return "silent"
        if self.cordoned_at is not None:
            return "drained" if self.is_drained else "draining"
        return self.health

    @property
    def is_drained(self) -> bool:
        """Whether the host is cordoned and empty. That is final: nothing can be reserved on a cordoned host."""
        has_seen_cordon = self.cordoned_at is not None and (self.heartbeat_at or 0) > self.cordoned_at
        return (
            has_seen_cordon
            and self.used_slots <= 0
            and self.claimed == 0
            and not any(self.warm.values())
            and not self.build
            and not self.has_unsent_traces
        )

    def is_evacuating(self, now: float) -> bool:
        """Return whether EC2 will stop this host so soon that all of its workspaces must leave at once."""
        return self.scheduled_event_at is not None and now >= self.scheduled_event_at - EVACUATION_SECONDS

    @property
    def template_builds(self) -> dict[str, Reservation]:
        """The reservations for the templates that it is to build, by `Build.name`."""
        reservations = [Reservation.named(name) for name in sorted(self.reservations) if is_template(name)]
        return {version_name(each.workspace, each.booking): each for each in reservations}

    def is_relaying(self, now: float) -> bool:
        return self.relaying_at is not None and now - self.relaying_at <= SILENT_AFTER_SECONDS

    def can_start(self, version: Version) -> bool:
        """Return whether this host's release of sandyard can start an image version.

        Older releases, which report no build slots, cannot start every version.
        """
        return self.build_slots > 0 or not (version.has_new_keys or is_template(version.image))

    def has_filled(self, version: Version, slots: int) -> bool:
        """Return whether the host has the version, and has filled its share of the pool or has no capacity left."""
        target = (self.pool_targets or {}).get(version.name)
        if target is None or version.name not in self.versions:
            return False
        return self.warm.get(version.name, 0) >= target or not self.has_capacity(version, slots)

    def has_capacity(self, size: Size, slots: int) -> bool:
        return self.capacity.fits(size, slots)

    @property
    def offered_mib(self) -> int:
        """The memory that its reservations may add up to for now."""
        return self.capacity_mib + self.extra.memory_mib

    @property
    def offered_disk_mib(self) -> int | None:
        return None if self.disk_capacity_mib is None else self.disk_capacity_mib + self.extra.disk_mib

    @property
    def capacity(self) -> HostCapacity:
        is_open = self.health == "ready" and not (self.not_admitting or self.cordoned_at or self.lost_at)
        disk = self.disk_capacity_mib
        return HostCapacity(
            heard_at=self.heartbeat_at if is_open else None,
            # `extra` can outlast the reservations that it was measured on, by up to one heartbeat.
            free_mib=min(self.offered_mib - self.used_mib, self.capacity_mib),
            free_disk=None if disk is None else min(disk + self.extra.disk_mib - self.used_disk_mib, disk),
            taken=self.used_slots,
            fleet=self.fleet,
            fingerprint=self.fingerprint,
            can_wake=True,
        )
