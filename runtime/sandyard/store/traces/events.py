"""The trace's events, and the hash chain that links them. docs/reference/formats.md describes the format."""

import hashlib
import json
from collections.abc import Iterable
from typing import Any, Literal, NamedTuple

from pydantic import ValidationError

from sandyard.spec.base import StoredRecord

CREATE, END, DROPPED, COMMAND, EGRESS = "create", "end", "dropped", "command", "egress"
RESUME, RESTORED, PAUSE, RESTART = "resume", "restored", "pause", "restart"
FILE_WRITE, STDIN, NETWORK, COMMAND_EXIT = "file_write", "stdin", "network", "command_exit"
FORK, SNAPSHOT = "fork", "snapshot"
PORT, PORT_LIMIT, MCP_CALL = "port", "port_limit", "mcp_call"
# Each generation of a workspace has a chain of its own, as its host cannot read what earlier hosts wrote.
OPENING, CLOSING = (CREATE, RESUME), (END, PAUSE)
NO_HASH = "0" * 64


class Event(StoredRecord):
    """One line of a trace, with its own hash and that of the event before it."""

    format: Literal[1] = 1
    workspace: str
    number: int
    time: float
    kind: str
    fields: dict[str, Any]
    previous: str
    hash: str


class Verdict(NamedTuple):
    """The result of verifying a trace's hash chain."""

    events: int  # how many were found sound
    last_hash: str  # it covers every generation
    last_kind: str | None = None
    generation: int = 0
    problem: str | None = None
    dropped: int = 0  # events that it says were not recorded

    @property
    def is_complete(self) -> bool:
        return self.last_kind == END


def seal(
    workspace: str, number: int, time: float, kind: str, fields: dict[str, Any], previous: str
) -> tuple[bytes, str]:
    """Serialize an event, and return its line and its hash."""
    content = {"format": 1, "workspace": workspace, "number": number, "time": round(time, 6), "kind": kind}
    body = to_json({**content, "fields": fields, "previous": previous})
    event_hash = hashlib.sha256(body).hexdigest()
    return body[:-1] + _hash_suffix(event_hash) + b"\n", event_hash


def parse(line: bytes) -> Event | None:
    try:
        return Event.model_validate_json(line)
    except ValidationError:
        return None


def verify(workspace: str, lines: Iterable[bytes]) -> Verdict:
    """Check a trace's hashes and order, stopping at the first fault."""
    sound = Verdict(0, NO_HASH)
    before: Event | None = None
    earlier_generations = ""
    for number, line in enumerate(lines, 1):
        if (event := parse(line)) is None:
            return sound._replace(problem=f"line {number} is not an event")
        if problem := _fault(line, event, workspace) or _misplaced(event, before, sound.generation):
            return sound._replace(problem=f"line {number} {problem}")
        generation, last_hash = sound.generation, event.hash
        if event.kind == RESUME:
            generation, earlier_generations = generation + 1, sound.last_hash
        if earlier_generations:
            last_hash = hashlib.sha256((earlier_generations + event.hash).encode()).hexdigest()
        dropped = sound.dropped + (int(event.fields.get("count", 1)) if event.kind == DROPPED else 0)
        sound = Verdict(number, last_hash, event.kind, generation, dropped=dropped)
        before = event
    return sound


def _fault(line: bytes, event: Event, workspace: str) -> str | None:
    """Return what is wrong with one event, if anything.

    The hash covers the stored bytes, so no difference between JSON parsers can hide an edit.
    """
    body = line.rstrip(b"\n").removesuffix(_hash_suffix(event.hash)) + b"}"
    if hashlib.sha256(body).hexdigest() != event.hash:
        return "was edited: it does not match its hash"
    return None if event.workspace == workspace else "belongs to another workspace"


def _misplaced(event: Event, before: Event | None, generation: int) -> str | None:
    """Return why an event cannot follow the one before it, if it cannot."""
    if before and before.kind == END:
        return "comes after the end"
    if event.kind == RESUME:
        if before is None or before.kind != PAUSE:
            return f"resumes the workspace, but generation {generation} is truncated: it has no pause"
        if event.fields.get("generation") != generation + 1:
            return f"does not begin generation {generation + 1}, which is missing or out of order"
        before = None
    elif before and before.kind == PAUSE:
        return "comes after a pause, and is no resume"
    if event.number != (before.number if before else 0) + 1:
        return f"holds event {event.number}: events are missing or out of order"
    if event.previous != (before.hash if before else NO_HASH):
        return "does not follow from the event before it, which was replaced"
    return None


def to_json(content: object) -> bytes:
    return json.dumps(content, separators=(",", ":")).encode()


def _hash_suffix(event_hash: str) -> bytes:
    return b',"hash":"%s"}' % event_hash.encode(errors="replace")
