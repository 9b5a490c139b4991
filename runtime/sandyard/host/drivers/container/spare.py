"""Starts a container before its image is known, and later gives it its disk.

runc and the guest agent's interpreter take most of a start, and neither needs the image. runc also never sees the
workspace's files, such as an /etc/passwd that would make it hang.
"""

import json
import os
import shutil
import socket
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from sandyard.base_files.agent_drive import AGENT_COMMAND, MOUNT_POINT
from sandyard.guest import client
from sandyard.host.drivers.container import seccomp
from sandyard.host.drivers.linux import mounts
from sandyard.host.drivers.linux.cgroups import Cgroup
from sandyard.host.drivers.linux.sockets import short_path
from sandyard.host.drivers.workspace_slots import WorkspaceSlot
from sandyard.host.network.slots import USER_IDS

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
_KEPT_MOUNTS = ["/proc", "/dev", "/sys", str(MOUNT_POINT)]  # each with those below it


def first_uid(slot: WorkspaceSlot) -> int:
    return _FIRST_UID + slot.index * USER_IDS


def guest_cgroup(slot: WorkspaceSlot) -> Cgroup:
    return Cgroup(f"{slot.cgroup.path}/guest")


def start(slot: WorkspaceSlot, agent: Path) -> None:
    """Start the slot's container on an empty root, in place of any that has died there.

    It is passed the guest agent's listening socket. The guest never sees the socket's path, so it cannot put another in
    its place.
    """
    bundle = slot.run_dir / "bundle"
    if bundle.exists():
        guest_cgroup(slot).remove()
        shutil.rmtree(bundle)
        slot.agent_socket.unlink(missing_ok=True)
    (bundle / "empty").mkdir(parents=True)
    bundle.chmod(0o711)
    os.chown(bundle / "empty", first_uid(slot), first_uid(slot))
    (bundle / "config.json").write_text(json.dumps(_runc_config(slot, agent)))
    runc = ["runc", "--root", f"{bundle}/runc", "run", "--detach", "--bundle", str(bundle)]
    # runc passes on only descriptors from 3 up, and Python cannot choose their numbers.
    argv = ["sh", "-c", 'exec "$@" 3<&0 </dev/null', "sh", *runc, "--preserve-fds=1", "workspace"]
    with socket.socket(socket.AF_UNIX) as listener, short_path(slot.agent_socket) as address:
        listener.bind(address)
        listener.listen()
        slot.run(argv, "runc", START_SECONDS, stdin=listener.fileno())
    guest_cgroup(slot).delegate(first_uid(slot))


def give_mounts(slot: WorkspaceSlot, sources: Mapping[str, Path], memory: int) -> None:
    """Send a started container its mounts, by their places in it, with "/" first. It then serves requests."""
    # No process can be killed to free what is in it, so it gets half of the memory, as on a machine of its own.
    shm = f"mode=1777,size={memory // 2},nr_inodes={memory // _MEMORY_PER_SHM_FILE}"
    message = json.dumps({"mounts": list(sources), "keep": _KEPT_MOUNTS, "shm": shm}).encode()
    with ExitStack() as stack, client.connect(slot.agent_socket, START_SECONDS) as connection:
        copies = [stack.enter_context(mounts.detached_copy(source)) for source in sources.values()]
        socket.send_fds(connection, [message], copies)


def _runc_config(slot: WorkspaceSlot, agent: Path) -> dict[str, Any]:
    capabilities = [f"CAP_{name}" for name in _CAPABILITIES.split()]
    ids = [{"containerID": 0, "hostID": first_uid(slot), "size": USER_IDS}]
    return {
        "ociVersion": "1.0.2",
        "root": {"path": "empty"},
        "process": {
            "args": [*AGENT_COMMAND, "--listen-fd", "3", "--wait-for-root"],
            "cwd": "/",
            "user": {"uid": 0, "gid": 0},
            "capabilities": dict.fromkeys(["bounding", "permitted", "effective"], capabilities),
            # The host's own processes may be shielded from the OOM killer. A workspace must not inherit that.
            "oomScoreAdj": 0,
        },
        "mounts": [
            *(
                {"destination": path, "type": kind, "source": kind, "options": options.split(",")}
                for path, kind, options in _MOUNTS
            ),
            {"destination": str(MOUNT_POINT), "type": "bind", "source": str(agent), "options": ["bind", "ro"]},
        ],
        "linux": {
            "namespaces": [
                {"type": "user", "path": slot.network.namespace("user")},
                {"type": "network", "path": slot.network.namespace("net")},
                *({"type": kind} for kind in ("pid", "mount", "ipc", "uts", "cgroup")),
            ],
            "uidMappings": ids,
            "gidMappings": ids,
            "cgroupsPath": f"/{guest_cgroup(slot).path}",
            "resources": {
                "devices": [{"allow": False, "access": "rwm"}],
                # The slot's cgroup enforces this. It is repeated where the workspace can read it.
                "pids": {"limit": MAX_PROCESSES},
            },
            "seccomp": seccomp.PROFILE,
            "rootfsPropagation": "rprivate",
        },
    }
