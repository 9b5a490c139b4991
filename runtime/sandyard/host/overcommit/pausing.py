"""Begins the pauses that a host makes because a workspace is idle, or to make room."""

import time
from collections.abc import Callable, Container, Mapping
from functools import partial

from sandyard.host.drivers.base import Driver
from sandyard.host.overcommit.meter import Measurement, UsageMeter
from sandyard.host.overcommit.pause_plan import PATIENCE_SECONDS, Candidate, pauses_to_make_room, pauses_when_idle
from sandyard.host.overcommit.pressure import Pressure
from sandyard.host.steps import Step
from sandyard.spec.runtime.settings import PlatformSettings
from sandyard.store.connect import Store
from sandyard.store.workspaces.model import Workspace
from sandyard.store.workspaces.requests import RequestFiles

# A pause that failed, or was given up, is not tried again for this long, so that another workspace gets its turn.
RETRY_SECONDS = 15


class IdlePauses:
    """Chooses those pauses on the agent's loop, and begins each in a job. `CheckpointHandler.capture` follows."""

    def __init__(self, store: Store, driver: Driver, meter: UsageMeter, requests: RequestFiles) -> None:
        self._store = store
        self._driver = driver
        self._meter = meter
        self._requests = requests
        self._marked = requests.marked()
        self._tried_at: dict[str, float] = {}

    def choose(
        self,
        records: Mapping[str, Workspace],
        in_jobs: Container[str],
        settings: PlatformSettings,
        fleet: str,
        pressure: Pressure | None,
    ) -> dict[str, Step]:
        """Return the pauses to begin now, by workspace id. Let requests through again where an earlier one is over."""
        for name in sorted(self._marked):
            if name not in in_jobs and (name not in records or records[name].state != "pausing"):
                self._requests.unmark(name)
                self._marked.remove(name)
        now = time.time()
        self._tried_at = {name: at for name, at in self._tried_at.items() if now - at < RETRY_SECONDS}
        candidates = [
            self._candidate(record, measured, settings.idle_pause_for(record.team, fleet))
            for record in records.values()
            if record.team and record.state != "ended" and (measured := self._meter.measurement_of(record))
        ]
        steps = pauses_when_idle(candidates, now) | (pauses_to_make_room(candidates, pressure, now) if pressure else {})
        return {name: step for name, step in steps.items() if name not in self._tried_at}

    def job_for(self, step: Step, record: Workspace) -> Callable[[], None]:
        """Make a workspace's new requests wait, and return the job that begins its pause or gives it up."""
        self._requests.mark(record.id)
        self._marked.add(record.id)
        self._tried_at[record.id] = time.time()
        jobs = {Step.PAUSE_UNUSED: self._pause_unused, Step.PUT_TO_SLEEP: self._put_to_sleep}
        return partial(jobs.get(step, self._make_room), record)

    def _candidate(self, record: Workspace, measured: Measurement, idle_pause: int) -> Candidate:
        is_leaving = record.id in self._marked or record.state in ("pausing", "paused")
        keeps_memory = bool(self._driver.fingerprint) or measured.is_bare
        is_free = record.state == "running" and not record.capture and record.id not in self._tried_at
        # A rescue's second disk is in no checkpoint.
        is_rescuing = record.is_rescue and not record.generation
        return Candidate(record, measured, idle_pause, is_leaving, is_free and keeps_memory and not is_rescuing)

    def _pause_unused(self, record: Workspace) -> None:
        if time.time() - self._requests.last_request_at(record.id) >= (record.auto_stop or 0):
            self._store.pauses.pause_unused(record)

    def _put_to_sleep(self, record: Workspace) -> None:
        if self._may_sleep(record):
            self._store.pauses.put_to_sleep(record, memory=bool(self._driver.fingerprint))

    def _make_room(self, record: Workspace) -> None:
        """Put an idle workspace to sleep. Move a busy one, since no request may ever come to wake it."""
        measured = self._meter.measurement_of(record)
        if measured and measured.idle_seconds >= PATIENCE_SECONDS and self._may_sleep(record):
            self._store.pauses.put_to_sleep(record, memory=bool(self._driver.fingerprint))
        elif self._driver.fingerprint or self._is_bare_and_unused(record):
            self._store.pauses.pause_to_make_room(record)

    def _may_sleep(self, record: Workspace) -> bool:
        """Return whether nobody would notice if a workspace slept. Its measurement is seconds old, so look again."""
        if record.auto_stop or self._has_new_request(record):
            return False
        control = self._driver.control
        has_work = control.has_commands(record.id) if self._driver.fingerprint else not control.is_bare(record.id)
        return not has_work and all(host.can_wake for host in self._store.hosts.index().values())

    def _is_bare_and_unused(self, record: Workspace) -> bool:
        return not self._has_new_request(record) and self._driver.control.is_bare(record.id)

    def _has_new_request(self, record: Workspace) -> bool:
        measured = self._meter.measurement_of(record)
        return measured is None or self._requests.last_request_at(record.id) > measured.request_at
