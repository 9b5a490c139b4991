"""Turns a trace into OpenTelemetry spans: one for the run, and below it one for each command and each other event."""

import hashlib
import json
from collections.abc import Iterator, Mapping, Sequence
from itertools import islice
from typing import IO, Any

from opentelemetry.exporter.otlp.json.file.trace_exporter import FileSpanExporter
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import ReadableSpan
from opentelemetry.sdk.trace.export import SpanExportResult
from opentelemetry.sdk.util.instrumentation import InstrumentationScope
from opentelemetry.trace import Link, SpanContext, SpanKind, Status, StatusCode, TraceFlags

from sandyard.client.errors import CliError
from sandyard.store.traces import events as trace_events
from sandyard.store.traces import summaries
from sandyard.store.traces.events import Event

_SPANS_A_LINE = 512
_NAME_LENGTH = 80
_RESOURCE = Resource({"service.name": "sandyard"})
_SCOPE = InstrumentationScope("sandyard")
_KINDS = {
    trace_events.EGRESS: SpanKind.CLIENT,
    trace_events.PORT: SpanKind.SERVER,
    trace_events.MCP_CALL: SpanKind.SERVER,
}
# The fields that OpenTelemetry's conventions have a name for. Every other is `sandyard.<field>`.
_HTTP = {"method": "http.request.method", "path": "url.path", "status": "http.response.status_code"}
_CONVENTIONS = {
    trace_events.COMMAND: {"argv": "process.command_args", "pid": "process.pid", "exit_code": "process.exit.code"},
    trace_events.EGRESS: {"host": "server.address", "port": "server.port", **_HTTP},
    trace_events.PORT: {"port": "server.port", **_HTTP},
    trace_events.MCP_CALL: {"tool": "gen_ai.tool.name", **_HTTP},
}


def write_spans(events: Sequence[Event], stream: IO[str]) -> None:
    """Write a trace in OTLP's file format, in which each line is the JSON of one export request."""
    exporter = FileSpanExporter(stream=stream)
    spans = _spans(events)
    while batch := list(islice(spans, _SPANS_A_LINE)):
        if exporter.export(batch) != SpanExportResult.SUCCESS:
            raise CliError("the spans could not be written")


def _spans(events: Sequence[Event]) -> Iterator[ReadableSpan]:
    first, last = events[0], events[-1]
    root, end_time = _context(first.workspace, 0), max(event.time for event in events)
    ending = last if last.kind == trace_events.END else None
    links = [Link(_context(parent, 0))] if (parent := first.fields.get("parent")) else []
    yield _span(f"run {first.fields.get('image')}", first, ending, end_time, context=root, links=links)

    commands = {event.fields.get("command") for event in events if event.kind == trace_events.COMMAND}
    exits = {event.fields.get("command"): event for event in events if event.kind == trace_events.COMMAND_EXIT}
    for index, event in enumerate(events[1:], 1):
        place = {"context": _context(event.workspace, index), "parent": root}
        if event.kind == trace_events.COMMAND:
            exited = exits.get(event.fields.get("command"))
            name = summaries.summary(event)[:_NAME_LENGTH]
            yield _span(name, event, exited, exited.time if exited else end_time, **place)
        elif event is not ending and not (
            event.kind == trace_events.COMMAND_EXIT and event.fields.get("command") in commands
        ):
            yield _span(event.kind, event, None, event.time, **place)


def _span(name: str, start: Event, ending: Event | None, end_time: float, **place: Any) -> ReadableSpan:
    """Return the span from one event to the one that ended it. An event with `seconds` was recorded at its end."""
    outcome = ending or start
    is_denied = start.kind == trace_events.EGRESS and not start.fields.get("allowed")
    has_failed = is_denied or summaries.has_failed(outcome)
    fields = {"workspace": start.workspace, "kind": start.kind, **start.fields, **outcome.fields}
    return ReadableSpan(
        name,
        resource=_RESOURCE,
        instrumentation_scope=_SCOPE,
        kind=_KINDS.get(start.kind, SpanKind.INTERNAL),
        attributes=dict(_attributes(fields, _CONVENTIONS.get(start.kind, {}))),
        status=Status(StatusCode.ERROR, summaries.summary(outcome)) if has_failed else Status(),
        start_time=int((start.time - start.fields.get("seconds", 0)) * 1e9),
        end_time=int(max(end_time, start.time) * 1e9),
        **place,
    )


def _attributes(fields: Mapping[str, Any], conventions: Mapping[str, str]) -> Iterator[tuple[str, Any]]:
    for field, value in fields.items():
        name = conventions.get(field, f"sandyard.{field}")
        if field == "metadata" and value:
            yield from ((f"{name}.{key}", text) for key, text in value.items())
        elif isinstance(value, dict) and value:
            yield name, json.dumps(value)
        elif value not in (None, {}, []):
            yield name, value


def _context(workspace_id: str, index: int) -> SpanContext:
    """Return a span's ids. They are the same in every export, so that a fork can link to its parent."""

    def number(text: str, size: int) -> int:
        return int.from_bytes(hashlib.sha256(text.encode()).digest()[:size])

    trace_id, span_id = number(workspace_id, 16), number(f"{workspace_id}/{index}", 8)
    return SpanContext(trace_id, span_id, is_remote=False, trace_flags=TraceFlags(TraceFlags.SAMPLED))
