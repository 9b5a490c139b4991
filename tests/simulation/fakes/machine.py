"""One instance: the real host agent, on a driver whose workspaces are only names."""

from contextlib import contextmanager, suppress
from pathlib import Path

from sandyard.base_files.errors import BuildError
from sandyard.host.agent import Agent
from sandyard.host.drivers.base import DriverError
from sandyard.host.snapshot_cache import SnapshotMissingError
from sandyard.spec.runtime.host import Machine
from sandyard.spec.runtime.snapshots import is_checkpoint
from tests.simulation.fakes.clock import Process
from tests.simulation.fakes.usage import SimulatedUsage


class Ignored:
    """For a collaborator that has no say in scheduling."""

    def __init__(self, *_, **__):
        pass

    def __getattr__(self, _):
        return lambda *_, **__: None

    def __enter__(self):
        return self

    def __exit__(self, *_):
        pass

    def turn(self, _records, subjects):
        return subjects


class SimulatedMachine:
    """Stands in for the driver, snapshot cache, builder, fetcher and starter, all of which outlive the agent."""

    fingerprint, notice_file = "same", None

    def __init__(self, world, instance_id, template):
        self.id, self.template = instance_id, template
        self.running, self.cached, self.dead = set(), set(), {}
        self.kept = {}  # why each machine stopped, of those whose disks are left
        self.is_off = self.has_full_volume = self._is_too_full = False
        self.troubled_until = self._cut_off_until = 0.0
        self.agent = Process("host", is_dead=True)
        self._world, self._skew = world, world.some_skew()
        self.control = SimulatedUsage(world, self)
        self._sharing = {}  # the checkpoint that shares each workspace's disk, and keeps its blocks when it stops

    def supervise(self):
        """As systemd does."""
        world = self._world
        while not self.is_off:
            if self.agent.is_dead:
                self.agent = Process("host", self.id, self._skew, machine=self)
                facts = Machine(
                    instance_id=self.id,
                    address="10.0.0.1",
                    ami="ami",
                    data_dir=Path("/nowhere"),
                    notice_file=self.notice_file,
                )
                world.clock.spawn(
                    Agent(facts, world.store, self, self, builder=self, fetcher=self, starter=self).run, self.agent
                )
            self.agent.calls.clear()
            world.clock.sleep(5)

    def power_off(self):
        self.is_off = self.agent.is_dead = True
        self.running.clear()
        self.kept.clear()
        self.note_trouble(float("inf"))

    def restart(self):
        self.agent.is_dead = True
        self.kept |= dict.fromkeys(sorted(self.running), "its host restarted")
        self.running.clear()

    @property
    def is_volume_full(self):
        return self.has_full_volume or self._is_too_full

    @property
    def is_cut_off(self):
        return self._world.clock.now < self._cut_off_until

    def cut_off(self, seconds):
        self._cut_off_until = max(self._cut_off_until, self._world.clock.now + seconds)
        self.note_trouble(seconds)

    def note_trouble(self, seconds):
        self.troubled_until = max(self.troubled_until, self._world.clock.now + seconds)

    def _work(self, seconds, error=DriverError):
        world = self._world
        world.clock.sleep(seconds * world.chance.uniform(0.5, 1.5))
        if world.chance.random() < world.machine_failures:
            raise error("it failed by chance")

    def open(self):
        pass

    def prepare_guest(self, _mirror):
        pass

    def workspaces(self):
        return set(self.running)

    def stop(self, workspace_id):
        self._world.clock.sleep(0.05)
        if (snapshot := self._sharing.pop(workspace_id, None)) in self.control.checkpoints:
            self.control.checkpoints[snapshot] += self.control.disk[workspace_id]
        self.running.discard(workspace_id)
        self.kept.pop(workspace_id, None)

    def stopped(self):
        return dict(self.kept)

    def reap(self):
        dead, self.dead = {name: why for name, why in self.dead.items() if name in self.running}, {}
        self.running -= dead.keys()
        self.kept |= dead
        return dead

    def reboot(self, workspace_id, _spec):
        self._work(self._world.start_seconds)
        del self.kept[workspace_id]
        self.control.started(workspace_id, with_memory=False)
        self.running.add(workspace_id)

    def thaw(self, workspace_id):
        self.control.captured.discard(workspace_id)

    def capture(self, workspace_id, into, *, memory, resume, **_):
        self.control.release(workspace_id)
        self.control.captured |= set() if resume else {workspace_id}
        self._work(1)
        into["bytes"] = self.control.memory[workspace_id] if memory else 0
        into["disk"] = workspace_id
        if workspace_id not in self.running and workspace_id not in self.kept:
            raise DriverError("it is not running")

    def shrink(self, _workspace_id, **_):
        pass

    def seal(self, _folder):
        pass

    @contextmanager
    def using(self, _snapshot):
        yield None

    def has(self, snapshot):
        return snapshot in self.cached

    def free_bytes(self):
        return self.control.free_bytes()

    @contextmanager
    def draft(self, snapshot, _parent):
        yield (taken := {"bytes": 0})
        self.cached.add(snapshot)
        self.control.checkpoints[snapshot] = taken["bytes"]
        self._sharing[taken.get("disk")] = snapshot

    def discard(self, snapshot):
        self.cached.discard(snapshot)
        self.control.checkpoints.pop(snapshot, None)

    def upload(self, snapshot, _like=()):
        self._work(4)
        while self.is_cut_off:
            self._world.clock.sleep(1)
        self._world.snapshots.saved[snapshot] = self._world.clock.now

    def evict(self, *_, **__):
        self._is_too_full = self.control.evict()

    def base_of(self, _snapshot):
        return None

    def build(self, name, version, *_, workspace, **__):
        with workspace() as workspace_id:
            self.running.add(workspace_id)
            self._work(self._world.build_seconds, BuildError)
        with suppress(DriverError):
            return self.upload(f"images/{name}/{version}")
        raise BuildError("its upload failed")

    def fetch(self, name, version, _spec, _workspace=None):
        self._fetch(snapshot := f"images/{name}/{version}")
        return snapshot

    def download(self, snapshot):
        return snapshot

    def start(self, workspace_id, _spec, snapshot, memory=True):
        self._fetch(snapshot)
        # A checkpoint of a real size can take longer to resume than its caller's time-out.
        is_large = is_checkpoint(snapshot) and self._world.chance.random() < self._world.large_checkpoints
        self._work(20 if is_large else self._world.start_seconds)
        self.control.started(workspace_id, with_memory=memory)
        self.running.add(workspace_id)
        return memory

    def load_shell(self, _workspace_id):
        pass

    def on_claim(self, _workspace_id, spec, _env):
        if spec.on_claim:
            self._work(1, BuildError)

    def _fetch(self, snapshot):
        if snapshot not in self.cached:
            self._world.clock.sleep(2)
            if not self._world.snapshots.exists(snapshot):
                raise SnapshotMissingError(f"there is no snapshot {snapshot}")
            self.cached.add(snapshot)
