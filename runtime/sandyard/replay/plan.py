"""Turns a trace's events into the steps to repeat. It does no I/O."""

import base64
import json
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from sandyard.store.traces import summaries
from sandyard.store.traces.events import COMMAND, COMMAND_EXIT, CREATE, MCP_CALL, PORT, RESTART, RESTORED, Event
from sandyard.store.traces.masking import ANY_MASK

_FILE_CHANGES = ("file_write", "make_dir", "move", "remove")
_INPUTS = ("stdin", "stdin_close", "signal", "resize")


@dataclass(eq=False)
class Step:
    """One command or file change in a trace, with the input that it was sent and how it ended."""

    number: int  # in its own workspace's trace
    start: Event
    inputs: list[Event] = field(default_factory=list)
    exit: Event | None = None  # None also if the trace did not see how it ended

    @property
    def summary(self) -> str:
        fields = self.start.fields
        if self.start.kind != COMMAND:
            return " ".join([self.start.kind, fields["path"], *filter(None, [fields.get("destination")])])
        return summaries.summary(self.start)

    def skip_reason(self, given: Mapping[str, str]) -> str | None:
        """Return why the step cannot be repeated, or None if it can. `given` are the variables from `--env`."""
        fields = dict(self.start.fields)
        if missing := masked_variables(fields.pop("env", {}), given):
            return f"its variables are masked: give {' '.join(f'--env {name}=...' for name in missing)}"
        for event in (self.start, *self.inputs):
            if event.kind in ("file_write", "stdin"):
                if (data := content(event)) is None:
                    why = f": {event.fields['content_withheld']}" if "content_withheld" in event.fields else ""
                    return f"the trace did not keep its {event.fields.get('content_bytes')} bytes of content{why}"
                if mask := ANY_MASK.search(data.decode(errors="replace")):
                    return f"its content holds a masked value, {mask[0]}"
        fields.pop("plain_env", None)
        mask = ANY_MASK.search(json.dumps(fields))
        return f"it holds a masked value, {mask[0]}" if mask else None


def find_steps(events: Sequence[Event]) -> list[Step]:
    """Return the steps, numbered from 1 for each workspace. A call that failed changed nothing, so it is not a step."""
    unstarted = {_command_id(event) for event in events if event.kind == COMMAND_EXIT and "pid" not in event.fields}
    steps: list[Step] = []
    commands: dict[str, Step] = {}
    counts = Counter[str]()
    for event in (event for event in events if "error" not in event.fields):
        command_id = _command_id(event)
        if event.kind in _FILE_CHANGES or (event.kind == COMMAND and command_id not in unstarted):
            counts[event.workspace] += 1
            steps.append(Step(counts[event.workspace], event))
            if event.kind == COMMAND:
                commands[command_id] = steps[-1]
        elif command_id in commands and event.kind in _INPUTS:
            commands[command_id].inputs.append(event)
        elif command_id in commands and event.kind == COMMAND_EXIT:
            commands[command_id].exit = event
    return steps


def _command_id(event: Event) -> str:
    return str(event.fields.get("command"))


def timeline(events: Sequence[Event], steps: Sequence[Step]) -> list[tuple[Step, Event]]:
    """Return the steps' events in the order in which to repeat them.

    That is the trace's order, except that a command's exit follows its inputs: an input is recorded only once it was
    read, which can be after the exit.
    """
    place = {id(event): float(index) for index, event in enumerate(events)}
    moments = []
    for step in steps:
        moments += [(step, event) for event in (step.start, *step.inputs)]
        if step.exit:
            place[id(step.exit)] = max(place[id(step.exit)], place[id(moments[-1][1])] + 0.5)
            moments.append((step, step.exit))
    return sorted(moments, key=lambda moment: place[id(moment[1])])


def network_changes(events: Sequence[Event]) -> list[Event]:
    """Return the events after the create that changed the workspace's network options, in order of time."""
    return sorted(
        (event for event in events[1:] if isinstance(event.fields.get("network"), dict)), key=lambda event: event.time
    )


def caveats(events: Sequence[Event], given: Mapping[str, str]) -> list[str]:
    """Return notes on how the replay as a whole will differ from the run."""
    created = {name: value for event in events if event.kind == CREATE for name, value in event.fields["env"].items()}
    notes = [
        f"{name} was masked, and is left unset: give --env {name}=..." for name in masked_variables(created, given)
    ]
    if any(event.kind == RESTORED and event.fields["memory_lost"] for event in events[2:]):
        notes.append("the run lost its processes at a resume or a fork; here they go on")
    if any(event.kind == RESTART for event in events):
        notes.append("the run's machine stopped and was booted again; here its processes go on")
    if any("rollback" in event.fields for event in events):
        notes.append("the run lost its host and went back to a checkpoint; here the steps that it lost are kept")
    if any(event.kind == "file_write" and event.fields.get("error") == "interrupted" for event in events):
        notes.append("an upload broke off in the run; the part that it may have written is not repeated")
    if any(event.kind in (PORT, MCP_CALL) for event in events):
        notes.append("the run had requests to its ports or MCP tools, which are not repeated")
    return notes


def workspace_variables(
    creates: Sequence[Event], steps: Sequence[Step], given: Mapping[str, str]
) -> dict[str, dict[str, str]]:
    """Return the variables of each traced workspace, by its id.

    They are the original ones that are not masked, and those in `given` unless only others, or commands, had them.
    """
    known = {name for event in (*creates, *(step.start for step in steps)) for name in event.fields.get("env", {})}
    variables = {}
    for event in creates:
        created = event.fields["env"]
        unset = masked_variables(created, given)
        kept = {name: value for name, value in created.items() if name not in unset}
        variables[event.workspace] = kept | {
            name: given[name] for name in given if name in created or name not in known
        }
    return variables


def masked_variables(recorded: Mapping[str, str], given: Mapping[str, str]) -> list[str]:
    """Return the names of the variables whose values the trace masked and `given` does not supply."""
    return [name for name, value in recorded.items() if ANY_MASK.search(value) and name not in given]


def content(event: Event) -> bytes | None:
    """Return the bytes of a file write or an input, or None if the trace did not keep them."""
    fields: dict[str, Any] = event.fields
    if "content_base64" in fields:
        return base64.b64decode(fields["content_base64"])
    if "content" in fields:
        return str(fields["content"]).encode()
    return b"" if fields.get("content_bytes") == 0 else None
