"""Masks secrets in the text and digests that go into a trace."""

import base64
import hashlib
import json
import math
import re
import sys
from collections.abc import Collection, Iterable, Mapping
from functools import cached_property
from urllib.parse import quote, quote_plus

from sandyard.spec.units import KIB, MIB
from sandyard.store.traces import shapes
from sandyard.store.traces.search import TooCostlyError, ValueSearch

Secrets = dict[str, str]  # each value, with the name that its mask shows

# The mask of digests, and of older traces.
UNNAMED_MASK = "[masked]"
ANY_MASK = re.compile(r"\[masked(?::([\w-]+))?\]")
SHORTEST_SECRET = 8
# How much is read before a stream's tail, to recognise the secrets that reach into it. It is not stored.
LEAD_IN_BYTES = 16 * KIB

_TOO_MANY = b"[masked:too-many-values]"
_SHORTEST_LINE = 16
_LONG_TEXT = 200
_NAME = re.compile(r"[A-Za-z0-9_-]{1,64}")
# What a search may scan beyond its linear share. Digests are taken in the gateway, which others are waiting for.
_TEXT_ALLOWANCE, _DIGEST_ALLOWANCE = 32 * MIB, MIB
# A stream has a digest while it holds no more secrets than this, plus one for every so many bytes.
_FREE_MATCHES, _BYTES_PER_MATCH = 4096, 64


def secrets_in(env: Mapping[str, str], plain: Collection[str] = ()) -> Secrets:
    """Return the environment variables' values that must be masked, each with its variable's name."""
    return {value: name for name, value in env.items() if len(value) >= SHORTEST_SECRET and name not in plain}


def tokens_as_secrets(token: str | None, traffic_token: str | None) -> Secrets:
    return secrets_in({"access-token": token or "", "traffic-token": traffic_token or ""})


def _forms(secret: str) -> list[str]:
    """Return the ways in which shells, terminals, JSON, URLs, host names and base64 show a value."""
    text = secret.strip().replace("\r\n", "\n")
    spellings = {secret, text, text.replace("\n", "\r\n"), secret.replace("\n", "\r\n")}
    escaped = [json.dumps(each, ensure_ascii=only)[1:-1] for each in spellings for only in (True, False)]
    raw = _encode(secret)
    encoded = [quote(raw, safe=""), quote_plus(raw), base64.b64encode(raw).decode().rstrip("=")]
    # Single lines still match when the value is printed indented, or in part.
    lines = [line for each in text.split("\n") if len(line := each.strip()) >= _SHORTEST_LINE]
    return [form for form in (*spellings, secret.lower(), *escaped, *encoded, *lines) if len(form) >= SHORTEST_SECRET]


class Masker:
    """Masks the secrets in their common forms, even where they overlap, and whatever is shaped like a credential."""

    def __init__(self, secrets: Secrets) -> None:
        forms = {form: name for secret, name in secrets.items() for form in _forms(secret)}
        self._names = {_encode(form): name for form, name in (forms | secrets).items()}
        self._search = ValueSearch(self._names, _TEXT_ALLOWANCE)
        self._masks: dict[str, bytes] = {}

    def mask_text(self, text: str) -> str:
        """Mask a string. A long one is treated as cut short, since whoever reported it may have shortened it."""
        return self.mask(_encode(text), cut_short=len(text) >= _LONG_TEXT).decode(errors="replace")

    def mask(self, data: bytes, *, cut_short: bool = False) -> bytes:
        """Mask bytes. With `cut_short`, the first part of a secret at the very end is masked too."""
        if len(data) < SHORTEST_SECRET and not cut_short:
            return data
        try:
            return _replace(data, self._spans(data, cut_short), 0, len(data))[0]
        except TooCostlyError:
            return _TOO_MANY

    def mask_tail(self, data: bytes, *, cut_short: bool = False) -> bytes:
        """Mask the last part of a stream, and return it without its first `LEAD_IN_BYTES`.

        A secret that reaches past the lead-in either starts within it, or is so long that its end is recognised.
        """
        try:
            ends = self._long_values_reversed.matches(data[::-1], cut_short=True)
            begun = [(0, len(data) - start, self._names[value[::-1]]) for start, end, value in ends if end == len(data)]
            spans = self._spans(data, cut_short, begun + shapes.find_ends(data))
        except TooCostlyError:
            return _TOO_MANY
        reaching = [(max(start, LEAD_IN_BYTES), end, mask) for start, end, mask in spans if end > LEAD_IN_BYTES]
        return _replace(data, reaching, LEAD_IN_BYTES, len(data))[0]

    @cached_property
    def _long_values_reversed(self) -> ValueSearch:
        return ValueSearch([value[::-1] for value in self._names if len(value) > LEAD_IN_BYTES], _TEXT_ALLOWANCE)

    def _spans(
        self, data: bytes, cut_short: bool, more: Iterable[tuple[int, int, str]] = ()
    ) -> list[tuple[int, int, bytes]]:
        """Return the start, end and mask of each secret in the data, and of the named spans in `more`."""
        matches = self._search.matches(data, cut_short=cut_short)
        known = [(start, end, self._names[value]) for start, end, value in matches]
        return [(start, end, self._mask_for(name)) for start, end, name in (*known, *shapes.find(data), *more)]

    def _mask_for(self, name: str) -> bytes:
        """Return the mask that shows a variable's name.

        The name is the user's text too, and may itself contain a secret.
        """
        if name not in self._masks:
            is_safe = _NAME.fullmatch(name) and not self._search.matches(name.encode())
            self._masks[name] = b"[masked:%s]" % (name.encode() if is_safe else b"variable")
        return self._masks[name]


class MaskedDigest:
    """Computes the SHA-256 of a stream with its secrets masked, since a plain digest would confirm a guess at one.

    The result does not depend on how the stream is split into chunks. Only the exact values are masked, and a mask does
    not say which secret it hides, so a replay with other secrets arrives at the same digest.
    """

    def __init__(self, secrets: Iterable[str], *, may_give_up: bool = False) -> None:
        """Start a digest. With `may_give_up`, a stream that is costly to mask gets none."""
        values = set(map(_encode, secrets))
        self._search = ValueSearch(values, _DIGEST_ALLOWANCE if may_give_up else sys.maxsize)
        self._longest = max(map(len, values), default=1)
        self._matches_left = _FREE_MATCHES if may_give_up else math.inf
        self._hash = hashlib.sha256()
        self._undecided = bytearray()
        self._already_masked = 0

    @property
    def has_given_up(self) -> bool:
        return self._matches_left < 0

    def update(self, chunk: bytes) -> None:
        if not self.has_given_up:
            self._undecided += chunk
            if len(self._undecided) >= 2 * self._longest:
                self._settle(len(self._undecided) - self._longest + 1)

    def finish(self) -> str | None:
        if not self.has_given_up:
            self._settle(len(self._undecided))
        return None if self.has_given_up else self._hash.hexdigest()

    def _settle(self, end: int) -> None:
        data, mask = bytes(self._undecided), UNNAMED_MASK.encode()
        try:
            spans = [(start, stop, mask) for start, stop, _ in self._search.matches(data)]
        except TooCostlyError:
            self._matches_left = -1
            return
        self._matches_left += end / _BYTES_PER_MATCH - len(spans)
        masked, reached = _replace(data, spans, self._already_masked, end)
        self._hash.update(masked)
        del self._undecided[:end]
        self._already_masked = max(reached - end, 0)


def _replace(data: bytes, spans: list[tuple[int, int, bytes]], position: int, end: int) -> tuple[bytes, int]:
    """Return `data[position:end]` masked, and how far the last mask reaches.

    Spans that overlap get the first one's mask.
    """
    parts = []
    for span_start, span_end, mask in sorted(spans, key=lambda span: (span[0], -span[1])):
        if span_start >= end:
            break
        if span_start >= position:
            parts += [data[position:span_start], mask]
        position = max(position, span_end)
    return b"".join([*parts, data[position:end]]), position


def _encode(text: str) -> bytes:
    return text.encode(errors="replace")
