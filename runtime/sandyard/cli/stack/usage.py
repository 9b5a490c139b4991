"""`sandyard usage`: adds up each team's running time and storage."""

import json
import time
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, Annotated, Any

import typer

from sandyard.cli.options import JsonOption, StackOption, duration_option
from sandyard.client.errors import CliError
from sandyard.client.stack import open_stack
from sandyard.client.terminal import print_table
from sandyard.spec.units import GIB

if TYPE_CHECKING:
    from sandyard.store.connect import Store

_PARALLEL = 16
_HEADINGS = [
    "TEAM",
    "WORKSPACE-HOURS",
    "RUNNING NOW",
    "PAUSED",
    "PAUSED GiB",
    "SNAPSHOTS",
    "SNAPSHOT GiB",
    "TEMPLATES",
    "STRANDED",
]


def usage_of(store: "Store", team: str, since: float, now: float) -> dict[str, Any]:
    """Return how long a team's workspaces ran between `since` and `now`, and what the team has stored now."""
    settings, workspaces = store.settings.current(), list(store.workspaces.of_team(team))
    periods = [(each.began, each.ended) for each in store.usage.ended_since(team, since)]
    running = [(each.running_since, now) for each in workspaces if each.is_live(now)]
    paused = [each for each in workspaces if each.state == "paused"]
    snapshots = [each for each in store.checkpoints.of_team(team, snapshots=True) if each.is_usable]
    templates = [each.id for each in store.templates.of_team(team)]
    images = [each.image for each in paused] + [each.image for each in snapshots] + templates
    return {
        "team": team,
        "removed": team not in settings.teams,
        "workspace_hours": sum(ended - max(began, since) for began, ended in periods + running) / 3600,
        "running": len(running) + sum(each.sleeps(now) for each in paused),
        "paused": sum(each.looks_paused(now) for each in paused),
        "paused_bytes": _stored_bytes(store, {each.source for each in paused if each.source}),
        "snapshots": len(snapshots),
        "snapshot_bytes": _stored_bytes(store, [each.id for each in snapshots]),
        "templates": len(templates),
        "stranded": sum(settings.why_stranded(team, image) is not None for image in images),
    }


def _stored_bytes(store: "Store", checkpoint_ids: Iterable[str]) -> int:
    """Return the checkpoints' compressed size, without the image. Data that two share counts for each."""
    from sandyard.store.snapshots.bucket import Snapshots
    from sandyard.store.snapshots.format import SnapshotMissingError
    from sandyard.store.workspaces.checkpoints import snapshot_of

    def size(checkpoint_id: str) -> int:
        try:
            return Snapshots(store).size(snapshot_of(checkpoint_id))
        except SnapshotMissingError:  # it is still being uploaded
            return 0

    with ThreadPoolExecutor(_PARALLEL) as pool:
        return sum(pool.map(size, checkpoint_ids))


def _row(team: dict[str, Any]) -> list[object]:
    return [
        team["team"] + (" (removed)" if team["removed"] else ""),
        f"{team['workspace_hours']:.2f}",
        team["running"],
        team["paused"],
        f"{team['paused_bytes'] / GIB:.2f}",
        team["snapshots"],
        f"{team['snapshot_bytes'] / GIB:.2f}",
        team["templates"],
        team["stranded"],
    ]


def usage(
    since: Annotated[str, typer.Option(help="How far back to count, such as 24h. At most 400d.")] = "30d",
    as_json: JsonOption = False,
    stack: StackOption = None,
) -> None:
    """Show each team's workspace-hours, and the storage that its paused workspaces and snapshots take."""
    from sandyard.store.teams.usage import KEEP_SECONDS

    seconds = duration_option("--since", since)
    if seconds > KEEP_SECONDS:
        raise CliError(f"--since: usage is kept for {KEEP_SECONDS // 86400} days")
    store, now = open_stack(stack).store, time.time()
    teams = [usage_of(store, team, now - seconds, now) for team in store.teams.ever(store.settings.current())]
    teams = [each for each in teams if not each["removed"] or each["workspace_hours"] or each["stranded"]]
    if as_json:
        print(json.dumps(teams, indent=2))
    else:
        print_table(_HEADINGS, list(map(_row, teams)), if_empty="No teams.")
