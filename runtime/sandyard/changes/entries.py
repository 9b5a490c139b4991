"""Describes each difference for the API, with a diff where it may have one, and with secrets masked."""

import base64
import json
import stat
from collections.abc import Iterator
from concurrent.futures import Executor
from typing import NamedTuple

from sandyard.changes.errors import DamagedError
from sandyard.changes.ext4 import Filesystem, Inode
from sandyard.changes.trees import MAX_PATH, Difference
from sandyard.changes.unified_diff import Version, is_in_git_folder, unified_diff
from sandyard.spec.units import KIB, MIB
from sandyard.store.changes import Change, Comparison, FileState, FileType, Omission
from sandyard.store.traces import shapes
from sandyard.store.traces.masking import Masker
from sandyard.store.traces.secrets import CheckpointSecrets

MAX_FILE_BYTES = 4 * MIB
MAX_DIFF_BYTES = 300 * KIB  # as JSON, so that any entry fits a page
MAX_TOTAL_BYTES = 256 * MIB

_READ_AT_ONCE = 32
_TYPES: dict[int, FileType] = {
    stat.S_IFREG: "file",
    stat.S_IFDIR: "directory",
    stat.S_IFLNK: "symlink",
    stat.S_IFIFO: "fifo",
    stat.S_IFSOCK: "socket",
    stat.S_IFCHR: "device",
    stat.S_IFBLK: "device",
}


class _Read(NamedTuple):
    """A difference, with the bytes that its entry needs from each disk."""

    difference: Difference
    omitted: Omission | None
    old: bytes
    new: bytes


class Entries:
    """Turns one comparison's differences into entries. `secrets` are those of both of its checkpoints."""

    def __init__(
        self, before: Filesystem, after: Filesystem, comparison: Comparison, secrets: list[CheckpointSecrets]
    ) -> None:
        self._before, self._after = before, after
        self._comparison = comparison
        self._masker = Masker({value: name for each in secrets for value, name in each.values})
        self._can_mask = all(each.is_complete for each in secrets)
        self._bytes_left = MAX_TOTAL_BYTES

    def describe(self, differences: list[Difference], pool: Executor) -> Iterator[Change]:
        for start in range(0, len(differences), _READ_AT_ONCE):
            batch = differences[start : start + _READ_AT_ONCE]
            yield from map(self._entry, pool.map(self._read, batch, [self._why_omitted(each) for each in batch]))

    def _why_omitted(self, difference: Difference) -> Omission | None:
        """Return why a file is not to be read for a diff, or else count its size against the total."""
        if not _is_file_or_link(difference):
            return None
        paths = [difference.path, difference.old_path or difference.path]
        sizes = [inode.size for inode in (difference.before, difference.after) if inode]
        if not self._comparison.with_diffs:
            return "not_requested"
        if any(is_in_git_folder(self._relative(path)) for path in paths):
            return "git"
        if difference.has_same_content:
            return None
        if not self._can_mask or any(shapes.is_secret_file(path.decode(errors="replace")) for path in paths):
            return "secret"
        if max(sizes) > MAX_FILE_BYTES:
            return "too_large"
        if sum(sizes) > self._bytes_left:
            return "total_size"
        self._bytes_left -= sum(sizes)
        return None

    def _read(self, difference: Difference, omitted: Omission | None) -> _Read:
        def content(filesystem: Filesystem, inode: Inode | None) -> bytes:
            if inode and inode.kind == stat.S_IFLNK:
                if inode.size > MAX_PATH:
                    raise DamagedError(f"the link with inode {inode.number} is too long")
                return filesystem.content(inode)
            is_needed = inode and inode.kind == stat.S_IFREG and not (omitted or difference.has_same_content)
            return filesystem.content(inode) if inode and is_needed else b""

        old, new = content(self._before, difference.before), content(self._after, difference.after)
        return _Read(difference, omitted, old, new)

    def _entry(self, read: _Read) -> Change:
        difference, omitted, diff, is_masked = read.difference, read.omitted, None, False
        if not omitted and not (_is_text(read.old) and _is_text(read.new)):
            omitted = "binary"
        if not omitted and _is_file_or_link(difference):
            self._after.disk.disks.check_time()
            diff, is_masked = self._masked_diff(read)
            if len(json.dumps(diff)) > MAX_DIFF_BYTES:
                omitted, diff, is_masked = "too_large", None, False
        path, old_path = self._mask_name(difference.path), difference.old_path and self._mask_name(difference.old_path)
        before, after = self._state(difference.before, read.old), self._state(difference.after, read.new)
        return Change(
            path=_shown(path),
            path_base64=_base64_unless_text(path),
            status="renamed" if old_path else "added" if not before else "changed" if after else "removed",
            old_path=_shown(old_path) if old_path else None,
            old_path_base64=_base64_unless_text(old_path or b""),
            before=before,
            after=after,
            diff=diff,
            omitted=omitted,
            masked=is_masked or (path, old_path) != (difference.path, difference.old_path),
        )

    def _masked_diff(self, read: _Read) -> tuple[str | None, bool]:
        """Return a file's diff, and whether masking changed it. Whole files are masked, as a secret may span lines."""
        path, before, after, _, old_path = read.difference
        plain = [
            Version(self._relative(name), inode.mode, content.decode()) if inode else None
            for name, inode, content in ((old_path or path, before, read.old), (path, after, read.new))
        ]
        masked = [each and Version(self._mask_name(each.path), each.mode, self._mask(each.text)) for each in plain]
        diff = unified_diff(*masked)
        return diff, masked != plain and diff != unified_diff(*plain)

    def _state(self, inode: Inode | None, content: bytes) -> FileState | None:
        if inode is None:
            return None
        if inode.kind not in _TYPES:
            raise DamagedError(f"inode {inode.number} has a name, but no type")
        return FileState(
            type=_TYPES[inode.kind],
            mode=f"{stat.S_IMODE(inode.mode):04o}",
            uid=inode.uid,
            gid=inode.gid,
            size=0 if inode.kind == stat.S_IFDIR else inode.size,
            target=_shown(self._mask_name(content)) if inode.kind == stat.S_IFLNK else None,
        )

    def _mask(self, text: str) -> str:
        return self._masker.mask(text.encode()).decode(errors="replace")

    def _mask_name(self, name: bytes) -> bytes:
        return self._masker.mask(name)[:MAX_PATH]  # masks can be longer than what they hide

    def _relative(self, path: bytes) -> bytes:
        return path[len(self._comparison.path.encode().rstrip(b"/")) + 1 :]


def _is_file_or_link(difference: Difference) -> bool:
    inode = difference.before or difference.after
    return inode is not None and inode.kind in (stat.S_IFREG, stat.S_IFLNK)


def _is_text(data: bytes) -> bool:
    return b"\0" not in data and data.decode(errors="ignore").encode() == data


def _shown(name: bytes) -> str:
    return name.decode(errors="backslashreplace")


def _base64_unless_text(name: bytes) -> str | None:
    return None if _is_text(name) else base64.b64encode(name).decode()
