"""Lets a shell run a script that is longer than the 128 KiB that Linux allows for one argument."""

import posixpath
from collections.abc import Sequence

from sandyard.spec.units import KIB

MAX_ARGUMENT = 128 * KIB - 1  # bytes
_PIECE = MAX_ARGUMENT // 4  # characters, which take up to four bytes each
_SHELLS = ("sh", "ash", "bash", "dash", "zsh")


def in_pieces(text: str) -> list[str]:
    """Cut text into pieces, of which each fits in one argument."""
    return [text[start : start + _PIECE] for start in range(0, len(text), _PIECE)]


def split_long_script(argv: Sequence[str]) -> Sequence[str]:
    """Return a `SHELL ... -c SCRIPT` that Linux would refuse as one that joins the script from several arguments.

    Any other command is returned as it is.
    """
    shell, script = argv[0], argv[-1]
    is_script = posixpath.basename(shell) in _SHELLS and list(argv[-2:-1]) == ["-c"]
    if not is_script or len(script.encode()) <= MAX_ARGUMENT:
        return argv
    pieces = in_pieces(script)
    joined = "".join(f"${{{number}}}" for number in range(1, len(pieces) + 1))
    # `set --` leaves the script with no arguments, as it would have had.
    return [*argv[:-1], f'eval "set --; {joined}"', shell, *pieces]
