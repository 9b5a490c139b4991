"""Streams a file's content to or from the host. Each call switches its thread to the request's user for good."""

import os
import socket
from contextlib import suppress

from sandyard.guest import protocol
from sandyard.guest.accounts import Defaults
from sandyard.guest.channel import Channel
from sandyard.guest.files.replacement import METADATA, replacing
from sandyard.guest.linux import syscalls
from sandyard.guest.linux.regular_files import open_regular, write_all
from sandyard.guest.protocol import AgentError, PathRequest, ReadFile, WriteFile


def read(channel: Channel, request: ReadFile, defaults: Defaults) -> None:
    path = become_user(request, defaults)
    with open_regular(path, os.O_RDONLY) as file:
        channel.send_message({"path": path})
        channel.socket.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, protocol.SEND_BUFFER)
        frame = memoryview(bytearray(protocol.HEADER.size + protocol.CHUNK))  # used again, to copy each byte only once
        while size := file.readinto(frame[protocol.HEADER.size :]):
            protocol.HEADER.pack_into(frame, 0, protocol.DATA, size)
            channel.send_bytes(frame[: protocol.HEADER.size + size])
    channel.send_message({})


def write(channel: Channel, request: WriteFile, defaults: Defaults) -> None:
    path = become_user(request, defaults)
    if request.path.endswith("/"):
        raise AgentError("invalid_argument", f"{path}/ names a directory, not a file")
    make_directories(os.path.dirname(path))
    with replacing(path, request.metadata, defaults.account(request.user)) as file:
        channel.send_message({"path": path})
        kind, chunk = channel.receive()
        while kind == protocol.DATA:
            write_all(file, chunk)
            kind, chunk = channel.receive()
    channel.send_message({})


def become_user(request: PathRequest, defaults: Defaults) -> str:
    """Make the request's user the owner of what this thread creates, and return the request's path made absolute.

    As in E2B, that user's permissions do not limit the request: whoever may make it may also name root.
    """
    account = defaults.account(request.user)
    if account.uid != os.geteuid():
        syscalls.set_thread_file_owner(account.uid, account.gid, account.groups)
    return defaults.resolve(request.path, account)


def make_directories(path: str) -> None:
    """Make a directory and its parents. `os.makedirs` recurses, and a path may be deeper than Python's stack."""
    missing = []
    while not os.path.isdir(path) and path != "/":
        missing.append(path)
        path = os.path.dirname(path)
    for path in reversed(missing):
        try:
            os.mkdir(path)
        except FileExistsError:
            if not os.path.isdir(path):
                raise AgentError("invalid_argument", f"{path} exists, and is not a directory") from None


def read_metadata(path: str) -> dict[str, str]:
    """Return the metadata that a client stored in a file's extended attributes."""
    metadata = {}
    with suppress(OSError):
        for name in os.listxattr(path, follow_symlinks=False):
            if name.startswith(METADATA):
                metadata[name.removeprefix(METADATA)] = os.getxattr(path, name).decode(errors="replace")
    return metadata
