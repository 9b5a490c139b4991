"""Stands in for a driver's `Control`, for workspaces that use whatever a test says."""

from collections import defaultdict

from sandyard.host.drivers.control import NetworkUse, TotalMemory, Usage


class FakeControl:
    """`memory`, `disk` and `cpu_seconds` have each workspace's use, by id."""

    def __init__(self, workspaces):
        self._workspaces = workspaces
        self.memory, self.disk, self.cpu_seconds = defaultdict(int), defaultdict(int), defaultdict(float)
        self.connected, self.with_commands, self.bare, self._held = set(), set(), set(), set()
        self.limit = self.throttled_above = None

    def memory_limit(self):
        return self.limit

    def total_memory(self):
        return TotalMemory(sum(self.memory[name] for name in self._workspaces()), 0)

    def usage(self):
        return {name: Usage(self.memory[name], self.disk[name], self.cpu_seconds[name]) for name in self._workspaces()}

    def network_use(self):
        return {name: NetworkUse(0, name in self.connected) for name in self._workspaces()}

    def own_disk(self, workspace_id):
        return self.disk[workspace_id]

    def has_commands(self, workspace_id):
        return workspace_id in self.with_commands

    def is_bare(self, workspace_id):
        return workspace_id in self.bare

    def throttle_above(self, memory):
        self.throttled_above = memory

    def hold(self, workspace_id):
        self._held.add(workspace_id)

    def release(self, workspace_id):
        self._held.discard(workspace_id)

    def held(self):
        self._held &= self._workspaces()
        return set(self._held)
