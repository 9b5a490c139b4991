"""Reads a workspace's trace from the stack's bucket, and decides whether it is intact."""

import time

from sandyard.spec.runtime.trace import UPLOAD_SECONDS
from sandyard.store.connect import Store
from sandyard.store.traces import events as trace_events
from sandyard.store.traces.bucket import Traces
from sandyard.store.workspaces.model import Workspace

_POLL_SECONDS = 0.5


def read_when_uploaded(store: Store, workspace_id: str, record: Workspace | None) -> list[bytes]:
    """Return a trace's lines. If the workspace has just started, paused or ended, wait for the host's upload."""
    changed_at = 0.0
    if record and record.team:
        changed_at = max(record.ended_at or 0, record.paused_at or 0, record.running_since, record.started_at)
    while True:
        lines = list(Traces(store).read(workspace_id, record.host if record and not record.generation else None))
        if time.time() >= changed_at + UPLOAD_SECONDS:
            return lines
        if lines and assess_trace(trace_events.verify(workspace_id, lines), record)[0]:
            return lines
        time.sleep(_POLL_SECONDS)


def assess_trace(verdict: trace_events.Verdict, record: Workspace | None) -> tuple[bool, str]:
    """Return whether a trace is intact, and a line that says so or why not.

    The hash chain cannot show that the trace's last part is missing, so the workspace's record is consulted.
    """
    counted, last_hash = f"{verdict.events} events", f"Last hash: {verdict.last_hash}"
    why = " Its host was lost." if record and (record.end_reason == "lost" or record.rollback) else ""
    if verdict.problem:
        return False, f"FAILED: {verdict.problem}" + (f".{why}" if why and "truncated" in verdict.problem else "")
    if verdict.is_complete:
        return True, f"Verified: {counted}, complete. {last_hash}"
    if record and verdict.generation < record.generation:
        return False, f"FAILED: the trace is truncated: generation {verdict.generation + 1} is missing.{why}"
    if _is_running(record):
        return True, f"Verified so far: {counted}. The workspace is still running."
    if verdict.last_kind != trace_events.PAUSE:
        return False, f"FAILED: the trace is truncated: it stops at event {verdict.events}, and has no end.{why}"
    if record is None:
        return True, f"Verified up to a pause: {counted}. No record is left to say that it never resumed. {last_hash}"
    if record.state == "paused":
        return True, f"Verified so far: {counted}. The workspace is paused."
    return True, f"Verified: {counted}, complete. The workspace ended while paused. {last_hash}"


def _is_running(record: Workspace | None) -> bool:
    return record is not None and record.state not in ("paused", "ended")
