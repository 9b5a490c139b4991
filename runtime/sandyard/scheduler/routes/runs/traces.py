"""The routes that serve a trace as JSON Lines, a page at a time."""

import json
import re
from collections.abc import Iterator
from itertools import islice
from typing import Any, NamedTuple

from aws_lambda_powertools.event_handler import ALBResolver, Response
from pydantic import BaseModel, ConfigDict, Field

from sandyard.scheduler.errors import ApiError
from sandyard.scheduler.routes.context import Reply
from sandyard.scheduler.routes.runs.context import POSITION, TOKEN, TraceReadingRoutes, with_time_left
from sandyard.spec.units import KIB
from sandyard.store.runs.trace_reader import END, START, Placed, Position, TraceReader
from sandyard.store.traces import events

JSON_LINES = "application/x-ndjson"
# The load balancer takes 1 MB from a function, in which the page is a JSON string. These two count it as one.
MAX_PAGE_BYTES = 850 * KIB
MAX_EVENT_BYTES = 600 * KIB
PIECE_BYTES = 256 * KIB
# An event over the limit keeps at most this many texts, each cut to this length.
_SHORT_TEXTS, _SHORT_LENGTH = 32, 1024

_HEADERS = {
    "x-next-token": "Pass it as `after` to go on, or to follow the trace.",
    "x-previous-token": "Pass it as `before` for earlier events. It is absent if there are none.",
    "x-trace-state": "`more`: ask again now. `waiting`: ask again in a second or two. `complete`: nothing will follow.",
}
# Guests write much of a trace, so no browser may take it for a page.
_NO_SNIFFING = {"x-content-type-options": "nosniff"}


class TraceQuery(BaseModel):
    """The query parameters that select a page of a trace."""

    model_config = ConfigDict(extra="forbid")

    after: str | None = Field(
        default=None, pattern=f"^{TOKEN}$", description="A position, `GENERATION.NUMBER`, or an `x-next-token`."
    )
    before: str | None = Field(
        default=None, pattern=f"^(end|{POSITION})$", description="A position, or `end` for the last events."
    )
    limit: int = Field(default=1000, ge=1, le=10_000)


class PieceQuery(BaseModel):
    """The query parameter that selects a piece of one event's line."""

    model_config = ConfigDict(extra="forbid")

    offset: int = Field(default=0, ge=0, description="How many bytes to skip.")


class _Page(NamedTuple):
    events: list[Placed]
    lines: list[str]
    is_cut: bool


class TraceRoutes(TraceReadingRoutes):
    """The routes under `/sandboxes/{id}/trace`."""

    def register(self, app: ALBResolver) -> None:
        path = "/sandboxes/<workspace_id>/trace"
        self.publish(
            path, self._get_trace, query=TraceQuery, reply=events.Event, headers=_HEADERS, media_type=JSON_LINES
        )
        self.publish(f"{path}/<position>", self._get_event, query=PieceQuery, reply=str, media_type="text/plain")

    def _get_trace(self, workspace_id: str) -> Reply:
        """Read a page of a run's trace: one event a line, oldest first.

        Lines are exactly as stored, so the client can verify their hashes. The exception is an event too large for a
        page. Its texts are shortened, and it has `oversize`, with the `position` and the `bytes` of the stored line.
        """
        team, query = self.caller(is_poll=True).team, self.query(TraceQuery)
        if query.after and query.before:
            raise ApiError(400, "give after or before, not both")
        return self.read_trace(workspace_id, team, lambda reader: _trace_reply(reader, query))

    def _get_event(self, workspace_id: str, position: str) -> Reply:
        """Read up to 256 KiB of one event's stored line."""
        team, offset = self.caller(is_poll=True).team, self.query(PieceQuery).offset
        if not re.fullmatch(POSITION, position):
            raise ApiError(400, "a position is GENERATION.NUMBER, such as 0.1")
        wanted = Position.parse(position)
        start = wanted._replace(number=max(wanted.number - 1, 0))
        found = self.read_trace(workspace_id, team, lambda reader: next(reader.after(start), None))
        if found is None or found.position[:2] != wanted[:2]:
            raise ApiError(404, f"the trace has no event {wanted}")
        return Response(200, "text/plain", _as_text(found.data[offset : offset + PIECE_BYTES]), dict(_NO_SNIFFING))


def _trace_reply(reader: TraceReader, query: TraceQuery) -> Reply:
    start = Position.parse(query.after) if query.after else START
    if query.before:
        end = END if query.before == "end" else Position.parse(query.before)
        backwards = _fill(reader.before(end), query.limit)
        page = _Page(backwards.events[::-1], backwards.lines[::-1], is_cut=end != END)
    else:
        page = _fill(reader.after(start), query.limit)
    position, state = reader.continuation(start, page.events[-1] if page.events else None, page.is_cut)
    headers = {"x-next-token": position.token, "x-trace-state": state, **_NO_SNIFFING}
    if page.events and (first := page.events[0].position)[:2] != (0, 1):
        headers["x-previous-token"] = str(first)
    return Response(200, JSON_LINES, "".join(page.lines), headers)


def _fill(found: Iterator[Placed], limit: int) -> _Page:
    """Take as many events as fit in a page."""
    taken: list[Placed] = []
    lines: list[str] = []
    bytes_left = MAX_PAGE_BYTES
    for event, has_time in with_time_left(found):
        size = len(json.dumps(line := _as_text(event.data)))
        if size > MAX_EVENT_BYTES:
            size = len(json.dumps(line := _shortened(event)))
        if len(taken) == limit or (bytes_left := bytes_left - size) < 0:
            return _Page(taken, lines, is_cut=True)
        taken.append(event)
        lines.append(line)
        if not has_time:  # its events are spread over very many segments or generations
            return _Page(taken, lines, is_cut=True)
    return _Page(taken, lines, is_cut=False)


def _as_text(data: bytes) -> str:
    return data.decode("ascii", errors="backslashreplace")  # only an edited trace has other bytes


def _shortened(oversize: Placed) -> str:
    """Return the line that stands in for an event that is too large for a page."""
    texts_left = _SHORT_TEXTS

    def shorten(value: Any, name: str = "") -> Any:
        nonlocal texts_left
        if isinstance(value, str):
            texts_left -= 1
            return value[-_SHORT_LENGTH:] if name.endswith("_tail") else value[:_SHORT_LENGTH]
        if isinstance(value, list):
            return [shorten(item) for item in value[:_SHORT_TEXTS] if texts_left > 0]
        if isinstance(value, dict):
            items = islice(value.items(), _SHORT_TEXTS)
            return {name[:64]: shorten(item, name) for name, item in items if texts_left > 0}
        return value

    event = events.parse(oversize.data)
    content = {**event.model_dump(), "fields": shorten(event.fields)} if event else {}
    content["oversize"] = {"position": str(oversize.position), "bytes": len(oversize.data)}
    return events.to_json(content).decode() + "\n"
