"""Pauses and snapshots. Each asks the workspace's host for a checkpoint, and waits until that is in S3."""

import time

from sandyard.scheduler.errors import ApiError
from sandyard.scheduler.lifecycle.deadline import Deadline
from sandyard.scheduler.lifecycle.lookup import find_workspace
from sandyard.scheduler.placement.admission import Admission
from sandyard.scheduler.placement.host_index import HostIndex
from sandyard.scheduler.placement.resume import resume
from sandyard.store.connect import Store
from sandyard.store.workspaces.checkpoints import Checkpoint
from sandyard.store.workspaces.model import Capture, Workspace
from sandyard.store.workspaces.notices import describe_rollback


def pause(store: Store, workspace_id: str, team: str, *, memory: bool) -> None:
    """Pause a workspace, and return once its checkpoint is in S3. A repeated call waits for the pause under way."""
    deadline = Deadline()
    before = find_workspace(store, workspace_id, team)
    if before.looks_paused(time.time()) and not (before.needs_its_host or before.is_moving):
        raise ApiError(409, f"sandbox {workspace_id} is already paused")

    _, checkpoint = take_checkpoint(store, workspace_id, team, Capture(kind="pause", memory=memory), deadline)

    while True:
        latest = find_workspace(store, workspace_id, team)
        if latest.rollback and latest.rollback != before.rollback:
            raise ApiError(500, f"the pause failed: {describe_rollback(latest.rollback)}")
        if checkpoint.id not in latest.unsaved:
            break
        deadline.sleep_or_raise(504, "the sandbox is paused, but not in S3 yet; the upload goes on, so ask again", 1)

    if not (stored := store.checkpoints.get(checkpoint.id)) or not stored.is_saved:
        raise ApiError(500, "the pause did not reach S3: its checkpoint vanished from its host")


def take_snapshot(store: Store, workspace_id: str, team: str, name: str | None, *, memory: bool) -> Checkpoint:
    """Snapshot a running workspace, and return the snapshot once it is in S3."""
    deadline, capture = Deadline(), Capture(kind="snapshot", memory=memory)
    take_checkpoint(store, workspace_id, team, capture, deadline)
    while (saved := store.checkpoints.find_snapshot(team, capture.id)) is None:
        deadline.sleep_or_raise(
            504, f"snapshot {capture.id} is not in S3 yet; once it is, list_snapshots shows it, unnamed"
        )
    if name:  # only now, so that the name never points at a snapshot that may yet be lost
        store.checkpoints.give_name(saved, name)
    return saved.model_copy(update={"name": name})


def take_checkpoint(
    store: Store, workspace_id: str, team: str, capture: Capture, deadline: Deadline
) -> tuple[Workspace, Checkpoint]:
    """Have the host take a checkpoint, and return the workspace and the checkpoint. It may not be in S3 yet."""
    asked = _request_capture(store, workspace_id, team, capture, deadline)
    checkpoint_id = capture.id
    if asked.last_capture != capture.id:  # it joins a pause that was asked for earlier
        checkpoint_id = asked.pause_checkpoint
    store.inboxes.notify_workspace_changed(asked.host, workspace_id)

    retry_after = 1 if capture.kind == "pause" else None  # repeating any other request would take a second checkpoint
    while (latest := find_workspace(store, workspace_id, team)).capture and latest.capture.id == checkpoint_id:
        deadline.sleep_or_raise(504, "its host is still taking the checkpoint", retry_after)

    if checkpoint := store.checkpoints.get(checkpoint_id):
        return asked, checkpoint
    if latest.rollback and latest.rollback != asked.rollback:
        raise ApiError(500, f"its host could not take the checkpoint: {describe_rollback(latest.rollback)}")
    if any(host.is_evacuating(time.time()) for host in store.hosts.get_many([asked.host])):
        raise ApiError(503, "the sandbox is about to move to another host, and no checkpoint was taken", retry_after=1)
    raise ApiError(500, f"its host could not take the checkpoint, and it runs on: {latest.problem}")


def _end_sleep(store: Store, asleep: Workspace, capture: Capture, now: float) -> Workspace | None:
    """Keep a sleeping workspace paused and return it, if that is all that `capture` asks for. Otherwise wake it."""
    if capture.kind == "pause" and capture.memory:
        return Admission.to_capture(store, store.settings.current(), asleep, capture, now).keep_paused(asleep)
    if asleep.state == "paused":
        resume(store, HostIndex(store), asleep, None, True, now)
    return None


def _request_capture(store: Store, workspace_id: str, team: str, capture: Capture, deadline: Deadline) -> Workspace:
    """Write the request on the workspace's record, as soon as it is running and taking no other checkpoint."""
    while True:
        workspace, now = find_workspace(store, workspace_id, team), time.time()
        if workspace.sleeps(now):
            if kept := _end_sleep(store, workspace, capture, now):
                return kept
            deadline.sleep_or_raise(503, "the sandbox is waking", retry_after=1)
            continue
        if capture.kind == "pause" and workspace.is_moving:  # its owner wants the pause to last
            workspace = store.pauses.cancel_move(workspace_id, team, now) or workspace
        if capture.kind == "pause" and workspace.state in ("pausing", "paused"):
            return workspace
        if workspace.state == "paused" and not workspace.is_moving:
            raise ApiError(409, f"sandbox {workspace_id} is paused; connect to it first")
        if workspace.state == "running" and not workspace.capture:
            admission = Admission.to_capture(store, store.settings.current(), workspace, capture, now)
            if asked := admission.request_capture(workspace, capture):
                return asked
        deadline.sleep_or_raise(503, "the sandbox is starting, moving or taking another checkpoint", retry_after=1)
