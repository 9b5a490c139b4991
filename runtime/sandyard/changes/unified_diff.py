"""Writes one file's change in the format of `git diff`."""

import re
import stat
from collections.abc import Iterator
from difflib import Match, SequenceMatcher
from itertools import accumulate
from typing import NamedTuple

_CONTEXT = 3
# How many pairs of lines the search for common lines may try in one file, which takes about a second.
_MAX_STEPS = 5_000_000
_LINE = re.compile(r"[^\n]*\n|[^\n]+")
# With the other spellings that git refuses, for the sake of Windows and macOS.
_GIT_FOLDER = re.compile(rb"(^|[/\\])(\.git|git~1)[ .]*(\Z|[/\\:])", re.IGNORECASE)
_NEEDS_ESCAPE = re.compile(rb"[^ !#-\[\]-~]")


class Version(NamedTuple):
    """A file or a symbolic link, on one side of a diff."""

    path: bytes
    mode: int
    text: str

    @property
    def git_mode(self) -> str:
        return "120000" if stat.S_ISLNK(self.mode) else "100755" if self.mode & stat.S_IXUSR else "100644"


def is_in_git_folder(path: bytes) -> bool:
    """Return whether `git apply` would refuse a whole patch for naming this path."""
    return _GIT_FOLDER.search(path) is not None


def unified_diff(old: Version | None, new: Version | None) -> str | None:
    """Return the diff between two versions of a file, or None if they are the same to git."""
    first, second = old or new, new or old
    assert first
    assert second
    old_name, new_name = _quoted(b"a/" + first.path), _quoted(b"b/" + second.path)
    lines = []
    if not old or not new:
        lines += [f"{'deleted' if old else 'new'} file mode {first.git_mode}\n"]
    if first.git_mode != second.git_mode:
        lines += [f"old mode {first.git_mode}\n", f"new mode {second.git_mode}\n"]
    if first.path != second.path:
        lines += [f"rename from {_quoted(first.path)}\n", f"rename to {_quoted(second.path)}\n"]
    if hunks := list(_hunks(_LINE.findall(old.text if old else ""), _LINE.findall(new.text if new else ""))):
        lines += [f"--- {old_name if old else '/dev/null'}\n", f"+++ {new_name if new else '/dev/null'}\n", *hunks]
    return "".join([f"diff --git {old_name} {new_name}\n", *lines]) if lines else None


def _quoted(path: bytes) -> str:
    escaped = _NEEDS_ESCAPE.sub(lambda match: b"\\%03o" % ord(match[0]), path).decode()
    return f'"{escaped}"' if " " in escaped or "\\" in escaped else escaped


def _hunks(old: list[str], new: list[str]) -> Iterator[str]:
    for group in _BoundedMatcher(old, new).get_grouped_opcodes(_CONTEXT):
        yield f"@@ -{_range(group[0][1], group[-1][2])} +{_range(group[0][3], group[-1][4])} @@\n"
        for kind, old_start, old_end, new_start, new_end in group:
            yield from _marked(" " if kind == "equal" else "-", old[old_start:old_end])
            if kind != "equal":
                yield from _marked("+", new[new_start:new_end])


def _range(start: int, end: int) -> str:
    return f"{end}" if end - start == 1 else f"{start + (end > start)},{end - start}"


def _marked(mark: str, lines: list[str]) -> Iterator[str]:
    return (mark + line + ("" if line.endswith("\n") else "\n\\ No newline at end of file\n") for line in lines)


class _BoundedMatcher(SequenceMatcher[str]):
    """difflib's matcher, which can take cubic time, with a limit. Past that the diff is still right, only longer."""

    def __init__(self, old: list[str], new: list[str]) -> None:
        super().__init__(None, old, new)
        self._old, self._new = old, new
        places: dict[str, list[int]] = vars(self)["b2j"]
        self._steps_before = [0, *accumulate(1 + len(places.get(line, ())) for line in old)]
        self._steps_left = _MAX_STEPS

    def find_longest_match(self, alo: int = 0, ahi: int | None = None, blo: int = 0, bhi: int | None = None) -> Match:
        """Return the lines that both ranges begin or end with, or else their longest match if there is time."""
        assert ahi is not None
        assert bhi is not None
        most = min(ahi - alo, bhi - blo)
        if size := next((n for n in range(most) if self._old[alo + n] != self._new[blo + n]), most):
            return Match(alo, blo, size)
        if size := next((n for n in range(most) if self._old[ahi - 1 - n] != self._new[bhi - 1 - n]), most):
            return Match(ahi - size, bhi - size, size)
        self._steps_left -= self._steps_before[ahi] - self._steps_before[alo]
        return super().find_longest_match(alo, ahi, blo, bhi) if self._steps_left >= 0 else Match(alo, blo, 0)
