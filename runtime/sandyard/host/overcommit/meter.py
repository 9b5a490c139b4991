"""Measures what each workspace uses, and when it was last busy."""

import time
from collections.abc import Mapping
from dataclasses import dataclass, replace

from sandyard.host.drivers.base import Driver
from sandyard.host.drivers.control import NetworkUse, Usage
from sandyard.store.workspaces.model import Workspace
from sandyard.store.workspaces.requests import RequestFiles

SAMPLE_SECONDS = 5
DISK_SAMPLE_SECONDS = 30
# Agents work in bursts, so a workspace counts as its recent peak of memory, which halves in this time.
PEAK_HALF_LIFE_SECONDS = 120
# An idle guest's own services stay below these.
BUSY_CPUS = 0.05
BUSY_BYTES_A_SECOND = 100


@dataclass(frozen=True)
class Measurement:
    """One workspace's use, from when it was started, claimed or resumed until the time `at`."""

    run: tuple[int, str | None]  # its generation and team
    since: float
    at: float
    usage: Usage
    network: NetworkUse
    peak_memory: float
    own_disk: int
    disk_measured_at: float
    cpus: float  # how many it kept busy since the sample before
    request_at: float
    busy_at: float  # when it last had a request, used the CPU or the network, or was frozen
    is_bare: bool  # only for a driver that saves no memory

    @property
    def idle_seconds(self) -> float:
        return self.at - self.busy_at


def _run_of(record: Workspace) -> tuple[int, str | None]:
    return record.generation, record.team


class UsageMeter:
    """The latest measurement of each workspace. One thread calls `sample`, and any may call `measurement_of`."""

    def __init__(self, driver: Driver, requests: RequestFiles) -> None:
        self._driver = driver
        self._requests = requests
        self._latest: dict[str, Measurement] = {}

    def measurement_of(self, record: Workspace) -> Measurement | None:
        found = self._latest.get(record.id)
        return found if found and found.run == _run_of(record) else None

    def sample(self, records: Mapping[str, Workspace]) -> None:
        """Measure the workspaces that are due. One that is pausing or paused keeps its last measurement."""
        self._latest = {name: found for name, found in self._latest.items() if name in records}
        # All that are old enough are due in the same moment, so that the host's tables are read once for them all.
        turn = time.time() // SAMPLE_SECONDS
        due = [
            record
            for record in records.values()
            if record.state in ("warm", "running") and not record.build
            if (last := self.measurement_of(record)) is None or last.at // SAMPLE_SECONDS != turn
        ]
        if not due:
            return
        control, now = self._driver.control, time.time()
        usage, network, held = control.usage(), control.network_use(), control.held()
        for record in due:
            if record.id in usage and record.id in network:
                self._measure(record, usage[record.id], network[record.id], record.id in held, now)
        self._requests.keep_only(records)

    def _measure(self, record: Workspace, usage: Usage, network: NetworkUse, is_held: bool, now: float) -> None:
        control, last = self._driver.control, self.measurement_of(record)
        if last is None:
            last = Measurement(_run_of(record), now, now, usage, network, 0, 0, 0, 0, 0, now, False)
        if now - last.disk_measured_at >= DISK_SAMPLE_SECONDS:
            if (own_disk := control.own_disk(record.id)) is None:
                return
            last = replace(last, own_disk=own_disk, disk_measured_at=now)

        seconds = max(now - last.at, 1)
        cpus = max(usage.cpu_seconds - last.usage.cpu_seconds, 0) / seconds
        has_traffic = network.total_bytes - last.network.total_bytes > BUSY_BYTES_A_SECOND * seconds
        is_busy = is_held or cpus > BUSY_CPUS or has_traffic or network.is_connected
        request_at = self._requests.last_request_at(record.id)
        self._latest[record.id] = replace(
            last,
            at=now,
            usage=usage,
            network=network,
            peak_memory=max(usage.memory, last.peak_memory * 0.5 ** (seconds / PEAK_HALF_LIFE_SECONDS)),
            cpus=cpus,
            request_at=request_at,
            busy_at=max(now if is_busy else last.busy_at, request_at),
            is_bare=bool(record.team) and not self._driver.fingerprint and control.is_bare(record.id),
        )
