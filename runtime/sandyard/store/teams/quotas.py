"""A team's quotas, as permits that are taken in the same transaction that writes the workspace.

A permit need not be returned. Whoever finds none free clears those that their workspaces no longer need, so a crash
leaks nothing and hosts need no access here.
"""

import zlib
from collections.abc import Iterable
from dataclasses import dataclass
from math import ceil
from typing import Literal, NamedTuple

from boto3.dynamodb.conditions import Attr

from sandyard.spec.runtime.table import PARTITION_KEY
from sandyard.store.dynamo.table import Item, Table, Update, key
from sandyard.store.workspaces.model import Workspace
from sandyard.store.workspaces.pauses import Pauses
from sandyard.store.workspaces.records import Workspaces

QuotaKind = Literal["running", "paused"]

# Each shard is a partition of its own, and this many running permits stay within one write unit.
PERMITS_PER_SHARD = 32


class PermitHolder(NamedTuple):
    """What a quota permit is held for: one run of a workspace (see `Workspace.run`), or one of its pauses.

    Neither ever repeats, so a finished holder's permit is always safe to free.
    """

    workspace: str
    generation: int = 0
    pause: str = ""

    @property
    def name(self) -> str:
        return ":".join(map(str, self))

    @classmethod
    def named(cls, name: str) -> "PermitHolder":
        workspace, generation, pause = name.split(":")
        return cls(workspace, int(generation), pause)


@dataclass(frozen=True)
class QuotaShard:
    """One item that has up to `PERMITS_PER_SHARD` of a quota's permits."""

    name: str
    kind: QuotaKind
    permits: int

    @property
    def key(self) -> Item:
        return key(self.name)

    def take(self, holder: PermitHolder) -> Update:
        """Return the update that takes a permit, which fails its transaction if the shard is full."""
        taken = Attr("taken")
        free = taken.not_exists() | taken.size().lt(self.permits) | taken.contains(holder.name)
        return Update(self.key, add={"taken": {holder.name}}, only_if=free)


@dataclass(frozen=True)
class Quota:
    """A team's limit on its running, or on its paused, workspaces."""

    team: str
    kind: QuotaKind
    limit: int

    @property
    def shards(self) -> list[QuotaShard]:
        return [self._shard(number) for number in range(ceil(self.limit / PERMITS_PER_SHARD))]

    def home_shard(self, workspace_id: str) -> QuotaShard:
        """Return the quota shard in which a workspace first looks for a permit, chosen by a hash of its id.

        That spreads concurrent requests over the shards, and tells a kill where to free the permit.
        """
        return self._shard(zlib.crc32(workspace_id.encode()) % self.limit // PERMITS_PER_SHARD)

    def _shard(self, number: int) -> QuotaShard:
        permits = min(PERMITS_PER_SHARD, self.limit - number * PERMITS_PER_SHARD)
        return QuotaShard(f"quota#{self.team}#{self.kind}#{number}", self.kind, permits)


def _needs_permit(holder: PermitHolder, record: Workspace | None, kind: QuotaKind, now: float) -> bool:
    if record and kind == "paused" and record.keeps_disk(now):  # as a paused workspace does, from its create on
        return record.disk_checkpoint is not None or not record.is_released
    if record is None or record.state == "ended":
        return False
    if kind == "running":
        # One that sleeps keeps its permit, so that it can always wake.
        return record.run.generation == holder.generation and (record.state != "paused" or record.is_asleep)
    # One that will pause by itself has its permit all along: its host could not be refused one without losing work.
    is_this_pause = (record.generation, record.last_capture) == (holder.generation, holder.pause)
    return record.auto_pause or (is_this_pause and record.state in ("pausing", "paused"))


class Quotas:
    """Reads and frees quota permits. `QuotaShard.take` takes one."""

    def __init__(self, table: Table, workspaces: Workspaces) -> None:
        self._table = table
        self._workspaces = workspaces
        self._pauses = Pauses(workspaces)

    def read(self, shards: Iterable[QuotaShard]) -> dict[QuotaShard, set[str]]:
        """Return the names of each shard's permit holders."""
        by_name = {shard.name: shard for shard in shards}
        items = {item[PARTITION_KEY]: item for item in self._table.get_many([shard.key for shard in by_name.values()])}
        return {shard: items.get(name, {}).get("taken", set()) for name, shard in by_name.items()}

    def clear(self, shard: QuotaShard, taken: set[str], now: float) -> bool:
        """Free the permits that their holders no longer need, and return whether there were any."""
        holders = [PermitHolder.named(name) for name in sorted(taken)]
        records = self._workspaces.get_many({holder.workspace for holder in holders})
        for record in list(records.values()):
            if record.is_asleep:
                records[record.id] = self._pauses.time_out_asleep(record, now) or record
            # Until it has ended, an extension may yet land. Its host ends it after any snapshot that was promised.
            elif record.state != "ended" and not record.exists(now) and not record.capture:
                records[record.id] = self._workspaces.expire(record, now) or record
        left = {each.name for each in holders if not _needs_permit(each, records.get(each.workspace), shard.kind, now)}
        if left:
            self._table.write(Update(shard.key, discard={"taken": left}))
        return bool(left)

    def free_permit(self, quota: Quota, ended: Workspace) -> None:
        """Free an ended workspace's permit if it is in its home shard, which saves a later create from clearing it."""
        holder = PermitHolder(ended.id, ended.run.generation)
        self._table.write(Update(quota.home_shard(ended.id).key, discard={"taken": {holder.name}}))
