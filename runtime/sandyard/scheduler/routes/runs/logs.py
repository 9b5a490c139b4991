"""E2B's routes for a sandbox's log, which is its trace with one entry for each event."""

import json
from collections.abc import Iterator
from typing import Any, Literal, NamedTuple, get_args

from aws_lambda_powertools.event_handler import ALBResolver
from pydantic import BaseModel, ConfigDict, Field

from sandyard.scheduler.errors import ApiError
from sandyard.scheduler.routes.context import Reply, reply
from sandyard.scheduler.routes.paging import MAX_PAGE_BYTES
from sandyard.scheduler.routes.runs.context import SEARCH_SECONDS, TraceReadingRoutes, with_time_left
from sandyard.scheduler.routes.timestamps import timestamp
from sandyard.spec.units import KIB
from sandyard.store.runs.trace_reader import END, START, Placed, TraceReader
from sandyard.store.traces import events, summaries

Level = Literal["debug", "info", "warn", "error"]

MAX_TEXT = 2 * KIB  # characters of a message or a field
_MAX_FIELDS = 20
_OUT_OF_ORDER_SECONDS = 5  # how far an event's time may be from its neighbours'
_LAST_MS = 10**14


class LogQuery(BaseModel):
    """The query parameters of the older route."""

    model_config = ConfigDict(extra="forbid")

    start: int | None = Field(default=None, ge=0, le=_LAST_MS)
    limit: int = Field(default=1000, ge=0)


class LogQueryV2(BaseModel):
    """The query parameters of the newer route. `cursor` is a time in milliseconds, and is included."""

    model_config = ConfigDict(extra="forbid")

    cursor: int | None = Field(default=None, ge=0, le=_LAST_MS)
    limit: int = Field(default=1000, ge=0)
    direction: Literal["forward", "backward"] = "forward"
    level: Level = "debug"
    search: str = Field(default="", max_length=256)


class _Entry(NamedTuple):
    milliseconds: int
    level: Level
    message: str
    fields: dict[str, str]

    def structured(self) -> dict[str, Any]:
        at = timestamp(self.milliseconds / 1000)
        return {"timestamp": at, "level": self.level, "message": self.message, "fields": self.fields}

    def as_line(self) -> dict[str, Any]:
        line = json.dumps({**self.fields, "level": self.level, "message": self.message})
        return {"timestamp": timestamp(self.milliseconds / 1000), "line": line}


class LogRoutes(TraceReadingRoutes):
    """The routes that `e2b sandbox logs` and E2B's API clients call."""

    def register(self, app: ALBResolver) -> None:
        app.get("/sandboxes/<workspace_id>/logs")(self._logs)
        app.get("/v2/sandboxes/<workspace_id>/logs")(self._logs_v2)

    def _logs(self, workspace_id: str) -> Reply:
        team, asked = self.caller(is_poll=True).team, self.query(LogQuery)
        query = LogQueryV2(cursor=asked.start, limit=asked.limit)
        # Each entry is sent twice, and once with a further layer of escapes.
        page = self.read_trace(workspace_id, team, lambda reader: _page(reader, query, MAX_PAGE_BYTES // 3))
        return reply(200, {"logs": [e.as_line() for e in page], "logEntries": [e.structured() for e in page]})

    def _logs_v2(self, workspace_id: str) -> Reply:
        team, query = self.caller(is_poll=True).team, self.query(LogQueryV2)
        page = self.read_trace(workspace_id, team, lambda reader: _page(reader, query, MAX_PAGE_BYTES))
        return reply(200, {"logs": [entry.structured() for entry in page]})


def _page(reader: TraceReader, query: LogQueryV2, max_bytes: int) -> list[_Entry]:
    """Return the entries from the cursor on.

    A client goes on from the millisecond after the last entry, so a page ends between two milliseconds if it can.
    """
    page: list[_Entry] = []
    for entry in _matching(reader, query):
        max_bytes -= len(json.dumps(entry.structured()))
        if len(page) == query.limit or (page and max_bytes < 0):
            page = [each for each in page if each.milliseconds != entry.milliseconds] or page
            break
        page.append(entry)
    return sorted(page, key=lambda entry: entry.milliseconds, reverse=query.direction == "backward")


def _matching(reader: TraceReader, query: LogQueryV2) -> Iterator[_Entry]:
    levels, cursor = get_args(Level)[get_args(Level).index(query.level) :], query.cursor
    found: Iterator[Placed]
    if query.direction == "forward":
        span = range(cursor or 0, _LAST_MS)
        found = reader.after(reader.position_at(cursor / 1000 - _OUT_OF_ORDER_SECONDS) if cursor else START)
    else:
        span = range((_LAST_MS if cursor is None else cursor) + 1)
        last = None if cursor is None else reader.position_at(cursor / 1000 + _OUT_OF_ORDER_SECONDS)
        found = reader.before(last._replace(number=last.number + 1) if last else END)
    has_matched = False
    for placed, has_time in with_time_left(found):
        entry = _entry(placed)
        if entry and entry.milliseconds in span and entry.level in levels and query.search in entry.message:
            has_matched = True
            yield entry
        if not has_time and has_matched:
            return
        if not has_time:  # an empty page would say that there is no more
            raise ApiError(400, f"nothing matched in {SEARCH_SECONDS} s of searching: give a nearer cursor")


def _entry(placed: Placed) -> _Entry | None:
    if (event := events.parse(placed.data)) is None:
        return None
    fields = {"logger": event.kind, "position": str(placed.position)}
    for name in ("stdout", "stderr"):
        if text := summaries.output(event, name):
            fields[name] = _shortened(text)
    for name, value in event.fields.items():
        is_plain = isinstance(value, str | int | float) and not name.startswith(("stdout", "stderr", "content"))
        if is_plain and len(fields) < _MAX_FIELDS:
            fields[name] = str(value)[:200]
    return _Entry(int(event.time * 1000), _level(event), _shortened(summaries.summary(event)), fields)


def _level(event: events.Event) -> Level:
    if event.kind == events.EGRESS:
        return "debug" if event.fields.get("allowed") else "warn"
    return "error" if summaries.has_failed(event) else "warn" if event.kind == events.DROPPED else "info"


def _shortened(text: str) -> str:
    return text if len(text) <= MAX_TEXT else f"{text[: MAX_TEXT // 2]}\n…\n{text[-MAX_TEXT // 2 :]}"
