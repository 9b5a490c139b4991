"""`sandyard runs`: lists the team's running and ended workspaces."""

import json
import sys
from datetime import UTC, datetime, timedelta
from itertools import islice
from typing import Annotated, Any
from urllib.parse import quote, urlencode

import typer

from sandyard.cli.options import JsonOption, duration_option
from sandyard.cli.workspace.options import SdkStackOption, checked_id
from sandyard.client.errors import CliError
from sandyard.client.terminal import print_table

_PAGE = 100


def runs(
    metadata: Annotated[
        list[str] | None,
        typer.Option("--metadata", "-m", metavar="K=V", help="Only runs with this metadata. May be repeated."),
    ] = None,
    image: Annotated[str | None, typer.Option(metavar="IMAGE[:VERSION]", help="Only runs of this image.")] = None,
    parent: Annotated[str | None, typer.Option(metavar="ID", help="Only this run's forks.")] = None,
    state: Annotated[str | None, typer.Option(help="Any of running, paused and ended, with commas between.")] = None,
    end_reason: Annotated[
        str | None, typer.Option(help="Any of killed, expired, failed and lost, with commas between.")
    ] = None,
    since: Annotated[str | None, typer.Option(help="Only runs started since then: 24h ago, or 2026-03-01.")] = None,
    until: Annotated[str | None, typer.Option(help="Only runs started before then.")] = None,
    limit: Annotated[int, typer.Option(min=0, help="The most to list. 0 lists all.")] = _PAGE,
    quiet: Annotated[bool, typer.Option("--quiet", "-q", help="Print only the ids.")] = False,
    as_json: JsonOption = False,
    stack: SdkStackOption = None,
) -> None:
    """List your team's runs, newest first: workspaces that are running or paused, or ended and still have a trace."""
    from sandyard.client.api import open_api

    query = {
        "metadata": _metadata_filter(metadata or []) or None,
        "image": image,
        "parent": parent and checked_id(parent),
        "state": state,
        "endReason": end_reason,
        "startedAfter": since and _moment("--since", since),
        "startedBefore": until and _moment("--until", until),
    }
    with open_api(stack) as api:
        found = list(islice(api.items("/runs", **query), limit + 1 if limit else None))
    if limit and len(found) > limit:
        found.pop()
        print(f"These are the newest {limit}. --limit 0 lists all.", file=sys.stderr)
    if as_json:
        print(json.dumps([run["sandboxID"] for run in found] if quiet else found, indent=2))
    elif quiet:
        print("".join(f"{run['sandboxID']}\n" for run in found), end="")
    else:
        headings = ["ID", "IMAGE", "STATE", "STARTED", "ENDED", "PARENT", "METADATA"]
        print_table(headings, list(map(_row, found)), if_empty="No runs.")


def _metadata_filter(pairs: list[str]) -> str:
    if malformed := [pair for pair in pairs if "=" not in pair[1:]]:
        raise CliError(f"--metadata takes NAME=VALUE, not {malformed[0]!r}")
    return urlencode([(quote(name), quote(value)) for name, _, value in (pair.partition("=") for pair in pairs)])


def _moment(option: str, text: str) -> str:
    """Return the time that an option names, as a date, which is in UTC unless it says otherwise, or as an age."""
    try:
        moment = datetime.fromisoformat(text)
    except ValueError:
        now = datetime.now(UTC)
        moment = now - timedelta(seconds=min(duration_option(option, text), now.timestamp()))
    return moment.replace(tzinfo=moment.tzinfo or UTC).isoformat()


def _row(run: dict[str, Any]) -> list[str]:
    started, ended = (f"{time[:19]}Z" if time else "" for time in (run["startedAt"], run["endedAt"]))
    labels = " ".join(f"{name}={value}" for name, value in run["metadata"].items())
    return [
        run["sandboxID"],
        run["image"],
        run["endReason"] or run["state"],
        started,
        ended,
        run["parentID"] or "",
        labels,
    ]
