"""Reads a run's trace, through the API or from the stack's bucket, and decides whether it is intact."""

import json
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import datetime
from typing import Any, NamedTuple

from sandyard.client.api import Api, RefusedError
from sandyard.client.errors import CliError
from sandyard.spec.runtime.trace import UPLOAD_SECONDS
from sandyard.store.connect import Store
from sandyard.store.runs.model import Run
from sandyard.store.traces import events as trace_events
from sandyard.store.traces.archives import DamagedTraceError
from sandyard.store.traces.bucket import Traces

FOLLOW_SECONDS = 1.0

_POLL_SECONDS = 0.5
_PAGE_EVENTS = 10_000


class Trace(NamedTuple):
    """A trace's stored lines, and its run's record if that is left."""

    lines: list[bytes]
    record: Run | None


def read_with_stack(store: Store, workspace_id: str) -> Trace:
    """Read any team's trace from the bucket. If it has just started, paused or ended, wait for the host's upload."""
    record = store.runs.get(workspace_id)
    only_host = record.host if record and not record.generation else None
    return _when_uploaded(workspace_id, record, lambda: list(Traces(store).read(workspace_id, only_host)))


def read_with_key(api: Api, workspace_id: str) -> Trace:
    """Read a trace of the key's team through the API, and wait as `read_with_stack` does."""
    record, pages = read_record(api, workspace_id), TracePages(api, workspace_id)
    lines: list[bytes] = []

    def catch_up() -> list[bytes]:
        lines.extend(pages.new_lines())
        return lines

    return _when_uploaded(workspace_id, record, catch_up)


def _when_uploaded(workspace_id: str, record: Run | None, read: Callable[[], list[bytes]]) -> Trace:
    while True:
        lines = read()
        is_intact = lines and assess_trace(trace_events.verify(workspace_id, lines), record)[0]
        if is_intact or time.time() >= (record.changed_at if record else -UPLOAD_SECONDS) + UPLOAD_SECONDS:
            break
        time.sleep(_POLL_SECONDS)
    if not lines:
        raise CliError(f"there is no trace of workspace {workspace_id}")
    return Trace(lines, record)


def read_record(api: Api, workspace_id: str) -> Run | None:
    """Return what the API says of a run, as far as `assess_trace` needs it, or None if only its trace is left."""
    with _damage_named():
        run = api.get(f"/runs/{workspace_id}").json()
    times = {"started_at": "startedAt", "running_since": "resumedAt", "paused_at": "pausedAt", "ended_at": "endedAt"}
    fields: dict[str, Any] = {
        name: datetime.fromisoformat(run[key]).timestamp() for name, key in times.items() if run[key]
    }
    fields |= {"end_reason": run["endReason"], "is_rolled_back": run["rolledBack"]}
    fields |= {name: run[name] for name in ("state", "image", "version", "generation")}
    return Run(id=workspace_id, team="", host="", **fields) if run["hasRecord"] else None


class TracePages:
    """Reads a trace through the API, each time from where it stopped."""

    def __init__(self, api: Api, workspace_id: str) -> None:
        self._api = api
        self._path = f"/sandboxes/{workspace_id}/trace"
        self._token: str | None = None
        self.is_complete = False

    def new_lines(self) -> Iterator[bytes]:
        """Yield the lines that have been uploaded since the last call, exactly as they are stored."""
        state = "more"
        while state == "more":
            with _damage_named():
                page = self._api.get(self._path, after=self._token, limit=_PAGE_EVENTS)
                lines = list(map(self._exact, page.content.splitlines(keepends=True)))
            self._token, state = page.headers["x-next-token"], page.headers["x-trace-state"]
            self.is_complete = state == "complete"
            yield from lines

    def follow(self) -> Iterator[bytes]:
        """Yield lines as they are uploaded, until the run has ended."""
        yield from self.new_lines()
        while not self.is_complete:
            time.sleep(FOLLOW_SECONDS)
            yield from self.new_lines()

    def _exact(self, line: bytes) -> bytes:
        """Return a line as it is or, if it stands in for one that is too large for a page, fetch that one."""
        if not (line.endswith(b"}}\n") and (oversize := json.loads(line).get("oversize"))):
            return line
        whole = b""
        while len(whole) < oversize["bytes"] and (
            piece := self._api.get(f"{self._path}/{oversize['position']}", offset=len(whole)).content
        ):
            whole += piece
        return whole


@contextmanager
def _damage_named() -> Iterator[None]:
    try:
        yield
    except RefusedError as refusal:
        if refusal.status == 422:
            raise DamagedTraceError(str(refusal)) from None
        raise


def assess_trace(verdict: trace_events.Verdict, record: Run | None) -> tuple[bool, str]:
    """Return whether a trace is intact, and a line that says so or why not.

    The hash chain cannot show that the trace's last part is missing, so the run's record is consulted.
    """
    counted, last_hash = f"{verdict.events} events", f"Last hash: {verdict.last_hash}"
    why = " Its host was lost." if record and (record.end_reason == "lost" or record.is_rolled_back) else ""
    if verdict.problem:
        return False, f"FAILED: {verdict.problem}" + (f".{why}" if why and "truncated" in verdict.problem else "")
    if verdict.is_complete:
        return True, f"Verified: {counted}, complete. {last_hash}"
    if record and verdict.generation < record.generation:
        return False, f"FAILED: the trace is truncated: generation {verdict.generation + 1} is missing.{why}"
    if record and record.state == "running":
        return True, f"Verified so far: {counted}. The workspace is still running."
    if verdict.last_kind != trace_events.PAUSE:
        return False, f"FAILED: the trace is truncated: it stops at event {verdict.events}, and has no end.{why}"
    if record is None:
        return True, f"Verified up to a pause: {counted}. No record is left to say that it never resumed. {last_hash}"
    if record.state == "paused":
        return True, f"Verified so far: {counted}. The workspace is paused."
    return True, f"Verified: {counted}, complete. The workspace ended while paused. {last_hash}"
