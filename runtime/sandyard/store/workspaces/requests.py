"""The files through which a host's gateway tells the host agent of the requests that each workspace gets.

The gateway locks a workspace's file and then looks for the agent's mark. The agent sets its mark and then looks for a
lock. So whichever comes second sees the other, and no request is cut off by the pause of an idle workspace.
"""

import fcntl
import os
import struct
import time
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path

from sandyard.spec.runtime.host import GATEWAY, Machine

_SUFFIX = ".requests"
# struct flock, over the whole file. Each such lock belongs to one open file, and goes when its process dies.
_LOCK = struct.Struct("hhqqi4x")


class RequestFiles:
    """One host's request files and marks. Any number of processes may use them."""

    def __init__(self, machine: Machine) -> None:
        self._files = machine.state_dir(GATEWAY)
        self._marks = machine.run_dir / "pausing"

    @contextmanager
    def serving(self, workspace_id: str) -> Iterator[bool]:
        """Count a request as open for the length of the block. Yield False if it must wait for a pause instead."""
        descriptor = os.open(self._file(workspace_id), os.O_RDONLY | os.O_CREAT, 0o600)
        try:
            fcntl.fcntl(descriptor, fcntl.F_OFD_SETLK, _LOCK.pack(fcntl.F_RDLCK, 0, 0, 0, 0))
            yield not (self._marks / workspace_id).exists()
        finally:
            os.utime(descriptor)
            os.close(descriptor)

    def last_request_at(self, workspace_id: str) -> float:
        """Return when a workspace's last request ended: the present if one is open, and 0 if it has had none."""
        try:
            descriptor = os.open(self._file(workspace_id), os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
        except OSError:
            return 0
        try:
            lock = fcntl.fcntl(descriptor, fcntl.F_OFD_GETLK, _LOCK.pack(fcntl.F_WRLCK, 0, 0, 0, 0))
            return os.fstat(descriptor).st_mtime if _LOCK.unpack(lock)[0] == fcntl.F_UNLCK else time.time()
        finally:
            os.close(descriptor)

    def mark(self, workspace_id: str) -> None:
        """Make a workspace's new requests wait, because it is about to be paused."""
        self._marks.mkdir(exist_ok=True)
        self._marks.chmod(0o755)
        (self._marks / workspace_id).touch()

    def unmark(self, workspace_id: str) -> None:
        (self._marks / workspace_id).unlink(missing_ok=True)

    def marked(self) -> set[str]:
        return {mark.name for mark in self._marks.glob("*")}

    def keep_only(self, workspace_ids: Collection[str]) -> None:
        """Remove the files of the workspaces that have left this host."""
        for file in self._files.glob(f"*{_SUFFIX}"):
            # A request can arrive before the agent has read its workspace's record.
            if file.stem not in workspace_ids and time.time() - self.last_request_at(file.stem) > 60:
                file.unlink(missing_ok=True)

    def _file(self, workspace_id: str) -> Path:
        return self._files / f"{workspace_id}{_SUFFIX}"
