"""`sandyard trace`: prints and verifies a workspace's trace."""

import json
import re
import sys
from datetime import UTC, datetime
from enum import StrEnum
from typing import TYPE_CHECKING, Annotated, Any

import typer

from sandyard.cli.options import StackOption
from sandyard.cli.workspace.options import checked_id
from sandyard.client.errors import CliError
from sandyard.client.terminal import printable

if TYPE_CHECKING:
    from sandyard.client.traces import Trace
    from sandyard.store.traces.events import Event

_OUTPUT = ("stdout", "stderr")
_ONLY_IN_JSON = re.compile(r"(stdout|stderr)(_tail|_omitted)?|content|.*_(sha256|base64)")


class Format(StrEnum):
    """How a trace is printed."""

    TEXT = "text"
    JSON = "json"
    OTLP = "otlp"


def trace(
    workspace_id: Annotated[str, typer.Argument(metavar="ID", help="The workspace's id.")],
    stack: StackOption = None,
    output: Annotated[
        Format, typer.Option("--format", help="text, json for an event a line, or otlp for OpenTelemetry spans.")
    ] = Format.TEXT,
    as_json: Annotated[bool, typer.Option("--json", help="The same as --format json.")] = False,
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Print events as they come, until it ends.")] = False,
    verify: Annotated[bool, typer.Option("--verify", help="Exit 1 if the trace was altered or lacks events.")] = False,
) -> None:
    """Print a workspace's trace: its commands, file changes and network requests.

    It needs E2B_API_KEY and E2B_API_URL. With AWS credentials and --stack instead, it reads any team's.
    """
    from sandyard.client.traces import assess_trace
    from sandyard.store.traces import events as trace_events
    from sandyard.store.traces.archives import DamagedTraceError

    workspace_id, output = checked_id(workspace_id), Format.JSON if as_json else output
    if follow and output == Format.OTLP:
        raise CliError("--follow does not go with --format otlp: a span is written once it has ended")
    try:
        lines, record = (_follow if follow else _print_whole)(stack, workspace_id, output)
    except DamagedTraceError as error:
        print(f"FAILED: {printable(str(error))}", file=sys.stderr)
        raise typer.Exit(1) from None

    verdict = trace_events.verify(workspace_id, lines)
    is_intact, summary = assess_trace(verdict, record)
    if is_intact and verdict.dropped:
        is_intact = False
        summary = (
            f"FAILED: the trace is incomplete: {verdict.dropped} events were dropped. "
            f"The {verdict.events} that it holds are unaltered. Last hash: {verdict.last_hash}"
        )
    if verify or not is_intact:
        print(summary, file=sys.stderr if output != Format.TEXT or not is_intact else sys.stdout)
    if verify and not is_intact:
        raise typer.Exit(1)


def _print_whole(stack: str | None, workspace_id: str, output: Format) -> "Trace":
    from sandyard.client.api import with_key_or_stack
    from sandyard.client.traces import read_with_key, read_with_stack
    from sandyard.replay.plan import find_steps
    from sandyard.store.traces import events as trace_events

    read = with_key_or_stack(
        stack,
        lambda api: read_with_key(api, workspace_id),
        lambda deployed: read_with_stack(deployed.store, workspace_id),
    )
    parsed = [trace_events.parse(line) for line in read.lines]
    events = list(filter(None, parsed))
    if output == Format.OTLP and events:
        from sandyard.client.otlp import write_spans

        write_spans(events, sys.stdout)
    else:
        steps = {id(step.start): step.number for step in find_steps(events)}
        for line, event in zip(read.lines, parsed, strict=True):
            _print_event(line, event, output, steps.get(id(event)))
    return read


def _follow(stack: str | None, workspace_id: str, output: Format) -> "Trace":
    from sandyard.client.api import open_api
    from sandyard.client.traces import Trace, TracePages, read_record
    from sandyard.store.traces import events as trace_events

    lines = []
    with open_api(stack) as api:
        for line in TracePages(api, workspace_id).follow():
            lines.append(line)
            _print_event(line, trace_events.parse(line), output)
            sys.stdout.flush()
        return Trace(lines, read_record(api, workspace_id))


def _print_event(line: bytes, event: "Event | None", output: Format, step: int | None = None) -> None:
    if event is None:
        print(f"not an event: {printable(line[:200].decode(errors='replace'))}", file=sys.stderr)
    else:
        print(json.dumps(event.model_dump()) if output == Format.JSON else render(event, step))


def render(event: "Event", step: int | None = None) -> str:
    """Format an event for a terminal. Guests write much of it, so control characters are escaped."""
    from sandyard.store.traces import summaries

    fields = {"step": step, **event.fields}
    shown = {name: value for name, value in fields.items() if not _ONLY_IN_JSON.fullmatch(name)}
    details = " ".join(f"{name}={_value(value)}" for name, value in shown.items() if value not in (None, {}, ""))
    lines = [f"{event.number:>4}  {_clock(event.time)}  {event.kind:<12}  {details}"]
    for name in _OUTPUT:
        if text := summaries.output(event, name):
            lines += [f"{name:>12}| {line}" for line in text.removesuffix("\n").split("\n")]
    return "\n".join(map(printable, lines))


def _value(value: Any) -> str:
    is_plain = isinstance(value, str) and re.fullmatch(r"[\w./:@~+-]+", value)
    return value if is_plain else json.dumps(value, ensure_ascii=False)


def _clock(seconds: float) -> str:
    try:
        return f"{datetime.fromtimestamp(seconds, UTC):%Y-%m-%dT%H:%M:%SZ}"
    except (OverflowError, ValueError, OSError):
        return str(seconds)
