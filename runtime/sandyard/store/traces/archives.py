"""The archive of one generation's trace: a gzip file, of which any part can be read without the rest.

A long one is cut into blocks, each a gzip member. An empty member comes first, whose comment is their index: a JSON
list of each block's number of events and its size. Any gzip reader skips that.
"""

import gzip
import io
import json
import sys
import zlib
from bisect import bisect_right
from collections.abc import Iterator
from itertools import accumulate
from typing import NamedTuple

from pydantic import PositiveInt, TypeAdapter, ValidationError

from sandyard.spec.runtime.trace import ARCHIVE_PREFIX
from sandyard.spec.units import KIB
from sandyard.store.objects import Objects

BLOCK_BYTES = 64 * KIB  # before compression
HEAD_BYTES = 64 * KIB  # the index, or all of a short archive
_BLOCKS_A_READ = 8
# RFC 1952: a member's header with the FCOMMENT flag, and what follows the comment if the member has no data.
_BEFORE_INDEX = b"\x1f\x8b\x08\x10\0\0\0\0\0\xff"
_AFTER_INDEX = b"\0" + b"\x03\0" + bytes(8)
_INDEX = TypeAdapter(list[tuple[PositiveInt, PositiveInt]])


class DamagedTraceError(Exception):
    """A stored trace cannot be decompressed, or a segment's index cannot be read."""


class Line(NamedTuple):
    """An event as it is stored, with its number in its generation, and the stamp of its segment if it is in one."""

    number: int
    data: bytes
    stamp: int = 0


def archive_key(chain: str) -> str:
    return f"{ARCHIVE_PREFIX}{chain}.jsonl.gz"


def unpack(members: bytes) -> Iterator[bytes]:
    """Yield the lines of concatenated gzip members."""
    try:
        yield from gzip.GzipFile(fileobj=io.BytesIO(members))
    except (OSError, EOFError, zlib.error) as error:
        raise DamagedTraceError(f"the stored trace is damaged: {error}") from error


def pack(members: bytes) -> bytes:
    """Return the archive of a trace, given its parts as hosts uploaded them. Damaged ones are kept as they are."""
    try:
        blocks = [(len(lines), gzip.compress(b"".join(lines), 3, mtime=0)) for lines in _in_blocks(unpack(members))]
    except DamagedTraceError:
        return members
    body = b"".join(block for _, block in blocks)
    index = json.dumps([(events, len(block)) for events, block in blocks], separators=(",", ":"))
    return _BEFORE_INDEX + index.encode() + _AFTER_INDEX + body if len(blocks) > 1 else body


def _in_blocks(lines: Iterator[bytes]) -> Iterator[list[bytes]]:
    block, size = [], 0
    for line in lines:
        block.append(line)
        if (size := size + len(line)) >= BLOCK_BYTES:
            yield block
            block, size = [], 0
    if block:
        yield block


class Archive:
    """Reads lines from an archive, downloading only the blocks that they are in. One with no index is one block."""

    def __init__(self, objects: Objects, chain: str, head: bytes) -> None:
        """`head` is the archive's first `HEAD_BYTES`."""
        self._objects = objects
        self._key = archive_key(chain)
        self._held_from, self._held = 0, head
        start, sizes = _read_index(head)
        if not sizes and len(head) == HEAD_BYTES:
            self._held += objects.read(self._key, sys.maxsize - HEAD_BYTES, HEAD_BYTES) or b""
        sizes = sizes or [(0, len(self._held))]
        self._offsets = list(accumulate((size for _, size in sizes), initial=start))
        self._firsts = list(accumulate((events for events, _ in sizes[:-1]), initial=1))
        self._last_read: tuple[int, list[Line]] | None = None

    def after(self, number: int) -> Iterator[Line]:
        """Yield the lines that follow the one with that number."""
        count = len(self._firsts)
        for block in range(bisect_right(self._firsts, number + 1) - 1, count):
            lines = self._block(block, range(block, min(block + _BLOCKS_A_READ, count)))
            yield from lines[max(number + 1 - self._firsts[block], 0) :]

    def before(self, number: int) -> Iterator[Line]:
        """Yield the lines that precede the one with that number, the last first."""
        for block in reversed(range(bisect_right(self._firsts, number - 1))):
            lines = self._block(block, range(max(block + 1 - _BLOCKS_A_READ, 0), block + 1))
            yield from reversed(lines[: number - self._firsts[block]])

    def _block(self, block: int, with_it: range) -> list[Line]:
        """Return a block's lines. If it must be downloaded, the blocks `with_it` are too."""
        if self._last_read is None or self._last_read[0] != block:
            start, end = self._offsets[block : block + 2]
            if not self._held_from <= start <= end <= self._held_from + len(self._held):
                self._held_from, until = self._offsets[with_it.start], self._offsets[with_it.stop]
                self._held = self._objects.read(self._key, until - self._held_from, self._held_from) or b""
            if len(member := self._held[start - self._held_from : end - self._held_from]) < end - start:
                raise DamagedTraceError("the stored trace is damaged: it is shorter than its index says")
            self._last_read = block, [Line(*each) for each in enumerate(unpack(member), self._firsts[block])]
        return self._last_read[1]


def _read_index(head: bytes) -> tuple[int, list[tuple[int, int]]]:
    """Return where the first block starts, and the index. That is empty if the archive has none."""
    text, found, _ = head[len(_BEFORE_INDEX) :].partition(_AFTER_INDEX)
    if not (head.startswith(_BEFORE_INDEX) and found):
        return 0, []
    try:
        return len(_BEFORE_INDEX + text + found), _INDEX.validate_json(text)
    except ValidationError:
        return 0, []
