"""Writes one generation of a workspace's trace: each event is masked, kept within limits, numbered and hash-chained."""

import base64
from collections import Counter
from typing import Any

from pydantic import BaseModel, Field

from sandyard.host.traces.feed_reader import Entry
from sandyard.host.traces.secret_values import SecretValues, has_lost_secrets
from sandyard.host.traces.typed_lines import TypedLines
from sandyard.spec.units import MIB
from sandyard.store.traces import events as trace_events
from sandyard.store.traces.events import (
    CLOSING,
    COMMAND,
    DROPPED,
    EGRESS,
    FORK,
    NETWORK,
    NO_HASH,
    OPENING,
    PORT,
    PORT_LIMIT,
    RESTART,
    RESTORED,
    SNAPSHOT,
)
from sandyard.store.traces.masking import Masker

# Egress and ports have allowances of their own, or a guest could use the trace up and hide the commands that follow.
MAX_EVENT_BYTES = {"sdk": 32 * MIB, "egress": 32 * MIB, "port": 32 * MIB}
MAX_CONTENT_BYTES = 32 * MIB

_ENCODED = "_base64"
_TAILS = ("stdout_tail", "stderr_tail")
_TEXT_CONTENT = ("stdout", "stderr", *_TAILS)


class Chain(BaseModel):
    """The saved state of a trace that is being written. It is all that a restarted agent needs to continue it."""

    team: str
    secrets: SecretValues = Field(default_factory=SecretValues)
    typed: TypedLines = Field(default_factory=TypedLines)
    events: int = 0
    last_hash: str = NO_HASH
    spent: dict[str, int] = Field(default_factory=lambda: {"sdk": 0, "egress": 0, "content": 0})
    is_restored: bool = False
    network_set_at: float = 0
    last_checkpoint: str | None = None
    has_port_limit: bool = False
    ending: Entry | None = None


class ChainWriter:
    """Extends a chain by one batch of entries. The results are in `lines`, and refused destinations in `denied`."""

    def __init__(self, workspace_id: str, chain: Chain, entries: list[Entry]) -> None:
        self.lines: list[bytes] = []
        self.denied: list[tuple[str, int | None]] = []
        self._id = workspace_id
        self._chain = chain
        for entry in entries:
            chain.secrets.learn_from(entry)
        self._masker = Masker(chain.secrets.values)
        self._add_all([ready for entry in entries for ready in chain.typed.take(entry)])

    def _add_all(self, entries: list[Entry]) -> None:
        dropped: Counter[str] = Counter()
        for entry in entries:
            if entry.kind in CLOSING:
                self._chain.ending = self._chain.ending or entry
            elif self._is_repeat(entry):
                continue
            elif entry.kind == PORT and self._chain.spent.get("port", 0) >= MAX_EVENT_BYTES["port"]:
                self._note_port_limit(entry)
            elif reason := self._why_dropped(entry):
                dropped[reason] += _count(entry)
            else:
                self._chain.is_restored |= entry.kind == RESTORED
                if entry.kind == NETWORK:
                    self._chain.network_set_at = entry.time
                if entry.kind in (FORK, SNAPSHOT):
                    self._chain.last_checkpoint = entry.fields["checkpoint"]
                self._add(entry)
        for reason, count in dropped.items():
            self._seal(entries[-1].time, DROPPED, {"count": count, "reason": reason})

    def close(self) -> None:
        """Write any unfinished typed lines, and then the pause or end event that closes the chain."""
        ending = self._chain.ending
        assert ending
        self._add_all(self._chain.typed.take_rest())
        self._seal(ending.time, ending.kind, {name: self._mask(value) for name, value in ending.fields.items()})

    def _is_repeat(self, entry: Entry) -> bool:
        """Return whether a restarted agent has reported something again."""
        return (
            (entry.kind == RESTORED and self._chain.is_restored)
            or (entry.kind == NETWORK and entry.time <= self._chain.network_set_at)
            or (entry.kind in (FORK, SNAPSHOT) and entry.fields["checkpoint"] == self._chain.last_checkpoint)
        )

    def _note_port_limit(self, entry: Entry) -> None:
        """Say once that no more requests to ports are recorded. They are not `dropped`: a busy server is no fault."""
        if not self._chain.has_port_limit:
            self._chain.has_port_limit = True
            self._seal(entry.time, PORT_LIMIT, {})

    def _why_dropped(self, entry: Entry) -> str | None:
        if entry.kind in (*OPENING, RESTORED, RESTART):
            return None
        if entry.kind == DROPPED:
            return "they came faster than they could be recorded"
        if self._chain.secrets.cannot_mask:
            return "the values to mask are too many, or were lost"
        if self._chain.spent.get(allowance := _allowance(entry), 0) >= MAX_EVENT_BYTES[allowance]:
            return f"the limit for {allowance} events is reached"
        return None

    def _add(self, entry: Entry) -> None:
        fields = {name: self._mask(value) for name, value in entry.fields.items() if not name.endswith(_ENCODED)}
        content_bytes = 0
        for name in [name.removesuffix(_ENCODED) for name in entry.fields if name.endswith(_ENCODED)]:
            if self._chain.secrets.lacks_earlier:
                fields[f"{name}_withheld"] = "the values to mask from before its checkpoint were too many"
            elif self._chain.spent["content"] + content_bytes < MAX_CONTENT_BYTES:
                kept_as, text = self._content(name, entry)
                fields[kept_as] = text
                content_bytes += len(trace_events.to_json(text))
        self._seal(entry.time, entry.kind, fields)
        self._chain.spent["content"] += content_bytes
        spent, allowance = self._chain.spent, _allowance(entry)
        spent[allowance] = spent.get(allowance, 0) + len(self.lines[-1]) - content_bytes
        host, port = fields.get("host"), fields.get("port")
        if entry.kind == EGRESS and fields.get("allowed") is False and isinstance(host, str) and host:
            self.denied.append((host, port if isinstance(port, int) else None))

    def _content(self, name: str, entry: Entry) -> tuple[str, str]:
        """Mask an entry's content, and return the field name and the text to store.

        Output is always stored as text. A file must be exact, so it stays in base64 unless it is UTF-8.
        """
        raw = base64.b64decode(entry.fields[name + _ENCODED])
        mask = self._masker.mask_tail if name in _TAILS else self._masker.mask
        masked = mask(raw, cut_short=bool(entry.fields.get(f"{name}_truncated")))
        try:
            return name, masked.decode(errors="replace" if name in _TEXT_CONTENT else "strict")
        except UnicodeDecodeError:
            return name + _ENCODED, base64.b64encode(masked).decode()

    def _mask(self, value: Any) -> Any:
        if isinstance(value, str):
            return self._masker.mask_text(value)
        if isinstance(value, list):
            return [self._mask(item) for item in value]
        if isinstance(value, dict):
            return {self._mask(name): self._mask(item) for name, item in value.items()}
        return value

    def _seal(self, time: float, kind: str, fields: dict[str, Any]) -> None:
        chain = self._chain
        chain.events += 1
        line, chain.last_hash = trace_events.seal(self._id, chain.events, time, kind, fields, chain.last_hash)
        self.lines.append(line)


def count_as_dropped(entry: Entry, so_far: Entry | None) -> Entry:
    """Return a `dropped` event to trace in place of `entry`. Its count includes that of the earlier one, `so_far`."""
    both = [entry, so_far] if so_far else [entry]
    lost_secrets = any(has_lost_secrets(each) or (each.kind == COMMAND and each.fields.get("env")) for each in both)
    fields = {"count": sum(map(_count, both)), "lost_secrets": lost_secrets}
    return entry.model_copy(update={"kind": DROPPED, "fields": fields})


def _count(entry: Entry) -> int:
    return int(entry.fields["count"]) if entry.kind == DROPPED else 1


def _allowance(entry: Entry) -> str:
    return entry.kind if entry.kind in (EGRESS, PORT) else "sdk"
