"""`sandyard diff`: the files that a workspace has changed."""

import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated, Any
from urllib.parse import quote

import typer

from sandyard.cli.workspace.options import SdkStackOption
from sandyard.client.terminal import printable

if TYPE_CHECKING:
    from sandyard.client.api import Api

_OMISSIONS = {
    "binary": "is not UTF-8 text",
    "too_large": "is too large",
    "total_size": "is past the limit for all diffs together",
    "secret": "may hold a secret",
    "git": "is in a .git folder",
}
_COLORS = {"+": "green", "-": "red", "@": "cyan"}


def diff(
    workspace_id: Annotated[str, typer.Argument(metavar="ID", help="A workspace's id, or a snapshot's.")],
    path: Annotated[str, typer.Argument(help="The folder to compare. The patch's paths are relative to it.")] = "/",
    since: Annotated[
        str, typer.Option(help="`image`, `start` (the checkpoint that it was created from), or a snapshot.")
    ] = "image",
    exclude: Annotated[
        list[str] | None, typer.Option(metavar="GLOB", help="Leave out files and folders of this name. Repeatable.")
    ] = None,
    names: Annotated[bool, typer.Option("--names", help="List each changed file and folder, with no diff.")] = False,
    stack: SdkStackOption = None,
) -> None:
    """Print what a workspace has changed on its disk, as a patch for `git apply`. It needs only an API key.

    Files that the patch leaves out or masks are named on standard error. In a terminal, control characters are escaped.
    """
    from sandyard.client.api import open_api

    query = {"path": path, "since": since, "exclude": ",".join(exclude or []) or None, "diff": not names}
    with open_api(stack) as api:
        for change in _changes(api, workspace_id, query):
            if names:
                origin = f"{change['oldPath']} -> " if change["oldPath"] else ""
                print(printable(f"{change['status']:8} {origin}{change['path']}"))
            else:
                _print_diff(change)


def _changes(api: "Api", workspace_id: str, query: dict[str, Any]) -> Iterator[dict[str, Any]]:
    token = None
    while True:
        page = api.get(f"/sandboxes/{quote(workspace_id, safe='')}/changes", **query, nextToken=token).json()
        yield from page["changes"]
        if not (token := page["nextToken"]):
            return


def _print_diff(change: dict[str, Any]) -> None:
    patch = change["diff"] or ""
    if sys.stdout.isatty():
        for line in patch.split("\n")[:-1]:
            text = "\t".join(map(printable, line.split("\t")))
            typer.secho(text, fg=_COLORS.get(line[:1]), bold=line.startswith("diff "))
    else:
        sys.stdout.buffer.write(patch.encode())  # exactly, whatever the locale and the system's line ends
    if reason := change["omitted"]:
        note = f"{change['status']}, but left out: it {_OMISSIONS.get(reason, reason)}"
        print(printable(f"{change['path']}: {note}"), file=sys.stderr)
    elif change["masked"]:
        print(printable(f"{change['path']}: a secret is masked, so the patch is not exact"), file=sys.stderr)
