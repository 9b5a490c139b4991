"""Makes and removes the mounts through which a workspace reads its snapshot on demand."""

import ctypes
import os
from pathlib import Path

from sandyard.host.drivers.linux.mounts import unmount

_NO_SUID, _NO_DEVICES, _BIND, _SHARED = 0x2, 0x4, 0x1000, 0x100000

_libc = ctypes.CDLL(None, use_errno=True)


def mount(connection: int, target: Path) -> None:
    """Mount an open /dev/fuse, for any user who can reach `target`."""
    options = f"fd={connection},rootmode=40000,user_id=0,group_id=0,allow_other,default_permissions"
    _mount(b"sandyard", target, b"fuse", _NO_SUID | _NO_DEVICES, options.encode())


def bind(source: Path, target: Path) -> None:
    _mount(bytes(source), target, None, _BIND, None)


def share_mounts(volume: Path) -> None:
    """Have later mounts on a volume appear in the namespaces that are made from now on, as the jailer's are."""
    while not volume.is_mount():
        volume = volume.parent
    _mount(None, volume, None, _SHARED, None)


def unmount_below(folder: Path) -> None:
    for line in Path("/proc/thread-self/mounts").read_text().splitlines():
        if (target := line.split()[1]).startswith(f"{folder}/"):
            unmount(Path(target))


def _mount(source: bytes | None, target: Path, kind: bytes | None, flags: int, options: bytes | None) -> None:
    if _libc.mount(source, bytes(target), kind, ctypes.c_ulong(flags), options):
        raise OSError(ctypes.get_errno(), f"cannot mount {target}: {os.strerror(ctypes.get_errno())}")
