"""The records of creates that wait for their template's build. Hosts cannot read them."""

from typing import Literal

from sandyard.spec.base import StoredRecord
from sandyard.spec.runtime.table import TTL_ATTRIBUTE
from sandyard.spec.units import DAY
from sandyard.store.dynamo.table import Item, Table, key, to_item, to_record
from sandyard.store.images.builds import Version
from sandyard.store.workspaces.model import Claim, is_workspace_id

KEEP_SECONDS = DAY


class PendingCreate(StoredRecord):
    """A workspace that has an id and a claim, and no version to start from yet."""

    format: Literal[1] = 1
    id: str
    claim: Claim
    version: Version  # the build's first attempt


def _key(workspace_id: str) -> Item:
    return key(f"pending#{workspace_id}")


class PendingCreates:
    """Reads and writes pending creates. DynamoDB deletes an expired item days late, so age is checked here."""

    def __init__(self, table: Table) -> None:
        self._table = table

    def add(self, pending: PendingCreate) -> None:
        expiry = {TTL_ATTRIBUTE: int(pending.claim.started_at) + KEEP_SECONDS}
        self._table.put(_key(pending.id) | to_item(pending) | expiry)

    def find(self, team: str, workspace_id: str, now: float) -> PendingCreate | None:
        found = to_record(PendingCreate, self._table.get(_key(workspace_id))) if is_workspace_id(workspace_id) else None
        return found if found and found.claim.team == team and now < found.claim.started_at + KEEP_SECONDS else None

    def forget(self, workspace_id: str) -> None:
        self._table.delete(_key(workspace_id))
