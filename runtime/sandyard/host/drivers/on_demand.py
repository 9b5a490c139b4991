"""Mounts the snapshot of a workspace that starts on demand, and makes whole files of it for a checkpoint."""

import os
import shutil
import subprocess
import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Self

from sandyard.host.atomic_write import write_atomically
from sandyard.host.drivers.base import ROOT_DRIVE, DriverError
from sandyard.host.drivers.linux import fuse
from sandyard.host.drivers.linux.cgroups import Cgroup
from sandyard.host.on_demand.fetcher_client import BULK, CorruptError, UnavailableError, ask
from sandyard.host.on_demand.overlay import written_spans
from sandyard.host.on_demand.source import ARRIVED, Layer, Source, Span, boot_id, mapped
from sandyard.host.python_process import python_command, python_environment
from sandyard.host.snapshot_cache import files
from sandyard.spec.runtime.host import Machine

FOLDER = "on-demand"
# How long a checkpoint or a reboot waits for a download that keeps failing.
OUTAGE_SECONDS = 300
_RETRY_SECONDS = 1
_STALL_SECONDS = 2


class OnDemandFiles:
    """The snapshot beneath a drive that has only its workspace's writes, and which blocks those are.

    It lies beside the workspace's kept disk, and lasts as long as that does.
    """

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.described = folder / "source.json"
        self.states = folder / "written"
        self._boot_id = folder / "boot-id"

    def exists(self) -> bool:
        return self.described.exists()

    def create(self, source: Source) -> Self:
        self.folder.mkdir(mode=0o700, parents=True)
        self._boot_id.write_bytes(boot_id())
        write_atomically(self.described, source.linked_into(self.folder).to_json())
        return self

    def source(self) -> Source:
        return Source.from_json(self.described.read_bytes())

    def whole(self, name: str) -> Path:
        """Return one of the snapshot's files, once all of it has arrived. Raises DriverError if it cannot arrive."""
        source, base = self.source(), None
        for layer in reversed([layer for layer in source.layers if name in layer.files]):
            _finish(f"{source.sockets}/{BULK}", layer, name, base)
            base = layer.path(name)
        return source.layers[0].path(name)

    def written(self) -> list[Span]:
        return written_spans(self.states, only_flushed=self._boot_id.read_bytes() != boot_id())

    def fill(self, drive: Path, written: Iterable[Span]) -> None:
        """Reflink the snapshot's blocks into the drive, or a copy of it, wherever the workspace has not written."""
        with files.opened(self.whole(ROOT_DRIVE)) as original, files.opened(drive, os.O_WRONLY) as target:
            for start, end in files.without([(0, drive.stat().st_size)], files.merged(written)):
                files.copy(original, start, target, start, end - start)

    def merge_into(self, drive: Path) -> None:
        """Make a stopped workspace's drive an ordinary one, unless it is. Safe to repeat."""
        if self.exists():
            self.fill(drive, self.written())
            files.sync(drive)
            self.described.unlink()
        with suppress(FileNotFoundError):
            shutil.rmtree(self.folder)


class OnDemandMount:
    """A slot's FUSE mount and its server, which it has only if its workspace was started on demand."""

    def __init__(self, machine: Machine, index: int, run_dir: Path, drive: Path) -> None:
        self._machine = machine
        self._drive = drive
        self._home = drive.parent / FOLDER
        self._waiting = run_dir / "waiting"
        # Outside the slot's cgroup, because it must go on serving while the workspace is frozen or out of memory.
        self._cgroup = Cgroup(f"{machine.cgroup}/{FOLDER}/{index}")
        self.mount_point = self._home / "mount"
        self.files = OnDemandFiles(self._home / "files")
        self.drive = self.mount_point / ROOT_DRIVE

    @property
    def is_used(self) -> bool:
        return self._home.exists()

    def has_died(self) -> bool:
        return self.is_used and not self._cgroup.is_populated()

    def has_waited(self, seconds: float) -> bool:
        """Return whether the workspace has waited for its download within that many seconds."""
        with suppress(FileNotFoundError):
            return time.time() - self._waiting.stat().st_mtime < seconds
        return False

    def is_stalled(self) -> bool:
        """Return whether the workspace is waiting for its download, and still is a few seconds later."""
        if not self.has_waited(_STALL_SECONDS):
            return False
        time.sleep(_STALL_SECONDS)
        return self.has_waited(_STALL_SECONDS)

    def start(self, kept: OnDemandFiles) -> Path:
        """Mount the snapshot under a new empty drive, and return the mount point. Reads wait until the server is up."""
        self._home.mkdir(mode=0o700)
        self.files.folder.symlink_to(kept.folder)
        self.mount_point.mkdir()
        self._drive.touch(mode=0o600, exist_ok=False)
        os.truncate(self._drive, kept.source().files[ROOT_DRIVE].size)
        kept.states.write_bytes(b"")
        self._cgroup.create()
        paths = kept.described, self._drive, kept.states, self._waiting, self._machine.run_dir, self._machine.data_dir
        with files.opened(Path("/dev/fuse"), os.O_RDWR) as connection:
            fuse.mount(connection, self.mount_point)
            server = subprocess.Popen(
                python_command("sandyard.host.on_demand.server", *paths),
                stdin=connection,
                stdout=subprocess.DEVNULL,
                cwd="/",
                env=python_environment() | {"FUSE_LIBRARY_NAME": "fuse3"},
                start_new_session=True,
            )
        threading.Thread(target=server.wait, daemon=True).start()
        try:
            (self._cgroup.folder("pids") / "cgroup.procs").write_text(str(server.pid))
        except OSError:
            server.kill()
            raise
        return self.mount_point

    def remove(self) -> None:
        """End the server, which fails any read that is waiting, and unmount the snapshot. Safe to repeat."""
        if self.is_used:
            self._cgroup.remove()
            fuse.unmount_below(self._drive.parent)
            shutil.rmtree(self._home)

    @contextmanager
    def restarting(self) -> Iterator[None]:
        """Remove the mount, if there is one, for the length of the block, and then start it over a new drive."""
        kept = OnDemandFiles(self.files.folder.readlink()) if self.is_used else None
        self.remove()
        yield
        if kept:
            self.start(kept)


def _finish(fetcher: str, layer: Layer, name: str, base: Path | None) -> None:
    deadline = time.monotonic() + OUTAGE_SECONDS
    while not (layer.is_whole or mapped(Path(layer.folder, ARRIVED))[layer.files[name].flag]):
        try:
            ask(fetcher, layer.home, "fetch_files", [name], [])
            ask(fetcher, layer.home, "finish_file", name, base and str(base))
        except CorruptError as error:
            raise DriverError(f"the snapshot that it started from cannot be downloaded: {error}") from error
        except UnavailableError as error:
            if time.monotonic() > deadline:
                raise DriverError(f"the snapshot that it started from is still downloading: {error}") from error
            time.sleep(_RETRY_SECONDS)
