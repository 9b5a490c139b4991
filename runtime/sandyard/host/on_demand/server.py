"""The FUSE process that shows one workspace its snapshot's files, of which only the drive can be written.

It is a process of its own so that it outlives the host agent. It never uses the network.
"""

import ctypes
import errno
import logging
import os
import stat
import sys
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from typing import Any

import mfusepy

from sandyard.host.on_demand.fetcher_client import CorruptError
from sandyard.host.on_demand.overlay import Overlay
from sandyard.host.on_demand.read_log import ReadLog
from sandyard.host.on_demand.snapshot_file import SnapshotFile
from sandyard.host.on_demand.source import Source

# A request that waits for S3 takes up a thread.
_THREADS = 32
_FOREVER = 10**9
_PUNCH_HOLE, _ZERO_RANGE = 0x02, 0x10
_NEW_MOUNTS, _PRIVATE_RECURSIVELY, _DETACH = 0x20000, 0x44000, 2
_SET_IO_FLUSHER = 57

log = logging.getLogger(__name__)


class SnapshotFolder:
    """The operations of the FUSE filesystem, as mfusepy calls them."""

    use_ns = True

    def __init__(
        self, source: Source, drive: Path, states: Path, on_wait: Callable[[], None], stack: ExitStack
    ) -> None:
        self._files = {f"/{name}": SnapshotFile(source, name, stack) for name in source.files}
        self._read_log = ReadLog(Path(source.read_log))
        self._on_wait = on_wait
        self._drive = f"/{drive.name}"
        opened = [stack.enter_context(path.open("r+b", buffering=0)).fileno() for path in (drive, states)]
        self._overlay = Overlay(opened[0], opened[1], partial(self._read_snapshot, self._drive))

    def getattr(self, path: str, _info: Any = None) -> dict[str, int]:
        """Return a file's status. Anyone may open the files: it is the folder above the mount that keeps others out."""
        if path == "/":
            return {"st_mode": stat.S_IFDIR | 0o555, "st_nlink": 2}
        if path not in self._files:
            raise OSError(errno.ENOENT, path)
        mode = 0o666 if path == self._drive else 0o444
        return {"st_mode": stat.S_IFREG | mode, "st_nlink": 1, "st_size": self._files[path].size}

    def readdir(self, _path: str, _info: Any) -> list[str]:
        return [".", "..", *(path[1:] for path in self._files)]

    def open(self, path: str, info: Any) -> None:
        # A guest caches its drives and reads ahead in them itself. Its memory is mapped, which needs the host's cache.
        info.direct_io = path.endswith(".ext4")
        info.keep_cache = True

    def read(self, path: str, size: int, offset: int, _info: Any) -> bytes:
        end = min(offset + size, self._files[path].size)
        if offset >= end:
            return b""
        return self._overlay.read(offset, end) if path == self._drive else self._read_snapshot(path, offset, end)

    def write(self, path: str, data: bytes, offset: int, _info: Any) -> int:
        self._writable(path).write(offset, data)
        return len(data)

    def fallocate(self, path: str, mode: int, offset: int, size: int, _info: Any) -> None:
        if not mode & (_PUNCH_HOLE | _ZERO_RANGE):
            raise OSError(errno.EOPNOTSUPP, path)
        self._writable(path).zero(offset, offset + size)

    def fsync(self, _path: str, _only_data: int, _info: Any) -> None:
        self._overlay.flush()

    def _writable(self, path: str) -> Overlay:
        if path != self._drive:
            raise OSError(errno.EROFS, path)
        return self._overlay

    def _read_snapshot(self, path: str, start: int, end: int) -> bytes:
        self._read_log.note(path[1:], start, end)
        try:
            return self._files[path].read(start, end, self._on_wait)
        except CorruptError as error:
            log.error("Failing a read of %s at %d: %s", path[1:], start, error)
            raise OSError(errno.EIO, path) from error


def _leave_mounts(*folders: str) -> None:
    """Move to a mount namespace that has no mount below `folders`.

    The last process in a namespace unmounts all in it as it exits. For a drive that it serves, that would never end.
    """
    libc = ctypes.CDLL(None, use_errno=True)
    if libc.unshare(_NEW_MOUNTS) or libc.mount(None, b"/", None, ctypes.c_ulong(_PRIVATE_RECURSIVELY), None):
        raise OSError(ctypes.get_errno(), "cannot make a mount namespace")
    for line in Path("/proc/self/mounts").read_text().splitlines():
        if (target := line.split()[1]).startswith(tuple(f"{folder}/" for folder in folders)):
            libc.umount2(target.encode(), _DETACH)


def _serve_under_pressure() -> None:
    """Ask the kernel not to kill this process for memory, nor to make it wait for the writes that it serves."""
    ctypes.CDLL(None).prctl(_SET_IO_FLUSHER, *map(ctypes.c_ulong, (1, 0, 0, 0)))
    with suppress(PermissionError):  # as in a container
        Path("/proc/self/oom_score_adj").write_text("-1000")


def main(source: str, drive: str, states: str, waiting: str, *others_folders: str) -> None:
    """Serve the FUSE connection on standard input. The file `waiting` is touched while a read waits for the fetcher."""
    logging.basicConfig(format="%(asctime)s %(levelname)s %(name)s: %(message)s")
    _leave_mounts(*others_folders)
    _serve_under_pressure()
    with ExitStack() as stack:
        described = Source.from_json(Path(source).read_bytes())
        folder = SnapshotFolder(described, Path(drive), Path(states), Path(waiting).touch, stack)
        cached = dict.fromkeys(["attr_timeout", "entry_timeout"], _FOREVER)
        threads = dict.fromkeys(["max_threads", "max_idle_threads"], _THREADS)
        mfusepy.FUSE(folder, f"/dev/fd/{os.dup(0)}", raw_fi=True, foreground=True, **cached, **threads)


if __name__ == "__main__":
    main(*sys.argv[1:])
