"""The interface between the host agent and a driver."""

from pathlib import Path
from typing import Protocol

from sandyard.host.drivers.control import Control
from sandyard.host.on_demand.source import Source
from sandyard.spec.image.model import ImageSpec

ROOT_DRIVE = "root.ext4"
RESCUE_MOUNT = "/mnt/rescue"
ATTACHED_DRIVE = "/dev/vdd"


class DriverError(Exception):
    """A driver could not do what was asked. Operators see the message, so it names the cause."""


class Driver(Protocol):
    """Starts, captures and stops workspaces' machines on this host.

    Calls block, and may overlap for different workspaces.

    A driver keeps what it knows on disk: a new one on the same machine finds the old one's workspaces. A snapshot is a
    flat folder on `Machine.data_dir` that has `ROOT_DRIVE`, and perhaps a machine's memory.
    """

    @property
    def fingerprint(self) -> str | None:
        """An id of this kind of host, for `share_memory` to compare. None if this driver saves no memory."""

    @property
    def control(self) -> Control:
        """What measures this driver's machines, and freezes them under pressure."""

    def open(self) -> None:
        """Prepare the host and remove half-made workspaces. Raises DriverError if no workspace can run here."""

    def prepare_guest(self, debian_mirror: str | None) -> None:
        """Download or build the base files, which every workspace needs besides its snapshot. Safe to repeat."""

    def start(
        self,
        workspace_id: str,
        image: ImageSpec,
        trusted_ca: str | None,
        source: Path | Source,
        memory: bool = True,
        rescued: Path | None = None,
        attached: Path | None = None,
    ) -> bool:
        """Start a workspace from the snapshot in `source`. Return True if its memory was restored.

        Otherwise its disk was booted, as it always is without `memory`. On return the workspace has its own identity,
        `Machine.agent_socket` and `Machine.address_link`, and the snapshot may be removed. A failed start leaves
        nothing behind. If `source` is not a folder, the snapshot is read on demand, and its drive must have the image's
        size. A capture or a reboot of that workspace then waits for the snapshot's download.

        `rescued` is another snapshot, a copy of whose disk is mounted at `RESCUE_MOUNT`. No capture includes that. Or
        else `attached` is a file on `Machine.data_dir`, which root can read and write as `ATTACHED_DRIVE`.
        """

    def reboot(self, workspace_id: str, image: ImageSpec, trusted_ca: str | None) -> None:
        """Boot the disk of a `stopped` workspace, as `start` would. If that fails, the disk is as it was."""

    def shrink(self, workspace_id: str, *, memory: bool) -> None:
        """Free what a capture need not save: deleted files' blocks and, with `memory`, a large cache of files.

        The workspace runs on meanwhile. This may take some seconds, and never fails.
        """

    def capture(self, workspace_id: str, into: Path, *, memory: bool, resume: bool, force: bool = False) -> None:
        """Add a snapshot of this moment to the folder. Its disk alone has every write that was acknowledged before.

        Without `resume` the workspace stays frozen, and can be captured again. A failed capture leaves it as it was.
        Saving a microVM's memory ends the connections to its agent, but no process.
        With `force` the guest cannot make it fail: one that does not flush its disk is captured as it is, one that
        cannot be frozen is stopped, and a `stopped` one gives its disk alone.
        """

    def seal(self, snapshot: Path) -> None:
        """Add the hashes that `capture` leaves out to be quick. Call it before the upload. Safe to repeat.

        Workspaces can start from the snapshot on this host before that, and meanwhile.
        """

    def thaw(self, workspace_id: str) -> None:
        """Unfreeze a workspace that `capture` left frozen. It does nothing to any other."""

    def stop(self, workspace_id: str) -> None:
        """Remove the workspace and all that it used, including its disk. Safe to repeat."""

    def workspaces(self) -> set[str]:
        """Return the ids of the workspaces that have a machine."""

    def stopped(self) -> dict[str, str]:
        """Return why each workspace stopped, by id, for those that have a disk but no machine.

        A host's reboot keeps them.
        """

    def reap(self) -> dict[str, str]:
        """Remove dead and hung machines but keep their disks. Return the reason for each, by workspace id."""
