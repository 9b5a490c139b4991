"""Finds a checkpoint that has a workspace's disk as it is now, without waking or stopping the workspace."""

import time

from sandyard.scheduler.errors import ApiError
from sandyard.scheduler.placement.admission import Admission
from sandyard.store.connect import Store
from sandyard.store.workspaces.checkpoints import Checkpoint, is_on_its_way
from sandyard.store.workspaces.final_disks import KEEP_DISK
from sandyard.store.workspaces.model import Capture, Workspace


def current_disk(store: Store, workspace: Workspace) -> str | None:
    """Return the id of that checkpoint, which may be yet to be taken. Return None if the caller must ask again."""
    now = time.time()
    if not workspace.exists(now):
        return _final_disk(workspace, now)
    if workspace.state in ("pausing", "paused"):
        return workspace.pause_checkpoint
    if workspace.state == "starting" or workspace.capture:
        return None
    # To hosts and to retention it is a fork's checkpoint from which no fork starts.
    capture = Capture(kind="fork", memory=False, is_for_changes=True)
    admission = Admission.to_capture(store, store.settings.current(), workspace, capture, now)
    if admission.request_capture(workspace, capture) is None:
        return None
    store.inboxes.notify_workspace_changed(workspace.host, workspace.id)
    return capture.id


def require_kept_disk(workspace: Workspace, now: float) -> None:
    """Raise a 410 unless a workspace that has ended or timed out is to have its disk."""
    if not workspace.keeps_disk(now):
        how = f'to keep one, create it with metadata={{"{KEEP_DISK}": "true"}}'
        why = f"is not kept; {how}"
        if KEEP_DISK in workspace.metadata:
            why = f"could not be kept: {workspace.problem}" if workspace.problem else "is not kept any more"
        raise ApiError(410, f"sandbox {workspace.id} has ended, and its disk {why}")


def once_saved(store: Store, checkpoint_id: str, team: str, owner_id: str | None) -> Checkpoint | None:
    """Return one of a team's checkpoints if it is in S3, or None if it is on its way. Raise if it never will be.

    `owner_id` is the workspace that may still be taking it.
    """
    checkpoint = store.checkpoints.get(checkpoint_id)
    owner = None
    if not (checkpoint and checkpoint.is_saved):
        owner = store.workspaces.get(checkpoint.workspace if checkpoint else owner_id or "")
        if owner and owner.team == team and is_on_its_way(checkpoint_id, owner):
            return None
        checkpoint = store.checkpoints.get(checkpoint_id)  # it is marked saved before it leaves `unsaved`
    if checkpoint and checkpoint.team == team and checkpoint.is_saved:
        return checkpoint
    if owner and owner.team == team and owner.last_capture == checkpoint_id and owner.state != "ended":
        why = owner.problem or "it was lost"
        raise ApiError(503, f"its host could not save the disk: {why}; ask again without nextToken")
    raise ApiError(410, f"checkpoint {checkpoint_id} is gone: it was deleted, or did not reach S3")


def _final_disk(workspace: Workspace, now: float) -> str | None:
    require_kept_disk(workspace, now)
    if workspace.disk_checkpoint is None and workspace.is_released:
        why = workspace.end_detail or workspace.problem or "it had not started"
        raise ApiError(410, f"sandbox {workspace.id} has ended, and its disk could not be kept: {why}")
    return workspace.disk_checkpoint
