"""A workspace's state transitions through checkpoints, pauses and resumes. Each is one conditional write."""

from collections.abc import Sequence
from typing import Any

from boto3.dynamodb.conditions import Attr, ConditionBase

from sandyard.spec.runtime.table import HOST_INDEX
from sandyard.store.dynamo.table import Item, Update, to_item
from sandyard.store.hosts.model import Host
from sandyard.store.hosts.reservations import Reservation
from sandyard.store.workspaces.checkpoints import Checkpoint
from sandyard.store.workspaces.model import Capture, Rollback, Workspace
from sandyard.store.workspaces.records import Workspaces, as_in, exists_for, live_for, needs_host_as_in

_IS_FREE_TO_CAPTURE = Attr("state").eq("running") & Attr("capture").not_exists()


def _capture_request(capture: Capture) -> Item:
    changes = {"capture": to_item(capture), "problem": None, "is_moving": False, "is_asleep": False}
    return changes | ({"state": "pausing"} if capture.kind == "pause" else {})


class Pauses:
    """Writes the transitions of checkpoints, pauses and resumes.

    Each returns the new record, or None if the workspace was no longer in the state that it needs.
    """

    def __init__(self, workspaces: Workspaces) -> None:
        self._workspaces = workspaces

    def ask(self, record: Workspace, capture: Capture, now: float, along: Sequence[Update] = ()) -> Workspace | None:
        """Ask the host for a checkpoint. A workspace takes one at a time."""
        free = live_for(record.team or "", now) & _IS_FREE_TO_CAPTURE & as_in(record)
        changes = _capture_request(capture) | {"last_capture": capture.id}
        return self._workspaces.change(
            record.id, changes, free, is_done=lambda item: item.get("last_capture") == capture.id, along=along
        )

    def pause_at_deadline(self, record: Workspace, now: float) -> Workspace | None:
        """Start pausing a workspace that has timed out. An extension that was acknowledged first wins."""
        changes = _capture_request(Capture(kind="pause", memory=record.auto_pause_memory))
        return self._workspaces.change(
            record.id, changes, _IS_FREE_TO_CAPTURE & Attr("ends_at").lte(now) & as_in(record)
        )

    def pause_to_drain(self, record: Workspace) -> Workspace | None:
        """Start pausing a workspace so that its host can drain.

        Its user did not ask, so the next request resumes it.
        """
        return self._force_pause(record, {"auto_resume": True})

    def pause_to_move(self, record: Workspace) -> Workspace | None:
        """Start pausing a workspace that must leave its host. The tick resumes it on another."""
        return self._force_pause(record, {"is_moving": True})

    def pause_unbootable(self, record: Workspace, why: str, now: float) -> Workspace | None:
        """Start pausing a workspace whose machine has stopped and does not boot. Its disk becomes its checkpoint."""
        return self._force_pause(record, {"problem": why[-2000:], "boot_failed_at": now})

    def pause_to_make_room(self, record: Workspace) -> Workspace | None:
        """Start pausing a busy workspace whose host is short of memory or disk. The tick resumes it on another."""
        return self._force_pause(record, {"is_moving": True}, Capture(kind="pause", needs_memory=True))

    def pause_unused(self, record: Workspace) -> Workspace | None:
        """Start pausing a workspace that has had no request for its `auto_stop`."""
        return self._force_pause(record, {}, Capture(kind="pause", memory=record.auto_pause_memory))

    def put_to_sleep(self, record: Workspace, *, memory: bool) -> Workspace | None:
        """Start pausing an idle workspace without its owner's noticing. Traffic wakes it."""
        return self._force_pause(record, {"is_asleep": True}, Capture(kind="pause", memory=memory, needs_memory=memory))

    def _force_pause(self, record: Workspace, more: Item, capture: Capture | None = None) -> Workspace | None:
        changes = _capture_request(capture or Capture(kind="pause")) | more
        return self._workspaces.change(record.id, changes, _IS_FREE_TO_CAPTURE & as_in(record))

    def keep_paused(self, record: Workspace, now: float, along: Sequence[Update] = ()) -> Workspace | None:
        """Turn a workspace's sleep into an ordinary pause, as if it had been asked for now."""
        changes = {"is_asleep": False, "slept_until": now, "last_capture": record.pause_checkpoint}
        return self._change_sleeper(record, changes, along)

    def set_deadline_while_asleep(self, record: Workspace, ends_at: float) -> Workspace | None:
        return self._change_sleeper(record, {"ends_at": ends_at})

    def time_out_asleep(self, record: Workspace, now: float) -> Workspace | None:
        """End or pause a workspace that has slept past its timeout, and leave any other alone.

        A wake or an extension that came first wins.
        """
        if record.state != "paused" or not record.is_asleep or record.sleeps(now):
            return None
        return self.keep_paused(record, record.ends_at) if record.auto_pause else self.expire(record, now)

    def _change_sleeper(self, record: Workspace, changes: Item, along: Sequence[Update] = ()) -> Workspace | None:
        unchanged = Attr("state").eq(record.state) & _is_asleep_as_in(record) & as_in(record)
        return self._workspaces.change(record.id, changes, unchanged, along=along)

    def captured(
        self, record: Workspace, capture: Capture, now: float, then: Capture | None = None, *, is_saved: bool = False
    ) -> Workspace | None:
        """Record that the host has taken the checkpoint. It is not in S3 yet, unless `is_saved`.

        `then` is a second checkpoint of the same pause, with the memory that this one leaves out.
        """
        changes: Item = {"capture": to_item(then) if then else None} | ({"previous": capture.id} if is_saved else {})
        if capture.kind == "pause":
            changes |= {"state": "paused", "paused_at": now, "source": capture.id, "restore_memory": capture.memory}
            changes["disk_checkpoint"] = capture.id
        unsaved = None if is_saved else {"unsaved": {capture.id}}
        return self._workspaces.change(record.id, changes, _is_taking(record, capture), add=unsaved)

    def capture_failed(self, record: Workspace, capture: Capture, why: str) -> Workspace | None:
        changes = {"state": "running", "capture": None, "problem": why[-2000:], "is_asleep": False}
        return self._workspaces.change(record.id, changes, _is_taking(record, capture))

    def no_longer_unsaved(self, workspace_id: str, checkpoint_id: str, *, is_saved: bool = True) -> None:
        """Record that a checkpoint has reached S3 or, with `is_saved` false, that it never will."""
        changes = {"previous": checkpoint_id} if is_saved else {}
        waiting = Attr("unsaved").contains(checkpoint_id)
        self._workspaces.change(workspace_id, changes, waiting, discard={"unsaved": {checkpoint_id}})

    def resume(
        self,
        record: Workspace,
        place: tuple[Host, Reservation] | None,
        now: float,
        ends_at: float,
        memory: bool,
        along: Sequence[Update],
    ) -> Workspace | None:
        """Move a paused workspace to `starting`, in its next generation.

        `place` is its new host and reservation, or None to use the reservation that it still has.
        """
        changes: Item = {
            "state": "starting",
            "generation": record.generation + 1,
            "running_since": now,
            "ends_at": ends_at,
            "restore_memory": memory,
            "was_warm": False,
            "is_released": False,
            "problem": None,
            "boot_failed_at": None,
            "capture": None,
            "is_asleep": False,
            "woken_in": to_item(record.run) if record.is_asleep else None,
        }
        if place:
            host, reservation = place
            changes |= {"host": host.id, "address": host.address, "booking": reservation.booking}
            changes[HOST_INDEX.partition_key] = host.id
        paused = Attr("state").eq("paused") & as_in(record) & Attr("is_released").eq(place is not None)
        if record.is_moving:  # its owner may have paused it since, or changed its timeout
            paused &= _is_moving_as_in(record)
        if record.is_asleep:  # likewise
            paused &= _is_asleep_as_in(record)

        def by_this_call(item: Item) -> bool:
            return place is not None and item.get("booking") == place[1].booking

        return self._workspaces.change(record.id, changes, paused, is_done=by_this_call, along=along)

    def resume_failed(self, record: Workspace, why: str, boot_failed_at: float | None = None) -> Workspace | None:
        """Move a workspace back to `paused`, with its checkpoint, so that nothing is lost."""
        changes: Item = {"state": "paused", "problem": why[-2000:], "boot_failed_at": boot_failed_at}
        if boot_failed_at:  # another host would fail too
            changes["is_moving"] = False
        elif record.woken_in:
            changes["is_asleep"] = True
        return self._workspaces.change(record.id, changes, Attr("state").eq("starting") & as_in(record))

    def roll_back(self, record: Workspace, checkpoint: Checkpoint, why: str, now: float) -> Workspace | None:
        """Pause a workspace whose disk is lost, at an earlier checkpoint that is in S3."""
        changes = {
            "state": "paused",
            "paused_at": record.paused_at if record.state == "paused" else now,
            "source": checkpoint.id,
            "disk_checkpoint": checkpoint.id,
            "restore_memory": checkpoint.memory,
            "rollback": to_item(Rollback(at=now, reason=why, checkpoint_at=checkpoint.created_at)),
            "is_moving": False,  # its owner must learn of the loss before it runs on
            "is_asleep": False,
        }
        changes |= dict.fromkeys(["capture", "unsaved", "problem"])
        return self._workspaces.change(record.id, changes, needs_host_as_in(record))

    def set_retention(self, workspace_id: str, team: str, now: float, seconds: int | None) -> Workspace | None:
        return self._set_option(workspace_id, team, now, {"keep_paused": seconds})

    def set_options(self, workspace_id: str, team: str, now: float, **options: Any) -> Workspace | None:
        """Change fields that only the workspace's owner sets, such as its metadata."""
        return self._set_option(workspace_id, team, now, options)

    def set_auto_stop(self, workspace_id: str, team: str, now: float, seconds: int | None) -> Workspace | None:
        return self._set_option(workspace_id, team, now, {"auto_stop": seconds, "active_at": now})

    def note_activity(self, workspace_id: str, team: str, now: float) -> Workspace | None:
        """Restart the count towards a workspace's `auto_stop`, as a request to it would."""
        return self._set_option(workspace_id, team, now, {"active_at": now})

    def cancel_move(self, workspace_id: str, team: str, now: float) -> Workspace | None:
        """Cancel the automatic resume of a workspace that was paused to change hosts, so that it stays paused."""
        return self._set_option(workspace_id, team, now, {"is_moving": False})

    def set_deadline_while_moving(self, record: Workspace, ends_at: float) -> Workspace | None:
        """Change the deadline of a workspace that is pausing or paused to change hosts, and so the time it has left."""
        unchanged = Attr("state").eq(record.state) & _is_moving_as_in(record) & as_in(record)
        return self._workspaces.change(record.id, {"ends_at": ends_at}, unchanged)

    def _set_option(self, workspace_id: str, team: str, now: float, changes: Item) -> Workspace | None:
        return self._workspaces.change(workspace_id, changes, exists_for(team, now))

    def expire(self, record: Workspace, now: float) -> Workspace | None:
        """End a paused workspace whose retention, or a sleeping one whose timeout, has run out. A resume wins."""
        paused = Attr("state").eq("paused") & as_in(record)
        if record.is_asleep:
            paused &= _is_asleep_as_in(record)
        return self._workspaces.end(record.id, "expired", now, paused, team=record.team)


def _is_moving_as_in(record: Workspace) -> ConditionBase:
    return Attr("is_moving").eq(True) & _has_deadline_of(record)


def _is_asleep_as_in(record: Workspace) -> ConditionBase:
    return Attr("is_asleep").eq(True) & _has_deadline_of(record)


def _has_deadline_of(record: Workspace) -> ConditionBase:
    # A range, because DynamoDB keeps more digits of a sum than a float has.
    return Attr("ends_at").gte(record.ends_at - 0.001) & Attr("ends_at").lte(record.ends_at + 0.001)


def _is_taking(record: Workspace, capture: Capture) -> ConditionBase:
    return Attr("capture.id").eq(capture.id) & as_in(record)
