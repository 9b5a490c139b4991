"""Pauses and snapshots. Each asks the workspace's host for a checkpoint, and waits until that is in S3.

A snapshot or a fork cannot be asked for again, so if it outlasts the request, its checkpoint is promised instead: the
request succeeds, and whatever starts from the checkpoint waits for it.
"""

import time

from sandyard.scheduler.errors import ApiError
from sandyard.scheduler.lifecycle.deadline import Deadline
from sandyard.scheduler.lifecycle.lookup import find_workspace
from sandyard.scheduler.placement.admission import Admission
from sandyard.scheduler.placement.host_index import HostIndex
from sandyard.scheduler.placement.resume import resume
from sandyard.scheduler.templates.lookup import find_template, split_reference
from sandyard.store.connect import Store
from sandyard.store.workspaces.checkpoints import Checkpoint, is_checkpoint_id, is_on_its_way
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


def check_snapshot_name(store: Store, team: str, name: str) -> None:
    """Refuse a name under which a create would find something other than the snapshot."""
    if name.partition(":")[0] in store.settings.current().teams[team].images or is_checkpoint_id(name):
        raise ApiError(400, f"name: {name!r} would be read as an image, or as a snapshot's id")
    if find_template(store, team, split_reference(team, name)[0]):
        raise ApiError(400, f"name: {name!r} would be read as one of this team's templates")


def take_snapshot(store: Store, workspace_id: str, team: str, name: str | None, *, memory: bool) -> Checkpoint:
    """Snapshot a running workspace, and return the snapshot once it is in S3 or has been promised."""
    deadline, capture = Deadline(), Capture(kind="snapshot", memory=memory)
    asked, _ = take_checkpoint(store, workspace_id, team, capture, deadline, may_promise=True)
    while (snapshot := store.checkpoints.find_snapshot(team, capture.id)) is None and not deadline.is_over:
        deadline.sleep("the upload")
    snapshot = snapshot or _promise(store, asked, capture)
    if name:  # no sooner, so that a snapshot that fails takes no name from another
        store.checkpoints.give_name(snapshot, name)
    return snapshot.model_copy(update={"name": name})


def wait_for_promised(store: Store, workspace_id: str, team: str) -> None:
    """Wait until the workspace's host has taken any checkpoint that was promised. Ending it sooner would lose that."""
    deadline = Deadline()
    while (workspace := store.workspaces.get(workspace_id)) and workspace.team == team and workspace.capture:
        checkpoint = store.checkpoints.get(workspace.capture.id)
        if not (checkpoint and checkpoint.is_promised and checkpoint.is_usable):
            return
        deadline.sleep_or_raise(503, "the sandbox is still being saved for a snapshot or a fork; ask again", 1)


def take_checkpoint(
    store: Store, workspace_id: str, team: str, capture: Capture, deadline: Deadline, *, may_promise: bool = False
) -> tuple[Workspace, Checkpoint]:
    """Have the host take a checkpoint, and return the workspace and the checkpoint. It may not be in S3 yet.

    With `may_promise`, running out of time is no error, and the checkpoint may not even be on its host yet.
    """
    asked = _request_capture(store, workspace_id, team, capture, deadline)
    checkpoint_id = capture.id
    if asked.last_capture != capture.id:  # it joins a pause that was asked for earlier
        checkpoint_id = asked.pause_checkpoint
    store.inboxes.notify_workspace_changed(asked.host, workspace_id)

    retry_after = 1 if capture.kind == "pause" else None  # repeating any other request would take a second checkpoint
    while (latest := find_workspace(store, workspace_id, team)).capture and latest.capture.id == checkpoint_id:
        if may_promise and deadline.is_over:
            return asked, _promise(store, asked, capture)
        deadline.sleep_or_raise(504, "its host is still taking the checkpoint", retry_after)

    if checkpoint := store.checkpoints.get(checkpoint_id):
        return asked, checkpoint
    if latest.rollback and latest.rollback != asked.rollback:
        raise ApiError(500, f"its host could not take the checkpoint: {describe_rollback(latest.rollback)}")
    if any(host.is_evacuating(time.time()) for host in store.hosts.get_many([asked.host])):
        raise ApiError(503, "the sandbox is about to move to another host, and no checkpoint was taken", retry_after=1)
    raise ApiError(500, f"its host could not take the checkpoint, and it runs on: {latest.problem}")


def _promise(store: Store, asked: Workspace, capture: Capture) -> Checkpoint:
    """Promise a checkpoint that a host is taking or uploading. Raise if it is not on its way.

    The gateway keeps requests waiting until it is taken, so it has nothing that the caller does afterwards.
    """
    now, latest, hosts = time.time(), store.workspaces.get(asked.id), store.hosts.get_many([asked.host])
    if (saved := store.checkpoints.get(capture.id)) and saved.is_saved:
        return saved
    if not (latest and is_on_its_way(capture.id, latest)):
        raise ApiError(500, f"checkpoint {capture.id} was lost before it reached S3")
    if not hosts or hosts[0].state(now) in ("silent", "lost"):
        raise ApiError(504, f"checkpoint {capture.id} is not in S3 yet, and its host has stopped answering")
    checkpoint = Checkpoint.of(asked, capture, hosts[0].fingerprint, now)
    store.checkpoints.promise(checkpoint)
    return checkpoint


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
