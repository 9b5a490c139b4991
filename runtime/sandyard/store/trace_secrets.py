"""The values that a workspace's trace masks, stored with each checkpoint for whatever starts from it."""

import json
from typing import Literal, Self

from pydantic import Field

from sandyard.spec.base import Stored
from sandyard.spec.units import KIB
from sandyard.store.table import Item, Table, key, to_item, to_record

# Half of what a trace can mask, so that the next generation has room for its own; and within a DynamoDB item.
MAX_VALUES = 2048
MAX_BYTES = 300 * KIB


class CheckpointSecrets(Stored):
    format: Literal[1] = 1
    values: list[tuple[str, str]] = Field(default=[], repr=False)  # each with its variable's name, the oldest first
    is_complete: bool = True

    @classmethod
    def newest_of(cls, secrets: dict[str, str], is_complete: bool) -> Self:
        """As many as the limits allow."""
        kept: list[tuple[str, str]] = []
        room = MAX_BYTES
        for pair in reversed(secrets.items()):
            if len(kept) < MAX_VALUES and (size := len(json.dumps(pair))) <= room:
                kept.append(pair)
                room -= size
        return cls(values=kept[::-1], is_complete=is_complete and len(kept) == len(secrets))


def _key(checkpoint_id: str) -> Item:
    return key(f"checkpoint#{checkpoint_id}", "secrets")


class TraceSecrets:
    def __init__(self, table: Table) -> None:
        self._table = table

    def get(self, checkpoint_id: str) -> CheckpointSecrets:
        return to_record(CheckpointSecrets, self._table.get(_key(checkpoint_id))) or CheckpointSecrets()

    def put(self, checkpoint_id: str, secrets: CheckpointSecrets) -> None:
        self._table.put(_key(checkpoint_id) | to_item(secrets))

    def forget(self, checkpoint_id: str) -> None:
        self._table.delete(_key(checkpoint_id))
