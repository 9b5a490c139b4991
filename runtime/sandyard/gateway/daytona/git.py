"""Handlers for the git calls that work on one repository's files, commits and branches."""

import re
from typing import Annotated, Any, Literal

from pydantic import Field

from sandyard.gateway.daytona.call import Call, Path, Text
from sandyard.gateway.daytona.files import AtPath
from sandyard.gateway.daytona.git_command import git

# A branch, a remote, a commit or a URL. With a leading dash, git would read it as an option.
Name = Annotated[str, Field(pattern=r"^[^-\x00][^\x00]*$", max_length=4096)]
PERSON_VARIABLES = ("GIT_AUTHOR_NAME", "GIT_AUTHOR_EMAIL", "GIT_COMMITTER_NAME", "GIT_COMMITTER_EMAIL")

_STATUSES = {"?": "Untracked", "M": "Modified", "T": "Modified", "A": "Added", "D": "Deleted", "R": "Renamed"}
_STATUSES |= {"C": "Copied", "U": "Updated but unmerged"}
# How many fields come before the path, in each kind of line of `git status --porcelain=v2`.
_FIELDS_BEFORE_PATH = {"?": 1, "1": 8, "2": 9, "u": 10}


class _Init(AtPath):
    bare: bool | None = None
    initial_branch: Name | None = None


class _Add(AtPath):
    files: list[Path] = Field(min_length=1)


class _Commit(AtPath):
    message: Text
    author: Text
    email: Text
    allow_empty: bool | None = None


class _Branch(AtPath):
    name: Name


class _Checkout(AtPath):
    branch: Name


class _Reset(AtPath):
    mode: Literal["soft", "mixed", "hard", "merge", "keep"] | None = None
    target: Name | None = None
    files: list[Path] | None = None


class _Restore(_Add):
    staged: bool | None = None
    worktree: bool | None = None
    source: Name | None = None


def flags(**options: str | int | bool | None) -> list[str]:
    """Return git's long options for those that are set: `a_b=True` is `--a-b`, and `a="b"` is `--a=b`."""
    named = {f"--{name.replace('_', '-')}": value for name, value in options.items() if value}
    return [name if value is True else f"{name}={value}" for name, value in named.items()]


async def init(call: Call) -> None:
    body = await call.body(_Init)
    options = flags(bare=body.bare, initial_branch=body.initial_branch)
    await git(call, None, "init", *options, await call.as_argument(body.path))


async def add(call: Call) -> None:
    body = await call.body(_Add)
    await git(call, body.path, "add", "--", *body.files)


async def commit(call: Call) -> dict[str, str]:
    body = await call.body(_Commit)
    env = {name: body.email if name.endswith("EMAIL") else body.author for name in PERSON_VARIABLES}
    await git(call, body.path, "commit", *flags(allow_empty=body.allow_empty), f"--message={body.message}", env=env)
    return {"hash": (await git(call, body.path, "rev-parse", "HEAD")).strip()}


async def reset(call: Call) -> None:
    body = await call.body(_Reset)
    mode = [f"--{body.mode}"] if body.mode else []
    await git(call, body.path, "reset", *mode, *filter(None, [body.target]), "--", *body.files or [])


async def restore(call: Call) -> None:
    body = await call.body(_Restore)
    options = flags(staged=body.staged, worktree=body.worktree, source=body.source)
    await git(call, body.path, "restore", *options, "--", *body.files)


async def list_branches(call: Call) -> dict[str, Any]:
    listed = await git(
        call, call.query(AtPath).path, "for-each-ref", "--format=%(HEAD)%(refname:strip=2)", "refs/heads"
    )
    lines = listed.splitlines()
    return {"branches": [line[1:] for line in lines], "current": next((b[1:] for b in lines if b[:1] == "*"), None)}


async def create_branch(call: Call) -> None:
    """Create a branch and, as Daytona does, check it out."""
    body = await call.body(_Branch)
    await git(call, body.path, "checkout", "-b", body.name)


async def delete_branch(call: Call) -> None:
    body = await call.body(_Branch)
    await git(call, body.path, "branch", "-D", body.name)


async def checkout(call: Call) -> None:
    body = await call.body(_Checkout)
    await git(call, body.path, "checkout", body.branch, "--")


async def status(call: Call) -> dict[str, Any]:
    printed = await git(call, call.query(AtPath).path, "status", "--porcelain=v2", "--branch", "-z", "-uall")
    headers: dict[str, str] = {}
    changed = []
    lines = iter(printed.split("\0"))
    for line in lines:
        if line.startswith("# "):
            name, _, value = line[2:].partition(" ")
            headers[name] = value
        elif count := _FIELDS_BEFORE_PATH.get(line[:1]):
            codes = {"?": "??", "u": "UU"}.get(line[0], line[2:4].ljust(2))
            staging, worktree = (_STATUSES.get(code, "Unmodified") for code in codes)
            earlier_name = next(lines, "") if line[0] == "2" else ""
            path = line.split(" ", count)[-1]
            changed.append({"name": path, "staging": staging, "worktree": worktree, "extra": earlier_name})
    counts = re.fullmatch(r"\+([0-9]{1,12}) -([0-9]{1,12})", headers.get("branch.ab", ""))
    is_detached = headers.get("branch.head") == "(detached)"
    return {
        "currentBranch": "" if is_detached else headers.get("branch.head", ""),
        "detached": is_detached,
        "upstream": headers.get("branch.upstream"),
        "branchPublished": counts is not None,
        "ahead": int(counts[1]) if counts else 0,
        "behind": int(counts[2]) if counts else 0,
        "fileStatus": changed,
    }
