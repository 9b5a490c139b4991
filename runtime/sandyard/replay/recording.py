"""Loads the run that is to be replayed: its events, and what its workspace was created from."""

from typing import Any

from sandyard.client.errors import CliError
from sandyard.client.terminal import printable
from sandyard.client.traces import assess_trace, read_when_uploaded
from sandyard.store.connect import Store
from sandyard.store.traces import events as trace_events
from sandyard.store.traces.archives import DamagedTraceError


def read_events(store: Store, workspace_id: str) -> tuple[list[trace_events.Event], list[str], bool]:
    """Return a trace's events, notes on what it lacks, and whether it is complete. An altered trace is refused."""
    record = store.workspaces.get(workspace_id)
    try:
        lines = read_when_uploaded(store, workspace_id, record)
    except DamagedTraceError as error:
        raise CliError(printable(str(error))) from None
    if not lines:
        raise CliError(f"there is no trace of workspace {workspace_id}")
    verdict = trace_events.verify(workspace_id, lines)
    if verdict.problem:
        raise CliError(f"the trace of {workspace_id} cannot be trusted: {verdict.problem}")
    is_intact, summary = assess_trace(verdict, record)
    notes = [] if is_intact else [summary.removeprefix("FAILED: ")]
    if is_intact and verdict.last_kind not in trace_events.CLOSING:
        notes.append("the workspace is still running, and its last few seconds are not in the trace yet")
    if verdict.dropped:
        notes.append(f"{verdict.dropped} events were dropped from the trace, so steps may be missing")
    return [event for line in lines if (event := trace_events.parse(line))], notes, is_intact and not verdict.dropped


def starting_point(store: Store, created: dict[str, Any]) -> str:
    """Return the snapshot or IMAGE:VERSION that the traced workspace was created from."""
    source: str | None = created["source"]
    if source and not store.checkpoints.find_snapshot(created["team"], source):
        raise CliError(
            f"it began as a fork, or from a snapshot that is gone ({source}), so its start cannot be had again"
        )
    return source or f"{created['image']}:{created['version']}"


def network_options(recorded: dict[str, Any]) -> dict[str, Any]:
    """Return the SDK's create options that give a replay the network access that its run had, and no more."""
    network = {name: value for name, value in recorded.items() if name != "public_ports"}
    return {"allow_internet_access": network.pop("allow_internet_access", True), "network": network or None}
