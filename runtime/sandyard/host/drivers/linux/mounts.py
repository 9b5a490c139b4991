"""Mounts drives on loop devices, by system call.

Running mount(8) would start a process each time, and Debian 12's cannot make id-mapped mounts.
"""

import ctypes
import errno
import fcntl
import os
import struct
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path

# From linux/loop.h and linux/mount.h. The calls have the same numbers on x86_64 and aarch64.
_LOOP_CONFIGURE, _LOOP_CTL_GET_FREE = 0x4C0A, 0x4C82
_LOOP_AUTOCLEAR, _LOOP_DIRECT_IO = 4, 16
_OPEN_TREE, _MOVE_MOUNT, _FSOPEN, _FSCONFIG, _FSMOUNT, _MOUNT_SETATTR = 428, 429, 430, 431, 432, 442
_SET_FLAG, _SET_STRING, _CREATE = 0, 1, 6
_ATTR_READ_ONLY, _ATTR_IDMAP = 1, 0x100000
_TREE_CLONE, _PRIVATE = 1, 1 << 18
_CLOSE_ON_EXEC, _AT_FDCWD, _AT_EMPTY_PATH, _FROM_EMPTY_PATH, _DETACH = 1, -100, 0x1000, 4, 2

_libc = ctypes.CDLL(None, use_errno=True)


def mount_read_only(drive: Path, target: Path) -> None:
    _mount(drive, target, os.O_RDONLY, [b"ro"], _ATTR_READ_ONLY, None)


def mount_shifted(drive: Path, target: Path, user_namespace: str) -> None:
    """Mount a drive with its user ids mapped into a user namespace, so that an image needs no change of owners."""
    # A local host's volume does not outlive its machine, so flushing to the machine's disk would protect nothing.
    _mount(drive, target, os.O_RDWR, [b"nobarrier", b"noinit_itable"], _ATTR_IDMAP, user_namespace)


@contextmanager
def detached_copy(source: Path) -> Iterator[int]:
    """Yield the descriptor of a bind mount that has no place yet. Nothing propagates to it or from it."""
    with ExitStack() as stack:
        mount = _closing(stack, _call(source, _OPEN_TREE, _AT_FDCWD, bytes(source), _TREE_CLONE | os.O_CLOEXEC))
        change = struct.pack("4Q", 0, 0, _PRIVATE, 0)
        _call(source, _MOUNT_SETATTR, mount, b"", _AT_EMPTY_PATH, change, len(change))
        yield mount


def flush(target: Path) -> None:
    with ExitStack() as stack:
        if _libc.syncfs(_closing(stack, os.open(target, os.O_RDONLY))):
            raise _failure(f"cannot flush {target}")


def unmount(target: Path) -> None:
    """Detach a mount, if there is one.

    Whoever still uses the drive keeps it, and the loop device goes with the last.
    """
    if _libc.umount2(bytes(target), _DETACH) and ctypes.get_errno() not in (errno.EINVAL, errno.ENOENT):
        raise _failure(f"cannot unmount {target}")


def _mount(drive: Path, target: Path, mode: int, flags: list[bytes], attributes: int, namespace: str | None) -> None:
    call = partial(_call, drive)
    with ExitStack() as stack:
        device = _attach_loop(stack, drive, mode)
        context = _closing(stack, call(_FSOPEN, b"ext4", _CLOSE_ON_EXEC))
        call(_FSCONFIG, context, _SET_STRING, b"source", device.encode(), 0)
        for flag in flags:
            call(_FSCONFIG, context, _SET_FLAG, flag, None, 0)
        call(_FSCONFIG, context, _CREATE, None, None, 0)
        mount = _closing(stack, call(_FSMOUNT, context, _CLOSE_ON_EXEC, 0))
        owner = _closing(stack, os.open(namespace, os.O_RDONLY)) if namespace else 0
        change = struct.pack("4Q", attributes, 0, 0, owner)
        call(_MOUNT_SETATTR, mount, b"", _AT_EMPTY_PATH, change, len(change))
        call(_MOVE_MOUNT, mount, b"", _AT_FDCWD, bytes(target), _FROM_EMPTY_PATH)


def _call(mounted: Path, number: int, *arguments: int | bytes | None) -> int:
    words = [ctypes.c_long(value) if isinstance(value, int) else value for value in (number, *arguments)]
    if (result := _libc.syscall(*words)) < 0:
        raise _failure(f"cannot mount {mounted}")
    return int(result)


def _attach_loop(stack: ExitStack, drive: Path, mode: int) -> str:
    control = _closing(stack, os.open("/dev/loop-control", os.O_RDWR))
    backing = _closing(stack, os.open(drive, mode))
    # struct loop_config: the file, the block size, and the flags within its loop_info64.
    config = struct.pack("II52xI240x", backing, 4096, _LOOP_AUTOCLEAR | _LOOP_DIRECT_IO)
    attempts = 100
    while True:
        device = f"/dev/loop{fcntl.ioctl(control, _LOOP_CTL_GET_FREE)}"
        try:
            fcntl.ioctl(_closing(stack, os.open(device, mode)), _LOOP_CONFIGURE, config)
            return device
        except OSError as error:
            # Another start took the device first.
            attempts -= 1
            if error.errno not in (errno.EBUSY, errno.ENXIO) or not attempts:
                raise


def _closing(stack: ExitStack, descriptor: int) -> int:
    stack.callback(os.close, descriptor)
    return descriptor


def _failure(what: str) -> OSError:
    number = ctypes.get_errno()
    return OSError(number, f"{what}: {os.strerror(number)}")
