"""Reads workspaces' records, and writes the state transitions from start to end. Each is one conditional write."""

from collections.abc import Collection, Iterator, Sequence
from itertools import islice
from typing import Any, Literal, NamedTuple

from boto3.dynamodb.conditions import Attr, ConditionBase, Key

from sandyard.spec.egress.restriction import NetworkRestriction
from sandyard.spec.runtime.host import DEFAULT_FLEET
from sandyard.spec.runtime.table import HOST_INDEX, PARTITION_KEY, POOL_INDEX, TEAM_INDEX, TTL_ATTRIBUTE
from sandyard.spec.units import DAY
from sandyard.store.dynamo.table import Item, Table, Update, key, listed_in, to_item, to_record
from sandyard.store.hosts.model import Host
from sandyard.store.hosts.reservations import POOL_BOOKING
from sandyard.store.images.builds import Version
from sandyard.store.workspaces.model import (
    Claim,
    EndReason,
    Restart,
    Workspace,
    is_workspace_id,
    new_workspace,
    position_of,
)

ACTIVE = Attr("state").is_in(["starting", "running"])

_RESUMING = Attr("state").eq("starting") & Attr("generation").gt(0)
_PREFIX = "workspace#"
_MOVING = "moving"  # in the host index, in place of a host's id: workspaces that are between hosts
_ASLEEP = "asleep#"  # likewise, with a fleet's name: workspaces that sleep, and will need a host when they wake
_KEEP_ENDED_SECONDS = 7 * DAY
_OUT_OF_POOL = dict.fromkeys([POOL_INDEX.partition_key, POOL_INDEX.sort_key])
_UNLISTED = dict.fromkeys([TEAM_INDEX.partition_key, TEAM_INDEX.sort_key])


class WarmCandidate(NamedTuple):
    """A warm workspace that a create may try to claim.

    It comes from the pool's index, with all that a create needs, so no record is read.
    """

    id: str  # random, and so is the index's order
    host: str
    address: str

    def taken_by(self, claim: Claim, version: Version) -> Workspace:
        """Return the record as it is after a successful claim, without reading it."""
        place = Host(id=self.host, address=self.address, first_seen_at=0)
        return new_workspace(self.id, version, place, claim).model_copy(
            update={"state": _state_once_claimed(version), "was_warm": True, "booking": POOL_BOOKING}
        )


def _state_once_claimed(version: Version) -> str:
    return "starting" if version.has_on_claim else "running"


def _pool(version_name: str, shard: int, fleet: str) -> str:
    return f"{version_name}#{shard}" if fleet == DEFAULT_FLEET else f"{version_name}#{shard}#{fleet}"


def _key(workspace_id: str) -> Item:
    return key(_PREFIX + workspace_id)


def _listing(claim: Claim, workspace_id: str) -> Item:
    return listed_in(f"workspaces#{claim.team}", position_of(claim.started_at, workspace_id))


def live_for(team: str, now: float) -> ConditionBase:
    """Return the condition that a workspace is the team's, is starting or running, and has not timed out."""
    return Attr("team").eq(team) & ACTIVE & (Attr("ends_at").gt(now) | Attr("auto_pause").eq(True) | _RESUMING)


def exists_for(team: str, now: float) -> ConditionBase:
    """Return the condition that a workspace is the team's, and is live, pausing or paused."""
    has_timed_out_asleep = Attr("is_asleep").eq(True) & Attr("ends_at").lte(now) & ~Attr("auto_pause").eq(True)
    is_stopped = Attr("state").eq("pausing") | (Attr("state").eq("paused") & ~has_timed_out_asleep)
    return live_for(team, now) | (Attr("team").eq(team) & is_stopped)


def as_in(record: Workspace) -> ConditionBase:
    """Return the write condition that the workspace has not changed host, or been resumed, since `record` was read.

    This is what stops a stale host from changing it.
    """
    return Attr("host").eq(record.host) & Attr("generation").eq(record.generation)


def needs_host_as_in(record: Workspace) -> ConditionBase:
    """Return the write condition that the workspace's latest state is still only on its host.

    It also requires `as_in(record)`, and that no checkpoint has reached S3 since `record` was read.
    """
    unsaved_pause = Attr("state").eq("paused") & Attr("unsaved").contains(record.source or "")
    on_host = Attr("state").is_in(["warm", "starting", "running", "pausing"]) | unsaved_pause
    same_previous = Attr("previous").eq(record.previous) if record.previous else Attr("previous").not_exists()
    return on_host & same_previous & as_in(record)


class Workspaces:
    """Reads and writes workspaces' records.

    A transition returns the new record, or None if the workspace was no longer in the state that it needs.
    """

    def __init__(self, table: Table) -> None:
        self._table = table

    def get(self, workspace_id: str) -> Workspace | None:
        if not is_workspace_id(workspace_id):
            return None
        return to_record(Workspace, self._table.get(_key(workspace_id)))

    def get_many(self, ids: Collection[str]) -> dict[str, Workspace]:
        items = self._table.get_many([_key(workspace_id) for workspace_id in sorted(ids)])
        return {item["id"]: Workspace.model_validate(item) for item in items}

    def warm_candidates(
        self,
        version_name: str,
        limit: int,
        shard: int = 0,
        start: str | None = None,
        *,
        ascending: bool = True,
        fleet: str = DEFAULT_FLEET,
    ) -> list[WarmCandidate]:
        """Return warm workspaces from one shard of a version's pool. The index lags, so only the claim decides."""
        where: ConditionBase = Key(POOL_INDEX.partition_key).eq(_pool(version_name, shard, fleet))
        if start:
            where &= Key(POOL_INDEX.sort_key).gte(start) if ascending else Key(POOL_INDEX.sort_key).lt(start)
        items = islice(self._table.query(where, POOL_INDEX, ascending=ascending, page_size=limit), limit)
        return [WarmCandidate(*item[POOL_INDEX.sort_key].split(" ")) for item in items]

    def warm_ids(self, version_name: str, limit: int, fleet: str = DEFAULT_FLEET) -> list[str]:
        return [candidate.id for candidate in self.warm_candidates(version_name, limit, fleet=fleet)]

    def ids_on_host(self, host: str) -> set[str]:
        """Return the ids of the workspaces that a host has not cleaned up.

        The index lags, so a missing id proves nothing.
        """
        items = self._table.query(Key(HOST_INDEX.partition_key).eq(host), HOST_INDEX)
        return {item[PARTITION_KEY].removeprefix(_PREFIX) for item in items}

    def ids_between_hosts(self) -> set[str]:
        """Return the ids of the workspaces that have left one host and wait for another. The index lags."""
        return self.ids_on_host(_MOVING)

    def ids_asleep(self, fleet: str, limit: int) -> list[str]:
        """Return the ids of some workspaces that fell asleep on a fleet. One stays listed until it is released anew."""
        items = self._table.query(Key(HOST_INDEX.partition_key).eq(_ASLEEP + fleet), HOST_INDEX, page_size=limit)
        return [item[PARTITION_KEY].removeprefix(_PREFIX) for item in islice(items, limit)]

    def of_team(self, team: str, *, oldest_first: bool = False, beyond: str | None = None) -> Iterator[Workspace]:
        """Yield a team's workspaces that have not ended, by start time, after the `Workspace.position` in `beyond`."""
        return map(Workspace.model_validate, self._table.listing(f"workspaces#{team}", oldest_first, beyond))

    def ended_of_team(self, team: str, *, oldest_first: bool = False, beyond: str | None = None) -> Iterator[Workspace]:
        """Yield, as `of_team` does, a team's workspaces that have ended and are not yet archived as runs."""
        return map(Workspace.model_validate, self._table.listing(f"ended#{team}", oldest_first, beyond))

    def unlist(self, ended_id: str) -> None:
        """Take a workspace that has been archived as a run out of `ended_of_team`."""
        self._table.write(Update(_key(ended_id), _UNLISTED))

    def add(self, workspace: Workspace, along: Sequence[Update] = ()) -> None:
        """Write a new record, unless it exists: a retry must not undo what has happened to it since."""
        fields = to_item(workspace) | {HOST_INDEX.partition_key: workspace.host, "unsaved": None}
        if workspace.state == "warm":
            fields[POOL_INDEX.partition_key] = _pool(workspace.version_name, workspace.pool_shard, workspace.pool_fleet)
            fields[POOL_INDEX.sort_key] = " ".join(WarmCandidate(workspace.id, workspace.host, workspace.address))
        elif workspace.team:
            fields |= _listing(workspace, workspace.id)
        self._table.write(Update(_key(workspace.id), fields, only_if=Attr(PARTITION_KEY).not_exists()), along)

    def claim(self, workspace_id: str, version: Version, claim: Claim, along: Sequence[Update] = ()) -> bool:
        """Give a warm workspace to a team, and return whether that succeeded.

        A retry after a lost reply recognises its own claim, so it takes no second workspace and undoes nothing.
        """
        changes = to_item(claim, with_defaults=False) | _listing(claim, workspace_id) | _OUT_OF_POOL
        taking = Update(
            _key(workspace_id),
            changes | {"state": _state_once_claimed(version)},
            only_if=Attr("state").eq("warm"),
            is_done=lambda item: claim.claim_id is not None and item.get("claim_id") == claim.claim_id,
        )
        return self._table.write(taking, along)

    def mark_running(
        self, record: Workspace, origin: str | None, memory_lost: bool = False, resume_seconds: float = 0
    ) -> Workspace | None:
        """Record that a workspace has started.

        The time that a resume took is added to the deadline, so the timeout counts from now.
        """
        changes = {"state": "running", "origin": origin, "memory_lost": memory_lost, "is_moving": False}
        changes["disk_checkpoint"] = None
        delay = dict.fromkeys(["running_since", "ends_at"], resume_seconds) if resume_seconds > 0 else None
        return self.change(record.id, changes, Attr("state").eq("starting") & as_in(record), add=delay)

    def note_restart(self, record: Workspace, restart: Restart) -> Workspace | None:
        changes = {"restart": to_item(restart), "memory_lost": True}
        return self.change(record.id, changes, Attr("state").eq("running") & as_in(record))

    def set_deadline(self, workspace_id: str, team: str, now: float, ends_at: float) -> Workspace | None:
        return self.change(workspace_id, {"ends_at": ends_at}, live_for(team, now))

    def extend_deadline(self, workspace_id: str, team: str, now: float, ends_at: float) -> Workspace | None:
        return self.change(workspace_id, {"ends_at": ends_at}, live_for(team, now) & Attr("ends_at").lte(ends_at))

    def set_network(self, workspace_id: str, team: str, now: float, network: NetworkRestriction) -> Workspace | None:
        return self.change(workspace_id, {"network": to_item(network), "network_set_at": now}, exists_for(team, now))

    def kill(self, workspace_id: str, team: str, now: float) -> Workspace | None:
        def by_this_call(item: Item) -> bool:
            return (item.get("team"), item.get("end_reason"), float(item.get("ended_at", -1))) == (team, "killed", now)

        return self.end(workspace_id, "killed", now, exists_for(team, now), team=team, is_done=by_this_call)

    def expire(self, record: Workspace, now: float) -> Workspace | None:
        """End a workspace that has timed out.

        An extension that was acknowledged first wins, and a resume is never expired.
        """
        timed_out = ACTIVE & ~_RESUMING & Attr("ends_at").lte(now) & as_in(record)
        return self.end(record.id, "expired", now, timed_out, team=record.team)

    def retire(self, workspace_id: str, now: float) -> Workspace | None:
        """End a warm workspace. A claim that came first wins."""
        return self.end(workspace_id, "retired", now, Attr("state").eq("warm"))

    def retire_builder(self, workspace_id: str, now: float) -> Workspace | None:
        return self.end(workspace_id, "retired", now, ACTIVE & Attr("build").exists())

    def fail(self, record: Workspace, now: float, reason: Literal["failed", "lost"], detail: str) -> Workspace | None:
        """End a workspace that failed or was lost.

        One that is paused with its checkpoint in S3 is left alone, as it no longer depends on a host.
        """
        return self.end(record.id, reason, now, needs_host_as_in(record), detail[-2000:], record.team)

    def note_final_disk(self, ended_id: str, checkpoint_id: str) -> None:
        """Record that an ended workspace's host has its final disk to upload.

        It needs no condition, since an ended workspace never changes its state or its host.
        """
        self._table.write(Update(_key(ended_id), {"disk_checkpoint": checkpoint_id}, add={"unsaved": {checkpoint_id}}))

    def stop_keeping_disk(self, ended_id: str, problem: str | None = None) -> None:
        """Leave an ended workspace's final disk to retention, and its permit to others."""
        self._table.write(Update(_key(ended_id), {"keep_disk": None, "problem": problem}))

    def release(self, record: Workspace, now: float) -> bool:
        """Record that the host has cleaned up an ended or paused workspace. Safe to repeat."""
        listed_as = _MOVING if record.state == "paused" and record.is_moving else None
        if record.state == "paused" and record.is_asleep:
            listed_as = _ASLEEP + record.pool_fleet
        changes: Item = {HOST_INDEX.partition_key: listed_as, "is_released": True, "unsaved": None, "capture": None}
        if record.state == "ended":
            changes |= _erase_secrets_and_expire(now)
        held = Attr("state").is_in(["ended", "paused"]) & Attr("state").eq(record.state)
        return self.change(record.id, changes, held & as_in(record)) is not None

    def end(
        self,
        workspace_id: str,
        reason: EndReason,
        now: float,
        only_if: ConditionBase,
        detail: str | None = None,
        team: str | None = None,
        **more: Any,
    ) -> Workspace | None:
        """End a workspace if `only_if` is met, and move it from the pool or its team's list to `ended_of_team`."""
        changes: Item = {"state": "ended", "ended_at": now, "end_reason": reason, "end_detail": detail, "capture": None}
        changes |= _OUT_OF_POOL | _moved_to_ended(workspace_id, team)
        ended = self.change(workspace_id, changes, only_if, **more)
        if ended and ended.team and not team:  # it was claimed after the caller read it
            self._table.write(Update(_key(workspace_id), _moved_to_ended(workspace_id, ended.team)))
        if ended and ended.is_released:  # it was paused, so no host will do this
            self._table.write(Update(_key(workspace_id), _erase_secrets_and_expire(now)))
        return ended

    def change(self, workspace_id: str, assign: Item, only_if: ConditionBase, **more: Any) -> Workspace | None:
        """Make one conditional write, for the store's own transitions. `more` is passed to `Table.update`."""
        if not is_workspace_id(workspace_id):
            return None
        return to_record(Workspace, self._table.update(_key(workspace_id), assign, only_if=only_if, **more))


def _moved_to_ended(workspace_id: str, team: str | None) -> Item:
    """Return the change that moves a record to its team's list of ended workspaces, where it keeps its position."""
    shard = listed_in(f"ended#{team}", workspace_id)[TEAM_INDEX.partition_key]
    return {TEAM_INDEX.partition_key: shard if team else None}


def _erase_secrets_and_expire(now: float) -> Item:
    return dict.fromkeys(["env", "token", "traffic_token"]) | {TTL_ATTRIBUTE: int(now) + _KEEP_ENDED_SECONDS}
