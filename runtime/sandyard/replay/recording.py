"""Loads the run that is to be replayed: its events, after those of the runs that it was forked from."""

import time
from collections.abc import Callable
from typing import Any, NamedTuple

from sandyard.client.api import Api, RefusedError
from sandyard.client.errors import CliError
from sandyard.client.terminal import printable
from sandyard.client.traces import Trace, assess_trace, read_with_key, read_with_stack
from sandyard.spec.runtime.trace import UPLOAD_SECONDS
from sandyard.store.connect import Store
from sandyard.store.traces import events as trace_events
from sandyard.store.traces.archives import DamagedTraceError
from sandyard.store.traces.events import Event

MAX_ANCESTORS = 1000
_POLL_SECONDS = 1


class Recording(NamedTuple):
    """What to repeat, and from where."""

    origin: str  # a snapshot or IMAGE:VERSION
    events: list[Event]  # each ancestor's up to its fork, the oldest first, and then the run's own
    notes: list[str]  # on what the traces lack
    is_whole: bool

    @property
    def creates(self) -> list[Event]:
        return [event for event in self.events if event.kind == trace_events.CREATE]


def load_with_key(api: Api, workspace_id: str) -> Recording:
    def has_snapshot(created: Event) -> bool:
        return any(api.items("/snapshots", name=created.fields["source"]))

    return _load(workspace_id, lambda each: read_with_key(api, each), has_snapshot)


def load_with_stack(store: Store, workspace_id: str) -> Recording:
    def has_snapshot(created: Event) -> bool:
        return store.checkpoints.find_snapshot(created.fields["team"], created.fields["source"]) is not None

    return _load(workspace_id, lambda each: read_with_stack(store, each), has_snapshot)


def _load(workspace_id: str, read: Callable[[str], Trace], has_snapshot: Callable[[Event], bool]) -> Recording:
    """Go back through a run's parents, to one that started from an image or from a snapshot that is still there."""
    events, notes, is_whole = _own_events(workspace_id, read)
    for _ in range(MAX_ANCESTORS):
        created = events[0].fields
        if not created["source"] or has_snapshot(events[0]):
            break
        events = _parents_events(events[0], read) + events
    else:
        raise CliError(f"it has more than {MAX_ANCESTORS} ancestors")
    if dropped := sum(event.fields["count"] for event in events if event.kind == trace_events.DROPPED):
        notes.append(f"{dropped} events were dropped from the trace, so steps may be missing")
    origin = created["source"] or f"{created['image']}:{created['version']}"
    return Recording(origin, events, notes, is_whole and not dropped)


def _own_events(workspace_id: str, read: Callable[[str], Trace]) -> tuple[list[Event], list[str], bool]:
    """Return a trace's events, notes on what it lacks, and whether it is intact. An altered trace is refused."""
    try:
        lines, record = read(workspace_id)
    except DamagedTraceError as error:
        raise CliError(printable(str(error))) from None
    verdict = trace_events.verify(workspace_id, lines)
    if verdict.problem:
        raise CliError(f"the trace of {workspace_id} cannot be trusted: {verdict.problem}")
    is_intact, summary = assess_trace(verdict, record)
    notes = [] if is_intact else [summary.removeprefix("FAILED: ")]
    if is_intact and verdict.last_kind not in trace_events.CLOSING:
        notes.append("the workspace is still running, and its last few seconds are not in the trace yet")
    return [event for line in lines if (event := trace_events.parse(line))], notes, is_intact


def _parents_events(created: Event, read: Callable[[str], Trace]) -> list[Event]:
    """Return the events of a run's parent up to the checkpoint that the run started from."""
    parent, source = created.fields.get("parent"), created.fields["source"]
    gone = f"{created.workspace} began from a checkpoint that is gone ({source})"
    if not parent:
        raise CliError(f"{gone}, and its trace is too old to name its parent")
    while True:
        try:
            events = _own_events(parent, read)[0]
        except RefusedError as refusal:
            raise CliError(f"{gone}, and its parent's trace cannot be read: {refusal}") from None
        for index, event in enumerate(events):
            if event.kind in (trace_events.FORK, trace_events.SNAPSHOT) and event.fields["checkpoint"] == source:
                # It is recorded once the checkpoint is taken, with the time at which that began.
                return [events[0], *(earlier for earlier in events[1:index] if earlier.time <= event.time)]
        if time.time() >= created.time + UPLOAD_SECONDS:
            raise CliError(f"{gone}, and the trace of its parent, {parent}, does not show when that was taken")
        time.sleep(_POLL_SECONDS)


def network_options(recorded: dict[str, Any]) -> dict[str, Any]:
    """Return the SDK's create options that give a replay the network access that its run had, and no more."""
    network = {name: value for name, value in recorded.items() if name != "public_ports"}
    return {"allow_internet_access": network.pop("allow_internet_access", True), "network": network or None}
