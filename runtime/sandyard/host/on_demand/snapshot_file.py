"""Reads a file of a snapshot that is still downloading, waiting for the parts that have not arrived."""

import logging
import os
import time
from bisect import bisect_right
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from pathlib import Path

from sandyard.host.on_demand.fetcher_client import URGENT, UnavailableError, ask
from sandyard.host.on_demand.source import ARRIVED, INDEX, Source, mapped
from sandyard.store.snapshots.index import NO_PACK, RECORD

_RETRY_SECONDS = 0.5

log = logging.getLogger(__name__)


class SnapshotFile:
    """One file of a source's layer, together with the layers beneath. Safe to share between threads."""

    def __init__(self, source: Source, name: str, stack: ExitStack, depth: int = 0) -> None:
        """Open the file until `stack` closes."""
        self._layer = layer = source.layers[depth]
        self._fetcher = f"{source.sockets}/{URGENT}"
        self._file = layer.files[name]
        self.size = self._file.size
        self._data = stack.enter_context(layer.path(name).open("rb", buffering=0)).fileno()
        if not layer.is_whole:
            self._index, self._arrived = mapped(Path(layer.folder, INDEX)), mapped(Path(layer.folder, ARRIVED))
        has_base = depth + 1 < len(source.layers) and name in source.layers[depth + 1].files
        self._base = SnapshotFile(source, name, stack, depth + 1) if has_base else None

    def read(self, start: int, end: int, on_wait: Callable[[], None] = lambda: None) -> bytes:
        """Return a range, with zeros past the file's end. It waits for as long as S3 or the fetcher is away.

        Raises CorruptError if a chunk in the range is missing from S3 or damaged.
        """
        while missing := list(self.missing(start, end)):
            try:
                for home in dict.fromkeys(home for home, _ in missing):
                    ask(self._fetcher, home, "fetch", [n for of, n in missing if of == home], on_wait=on_wait)
            except UnavailableError as error:
                log.warning("Waiting for a chunk: %s", error)
                time.sleep(_RETRY_SECONDS)
        return self._read_arrived(start, end)

    def missing(self, start: int, end: int) -> Iterator[tuple[str, int]]:
        """Yield the extents in a range that have not arrived, each as its layer's home and its number there."""
        if self._is_whole():
            return
        for low, high, number in self._pieces(start, end):
            if number is None:
                yield from self._base.missing(low, high) if self._base else ()
            elif not self._arrived[number] and self._record(number)[2] != NO_PACK:
                yield self._layer.home, number

    def _read_arrived(self, start: int, end: int) -> bytes:
        if self._is_whole() or not self._base:
            return os.pread(self._data, end - start, start).ljust(end - start, b"\0")
        parts = (
            self._base._read_arrived(low, high) if number is None else os.pread(self._data, high - low, low)
            for low, high, number in self._pieces(start, end)
        )
        return b"".join(parts).ljust(end - start, b"\0")

    def _is_whole(self) -> bool:
        return self._layer.is_whole or bool(self._arrived[self._file.flag])

    def _pieces(self, start: int, end: int) -> Iterator[tuple[int, int, int | None]]:
        """Divide a range at its extents' edges. Yield each part with its extent's number, or None between extents."""
        end, numbers = min(end, self.size), range(self._file.first, self._file.end)
        for number in numbers[bisect_right(numbers, start, key=lambda number: self._record(number)[1]) :]:
            low, high, _ = self._record(number)
            if low >= end or start >= end:
                break
            if start < low:
                yield start, low, None
            yield max(start, low), min(high, end), number
            start = high
        if start < end:
            yield start, end, None

    def _record(self, number: int) -> tuple[int, int, int]:
        """Return an extent's start, end and pack."""
        start, length, pack, _, _, _ = RECORD.unpack_from(self._index, number * RECORD.size)
        return start, start + length, pack


def read_file(snapshot: Path | Source, name: str) -> bytes | None:
    """Return the content of a snapshot's file, or None if it has none of that name."""
    if isinstance(snapshot, Path):
        return (snapshot / name).read_bytes() if (snapshot / name).exists() else None
    with ExitStack() as stack:
        return (
            SnapshotFile(snapshot, name, stack).read(0, snapshot.files[name].size) if name in snapshot.files else None
        )
