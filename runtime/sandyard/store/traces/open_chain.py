"""Reads any part of a trace that is not archived yet, from its host's segments."""

import sys
from bisect import bisect_right
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from itertools import islice

from sandyard.store.objects import PAGE, Bucket, Objects
from sandyard.store.traces import events, segments
from sandyard.store.traces.archives import DamagedTraceError, Line, unpack
from sandyard.store.traces.bucket import Traces, keys_naming

_FIRST_BATCH, _LARGEST_BATCH = 2, 16  # segments that are downloaded at once
_SHORT_PAGE = 100  # of a listing that is seldom read to its end
_RECENT_MS = 120_000


class OpenChain:
    """One generation's lines, in the segments that its host has stamped since `since`.

    A stamp is a time in milliseconds. `latest` is about the last at which the generation can have had an event.
    """

    def __init__(self, store: Bucket, host: str, chain: str, since: int, latest: int) -> None:
        self._objects = Objects(store)
        self._traces = Traces(store)
        self._prefix = segments.segments_prefix(host)
        self._chain = chain
        self._since = since
        self._latest = latest
        self._first_numbers: dict[str, int | None] = {}
        self.listed_through = 0  # the newest stamp that a listing has reached

    def after(self, number: int, stamp: int = 0) -> Iterator[Line]:
        """Yield the lines that follow the one with that number. None of them is in a segment older than `stamp`."""
        keys: Iterable[str]
        if stamp or not (number or segments.split_chain_name(self._chain)[1]):
            keys = self._list(max(stamp, self._since), _SHORT_PAGE)
        else:
            keys = self._keys[max(self._segments_up_to(number + 1) - 1, 0) :]
        return (line for lines in self._read(keys) for line in lines if line.number > number)

    def before(self, number: int) -> Iterator[Line]:
        """Yield the lines that precede the one with that number, the last first."""
        if number == sys.maxsize:  # the end of a busy trace is found without listing all of it
            recent = list(self._list(max(self._latest - _RECENT_MS, self._since), PAGE))
            for line in self._backwards(recent, number):
                number = line.number
                yield line
        if number > 1:
            yield from self._backwards(self._keys[: self._segments_up_to(number - 1)], number)

    def _backwards(self, keys: list[str], number: int) -> Iterator[Line]:
        for line in (line for lines in self._read(reversed(keys)) for line in reversed(lines)):
            if line.number < number:
                yield line
            if line.number == 1:
                return

    @cached_property
    def _keys(self) -> list[str]:
        return list(self._list(self._since, PAGE))

    def _list(self, since: int, page_size: int) -> Iterator[str]:
        for page in self._objects.pages(self._prefix, f"{self._prefix}{since:013}", page_size):
            self.listed_through = max(self.listed_through, segments.stamp_of(page[-1].key))
            yield from keys_naming(self._chain, [entry.key for entry in page])

    def _segments_up_to(self, number: int) -> int:
        """Return how many of the segments come no later than the one that has the line with that number."""

        def first_number_from(index: int) -> int:
            numbers = (self._first_number(key) for key in self._keys[index:])
            return next((each for each in numbers if each is not None), sys.maxsize)

        return bisect_right(range(len(self._keys)), number, key=first_number_from)

    def _first_number(self, key: str) -> int | None:
        """Return the number that a segment starts at, or one beyond all if it has only another generation."""
        if key not in self._first_numbers:
            workspace_id, generation = segments.split_chain_name(self._chain)
            chains = map(segments.split_chain_name, self._traces.chains_in(key))
            found = {each for owner, each in chains if owner == workspace_id}
            if generation in found:
                self._first_numbers[key] = next((line.number for line in self._lines(key)), None)
            else:
                self._first_numbers[key] = None if not found else 0 if max(found) < generation else sys.maxsize
        return self._first_numbers[key]

    def _read(self, keys: Iterable[str]) -> Iterator[list[Line]]:
        """Yield each segment's lines, downloading more at once the longer the caller goes on."""
        remaining, size = iter(keys), _FIRST_BATCH
        while batch := list(islice(remaining, size)):
            with ThreadPoolExecutor(len(batch)) as pool:
                parts = list(pool.map(lambda key: self._traces.part(self._chain, key), batch))
            yield from map(_numbered, batch, parts)
            size = min(2 * size, _LARGEST_BATCH)

    def _lines(self, key: str) -> list[Line]:
        return _numbered(key, self._traces.part(self._chain, key))


def _numbered(key: str, part: bytes | None) -> list[Line]:
    if not (lines := list(unpack(part or b""))):
        return []
    if (first := events.parse(lines[0])) is None:
        raise DamagedTraceError("the stored trace is damaged: a part of it does not begin with an event")
    stamp = segments.stamp_of(key)
    return [Line(number, data, stamp) for number, data in enumerate(lines, first.number)]
