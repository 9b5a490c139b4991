"""The real tick, host agents and snapshot store in this process, around workspaces that are only a line of text."""

import json
import threading
import time
from datetime import UTC, datetime

from sandyard.base_files.errors import BuildError
from sandyard.host.agent import Agent
from sandyard.host.drivers.base import DriverError
from sandyard.host.snapshot_cache import SnapshotCache
from sandyard.scheduler.fleet.auto_scaling import Group, Instance
from sandyard.scheduler.tick import run_round, wake_workspace
from sandyard.spec.runtime.host import DEFAULT_FLEET, HOST_PROCESSES, Machine
from sandyard.store.hosts.model import SILENT_AFTER_SECONDS, HostReport
from sandyard.store.workspaces.requests import RequestFiles
from tests.support.host.fake_control import FakeControl
from tests.support.waiting import eventually

# A wake-up is best effort. In a deployed stack the minute's schedule makes up for one that is missed.
SCHEDULE_SECONDS = 2


class TextMachines:
    """Stands in for the driver, the image builder, the image fetcher and the workspace starter."""

    def __init__(self, cache, fingerprint):
        self.cache, self.fingerprint = cache, fingerprint
        self.disks, self.dead, self.broken, self.claimed_with = {}, {}, {}, {}
        self.frozen, self.stop_reasons, self.rescued = set(), {}, {}
        self.resources = {}
        self.control = FakeControl(self.workspaces)
        self.built, self.shrunk, self.sealed = [], [], []
        self.may_finish_builds = threading.Event()
        self.may_finish_builds.set()

    def _check(self, step, error=DriverError):
        if step in self.broken:
            raise error(self.broken[step])

    def open(self):
        self._check("open")

    def prepare_guest(self, debian_mirror):
        self._check("prepare_guest")

    def stop(self, workspace_id):
        self.disks.pop(workspace_id, None)
        self.stop_reasons.pop(workspace_id, None)

    def workspaces(self):
        return set(self.disks) - set(self.stop_reasons)

    def stopped(self):
        return dict(self.stop_reasons)

    def reap(self):
        dead, self.dead = self.dead, {}
        self.stop_reasons |= dead
        return dead

    def reboot(self, workspace_id, spec):
        self._check("reboot")
        self.resources[workspace_id] = spec.resources
        del self.stop_reasons[workspace_id]

    def thaw(self, workspace_id):
        self.frozen.discard(workspace_id)

    def shrink(self, workspace_id, *, memory):
        self.shrunk.append((workspace_id, memory))

    def seal(self, folder):
        self.sealed.append((folder / "disk").read_text())

    def capture(self, workspace_id, into, *, memory, resume, force=False):
        self._check("capture")
        self.frozen |= set() if resume else {workspace_id}
        self._check("capture, once frozen")
        (into / "disk").write_text(self.disks[workspace_id])
        if memory and workspace_id not in self.stop_reasons:
            self._check("saving memory")
            (into / "memory").write_text(self.fingerprint)

    def build(self, name, version, image, settings, *, previous, workspace, log, access=None, login=None):
        self.built.append((name, image, access, login))
        with workspace() as workspace_id:
            self.disks[workspace_id] = ""
            log(f"building {version} \x1b[2J")
            self.may_finish_builds.wait()
            self._check("build", BuildError)
            self._run_steps(image, log)
        if image.promoted_only:
            self.fetch(name, version, image.spec)
            return
        with self.cache.draft(f"images/{name}/{version}") as folder:
            (folder / "disk").write_text(version)
        self.cache.upload(f"images/{name}/{version}")

    def _run_steps(self, image, log):
        """Each RUN step prints its command, and `false` fails."""
        for number, step in enumerate(image.recipe.steps if image.recipe else [], 1):
            if step.type == "RUN" and image.stop_before is None:
                log(step.command)
                if step.command == "false":
                    error = BuildError(f"step {number} exited with 1")
                    error.step = str(number)
                    raise error

    def fetch(self, name, version, spec, workspace=None):
        with self.cache.using(f"images/{name}/{version}"):
            return f"images/{name}/{version}"

    def download(self, snapshot_id):
        return snapshot_id

    def start(self, workspace_id, spec, snapshot_id, memory=True, rescued=None):
        if rescued:
            with self.cache.using(rescued) as folder:
                self.rescued[workspace_id] = (folder / "disk").read_text()
        self._check("start")
        self.resources[workspace_id] = spec.resources
        with self.cache.using(snapshot_id) as folder:
            self.disks[workspace_id] = (folder / "disk").read_text()
            return memory and (folder / "memory").exists() and (folder / "memory").read_text() == self.fingerprint

    def load_shell(self, _workspace_id):
        pass

    def on_claim(self, workspace_id, spec, env):
        if spec.on_claim:
            self._check("on_claim", BuildError)
            self.claimed_with[workspace_id] = dict(env)


class SmallHost:
    def __init__(self, store, directory, name, fingerprint, fleet=DEFAULT_FLEET):
        self.id, self.fleet, self._store = name, fleet, store
        self._machine = Machine(
            instance_id=name,
            address="10.0.0.1",
            ami="ami-1",
            run_dir=directory,
            data_dir=directory,
            notice_file=directory / "notice",
        )
        for process in HOST_PROCESSES:
            self._machine.state_dir(process).mkdir(parents=True)
        self.machines = TextMachines(SnapshotCache(self._machine, store), fingerprint)
        self.requests = RequestFiles(self._machine)
        self._running = None

    def start(self):
        agent = Agent(
            self._machine,
            self._store,
            self.machines,
            self.machines.cache,
            builder=self.machines,
            fetcher=self.machines,
            starter=self.machines,
            fleet=self.fleet,
        )
        self._running = agent, threading.Thread(target=agent.run)
        self._running[1].start()

    def stop(self, will_return=False):
        if self._running:
            self._running[0].stop(will_return=will_return)
            self._running[1].join()
            self._running = None

    def interrupt(self, seconds=120):
        """Give it a Spot interruption notice."""
        due = datetime.fromtimestamp(time.time() + seconds, UTC)
        self._machine.notice_file.write_text(json.dumps({"action": "terminate", "time": due.isoformat()}))

    @property
    def record(self):
        return next((host for host in self._store.hosts.all() if host.id == self.id), None)


class SmallFleet:
    """Hosts come and go when the test says, whatever size the tick asks for."""

    def __init__(self, store, directory):
        self.store, self._directory = store, directory
        self.hosts, self.terminated = {}, []
        self._woken, self._closing = threading.Event(), False
        store.ticks.wake = lambda _: self._woken.set()
        store.ticks.ask_to_resume = lambda _, workspace_id: wake_workspace(store, workspace_id)
        self._ticker = threading.Thread(target=self._tick)
        self._ticker.start()

    def add_host(self, name, fingerprint="same", fleet=DEFAULT_FLEET, **broken):
        self.hosts[name] = host = SmallHost(self.store, self._directory / name, name, fingerprint, fleet)
        host.machines.broken = broken
        host.start()
        return host

    def lose_host(self, name):
        """Its instance is gone, and its last heartbeat is old."""
        host = self.hosts.pop(name)
        host.stop()
        if record := host.record:
            report = HostReport.model_validate(record.model_dump())
            self.store.hosts.heartbeat(name, report, time.time() - SILENT_AFTER_SECONDS - 1)
        self.wake()

    def wake(self):
        self._woken.set()

    def serving(self, image="base"):
        release = self.store.releases.all().get(image)
        return release and release.serving(time.time())

    def wait_until_warm(self, image="base"):
        def is_warm():
            version, hosts = self.serving(image), [host.record for host in self.hosts.values()]
            return version and all(host and host.has_filled(version, 100) for host in hosts) and version

        return eventually(is_warm)

    def machines_of(self, workspace_id):
        """Once it is running."""
        record = eventually(lambda: (found := self.store.workspaces.get(workspace_id)).state == "running" and found)
        return self.hosts[record.host].machines

    def disk(self, workspace_id):
        return self.machines_of(workspace_id).disks[workspace_id]

    def write(self, workspace_id, text):
        self.machines_of(workspace_id).disks[workspace_id] += text

    def close(self):
        self._closing = True
        self.wake()
        self._ticker.join()
        for host in self.hosts.values():
            host.machines.may_finish_builds.set()
            host.stop()

    def observe(self, name, _ami_parameter=None):
        """A named fleet's group has the fleet's name."""
        fleet = DEFAULT_FLEET if name == "hosts" else name
        instances = {host.id: Instance(host.id, True) for host in list(self.hosts.values()) if host.fleet == fleet}
        return Group(0, 9, len(instances), instances, frozenset(), None)

    def console_of(self, _instance_id):
        return ""

    def last_launch(self, _name):
        return None

    def apply(self, _name, _group, terminate, _size):
        self.terminated += terminate

    def _tick(self):
        due_at = None
        while not self._closing:
            is_woken = self._woken.wait(SCHEDULE_SECONDS if due_at is None else max(0, due_at - time.time()))
            self._woken.clear()
            if is_woken or self.hosts:
                due_at = run_round(self.store, self, time.time())
