"""Walks two filesystems side by side, and finds the files that differ. No file's times play any part."""

import re
import stat
from collections.abc import Container, Iterator, Sequence
from concurrent.futures import Executor
from fnmatch import translate
from itertools import pairwise
from typing import NamedTuple

from sandyard.changes.errors import ComparisonError, DamagedError, TooLargeError
from sandyard.changes.ext4 import ROOT, Filesystem, Inode
from sandyard.changes.spans import Spans
from sandyard.changes.unified_diff import is_in_git_folder
from sandyard.store.snapshots.format import BLOCK

MAX_CHANGES = 200_000
MAX_PATH = 4096

_BLOCKS_AT_ONCE = 256


class Difference(NamedTuple):
    """A file or folder on the earlier disk and on the later one. It is None on a disk that lacks it."""

    path: bytes
    before: Inode | None
    after: Inode | None
    has_same_content: bool = False
    old_path: bytes | None = None  # if it was renamed


class Trees:
    """Compares two filesystems. It skips the names that match `exclude`, and the inodes in `untouched`."""

    def __init__(
        self, before: Filesystem, after: Filesystem, untouched: Container[int] = (), exclude: Sequence[str] = ()
    ) -> None:
        self._before, self._after = before, after
        self._untouched = untouched
        self._excluded = re.compile("|".join(map(translate, exclude))) if exclude else None
        self._differing = Spans(before.differences(after))

    def differences(self, top: bytes, pool: Executor) -> list[Difference]:
        """Return what differs below the folder `top`, sorted by path."""
        folders = [Difference(top.rstrip(b"/"), _find_folder(self._before, top), _find_folder(self._after, top))]
        if not folders[0].before and not folders[0].after:
            raise ComparisonError("`path` is a folder on neither disk; symbolic links are not followed")
        found: list[Difference] = []
        seen: set[tuple[int, int]] = set()
        while folders:
            level, folders = folders, []
            for pair in (pair for pairs in pool.map(self._compare_folder, level) for pair in pairs):
                if _is_folder(pair.before or pair.after):
                    _note_once(pair, seen)
                    folders.append(pair)
                if not (pair.has_same_content and _attributes(pair.before) == _attributes(pair.after)):
                    found.append(pair)
                if len(found) > MAX_CHANGES:
                    raise TooLargeError(f"more than {MAX_CHANGES:,} files differ")
        return sorted(self._with_renames(found), key=lambda pair: (pair.path, pair.after is not None))

    def _compare_folder(self, folder: Difference) -> list[Difference]:
        """Return a folder's entries that may differ. One whose type has changed is removed, and then added."""
        old = self._before.entries(folder.before) if folder.before else {}
        new = self._after.entries(folder.after) if folder.after else {}
        pairs = []
        for name in sorted(old.keys() | new.keys()):
            if old.get(name) == new.get(name) and old[name] in self._untouched:
                continue
            if self._excluded and self._excluded.match(name.decode(errors="surrogateescape")):
                continue
            if len(path := folder.path + b"/" + name) > MAX_PATH:
                raise TooLargeError(f"a path is longer than {MAX_PATH} bytes")
            before = self._before.inode(old[name]) if name in old else None
            after = self._after.inode(new[name]) if name in new else None
            if before and after and before.kind == after.kind:
                pairs.append(Difference(path, before, after, self._has_same_content(before, after)))
            else:
                pairs += [Difference(path, before, None)] if before else []
                pairs += [Difference(path, None, after)] if after else []
        return pairs

    def _with_renames(self, found: list[Difference]) -> Iterator[Difference]:
        """Join each removed file to an added one that has the same inode."""
        removed: dict[object, list[Difference]] = {}
        for pair in found:
            if pair.before and not pair.after:
                removed.setdefault(_identity(pair.path, pair.before), []).append(pair)
        for pair in (pair for pair in found if pair.after):
            assert pair.after
            is_new_file = not pair.before and pair.after.kind in (stat.S_IFREG, stat.S_IFLNK)
            if is_new_file and (origins := removed.get(_identity(pair.path, pair.after))):
                old_path, before = origins.pop()[:2]
                assert before
                yield Difference(pair.path, before, pair.after, self._has_same_content(before, pair.after), old_path)
            else:
                yield pair
        yield from (pair for pairs in removed.values() for pair in pairs)

    def _has_same_content(self, before: Inode, after: Inode) -> bool:
        """Compare two files of one type, reading only the blocks that are not known to be equal."""
        if before.kind in (stat.S_IFDIR, stat.S_IFIFO, stat.S_IFSOCK):
            return True
        if before.size != after.size:
            return False
        if not before.has_blocks:
            length = before.size if before.kind == stat.S_IFLNK else None
            return before.map[:length] == after.map[:length]

        old, new, last = self._before.layout(before), self._after.layout(after), -(-before.size // BLOCK)
        edges = sorted({min(edge, last) for run in old.runs + new.runs for edge in (run.start, run.end)})
        for start, end in pairwise(edges):
            old_block, new_block = old.block_at(start), new.block_at(start)
            for offset, count in self._parts_to_read(old_block, new_block, end - start):
                length = min(count * BLOCK, before.size - (start + offset) * BLOCK)
                old_data = bytes(length) if old_block is None else self._before.blocks(old_block + offset, count)
                new_data = bytes(length) if new_block is None else self._after.blocks(new_block + offset, count)
                if old_data[:length] != new_data[:length]:
                    return False
        return True

    def _parts_to_read(self, old_block: int | None, new_block: int | None, count: int) -> Iterator[tuple[int, int]]:
        """Yield the offset and length, in blocks, of each part in which two runs may differ."""
        if old_block != new_block:
            spans = [(0, count)]
        elif old_block is None:
            spans = []
        else:
            spans = [(a - old_block, b - old_block) for a, b in self._differing.within(old_block, old_block + count)]
        for start, end in spans:
            yield from ((at, min(_BLOCKS_AT_ONCE, end - at)) for at in range(start, end, _BLOCKS_AT_ONCE))


def _find_folder(filesystem: Filesystem, path: bytes) -> Inode | None:
    inode = filesystem.inode(ROOT)
    if not _is_folder(inode):
        raise DamagedError("its root is not a folder")
    for name in filter(None, path.split(b"/")):
        number = filesystem.entries(inode).get(name)
        if number is None or not _is_folder(inode := filesystem.inode(number)):
            return None
    return inode


def _note_once(folder: Difference, seen: set[tuple[int, int]]) -> None:
    for side, inode in enumerate((folder.before, folder.after)):
        if inode and (side, inode.number) in seen:
            raise DamagedError(f"the folder with inode {inode.number} has two names")
        if inode:
            seen.add((side, inode.number))


def _is_folder(inode: Inode | None) -> bool:
    return inode is not None and inode.kind == stat.S_IFDIR


def _attributes(inode: Inode | None) -> object:
    return inode and (inode.mode, inode.uid, inode.gid)


def _identity(path: bytes, inode: Inode) -> object:
    return inode.number, inode.generation, inode.kind, is_in_git_folder(path)  # no patch can reach into `.git`
