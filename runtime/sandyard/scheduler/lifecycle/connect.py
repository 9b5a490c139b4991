"""Makes a workspace ready for a client: resumes it if it is paused, and otherwise extends its timeout."""

import time

from sandyard.scheduler.errors import ApiError
from sandyard.scheduler.lifecycle.deadline import Deadline
from sandyard.scheduler.lifecycle.lookup import find_workspace
from sandyard.scheduler.placement.admission import deadline_for
from sandyard.scheduler.placement.host_index import HostIndex
from sandyard.scheduler.placement.resume import resume
from sandyard.store.connect import Store
from sandyard.store.workspaces.model import Workspace
from sandyard.store.workspaces.notices import why_paused


def connect(
    store: Store, index: HostIndex, workspace: Workspace, timeout: int | None, *, memory: bool
) -> tuple[Workspace, bool]:
    """Return the workspace once it can be used, and whether this call resumed it."""
    deadline, team, was_resumed = Deadline(), workspace.team or "", False

    # Resume it or extend it. Try again while it is pausing, or if it changes between the read and the write.
    while True:
        if workspace.sleeps(time.time()):  # its first request will wake it
            if extend_timeout(store, workspace, timeout, time.time()):
                break
        elif workspace.state == "paused":
            if resumed := resume(store, index, workspace, timeout, memory, time.time()):
                workspace, was_resumed = resumed, True
                break
        elif workspace.state != "pausing" and extend_timeout(store, workspace, timeout, time.time()):
            break
        deadline.sleep_or_raise(503, "the sandbox is still pausing", retry_after=1)
        workspace = find_workspace(store, workspace.id, team)

    # Wait for its host to start it, so that a failed resume is reported to this caller.
    while workspace.is_resuming:
        latest = find_workspace(store, workspace.id, team)
        if latest.state == "paused" and (why := why_paused(latest)):
            raise ApiError(500, f"sandbox {workspace.id} is still paused: {why}")
        if not latest.is_resuming:
            break
        deadline.sleep_or_raise(504, "the sandbox is still resuming; connect again", retry_after=1)
    return workspace, was_resumed


def extend_timeout(store: Store, workspace: Workspace, timeout: int | None, now: float) -> bool:
    """Let the workspace run for at least `timeout` more seconds. Return False if it has changed since it was read."""
    team = workspace.team or ""
    ends_at = deadline_for(store.settings.current().teams[team], workspace.run.began_at, now, timeout, is_exact=False)
    if workspace.ends_at >= ends_at:
        return True
    if workspace.is_asleep:
        return bool(store.pauses.set_deadline_while_asleep(workspace, ends_at))
    return bool(store.workspaces.extend_deadline(workspace.id, team, now, ends_at))
