"""Reserves memory, disk and a slot on a host, and explains the refusal when no host has them."""

from collections.abc import Sequence
from typing import NamedTuple

from sandyard.scheduler.errors import AT_CAPACITY, HOSTS_FAILING, ApiError
from sandyard.scheduler.placement.catalog import Source
from sandyard.scheduler.placement.host_index import HOSTS_PER_READ, HostIndex
from sandyard.spec.runtime.settings import PlatformSettings
from sandyard.spec.runtime.snapshots import share_memory
from sandyard.store.connect import Store
from sandyard.store.hosts.model import Host
from sandyard.store.hosts.reservations import Reservation, Size

RETRY_AFTER_SECONDS = 10
_WORTH_WAITING = f"; for now the fleet has its {AT_CAPACITY}"


class HostSearch(NamedTuple):
    """The result of looking for a host with capacity."""

    host: Host | None  # the one that took the reservation
    examined: list[Host]


def reserve_capacity(
    store: Store,
    index: HostIndex,
    settings: PlatformSettings,
    fleet: str,
    source: Source,
    reservation: Reservation,
    now: float,
) -> HostSearch:
    """Write the reservation on the fleet's best host that has capacity for it, if there is one."""
    slots = settings.fleet_named(fleet).workspaces_per_host
    likely = index.likely_hosts(fleet, source, slots, now)
    examined: list[Host] = []
    for start in range(0, len(likely), HOSTS_PER_READ):
        hosts = store.hosts.get_many(likely[start : start + HOSTS_PER_READ])
        examined += hosts
        # Every host is told to cache a version that has a pool. Any other is fetched when it is asked for.
        able = [
            host
            for host in _with_capacity(hosts, reservation, slots, now)
            if (source.version.name in host.versions or not source.release) and source.can_run_on(host)
        ]
        for host in sorted(able, key=lambda host: _preference(host, source), reverse=True):
            if store.hosts.reserve(host, reservation, slots):
                return HostSearch(host, examined)
    return HostSearch(None, examined)


def refuse_for_no_room(
    store: Store,
    index: HostIndex,
    settings: PlatformSettings,
    fleet: str,
    source: Source,
    examined: Sequence[Host],
    now: float,
) -> ApiError:
    """Return the error for a request that no host can take, and ask the tick for another host if that would help."""
    name, limits = source.version.name, settings.fleet_named(fleet)
    free = _with_capacity(examined, source.version, limits.workspaces_per_host, now)
    able = [host for host in free if host.can_start(source.version)]
    if able and source.release and not any(name in host.versions for host in able):
        if all(name in host.version_problems for host in able):
            return ApiError(500, f"no host can start {name}; `sandyard hosts` says why")
        return ApiError(429, f"no room: hosts are still fetching {name}{_WORTH_WAITING}", RETRY_AFTER_SECONDS)

    if store.ticks.note_refusal(now, fleet):
        store.ticks.wake(settings.tick_function)
    if free and not any(map(source.can_run_on, free)):
        why = (
            "the hosts with capacity are of an older release, which runs no template, "
            "no image with `dockerfile`, `start` or `docker`, and an image only at its own size"
        )
    elif index.count_open(fleet, now) >= limits.max_hosts:
        why = f"the fleet is full at its limit of {limits.max_hosts} hosts{_WORTH_WAITING}"
    elif halted := [host for host in examined if host.not_admitting and host.state(now) == "ready"]:
        why = f"a host has stopped admitting: {halted[0].not_admitting}"
    elif any(host.state(now) == "unfit" for host in examined):
        why = "a host cannot run workspaces; `sandyard hosts` says why"
    else:
        why = HOSTS_FAILING if store.launches.read(fleet).is_failing(now) else f"a host is on its way{_WORTH_WAITING}"
    return ApiError(429, f"no room: {why}", RETRY_AFTER_SECONDS)


def _with_capacity(hosts: Sequence[Host], size: Size, slots: int, now: float) -> list[Host]:
    return [host for host in hosts if host.state(now) == "ready" and host.has_capacity(size, slots)]


def _preference(host: Host, source: Source) -> tuple[bool, bool, bool, int]:
    """Return a sort key by which the best host for a workspace is the highest.

    The checkpoint's own host is best, then one that can restore its memory, then one that has the image, then the
    fullest, so that others can empty.
    """
    checkpoint = source.checkpoint
    return (
        checkpoint is not None and host.id == checkpoint.host,
        checkpoint is not None and share_memory(host.fingerprint, checkpoint.fingerprint),
        source.version.name in host.versions or host.id == source.built_on,
        host.used_mib,
    )
