"""Keeps each workspace's disk when its machine, or its whole host, stops."""

import os
import shutil
from contextlib import suppress
from pathlib import Path

from sandyard.host.drivers.base import ROOT_DRIVE
from sandyard.host.drivers.on_demand import FOLDER, OnDemandFiles
from sandyard.spec.runtime.host import Machine


class KeptDisks:
    """A hard link to each workspace's disk, outside its slot and named by its id. Only `remove` deletes one."""

    def __init__(self, machine: Machine) -> None:
        self._root = machine.data_dir / "disks"
        # Not on the volume, which may be full. A host's reboot empties this folder.
        self._reason_files = machine.run_dir / "stop-reasons"
        self._reasons: dict[str, str] = {}

    def open(self) -> None:
        for folder in (self._root, self._reason_files):
            folder.mkdir(mode=0o700, exist_ok=True)
        for folder in self._root.iterdir():
            file = self._reason_files / folder.name
            if (folder / ROOT_DRIVE).exists():
                self._reasons[folder.name] = file.read_text() if file.exists() else "its host restarted"
            else:
                shutil.rmtree(folder)

    def reasons(self) -> dict[str, str]:
        """Return why each workspace's machine stopped, by workspace id."""
        return self._reasons.copy()

    def folder(self, workspace_id: str) -> Path:
        """Return the folder with a workspace's disk. Once whole, it is a snapshot without memory."""
        return self._root / workspace_id

    def beneath(self, workspace_id: str) -> OnDemandFiles:
        """Return the snapshot beneath a disk. It exists if the disk has only the writes of a start on demand."""
        return OnDemandFiles(self.folder(workspace_id) / FOLDER)

    def make_whole(self, workspace_id: str) -> Path:
        """Return `folder` for a stopped workspace, once its disk depends on no snapshot. That may take a download."""
        self.beneath(workspace_id).merge_into(self.folder(workspace_id) / ROOT_DRIVE)
        return self.folder(workspace_id)

    def keep(self, workspace_id: str, drive: Path) -> None:
        """Link `drive` as the workspace's disk, replacing any earlier one atomically."""
        folder = self.folder(workspace_id)
        folder.mkdir(exist_ok=True)
        (folder / "next").unlink(missing_ok=True)
        os.link(drive, folder / "next")
        os.replace(folder / "next", folder / ROOT_DRIVE)

    def note_running(self, workspace_id: str) -> None:
        self._reasons.pop(workspace_id, None)
        (self._reason_files / workspace_id).unlink(missing_ok=True)

    def note_stopped(self, workspace_id: str, reason: str) -> None:
        self._reasons[workspace_id] = reason
        (self._reason_files / workspace_id).write_text(reason)

    def remove(self, workspace_id: str) -> None:
        with suppress(FileNotFoundError):
            shutil.rmtree(self.folder(workspace_id))
        self.note_running(workspace_id)
