"""Stores and lists runs.

A run is in one of three sorted lists: its team's live workspaces, then its ended ones, and then, once the tick has
copied it, its archived runs. Only those grow with the team's history, so only those are indexed by `terms`.
"""

import heapq
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice, takewhile
from typing import NamedTuple

from sandyard.spec.runtime.table import PARTITION_KEY, TEAM_INDEX, TTL_ATTRIBUTE
from sandyard.store.dynamo.table import Item, Table, key, listed_in, to_item, to_record
from sandyard.store.runs.model import Run, RunFilter
from sandyard.store.runs.terms import terms_of, ways_to_find
from sandyard.store.workspaces.model import is_workspace_id, position_of
from sandyard.store.workspaces.records import Workspaces

# Of each list, for one page. A filter that matches little must not read a whole team's runs in one request.
MAX_EXAMINED = 2000
_BATCH = 100
_LAST_TIME = 9_999_999_999  # that a position has digits for


class RunPage(NamedTuple):
    """Runs in order of their start, and the position after which to go on if there may be more."""

    runs: list[Run]
    next_position: str | None


class _Range(NamedTuple):
    """The positions to read: from `beyond`, which is left out, towards `last`."""

    oldest_first: bool
    beyond: str | None
    last: str

    @classmethod
    def of(cls, wanted: RunFilter, oldest_first: bool, beyond: str | None) -> "_Range":
        times = (wanted.started_after, wanted.started_before)
        oldest, newest = (position_of(min(max(time, 0), _LAST_TIME), "") for time in times)
        if oldest_first:
            return cls(True, max(beyond or oldest, oldest), newest)
        return cls(False, min(beyond or newest, newest), oldest)

    def reaches(self, position: str) -> bool:
        return position <= self.last if self.oldest_first else position >= self.last

    def first_of(self, positions: Iterable[str]) -> str:
        return min(positions) if self.oldest_first else max(positions)


class Runs:
    """Finds and lists teams' runs, and archives those that have ended."""

    def __init__(self, table: Table, workspaces: Workspaces) -> None:
        self._table = table
        self._workspaces = workspaces

    def get(self, run_id: str) -> Run | None:
        if workspace := self._workspaces.get(run_id):
            return Run.of(workspace) if workspace.team else None
        return to_record(Run, self._table.get(_key(run_id))) if is_workspace_id(run_id) else None

    def archive(self, runs: Sequence[Run], keep_seconds: int) -> None:
        """Store and index ended runs, until `keep_seconds` after their end. Safe to repeat."""
        items: list[Item] = []
        for run in runs:
            expiry = {TTL_ATTRIBUTE: int(run.changed_at) + keep_seconds}
            items.append(_key(run.id) | to_item(run) | listed_in(_list(run.team), run.position) | expiry)
            items += [
                _key(run.id, term) | listed_in(_list(run.team, term), run.position) | expiry for term in terms_of(run)
            ]
        self._table.put_many(items)

    def page(
        self, team: str, wanted: RunFilter, limit: int, *, oldest_first: bool = False, beyond: str | None = None
    ) -> RunPage:
        """Return up to `limit` of a team's runs that match, from those after the position `beyond`.

        The lists are read one by one, in the order in which a run passes through them, so a move hides none.
        """
        span, pages = _Range.of(wanted, oldest_first, beyond), []
        if {"running", "paused"} & set(wanted.states) and not wanted.end_reasons:
            live = self._workspaces.of_team(team, oldest_first=oldest_first, beyond=span.beyond)
            pages.append(_take(map(Run.of, live), wanted, limit, span))
        if "ended" in wanted.states:
            ended = self._workspaces.ended_of_team(team, oldest_first=oldest_first, beyond=span.beyond)
            pages.append(_take(map(Run.of, ended), wanted, limit, span))
            pages.append(_take(self._archived(team, wanted, limit, span), wanted, limit, span))

        # Nothing may be listed past the place where one of the lists was left.
        stops = [page.next_position for page in pages if page.next_position]
        stop = span.first_of(stops) if stops else None
        newest_copies = {run.position: run for page in pages for run in page.runs}
        positions = sorted(newest_copies, reverse=not oldest_first)
        runs = [newest_copies[each] for each in positions if not stop or span._replace(last=stop).reaches(each)]
        return RunPage(runs[:limit], runs[limit - 1].position if len(runs) > limit else stop)

    def _archived(self, team: str, wanted: RunFilter, limit: int, span: _Range) -> Iterator[Run]:
        """Yield archived runs in order, among them all that match."""
        ways = [self._entries(team, terms, span) for terms in ways_to_find(wanted)]
        if not ways:
            yield from map(Run.model_validate, self._table.listing(_list(team), span.oldest_first, span.beyond))
            return
        entries = _sparsest(ways, limit + 1, span)
        while batch := list(islice(entries, max(limit + 1, _BATCH))):
            found = {item[PARTITION_KEY]: item for item in self._table.get_many([key(each) for _, each in batch])}
            yield from (Run.model_validate(found[each]) for _, each in batch if each in found)

    def _entries(self, team: str, terms: list[str], span: _Range) -> Iterator[tuple[str, str]]:
        """Yield the position and the partition key of each run that has one of the terms, in order."""
        lists = [self._table.listing(_list(team, term), span.oldest_first, span.beyond) for term in terms]
        entries = (((item[TEAM_INDEX.sort_key], item[PARTITION_KEY]) for item in each) for each in lists)
        return takewhile(lambda entry: span.reaches(entry[0]), heapq.merge(*entries, reverse=not span.oldest_first))


def _sparsest(ways: list[Iterator[tuple[str, str]]], count: int, span: _Range) -> Iterator[tuple[str, str]]:
    """Return the list that has the fewest entries or, of long ones, that gets furthest with `count` of them."""
    begun = []
    for entries in ways:
        if len(head := list(islice(entries, count))) < count:
            return iter(head)
        begun.append((head, entries))
    furthest = max if span.oldest_first else min
    return chain(*furthest(begun, key=lambda each: each[0][-1]))


def _take(runs: Iterable[Run], wanted: RunFilter, limit: int, span: _Range) -> RunPage:
    """Read one list until it has given `limit` runs that match, and shown whether there is another."""
    found: list[Run] = []
    position = None
    for examined, run in enumerate(takewhile(lambda run: span.reaches(run.position), runs)):
        is_match = wanted.matches(run)
        if examined == MAX_EXAMINED or (is_match and len(found) == limit):
            return RunPage(found, position)
        if is_match:
            found.append(run)
        position = run.position
    return RunPage(found, None)


def _key(run_id: str, term: str = "-") -> Item:
    return key(f"run#{run_id}", term)


def _list(team: str, term: str = "all") -> str:
    return f"runs#{team}#{term}"
