"""Boots, saves and restores a microVM through Firecracker's API."""

import os
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from sandyard.base_files.agent_drive import MOUNT_POINT
from sandyard.base_files.kernel import INITRD, KERNEL
from sandyard.guest import client
from sandyard.guest.protocol import AgentError, Setup
from sandyard.host.drivers.base import RESCUE_MOUNT, ROOT_DRIVE, DriverError
from sandyard.host.drivers.firecracker.jail import MAX_THREADS, VSOCK, Jail
from sandyard.host.drivers.firecracker.snapshots import HASHED_FILES, MEMORY, SHARED_DRIVES, STATE
from sandyard.host.drivers.linux import disks
from sandyard.host.network.slots import TAP, VM_MAC
from sandyard.spec.image.model import Resources
from sandyard.spec.units import GIB, MIB

BOOT_SECONDS = 300
RESTORE_SECONDS = 180
FLUSH_SECONDS = 60
SAVE_SECONDS = 1800

# Beyond the guest's own: the VMM's device thread, and its memory with the host's cache of the drive.
VMM_CPUS, VMM_MEMORY = 0.5, 256 * MIB
# The host's page tables and KVM's maps grow with the guest. They take about 24 bytes for each page of 4,096.
PAGE_TABLE_SHARE = 64
# While memory is saved, its file's dirty pages are charged to the VMM until they are written back.
SAVE_MEMORY = GIB

# Bytes and operations a second, for each direction.
NETWORK_RATE = 250 * MIB, 200_000

_KERNEL_ARGUMENTS = (
    "console=ttyS0 quiet loglevel=3 reboot=k panic=-1 pci=off swiotlb=noforce cryptomgr.notests"
    " i8042.noaux i8042.nomux i8042.dumbkbd"
    # A panic prints its one line, not a trace that would push the cause out of the console's end.
    " printk.console_no_auto_verbose=1"
)
_PING_SECONDS = 10
_SET_UP_SECONDS = 45
BUSYBOX = f"{MOUNT_POINT}/bin/busybox"
_SYNC = [BUSYBOX, "sync", "-f", "/"]
# The fourth drive. An error's file shows only if nothing is mounted over it.
_MOUNT_RESCUED = f'"$0" mkdir -p {RESCUE_MOUNT} && "$0" mount /dev/vdd {RESCUE_MOUNT} 2>{RESCUE_MOUNT}/mount-error'
_NEW_STATE, _NEW_MEMORY = "new-state", "new-memory"


def boot(jail: Jail, resources: Resources, source: Path, base_files: Path, setup: Setup) -> None:
    """Boot the disk of the snapshot in `source`, and return once the guest agent is set up."""
    _attach_limits_and_files(jail, resources, source, [base_files / name for name in (KERNEL, INITRD, *SHARED_DRIVES)])
    drives = {ROOT_DRIVE: True, **dict.fromkeys(SHARED_DRIVES, False)}
    for extra in filter(Path.exists, [jail.slot.rescue_drive, jail.slot.attached_drive]):
        jail.give(extra)
        drives[extra.name] = True
    for path, body in _devices(resources, drives).items():
        if body.get("path_on_host") == ROOT_DRIVE:
            jail.put_with_option(path, body, "discard", True)
        else:
            jail.call("PUT", path, body)
    jail.call("PUT", "/actions", {"action_type": "InstanceStart"})
    jail.expose_vsock()
    _wait_for_agent(jail, BOOT_SECONDS, f"the guest did not boot within {BOOT_SECONDS} s")
    _set_up(jail, setup, BOOT_SECONDS)
    if jail.slot.rescue_drive.exists():
        mount = [BUSYBOX, "sh", "-c", _MOUNT_RESCUED, BUSYBOX]
        client.run(jail.slot.agent_socket, mount, user="root", cwd="/", timeout=BOOT_SECONDS)


def restore(jail: Jail, resources: Resources, source: Path, setup: Setup) -> None:
    """Restore the memory and disk of the snapshot in `source`, and return once the guest agent is set up."""
    place_snapshot(jail, resources, source)
    load(jail)
    _set_up(jail, setup, RESTORE_SECONDS)


def place_snapshot(jail: Jail, resources: Resources, source: Path) -> None:
    """Put a snapshot's files in the jail. Clones map one memory file privately, and so share unchanged pages."""
    _attach_limits_and_files(jail, resources, source, [source / name for name in HASHED_FILES])


def load(jail: Jail) -> None:
    memory = {"backend_type": "File", "backend_path": MEMORY}
    request = {"snapshot_path": STATE, "mem_backend": memory, "track_dirty_pages": True, "resume_vm": True}
    jail.call("PUT", "/snapshot/load", request)
    jail.expose_vsock()


def flush(jail: Jail) -> None:
    if client.run(jail.slot.agent_socket, _SYNC, user="root", cwd="/", timeout=FLUSH_SECONDS).exit_code:
        raise DriverError(f"the guest did not flush its disk within {FLUSH_SECONDS} s")


def pause(jail: Jail) -> None:
    jail.call("PATCH", "/vm", {"state": "Paused"})


def resume(jail: Jail) -> None:
    jail.call("PATCH", "/vm", {"state": "Resumed"})
    _wait_for_agent(jail, RESTORE_SECONDS, "the guest did not wake")


@contextmanager
def saving(jail: Jail, guest_memory: int, last_saved: Path, into: Path) -> Iterator[None]:
    """Prepare for a call of `save` within the block, and afterwards copy its state and memory to the folder `into`.

    Firecracker writes only the pages that changed since it last did, over a copy that stays in the jail. The guest may
    run before and after `save`, since nothing else writes to that copy.
    """
    if not os.path.lexists(jail.root / _NEW_MEMORY) and (last_saved / MEMORY).exists():
        jail.give_copy(last_saved / MEMORY, _NEW_MEMORY)
    jail.slot.cgroup.limit_memory(memory_limit(guest_memory) + SAVE_MEMORY)
    try:
        yield
        for name, target in {_NEW_STATE: STATE, _NEW_MEMORY: MEMORY}.items():
            disks.reflink(jail.root / name, into / target)
        for name in SHARED_DRIVES:  # after a restore on demand, the jail has no file that can be reflinked
            disks.reflink(last_saved / name if (last_saved / name).exists() else jail.root / name, into / name)
    finally:
        jail.slot.cgroup.limit_memory(memory_limit(guest_memory))


def save(jail: Jail) -> None:
    """Have a paused microVM's state and memory written. They reach the volume with their reflinks, after the thaw."""
    request = {"snapshot_type": "Diff", "snapshot_path": _NEW_STATE, "mem_file_path": _NEW_MEMORY}
    jail.put_with_option("/snapshot/create", request, "sync_snapshot_files", False, SAVE_SECONDS)


def memory_limit(guest_memory: int) -> int:
    """Return the cgroup's memory limit for a VMM and its guest, in bytes."""
    return guest_memory + guest_memory // PAGE_TABLE_SHARE + VMM_MEMORY


def _attach_limits_and_files(jail: Jail, resources: Resources, source: Path, shared: list[Path]) -> None:
    jail.slot.cgroup.limit(cpus=resources.cpus + VMM_CPUS, memory=memory_limit(resources.memory), pids=MAX_THREADS)
    jail.slot.take_drive(source, resources.disk)
    jail.give(jail.slot.machine_drive)
    for file in shared:
        jail.share(file)


def _set_up(jail: Jail, setup: Setup, seconds: float) -> None:
    """Send the guest agent its identity, clock and entropy, retrying for up to `seconds`.

    A guest resets its connections as it wakes, and may take this one with them. Set-up is safe to repeat.
    """
    deadline = time.monotonic() + seconds
    while True:
        try:
            fresh = setup._replace(clock=time.time(), entropy=os.urandom(32))
            return client.set_up(jail.slot.agent_socket, fresh, _SET_UP_SECONDS)
        except AgentError as error:
            if error.code != "unavailable":
                raise
            _check(jail, deadline, str(error))
            time.sleep(0.002)


def _wait_for_agent(jail: Jail, seconds: float, too_late: str) -> None:
    began = time.monotonic()
    while True:
        try:
            return client.ping(jail.slot.agent_socket, _PING_SECONDS)
        except AgentError:
            _check(jail, began + seconds, too_late)
            # Asking often would slow a slow boot further.
            time.sleep(0.002 + (time.monotonic() - began) / 50)


def _check(jail: Jail, deadline: float, too_late: str) -> None:
    """Raise DriverError if the microVM has stopped or the deadline has passed.

    A guest that starts on demand gets more time for as long as it keeps waiting for its download.
    """
    if not jail.slot.cgroup.is_populated():
        jail.slot.log_if_stopped()
        raise DriverError(jail.slot.console.explain("the microVM stopped as it started"))
    if time.monotonic() > deadline and not jail.slot.on_demand.has_waited(RESTORE_SECONDS):
        raise DriverError(jail.slot.console.explain(too_late))


def _devices(resources: Resources, is_writable: Mapping[str, bool]) -> dict[str, dict[str, Any]]:
    """Return the requests that configure a microVM, by API path. The initrd finds the drives by their order."""
    drives = {
        f"/drives/{Path(name).stem}": {
            "drive_id": Path(name).stem,
            "path_on_host": name,
            "is_root_device": False,
            "is_read_only": not is_writable[name],
            # With the default, a guest's flush does nothing, and a crash of the host would leave its disk corrupt.
            "cache_type": "Writeback" if is_writable[name] else "Unsafe",
            "rate_limiter": _rate_limiter(*disks.IO_LIMIT),
        }
        for name in is_writable
    }
    return {
        "/machine-config": {
            "vcpu_count": resources.cpus,
            "mem_size_mib": resources.memory // MIB,
            "track_dirty_pages": True,
        },
        "/boot-source": {"kernel_image_path": KERNEL, "initrd_path": INITRD, "boot_args": _KERNEL_ARGUMENTS},
        **drives,
        "/network-interfaces/eth0": {
            "iface_id": "eth0",
            "host_dev_name": TAP,
            "guest_mac": VM_MAC,
            "rx_rate_limiter": _rate_limiter(*NETWORK_RATE),
            "tx_rate_limiter": _rate_limiter(*NETWORK_RATE),
        },
        "/vsock": {"guest_cid": 3, "uds_path": VSOCK},
        # It is never inflated. The guest uses it to report the memory that it has freed, which the host takes back.
        "/balloon": {"amount_mib": 0, "deflate_on_oom": False, "free_page_reporting": True},
    }


def _rate_limiter(size: int, operations: int) -> dict[str, Any]:
    return {"bandwidth": {"size": size, "refill_time": 1000}, "ops": {"size": operations, "refill_time": 1000}}
