"""Notes the ranges that a start reads, from which its snapshot's working set is made."""

import os
import threading
from contextlib import suppress
from pathlib import Path

# A guest decides what it reads, so these bound a working set.
MAX_READS = 50_000
MAX_BYTES = 2**30


class ReadLog:
    """Appends a line for each read to a file, until that is deleted or a limit is reached."""

    def __init__(self, path: Path) -> None:
        self._lock = threading.Lock()
        self._reads = self._bytes = 0
        self._file: int | None = None
        with suppress(FileNotFoundError):
            self._file = os.open(path, os.O_WRONLY | os.O_APPEND)

    def note(self, name: str, start: int, end: int) -> None:
        with self._lock, suppress(OSError):  # a full volume must not fail the read
            if self._file is None:
                return
            self._reads, self._bytes = self._reads + 1, self._bytes + end - start
            if self._reads <= MAX_READS and self._bytes <= MAX_BYTES and os.fstat(self._file).st_nlink:
                os.write(self._file, f"{name} {start} {end}\n".encode())
            else:
                file, self._file = self._file, None
                os.close(file)


def ranges_in(path: Path) -> list[tuple[str, int, int]]:
    """Return the ranges in a log, in order. Repeats are left out, and consecutive neighbours are joined."""
    ranges: list[tuple[str, int, int]] = []
    for line in dict.fromkeys(path.read_text().split("\n")[:-1]):
        name, start, end = line.split()
        if ranges and (ranges[-1][0], ranges[-1][2]) == (name, int(start)):
            ranges[-1] = (name, ranges[-1][1], int(end))
        else:
            ranges.append((name, int(start), int(end)))
    return ranges
