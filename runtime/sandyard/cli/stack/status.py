"""`sandyard status`: shows a stack's state, and can wait until it is ready."""

import json
import sys
import time
from typing import TYPE_CHECKING, Annotated, Any

import typer

from sandyard.cli.options import JsonOption, StackOption
from sandyard.cli.stack.hosts import describe_host, print_hosts
from sandyard.cli.stack.launch_failures import describe_launches, launch_notes
from sandyard.client.errors import CliError
from sandyard.client.stack import open_stack
from sandyard.client.terminal import print_table

if TYPE_CHECKING:
    from sandyard.spec.runtime.settings import ImageSettings
    from sandyard.store.connect import Store
    from sandyard.store.hosts.model import Host
    from sandyard.store.images.builds import Build
    from sandyard.store.images.releases import Release

_POLL_SECONDS = 1
_FAILED, _MISSING_PIN = "build failed", "pin not found"
_NOT_PROMOTED = "nothing pinned"  # an image that is only promoted, before its first release


def observe(store: "Store", images: list[str]) -> dict[str, Any]:
    """Return the stack's state, as `--json` shows it. `waiting_for` covers only `images`, or all if that is empty."""
    now, settings = time.time(), store.settings.current(max_age=0)
    if unknown := sorted(set(images) - set(settings.images)):
        raise CliError(f"there is no image {unknown[0]!r}; the stack has: {', '.join(settings.images)}")
    hosts, releases = store.hosts.all(), store.releases.all()
    ready = {name: [h for h in hosts if (h.fleet, h.state(now)) == (name, "ready")] for name in settings.all_fleets}
    pools = [
        _describe_pool(name, image, releases.get(name), store.builds.of_image(name), ready[fleet], now)
        | {"fleet": fleet}
        for name, image in settings.images.items()
        for fleet in settings.fleets_with(name)
    ]
    workspaces = [
        {"id": w.id, "team": team, "image": w.version_name, "state": w.state, "host": w.host, "ends_at": w.ends_at}
        | {"stranded": settings.why_stranded(team, w.image), "moving": w.is_moving, "asleep": w.sleeps(now)}
        for team in store.teams.ever(settings)
        for w in store.workspaces.of_team(team)
        if w.exists(now)
    ]
    watched = [pool for pool in pools if pool["image"] in images or not images]
    on = {name: f" on {name}" if settings.fleets else "" for name in settings.all_fleets}
    waiting_for = [
        f"hosts{on[name]} ({len(ready[name])} of {fleet.min_hosts} ready)"
        for name, fleet in settings.all_fleets.items()
        if len(ready[name]) < fleet.min_hosts
    ]
    waiting_for += [
        f"{p['image']}{on[p['fleet']]} ({p['state']})" for p in watched if p["state"] not in ("ready", _NOT_PROMOTED)
    ]
    return {
        "waiting_for": waiting_for,
        "failed": list(dict.fromkeys(pool["image"] for pool in watched if pool["failed_build"] or _is_stuck(pool))),
        "hosts": [describe_host(host, now) for host in hosts],
        "launches": describe_launches(store, now),
        "pools": pools,
        "workspaces": workspaces,
    }


def _describe_pool(
    name: str, image: "ImageSettings", release: "Release | None", builds: list["Build"], ready: list["Host"], now: float
) -> dict[str, Any]:
    from sandyard.scheduler.images.health import failed_build, has_missing_pin
    from sandyard.scheduler.images.release_plan import own_builds, wanted_version

    version = release.serving(now) if release else None
    with_version = [host for host in ready if version and version.name in host.versions]
    warm = sum(host.warm.get(version.name, 0) for host in with_version) if version else 0
    target = max(image.warm, sum((host.pool_targets or {}).get(version.name, 0) for host in ready) if version else 0)
    if has_missing_pin(image, builds):
        state = _MISSING_PIN
    elif image.promoted_only and not image.pin and not version:
        state = _NOT_PROMOTED
    elif not image.promoted_only and (unfinished := _unfinished_build(image, own_builds(builds))):
        state = unfinished
    elif release is None or version != wanted_version(image, release, builds):
        state = "rolling over"
    else:
        state = "ready" if warm == target and (with_version or not ready) else "warming"
    failed = failed_build(image, builds)
    pool = {"image": name, "version": version and version.id, "state": state, "warm": warm, "target": target}
    return pool | {"failed_build": failed and {"version": failed.id, "trigger": failed.trigger, "error": failed.error}}


def _is_stuck(pool: dict[str, Any]) -> bool:
    """Return whether waiting cannot make a pool ready. After a failed rebuild, it is ready on the last good version."""
    return pool["state"] in (_FAILED, _MISSING_PIN)


def _stuck_pools(seen: dict[str, Any]) -> list[dict[str, Any]]:
    return [pool for pool in seen["pools"] if pool["image"] in seen["failed"] and _is_stuck(pool)]


def _state_text(pool: dict[str, Any]) -> str:
    has_failed = pool["failed_build"] and pool["state"] != _FAILED
    return f"{pool['state']}, but build {pool['failed_build']['version']} failed" if has_failed else str(pool["state"])


def _unfinished_build(image: "ImageSettings", builds: list["Build"]) -> str | None:
    """Return the status to show for an image whose build is pending or failed, else None. `builds` are newest first."""
    from sandyard.scheduler.images.release_plan import build_to_queue

    if any(build.state == "good" and build.settings.inputs == image.inputs for build in builds):
        # A scheduled rebuild does not count: on a short schedule, one is always under way.
        is_awaited = any(build.is_pending and build.trigger != "schedule" for build in builds)
        return "building" if is_awaited or builds[0].settings.inputs != image.inputs else None
    return "building" if build_to_queue(image, builds) or builds[0].is_pending else _FAILED


def _wait_until_ready(store: "Store", images: list[str], timeout: float) -> dict[str, Any]:
    deadline, said = time.monotonic() + timeout, None
    while True:
        seen = observe(store, images)
        if not seen["waiting_for"] or _stuck_pools(seen) or time.monotonic() >= deadline:
            return seen
        hosts = [f"; {host['id']} is {host['state']}" for host in seen["hosts"] if host["state"] != "ready"]
        progress = f"Waiting for {', '.join(seen['waiting_for'])}{''.join(hosts)}"
        progress = "\n".join([progress, *launch_notes(seen["launches"])])
        if progress != said:
            print(progress, file=sys.stderr)
            said = progress
        time.sleep(_POLL_SECONDS)


def _time_left(workspace: dict[str, Any]) -> str:
    if workspace["stranded"] and workspace["state"] == "paused":
        return f"stranded: {workspace['stranded']}"
    if workspace["moving"]:
        return "moving to another host"
    left = f"{max(0, workspace['ends_at'] - time.time()):.0f} s"
    if workspace["asleep"]:
        return f"{left}, asleep"
    return "-" if workspace["state"] == "paused" else left


def _print(seen: dict[str, Any]) -> None:
    print_hosts(seen["hosts"], seen["launches"])
    print()
    pools = [
        [pool["image"], pool["version"] or "-", _state_text(pool), f"{pool['warm']}/{pool['target']}", pool["fleet"]]
        for pool in seen["pools"]
    ]
    print_table(["POOL", "VERSION", "STATE", "WARM", "FLEET"], pools, if_empty="No images.")
    print()
    workspaces = [[w["id"], w["team"], w["image"], w["state"], w["host"], _time_left(w)] for w in seen["workspaces"]]
    print_table(["WORKSPACE", "TEAM", "IMAGE", "STATE", "HOST", "TIME LEFT"], workspaces, if_empty="No workspaces.")


def status(
    stack: StackOption = None,
    wait: Annotated[
        bool, typer.Option("--wait", help="Wait until the hosts are ready and the pools are full.")
    ] = False,
    image: Annotated[
        list[str] | None, typer.Option(help="With --wait, wait only for this image. May be repeated.")
    ] = None,
    timeout: Annotated[int, typer.Option(min=0, help="With --wait, exit 1 after this many seconds.")] = 1800,
    as_json: JsonOption = False,
) -> None:
    """Show the stack's hosts, warm pools and workspaces."""
    seen = _wait_until_ready(open_stack(stack).store, image or [], timeout if wait else 0)
    if as_json:
        print(json.dumps(seen, indent=2))
    else:
        _print(seen)
    for pool in seen["pools"]:
        if pool["state"] == _MISSING_PIN:
            print(f"The pin of {pool['image']} names no version: see `sandyard image list`", file=sys.stderr)
        elif failed := pool["failed_build"]:
            print(f"The build failed: see `sandyard image logs {pool['image']}:{failed['version']}`", file=sys.stderr)
    if wait and _stuck_pools(seen):
        raise typer.Exit(1)
    if wait and seen["waiting_for"]:
        print(f"Still waiting after {timeout} s for {', '.join(seen['waiting_for'])}", file=sys.stderr)
        raise typer.Exit(1)
