"""Keeps a drained host running while it relays other hosts' streams, which would break if it were terminated."""

import asyncio
import logging
import mmap
import time
from collections.abc import Iterator
from contextlib import contextmanager
from ctypes import c_double, sizeof

from sandyard.store.connect import STORE_ERRORS, Store
from sandyard.store.hosts.model import HEARTBEAT_SECONDS

log = logging.getLogger(__name__)

LONGEST_WAIT_SECONDS = 3600


def shared_time() -> c_double:
    """Return a time, 0 until it is set, that this process shares with those that it forks later."""
    return c_double.from_buffer(mmap.mmap(-1, sizeof(c_double)))


class RelayTracker:
    """Counts the requests that this host is relaying, and notes in the host's record that there are some.

    The tick does not terminate a drained host while those notes continue. They stop after `LONGEST_WAIT_SECONDS`.
    A gateway's workers share `drained_at`, so that they all give the load balancer's health check the same answer.
    """

    def __init__(self, store: Store, host_id: str, drained_at: c_double | None = None) -> None:
        self._store, self._host_id = store, host_id
        self._open = 0
        self._drained_at = shared_time() if drained_at is None else drained_at

    @property
    def is_leaving(self) -> bool:
        """Whether the host is drained, so that the load balancer should send it nothing new."""
        return self._drained_at.value > 0

    @contextmanager
    def counting(self) -> Iterator[None]:
        """Count one relayed request for the length of the block."""
        self._open += 1
        try:
            yield
        finally:
            self._open -= 1

    async def report_forever(self) -> None:
        while True:
            await asyncio.sleep(HEARTBEAT_SECONDS)
            try:
                await asyncio.to_thread(self.report, time.time())
            except (*STORE_ERRORS, ValueError) as error:
                log.warning("cannot report the open relays: %s", error)

    def report(self, now: float) -> None:
        """Tell the tick, through the host's record, that a relay is open."""
        has_waited_enough = self.is_leaving and now - self._drained_at.value > LONGEST_WAIT_SECONDS
        if not self._open or has_waited_enough:
            return
        host = self._store.hosts.note_relaying(self._host_id, now)
        if host and host.is_drained and not self.is_leaving:
            self._drained_at.value = now
