"""Handlers that describe, search, change and remove files. `transfers` uploads and downloads them."""

import posixpath
import stat
from contextlib import suppress
from datetime import UTC, datetime
from typing import Annotated, Any

from pydantic import Field

from sandyard.gateway.daytona.call import BASH, Call, Path, Text
from sandyard.gateway.errors import RefusalError, invalid
from sandyard.gateway.operations import files
from sandyard.gateway.operations.collecting import MAX_COLLECTED, in_chunks
from sandyard.gateway.operations.entries import Entry
from sandyard.guest import protocol
from sandyard.guest.protocol import AgentError
from sandyard.spec.base import UserInput
from sandyard.spec.units import MIB

MAX_REPLACED_FILES = 1000
MAX_MATCHES = 100_000
# For each file with a match: its path, a NUL, its numbered lines and a NUL. BusyBox's grep has no --null.
_FIND_IN_FILES = r"""
grep -rlsIF -e "$2" -- "$1" | while IFS= read -r file; do
  printf '%s\0' "$file"; grep -nsIF -e "$2" -- "$file"; printf '\0'
done
"""

Mode = Annotated[str, Field(pattern=r"^(0o|0)?[0-7]{3,4}$")]
Account = Annotated[str, Field(pattern=r"^[^-:\x00][^:\x00]{0,255}$")]


class AtPath(UserInput):
    """A query that names one path."""

    path: Path


class _List(UserInput):
    path: Path = "."
    depth: int = Field(default=1, ge=1, le=1000)


class _MakeFolder(AtPath):
    mode: Mode = "755"


class _Delete(AtPath):
    recursive: bool = False


class _Move(UserInput):
    source: Path
    destination: Path


class _Permissions(AtPath):
    mode: Mode | None = None
    owner: Account | None = None
    group: Account | None = None


class _Search(AtPath):
    pattern: Text = Field(min_length=1, pattern=r"^[^\x00\n]*$")


class _Replace(UserInput):
    files: list[Path] = Field(max_length=MAX_REPLACED_FILES)
    pattern: str = Field(min_length=1)
    new_value: str = Field(alias="newValue")


async def home_dir(call: Call) -> dict[str, str]:
    return {"dir": (await call.stat("~")).path}


async def work_dir(call: Call) -> dict[str, str]:
    return {"dir": (await call.stat(".")).path}


async def describe(call: Call) -> dict[str, Any]:
    entry = await call.stat(call.query(AtPath).path)
    if entry.target and entry.target_mode:  # Daytona describes what a link points to
        entry = (await call.stat(entry.target)).model_copy(update={"path": entry.path})
    return _file_info(entry)


async def list_folder(call: Call) -> list[dict[str, Any]]:
    query = call.query(_List)
    return [_file_info(entry) for entry in await call.list_dir(query.path, query.depth)]


async def make_folder(call: Call) -> None:
    """Make a folder and its parents. One that exists is left as it is."""
    query = call.query(_MakeFolder)
    try:
        await files.make_dir(call.admitted, protocol.MakeDir(query.path, call.user))
    except AgentError as error:
        if error.code == "already_exists" and _is_folder(await call.stat(query.path)):
            return
        raise
    await _change(call, "chmod", query.mode.removeprefix("0o"), query.path)


async def delete(call: Call) -> None:
    query = call.query(_Delete)
    if stat.S_ISDIR((await call.stat(query.path)).mode) and not query.recursive:
        raise invalid(f"{query.path} is a directory: pass recursive=True to delete it")
    await files.remove(call.admitted, protocol.Remove(query.path, call.user))


async def move(call: Call) -> None:
    """Move a file or a folder. As in Daytona, it replaces nothing."""
    query = call.query(_Move)
    try:
        await call.stat(query.destination)
    except AgentError as error:
        if error.code != "not_found":
            raise
    else:
        raise RefusalError("already_exists", f"{query.destination} already exists")
    await files.move(call.admitted, protocol.Move(query.source, query.destination, call.user))


async def set_permissions(call: Call) -> None:
    query = call.query(_Permissions)
    await call.stat(query.path)
    if query.owner or query.group:  # first, since it clears the setuid bit
        await _change(call, "chown", (query.owner or "") + (f":{query.group}" if query.group else ""), query.path)
    if query.mode:
        await _change(call, "chmod", query.mode.removeprefix("0o"), query.path)


async def search_names(call: Call) -> dict[str, list[str]]:
    """Find the files and folders whose names match a glob. Folders that the user cannot read are left out."""
    query = call.query(_Search)
    await call.stat(query.path)
    found = await call.run(["find", "-H", await call.as_argument(query.path), "-name", query.pattern, "-print0"])
    _check_matches(found.text("stdout").count("\0"))
    return {"files": sorted(found.text("stdout").split("\0")[:-1])}


async def search_content(call: Call) -> list[dict[str, Any]]:
    """Find the lines of text files that contain a string."""
    query = call.query(_Search)
    await call.stat(query.path)
    argv = [BASH, "-c", _FIND_IN_FILES, "find-in-files", await call.as_argument(query.path), query.pattern]
    found = (await call.run(argv)).text("stdout")
    _check_matches(max(found.count("\n"), found.count("\0") // 2))
    fields = found.split("\0")
    return [
        {"file": file, "line": int(number), "content": content}
        for file, lines in zip(fields[::2], fields[1::2], strict=False)
        for number, _, content in (line.partition(":") for line in lines.split("\n"))
        if number.isdecimal() and len(number) < 20
    ]


async def replace(call: Call) -> list[dict[str, Any]]:
    """Replace a string in each file, and say how that went for each."""
    body, results = await call.body(_Replace), []
    old, new = body.pattern.encode(), body.new_value.encode()
    for path in body.files:
        result: dict[str, Any] = {"file": path, "success": True}
        try:
            content = await call.read(path)
            if len(content) + content.count(old) * (len(new) - len(old)) > MAX_COLLECTED:
                raise invalid(f"the file would have more than {MAX_COLLECTED // MIB} MiB")
            if old in content:
                request = protocol.WriteFile(path, call.user, (await call.stat(path)).metadata)
                await files.write(call.admitted, request, in_chunks(content.replace(old, new)))
        except (AgentError, RefusalError) as error:
            if error.code == "unavailable":
                raise
            result |= {"success": False, "error": str(error)}
        call.collector.release()
        results.append(result)
    return results


async def _change(call: Call, program: str, value: str, path: str) -> None:
    finished = await call.run([program, value, await call.as_argument(path)], env={"LC_ALL": "C"})
    if finished.exit.code:
        said = finished.text().strip()[-1000:]
        raise RefusalError("permission_denied" if "not permitted" in said else "invalid_argument", said)


def _check_matches(count: int) -> None:
    if count > MAX_MATCHES:
        raise invalid(f"there are more than {MAX_MATCHES} matches: search a smaller folder, or for more")


def _is_folder(entry: Entry) -> bool:
    return stat.S_ISDIR(entry.target_mode or entry.mode)


def _file_info(entry: Entry) -> dict[str, Any]:
    modified = datetime.fromtimestamp(0, UTC)
    with suppress(OverflowError, OSError, ValueError):  # a file may be dated beyond the year 9999
        modified = datetime.fromtimestamp(entry.modified_ns / 1e9, UTC)
    return {
        "name": posixpath.basename(entry.path) or "/",
        "path": entry.path,
        "isDir": _is_folder(entry),
        "size": entry.size,
        "mode": stat.filemode(entry.mode),
        "permissions": f"{stat.S_IMODE(entry.mode):04o}",
        "owner": entry.owner,
        "group": entry.group,
        "modTime": f"{modified:%Y-%m-%d %H:%M:%S.%f} +0000 UTC",
        "modifiedAt": modified.isoformat(),
    }
