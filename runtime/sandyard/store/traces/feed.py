"""Passes trace events from a host's unprivileged processes to its trace collector.

Each process appends lines to files in its own state directory, which is in memory. So emitting never waits for the
collector, and an event outlives a restart of either side. The collector deletes the files that it has processed.
"""

import fcntl
import json
import os
import threading
import time
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from sandyard.spec.runtime.host import HostProcess, Machine
from sandyard.spec.units import MIB
from sandyard.store.traces.events import DROPPED
from sandyard.workers import worker_count

FILE_BYTES = MIB
BACKLOG_BYTES = 64 * MIB * worker_count()
# One workspace's share in each worker, so that it cannot crowd out its neighbours.
SHARE_BYTES = 16 * MIB
SHARE_SECONDS = 5


def feed_directory(machine: Machine, process: HostProcess) -> Path:
    return machine.state_dir(process) / "trace-feed"


class TraceFeed:
    """Writes one process's trace events for the collector. It is thread-safe; make one for each process."""

    def __init__(self, machine: Machine, process: HostProcess) -> None:
        self._directory = feed_directory(machine, process)
        self._lock = threading.Lock()
        self._file: int | None = None
        self._file_bytes = 0
        self._share_ends = 0.0
        self._spent: Counter[str] = Counter()
        self._unreported_drops: Counter[str] = Counter()

    def emit(self, workspace_id: str, kind: str, fields: Mapping[str, object], at: float | None = None) -> bool:
        """Append an event, and return whether it was kept.

        It never blocks or raises for lack of space: the trace then says that an event was dropped.
        """
        line = _line(workspace_id, kind, fields, at)
        with self._lock:
            kept = self._fits_share(workspace_id, len(line)) and self._append(line)
            if kept:
                self._spent[workspace_id] += len(line)
            else:
                self._unreported_drops[workspace_id] += 1
            for dropped_from, count in list(self._unreported_drops.items()):
                if not self._append(_line(dropped_from, DROPPED, {"count": count})):
                    break
                del self._unreported_drops[dropped_from]
            return kept

    def has_room_for_content(self, workspace_id: str, size: int) -> bool:
        """Return whether bulky content fits.

        It gets half of a workspace's share, which leaves space for the events themselves.
        """
        with self._lock:
            return self._fits_share(workspace_id, 2 * size + SHARE_BYTES // 2)

    def close(self) -> None:
        if self._file is not None:
            os.close(self._file)
            self._file = None

    def _fits_share(self, workspace_id: str, size: int) -> bool:
        if (now := time.monotonic()) >= self._share_ends:
            self._share_ends = now + SHARE_SECONDS
            self._spent.clear()
        return self._spent[workspace_id] + size <= SHARE_BYTES

    def _append(self, line: bytes) -> bool:
        with suppress(OSError):
            if self._file is None or self._file_bytes >= FILE_BYTES:
                self.close()
                self._file, self._file_bytes = self._open_next(), 0
            self._file_bytes += len(line)
            if os.write(self._file, line) == len(line):
                return True
        # Nothing may follow half a line.
        self.close()
        return False

    def _open_next(self) -> int:
        self._directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        backlog = 0
        for path in self._directory.iterdir():
            with suppress(FileNotFoundError):
                backlog += path.stat().st_size
        if backlog >= BACKLOG_BYTES:
            raise BlockingIOError("the collector is too far behind")
        name = f"{time.monotonic_ns():020}-{os.getpid()}.v1"
        file = os.open(self._directory / name, os.O_WRONLY | os.O_CREAT | os.O_EXCL | os.O_APPEND, 0o600)
        fcntl.flock(file, fcntl.LOCK_EX)  # tells the collector that more may come
        return file


def _line(workspace_id: str, kind: str, fields: Mapping[str, object], at: float | None = None) -> bytes:
    entry = {"workspace": workspace_id, "order": time.monotonic_ns(), "time": at or time.time(), "kind": kind}
    text = json.dumps({**entry, "fields": dict(fields)}, separators=(",", ":"), ensure_ascii=False, default=str)
    return text.encode(errors="replace") + b"\n"  # a guest's text may hold lone surrogates, which JSON readers refuse
