"""Builds the JSON bodies of E2B's replies from our records."""

import time
from typing import Any

from sandyard.scheduler.cleanup.retention import expires_at
from sandyard.scheduler.errors import ApiError
from sandyard.scheduler.routes.e2b import network
from sandyard.scheduler.routes.timestamps import timestamp
from sandyard.spec.runtime.envd import ENVD_VERSION
from sandyard.spec.runtime.settings import PlatformSettings
from sandyard.spec.runtime.templates import display_name
from sandyard.store.workspaces.checkpoints import Checkpoint
from sandyard.store.workspaces.model import Workspace
from sandyard.store.workspaces.notices import describe_restart, describe_rollback

# Without a domain the SDK would build addresses under E2B's own, and send workspace traffic there.
NO_DOMAIN = "sandyard.invalid"


def _identity(workspace: Workspace) -> dict[str, Any]:
    return {
        "sandboxID": workspace.id,
        "templateID": workspace.version_name,
        "alias": display_name(workspace.image),
        "clientID": "sandyard",
        "envdVersion": ENVD_VERSION,
    }


def _access(workspace: Workspace, domain: str | None) -> dict[str, Any]:
    return {"envdAccessToken": workspace.token, "domain": domain or NO_DOMAIN}


def connection(workspace: Workspace, domain: str | None) -> dict[str, Any]:
    """Return what a client needs to connect to a workspace: its id, domain and tokens."""
    return _identity(workspace) | _access(workspace, domain) | {"trafficAccessToken": workspace.traffic_token}


def fork_result(result: Workspace | ApiError, domain: str | None) -> dict[str, Any]:
    if isinstance(result, ApiError):
        return {"error": {"code": result.status, "message": str(result)}}
    return {"sandbox": connection(result, domain)}


def state(workspace: Workspace) -> str:
    """Return E2B's state for a workspace.

    One that is starting, pausing or asleep is "running", since the gateway makes requests to it wait.
    """
    return "paused" if workspace.looks_paused(time.time()) else "running"


def listed(workspace: Workspace, settings: PlatformSettings) -> dict[str, Any]:
    """Return a workspace's entry in a list, which has no tokens."""
    is_paused = workspace.looks_paused(time.time())
    expiry = expires_at(workspace, settings) if is_paused else None
    return _identity(workspace) | {
        "state": state(workspace),
        "startedAt": timestamp(workspace.started_at),
        "endAt": timestamp(workspace.looks_paused_since if is_paused and workspace.paused_at else workspace.ends_at),
        "cpuCount": workspace.cpus,
        "memoryMB": workspace.memory_mib,
        "diskSizeMB": workspace.disk_mib,
        "metadata": workspace.metadata | _notes(workspace),
        "pausedRetentionSeconds": workspace.keep_paused,
        "expiresAt": None if expiry is None else timestamp(expiry),
    }


def _notes(workspace: Workspace) -> dict[str, str]:
    """Return extra metadata entries for events that E2B's protocol has no field for, such as a restart."""
    notes = {
        "sandyard.memory": "lost" if workspace.memory_lost else None,
        "sandyard.problem": workspace.problem,
        "sandyard.restart": describe_restart(workspace.restart) if workspace.restart else None,
        "sandyard.rollback": describe_rollback(workspace.rollback) if workspace.rollback else None,
    }
    return {name: note for name, note in notes.items() if note}


def detail(workspace: Workspace, settings: PlatformSettings) -> dict[str, Any]:
    """Return the full description of one workspace."""
    options = {
        "network": network.to_api(workspace.network),
        "allowInternetAccess": workspace.network.allow_internet_access,
        "lifecycle": {"autoResume": workspace.auto_resume, "onTimeout": "pause" if workspace.auto_pause else "kill"},
    }
    return listed(workspace, settings) | _access(workspace, settings.domain) | options


def snapshot(checkpoint: Checkpoint) -> dict[str, Any]:
    return {"snapshotID": checkpoint.id, "names": [checkpoint.name] if checkpoint.name else []}
