"""Runs the measuring and the guard against pressure beside the agent's loop, and gives the loop their results."""

import logging
from collections.abc import Callable, Mapping
from threading import Event
from typing import Any

from sandyard.host import capacity
from sandyard.host.drivers.base import Driver
from sandyard.host.overcommit.meter import UsageMeter
from sandyard.host.overcommit.offer import counts_as, extra_room, total
from sandyard.host.overcommit.pausing import IdlePauses
from sandyard.host.overcommit.pressure import Limits, Pressure, PressureGuard, has_room_to_pause
from sandyard.spec.runtime.host import Machine, usable_memory
from sandyard.spec.runtime.templates import is_template
from sandyard.spec.units import MIB
from sandyard.store.connect import Store
from sandyard.store.hosts.model import Amount, Host
from sandyard.store.workspaces.model import Workspace
from sandyard.store.workspaces.requests import RequestFiles

log = logging.getLogger(__name__)

GUARD_SECONDS = 0.1
METER_SECONDS = 0.5


class Overcommit:
    """A host's overcommit. `keep_measuring` and `keep_guarding` each need a thread; the rest is for the loop."""

    def __init__(self, machine: Machine, store: Store, driver: Driver) -> None:
        requests = RequestFiles(machine)
        self._volume = machine.data_dir
        self._driver = driver
        self._meter = UsageMeter(driver, requests)
        self._guard = PressureGuard(driver, machine.data_dir)
        self._records: Mapping[str, Workspace] = {}
        self._overcommit = 1.0
        self._warm_use: dict[str, Amount] = {}  # kept while a pool is empty
        self.pauses = IdlePauses(store, driver, self._meter, requests)

    @property
    def pressure(self) -> Pressure | None:
        return self._guard.pressure

    def keep_measuring(self, stopping: Event) -> None:
        _repeat(lambda: self._meter.sample(self._records), METER_SECONDS, stopping)

    def keep_guarding(self, stopping: Event) -> None:
        _repeat(self._guard.check, GUARD_SECONDS, stopping)

    def update(self, host: Host, overcommit: float, records: Mapping[str, Workspace]) -> None:
        """Tell the two threads what the host has now. `overcommit` is its fleet's setting."""
        self._records = dict(records)
        largest = MIB * max((record.memory_mib for record in records.values()), default=0)
        for_a_pause = largest if self._driver.fingerprint else 0
        is_safe = overcommit > 1 and has_room_to_pause(capacity.volume_bytes(self._volume), for_a_pause)
        self._overcommit = overcommit if is_safe else 1

        # The host's record lags behind its workspaces' by up to a heartbeat.
        reserved = total([*records.values(), *host.template_builds.values()])
        room = self._capacity()
        self._guard.limits = Limits(
            memory=room.memory_mib * MIB if max(host.used_mib, reserved.memory_mib) > room.memory_mib else None,
            # The checkpoints of those that leave stay on the volume for a while, so this goes by the setting too.
            has_disk=overcommit > 1 or max(host.used_disk_mib, reserved.disk_mib) > room.disk_mib,
            largest=largest,
        )

    def report(self, host: Host, records: Mapping[str, Workspace], is_volume_full: bool) -> dict[str, Any]:
        """Return the fields of a `HostReport` that say how much room the host has."""
        room, pressure = self._capacity(), self.pressure
        measured = {name: self._meter.measurement_of(record) for name, record in records.items()}
        counted = {name: counts_as(record, measured[name]) for name, record in records.items()}
        claimed = [counted[name] for name, record in records.items() if record.team or record.build]
        warm = [record for name, record in records.items() if record.state == "warm" and measured[name]]
        for record in sorted(warm, key=lambda record: counted[record.id].memory_mib):  # the largest stays
            if not is_template(record.image):
                self._warm_use[record.image] = total([counted[record.id]])
        why_closed = pressure and f"it is short of {'memory' if pressure.memory else 'disk'}"
        return {
            "capacity_mib": room.memory_mib,
            "disk_capacity_mib": room.disk_mib,
            "overcommit": self._overcommit,
            "extra": extra_room(room, self._overcommit, total(records.values()), total(counted.values())),
            "claimed_use": total([*claimed, *host.template_builds.values()]),
            "claimed_cpus": round(sum(each.cpus for name, each in measured.items() if each and records[name].team), 2),
            "warm_use": dict(self._warm_use),
            "is_under_pressure": pressure is not None,
            "not_admitting": capacity.DISK_FULL if is_volume_full else why_closed,
        }

    def _capacity(self) -> Amount:
        memory_mib, limit = capacity.memory_mib(), self._driver.control.memory_limit()
        if limit is not None:
            memory_mib = min(memory_mib, usable_memory(limit) // MIB)
        return Amount(memory_mib=memory_mib, disk_mib=capacity.disk_mib(self._volume))


def _repeat(work: Callable[[], None], seconds: float, stopping: Event) -> None:
    while not stopping.wait(seconds):
        try:
            work()
        except Exception:  # without this thread, an overcommitted host would have no guard
            log.exception("cannot measure or guard this host's workspaces")
            stopping.wait(1)
