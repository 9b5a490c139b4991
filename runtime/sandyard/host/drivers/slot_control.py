"""Measures and freezes workspaces' machines through their slots' cgroups, drives and network links."""

import os
import threading
from contextlib import suppress
from pathlib import Path

from sandyard.guest import client, protocol
from sandyard.host.drivers.control import NetworkUse, TotalMemory, Usage
from sandyard.host.drivers.kept_disks import KeptDisks
from sandyard.host.drivers.linux.cgroup_usage import cpu_seconds, memory_limit, memory_use, throttle_memory
from sandyard.host.drivers.linux.cgroups import Cgroup
from sandyard.host.drivers.slot_assignments import SlotAssignments
from sandyard.host.drivers.workspace_slots import WorkspaceSlot
from sandyard.host.network.counters import bytes_by_slot, connected_addresses
from sandyard.host.snapshot_cache.files import space
from sandyard.spec.runtime.host import Machine

_AGENT_PROCESSES = 2  # a container's init and its guest agent
_ANSWER_SECONDS = 3
_BLOCK = 512


def is_held(slot: WorkspaceSlot) -> bool:
    """Return whether a slot's machine is frozen because its host is short of memory or disk."""
    return _hold_marker(slot).exists()


def _hold_marker(slot: WorkspaceSlot) -> Path:
    return slot.run_dir / "held"


class SlotControl:
    """Implements `Control` for both drivers."""

    def __init__(self, machine: Machine, assignments: SlotAssignments, kept: KeptDisks) -> None:
        self._machine = machine
        self._assignments = assignments
        self._kept = kept
        self._parent = Cgroup(machine.cgroup)
        self._lock = threading.Lock()  # so that no hold lands on a capture that has just begun

    def memory_limit(self) -> int | None:
        return memory_limit(self._parent)

    def total_memory(self) -> TotalMemory:
        return TotalMemory(*memory_use(self._parent))

    def usage(self) -> dict[str, Usage]:
        found = {}
        for workspace_id, slot in self._assignments.all().items():
            with suppress(OSError):
                memory, on_drive = memory_use(slot.cgroup), slot.drive.stat().st_blocks * _BLOCK
                found[workspace_id] = Usage(memory.held, on_drive + memory.dirty, cpu_seconds(slot.cgroup))
        return found

    def network_use(self) -> dict[str, NetworkUse]:
        sent, connected = bytes_by_slot(), connected_addresses()
        return {
            workspace_id: NetworkUse(sent.get(slot.index, 0), slot.network.address in connected)
            for workspace_id, slot in self._assignments.all().items()
        }

    def own_disk(self, workspace_id: str) -> int | None:
        with suppress(OSError):
            return space(self._kept.folder(workspace_id))[0]
        return None

    def has_commands(self, workspace_id: str) -> bool:
        socket = self._machine.agent_socket(workspace_id)
        with suppress(protocol.AgentError), client.call(socket, protocol.ListProcesses(), _ANSWER_SECONDS) as channel:
            return bool(channel.receive_message())
        return True

    def is_bare(self, workspace_id: str) -> bool:
        slot = self._assignments.get(workspace_id)
        if slot is None or len(processes := slot.cgroup.processes()) > _AGENT_PROCESSES:
            return False
        with suppress(OSError):
            opened = {str(link.readlink()) for pid in processes for link in Path(f"/proc/{pid}/fd").iterdir()}
            with os.scandir(f"/proc/{min(processes, default=0)}/root/dev/shm") as in_memory:
                return "anon_inode:inotify" not in opened and not any(in_memory)  # the first is a directory's watcher
        return False

    def throttle_above(self, memory: int | None) -> None:
        throttle_memory(self._parent, memory)

    def hold(self, workspace_id: str) -> None:
        with self._lock, suppress(FileNotFoundError):
            slot = self._assignments.get(workspace_id)
            if slot and not (slot.capturing.exists() or slot.frozen.exists()):
                _hold_marker(slot).touch()
                slot.cgroup.begin_freezing()

    def release(self, workspace_id: str) -> None:
        if slot := self._assignments.get(workspace_id):
            self.release_slot(slot)

    def release_slot(self, slot: WorkspaceSlot) -> None:
        with self._lock, suppress(FileNotFoundError):
            if is_held(slot):
                slot.cgroup.thaw()
                _hold_marker(slot).unlink()

    def held(self) -> set[str]:
        return {workspace_id for workspace_id, slot in self._assignments.all().items() if is_held(slot)}
