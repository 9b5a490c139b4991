"""Maps an image's blocks to its files, and its files to their folders, neither of which ext4 records.

With that, a comparison goes straight from the blocks that differ to the files that have them, whatever their times say.
"""

import stat
from array import array
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator
from concurrent.futures import Executor
from functools import partial
from itertools import pairwise

from sandyard.changes.errors import DamagedError
from sandyard.changes.ext4 import ROOT, Filesystem, Inode, Layout
from sandyard.changes.spans import Span, Spans

_LOW = 2**32 - 1


class ImageIndex:
    """An image's index, read from what `build_index` returned.

    That is little-endian 64-bit numbers: how many links there are; the sorted links, each an inode's number and then
    its folder's; the sorted spans of blocks, each its start and then its end; and each span's inode.
    """

    def __init__(self, stored: bytes) -> None:
        numbers = memoryview(stored).cast("Q")
        self._links, rest = numbers[1 : 1 + numbers[0]], numbers[1 + numbers[0] :]
        self._spans, self._owners = rest[: len(rest) // 2], rest[len(rest) // 2 :]

    def folders_of(self, inode: int) -> list[int]:
        """Return the folders that have a name for an inode. There are none if the image does not use it."""
        first, last = (bisect_left(self._links, number << 32) for number in (inode, inode + 1))
        return [link & _LOW for link in self._links[first:last]]

    def owners_of(self, blocks: Span) -> Iterable[int]:
        first = bisect_right(self._spans, blocks[0], key=lambda span: span & _LOW)
        return self._owners[first : bisect_left(self._spans, blocks[1] << 32)]


class Untouched:
    """The inodes that are surely as in the image on each of several disks, with all that lies below them."""

    def __init__(self, image: Filesystem, index: ImageIndex, others: list[Filesystem], pool: Executor) -> None:
        def is_edited(number: int) -> bool:
            return any(other.inode(number) != image.inode(number) for other in others)

        self._index = index
        blocks = Spans(span for other in others for span in other.differences(image))
        stored_there = [number for number in image.geometry.numbers_in(blocks) if index.folders_of(number)]
        found = {number for number, yes in zip(stored_there, pool.map(is_edited, stored_there), strict=True) if yes}
        found.update(owner for span in blocks for owner in index.owners_of(span))
        self._touched: set[int] = set()
        while found:
            self._touched |= found
            found = {folder for number in found for folder in index.folders_of(number)} - self._touched

    def __contains__(self, inode: object) -> bool:
        return isinstance(inode, int) and inode not in self._touched and bool(self._index.folders_of(inode))


def build_index(image: Filesystem, pool: Executor) -> bytes:
    """Read all of an image's folders and inodes, and return its index."""
    links, spans, seen = [], [], {ROOT}
    folders = [image.inode(ROOT)]
    while folders:
        level, folders = folders, []
        for folder, children in zip(level, pool.map(partial(_children, image), level), strict=True):
            for inode, layout in children:
                links.append(inode.number << 32 | folder.number)
                if inode.number in seen:
                    continue
                seen.add(inode.number)
                spans += [(start, end, inode.number) for start, end in _spans_of(layout)]
                if inode.kind == stat.S_IFDIR:
                    folders.append(inode)
    spans.sort()
    if any(first[1] > second[0] for first, second in pairwise(spans)) or (spans and spans[-1][1] > image.disk.blocks):
        raise DamagedError("the image's files overlap, or lie outside its disk")
    packed = [start << 32 | end for start, end, _ in spans]
    return array("Q", [len(links), *sorted(links), *packed, *(owner for _, _, owner in spans)]).tobytes()


def _children(image: Filesystem, folder: Inode) -> list[tuple[Inode, Layout]]:
    return [(inode, image.layout(inode)) for inode in map(image.inode, image.entries(folder).values())]


def _spans_of(layout: Layout) -> Iterator[Span]:
    yield from ((run.block, run.block + run.end - run.start) for run in layout.runs)
    yield from ((node, node + 1) for node in layout.nodes)
