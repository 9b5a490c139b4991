"""Makes the workspaces on this machine match their records."""

import logging
import time
from collections import Counter
from collections.abc import Callable, Container, Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from sandyard.host.drivers.base import Driver
from sandyard.host.jobs import Jobs
from sandyard.host.overcommit.manager import Overcommit
from sandyard.host.readiness import Readiness
from sandyard.host.snapshot_cache import SnapshotCache
from sandyard.host.startup.starter import TEMPORARY_PREFIX, WorkspaceStarter
from sandyard.host.steps import MachineState, Step, has_disk_to_save, next_step, pause_to_leave, pool_target, surplus
from sandyard.host.traces.collector import TraceCollector
from sandyard.host.workspaces.checkpointing import CheckpointHandler
from sandyard.host.workspaces.ending import EndHandler
from sandyard.host.workspaces.rebooting import RebootHandler
from sandyard.host.workspaces.starting import StartHandler
from sandyard.host.workspaces.stray_reservations import StrayReservations
from sandyard.host.workspaces.warm_pool import WarmPoolFiller
from sandyard.spec.runtime.settings import PlatformSettings
from sandyard.spec.runtime.templates import is_template
from sandyard.store.connect import STORE_ERRORS, Store
from sandyard.store.hosts.model import Host
from sandyard.store.hosts.reservations import Reservation
from sandyard.store.workspaces.model import Workspace, new_workspace, new_workspace_id

log = logging.getLogger(__name__)

# The size of each thread pool. Users wait for starts, captures and uploads but not for refills, so none share a queue.
# Reboots have their own, since a guest decides when they come and how long they take.
# So have templates, whose starts may wait for a long download.
_THREADS = {
    "start": 8,
    "template": 16,
    "reboot": 8,
    "capture": 8,
    "refill": 8,
    "upload": 8,
    "memory": 4,
    "other": 4,
    "upkeep": 1,
}
REFILLS_PER_VERSION = 2
# An evacuation begins to save no more memory this long before its deadline, which leaves time to hand the rest over.
_HANDOVER_SECONDS = 20
_REFILL_PAUSE_SECONDS = 1
_UPKEEP = "upkeep"


class Reconciler:
    """Compares each workspace's record with its machine, and runs the next step as a background job.

    Only one thread may call it. Records are read on that thread alone, and never while a job has the workspace.
    """

    def __init__(
        self,
        store: Store,
        driver: Driver,
        cache: SnapshotCache,
        starter: WorkspaceStarter,
        readiness: Readiness,
        traces: TraceCollector,
        overcommit: Overcommit,
        *,
        builders: Container[str],
        on_job_done: Callable[[], None],
        on_start_ended: Callable[[str], None],
    ) -> None:
        """Set up the handlers for each step.

        `builders` has the ids of the workspaces that image builds are using. A build starts and stops those itself.
        """
        self._store = store
        self._driver = driver
        self._cache = cache
        self._readiness = readiness
        self._overcommit = overcommit
        self._warm_pool = WarmPoolFiller(store, driver, starter, readiness)
        self._starts = StartHandler(store, driver, cache, starter, readiness, traces)
        self._checkpoints = CheckpointHandler(store, driver, cache, traces)
        self._reboots = RebootHandler(store, starter, readiness, traces)
        self._ends = EndHandler(store, driver, traces)
        self._quick_steps: dict[Step, Callable[[Workspace], None]] = {
            Step.EXPIRE: self._ends.expire,
            Step.PAUSE_AT_DEADLINE: self._checkpoints.pause_at_deadline,
            Step.PAUSE_TO_DRAIN: self._checkpoints.pause_to_drain,
            Step.PAUSE_TO_MOVE: self._checkpoints.pause_to_move,
            Step.RETIRE: self._ends.retire,
            Step.REPORT_MISSING: self._ends.report_missing,
            Step.CLEAN_UP: self._ends.clean_up,
        }
        self._builders = builders
        self._on_start_ended = on_start_ended
        self._jobs = Jobs(on_job_done)
        self._uploads = Jobs(on_job_done)  # apart from the other jobs, so that a resume need not wait for one
        self._threads = {purpose: ThreadPoolExecutor(count, purpose) for purpose, count in _THREADS.items()}

        self.records: dict[str, Workspace] = {}  # as last read, until cleaned up
        self._unread: set[str] = set()
        self._warming: dict[str, str] = {}  # version names, by the id of a workspace that has no record yet
        self._refill_after: dict[str, float] = {}
        self._stray_reservations = StrayReservations(store.hosts)
        self._resyncs = 0
        self._orphans: dict[str, int] = {}  # the resync in which each was first found running without a record

    @property
    def refill_seconds(self) -> dict[str, float]:
        """How long the last warm start took, by image."""
        return self._warm_pool.refill_seconds

    @property
    def starting(self) -> set[str]:
        """The ids of the workspaces that are starting, or waiting to."""
        return {record.id for record in self.records.values() if record.state == "starting"}

    def notice(self, workspace_ids: Iterable[str]) -> None:
        """Mark these workspaces' records as changed, so that `read_records` reads them."""
        self._unread.update(workspace_ids)

    def resync(self, host: Host) -> None:
        """Mark every record to be read again, in case a notification was lost or the agent is new."""
        running = {each for each in self._driver.workspaces() if not each.startswith(TEMPORARY_PREFIX)}
        running |= self._driver.stopped().keys()
        reserved = {Reservation.named(name).workspace for name in host.reservations}
        reserved -= {reservation.workspace for reservation in host.template_builds.values()}
        self.notice(running | reserved | self.records.keys())
        try:
            self.notice(self._store.workspaces.ids_on_host(host.id))
        except STORE_ERRORS as error:  # a throttled index must not hold up starts and kills
            log.warning("resyncing without the index: %s", error)
        self._resyncs += 1
        self._orphans = {each: marked for each, marked in self._orphans.items() if each in running}
        if _UPKEEP not in self._jobs:
            in_use = {record.origin for record in self.records.values() if record.origin}
            in_use |= {ready.snapshot for ready in list(self._readiness.versions.values())}
            self._run(_UPKEEP, "upkeep", self._reap_and_evict, in_use)

    def read_records(self, host_id: str) -> None:
        """Read the records that have changed, and those whose jobs have finished."""
        self.notice(self._jobs.collect() - {_UPKEEP})
        self.notice(self._uploads.collect())
        due = {workspace_id for workspace_id in self._unread if workspace_id not in self._jobs}
        if not due:
            return
        running = self._driver.workspaces() | self._driver.stopped().keys()
        found = self._store.workspaces.get_many(due)
        self._unread -= due
        for workspace_id in due:
            record, warmed_for = found.get(workspace_id), self._warming.pop(workspace_id, None)
            if warmed_for and record is None:  # the refill failed, or could not reserve capacity
                self._refill_after[warmed_for] = time.monotonic() + _REFILL_PAUSE_SECONDS
            if record and record.is_released:
                self._stray_reservations.note_vacated(record.reservation)
            if record and record.host == host_id and not record.is_released:
                self.records[workspace_id] = record
                self._orphans.pop(workspace_id, None)
            else:
                self._disown(workspace_id, is_running=workspace_id in running)

    def cancel_stray_reservations(self, host: Host) -> None:
        """Cancel the reservations that no workspace uses. Call it after a resync's records are read."""
        in_use = {record.reservation for record in self.records.values()}
        reservations = {Reservation.named(name) for name in host.reservations} - in_use
        reservations -= set(host.template_builds.values())  # the tick cancels those
        idle = {
            reservation
            for reservation in reservations
            if reservation.workspace not in self._jobs and reservation.workspace not in self._builders
        }
        self._stray_reservations.sweep(host.id, idle)

    def act(self, host: Host, settings: PlatformSettings) -> None:
        """Start each workspace's next step and any uploads, then shrink or refill the warm pools."""
        # In this order, a machine that stops between the two calls is in one of them.
        running, stopped, now = self._driver.workspaces(), self._driver.stopped(), time.time()
        idle = [record for record in self.records.values() if record.id not in self._jobs]
        draining = len(self.records) - sum(record.state not in ("pausing", "paused") for record in idle)
        pauses = self._overcommit.pauses.choose(
            self.records, self._jobs, settings, host.fleet, self._overcommit.pressure
        )
        for record in idle:
            machine: MachineState = "stopped" if record.id in stopped else "missing"
            machine = "running" if record.id in running else machine
            pause = pause_to_leave(record, host, settings, draining, now)
            step = next_step(record, machine, pause or (pauses.get(record.id) if machine == "running" else None), now)
            draining += step in (Step.PAUSE_TO_DRAIN, Step.PAUSE_TO_MOVE)
            if step and (record.id not in self._builders or step is Step.EXPIRE):
                self._start_step(step, record, host, stopped)
            if record.unsaved and record.id not in self._uploads:
                self._uploads.start(record.id, self._threads["upload"], partial(self._checkpoints.save, record))
        warm = [record for record in idle if record.state == "warm" and record.id not in self._jobs]
        for record in surplus(warm, host):
            self._run(record.id, "other", self._ends.retire, record)
        slots = settings.fleet_named(host.fleet).workspaces_per_host
        self._refill(host, slots, Counter(record.version_name for record in warm))

    def close(self) -> None:
        """Wait for the running jobs and cancel the queued ones. The workspaces stay, for the next agent to adopt."""
        for threads in self._threads.values():
            threads.shutdown(cancel_futures=True)

    def _disown(self, workspace_id: str, is_running: bool) -> None:
        """Forget a workspace that has no record on this host, and stop its machine if a later resync agrees."""
        self.records.pop(workspace_id, None)
        if is_running:
            # A write that timed out may still arrive, so one read, though consistent, only marks it.
            marked_in = self._orphans.setdefault(workspace_id, self._resyncs)
            if marked_in < self._resyncs:
                self._run(workspace_id, "other", self._driver.stop, workspace_id)

    def _start_step(self, step: Step, record: Workspace, host: Host, stop_reasons: dict[str, str]) -> None:
        match step:
            case Step.START if self._readiness.health == "ready" and not self._must_wait_for_room(record):
                self._run(record.id, "template" if is_template(record.image) else "start", self._start, record)
            case Step.REBOOT if self._readiness.health == "ready":
                self._run(record.id, "reboot", self._reboots.reboot, record, stop_reasons[record.id])
            case Step.CAPTURE:
                self._run(record.id, "capture", self._checkpoints.capture, record, host.is_evacuating(time.time()))
            case Step.KEEP_DISK:
                self._run(record.id, "capture", self._checkpoints.keep_final_disk, record)
            case Step.ADD_MEMORY:
                # No memory may compete with a disk for the network. Out of time, this step only stops the machine.
                until = (host.scheduled_event_at or 0) - _HANDOVER_SECONDS
                if time.time() >= until or not any(map(has_disk_to_save, self.records.values())):
                    self._run(record.id, "memory", self._checkpoints.add_memory, record, until)
            case Step.PAUSE_TO_MAKE_ROOM | Step.PAUSE_UNUSED | Step.PUT_TO_SLEEP:
                self._run(record.id, "other", self._overcommit.pauses.job_for(step, record))
            case Step.GIVE_UP_RESUMING:
                self._run(record.id, "other", self._starts.give_up_resuming, record, "its time-out came first")
            case Step.RETIRE_BUILDER:
                self._run(record.id, "other", self._store.workspaces.retire_builder, record.id, time.time())
            case _ if step in self._quick_steps:
                self._run(record.id, "other", self._quick_steps[step], record)

    def _start(self, record: Workspace) -> None:
        self._starts.start(record)
        self._on_start_ended(record.id)

    def _must_wait_for_room(self, record: Workspace) -> bool:
        return self._overcommit.pressure is not None and not record.was_warm

    def _refill(self, host: Host, slots: int, warm: Counter[str]) -> None:
        if self._queued_starts() > 0:  # a refill would take the processor from creates that already wait for it
            return
        warming = Counter(self._warming.values())
        for name, ready in list(self._readiness.versions.items()):
            if not ready.is_whole or time.monotonic() < self._refill_after.get(name, 0):
                continue
            missing = min(pool_target(host, name) - warm[name], REFILLS_PER_VERSION) - warming[name]
            for _ in range(missing):
                record = new_workspace(new_workspace_id(), ready.build.version, host)
                self._warming[record.id] = name
                self._run(record.id, "refill", self._warm_pool.warm_up, record, host, slots)

    def _queued_starts(self) -> int:
        """Return how many more creates wait for images that this host has than it starts at once."""
        cached = self._readiness.versions
        creates = [each for each in self.records.values() if each.state == "starting" and not each.source]
        return sum(not each.was_warm and each.version_name in cached for each in creates) - _THREADS["start"]

    def _reap_and_evict(self, snapshots_in_use: set[str]) -> None:
        for workspace_id, reason in self._driver.reap().items():
            log.warning("workspace %s stopped: %s", workspace_id, reason)
        self._cache.evict(keep=snapshots_in_use)

    def _run(self, key: str, purpose: str, work: Callable[..., object], *arguments: object) -> None:
        self._jobs.start(key, self._threads[purpose], partial(work, *arguments))
