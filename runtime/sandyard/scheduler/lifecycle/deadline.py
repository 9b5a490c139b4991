"""Limits how long one request waits for a host."""

import time

from sandyard.scheduler.errors import ApiError

# Below the function's timeout and the SDK's, so that the caller learns what was being waited for.
WAIT_SECONDS = 50
_FIRST_DELAY_SECONDS, _MAX_DELAY_SECONDS = 0.02, 0.5


class Deadline:
    """The time that one request may spend polling, shared by all of its steps."""

    def __init__(self) -> None:
        self._ends_at = time.monotonic() + WAIT_SECONDS
        self._waiting_for = ""
        self._delay = _FIRST_DELAY_SECONDS

    @property
    def is_over(self) -> bool:
        return time.monotonic() > self._ends_at

    def sleep_or_raise(self, status: int, message: str, retry_after: int | None = None) -> None:
        """Sleep until the next poll, or raise this `ApiError` if time is up."""
        if self.is_over:
            raise ApiError(status, message, retry_after)
        self.sleep(message)

    def sleep(self, message: str) -> None:
        """Sleep until the next poll of the step that `message` names. The delay grows while one step lasts."""
        if message != self._waiting_for:
            self._waiting_for, self._delay = message, _FIRST_DELAY_SECONDS
        time.sleep(self._delay)
        self._delay = min(self._delay * 1.3, _MAX_DELAY_SECONDS)
