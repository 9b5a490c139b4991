"""The host's main loop: take notifications from the inbox, reconcile the workspaces, and send a heartbeat."""

import logging
import platform
import threading
import time
from collections import Counter
from contextlib import AbstractContextManager

from sandyard.host import capacity
from sandyard.host.demand import DemandMeter
from sandyard.host.drivers.base import Driver
from sandyard.host.images.build_runner import BuildRunner
from sandyard.host.images.builder import ImageBuilder
from sandyard.host.images.fetcher import ImageFetcher
from sandyard.host.interruptions import InterruptionWatcher
from sandyard.host.metrics import MetricsSampler
from sandyard.host.overcommit.manager import Overcommit
from sandyard.host.readiness import Readiness
from sandyard.host.reconciler import Reconciler
from sandyard.host.snapshot_cache import SnapshotCache
from sandyard.host.start_watchers import StartWatchers
from sandyard.host.startup.starter import WorkspaceStarter
from sandyard.host.steps import has_disk_to_save
from sandyard.host.traces.collector import TraceCollector
from sandyard.spec.runtime.host import DEFAULT_FLEET, Machine
from sandyard.spec.runtime.settings import PlatformSettings
from sandyard.store.connect import STORE_ERRORS, Store
from sandyard.store.hosts.inbox import Notifications
from sandyard.store.hosts.model import HEARTBEAT_SECONDS, SPOT_INTERRUPTION, Host, HostReport
from sandyard.store.hosts.reservations import Size
from sandyard.store.images.builds import Build

log = logging.getLogger(__name__)

POLL_SECONDS = 0.1
# All hosts share one partition, so a busy one does not report each change as it happens.
_REPORT_SPACING_SECONDS = 1
_STORE_RETRY_SECONDS = 1


class Agent:
    """The host's main loop. It leaves slow work to background threads, so that heartbeats stay on time."""

    def __init__(
        self,
        machine: Machine,
        store: Store,
        driver: Driver,
        cache: SnapshotCache,
        builder: ImageBuilder,
        fetcher: ImageFetcher,
        starter: WorkspaceStarter,
        fleet: str = DEFAULT_FLEET,
    ) -> None:
        self._machine = machine
        self._fleet = fleet
        self._store = store
        self._driver = driver
        self._cache = cache
        self._stopping = threading.Event()
        self._will_return = False
        self._wake = threading.Event()
        self.start_watchers = StartWatchers(self._wake.set)
        self._traces = TraceCollector(machine, store)
        self._readiness = Readiness(store, driver, fetcher, self._build_workspace, self._wake.set)
        self._metrics = MetricsSampler(machine, store.metrics)
        self._builds = BuildRunner(store, driver, builder)
        self._demand = DemandMeter()
        self._interruptions = InterruptionWatcher(machine)
        self._overcommit = Overcommit(machine, store, driver)
        self._reconciler = Reconciler(
            store,
            driver,
            cache,
            starter,
            self._readiness,
            self._traces,
            self._overcommit,
            builders=self._builds.workspace_ids,
            on_job_done=self._wake.set,
            on_start_ended=self.start_watchers.release,
        )

        self._host: Host | None = None
        self._reported: HostReport | None = None
        self._reported_at = self._resynced_at = self._polled_at = float("-inf")
        self._started_at = time.monotonic()
        self._last_tick_inputs: object = None
        self._once_filled: set[str] = set()
        self._last_used_at = 0.0

    def run(self) -> None:
        """Run the loop until `stop` is called. Workspaces keep running afterwards, for the next agent to adopt."""
        collector = threading.Thread(target=self._traces.run, args=(self._stopping,), daemon=True)
        collector.start()
        for work in (self._overcommit.keep_measuring, self._overcommit.keep_guarding):
            threading.Thread(target=work, args=(self._stopping,), daemon=True).start()
        if self._interruptions.is_configured:
            threading.Thread(target=self._interruptions.run, args=(self._stopping,), daemon=True).start()
        while not self._stopping.is_set():
            self._wake.clear()
            try:
                self._run_once()
            except STORE_ERRORS as error:
                log.warning("waiting for the store: %s", error)
                self._stopping.wait(_STORE_RETRY_SECONDS)
            self._wake.wait(POLL_SECONDS)
        if self._will_return:
            self._announce_shutdown()
        self._readiness.close()
        self._reconciler.close()
        collector.join()

    def stop(self, *, will_return: bool = False) -> None:
        """Ask `run` to return. With `will_return`, as before a reboot, the tick is told to wait for this host."""
        self._will_return = will_return
        self._stopping.set()

    def _announce_shutdown(self) -> None:
        if self._reported:
            report = self._reported.model_copy(update={"is_shutting_down": True})
            try:
                self._store.hosts.heartbeat(self._machine.instance_id, report, time.time())
            except STORE_ERRORS as error:
                log.warning("cannot report that this host is shutting down: %s", error)

    def _run_once(self) -> None:
        settings = self._store.settings.current()
        self._host = host = self._host or self._store.hosts.register(
            self._machine.instance_id, time.time(), self._fleet
        )
        self._readiness.update(host.pool_targets or (), settings.debian_mirror)
        if host.lost_at is not None:
            self._abandon_workspaces()
            return
        notifications = Notifications()
        try:
            self._host = host = self._close_if_evacuating(host)
            notifications = self._take_notifications()
            self._metrics.update(self._reconciler.records, notifications.metrics_requested)
            if self._readiness.is_open:
                self._reconcile(host, settings, notifications.changed_workspaces)
            if self._readiness.health == "ready":
                self._builds.start_assigned_builds(host)
        finally:  # throttled reads must not cost the host its lease
            if not self._is_catching_up(host):
                self._report(host, settings, is_asked_for=notifications.has_host_changed)

    def _build_workspace(self, build: Build) -> AbstractContextManager[str]:
        assert self._host  # it registers before it fetches anything
        return self._builds.workspace(self._host, build)

    def _close_if_evacuating(self, host: Host) -> Host:
        """Record a Spot interruption notice, and cordon this host once EC2 is about to stop it.

        Return the updated record. The host does this itself, since it cannot afford to wait for a tick.
        """
        hosts, reclaim_at, now = self._store.hosts, self._interruptions.reclaim_at, time.time()
        if reclaim_at and host.scheduled_event != SPOT_INTERRUPTION:
            host = hosts.set_scheduled_event(host.id, SPOT_INTERRUPTION, reclaim_at) or host
        if host.is_evacuating(now) and host.cordoned_at is None:
            hosts.cordon(host.id, now)
            host = host.model_copy(update={"cordoned_at": now})
        return host

    def _is_catching_up(self, host: Host) -> bool:
        """Return whether a restarted agent should delay its first report.

        For a moment it would report having no image versions, and the tick would move its warm pools elsewhere.
        """
        is_new = self._reported is None and time.monotonic() - self._started_at < HEARTBEAT_SECONDS
        wanted = set(host.versions) & set(host.pool_targets or ())
        has_caught_up = self._readiness.health != "preparing" and wanted <= set(self._readiness.versions)
        return is_new and host.health == "ready" and not has_caught_up

    def _reconcile(self, host: Host, settings: PlatformSettings, changed: frozenset[str]) -> None:
        self._reconciler.notice(changed | self.start_watchers.take())
        is_resync = time.monotonic() - self._resynced_at >= HEARTBEAT_SECONDS
        if is_resync:
            self._reconciler.resync(host)
            self._resynced_at = time.monotonic()
        self._reconciler.read_records(host.id)
        for record in self._reconciler.records.values():
            self._traces.begin(record, settings)
        if is_resync:
            self._reconciler.cancel_stray_reservations(host)
        self._overcommit.update(host, settings.fleet_named(host.fleet).overcommit, self._reconciler.records)
        self._reconciler.act(host, settings)
        self.start_watchers.keep_only(self._reconciler.starting)

    def _take_notifications(self) -> Notifications:
        if time.monotonic() - self._polled_at < POLL_SECONDS:
            return Notifications()
        self._polled_at = time.monotonic()
        return self._store.inboxes.take(self._machine.instance_id)

    def _report(self, host: Host, settings: PlatformSettings, is_asked_for: bool) -> None:
        """Send a heartbeat if one is due, and wake the tick if something that it acts on has changed."""
        report, age = self._observe(host), time.monotonic() - self._reported_at
        has_changed = report != self._reported or self._tick_inputs(host, settings) != self._last_tick_inputs
        if not is_asked_for and age < (_REPORT_SPACING_SECONDS if has_changed else HEARTBEAT_SECONDS):
            return
        now = time.time()
        self._host = self._store.hosts.heartbeat(host.id, report, now) or host.model_copy(update={"lost_at": now})
        self._reported, self._reported_at = report, time.monotonic()
        if self._host.template_builds.keys() - host.template_builds.keys():
            self._wake.set()  # somebody is waiting for the build to start
        if self._host.lost_at is not None:
            log.error("this host's lease is lost; it will run no more workspaces")
        elif (news := self._tick_inputs(self._host, settings)) != self._last_tick_inputs:
            self._last_tick_inputs = news
            self._store.ticks.wake(settings.tick_function)

    def _observe(self, host: Host) -> HostReport:
        readiness, records = self._readiness, self._reconciler.records.values()
        claimed = [record for record in records if record.team or record.build]
        sizes: list[Size] = [*claimed, *host.template_builds.values()]
        ready_at = host.ready_at or (time.time() if readiness.health == "ready" else None)
        uses = (record.ended_at or max(record.paused_at or 0, record.running_since) for record in claimed)
        self._last_used_at = max(self._last_used_at, host.last_used_at, ready_at or 0, *uses)
        return HostReport(
            health=readiness.health,
            problem=readiness.problem,
            address=self._machine.address,
            ami=self._machine.ami,
            instance_type=self._machine.instance_type,
            is_spot=self._interruptions.is_configured,
            kernel=platform.release(),
            build_slots=capacity.build_slots(),
            fingerprint=self._driver.fingerprint if readiness.health == "ready" else None,
            can_resize=True,
            versions=sorted(readiness.versions),
            version_problems=dict(readiness.version_problems),
            warm=Counter(record.version_name for record in records if record.state == "warm"),
            claimed=len(sizes),
            claimed_mib=sum(size.memory_mib for size in sizes),
            claimed_disk_mib=sum(size.disk_mib for size in sizes),
            has_unsent_traces=bool(self._traces.has_unsent_endings()),
            is_evacuated=host.is_evacuating(time.time()) and not any(map(has_disk_to_save, records)),
            demand=self._demand.measure(self._reconciler.records, self._reconciler.refill_seconds, time.time()),
            ready_at=ready_at,
            last_used_at=self._last_used_at,
            **self._overcommit.report(host, self._reconciler.records, self._cache.is_volume_full),
        )

    def _tick_inputs(self, host: Host, settings: PlatformSettings) -> object:
        """Return the facts that the tick's decisions depend on. A change in them is worth waking the tick early."""
        slots = settings.fleet_named(host.fleet).workspaces_per_host
        versions = [ready.build.version for ready in list(self._readiness.versions.values())]
        self._once_filled = {v.name for v in versions if v.name in self._once_filled or host.has_filled(v, slots)}
        is_full = not all(host.has_capacity(version, slots) for version in versions)
        state = host.health, host.scheduled_event, host.is_drained
        return settings, state, self._once_filled, is_full, self._builds.last_ended_at

    def _abandon_workspaces(self) -> None:
        """Stop every workspace, once the host's lease is lost. Their users have been told that they are gone."""
        for workspace_id in self._driver.workspaces() | self._driver.stopped().keys():
            self._driver.stop(workspace_id)
        self._stopping.wait(HEARTBEAT_SECONDS)
