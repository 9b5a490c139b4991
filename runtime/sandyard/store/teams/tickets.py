"""Tickets that hand an API key to a browser, once, so that the key itself is in no URL, log or history.

The table has the ticket's hash, and the key encrypted with a pad that is derived from the ticket. Neither the record
nor the ticket gives the key without the other.
"""

import hashlib
import secrets

from sandyard.spec.runtime.table import TTL_ATTRIBUTE
from sandyard.store.dynamo.table import Item, Table, key

TICKET_SECONDS = 120


class Tickets:
    """Issues and redeems tickets."""

    def __init__(self, table: Table) -> None:
        self._table = table

    def issue(self, api_key: str, now: float) -> str:
        ticket = secrets.token_hex(32)
        encrypted = _apply_pad(ticket, api_key.encode()).hex()
        self._table.put(_key(ticket) | {"encrypted_key": encrypted, TTL_ATTRIBUTE: int(now) + TICKET_SECONDS})
        return ticket

    def redeem(self, ticket: str, now: float) -> str | None:
        """Return a ticket's API key, or None if the ticket is unknown, used or expired."""
        item = self._table.take(_key(ticket))
        if item is None or now >= item[TTL_ATTRIBUTE]:  # DynamoDB may keep an expired item for days
            return None
        return _apply_pad(ticket, bytes.fromhex(item["encrypted_key"])).decode()


def _key(ticket: str) -> Item:
    return key(f"ticket#{hashlib.sha256(ticket.encode()).hexdigest()}")


def _apply_pad(ticket: str, data: bytes) -> bytes:
    pad = hashlib.shake_256(ticket.encode()).digest(len(data))
    return bytes(a ^ b for a, b in zip(data, pad, strict=True))
