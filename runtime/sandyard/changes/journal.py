"""Reads ext4's journal, as Linux does when it mounts a disk after a power cut.

A checkpoint is taken while its filesystem is mounted, so its latest changes are often in the journal alone.
"""

import struct
from collections.abc import Callable, Iterator
from itertools import chain
from typing import NamedTuple

from sandyard.changes.errors import DamagedError
from sandyard.store.snapshots.format import BLOCK

MAGIC = bytes.fromhex("c03b3998")

_DESCRIPTOR, _COMMIT, _REVOCATION = 1, 2, 5
_REVOKES, _64_BIT, _CHECKSUM_2, _CHECKSUM_3 = 0x1, 0x2, 0x8, 0x10
_ESCAPED, _SAME_UUID, _LAST_TAG = 0x1, 0x2, 0x8
_HEADER = struct.Struct(">4sII")  # the magic, the kind of block, and its transaction's number
_MAX_REVOKED = 2_000_000


class Copy(NamedTuple):
    """Where in the journal a block's latest content is."""

    position: int
    is_escaped: bool  # the content begins with `MAGIC`, which the copy has as zeros


def committed_copies(read: Callable[[int], bytes], length: int) -> dict[int, Copy]:
    """Return the copies that replace blocks of the disk, by block. `read` gives one of the journal's blocks."""
    superblock = read(0)
    size, first, sequence, start, features = struct.unpack_from(">4I8xI", superblock, 16)
    if not start:
        return {}
    if not superblock.startswith(MAGIC) or not 0 < first <= start < size <= length:
        raise DamagedError("its journal's superblock is impossible")
    if features & ~(_REVOKES | _64_BIT | _CHECKSUM_2 | _CHECKSUM_3):
        raise DamagedError(f"its journal has the features {features:#x}, which are not those of a workspace's disk")

    copies: dict[int, Copy] = {}
    written: dict[int, Copy] = {}
    revoked: list[int] = []
    positions = chain(range(start, size), range(first, start))  # once round the ring
    for position in positions:
        block = read(position)
        magic, kind, transaction = _HEADER.unpack_from(block)
        if magic != MAGIC or transaction != sequence or kind not in (_DESCRIPTOR, _COMMIT, _REVOCATION):
            break
        if kind == _DESCRIPTOR:
            tags = zip(_tags(block, features), positions, strict=False)
            written |= {target: Copy(copy, is_escaped) for (target, is_escaped), copy in tags}
        elif kind == _REVOCATION:
            revoked += _revoked(block, features)
            if len(revoked) > _MAX_REVOKED:
                raise DamagedError("its journal revokes too many blocks")
        else:
            copies |= written
            for target in revoked:  # it was freed, and may have a file's data by now
                copies.pop(target, None)
            written, revoked, sequence = {}, [], (sequence + 1) % 2**32
    return copies


def _tags(descriptor: bytes, features: int) -> Iterator[tuple[int, bool]]:
    """Yield the block that each of the following copies replaces, and whether the copy is escaped."""
    is_wide = bool(features & _64_BIT)
    size = 16 if features & _CHECKSUM_3 else 8 + 4 * is_wide + 2 * bool(features & _CHECKSUM_2)
    offset, end = _HEADER.size, BLOCK - 4 * bool(features & (_CHECKSUM_2 | _CHECKSUM_3))
    while offset + size <= end:
        low, flags = struct.unpack_from(">I2xH", descriptor, offset)
        high = int.from_bytes(descriptor[offset + 8 : offset + 12]) if is_wide else 0
        yield high << 32 | low, bool(flags & _ESCAPED)
        if flags & _LAST_TAG:
            return
        offset += size if flags & _SAME_UUID else size + 16


def _revoked(block: bytes, features: int) -> list[int]:
    size, end = 8 if features & _64_BIT else 4, min(int.from_bytes(block[12:16]), BLOCK)
    return [int.from_bytes(block[offset : offset + size]) for offset in range(16, end - size + 1, size)]
