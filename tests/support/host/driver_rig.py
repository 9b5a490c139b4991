"""An opened driver with a snapshot to start from, and ways to see what it holds on its host."""

import os
import uuid
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest

from sandyard.base_files.agent_drive import AGENT_COMMAND
from sandyard.host.drivers.linux import cgroups
from sandyard.host.drivers.workspace_slots import SPARE_SLOTS
from sandyard.host.network.slots import NetworkSlot, plugged_slots
from tests.support import firecracker_stand_in
from tests.support.host.machine import base_image, debian_mirror, isolated_host
from tests.support.waiting import wait_with_backoff

STAND_IN = pytest.param("stand-in", marks=pytest.mark.slow)
REAL = pytest.param("firecracker", marks=pytest.mark.firecracker)
CONTAINER = pytest.param("container", marks=pytest.mark.slow)

IMAGE = base_image(resources={"cpus": 1, "memory": "256MiB", "disk": "1GiB"}, env={"GREETING": "hello 'there'"})


def only(*kinds):
    return pytest.mark.parametrize("rig", kinds, indirect=True)


class Rig:
    def __init__(self, host, kind):
        self.host = host
        self.kind = kind
        self.keeps_memory = kind != "container"
        self.driver = None
        self.source = None

    def open_driver(self):
        if self.driver:
            self.driver.crash()
        self.driver = self.host.driver("firecracker" if self.keeps_memory else "container")
        self.driver.open()
        self.driver.prepare_guest(debian_mirror())

    def start(self, source=None, *, trusted_ca=None, restored=True, image=IMAGE):
        workspace_id = uuid.uuid4().hex[:12]
        was_restored = self.driver.start(workspace_id, image, trusted_ca, source or self.source)
        assert was_restored == (restored and self.keeps_memory)
        return workspace_id

    def capture(self, workspace_id, *, memory=True, resume=True):
        """As for a snapshot or, without `resume`, for a pause."""
        folder = self.host.new_folder()
        self.driver.capture(workspace_id, folder, memory=memory, resume=resume, force=not resume)
        self.driver.seal(folder)
        return folder

    def copy_of_source(self):
        folder = self.host.new_folder()
        self.host.run("cp", "-r", "--reflink", f"{self.source}/.", folder)
        return folder

    def output(self, workspace_id, command, **options):
        result = self.host.shell(workspace_id, command, **options)
        assert result.exit_code == 0, result
        return result.stdout.decode().strip()

    def slot_dir(self, workspace_id):
        return self.host.agent_socket(workspace_id).parent

    def cgroup_file(self, workspace_id, name):
        hierarchy = name.partition(".")[0] if cgroups.version() == 1 else ""
        return cgroups.ROOT / hierarchy / self.host.machine.cgroup / self.slot_dir(workspace_id).name / name

    def processes(self, workspace_id):
        return cgroups.Cgroup(f"{self.host.machine.cgroup}/{self.slot_dir(workspace_id).name}").processes()

    def signal(self, workspace_id, number):
        """To every process that the host has for it."""
        for pid in [*self.processes(workspace_id)] * 2:  # twice, as init wakes an agent that is stopped before it
            with suppress(ProcessLookupError):
                os.kill(pid, number)

    def slots(self):
        """The indexes of the slots that have left any mark on the host."""
        machine = self.host.machine
        names = [*os.listdir(machine.run_dir / "cells"), *os.listdir(self.host.path(machine.data_dir) / "cells")]
        for pattern in (f"{machine.cgroup}/[0-9]*", f"*/{machine.cgroup}/[0-9]*"):
            names += [path.name for path in cgroups.ROOT.glob(pattern)]
        loops = "".join(_read(file) for file in Path("/sys/block").glob("loop*/loop/backing_file"))
        for text in (loops, self.host.run("cat", "/proc/self/mounts")):
            for folder in (machine.run_dir, machine.data_dir):
                names += [rest.partition("/")[0] for rest in text.split(f"{folder}/cells/")[1:]]
        with self.host.network():
            return plugged_slots() | set(map(int, names))

    def assert_has_only(self, *workspace_ids, stopped=()):
        """Those workspaces, the disks of the stopped ones and the spare slots, and nothing else."""
        run_dir = self.host.machine.run_dir
        assert set(self.driver.stopped()) == set(stopped)
        assert set(os.listdir(self.host.path(self.host.machine.data_dir) / "disks")) == {*workspace_ids, *stopped}
        assert self.driver.workspaces() == set(workspace_ids)
        assert set(os.listdir(run_dir / "agents")) == set(os.listdir(run_dir / "workspaces")) == set(workspace_ids)
        addresses = {NetworkSlot(int(self.slot_dir(name).name)).address for name in workspace_ids}
        assert set(os.listdir(run_dir / "addresses")) == addresses
        wait_with_backoff(lambda: len(self.slots()) == len(workspace_ids) + SPARE_SLOTS, "no slot being left over")


@contextmanager
def driver_rig(kind, scratch):
    if kind == "firecracker":
        programs = Path(os.environ["FIRECRACKER_DIR"])
    else:
        programs = firecracker_stand_in.install(scratch, AGENT_COMMAND)
    with isolated_host(firecracker_dir=programs) as host:
        rig = Rig(host, kind)
        rig.open_driver()
        first = rig.start(host.snapshot_of(IMAGE), restored=False)
        rig.output(first, "true")
        rig.source = rig.capture(first, resume=False)
        rig.driver.stop(first)
        yield rig


def _read(file):
    try:
        return file.read_text()
    except OSError:
        return ""
