"""Reads an ext4 filesystem's inodes, folders and files. It trusts nothing on the disk, and bounds its work."""

import stat
import struct
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from functools import lru_cache
from operator import attrgetter
from typing import NamedTuple

from sandyard.changes import journal
from sandyard.changes.errors import DamagedError, TooLargeError
from sandyard.changes.spans import Span, Spans
from sandyard.changes.stored_disk import StoredDisk
from sandyard.store.snapshots.format import BLOCK

ROOT = 2
# Of folders' entries and files' extents, which bounds the memory that one filesystem can make a comparison use.
MAX_RECORDS = 5_000_000

_MAGIC, _EXTENTS_MAGIC = 0xEF53, 0xF30A
_NEEDS_RECOVERY, _META_GROUPS, _64_BIT = 0x4, 0x10, 0x80
# With those: types in entries, extents, multi-mount protection, flexible groups, attributes in inodes, a checksum seed,
# large folders and case folding. Inline data and encryption are not read.
_KNOWN_FEATURES = (
    _NEEDS_RECOVERY | _META_GROUPS | _64_BIT | 0x2 | 0x40 | 0x100 | 0x200 | 0x400 | 0x2000 | 0x4000 | 0x20000
)
_MAX_GROUPS = 2**16
_CACHED_BLOCKS = 4096
_USES_EXTENTS = 0x80000
_LONGEST_EXTENT, _DEEPEST_TREE = 32768, 5
_DIRECT_BLOCKS, _POINTERS_PER_BLOCK = 12, BLOCK // 4

_INODE = struct.Struct("<HHI16xH6xI4x60sI4xI8xHH")
_ENTRY = struct.Struct("<IHB")


class Inode(NamedTuple):
    """What an inode says of a file, apart from its times, its count of links and its extended attributes."""

    number: int
    generation: int  # tells apart files that had the same number
    mode: int
    uid: int
    gid: int
    size: int
    uses_extents: bool
    map: bytes  # the root of its extent tree or its list of blocks; or a short link's target, or a device's number

    @property
    def kind(self) -> int:
        return stat.S_IFMT(self.mode)

    @property
    def has_blocks(self) -> bool:
        return self.kind in (stat.S_IFREG, stat.S_IFDIR) or (self.kind == stat.S_IFLNK and self.size >= len(self.map))


class Run(NamedTuple):
    """Blocks that are neighbours both in a file and on the disk."""

    start: int  # in the file
    end: int
    block: int  # the first one's place on the disk


class Layout(NamedTuple):
    """Where a file is on the disk."""

    runs: list[Run]  # in order. What lies between them is zeros.
    nodes: list[int]  # the blocks that list the runs

    def block_at(self, position: int) -> int | None:
        """Return where on the disk one of the file's blocks is, or None if it is a hole."""
        following = bisect_right(self.runs, position, key=attrgetter("end"))
        run = self.runs[following] if following < len(self.runs) else None
        return run.block + position - run.start if run and run.start <= position else None


class Geometry(NamedTuple):
    """Where a filesystem's inodes are."""

    inode_size: int
    inodes_per_group: int
    tables: list[int]  # the first block of each group's inode table

    def numbers_in(self, blocks: Spans) -> Iterator[int]:
        """Yield the numbers of the inodes that are stored in these blocks."""
        per_block = BLOCK // self.inode_size
        for group, table in enumerate(self.tables):
            for start, end in blocks.within(table, table + self.inodes_per_group // per_block):
                first = group * self.inodes_per_group + (start - table) * per_block + 1
                yield from range(first, first + (end - start) * per_block)


class Filesystem:
    """The ext4 filesystem on a disk, as it is once its journal has been replayed. Safe to share between threads."""

    def __init__(self, disk: StoredDisk) -> None:
        self.disk = disk
        self._records = 0
        self._inode_block = lru_cache(_CACHED_BLOCKS)(self.blocks)
        self._journaled: dict[int, tuple[int, bool]] = {}
        self.journaled = Spans([])  # the blocks whose content is in the journal
        self.geometry = self._read_geometry()
        features, journal_inode = struct.unpack_from("<I124xI", self.blocks(0), 1024 + 0x60)
        if features & _NEEDS_RECOVERY:
            self._replay(self.layout(self.inode(journal_inode)))
            self.geometry = self._read_geometry()
            self._inode_block.cache_clear()

    def blocks(self, first: int, count: int = 1) -> bytes:
        parts, reached = [], first
        for start, end in self.journaled.within(first, first + count):
            parts.append(self.disk.read(reached, start - reached))
            for copy, is_escaped in map(self._journaled.__getitem__, range(start, end)):
                parts.append(journal.MAGIC + self.disk.read(copy)[4:] if is_escaped else self.disk.read(copy))
            reached = end
        return b"".join([*parts, self.disk.read(reached, first + count - reached)])

    def inode(self, number: int) -> Inode:
        size, per_group, tables = self.geometry
        group, place = divmod(number - 1, per_group)
        if not 0 <= group < len(tables):
            raise DamagedError(f"it has no inode {number}")
        block, offset = divmod(place * size, BLOCK)
        mode, uid, length, gid, flags, root, generation, length_high, uid_high, gid_high = _INODE.unpack_from(
            self._inode_block(tables[group] + block), offset
        )
        owner = uid_high << 16 | uid, gid_high << 16 | gid
        return Inode(number, generation, mode, *owner, length_high << 32 | length, bool(flags & _USES_EXTENTS), root)

    def layout(self, inode: Inode) -> Layout:
        layout = Layout([], [])
        if inode.has_blocks and inode.uses_extents:
            self._read_extents(inode.map, _DEEPEST_TREE, layout)
        elif inode.has_blocks:
            pointers, start = struct.unpack("<15I", inode.map), _DIRECT_BLOCKS
            self._read_pointers(pointers[:start], 0, 0, layout)
            for depth, pointer in enumerate(pointers[_DIRECT_BLOCKS:], 1):
                self._read_pointers([pointer], start, depth, layout)
                start += _POINTERS_PER_BLOCK**depth
        return layout

    def entries(self, folder: Inode) -> dict[bytes, int]:
        """Return the numbers of a folder's inodes, by name. A large folder's hash tree looks like empty entries."""
        found: dict[bytes, int] = {}
        for run in self.layout(folder).runs:
            for position in range(run.start, min(run.end, folder.size // BLOCK)):
                listed = list(_entries_in(self.blocks(run.block + position - run.start), folder))
                expected = len(found) + len(listed)
                found.update(listed)
                if len(found) < expected:
                    raise DamagedError(f"the folder with inode {folder.number} has a name twice")
                self._count(1 + len(listed))
        return found

    def content(self, inode: Inode) -> bytes:
        """Return a file's bytes or a link's target. The caller must have checked the size."""
        if not inode.has_blocks:
            return inode.map[: inode.size]
        data, last = bytearray(inode.size + BLOCK), -(-inode.size // BLOCK)
        for start, end, block in self.layout(inode).runs:
            if start < last:
                data[start * BLOCK : min(end, last) * BLOCK] = self.blocks(block, min(end, last) - start)
        return bytes(data[: inode.size])

    def differences(self, other: "Filesystem") -> list[Span]:
        """Return the blocks in which two filesystems may differ. Elsewhere they are equal."""
        return [*self.disk.differences(other.disk), *self.journaled, *other.journaled]

    def _read_geometry(self) -> Geometry:
        superblock = self.blocks(0)[1024:2048]
        inodes, block_shift, blocks_per_group, per_group, magic = struct.unpack_from("<I20xI4xI4xI12xH", superblock)
        size, features, descriptor_size, first_meta = struct.unpack_from("<H6xI154xH4xI", superblock, 0x58)
        if magic != _MAGIC or block_shift != 2 or features & ~_KNOWN_FEATURES:
            raise DamagedError("its superblock is not that of a workspace's disk")
        descriptor_size = descriptor_size if features & _64_BIT else 32
        has_sizes = size in (128, 256, 512, 1024) and descriptor_size in (32, 64)
        if not has_sizes or not per_group or per_group * size % BLOCK or inodes // per_group > _MAX_GROUPS:
            raise DamagedError("its superblock has impossible sizes")

        tables, per_block = [], BLOCK // descriptor_size
        for group in range(0, inodes // per_group, per_block):
            if features & _META_GROUPS and group >= first_meta * per_block:
                block = self.blocks(group * blocks_per_group + (group == 0))  # no later such group has a superblock
            else:
                block = self.blocks(1 + group // per_block)
            for offset in range(0, BLOCK, descriptor_size):
                high = block[offset + 0x28 : offset + 0x2C] if descriptor_size == 64 else b""
                tables.append(int.from_bytes(block[offset + 8 : offset + 12] + high, "little"))
        return Geometry(size, per_group, tables[: inodes // per_group])

    def _replay(self, layout: Layout) -> None:
        def place(position: int) -> int:
            if (block := layout.block_at(position)) is None:
                raise DamagedError("its journal has a hole")
            return block

        length = min(layout.runs[-1].end if layout.runs else 0, MAX_RECORDS)
        copies = journal.committed_copies(lambda position: self.disk.read(place(position)), length)
        self._journaled = {block: (place(copy.position), copy.is_escaped) for block, copy in copies.items()}
        self.journaled = Spans((block, block + 1) for block in copies)

    def _read_extents(self, node: bytes, deepest: int, layout: Layout) -> None:
        magic, count, _, depth = struct.unpack_from("<4H", node)
        records = node[12 : 12 + 12 * count]
        if magic != _EXTENTS_MAGIC or depth > deepest or len(records) < 12 * count:
            raise DamagedError("a file's extent tree is impossible")
        self._count(count)
        if depth:
            for low, high in struct.iter_unpack("<4xIH2x", records):
                layout.nodes.append(high << 32 | low)
                self._read_extents(self.blocks(layout.nodes[-1]), depth - 1, layout)
            return
        for start, length, high, low in struct.iter_unpack("<IHHI", records):
            if not length or (layout.runs and start < layout.runs[-1].end):
                raise DamagedError("a file's extents are empty or out of order")
            if length <= _LONGEST_EXTENT:  # a larger number marks space that is only reserved, and reads as zeros
                layout.runs.append(Run(start, start + length, high << 32 | low))

    def _read_pointers(self, pointers: Sequence[int], start: int, depth: int, layout: Layout) -> None:
        """Read the list of blocks that a file without extents has, as after `chattr -e`."""
        self._count(len(pointers))
        for number, block in enumerate(pointers):
            position = start + number * _POINTERS_PER_BLOCK**depth
            if block and depth:
                layout.nodes.append(block)
                below = struct.unpack(f"<{_POINTERS_PER_BLOCK}I", self.blocks(block))
                self._read_pointers(below, position, depth - 1, layout)
            elif block:
                layout.runs.append(Run(position, position + 1, block))

    def _count(self, records: int) -> None:
        self._records += records
        if self._records > MAX_RECORDS:
            raise TooLargeError(f"a disk has more than {MAX_RECORDS:,} names and extents to read")


def _entries_in(block: bytes, folder: Inode) -> Iterator[tuple[bytes, int]]:
    offset = 0
    while offset <= BLOCK - 8:
        number, length, name_length = _ENTRY.unpack_from(block, offset)
        name = block[offset + 8 : offset + 8 + name_length]
        is_bad_name = number and (not name or b"/" in name or b"\0" in name)
        if is_bad_name or not 8 + name_length <= length <= BLOCK - offset:
            raise DamagedError(f"the folder with inode {folder.number} has an impossible entry")
        if number and name not in (b".", b".."):
            yield name, number
        offset += length
