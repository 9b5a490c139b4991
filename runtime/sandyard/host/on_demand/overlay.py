"""Keeps a workspace's writes apart from its snapshot's drive, so that no late chunk can overwrite one.

The writes go to a sparse file. A second file has a byte for each block, which says whether that block is there.
"""

import ctypes
import errno
import os
import re
import threading
from collections.abc import Callable
from pathlib import Path

from sandyard.host.on_demand.source import Span
from sandyard.store.snapshots.index import BLOCK

# A written block survives the death of any process, and a flushed one the host's too.
_UNWRITTEN, _WRITTEN, _FLUSHED = b"\0", b"\1", b"\2"
_PUNCH_HOLE_KEEP_SIZE = 0x3
_STATES_PER_PAGE = 4096
_STATES_PER_SCAN = 2**22

_fallocate = ctypes.CDLL(None, use_errno=True).fallocate
_fallocate.argtypes = (ctypes.c_int, ctypes.c_int, ctypes.c_int64, ctypes.c_int64)


def written_spans(states: Path, only_flushed: bool) -> list[Span]:
    """Return the byte ranges that an overlay has, in order. Neighbours are not always joined."""
    pattern, spans, first = re.compile(b"\2+" if only_flushed else b"[\1\2]+"), [], 0
    with states.open("rb") as file:
        while part := file.read(_STATES_PER_SCAN):
            if part.count(_UNWRITTEN) < len(part):
                spans += [
                    ((first + run.start()) * BLOCK, (first + run.end()) * BLOCK) for run in pattern.finditer(part)
                ]
            first += len(part)
    return spans


class Overlay:
    """A writable drive over a read-only one. Safe to share between threads."""

    def __init__(self, drive: int, states: int, read_beneath: Callable[[int, int], bytes]) -> None:
        """`drive` is an open sparse file of the drive's size, and `states` an empty one."""
        self._drive = drive
        self._states = states
        self._read_beneath = read_beneath
        self._size = os.fstat(drive).st_size
        self._write_lock, self._flush_lock = threading.Lock(), threading.Lock()
        self._unflushed: set[int] = set()  # pages of `states`

    def read(self, start: int, end: int) -> bytes:
        first, states = self._states_of(start, end)
        parts = []
        for run in re.finditer(b"\0+|[\1\2]+", states):
            low, high = max(start, (first + run.start()) * BLOCK), min(end, (first + run.end()) * BLOCK)
            is_ours = not run[0].startswith(_UNWRITTEN)
            parts.append(os.pread(self._drive, high - low, low) if is_ours else self._read_beneath(low, high))
        return b"".join(parts)

    def write(self, start: int, data: bytes) -> None:
        """Write to the drive. It waits for a download only if it changes part of a block."""
        end = start + len(data)
        self._require_inside(start, end)
        for edge in {edge - edge % BLOCK for edge in (start, end) if edge % BLOCK}:
            self._take_block(edge)
        with self._write_lock:
            _write_all(self._drive, start, data)
            self._mark_written(start, end)

    def zero(self, start: int, end: int) -> None:
        """Make a range read as zeros, and free its blocks."""
        self._require_inside(start, end)
        if start % BLOCK or end % BLOCK:
            raise OSError(errno.EOPNOTSUPP, "only whole blocks can be freed")
        with self._write_lock:
            if _fallocate(self._drive, _PUNCH_HOLE_KEEP_SIZE, start, end - start):
                raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
            self._mark_written(start, end)

    def flush(self) -> None:
        """Make every finished write survive a crash of the host. A block counts as flushed only after its data is."""
        with self._flush_lock:
            with self._write_lock:
                pages, self._unflushed = self._unflushed, set()
                before = {first: os.pread(self._states, _STATES_PER_PAGE, first) for first in pages}
            try:
                os.fdatasync(self._drive)
                with self._write_lock:
                    for first, states in before.items():
                        for run in re.finditer(b"\1+", states):
                            _write_all(self._states, first + run.start(), _FLUSHED * len(run[0]))
                if pages:
                    os.fdatasync(self._states)
            except OSError:
                with self._write_lock:
                    self._unflushed |= pages
                raise

    def _take_block(self, start: int) -> None:
        """Copy a block from the drive beneath, unless it has been written."""
        end = min(start + BLOCK, self._size)
        data = self.read(start, end)
        with self._write_lock:
            if self._states_of(start, end)[1] == _UNWRITTEN:
                _write_all(self._drive, start, data)
                self._mark_written(start, end)

    def _mark_written(self, start: int, end: int) -> None:
        first, states = self._states_of(start, end)
        if _UNWRITTEN in states:
            self._unflushed.update(range(first - first % _STATES_PER_PAGE, first + len(states), _STATES_PER_PAGE))
            _write_all(self._states, first, states.replace(_UNWRITTEN, _WRITTEN))

    def _states_of(self, start: int, end: int) -> tuple[int, bytes]:
        """Return the number of a range's first block, and the states of all its blocks."""
        first = start // BLOCK
        count = -(-end // BLOCK) - first
        return first, os.pread(self._states, count, first).ljust(count, _UNWRITTEN)

    def _require_inside(self, start: int, end: int) -> None:
        if not 0 <= start <= end <= self._size:
            raise OSError(errno.ENOSPC, "that is past the drive's end")


def _write_all(file: int, start: int, data: bytes) -> None:
    done = 0
    while done < len(data):
        done += os.pwrite(file, data[done:], start + done)
