"""`sandyard trace`: prints and verifies a workspace's trace."""

import json
import re
import sys
from datetime import UTC, datetime
from typing import TYPE_CHECKING, Annotated, Any

import typer

from sandyard.cli.options import StackOption
from sandyard.cli.workspace.options import checked_id
from sandyard.client.errors import CliError
from sandyard.client.stack import open_stack
from sandyard.client.terminal import printable

if TYPE_CHECKING:
    from sandyard.store.traces.events import Event

_OUTPUT = ("stdout", "stderr")
_ONLY_IN_JSON = re.compile(r"stdout|stderr|content|.*_(sha256|base64)")


def trace(
    workspace_id: Annotated[str, typer.Argument(metavar="ID", help="The workspace's id.")],
    stack: StackOption = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print each event as a line of JSON.")] = False,
    verify: Annotated[bool, typer.Option("--verify", help="Exit 1 if the trace was altered or lacks events.")] = False,
) -> None:
    """Print a workspace's trace: its commands, file changes and network requests."""
    from sandyard.client.traces import assess_trace, read_when_uploaded
    from sandyard.store.traces import events as trace_events
    from sandyard.store.traces.archives import DamagedTraceError

    workspace_id = checked_id(workspace_id)
    store = open_stack(stack).store
    record = store.workspaces.get(workspace_id)
    try:
        lines = read_when_uploaded(store, workspace_id, record)
    except DamagedTraceError as error:
        print(f"FAILED: {printable(str(error))}", file=sys.stderr)
        raise typer.Exit(1) from None
    if not lines:
        raise CliError(f"there is no trace of workspace {workspace_id}")

    _print_events(lines, as_json)
    verdict = trace_events.verify(workspace_id, lines)
    is_intact, summary = assess_trace(verdict, record)
    if is_intact and verdict.dropped:
        is_intact = False
        summary = (
            f"FAILED: the trace is incomplete: {verdict.dropped} events were dropped. "
            f"The {verdict.events} that it holds are unaltered. Last hash: {verdict.last_hash}"
        )
    if verify or not is_intact:
        print(summary, file=sys.stderr if as_json or not is_intact else sys.stdout)
    if verify and not is_intact:
        raise typer.Exit(1)


def _print_events(lines: list[bytes], as_json: bool) -> None:
    from sandyard.replay.plan import find_steps
    from sandyard.store.traces import events as trace_events

    events = [trace_events.parse(line) for line in lines]
    steps = {id(step.start): step.number for step in find_steps(list(filter(None, events)))}
    for line, event in zip(lines, events, strict=True):
        if event is None:
            print(f"not an event: {printable(line[:200].decode(errors='replace'))}", file=sys.stderr)
        else:
            print(json.dumps(event.model_dump()) if as_json else render(event, steps.get(id(event))))


def render(event: "Event", step: int | None = None) -> str:
    """Format an event for a terminal. Guests write much of it, so control characters are escaped."""
    fields = {"step": step, **event.fields}
    shown = {name: value for name, value in fields.items() if not _ONLY_IN_JSON.fullmatch(name)}
    details = " ".join(f"{name}={_value(value)}" for name, value in shown.items() if value not in (None, {}, ""))
    lines = [f"{event.number:>4}  {_clock(event.time)}  {event.kind:<12}  {details}"]
    for name in _OUTPUT:
        if text := str(event.fields.get(name, "")):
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
