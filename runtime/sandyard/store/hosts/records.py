"""Reads and writes hosts' records, and the host index that lists them."""

from collections.abc import Iterable

from boto3.dynamodb.conditions import Attr, ConditionBase, Key

from sandyard.spec.runtime.host import DEFAULT_FLEET
from sandyard.spec.runtime.table import PARTITION_KEY, SORT_KEY, TTL_ATTRIBUTE
from sandyard.spec.units import DAY
from sandyard.store.dynamo.table import Item, Table, Update, key, to_item, to_record
from sandyard.store.hosts.model import Host, HostCapacity, HostReport
from sandyard.store.hosts.reservations import Reservation

# In DynamoDB, the attribute `rooms` is the set of a host's reservations.
_INDEX = "hosts"
_KEEP_LOST_SECONDS = 30 * DAY
_HAS_LEASE = Attr(PARTITION_KEY).exists() & Attr("lost_at").not_exists()


def _key(host_id: str) -> Item:
    return key(f"host#{host_id}")


def _sums(reservation: Reservation, sign: int) -> Item:
    return {"used_mib": sign * reservation.memory_mib, "used_disk_mib": sign * reservation.disk_mib, "used_slots": sign}


class Hosts:
    """The hosts' records, each in its own partition.

    Every write needs the host's lease, which ends for good when the tick marks the host as lost.
    """

    def __init__(self, table: Table) -> None:
        self._table = table

    def index(self, *, consistent: bool = False) -> dict[str, HostCapacity]:
        """Return every host's free capacity, by id, in one query."""
        items = self._table.query(Key(PARTITION_KEY).eq(_INDEX), consistent=consistent)
        return {item[SORT_KEY]: HostCapacity.model_validate(item) for item in items}

    def get_many(self, ids: Iterable[str]) -> list[Host]:
        hosts = map(Host.model_validate, self._table.get_many([_key(host_id) for host_id in ids]))
        return sorted(hosts, key=lambda host: host.id)

    def all(self) -> list[Host]:
        return self.get_many(self.index(consistent=True))

    def register(self, host_id: str, now: float, fleet: str = DEFAULT_FLEET) -> Host:
        """Make the record unless it exists. The tick or the host may come first."""
        host = Host(id=host_id, fleet=fleet, first_seen_at=now)
        new = Update(_key(host_id), to_item(host) | {"rooms": None}, only_if=Attr(PARTITION_KEY).not_exists())
        if self._table.write(new, along=[Update(key(_INDEX, host_id), {"taken": 0, "fleet": fleet, "can_wake": True})]):
            return host
        return Host.model_validate(self._table.get(_key(host_id)))

    def heartbeat(self, host_id: str, report: HostReport, now: float) -> Host | None:
        """Store a host's report and return its record. Return None once the host has lost its lease."""
        host = self._change(host_id, report.model_dump(mode="json") | {"heartbeat_at": now, "suspected_at": None})
        if host:
            self._table.put(key(_INDEX, host_id) | to_item(host.capacity))
        return host

    def note_relaying(self, host_id: str, now: float) -> Host | None:
        return self._change(host_id, {"relaying_at": now})

    def reserve(self, host: Host, reservation: Reservation, slots: int) -> bool:
        """Reserve capacity on a host, and return whether it fitted.

        It is atomic, so racing callers never overfill it.
        """
        fits = Attr("used_mib").lte(host.offered_mib - reservation.memory_mib) & Attr("used_slots").lt(slots)
        if host.offered_disk_mib is not None:
            fits &= Attr("used_disk_mib").lte(host.offered_disk_mib - reservation.disk_mib)
        return self._take(
            host.id, reservation, only_if=fits & Attr("cordoned_at").not_exists() & Attr("not_admitting").not_exists()
        )

    def overbook(self, host_id: str, reservation: Reservation) -> None:
        """Reserve capacity even on a full host. A build would otherwise wait for ever behind a pool that refills."""
        self._take(host_id, reservation, only_if=_HAS_LEASE)

    def require_reservation(self, host_id: str, reservation: Reservation) -> Update:
        """Return a check, for a transaction, that the host is not lost and still has this reservation."""
        return Update(
            _key(host_id), add={"used_slots": 0}, only_if=_HAS_LEASE & Attr("rooms").contains(reservation.name)
        )

    def cancel_reservation(self, host_id: str, reservation: Reservation) -> None:
        is_reserved = _HAS_LEASE & Attr("rooms").contains(reservation.name)
        self._table.write(
            Update(
                _key(host_id), add=_sums(reservation, -1), discard={"rooms": {reservation.name}}, only_if=is_reserved
            )
        )

    def set_pool_targets(self, host_id: str, targets: dict[str, int], shards: dict[str, int] | None = None) -> None:
        self._change(host_id, {"pool_targets": targets, "pool_shards": shards})

    def set_build(self, host_id: str, version_name: str | None) -> None:
        self._change(host_id, {"build": version_name})

    def set_scheduled_event(self, host_id: str, code: str, at: float | None) -> Host | None:
        return self._change(host_id, {"scheduled_event": code, "scheduled_event_at": at})

    def cordon(self, host_id: str, now: float) -> None:
        """Stop new reservations on a host, so that it drains."""
        self._change_if(host_id, {"cordoned_at": now}, only_if=Attr("cordoned_at").not_exists())

    def suspect(self, host: Host, since: float | None) -> None:
        """Record since when a host has been silent, unless it has sent a heartbeat since `host` was read."""
        self._change_if(host.id, {"suspected_at": since}, only_if=_unheard_since(host))

    def mark_lost(self, host: Host, now: float) -> bool:
        """End a host's lease for good. Return False if it has sent a heartbeat since `host` was read."""
        return self._change_if(host.id, {"lost_at": now}, only_if=_unheard_since(host))

    def forget(self, host_id: str, now: float) -> None:
        """Remove a host from the index. Its record stays for a while, so that the machine cannot take a new lease."""
        self._table.write(Update(_key(host_id), {TTL_ATTRIBUTE: int(now) + _KEEP_LOST_SECONDS}))
        self._table.delete(key(_INDEX, host_id))

    def _take(self, host_id: str, reservation: Reservation, only_if: ConditionBase) -> bool:
        return self._table.write(
            Update(
                _key(host_id),
                add=_sums(reservation, 1) | {"rooms": {reservation.name}},
                only_if=_HAS_LEASE & only_if & ~Attr("rooms").contains(reservation.name),
                is_done=lambda item: reservation.name in item.get("rooms", ()) and "lost_at" not in item,
            )
        )

    def _change(self, host_id: str, assign: Item) -> Host | None:
        return to_record(Host, self._table.update(_key(host_id), assign, only_if=_HAS_LEASE))

    def _change_if(self, host_id: str, assign: Item, only_if: ConditionBase) -> bool:
        return self._table.write(Update(_key(host_id), assign, only_if=_HAS_LEASE & only_if))


def _unheard_since(host: Host) -> ConditionBase:
    heard = Attr("heartbeat_at")
    return heard.not_exists() if host.heartbeat_at is None else heard.eq(host.heartbeat_at)
