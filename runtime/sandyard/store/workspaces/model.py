"""A workspace's record. docs/reference/architecture.md has its states, and who may write each."""

import random
import re
import secrets
import string
from typing import Literal

from pydantic import Field

from sandyard.spec.base import StoredRecord
from sandyard.spec.egress.restriction import NetworkRestriction
from sandyard.spec.image.model import ImageSpec
from sandyard.spec.runtime.host import DEFAULT_FLEET
from sandyard.spec.units import MIB
from sandyard.store.hosts.model import Host
from sandyard.store.hosts.reservations import POOL_BOOKING, Reservation
from sandyard.store.images.builds import Version, version_name

State = Literal["warm", "starting", "running", "pausing", "paused", "ended"]
EndReason = Literal["killed", "expired", "retired", "failed", "lost"]
CheckpointKind = Literal["pause", "snapshot", "fork"]

_ID_ALPHABET = string.digits + string.ascii_lowercase  # an id is part of a host name
_ID_PATTERN = re.compile(r"[a-z0-9]{1,40}")
# After a failed boot, traffic does not wake a workspace for this long. `connect` always tries.
WAKE_BACKOFF_SECONDS = 300
_LEAST_TIME_AFTER_MOVE = 30
MIDDLE_ID = _ID_ALPHABET[len(_ID_ALPHABET) // 2]


def new_workspace_id() -> str:
    number = secrets.randbits(160)  # one system call, where `secrets.choice` makes one for each letter
    return "".join(_ID_ALPHABET[number // 36**place % 36] for place in range(20))


def is_workspace_id(text: str) -> bool:
    return _ID_PATTERN.fullmatch(text) is not None


def new_booking() -> str:
    """Return a random id for a new reservation, so that it differs from the same workspace's earlier ones."""
    return secrets.token_hex(4)


class Capture(StoredRecord):
    """A request to the host for a checkpoint."""

    id: str = Field(default_factory=lambda: f"snap-{new_workspace_id()}")
    kind: CheckpointKind
    memory: bool = True
    needs_memory: bool = False  # if the memory cannot be saved, the pause fails and the workspace runs on
    is_for_changes: bool = False  # it is only to be compared, and no fork starts from it


class Run(StoredRecord):
    """What a workspace's owner sees as one run: from a start or a resume, through any number of sleeps."""

    generation: int
    began_at: float


class Restart(StoredRecord):
    """The last time that the workspace's machine stopped by itself, and was booted again from its disk."""

    at: float
    reason: str
    count: int = 1  # over the workspace's life
    streak: int = 1  # how many came in quick succession


class Rollback(StoredRecord):
    """The last time that the workspace's disk was lost, and it went back to a checkpoint."""

    at: float
    reason: str
    checkpoint_at: float


class Claim(StoredRecord):
    """The fields that a create request sets on a workspace: its team, tokens, timeout and options."""

    claim_id: str | None = None  # new for each request, by which a repeated write knows its own work
    team: str | None = None
    key_name: str | None = None
    token: str | None = Field(default=None, repr=False)
    traffic_token: str | None = Field(default=None, repr=False)
    env: dict[str, str] = Field(default={}, repr=False)
    metadata: dict[str, str] = {}
    network: NetworkRestriction = NetworkRestriction()
    started_at: float = 0
    running_since: float = 0  # its start, or its last resume
    ends_at: float = 0
    timeout: int = 300  # as first asked for; traffic that wakes it gives it this long again
    auto_pause: bool = False
    auto_pause_memory: bool = True
    auto_resume: bool = False
    auto_stop: int | None = None  # the seconds without a request after which its host pauses it
    keep_paused: int | None = None
    keep_disk: int | None = None  # the seconds for which its disk is kept after its end
    name: str | None = None  # by which its team can also find it; see `WorkspaceNames`
    user: str | None = None  # the user of requests whose protocol names none, in place of the image's
    delete_at: float | None = None  # when it is deleted, even if it is paused
    archive_after: int | None = None  # the seconds of a pause after which it is listed as archived
    source: str | None = None  # the checkpoint that it starts from
    started_from: str | None = None  # the checkpoint that it was created from, which a pause does not change
    parent: str | None = None  # the workspace that that checkpoint was taken of
    restore_memory: bool = True
    is_resized: bool = False  # its CPUs and memory are those of its record, and not its image's
    is_rescue: bool = False  # it first starts from its image, with the disk of `source` attached


class Workspace(Claim):
    """A workspace's whole record: its claim, its state, its host and its checkpoints."""

    format: Literal[1] = 1
    id: str
    state: State
    image: str
    version: str
    cpus: int
    memory_mib: int
    disk_mib: int
    host: str
    address: str
    build: str | None = None  # in place of a team: the `Grantee.name` of the build that it is for
    booking: str = ""  # see `Reservation.booking`
    pool_fleet: str = DEFAULT_FLEET  # with the shard, the pool that it was started for
    pool_shard: int = 0
    was_warm: bool = False
    network_set_at: float = 0  # by the last `update_network`
    origin: str | None = None  # the snapshot that its host started it from
    memory_lost: bool = False

    generation: int = 0  # how often it has been resumed: the epoch of its host's right to change it
    capture: Capture | None = None  # on a paused workspace: the memory that its host has yet to add
    last_capture: str | None = None  # the id of the last that the API asked for
    unsaved: frozenset[str] = frozenset()  # its checkpoints that are on its host only
    previous: str | None = None  # its last checkpoint in S3: the next borrows from it, and a loss falls back to it
    disk_checkpoint: str | None = None  # while it does not run: the checkpoint that has its disk as it is
    paused_at: float | None = None
    is_moving: bool = False  # it was paused only to leave its host, and the tick resumes it on another
    is_asleep: bool = False  # its host paused it while it was idle, and to its owner it is still running
    slept_until: float | None = None  # when its last sleep became an ordinary pause
    woken_in: Run | None = None  # the run that goes on, if its last resume woke it from sleep
    archived_at: float | None = None  # when its owner last marked a pause as archived
    active_at: float = 0  # when the API last restarted the count for `auto_stop`
    problem: str | None = None  # why its last capture or resume failed
    boot_failed_at: float | None = None  # until the next resume
    restart: Restart | None = None
    rollback: Rollback | None = None

    ended_at: float | None = None
    end_reason: EndReason | None = None
    end_detail: str | None = None
    is_released: bool = False  # its host has cleaned it up

    def is_live(self, now: float) -> bool:
        """Return whether requests may be served.

        Past a deadline that kills it, it is gone whether or not its host has noticed.
        """
        is_in_time = self.auto_pause or self.is_resuming or now < self.ends_at
        return self.state == "pausing" or (self.state in ("starting", "running") and is_in_time)

    def exists(self, now: float) -> bool:
        """Return whether its team still sees it: it is live or paused."""
        has_timed_out_asleep = self.is_asleep and not self.auto_pause and now >= self.ends_at
        return not has_timed_out_asleep if self.state == "paused" else self.is_live(now)

    def sleeps(self, now: float) -> bool:
        """Return whether it is asleep or falling asleep. Its timeout keeps counting, and ends the sleep."""
        return self.is_asleep and self.state in ("pausing", "paused") and now < self.ends_at

    def looks_paused(self, now: float) -> bool:
        """Return whether its owner sees it as paused."""
        return self.state == "paused" and not self.sleeps(now)

    def keeps_disk(self, now: float) -> bool:
        """Return whether its final disk is to be kept, and the time for that has not run out."""
        return self.keep_disk is not None and (self.ended_at is None or now < self.ended_at + self.keep_disk)

    def wakes_on_traffic(self, now: float) -> bool:
        is_backing_off = self.boot_failed_at is not None and now < self.boot_failed_at + WAKE_BACKOFF_SECONDS
        return (self.auto_resume or self.is_moving or self.sleeps(now)) and not is_backing_off

    @property
    def run(self) -> Run:
        """Its present run, for which it has a quota permit and from which its team's `max_lifetime` counts."""
        return self.woken_in or Run(generation=self.generation, began_at=self.running_since)

    @property
    def pause_checkpoint(self) -> str:
        """The id of the checkpoint that a pausing workspace is taking, or that a paused one has."""
        return self.capture.id if self.capture and self.state == "pausing" else self.source or ""

    @property
    def looks_paused_since(self) -> float:
        """When a paused workspace's owner began, or will begin, to see it as paused."""
        return self.ends_at if self.is_asleep else max(self.paused_at or 0, self.slept_until or 0)

    @property
    def timeout_on_wake(self) -> int:
        """The timeout, in seconds, that the workspace gets when traffic or the tick resumes it.

        That is its original timeout or, if it was paused to move to another host, the time that it had left.
        """
        return max(round(self.ends_at - self.stopped_at), _LEAST_TIME_AFTER_MOVE) if self.is_moving else self.timeout

    @property
    def stopped_at(self) -> float:
        """When a paused workspace's timeout stopped counting: at its pause, or at a later resume that failed."""
        return max(self.paused_at or 0, self.running_since)

    @property
    def is_resuming(self) -> bool:
        """Whether it is starting after a pause.

        Its timeout cannot end it yet, since that would destroy the checkpoint that it resumes from.
        """
        return self.state == "starting" and self.generation > 0

    @property
    def needs_its_host(self) -> bool:
        """Whether it depends on its host: true until it has ended, or is paused with its checkpoint in S3."""
        return self.source in self.unsaved if self.state == "paused" else self.state != "ended"

    @property
    def has_paused(self) -> bool:
        """Whether it has paused since it last ran. It may have ended after that."""
        return self.paused_at is not None and self.paused_at >= self.running_since

    @property
    def version_name(self) -> str:
        return version_name(self.image, self.version)

    @property
    def reservation(self) -> Reservation:
        return Reservation(self.id, self.booking, self.memory_mib, self.disk_mib)

    def sized(self, spec: ImageSpec) -> ImageSpec:
        """Return the image's spec with this workspace's CPUs and memory, if it was created with a size of its own."""
        if not self.is_resized:
            return spec
        resources = spec.resources.model_copy(update={"cpus": self.cpus, "memory": self.memory_mib * MIB})
        return spec.model_copy(update={"resources": resources})

    @property
    def position(self) -> str:
        return position_of(self.started_at, self.id)


def position_of(time: float, record_id: str) -> str:
    """Return a record's sort key in a team's list, which also serves as a paging token."""
    return f"{time:017.6f}-{record_id}"


def new_workspace(workspace_id: str, version: Version, host: Host, claim: Claim | None = None) -> Workspace:
    """Return a new record: for the warm pool or, with a claim, for the host to start."""
    return Workspace(
        id=workspace_id,
        state="starting" if claim else "warm",
        was_warm=claim is None,
        booking="" if claim else POOL_BOOKING,
        pool_fleet=host.fleet,
        pool_shard=0 if claim else random.randrange(host.pool_shards.get(version.name, 1)),
        image=version.image,
        version=version.id,
        cpus=version.cpus,
        memory_mib=version.memory_mib,
        disk_mib=version.disk_mib,
        host=host.id,
        address=host.address,
        **dict(claim or {}),
    )
