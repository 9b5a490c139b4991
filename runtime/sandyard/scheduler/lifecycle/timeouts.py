"""Changes the timeout of a workspace that is running, asleep, or on its way to another host."""

import time

from sandyard.scheduler.errors import ApiError
from sandyard.scheduler.lifecycle.deadline import Deadline
from sandyard.scheduler.lifecycle.lookup import find_workspace
from sandyard.scheduler.placement.admission import deadline_for
from sandyard.store.connect import Store
from sandyard.store.workspaces.model import Workspace


def set_timeout(store: Store, workspace_id: str, team: str, timeout: int | None) -> Workspace:
    """Let the workspace run for exactly `timeout` more seconds, and return its new record."""
    return _change_timeout(store, workspace_id, team, timeout, is_exact=True)


def refresh_timeout(store: Store, workspace_id: str, team: str, timeout: int | None) -> None:
    """Let the workspace run for at least `timeout` more seconds."""
    _change_timeout(store, workspace_id, team, timeout, is_exact=False)


def _change_timeout(store: Store, workspace_id: str, team: str, timeout: int | None, *, is_exact: bool) -> Workspace:
    deadline, limits = Deadline(), store.settings.current().teams[team]
    while True:
        workspace, now = find_workspace(store, workspace_id, team), time.time()
        is_stopped = workspace.state in ("pausing", "paused")
        if is_stopped and not (workspace.is_moving or workspace.sleeps(now)):
            raise ApiError(409, f"sandbox {workspace_id} is paused: connect to it, with a timeout")
        ends_at = deadline_for(limits, workspace.run.began_at, now, timeout, is_exact=is_exact)
        if workspace.state == "paused" and workspace.is_moving:  # its clock stands still until the move ends
            ends_at -= now - workspace.stopped_at
        if not is_exact and workspace.ends_at >= ends_at:
            return workspace
        if workspace.is_asleep:
            changed = store.pauses.set_deadline_while_asleep(workspace, ends_at)
        elif is_stopped:
            changed = store.pauses.set_deadline_while_moving(workspace, ends_at)
        elif is_exact:
            changed = store.workspaces.set_deadline(workspace_id, team, now, ends_at)
        else:
            changed = store.workspaces.extend_deadline(workspace_id, team, now, ends_at)
        if changed:
            return changed
        deadline.sleep_or_raise(503, "the sandbox keeps changing state", retry_after=1)
