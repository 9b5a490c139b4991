"""The container driver, for machines without usable KVM."""

import json
import os
import shutil
import socket
from pathlib import Path
from typing import Any

from sandyard.base_files.agent_drive import AGENT_COMMAND, MOUNT_POINT
from sandyard.base_files.programs import run
from sandyard.guest import client
from sandyard.guest.protocol import AgentError, Setup
from sandyard.host.drivers.base import ATTACHED_DRIVE, RESCUE_MOUNT, DriverError
from sandyard.host.drivers.container import seccomp
from sandyard.host.drivers.lifecycle import AGENT_DRIVE, BaseDriver, as_driver_errors
from sandyard.host.drivers.linux import mounts
from sandyard.host.drivers.linux.cgroups import Cgroup
from sandyard.host.drivers.linux.sockets import short_path
from sandyard.host.drivers.workspace_slots import WorkspaceSlot
from sandyard.host.network.slots import USER_IDS
from sandyard.spec.image.model import Resources

MAX_PROCESSES = 4096
START_SECONDS = 120
_MEMORY_PER_SHM_FILE = 16 * 2**10

# Above the ranges that useradd and systemd hand out, and below 2**31 for the last slot.
_FIRST_UID = 2**29

# All of them: they count only inside the workspace's own user namespace.
_CAPABILITIES = """
    CHOWN DAC_OVERRIDE DAC_READ_SEARCH FOWNER FSETID KILL SETGID SETUID SETPCAP LINUX_IMMUTABLE NET_BIND_SERVICE
    NET_BROADCAST NET_ADMIN NET_RAW IPC_LOCK IPC_OWNER SYS_MODULE SYS_RAWIO SYS_CHROOT SYS_PTRACE SYS_PACCT SYS_ADMIN
    SYS_BOOT SYS_NICE SYS_RESOURCE SYS_TIME SYS_TTY_CONFIG MKNOD LEASE AUDIT_WRITE AUDIT_CONTROL SETFCAP MAC_OVERRIDE
    MAC_ADMIN SYSLOG WAKE_ALARM BLOCK_SUSPEND AUDIT_READ PERFMON BPF CHECKPOINT_RESTORE
"""

# Nothing is masked or read-only, which Docker inside needs. The user namespace guards what is the host's.
_MOUNTS = [
    ("/proc", "proc", "nosuid,noexec,nodev"),
    ("/dev", "tmpfs", "nosuid,mode=755,size=65536k"),
    ("/dev/pts", "devpts", "nosuid,noexec,newinstance,ptmxmode=0666,mode=0620,gid=5"),
    ("/dev/mqueue", "mqueue", "nosuid,noexec,nodev"),
    ("/sys", "sysfs", "nosuid,noexec,nodev"),
    ("/sys/fs/cgroup", "cgroup", "nosuid,noexec,nodev"),
]

# runc reads /etc/passwd and /etc/group, and fails or hangs on damaged ones. So /etc is hidden until runc has finished.
_ETC_COVER = ("/etc", "tmpfs", "ro,size=4k")
_UNCOVER_ETC = [f"{MOUNT_POINT}/bin/busybox", "sh", "-ec", '"$0" umount /etc; exec "$@"', f"{MOUNT_POINT}/bin/busybox"]


class ContainerDriver(BaseDriver):
    """Runs workspaces as runc containers. They share the host's kernel, and their snapshots have no memory."""

    fingerprint = None

    def _check_machine(self) -> None:
        if not shutil.which("runc"):
            raise DriverError("the container driver needs runc, which is not installed")
        if not Path("/dev/loop-control").exists():
            raise DriverError("the container driver needs loop devices, and there is no /dev/loop-control")

    def _prepare_slot(self, slot: WorkspaceSlot) -> None:
        slot.network.create(first_uid=_first_uid(slot))
        slot.mount_point.mkdir()

    @as_driver_errors()
    def prepare_guest(self, debian_mirror: str | None) -> None:
        super().prepare_guest(debian_mirror)
        # One mount for all workspaces, so that they share the interpreter's pages.
        with self._locks.lock(self._agent_mount):
            if not self._agent_mount.is_mount():
                self._agent_mount.mkdir(exist_ok=True)
                mounts.mount_read_only(self._base_files_dir / AGENT_DRIVE, self._agent_mount)

    def _launch(self, slot: WorkspaceSlot, resources: Resources, source: Path, setup: Setup, memory: bool) -> bool:
        slot.cgroup.limit(cpus=resources.cpus, memory=resources.memory, pids=MAX_PROCESSES)
        slot.take_drive(source, resources.disk)
        mounts.mount_shifted(slot.machine_drive, slot.mount_point, slot.network.namespace("user"))
        if slot.rescue_drive.exists():
            slot.rescue_mount.mkdir()
            mounts.mount_shifted(slot.rescue_drive, slot.rescue_mount, slot.network.namespace("user"))
        if slot.attached_drive.exists():
            os.chown(slot.attached_drive, _first_uid(slot), _first_uid(slot))
        (slot.run_dir / "config.json").write_text(json.dumps(_runc_config(slot, resources, self._agent_mount)))
        _run_container(slot)
        try:
            client.set_up(slot.agent_socket, setup, START_SECONDS)
        except AgentError as error:
            raise DriverError(slot.console.explain(str(error))) from error
        Cgroup(_guest_cgroup(slot)).delegate(_first_uid(slot))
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


def _guest_cgroup(slot: WorkspaceSlot) -> str:
    return f"/{slot.cgroup.path}/guest"


def _first_uid(slot: WorkspaceSlot) -> int:
    return _FIRST_UID + slot.index * USER_IDS


def _run_container(slot: WorkspaceSlot) -> None:
    """Start the container, and pass it the guest agent's listening socket.

    The guest never sees the socket's path, so it cannot put another in its place.
    """
    runc = ["runc", "--root", f"{slot.run_dir}/runc", "run", "--detach", "--bundle", str(slot.run_dir)]
    # runc passes on only descriptors from 3 up, and Python cannot choose their numbers.
    argv = ["sh", "-c", 'exec "$@" 3<&0 </dev/null', "sh", *runc, "--preserve-fds=1", "workspace"]
    with socket.socket(socket.AF_UNIX) as listener, short_path(slot.agent_socket) as address:
        listener.bind(address)
        listener.listen()
        slot.run(argv, "runc", START_SECONDS, stdin=listener.fileno())


def _runc_config(slot: WorkspaceSlot, resources: Resources, agent: Path) -> dict[str, Any]:
    # No process can be killed to free what is in it, so it gets half of the memory, as on a machine of its own.
    shm = f"nosuid,nodev,mode=1777,size={resources.memory // 2},nr_inodes={resources.memory // _MEMORY_PER_SHM_FILE}"
    has_etc = not (etc := slot.mount_point / "etc").is_symlink() and etc.is_dir()
    cover, uncover = ([_ETC_COVER], _UNCOVER_ETC) if has_etc else ([], [])
    capabilities = [f"CAP_{name}" for name in _CAPABILITIES.split()]
    ids = [{"containerID": 0, "hostID": _first_uid(slot), "size": USER_IDS}]
    binds = {RESCUE_MOUNT: slot.rescue_mount, ATTACHED_DRIVE: slot.attached_drive}
    return {
        "ociVersion": "1.0.2",
        "root": {"path": str(slot.mount_point)},
        "process": {
            "args": [*uncover, *AGENT_COMMAND, "--listen-fd", "3"],
            "cwd": "/",
            "user": {"uid": 0, "gid": 0},
            "capabilities": dict.fromkeys(["bounding", "permitted", "effective"], capabilities),
            # The host's own processes may be shielded from the OOM killer. A workspace must not inherit that.
            "oomScoreAdj": 0,
        },
        "mounts": [
            *(
                {"destination": path, "type": kind, "source": kind, "options": options.split(",")}
                for path, kind, options in [*_MOUNTS, ("/dev/shm", "tmpfs", shm), *cover]
            ),
            {"destination": str(MOUNT_POINT), "type": "bind", "source": str(agent), "options": ["bind", "ro"]},
            *(
                {"destination": path, "type": "bind", "source": str(source), "options": ["bind"]}
                for path, source in binds.items()
                if source.exists()
            ),
        ],
        "linux": {
            "namespaces": [
                {"type": "user", "path": slot.network.namespace("user")},
                {"type": "network", "path": slot.network.namespace("net")},
                *({"type": kind} for kind in ("pid", "mount", "ipc", "uts", "cgroup")),
            ],
            "uidMappings": ids,
            "gidMappings": ids,
            "cgroupsPath": _guest_cgroup(slot),
            "resources": {
                "devices": [{"allow": False, "access": "rwm"}],
                # The slot's cgroup enforces these. They are repeated where the workspace can read them.
                "memory": {"limit": resources.memory},
                "pids": {"limit": MAX_PROCESSES},
            },
            "seccomp": seccomp.PROFILE,
            "rootfsPropagation": "rprivate",
        },
    }
