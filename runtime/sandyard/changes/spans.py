"""Sets of a disk's blocks."""

from bisect import bisect_right
from collections.abc import Iterable, Iterator
from operator import itemgetter

Span = tuple[int, int]  # its first block, and the one after its last


class Spans:
    """A set of blocks, as sorted spans that do not touch."""

    def __init__(self, spans: Iterable[Span]) -> None:
        self._spans: list[Span] = []
        for start, end in sorted(spans):
            if self._spans and start <= self._spans[-1][1]:
                self._spans[-1] = (self._spans[-1][0], max(end, self._spans[-1][1]))
            else:
                self._spans.append((start, end))

    def __iter__(self) -> Iterator[Span]:
        return iter(self._spans)

    def within(self, start: int, end: int) -> Iterator[Span]:
        """Yield the parts of the set that lie between two blocks."""
        for position in range(bisect_right(self._spans, start, key=itemgetter(1)), len(self._spans)):
            first, last = self._spans[position]
            if first >= end:
                return
            yield max(first, start), min(last, end)
