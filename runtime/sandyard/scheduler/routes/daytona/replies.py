"""Builds the JSON bodies of Daytona's replies from our records."""

from math import ceil
from typing import Any

from sandyard.scheduler.images.release_plan import has_given_up
from sandyard.scheduler.routes.daytona.requests import allow_lists, blocks_all
from sandyard.scheduler.routes.timestamps import timestamp
from sandyard.spec.runtime.templates import display_name
from sandyard.store.images.builds import Build, Version
from sandyard.store.workspaces.model import Workspace

_STATES = {"ended": "destroyed", "pausing": "stopping", "paused": "stopped"}


def state(workspace: Workspace, now: float) -> str:
    """Return Daytona's state. One that is starting, asleep or moving is "started": the gateway makes requests wait."""
    if workspace.state != "ended" and (workspace.sleeps(now) or workspace.is_moving):
        return "started"
    if workspace.state == "paused":
        since, after = workspace.looks_paused_since, workspace.archive_after
        if (workspace.archived_at or 0) >= workspace.running_since or (after and now >= since + after):
            return "archived"
    return _STATES.get(workspace.state, "started")


def sandbox(workspace: Workspace, now: float) -> dict[str, Any]:
    """Return what a workspace's record says about it, without its variables."""
    ranges, names = allow_lists(workspace.network)
    return {
        "id": workspace.id,
        "name": workspace.name or workspace.id,
        "organizationId": workspace.team,
        "snapshot": workspace.started_from or display_name(workspace.image),
        "state": state(workspace, now),
        "errorReason": workspace.problem,
        "labels": workspace.metadata,
        "public": workspace.network.public_ports,
        "networkBlockAll": blocks_all(workspace.network),
        "networkAllowList": ranges or None,
        "domainAllowList": names or None,
        "cpu": workspace.cpus,
        "memory": _gib(workspace.memory_mib),
        "disk": _gib(workspace.disk_mib),
        "gpu": 0,
        "kvm": False,
        "autoStopInterval": (workspace.auto_stop or 0) // 60,
        "autoArchiveInterval": (workspace.archive_after or 0) // 60,
        "autoDeleteInterval": -1 if workspace.keep_paused is None else ceil(workspace.keep_paused / 60),
        "autoDestroyAt": timestamp(workspace.delete_at) if workspace.delete_at else None,
        "createdAt": timestamp(workspace.started_at),
        "updatedAt": timestamp(max(workspace.stopped_at, workspace.started_at)),
    }


def waiting_for(build: Build) -> dict[str, Any]:
    """Return the state of a sandbox whose image is not ready."""
    if has_given_up(build):
        return {"state": "build_failed", "errorReason": build.error}
    return {"state": "building_snapshot" if build.state == "building" else "pending_build"}


def snapshot(name: str, version: Version, created_at: float, **more: Any) -> dict[str, Any]:
    """Return a snapshot that is ready, unless `more` says otherwise. Its name is also its id."""
    return {
        "id": name,
        "name": name,
        "state": "active",
        "general": False,
        "cpu": version.cpus,
        "mem": version.memory_mib / 1024,
        "disk": version.disk_mib / 1024,
        "gpu": 0,
        "createdAt": timestamp(created_at),
        "updatedAt": timestamp(created_at),
        **dict.fromkeys(["size", "entrypoint", "errorReason", "lastUsedAt", "sourceSandboxId"]),
        **more,
    }


def snapshot_of_build(name: str, build: Build) -> dict[str, Any]:
    unfinished = "building" if build.state == "building" else "pending"
    progress = "active" if build.state == "good" else "error" if has_given_up(build) else unfinished
    return snapshot(name, build.version, build.queued_at, state=progress, errorReason=build.error)


def _gib(mib: int) -> int:
    return ceil(mib / 1024)
