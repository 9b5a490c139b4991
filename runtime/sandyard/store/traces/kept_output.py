"""What a trace keeps of a stream: all of it or, of a long one, its head and its tail."""

from sandyard.spec.runtime.trace import MAX_KEPT_TAIL
from sandyard.store.traces.masking import LEAD_IN_BYTES


class KeptBytes:
    """The size of a stream, its first `keep` bytes and, `with_tail`, its last ones.

    `tail` has the lead-in that masking needs besides what is stored, and never overlaps `head`.
    """

    def __init__(self, keep: int, *, with_tail: bool = False) -> None:
        self.size = 0
        self.head = bytearray()
        self.tail = bytearray()
        self._keep = keep
        self._keep_last = LEAD_IN_BYTES + MAX_KEPT_TAIL if with_tail and keep else 0

    def add(self, chunk: bytes) -> None:
        self.size += len(chunk)
        room = self._keep - len(self.head)
        self.head += chunk[:room]
        if self._keep_last and len(chunk) > room:
            self.tail += memoryview(chunk)[max(room, len(chunk) - self._keep_last) :]
            del self.tail[: -self._keep_last]

    @property
    def has_gap(self) -> bool:
        return self.size > len(self.head) + len(self.tail)
