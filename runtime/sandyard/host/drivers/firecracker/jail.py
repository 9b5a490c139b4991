"""Runs one Firecracker process under the jailer, and calls its API."""

import http.client
import json
import os
import shutil
import socket
import stat
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from sandyard.host.drivers.base import DriverError
from sandyard.host.drivers.linux import cgroups, disks, fuse
from sandyard.host.drivers.linux.sockets import short_path
from sandyard.host.drivers.on_demand import FOLDER as ON_DEMAND
from sandyard.host.drivers.workspace_slots import WorkspaceSlot

VSOCK = "vsock"
CALL_SECONDS = 120
MAX_THREADS = 128

# Above the ranges that useradd and systemd hand out by default.
_FIRST_UID = 2**28
_API_SOCKET = "run/firecracker.socket"
_MAX_REPLY = 16384
# Bytes of a guest's serial output, past which they are dropped. This is not part of a snapshot.
_SERIAL_RATE = {"size": 1024, "refill_time": 1000, "one_time_burst": 32768}

# The optional fields that this host's Firecracker has been found not to know.
_unknown_fields: set[str] = set()


class Jail:
    """One slot's Firecracker process (the VMM) and its chroot.

    The VMM can write to `root`, so nothing there is trusted once a guest has run.
    """

    def __init__(self, slot: WorkspaceSlot, programs: Path) -> None:
        self.slot = slot
        self.uid = _FIRST_UID + slot.index
        self._id = f"cell-{slot.index}"
        self._programs = programs
        # The jailer names a folder after the program itself, not after a link to it.
        self._firecracker = (programs / "firecracker").resolve()
        self.root = slot.data_dir / self._firecracker.name / self._id / "root"
        self._api_socket = slot.data_dir / "api"

    def start(self) -> None:
        """Start the VMM and return once its API answers. It then waits to be told what to boot or restore."""
        self.run_jailer(["--new-pid-ns"], [], CALL_SECONDS)
        deadline = time.monotonic() + CALL_SECONDS
        while not self._is_listening():
            if not self.slot.cgroup.is_populated() or time.monotonic() > deadline:
                raise DriverError(self.slot.console.explain("Firecracker did not start"))
            time.sleep(0.005)
        self.call("PUT", "/serial", {"rate_limiter": _SERIAL_RATE})

    def restart(self) -> None:
        """Replace the VMM with a new one. One that was asked to load a snapshot can do nothing else."""
        self.slot.cgroup.remove()
        self.slot.cgroup.create()
        with self.slot.on_demand.restarting():
            for file in (self.slot.agent_socket, self._api_socket, self.slot.drive):
                file.unlink(missing_ok=True)
            shutil.rmtree(self.root)
            self.start()

    def run_jailer(self, options: Sequence[str], vmm_options: Sequence[str], timeout: float) -> None:
        # The jailer joins a hierarchy only if it has something to set there. The limits are on the parent.
        settings = [f"pids.max={MAX_THREADS}"]
        settings += ["cpu.shares=1024", "memory.swappiness=0"] if cgroups.version() == 1 else []
        jailer = [
            *(self._programs / "jailer", "--id", self._id, "--exec-file", self._firecracker),
            *("--uid", self.uid, "--gid", self.uid, "--chroot-base-dir", self.slot.data_dir),
            *("--netns", self.slot.network.namespace("net")),
            *("--cgroup-version", cgroups.version(), "--parent-cgroup", self.slot.cgroup.path),
            *(word for setting in settings for word in ("--cgroup", setting)),
        ]
        argv = [*map(str, jailer), *options, "--", "--level", "Error", *vmm_options]
        self.slot.run(argv, "Firecracker", timeout)

    def share(self, file: Path) -> None:
        """Link a file into the jail, read-only, for use by many VMMs.

        A hard link has no owner of its own, so the file is readable by all. Only its folders keep others out.
        """
        if self._link_on_demand(file):
            return
        if file.stat().st_mode & 0o777 != 0o644:
            file.chmod(0o644)
        os.link(file, self.root / file.name)

    def give(self, file: Path) -> None:
        """Link a file into the jail, and make this VMM its owner."""
        if self._link_on_demand(file):
            return
        os.chown(file, self.uid, self.uid)
        os.link(file, self.root / file.name)

    def _link_on_demand(self, file: Path) -> bool:
        """If a file is on the slot's FUSE mount, which no hard link can reach, show it in the jail and return True."""
        if file.parent != self.slot.on_demand.mount_point:
            return False
        if not (self.root / ON_DEMAND).exists():
            (self.root / ON_DEMAND).mkdir()
            fuse.bind(file.parent, self.root / ON_DEMAND)
        (self.root / file.name).symlink_to(Path(ON_DEMAND, file.name))
        return True

    def give_copy(self, file: Path, name: str) -> None:
        copy = self.slot.data_dir / name
        copy.unlink(missing_ok=True)
        disks.reflink(file, copy)
        self.give(copy)

    def expose_vsock(self) -> None:
        self._expose(VSOCK, self.slot.agent_socket)

    def _expose(self, name: str, outside: Path) -> None:
        """Hard-link one of the VMM's sockets to a path outside the jail, where the VMM cannot replace it."""
        os.link(self.root / name, outside, follow_symlinks=False)
        if not stat.S_ISSOCK(outside.lstat().st_mode):
            raise DriverError(f"Firecracker's {name} is not a socket")

    def call(self, method: str, path: str, body: Mapping[str, Any], timeout: float = CALL_SECONDS) -> None:
        """Send a request to Firecracker's API. Raises DriverError unless it succeeds."""
        api = http.client.HTTPConnection("localhost")
        try:
            api.sock = self._connect(timeout)
            api.request(method, path, json.dumps(body).encode(), {"Content-Type": "application/json"})
            reply = api.getresponse()
            if reply.status != 204:
                raise DriverError(f"Firecracker refused {method} {path}: {reply.read(_MAX_REPLY)!r}")
        except (OSError, http.client.HTTPException) as error:
            reason = f"Firecracker did not answer {method} {path}: {error}"
            raise DriverError(self.slot.console.explain(reason)) from error
        finally:
            api.close()

    def put_with_option(
        self, path: str, body: Mapping[str, Any], field: str, value: object, timeout: float = CALL_SECONDS
    ) -> None:
        """Send a request with a field that older builds of Firecracker refuse, and to those, without it."""
        if field not in _unknown_fields:
            try:
                return self.call("PUT", path, {**body, field: value}, timeout)
            except DriverError as error:
                if f"unknown field `{field}`" not in str(error):
                    raise
                _unknown_fields.add(field)
        return self.call("PUT", path, body, timeout)

    def _is_listening(self) -> bool:
        try:
            if not self._api_socket.exists():  # no guest has run yet, so the jail can still be trusted
                self._expose(_API_SOCKET, self._api_socket)
            self._connect(CALL_SECONDS).close()
        except (FileNotFoundError, ConnectionRefusedError):
            return False
        return True

    def _connect(self, timeout: float) -> socket.socket:
        connection = socket.socket(socket.AF_UNIX)
        try:
            connection.settimeout(timeout)
            with short_path(self._api_socket) as address:
                connection.connect(address)
        except OSError:
            connection.close()
            raise
        return connection
