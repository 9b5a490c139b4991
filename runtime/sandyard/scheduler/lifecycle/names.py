"""Finds a workspace by its id or its name, and keeps a team's names unique."""

import time
from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

from sandyard.scheduler.cleanup.retention import expires_at
from sandyard.scheduler.errors import ApiError, no_such_workspace
from sandyard.scheduler.lifecycle.exclusive import exclusively
from sandyard.scheduler.lifecycle.lookup import find_workspace
from sandyard.store.connect import Store
from sandyard.store.workspaces.model import Workspace
from sandyard.store.workspaces.pending import PendingCreate

MAX_NAME = 128

Named = TypeVar("Named", bound=Workspace | PendingCreate)


def find_by_id_or_name(store: Store, team: str, wanted: str) -> Workspace | PendingCreate:
    """Return one of the team's workspaces or pending creates, or raise a 404."""
    try:
        return _find_by_id(store, team, wanted)
    except ApiError:
        if named := _find_by_name(store, team, wanted):
            return named
        raise


def create_named(store: Store, team: str, name: str | None, create: Callable[[], Named]) -> Named:
    """Call `create`, and give its result the name. Raise a 409 if the team has a workspace of that name."""
    if name is None:
        return create()
    with exclusively(store, f"workspace-name#{team}#{name}"):
        if _find_by_name(store, team, name):
            raise ApiError(409, f"a sandbox named {name!r} already exists")
        created = create()
        store.names.give(team, name, created.id)
        return created


def is_past_retention(store: Store, workspace: Workspace, now: float) -> bool:
    """Return whether a workspace is due to be deleted, which the tick may take some minutes to do."""
    expiry = expires_at(workspace, store.settings.current()) if workspace.looks_paused(now) else workspace.delete_at
    return expiry is not None and expiry <= now


def _find_by_name(store: Store, team: str, name: str) -> Workspace | PendingCreate | None:
    if len(name) <= MAX_NAME and (workspace_id := store.names.find(team, name)):
        with suppress(ApiError):
            return _find_by_id(store, team, workspace_id)
    return None


def _find_by_id(store: Store, team: str, workspace_id: str) -> Workspace | PendingCreate:
    try:
        workspace = find_workspace(store, workspace_id, team)
    except ApiError:
        # The record is read again, in case another request has just started it.
        return store.pending.find(team, workspace_id, time.time()) or find_workspace(store, workspace_id, team)
    if is_past_retention(store, workspace, time.time()):
        raise no_such_workspace(workspace_id)
    return workspace
