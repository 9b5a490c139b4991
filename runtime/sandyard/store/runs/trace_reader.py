"""Reads a run's trace from any event, forwards or backwards, across its generations."""

import sys
from bisect import bisect_left
from collections.abc import Callable, Iterator
from typing import Literal, NamedTuple, TypeVar

from sandyard.spec.runtime.trace import UPLOAD_SECONDS
from sandyard.store.objects import Bucket, Objects
from sandyard.store.runs.model import Run
from sandyard.store.traces import events
from sandyard.store.traces.archives import HEAD_BYTES, Archive, Line, archive_key
from sandyard.store.traces.bucket import Traces
from sandyard.store.traces.open_chain import OpenChain
from sandyard.store.traces.segments import chain_name

T = TypeVar("T")
TraceState = Literal["more", "waiting", "complete"]

_CLOCK_SKEW_SECONDS = 600  # by which a host's stamps may precede a run's start


class Position(NamedTuple):
    """An event's place in a trace. Number 0 is the place before a generation's first event."""

    generation: int = 0
    number: int = 0
    stamp: int = 0  # no later event of the generation is in an older segment, which saves searching

    @classmethod
    def parse(cls, text: str) -> "Position":
        return cls(*map(int, text.split(".")))

    def __str__(self) -> str:
        return f"{self.generation}.{self.number}"

    @property
    def token(self) -> str:
        return f"{self}.{self.stamp}" if self.stamp else str(self)


START, END = Position(), Position(sys.maxsize, sys.maxsize)


class Placed(NamedTuple):
    """An event's stored line, with its position."""

    position: Position
    data: bytes


class TraceReader:
    """Reads one run's trace, for one request. Do all reading inside `consistently`."""

    def __init__(self, store: Bucket, run: Run, now: float) -> None:
        self._store = store
        self._objects = Objects(store)
        self._run = run
        self._now = now
        self._is_settled = now >= run.changed_at + UPLOAD_SECONDS
        self._chains: dict[int, Archive | OpenChain] = {}

    def consistently(self, read: Callable[[], T]) -> T:
        """Call `read`, and again if the tick has meanwhile archived, and so may have deleted, segments that it used."""
        while True:
            result = read()
            unarchived = [generation for generation, chain in self._chains.items() if isinstance(chain, OpenChain)]
            archived = {generation: archive for generation in unarchived if (archive := self._archive(generation))}
            if not archived:
                return result
            self._chains |= archived

    def after(self, start: Position) -> Iterator[Placed]:
        """Yield the events that follow a position, and stop where a generation's end is still to be uploaded."""
        for generation in range(start.generation, self._run.generation + 1):
            _, number, stamp = start if generation == start.generation else START
            chain, last = self._chain(generation), None
            for last in chain.after(number, stamp) if isinstance(chain, OpenChain) else chain.after(number):
                yield _placed(generation, last)
            if generation < self._run.generation and isinstance(chain, OpenChain) and not self._is_settled:
                last = last or next(chain.before(number + 1), None)
                if last is None or _kind(last.data) != events.PAUSE:
                    return

    def before(self, end: Position) -> Iterator[Placed]:
        """Yield the events that precede a position, the last first."""
        for generation in reversed(range(min(end.generation, self._run.generation) + 1)):
            number = end.number if generation == end.generation else END.number
            yield from (_placed(generation, line) for line in self._chain(generation).before(number))

    def position_at(self, time: float) -> Position:
        """Return the position of about the last event before a time. Events are not strictly in order of time."""

        def time_after(generation: int, number: int) -> float:
            line = next(self._chain(generation).after(number), None)
            event = events.parse(line.data) if line else None
            return event.time if event else self._now

        later = bisect_left(range(1, self._run.generation + 1), time, key=lambda each: time_after(each, 0))
        last = next(self._chain(later).before(END.number), None)
        numbers = range(last.number if last else 0)
        return Position(later, bisect_left(numbers, time, key=lambda each: time_after(later, each)))

    def continuation(self, start: Position, last: Placed | None, is_cut: bool) -> tuple[Position, TraceState]:
        """Return where to go on after reading from `start` to `last`, and whether there is more to read from there.

        `is_cut` says that the reader stopped before it was caught up.
        """
        position, kind = (last.position, _kind(last.data)) if last else (start, None)
        if kind == events.END:
            return position, "more" if is_cut else "complete"
        if is_cut:
            return position, "more"
        chain = self._chains.get(position.generation)
        if kind == events.PAUSE:
            position, chain = Position(position.generation + 1), None
        elif isinstance(chain, OpenChain):
            position = position._replace(stamp=max(position.stamp, chain.listed_through))
        is_archived = isinstance(chain, Archive) and position.generation == self._run.generation
        is_all = self._is_settled or is_archived or position.generation > self._run.generation
        return position, "complete" if self._run.state == "ended" and is_all else "waiting"

    def _chain(self, generation: int) -> Archive | OpenChain:
        if generation not in self._chains:
            self._chains[generation] = self._archive(generation) or self._open_chain(generation)
        return self._chains[generation]

    def _archive(self, generation: int) -> Archive | None:
        name = chain_name(self._run.id, generation)
        head = self._objects.read(archive_key(name), HEAD_BYTES)
        return None if head is None else Archive(self._objects, name, head)

    def _open_chain(self, generation: int) -> OpenChain:
        run, name = self._run, chain_name(self._run.id, generation)
        host = run.host if generation == run.generation else Traces(self._store).host_of(name, likely=run.host)
        latest = self._now if run.state == "running" else run.changed_at
        since = max(run.started_at - _CLOCK_SKEW_SECONDS, 0)
        return OpenChain(self._store, host, name, int(since * 1000), int(latest * 1000))


def run_from_trace(store: Bucket, run_id: str) -> Run | None:
    """Describe a run from its archived trace alone. Workspaces of earlier releases have nothing else after a week."""
    objects, generations = Objects(store), Traces(store).archived_generations(run_id)
    ends = []
    for generation in generations[:1] + generations[-1:]:
        name = chain_name(run_id, generation)
        ends.append(Archive(objects, name, objects.read(archive_key(name), HEAD_BYTES) or b""))
    lines = [next(ends[0].after(0), None), next(ends[1].before(END.number), None)] if ends else [None, None]
    first, last = (events.parse(line.data) if line else None for line in lines)
    if first is None or first.kind not in events.OPENING:
        return None
    described = {"id": run_id, "state": "ended", "started_at": first.time, "generation": generations[-1]}
    described |= {"started_from": first.fields.get("source"), "has_record": False}
    if last and last.kind == events.END:
        described |= {"ended_at": last.time, "end_reason": last.fields["reason"], "end_detail": last.fields["detail"]}
    return Run.model_validate(first.fields | first.fields.get("size", {}) | described)


def _placed(generation: int, line: Line) -> Placed:
    return Placed(Position(generation, line.number, line.stamp), line.data)


def _kind(data: bytes) -> str | None:
    event = events.parse(data)
    return event.kind if event else None
