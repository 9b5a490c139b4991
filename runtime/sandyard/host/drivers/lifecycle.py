"""The part of a driver that is the same for microVMs and containers."""

import logging
import re
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from pathlib import Path

from sandyard.base_files.cache import cached
from sandyard.base_files.errors import BuildError
from sandyard.guest.protocol import AgentError, Setup
from sandyard.host.drivers.base import ROOT_DRIVE, DriverError
from sandyard.host.drivers.kept_disks import KeptDisks
from sandyard.host.drivers.linux import disks, mounts
from sandyard.host.drivers.linux.cgroups import Cgroup
from sandyard.host.drivers.local_base_files import LocalBaseFiles
from sandyard.host.drivers.slot_assignments import SlotAssignments
from sandyard.host.drivers.slot_control import SlotControl, is_held
from sandyard.host.drivers.watchdog import Watchdog
from sandyard.host.drivers.workspace_slots import SlotPool, WorkspaceSlot
from sandyard.host.keyed_lock import KeyedLock
from sandyard.host.network import firewall
from sandyard.host.on_demand.source import Source
from sandyard.spec.image.model import ImageSpec, Resources
from sandyard.spec.runtime.host import Machine

AGENT_DRIVE = "agent.ext4"

_WORKSPACE_ID = re.compile(r"[A-Za-z0-9][A-Za-z0-9-]{0,62}")

log = logging.getLogger(__name__)


class _FreezeError(DriverError):
    pass


@contextmanager
def as_driver_errors() -> Iterator[None]:
    try:
        yield
    except (AgentError, BuildError, OSError) as error:
        raise DriverError(str(error)) from error


class BaseDriver(ABC):
    """Implements `Driver`: slots, locking, kept disks and the watchdog. A subclass launches and freezes machines."""

    def __init__(self, machine: Machine, base_files: LocalBaseFiles) -> None:
        self.machine = machine
        self._base_files = base_files
        self.watchdog = Watchdog(machine)
        self.slots = SlotPool(machine, self._prepare_slot)
        self._base_files_dir = base_files.folder
        self._assignments = SlotAssignments(machine, self.slots)
        self._kept = KeptDisks(machine)
        self._locks = KeyedLock()
        self.control = SlotControl(machine, self._assignments, self._kept)

    @property
    @abstractmethod
    def fingerprint(self) -> str | None: ...

    @abstractmethod
    def _check_machine(self) -> None:
        """Raise unless workspaces can run here."""

    @abstractmethod
    def _prepare_slot(self, slot: WorkspaceSlot) -> None:
        """Prepare a spare slot, doing all the work that does not depend on the image."""

    @abstractmethod
    def _launch(self, slot: WorkspaceSlot, resources: Resources, source: Path, setup: Setup, memory: bool) -> bool:
        """Start the machine, and set up its agent at `slot.agent_socket`. Return True if memory was restored."""

    @abstractmethod
    def _freeze(self, slot: WorkspaceSlot) -> None:
        """Freeze the workspace, with all that it has written in `slot.drive`."""

    @abstractmethod
    def _thaw(self, slot: WorkspaceSlot) -> None:
        """Unfreeze the workspace. Safe to repeat."""

    @abstractmethod
    def _shrink(self, slot: WorkspaceSlot, memory: bool) -> None:
        """Have a running workspace free what its capture need not save."""

    def _saving_memory(self, slot: WorkspaceSlot, into: Path) -> AbstractContextManager[Callable[[], None] | None]:
        """Yield the one step of saving memory for which the workspace must be frozen, or None if none is saved.

        The memory is in the folder `into` once the block has ended.
        """
        return nullcontext()

    def _flush(self, slot: WorkspaceSlot, force: bool) -> None:  # noqa: B027 - a container's disk is flushed by its host
        """Ask the guest to write its caches to the disk. With `force`, its failing to is no error."""

    @as_driver_errors()
    def open(self) -> None:
        for root in (self.machine.run_dir, self.machine.data_dir):
            for folder in (root, root / "cells"):
                folder.mkdir(parents=True, exist_ok=True)
                folder.chmod(0o755)
        Cgroup(self.machine.cgroup).create()
        firewall.install()
        self._assignments.open()
        self._kept.open()
        self.slots.remove_strays()
        for slot in self._assignments.all().values():
            if slot.capturing.exists():
                self._end_capture(slot)
        # Running workspaces are proof enough, and must be stoppable on a disk that has no space for a check.
        if not self._assignments.all():
            disks.require_reflinks(self.machine.data_dir)
            self._check_machine()
        self.slots.refill()

    @as_driver_errors()
    def prepare_guest(self, debian_mirror: str | None) -> None:
        cached(self._base_files_dir, lambda folder: self._base_files.fill(folder, debian_mirror))

    @as_driver_errors()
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
        if not _WORKSPACE_ID.fullmatch(workspace_id):
            raise DriverError(f"a workspace's id is up to 63 letters, digits and hyphens, not {workspace_id!r}")
        if isinstance(source, Path) and not (source / ROOT_DRIVE).exists():
            raise DriverError(f"the snapshot {source} has no {ROOT_DRIVE}")
        with self._locks.lock(workspace_id):
            if self._assignments.get(workspace_id):
                raise DriverError(f"workspace {workspace_id} is already running")
            try:
                memory = memory and not rescued
                return self._start_machine(workspace_id, image, trusted_ca, source, memory, rescued, attached)
            except BaseException:
                self._kept.remove(workspace_id)
                raise

    @as_driver_errors()
    def reboot(self, workspace_id: str, image: ImageSpec, trusted_ca: str | None) -> None:
        with self._locks.lock(workspace_id):
            if workspace_id not in self.stopped():
                raise DriverError(f"workspace {workspace_id} has not stopped")
            self._start_machine(workspace_id, image, trusted_ca, self._kept.make_whole(workspace_id), False, None)

    def shrink(self, workspace_id: str, *, memory: bool) -> None:
        with self._locks.lock(workspace_id):
            if (slot := self._assignments.get(workspace_id)) and not (slot.frozen.exists() or is_held(slot)):
                try:
                    with as_driver_errors():
                        self._shrink(slot, memory)
                except DriverError as error:
                    log.warning("Workspace %s is saved without being shrunk: %s", workspace_id, error)

    @as_driver_errors()
    def capture(self, workspace_id: str, into: Path, *, memory: bool, resume: bool, force: bool = False) -> None:
        if (beneath := self._kept.beneath(workspace_id)).exists():
            beneath.whole(ROOT_DRIVE)  # it may take a download, so the workspace runs on meanwhile
        with self._locks.lock(workspace_id):
            if slot := self._assignments.get(workspace_id):
                try:
                    self._capture_machine(slot, into, memory and not slot.rescue_drive.exists(), resume, force)
                    return
                except _FreezeError as error:
                    if not force:
                        raise
                    self._halt(workspace_id, slot, f"it could not be frozen for a checkpoint: {error}")
            if not force or workspace_id not in self.stopped():
                raise DriverError(f"workspace {workspace_id} is not running")
            disks.reflink(self._kept.make_whole(workspace_id) / ROOT_DRIVE, into / ROOT_DRIVE)

    def seal(self, snapshot: Path) -> None:  # noqa: B027 - a snapshot without memory has no hashes of its own
        pass

    @as_driver_errors()
    def thaw(self, workspace_id: str) -> None:
        with self._locks.lock(workspace_id):
            if (slot := self._assignments.get(workspace_id)) and slot.frozen.exists():
                slot.capturing.touch()
                slot.frozen.unlink()
                self._end_capture(slot)

    @as_driver_errors()
    def stop(self, workspace_id: str) -> None:
        with self._locks.lock(workspace_id):
            if slot := self._assignments.get(workspace_id):
                slot.log_if_stopped()
                self._assignments.remove(workspace_id, slot)
            if _WORKSPACE_ID.fullmatch(workspace_id):
                self._kept.remove(workspace_id)

    def workspaces(self) -> set[str]:
        return set(self._assignments.all())

    def stopped(self) -> dict[str, str]:
        return {name: reason for name, reason in self._kept.reasons().items() if not self._assignments.get(name)}

    def reap(self) -> dict[str, str]:
        # One that is being stopped or captured would look dead or hung.
        slots = {name: slot for name, slot in self._assignments.all().items() if not self._locks.is_busy(name)}
        reaped = {}
        for workspace_id, reason in self.watchdog.find_faults(slots).items():
            with self._locks.lock(workspace_id):
                if self._assignments.get(workspace_id) is slots[workspace_id]:
                    try:
                        self._halt(workspace_id, slots[workspace_id], reason)
                        reaped[workspace_id] = reason
                    except (DriverError, OSError):
                        log.exception("Cannot remove workspace %s; the next pass tries again", workspace_id)
        return reaped

    def _start_machine(
        self,
        workspace_id: str,
        image: ImageSpec,
        trusted_ca: str | None,
        source: Path | Source,
        memory: bool,
        rescued: Path | None,
        attached: Path | None = None,
    ) -> bool:
        if not self._base_files_dir.exists():
            raise DriverError("the base files have not been prepared on this host")
        setup = Setup(workspace_id, image.user, image.workdir, image.env, trusted_ca)
        slot, began = self.slots.take(), time.monotonic()
        try:
            if rescued:
                disks.reflink(rescued / ROOT_DRIVE, slot.rescue_drive)
            if attached:
                slot.attached_drive.hardlink_to(attached)
            if isinstance(source, Source):
                source = slot.on_demand.start(self._kept.beneath(workspace_id).create(source))
            restored = self._launch(slot, image.resources, source, setup, memory)
            slot.cgroup.limit_io(self.machine.data_dir, disks.IO_LIMIT)
            slot.network.close_namespaces()
            self._kept.keep(workspace_id, slot.drive)
            self._assignments.add(workspace_id, slot)
        except BaseException:
            self._assignments.remove(workspace_id, slot)
            raise
        finally:
            self.slots.refill(time.monotonic() - began)
        self._kept.note_running(workspace_id)
        self.watchdog.forget(workspace_id)
        return restored

    def _halt(self, workspace_id: str, slot: WorkspaceSlot, reason: str) -> None:
        """Remove the machine and keep its disk."""
        slot.log_if_stopped()
        self._kept.note_stopped(workspace_id, reason)
        slot.cgroup.remove()
        if slot.mount_point.is_mount():
            with suppress(OSError):  # a damaged filesystem is kept as it is
                mounts.flush(slot.mount_point)
        self._assignments.remove(workspace_id, slot)

    def _capture_machine(self, slot: WorkspaceSlot, into: Path, memory: bool, resume: bool, force: bool) -> None:
        slot.capturing.touch()
        is_thawed = False
        try:
            self.control.release_slot(slot)
            with self._saving_memory(slot, into) if memory else nullcontext() as save_memory:
                self._flush_and_freeze(slot, force)
                slot.cgroup.limit_io(self.machine.data_dir, None)  # what is written now is the host's own work
                if save_memory:
                    save_memory()
                disks.reflink(slot.drive, into / ROOT_DRIVE)
                written = slot.on_demand.files.written() if slot.on_demand.is_used else None
                if resume:
                    slot.frozen.unlink(missing_ok=True)
                    self._try_to_thaw(slot)
                    is_thawed = True
            if written is not None:
                slot.on_demand.files.fill(into / ROOT_DRIVE, written)
            if not resume:
                slot.frozen.touch()
        finally:
            self._end_capture(slot, is_thawed)

    def _flush_and_freeze(self, slot: WorkspaceSlot, force: bool) -> None:
        try:
            if not slot.frozen.exists():
                self._flush(slot, force)
                self._freeze(slot)
                if slot.on_demand.has_died():  # its guest may have seen errors, which its memory must not keep
                    raise DriverError("the process that served its disk stopped")
        except (DriverError, OSError) as error:
            raise _FreezeError(str(error)) from error

    def _end_capture(self, slot: WorkspaceSlot, is_thawed: bool = False) -> None:
        """Thaw a workspace and limit its I/O again, unless it is to stay frozen."""
        if not slot.frozen.exists():
            try:
                slot.cgroup.limit_io(self.machine.data_dir, disks.IO_LIMIT)
            except OSError:
                log.exception("Cannot limit the I/O of slot %s", slot.index)
            if not is_thawed:
                self._try_to_thaw(slot)
        slot.capturing.unlink()

    def _try_to_thaw(self, slot: WorkspaceSlot) -> None:
        """Thaw a workspace. One that cannot be thawed is left to the watchdog."""
        try:
            self._thaw(slot)
        except (DriverError, OSError):
            log.exception("Cannot thaw the workspace in slot %s", slot.index)
