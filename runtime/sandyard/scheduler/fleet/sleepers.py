"""Finds out whether a fleet has sleeping workspaces, for which it must keep a host."""

from sandyard.store.connect import Store

_READ_AT_ONCE = 25


def has_sleepers(store: Store, fleet: str, now: float) -> bool:
    """Return whether some workspace may wake on a fleet. Those that no longer sleep are taken off its list."""
    ids = store.workspaces.ids_asleep(fleet, _READ_AT_ONCE)
    records = store.workspaces.get_many(ids).values()
    for record in records:
        if record.is_released and not record.sleeps(now):
            store.workspaces.release(store.pauses.time_out_asleep(record, now) or record, now)
    return len(ids) == _READ_AT_ONCE or any(record.sleeps(now) for record in records)
