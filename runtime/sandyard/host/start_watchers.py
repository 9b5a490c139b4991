"""Lets this host's gateway hurry a start that a request is waiting for, and learn the moment that it ends.

The gateway connects and sends a workspace's id. The agent reads that record without waiting for its inbox, and hangs
up once the workspace is no longer starting. Only the record says what happened, so neither side trusts the other.
"""

import os
import socket
import threading
import time
from collections.abc import Callable, Container
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from sandyard.host.drivers.linux.sockets import short_path
from sandyard.spec.runtime.host import GATEWAY

MAX_WATCHERS = 256  # the gateway polls for any more
LONGEST_WATCH_SECONDS = 3  # then the gateway reads the record, in case the workspace was killed meanwhile
_LONGEST_ID = 64
_SEND_SECONDS = 0.1


class _Watcher(NamedTuple):
    workspace_id: str
    connection: socket.socket
    since: float


class StartWatchers:
    """The gateway's connections that wait for starts to end. Safe to share between threads."""

    def __init__(self, on_new: Callable[[], None]) -> None:
        self._on_new = on_new
        self._lock = threading.Lock()
        self._new: list[_Watcher] = []
        self._taken: list[_Watcher] = []

    def listen(self, path: Path) -> None:
        """Accept the gateway's connections in the background, for as long as the process runs."""
        path.parent.mkdir(parents=True, exist_ok=True)
        path.unlink(missing_ok=True)
        listener = socket.socket(socket.AF_UNIX)
        with short_path(path) as address:
            listener.bind(address)
        os.chown(path, 0, GATEWAY.uid)
        path.chmod(0o660)
        listener.listen(MAX_WATCHERS)
        threading.Thread(target=self._keep_accepting, args=(listener,), name="start-watchers", daemon=True).start()

    def take(self) -> frozenset[str]:
        """Return the ids that have been asked about since the last call. Read their records next."""
        with self._lock:
            new, self._new = self._new, []
            self._taken += new
        return frozenset(watcher.workspace_id for watcher in new)

    def release(self, workspace_id: str) -> None:
        """Hang up on those who wait for this workspace."""
        self._release(lambda watcher: watcher.workspace_id == workspace_id)

    def keep_only(self, starting: Container[str]) -> None:
        """Hang up on those whose workspace is not starting, and on those who have waited long."""
        oldest = time.monotonic() - LONGEST_WATCH_SECONDS
        self._release(lambda watcher: watcher.workspace_id not in starting or watcher.since < oldest)

    def _release(self, is_over: Callable[[_Watcher], bool]) -> None:
        with self._lock:
            for watcher in [*filter(is_over, self._taken)]:
                self._taken.remove(watcher)
                watcher.connection.close()

    def _keep_accepting(self, listener: socket.socket) -> None:
        while True:
            try:
                self._add(listener.accept()[0])
            except OSError:  # such as having no descriptor to spare
                time.sleep(_SEND_SECONDS)

    def _add(self, connection: socket.socket) -> None:
        name = b""
        with suppress(OSError):
            connection.settimeout(_SEND_SECONDS)
            name = connection.recv(_LONGEST_ID)
        with self._lock:
            if not name.isalnum() or len(self._new) + len(self._taken) >= MAX_WATCHERS:
                connection.close()
                return
            self._new.append(_Watcher(name.decode(), connection, time.monotonic()))
        self._on_new()
