"""What one workspace may take of its host's DNS and proxy. docs/egress.md states each figure."""

import asyncio
import time
from dataclasses import dataclass

from sandyard.spec.units import KIB

READ_BUFFER = 128 * KIB
LINGER_SECONDS = 10  # for the rest of a request's body, once its reply has been sent


@dataclass(frozen=True)
class Limits:
    connections: int = 256
    connections_per_second: float = 200
    queries_per_second: float = 200
    lookups_per_second: float = 20  # names that are new to the host: EC2 gives it 1,024 packets a second in all
    lookups_at_once: int = 4
    names: int = 4096
    hello_bytes: int = 32 * KIB
    header_bytes: int = 64 * KIB
    header_line_bytes: int = 16 * KIB
    header_count: int = 100
    opening_seconds: float = 10  # to send a ClientHello or a first request
    between_requests_seconds: float = 120
    silent_seconds: float = 3600
    dial_seconds: float = 10


class Pace:
    """A token bucket that makes a hurried caller wait its turn, and turns away only a flood."""

    _BURST_SECONDS = 3
    _LONGEST_WAIT = 2

    def __init__(self, per_second: float) -> None:
        self._interval = 1 / per_second
        self._next_turn = 0.0

    def reserve(self) -> float | None:
        """How long until the caller's turn, or None if it gets none."""
        now = time.monotonic()
        turn = max(self._next_turn, now - self._BURST_SECONDS) + self._interval
        if turn - now > self._LONGEST_WAIT:
            return None
        self._next_turn = turn
        return max(0, turn - now)

    async def turn(self) -> bool:
        wait = self.reserve()
        if wait:
            await asyncio.sleep(wait)
        return wait is not None
