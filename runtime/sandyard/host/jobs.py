"""Runs slow work in the background, so that the agent's loop never waits for it."""

import logging
import time
from collections.abc import Callable
from concurrent.futures import Executor, Future
from typing import Any

log = logging.getLogger(__name__)

RETRY_AFTER_SECONDS = 2


class Jobs:
    """A set of background jobs, with at most one for each key. Only the agent's loop may call it."""

    def __init__(self, on_finish: Callable[[], None], retry_after: float = RETRY_AFTER_SECONDS) -> None:
        self._on_finish = on_finish
        self._retry_after = retry_after
        self._running: dict[str, Future[Any]] = {}
        self._retry_at: dict[str, float] = {}

    def __contains__(self, key: object) -> bool:
        return key in self._running or key in self._retry_at

    def start(self, key: str, executor: Executor, work: Callable[[], object]) -> None:
        self._running[key] = executor.submit(work)
        self._running[key].add_done_callback(lambda _: self._on_finish())

    def collect(self) -> set[str]:
        """Return the keys whose jobs have finished, and forget them.

        The key of a failed job is returned only after a delay, so that a lasting fault cannot cause a busy loop.
        """
        now = time.monotonic()
        for key, future in list(self._running.items()):
            if future.done():
                del self._running[key]
                if error := future.exception():
                    log.error("work on %s failed", key, exc_info=error)
                self._retry_at[key] = now + self._retry_after if error else now
        free = {key for key, until in self._retry_at.items() if until <= now}
        for key in free:
            del self._retry_at[key]
        return free
