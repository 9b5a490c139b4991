"""The format of a host's trace uploads: segments of its workspaces' latest events, and a marker for each open trace.

A segment is one line of JSON that says where each workspace's part is, then those parts, each a gzip member. Each
generation of a workspace is stored apart, under its `chain_name`. A segment's key names the start of each workspace's
id, so a listing shows which segments are worth reading.
"""

import gzip
from collections.abc import Iterator, Mapping
from typing import Literal

from sandyard.spec.base import StoredRecord
from sandyard.spec.runtime.trace import OPEN_PREFIX, SEGMENTS_PREFIX

_TAG_LENGTH = 5
MAX_PARTS = 150  # a key may have 1,024 bytes


class SegmentIndex(StoredRecord):
    """A segment's first line, which says where each chain's part is."""

    format: Literal[1] = 1
    parts: dict[str, tuple[int, int]]  # from the end of this line: the offset and the length


def chain_name(workspace_id: str, generation: int) -> str:
    return f"{workspace_id}-{generation}" if generation else workspace_id


def split_chain_name(name: str) -> tuple[str, int]:
    workspace_id, _, generation = name.partition("-")
    return workspace_id, int(generation) if generation.isdecimal() else 0


def marker_key(host: str, chain: str = "") -> str:
    return f"{OPEN_PREFIX}{host}/{chain}"


def segments_prefix(host: str) -> str:
    return f"{SEGMENTS_PREFIX}{host}/"


def tag(chain: str) -> str:
    return chain[:_TAG_LENGTH]


def stamp_of(segment_key: str) -> int:
    stamp = segment_key.rpartition("/")[2].partition("-")[0]
    return int(stamp) if stamp.isdecimal() else 0


def tags_in(segment_key: str) -> list[str]:
    return segment_key.rpartition("/")[2].split(".")[1:]


def pack(host: str, stamp: int, lines: Mapping[str, list[bytes]]) -> Iterator[tuple[str, bytes]]:
    """Yield the key and body of each segment.

    `stamp` must grow from call to call, as segments are read in key order.
    """
    chains = sorted(lines)
    for first in range(0, len(chains), MAX_PARTS):
        parts, body = {}, bytearray()
        for chain in chains[first : first + MAX_PARTS]:
            member = gzip.compress(b"".join(lines[chain]), compresslevel=3, mtime=0)
            parts[chain] = (len(body), len(member))
            body += member
        name = ".".join([f"{stamp:013}-{first // MAX_PARTS}", *map(tag, parts)])
        yield segments_prefix(host) + name, SegmentIndex(parts=parts).model_dump_json().encode() + b"\n" + body


def locate(head: bytes) -> dict[str, range]:
    """Return the byte range of each chain's part, given the start of a segment. Raise ValueError if that is damaged."""
    line = head.partition(b"\n")[0]
    parts, start = SegmentIndex.model_validate_json(line).parts, len(line) + 1
    return {chain: range(start + offset, start + offset + length) for chain, (offset, length) in parts.items()}
