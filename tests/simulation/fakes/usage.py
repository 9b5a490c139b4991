"""What a simulated host's workspaces use of its memory and its volume, and invariant 15: neither runs out."""

from sandyard.spec.runtime.host import USABLE_DISK
from sandyard.spec.units import GIB, MIB
from tests.simulation.checks.violation import require
from tests.support.host.fake_control import FakeControl

IDLE_MEMORY, IDLE_DISK = 96 * MIB, 16 * MIB
MEMORY_RATE, DISK_RATE = 64 * MIB, 128 * MIB  # that one workspace gains in a second
HOST_RESERVE = GIB


class NoRequests:
    """In place of `RequestFiles`: simulated workspaces get no traffic."""

    def __init__(self, _machine):
        pass

    def marked(self):
        return set()

    def last_request_at(self, _workspace_id):
        return 0

    mark = unmark = keep_only = last_request_at


class SimulatedUsage(FakeControl):
    """A workspace's use goes with it from host to host. It grows while it has a goal, unless it is frozen."""

    def __init__(self, world, machine):
        super().__init__(machine.workspaces)
        self.memory, self.disk = world.memory_held, world.disk_held
        self.checkpoints = {}  # the bytes of those on the volume
        self.captured = set()  # frozen for a pause
        self._world, self._machine = world, machine

    @property
    def volume_bytes(self):
        return int(self._world.host_disk_mib * MIB / USABLE_DISK)

    def free_bytes(self):
        disks = sum(self.disk[name] for name in self._machine.running | self._machine.kept.keys())
        return self.volume_bytes - disks - sum(self.checkpoints.values())

    def started(self, workspace_id, *, with_memory):
        self.release(workspace_id)
        self.captured.discard(workspace_id)
        self.memory[workspace_id] = max(self.memory[workspace_id] if with_memory else 0, IDLE_MEMORY)
        self.disk[workspace_id] = max(self.disk[workspace_id], IDLE_DISK)

    def evict(self):
        """Uploaded checkpoints go when the volume is too full. Return whether it still is."""
        for snapshot in sorted(self.checkpoints):
            if self._is_too_full() and self._world.snapshots.exists(snapshot):
                del self.checkpoints[snapshot]
                self._machine.cached.discard(snapshot)
        return self._is_too_full()

    def _is_too_full(self):
        return self.free_bytes() < (1 - USABLE_DISK) * self.volume_bytes

    def grow(self):
        """One second's growth."""
        goals = self._world.goals
        for name in sorted((goals.keys() & self._machine.running) - self.held() - self.captured):
            memory, disk = goals[name]
            if self.memory[name] < memory or self.disk[name] < disk:
                self.cpu_seconds[name] += 1
            if self.memory[name] < memory and self.total_memory().held < (self.throttled_above or float("inf")):
                self.memory[name] = min(memory, self.memory[name] + MEMORY_RATE)
            if self.disk[name] < disk:
                self.disk[name] = min(disk, self.disk[name] + DISK_RATE)
        physical = self._world.host_memory_mib * MIB + HOST_RESERVE
        require(15, self.total_memory().held <= physical, "a host ran out of memory", self._machine.id, self.usage())
        require(15, self.free_bytes() >= 0, "a host's volume is full", self._machine.id, self.usage())
