"""The records of checkpoints: those of pauses and forks, and the snapshots that teams keep."""

import re
from collections.abc import Iterator
from typing import Literal

from boto3.dynamodb.conditions import Attr
from pydantic import Field

from sandyard.spec.base import StoredRecord
from sandyard.spec.runtime.table import PARTITION_KEY
from sandyard.store.dynamo.table import Item, Table, key, listed_in, to_item, to_record
from sandyard.store.workspaces.model import Capture, CheckpointKind, Workspace, position_of

_ID_PATTERN = re.compile(r"snap-[a-z0-9]{20}")


class Checkpoint(StoredRecord):
    """The record of a workspace's saved disk and memory. The data itself is in S3 once `is_saved`."""

    format: Literal[1] = 1
    id: str
    kind: CheckpointKind
    team: str
    workspace: str
    started_from: str | None = None  # the checkpoint that its workspace was created from
    image: str
    version: str
    host: str
    fingerprint: str | None = None
    memory: bool = True  # whether that was asked for
    # The size of its workspace, if that was not its image's.
    cpus: int | None = None
    memory_mib: int | None = None
    created_at: float
    env: dict[str, str] = Field(default={}, repr=False)
    name: str | None = None
    is_saved: bool = False
    is_promised: bool = False  # the API has answered with it, although it was not yet saved and perhaps not yet taken
    deleted_at: float | None = None  # hidden from then on, and removed once nothing can be starting from it

    @classmethod
    def of(cls, record: Workspace, capture: Capture, fingerprint: str | None, now: float) -> "Checkpoint":
        """Return the record for a workspace's capture, on a host with this fingerprint."""
        return cls(
            id=capture.id,
            kind=capture.kind,
            memory=capture.memory,
            team=record.team or "",
            workspace=record.id,
            started_from=record.started_from,
            image=record.image,
            version=record.version,
            host=record.host,
            fingerprint=fingerprint,
            cpus=record.cpus if record.is_resized else None,
            memory_mib=record.memory_mib if record.is_resized else None,
            created_at=now,
            env=record.env if capture.kind == "snapshot" else {},
        )

    @property
    def is_usable(self) -> bool:
        return (self.is_saved or self.is_promised) and self.deleted_at is None

    @property
    def position(self) -> str:
        return position_of(self.created_at, self.id)


def is_checkpoint_id(text: str) -> bool:
    return _ID_PATTERN.fullmatch(text) is not None


def is_on_its_way(checkpoint_id: str, owner: Workspace) -> bool:
    """Return whether the workspace's host is still taking or uploading this checkpoint."""
    return checkpoint_id in owner.unsaved or (owner.capture is not None and owner.capture.id == checkpoint_id)


def snapshot_of(checkpoint_id: str) -> str:
    """Return the id under which a checkpoint's data is stored in S3."""
    return f"checkpoints/{checkpoint_id}"


def _key(checkpoint_id: str) -> Item:
    return key(f"checkpoint#{checkpoint_id}")


def _name_key(team: str, name: str) -> Item:
    return key(f"snapshot-names#{team}", name)


def _list(team: str, snapshots: bool) -> str:
    return f"{'snapshots' if snapshots else 'checkpoints'}#{team}"


class Checkpoints:
    """Reads and writes checkpoints' records, and the names of teams' snapshots."""

    def __init__(self, table: Table) -> None:
        self._table = table

    def add(self, checkpoint: Checkpoint) -> None:
        listing = listed_in(_list(checkpoint.team, checkpoint.kind == "snapshot"), checkpoint.position)
        self._table.put(_key(checkpoint.id) | to_item(checkpoint) | listing, only_if=Attr(PARTITION_KEY).not_exists())

    def get(self, checkpoint_id: str) -> Checkpoint | None:
        return to_record(Checkpoint, self._table.get(_key(checkpoint_id)))

    def find_snapshot(self, team: str, id_or_name: str) -> Checkpoint | None:
        """Return one of the team's own snapshots by id or name, if it is saved or promised, and not deleted."""
        checkpoint_id = id_or_name if is_checkpoint_id(id_or_name) else self._id_named(team, id_or_name)
        found = self.get(checkpoint_id) if checkpoint_id else None
        return found if found and found.team == team and found.kind == "snapshot" and found.is_usable else None

    def of_team(self, team: str, *, snapshots: bool, beyond: str | None = None) -> Iterator[Checkpoint]:
        """Yield the team's snapshots, or else its other checkpoints, newest first."""
        return map(
            Checkpoint.model_validate, self._table.listing(_list(team, snapshots), oldest_first=False, beyond=beyond)
        )

    def mark_saved(self, checkpoint_id: str) -> None:
        self._change(checkpoint_id, {"is_saved": True})

    def promise(self, checkpoint: Checkpoint) -> None:
        """Make a checkpoint usable before it is in S3, writing its record if its host has not done so yet."""
        self.add(checkpoint)
        self._change(checkpoint.id, {"is_promised": True})

    def give_name(self, checkpoint: Checkpoint, name: str) -> None:
        """Name a snapshot, taking the name from any other that had it."""
        earlier = self._id_named(checkpoint.team, name)
        self._change(checkpoint.id, {"name": name})
        self._table.put(_name_key(checkpoint.team, name) | {"id": checkpoint.id})
        if earlier and earlier != checkpoint.id:
            self._change(earlier, {"name": None})

    def mark_deleted(self, checkpoint: Checkpoint, now: float) -> None:
        self._change(checkpoint.id, {"deleted_at": now, "env": None})
        if checkpoint.name and self._id_named(checkpoint.team, checkpoint.name) == checkpoint.id:
            self._table.delete(_name_key(checkpoint.team, checkpoint.name))

    def forget(self, checkpoint_id: str) -> None:
        self._table.delete(_key(checkpoint_id))

    def _id_named(self, team: str, name: str) -> str | None:
        named = self._table.get(_name_key(team, name)) if name else None
        return str(named["id"]) if named else None

    def _change(self, checkpoint_id: str, changes: Item) -> None:
        self._table.update(_key(checkpoint_id), changes, only_if=Attr(PARTITION_KEY).exists())
