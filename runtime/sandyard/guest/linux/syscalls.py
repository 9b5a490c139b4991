"""System calls that the standard library lacks."""

import ctypes
import errno
import fcntl
import os
import struct
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

_MS_NOSUID, _MS_NODEV, _MS_BIND, _MS_MOVE = 2, 4, 4096, 8192
_SYS_MOVE_MOUNT, _AT_FDCWD, _MOVE_MOUNT_F_EMPTY_PATH, _MNT_DETACH = 429, -100, 4, 2
_MCL_CURRENT, _MCL_ONFAULT = 1, 4
_FALLOC_FL_KEEP_SIZE = 1
_PR_SET_SECUREBITS, _SECBIT_NO_SETUID_FIXUP = 28, 4
_RNDADDENTROPY = 0x40085203
_RNDRESEEDCRNG = 0x5207
_SYS_SETGROUPS = {"x86_64": 116, "aarch64": 159}

_libc = ctypes.CDLL(None, use_errno=True)
# Opened at start, as the guest may later remove it or put something else in its place.
_random_device = os.open("/dev/urandom", os.O_RDONLY)


def bind_mount(source: str, target: str) -> None:
    _check(_libc.mount(os.fsencode(source), os.fsencode(target), None, ctypes.c_ulong(_MS_BIND), None), target)


def move_mount(source: str, target: str) -> None:
    _check(_libc.mount(os.fsencode(source), os.fsencode(target), None, ctypes.c_ulong(_MS_MOVE), None), target)


def mount_tmpfs(target: str, options: str) -> None:
    flags = ctypes.c_ulong(_MS_NOSUID | _MS_NODEV)
    _check(_libc.mount(b"tmpfs", os.fsencode(target), b"tmpfs", flags, options.encode()), target)


def attach_mount(mount: int, target: str) -> None:
    """Give a place to a mount that has none, and is known only by its descriptor."""
    call, source, here, flags = map(ctypes.c_long, (_SYS_MOVE_MOUNT, mount, _AT_FDCWD, _MOVE_MOUNT_F_EMPTY_PATH))
    _check(_libc.syscall(call, source, b"", here, os.fsencode(target), flags), target)


def pivot_root(folder: str) -> None:
    """Make a mount the root, and drop the old root."""
    os.chdir(folder)
    _check(_libc.pivot_root(b".", b"."), folder)
    _check(_libc.umount2(b".", _MNT_DETACH), folder)
    os.chdir("/")


def reseed(entropy: bytes) -> None:
    fcntl.ioctl(_random_device, _RNDADDENTROPY, struct.pack("ii", 8 * len(entropy), len(entropy)) + entropy)
    fcntl.ioctl(_random_device, _RNDRESEEDCRNG)


def keep_in_memory() -> None:
    """Keep the pages that this process uses from being dropped, if it is allowed to lock that many."""
    _libc.mlockall(_MCL_CURRENT | _MCL_ONFAULT)


def reserve(file: int, size: int) -> None:
    """Allocate disk space for the first `size` bytes of a file, without changing its size or content.

    `os.posix_fallocate` would change the size, and writes to the file where the file system cannot allocate.
    """
    _check(_libc.fallocate(file, _FALLOC_FL_KEEP_SIZE, ctypes.c_long(0), ctypes.c_long(size)), "")


def set_thread_file_identity(uid: int, gid: int, groups: Sequence[int]) -> None:
    """Have this thread's file access checked as that user's. libc's `setgroups` would change every thread."""
    array = (ctypes.c_uint * len(groups))(*groups)
    _check(_libc.syscall(ctypes.c_long(_SYS_SETGROUPS[os.uname().machine]), ctypes.c_long(len(groups)), array), "")
    for change, wanted in ((_libc.setfsgid, gid), (_libc.setfsuid, uid)):
        change(wanted)
        # These report no failure. They return the previous id, so a second call tells.
        if change(wanted) != wanted:
            raise PermissionError(f"cannot act as id {wanted}")


def set_thread_file_owner(uid: int, gid: int, groups: Sequence[int]) -> None:
    """Have the files that this thread makes belong to that user, while it keeps root's access to all files.

    The thread must start no command afterwards, since that would keep root's capabilities too.
    """
    unused = ctypes.c_ulong(0)
    _check(_libc.prctl(_PR_SET_SECUREBITS, ctypes.c_ulong(_SECBIT_NO_SETUID_FIXUP), unused, unused, unused), "")
    set_thread_file_identity(uid, gid, groups)


@contextmanager
def agent_file_identity() -> Iterator[None]:
    """Make the agent the owner of what this thread creates, for the length of the block."""
    user = _libc.setfsuid(os.geteuid())
    try:
        yield
    finally:
        _libc.setfsuid(user)


def inotify_open() -> int:
    return _check(_libc.inotify_init1(os.O_CLOEXEC | os.O_NONBLOCK), "")


def inotify_add(inotify: int, path: str, mask: int) -> int:
    handle = _libc.inotify_add_watch(inotify, os.fsencode(path), ctypes.c_uint32(mask))
    if handle < 0 and ctypes.get_errno() == errno.ENOSPC:
        raise OSError(errno.ENOSPC, "too many directories to watch (fs.inotify.max_user_watches)", path)
    return _check(handle, path)


def inotify_remove(inotify: int, handle: int) -> None:
    _libc.inotify_rm_watch(inotify, handle)


def _check(result: int, path: str) -> int:
    if result < 0:
        number = ctypes.get_errno()
        raise OSError(number, os.strerror(number), path or None)
    return result
