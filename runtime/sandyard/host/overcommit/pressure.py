"""Freezes the workspaces that grow while their host is short of memory or disk, so that neither ever runs out."""

import logging
import time
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from sandyard.host import capacity
from sandyard.host.drivers.base import Driver
from sandyard.host.drivers.control import Usage
from sandyard.spec.runtime.host import USABLE_DISK
from sandyard.spec.units import GIB, MIB

log = logging.getLogger(__name__)

# Shares of the memory for workspaces. The kernel throttles above the last, even while the host agent is down.
MEMORY_RELIEVED, MEMORY_SHORT, MEMORY_CRITICAL, MEMORY_THROTTLED = 0.78, 0.82, 0.93, 0.96
# Shares of the volume: what stays free at least, and how far below that pressure begins and ends.
DISK_KEPT_FREE, DISK_SHORT_BY, DISK_RELIEVED_BY = 0.05, 0.05, 0.07
_PAUSE_MARGIN = 2 * GIB  # beyond the memory that a pause writes to the volume
_GROWTH, _CRITICAL_GROWTH = 8 * MIB, MIB  # what a workspace may gain under pressure before it is frozen
_TURN_SECONDS = 10


class Limits(NamedTuple):
    """What a host has promised too much of, and so must guard."""

    memory: int | None = None  # the bytes that workspaces may use
    has_disk: bool = False
    largest: int = 0  # the bytes of memory that its largest workspace may grow to


class Pressure(NamedTuple):
    """How many bytes of memory and of disk a host must free, and since when it has been short of either."""

    memory: float
    disk: float
    since: float


class _Levels(NamedTuple):
    relieved: float
    short: float
    critical: float

    def excess(self, used: float, was_short: bool) -> float:
        return used - self.relieved if used > (self.relieved if was_short else self.short) else 0


def has_room_to_pause(volume_bytes: int, largest: int) -> bool:
    """Return whether a volume is large enough to overcommit: its spare share must take the largest one's memory."""
    return largest + _PAUSE_MARGIN <= (1 - USABLE_DISK - DISK_RELIEVED_BY) * volume_bytes


def _memory_levels(whole: int, kept_for_one: int) -> _Levels:
    short = max(min(MEMORY_SHORT * whole, MEMORY_CRITICAL * whole - kept_for_one), whole / 2)
    return _Levels(short - (MEMORY_SHORT - MEMORY_RELIEVED) * whole, short, MEMORY_CRITICAL * whole)


def _disk_levels(whole: int, for_a_pause: int) -> _Levels:
    """Return the levels for a volume. None is below `USABLE_DISK`, down to which the cache makes room by itself."""
    critical = whole - max(DISK_KEPT_FREE * whole, for_a_pause + _PAUSE_MARGIN)
    critical = max(critical, (USABLE_DISK + DISK_RELIEVED_BY) * whole)
    return _Levels(critical - DISK_RELIEVED_BY * whole, critical - DISK_SHORT_BY * whole, critical)


class PressureGuard:
    """Watches the host's memory and volume. It makes no call to the store, so that no outage can hold it up.

    One thread calls `check`, several times a second. Any may set `limits` and read `pressure`.
    """

    def __init__(self, driver: Driver, volume: Path) -> None:
        self.limits: Limits | None = None  # until they are known, it leaves an earlier agent's holds alone
        self.pressure: Pressure | None = None
        self._driver = driver
        self._volume = volume
        self._applied: Limits | None = None
        self._lowest: dict[str, Usage] = {}  # each machine's, since the pressure began
        self._turn: tuple[str, float] | None = None  # who may grow, and when it last did

    def check(self) -> None:
        """Measure the pressure, and freeze or thaw workspaces to match it."""
        if (limits := self.limits) is None:
            return
        control, before = self._driver.control, self.pressure
        if is_new := limits != self._applied:
            control.throttle_above(limits.memory and int(MEMORY_THROTTLED * limits.memory))
            self._applied = limits
        self.pressure, is_memory_critical, is_disk_critical = self._measure(limits)
        if self.pressure is None:
            self._lowest, self._turn = {}, None
            if before or is_new:
                self._hold_only(set())
            return
        if before is None:
            log.warning("under pressure: %d MiB of memory and %d MiB of disk", *(n / MIB for n in self.pressure[:2]))

        usage = control.usage()
        wanted = control.held() | self._growing(usage, self.pressure, is_memory_critical)
        if is_disk_critical:  # a write over a block that a snapshot shares takes space without growing the drive
            wanted = set(usage)
        elif not (self._driver.fingerprint or is_memory_critical):
            wanted -= self._whose_turn(wanted, usage, self.pressure)
        self._hold_only(wanted)
        for name, now in usage.items():
            lowest = self._lowest.get(name, now)
            self._lowest[name] = now._replace(memory=min(now.memory, lowest.memory), disk=min(now.disk, lowest.disk))

    def _measure(self, limits: Limits) -> tuple[Pressure | None, bool, bool]:
        """Return the pressure, and whether memory and disk are at their critical levels."""
        if not (limits.memory or limits.has_disk):
            return None, False, False
        memory, before = self._driver.control.total_memory(), self.pressure or Pressure(0, 0, time.time())
        # A pause needs disk for the memory. Where it cannot save that, one workspace needs memory to finish its work.
        for_a_pause, kept_for_one = (limits.largest, 0) if self._driver.fingerprint else (0, limits.largest)
        pressure, is_memory_critical, is_disk_critical = Pressure(0, 0, before.since), False, False
        if limits.memory:
            levels = _memory_levels(limits.memory, kept_for_one)
            pressure = pressure._replace(memory=levels.excess(memory.held, bool(before.memory)))
            is_memory_critical = memory.held > levels.critical
        if limits.has_disk:
            whole = capacity.volume_bytes(self._volume)
            levels, used = _disk_levels(whole, for_a_pause), whole - capacity.free_bytes(self._volume) + memory.dirty
            pressure = pressure._replace(disk=levels.excess(used, bool(before.disk)))
            is_disk_critical = used > levels.critical
        return pressure if pressure.memory or pressure.disk else None, is_memory_critical, is_disk_critical

    def _growing(self, usage: Mapping[str, Usage], pressure: Pressure, is_critical: bool) -> set[str]:
        allowed = _CRITICAL_GROWTH if is_critical else _GROWTH
        return {
            name
            for name, now in usage.items()
            if (lowest := self._lowest.get(name))
            if (pressure.memory and now.memory - lowest.memory > allowed)
            or (pressure.disk and now.disk - lowest.disk > allowed)
        }

    def _whose_turn(self, frozen: set[str], usage: Mapping[str, Usage], pressure: Pressure) -> set[str]:
        """Return the one container that may go on growing, if any. None can be paused, so they must finish in turn.

        The largest comes first. Its turn ends when it has nothing left running, or has not grown for a while.
        """
        name, grew_at = self._turn or ("", 0)
        if name in frozen and name in usage:
            self._lowest[name], grew_at = usage[name], time.monotonic()
        if name not in usage or time.monotonic() - grew_at > _TURN_SECONDS or self._driver.control.is_bare(name):
            sizes = {each: usage[each].memory if pressure.memory else usage[each].disk for each in frozen & set(usage)}
            name, grew_at = max(sorted(sizes), key=sizes.__getitem__, default=""), time.monotonic()
            self._lowest.pop(name, None)
        self._turn = name, grew_at
        return {name}

    def _hold_only(self, wanted: set[str]) -> None:
        control = self._driver.control
        held = control.held()
        for name in sorted(wanted - held):
            control.hold(name)
        for name in sorted(held - wanted):
            control.release(name)
