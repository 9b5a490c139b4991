"""The container driver, for machines without usable KVM."""

import os
import shutil
from pathlib import Path

from sandyard.base_files.programs import run
from sandyard.guest import client
from sandyard.guest.protocol import AgentError, Setup
from sandyard.host.drivers.base import ATTACHED_DRIVE, RESCUE_MOUNT, DriverError
from sandyard.host.drivers.container import spare
from sandyard.host.drivers.lifecycle import AGENT_DRIVE, BaseDriver, as_driver_errors
from sandyard.host.drivers.linux import mounts
from sandyard.host.drivers.workspace_slots import WorkspaceSlot
from sandyard.spec.image.model import Resources


class ContainerDriver(BaseDriver):
    """Runs workspaces as runc containers. They share the host's kernel, and their snapshots have no memory."""

    fingerprint = None

    def _check_machine(self) -> None:
        if not shutil.which("runc"):
            raise DriverError("the container driver needs runc, which is not installed")
        if not Path("/dev/loop-control").exists():
            raise DriverError("the container driver needs loop devices, and there is no /dev/loop-control")

    def _prepare_slot(self, slot: WorkspaceSlot) -> None:
        slot.network.create(first_uid=spare.first_uid(slot))
        slot.mount_point.mkdir()
        if self._agent_mount.is_mount():
            spare.start(slot, self._agent_mount)

    @as_driver_errors()
    def prepare_guest(self, debian_mirror: str | None) -> None:
        super().prepare_guest(debian_mirror)
        # One mount for all workspaces, so that they share the interpreter's pages.
        with self._locks.lock(self._agent_mount):
            if not self._agent_mount.is_mount():
                self._agent_mount.mkdir(exist_ok=True)
                mounts.mount_read_only(self._base_files_dir / AGENT_DRIVE, self._agent_mount)

    def _launch(self, slot: WorkspaceSlot, resources: Resources, source: Path, setup: Setup, memory: bool) -> bool:
        if not slot.cgroup.is_populated():  # it was prepared before the agent drive was, or has died since
            spare.start(slot, self._agent_mount)
        slot.cgroup.limit(cpus=resources.cpus, memory=resources.memory, pids=spare.MAX_PROCESSES)
        slot.take_drive(source, resources.disk)
        mounts.mount_shifted(slot.machine_drive, slot.mount_point, slot.network.namespace("user"))
        sources = {"/": slot.mount_point}
        if slot.rescue_drive.exists():
            slot.rescue_mount.mkdir()
            mounts.mount_shifted(slot.rescue_drive, slot.rescue_mount, slot.network.namespace("user"))
            sources[RESCUE_MOUNT] = slot.rescue_mount
        if slot.attached_drive.exists():
            os.chown(slot.attached_drive, spare.first_uid(slot), spare.first_uid(slot))
            sources[ATTACHED_DRIVE] = slot.attached_drive
        # The slot's cgroup enforces this. It is repeated where the workspace can read it.
        spare.guest_cgroup(slot).limit_memory(resources.memory)
        try:
            spare.give_mounts(slot, sources, resources.memory)
            client.set_up(slot.agent_socket, setup, spare.START_SECONDS)
        except (AgentError, OSError) as error:
            raise DriverError(slot.console.explain(str(error))) from error
        return False

    def _freeze(self, slot: WorkspaceSlot) -> None:
        slot.cgroup.freeze()
        mounts.flush(slot.mount_point)

    def _thaw(self, slot: WorkspaceSlot) -> None:
        slot.cgroup.thaw()

    def _shrink(self, slot: WorkspaceSlot, memory: bool) -> None:
        mounts.flush(slot.mount_point)  # blocks count as free only once the journal says so
        run("Trimming its disk", ["fstrim", slot.mount_point])

    @property
    def _agent_mount(self) -> Path:
        return self.machine.run_dir / "agent-drive"
