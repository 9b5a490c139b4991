"""Inspect one host of a local stack from outside, and inject faults into it."""

import fnmatch
import os
import re
import signal
import subprocess
import time
from contextlib import suppress
from pathlib import Path

from sandyard.host.drivers.base import ROOT_DRIVE
from sandyard.host.drivers.linux.cgroups import Cgroup
from sandyard.host.drivers.on_demand import FOLDER as ON_DEMAND
from sandyard.host.drivers.workspace_slots import SPARE_SLOTS
from sandyard.spec.runtime.host import GATEWAY_PORT, HOST_PROCESSES, MACHINE_FILE, PROXY_PORT, Machine
from tests.support.waiting import eventually

PROCESSES = tuple(process.name for process in HOST_PROCESSES)


def workers_of(pid):
    """Return the ids of a gateway's or egress process's workers, given the first one's."""
    return [pid, *map(int, Path(f"/proc/{pid}/task/{pid}/children").read_text().split())]


class LocalHost:
    """One host of a local stack, which must be ready."""

    def __init__(self, stack, instance_id):
        self.id, self._stack = instance_id, stack
        written = stack.cloud.state.hosts / instance_id / "config" / MACHINE_FILE
        self._machine = machine = Machine.model_validate_json(written.read_bytes())
        self.address = machine.address
        self._init = Path("/proc", _status(self.pid("host"), "PPid"))
        self.run_dir, self.data_dir = (Path(f"{self._init}/root{path}") for path in (machine.run_dir, machine.data_dir))
        self._first_rules = self._rules()

    @property
    def record(self):
        return self._stack.store.hosts.get_many([self.id])[0]

    def log(self, name="host"):
        return (self._stack.cloud.state.logs / f"{self.id}-{name}.log").read_text()

    def pid(self, name):
        return eventually(lambda: self._stack.host_process(self.id, name))

    def memory(self, name):
        """Return a process's memory in bytes, with its other workers' but without the files that they map."""
        pid = self.pid(name)
        return sum(int(_status(each, "RssAnon")) for each in ([pid] if name == "host" else workers_of(pid))) * 1024

    def workspaces(self):
        return _names(self.run_dir / "agents")

    def is_booting_one(self):
        return bool(self._launched_slots() - self._slots_in_use())

    def kill(self, *names):
        """Kill host processes, and wait until they are gone. The host starts them again."""
        killed = {name: self.pid(name) for name in names}
        for pid in killed.values():
            os.kill(pid, signal.SIGKILL)
        eventually(lambda: not any(os.path.exists(f"/proc/{pid}") for pid in killed.values()))

    def kill_machine(self, workspace_id):
        """Kill every process of a workspace, as a kernel panic would."""
        slot = (self.run_dir / "agents" / workspace_id).readlink().parent.name
        killed = Cgroup(f"{self._machine.cgroup}/{slot}").processes()
        for pid in killed:
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        eventually(lambda: not any(os.path.exists(f"/proc/{pid}") for pid in killed))

    def unplug(self):
        """Stop the host for good, with no notice to anything else."""
        self._run_in_network("ip", "link", "set", "eth0", "down")

    def wait_until_serving(self):
        since = time.time()
        self._stack.store.inboxes.notify_host_changed(self.id)

        def is_serving():
            sockets = [line.split() for line in (self._init / "net/tcp").read_text().splitlines()[1:]]
            listening = {int(local.partition(":")[2], 16) for _, local, _, state, *_ in sockets if state == "0A"}
            record = self.record
            return {GATEWAY_PORT, PROXY_PORT} <= listening and record.heartbeat_at > since and record.health == "ready"

        eventually(is_serving, interval=0.2)

    def leaks(self):
        """Return, by kind, the host's resources that belong to no recorded workspace. Work in progress shows too."""
        recorded, running = self._stack.store.workspaces.ids_on_host(self.id), self.workspaces()
        in_use, launched = self._slots_in_use(), self._launched_slots()
        spare = set(sorted(_names(self.run_dir / "cells") - launched)[:SPARE_SLOTS])
        slots, record = in_use | spare, self.record
        addressed = {os.readlink(link) for link in (self.run_dir / "addresses").iterdir()}
        found = {
            "workspaces": (running | addressed | _names(self.run_dir / "workspaces")) - recorded,
            "disks": _names(self.data_dir / "disks") - recorded,
            "records": recorded - running,
            "reservations": record.used_slots - len(recorded),
            "processes": self._stray_processes(slots),
            "cgroups": set(Cgroup(self._machine.cgroup).children()) - slots - {ON_DEMAND},
            "FUSE servers' cgroups": _names(Cgroup(f"{self._machine.cgroup}/{ON_DEMAND}").folder("pids"), "[0-9]*")
            - in_use,
            "mounts": self._found_in("mountinfo", r"/cells/(\d+)/") - in_use,
            "loop devices": self._slots_with_loop_devices() - in_use,
            "links": self._found_in("net/dev", r"sandyard(\d+):") - slots,
            "namespaces": self._namespaces_held() - len(spare),
            "rules": set(self._rules().splitlines()) ^ set(self._first_rules.splitlines()),
            "folders": (_names(self.run_dir / "cells") | _names(self.data_dir / "cells")) - slots,
            "snapshots": {home.name for home in self.data_dir.glob("snapshots/*") if not _names(home, "*.json")},
        }
        return {kind: leaked for kind, leaked in found.items() if leaked}

    def _slots_in_use(self):
        slots = set()
        for link in (self.run_dir / "agents").iterdir():
            with suppress(FileNotFoundError):
                slots.add(link.readlink().parent.name)
        return slots

    def _launched_slots(self):
        return {slot for slot in _names(self.run_dir / "cells") if ROOT_DRIVE in _names(self.data_dir / "cells" / slot)}

    def _found_in(self, file, pattern):
        return set(re.findall(pattern, (self._init / file).read_text()))

    def _stray_processes(self, slots):
        strays = set()
        for process in (self._init / "root/proc").glob("[0-9]*"):
            with suppress(OSError):
                command = (process / "cmdline").read_text().replace("\0", " ").strip()
                slot = re.search(rf"/{self._machine.cgroup}/(?:{ON_DEMAND}/)?(\d+)", (process / "cgroup").read_text())
                is_own = process.name == "1" or command.endswith(tuple(f"-m sandyard.{name}" for name in PROCESSES))
                is_own = is_own or " -m sandyard.host.snapshot_cache " in command
                if not (slot[1] in slots if slot else is_own):
                    strays.add(f"{process.name} {command}")
        return strays

    def _slots_with_loop_devices(self):
        listing = _output("losetup", "--list", "--noheadings", "--output", "BACK-MAJ:MIN,BACK-FILE")
        volume = self.data_dir.stat().st_dev
        return set(re.findall(rf"(?m)^ *{os.major(volume)}:{os.minor(volume)} .*/cells/(\d+)/", listing))

    def _namespaces_held(self):
        held = 0
        for descriptor in Path(f"/proc/{self.pid('host')}/fd").iterdir():
            with suppress(FileNotFoundError):
                held += os.readlink(descriptor).startswith("net:")
        return held

    def _rules(self):
        return self._run_in_network("nft", "--terse", "list", "ruleset")

    def _run_in_network(self, *command):
        return _output("nsenter", f"--net={self._init}/ns/net", *command)


def _names(folder, pattern="*"):
    try:
        return set(fnmatch.filter(os.listdir(folder), pattern))
    except FileNotFoundError:
        return set()


def _status(pid, field):
    return re.search(rf"(?m)^{field}:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[1]


def _output(*command):
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout
