"""Reads a workspace, or a run, on behalf of a team."""

import time
from contextlib import suppress

from sandyard.scheduler.errors import no_such_workspace
from sandyard.store.connect import Store
from sandyard.store.runs.model import Run
from sandyard.store.runs.trace_reader import run_from_trace
from sandyard.store.traces.archives import DamagedTraceError
from sandyard.store.workspaces.model import Workspace, is_workspace_id


def find_workspace(store: Store, workspace_id: str, team: str) -> Workspace:
    """Return the team's own running or paused workspace, or raise a 404."""
    workspace = store.workspaces.get(workspace_id)
    if workspace is None or workspace.team != team:
        raise no_such_workspace(workspace_id)
    if not workspace.exists(time.time()):
        raise no_such_workspace(workspace_id, workspace.end_detail)
    return workspace


def find_run(store: Store, workspace_id: str, team: str) -> Run:
    """Return the team's own run, which may have ended, or raise a 404."""
    run = store.runs.get(workspace_id)
    if run is None and is_workspace_id(workspace_id):
        with suppress(DamagedTraceError):  # nothing then shows whose it is
            run = run_from_trace(store, workspace_id)
    if run is None or run.team != team:
        raise no_such_workspace(workspace_id)
    return run
