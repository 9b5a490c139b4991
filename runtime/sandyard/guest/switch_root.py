"""Moves a container that was started ahead of time onto its workspace's disk, as an initramfs does for a machine.

The container starts on an empty root. Its first connection brings the disk, as a mount that the host has made.
"""

import json
import os
import socket
from contextlib import suppress

from sandyard.guest.linux import syscalls

_MAX_MESSAGE = 4096
_MAX_MOUNTS = 8
_NEW_ROOT = "/new"


def wait_for_root(listener: socket.socket) -> None:
    """Wait for the host's message, and switch to the root that comes with it.

    The message has `mounts`, the place of each mount that it carries, with the root first; `keep`, this root's mounts
    that the new one needs; and `shm`, the options of /dev/shm.
    """
    os.mkdir(_NEW_ROOT)
    connection, _ = listener.accept()
    with connection:
        text, (root, *others), _, _ = socket.recv_fds(connection, _MAX_MESSAGE, _MAX_MOUNTS)
        message = json.loads(text)
        syscalls.attach_mount(root, _NEW_ROOT)
        for path in message["keep"]:
            _make_folder(_NEW_ROOT + path)
            syscalls.move_mount(path, _NEW_ROOT + path)
        syscalls.pivot_root(_NEW_ROOT)
        _make_folder("/dev/shm")
        syscalls.mount_tmpfs("/dev/shm", message["shm"])
        for mount, path in zip(others, message["mounts"][1:], strict=True):
            if os.path.isdir(mount):
                os.makedirs(path, exist_ok=True)
            else:
                os.mknod(path)
            syscalls.attach_mount(mount, path)
        for mount in (root, *others):
            os.close(mount)


def _make_folder(path: str) -> None:
    """Make a mount point, in place of any file or link that the image has there."""
    if os.path.islink(path) or not os.path.isdir(path):
        with suppress(FileNotFoundError):
            os.unlink(path)
        os.mkdir(path)
