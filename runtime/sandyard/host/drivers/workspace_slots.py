"""Workspace slots, and the pool that prepares them ahead of time so that a start is quick."""

import errno
import logging
import random
import shutil
import socket
import subprocess
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from sandyard.host.drivers.base import ROOT_DRIVE, DriverError
from sandyard.host.drivers.console import Console
from sandyard.host.drivers.linux import disks
from sandyard.host.drivers.linux.cgroups import Cgroup
from sandyard.host.drivers.linux.mounts import unmount
from sandyard.host.drivers.on_demand import OnDemandMount
from sandyard.host.network.slots import SLOT_COUNT, NetworkSlot, plugged_slots
from sandyard.spec.runtime.host import Machine

SPARE_SLOTS = 4
REFILL_THREAD = "spare-slots"
# Preparing a slot would compete with the first command of the workspace that has just taken one. That command
# is slow where the start was, so the delay is a few times the start's duration, within these bounds.
_MIN_REFILL_DELAY_SECONDS, _MAX_REFILL_DELAY_SECONDS = 0.25, 10
_REFILL_DELAY_FACTOR = 3

log = logging.getLogger(__name__)


class WorkspaceSlot:
    """The cgroup, folders and network that one workspace uses on its host. A slot is used only once.

    Every part is named after the index, so a slot can be removed whatever state a crash left it in.
    """

    def __init__(self, machine: Machine, index: int) -> None:
        self.index = index
        self.network = NetworkSlot(index)
        self.cgroup = Cgroup(f"{machine.cgroup}/{index}")
        # On a host, slots' folders are named "cells".
        self.run_dir = machine.run_dir / "cells" / str(index)
        self.data_dir = machine.data_dir / "cells" / str(index)
        self.mount_point = self.run_dir / "root"
        self.drive = self.data_dir / ROOT_DRIVE
        self.rescue_drive = self.data_dir / "rescue.ext4"
        self.attached_drive = self.data_dir / "attached.ext4"
        self.rescue_mount = self.run_dir / "rescue"
        self.agent_socket = self.data_dir / "agent"
        self.console = Console(self.run_dir / "console")
        self.on_demand = OnDemandMount(machine, index, self.run_dir, self.drive)
        # Marker files, for the watchdog and for the next driver.
        self.capturing = self.run_dir / "capturing"
        self.frozen = self.run_dir / "frozen"

    @property
    def machine_drive(self) -> Path:
        """The root drive as the machine sees it. After a start on demand, `drive` has only what it has written."""
        return self.on_demand.drive if self.on_demand.is_used else self.drive

    def create(self) -> None:
        for folder in (self.run_dir, self.data_dir):
            folder.mkdir()
            folder.chmod(0o711)
        self.cgroup.create()
        self.console.open()

    def take_drive(self, snapshot: Path, size: int) -> None:
        """Give the slot its own copy of a snapshot's root drive, grown to `size` bytes."""
        if not self.on_demand.is_used:
            disks.reflink(snapshot / ROOT_DRIVE, self.drive)
            disks.grow(self.drive, size)

    def log_if_stopped(self) -> None:
        """Log the last output of a machine that has stopped by itself, before that output is removed with the slot."""
        if not self.cgroup.is_populated() or self._is_exiting():
            log.warning("%s", self.console.explain(f"The machine in slot {self.index} stopped by itself"))

    def _is_exiting(self) -> bool:
        """Return whether the machine has closed its agent's socket, which it does before it leaves its cgroup."""
        with socket.socket(socket.AF_UNIX) as probe:
            probe.setblocking(False)
            return probe.connect_ex(str(self.agent_socket)) == errno.ECONNREFUSED

    def run(self, argv: Sequence[str], name: str, timeout: float, stdin: int = subprocess.DEVNULL) -> None:
        """Run the program that starts the workspace. What it leaves running keeps the console."""
        with self.console.writer() as out:
            try:
                status = subprocess.call(
                    argv, stdin=stdin, stdout=out, stderr=out, start_new_session=True, timeout=timeout
                )
            except subprocess.TimeoutExpired:
                raise DriverError(self.console.explain(f"{name} took more than {timeout:g} s")) from None
        if status:
            raise DriverError(self.console.explain(f"{name} failed with status {status}"))

    def remove(self) -> None:
        self.on_demand.remove()  # first, since a process that waits for a chunk may not die
        self.cgroup.remove()
        self.network.unplug()
        self.console.close()
        unmount(self.mount_point)
        unmount(self.rescue_mount)
        for folder in (self.data_dir, self.run_dir):
            with suppress(FileNotFoundError):
                shutil.rmtree(folder)


class SlotPool:
    """Creates and removes slots, and keeps a few spare ones prepared. Safe to share between threads."""

    def __init__(self, machine: Machine, prepare: Callable[[WorkspaceSlot], None]) -> None:
        self._machine = machine
        self._prepare_slot = prepare
        self._lock = threading.Lock()
        self._taken: set[int] = set()
        # Indexes are used in rotation, so that an address stays unused for as long as possible.
        self._last = random.randrange(SLOT_COUNT)
        self._spare: list[WorkspaceSlot] = []
        self._refilling = False
        self._is_running_low = threading.Event()

    def adopt(self, index: int) -> WorkspaceSlot:
        """Return the slot of a workspace that an earlier driver started, and mark its index as taken."""
        slot = WorkspaceSlot(self._machine, index)
        with self._lock:
            self._taken.add(index)
        with suppress(FileNotFoundError):
            slot.console.open()
        return slot

    def remove_strays(self) -> None:
        """Remove the slots that an earlier driver made and that nothing has adopted."""
        names = Cgroup(self._machine.cgroup).children()
        for root in (self._machine.run_dir, self._machine.data_dir):
            names += [folder.name for folder in (root / "cells").iterdir()]
        found = plugged_slots() | {int(name) for name in names if name.isdigit()}
        for index in found - self._taken:
            WorkspaceSlot(self._machine, index).remove()

    def take(self) -> WorkspaceSlot:
        """Return a spare slot, or prepare a new one if there is none."""
        with self._lock:
            if self._spare:
                return self._spare.pop(0)
        return self.make(self._prepare_slot)

    @contextmanager
    def borrow(self) -> Iterator[WorkspaceSlot]:
        slot = self.take()
        try:
            yield slot
        finally:
            self.remove(slot)
            self.refill()

    def remove(self, slot: WorkspaceSlot) -> None:
        slot.remove()
        with self._lock:
            self._taken.discard(slot.index)

    def refill(self, start_seconds: float = 0) -> None:
        """Start preparing spare slots in the background: after a moment, or at once if few are left."""
        with self._lock:
            if len(self._spare) <= SPARE_SLOTS // 2:
                self._is_running_low.set()
            if self._refilling:
                return
            self._refilling = True
        delay = min(max(_REFILL_DELAY_FACTOR * start_seconds, _MIN_REFILL_DELAY_SECONDS), _MAX_REFILL_DELAY_SECONDS)
        threading.Thread(target=self._refill, args=(delay,), name=REFILL_THREAD, daemon=True).start()

    def _refill(self, delay: float) -> None:
        try:
            self._is_running_low.wait(delay)
            while True:
                with self._lock:
                    if len(self._spare) >= SPARE_SLOTS:
                        self._refilling = False
                        self._is_running_low.clear()
                        return
                self._spare.append(self.make(self._prepare_slot))
        except Exception:
            log.exception("Cannot make a spare slot; the next start will make its own")
            self._refilling = False

    def make(self, prepare: Callable[[WorkspaceSlot], None]) -> WorkspaceSlot:
        slot = WorkspaceSlot(self._machine, self._next_index())
        try:
            slot.create()
            prepare(slot)
        except BaseException:
            self.remove(slot)
            raise
        return slot

    def _next_index(self) -> int:
        with self._lock:
            for _ in range(SLOT_COUNT):
                self._last = (self._last + 1) % SLOT_COUNT
                if self._last not in self._taken:
                    self._taken.add(self._last)
                    return self._last
        raise DriverError(f"all {SLOT_COUNT} network slots are in use")
