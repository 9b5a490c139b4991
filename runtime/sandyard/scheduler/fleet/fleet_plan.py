"""Decides which hosts to add, drain and terminate. It is a pure function of what is observed, and safe to repeat."""

from collections.abc import Sequence
from dataclasses import dataclass

from sandyard.scheduler.fleet.auto_scaling import Group
from sandyard.scheduler.fleet.load import hosts_for_load
from sandyard.scheduler.fleet.pool_plan import Pool, PoolTargets, share_pools
from sandyard.spec.runtime.settings import FleetSettings
from sandyard.store.hosts.model import Host
from sandyard.store.hosts.reservations import Size

REFUSAL_COUNTS_FOR_SECONDS = 120


@dataclass(frozen=True)
class FleetPlan:
    """The changes to make to the fleet. To cordon a host is to give it no more workspaces, so that it drains."""

    cordon: list[str]
    terminate: list[str]
    size: int
    pool_targets: PoolTargets


def plan_fleet(
    fleet: FleetSettings,
    pools: Sequence[Pool],
    hosts: Sequence[Host],
    group: Group,
    refused_at: float | None,
    at_least: int,
    now: float,
    retry_at: float = 0,
    waiting: Sequence[Size] = (),
) -> FleetPlan:
    """Return the fleet's next size, the hosts to remove and each host's pools.

    No host is launched before `retry_at`. `waiting` are workspaces that need a host and have none. `at_least`
    is how many hosts its builds and its sleeping workspaces need.
    """
    slots = fleet.workspaces_per_host
    members = [host for host in hosts if host.id in group.instances]
    alive = [host for host in members if host.lost_at is None]
    # A silent host is not marked as lost during an outage, but it does not count as capacity either.
    serving = [
        h for h in alive if h.cordoned_at is None and (h.ready_at is None or h.silence(now) <= fleet.lost_after_seconds)
    ]
    outdated = [host for host in serving if _is_outdated(host, group)]
    current = [host for host in serving if host not in outdated]

    for_load = hosts_for_load(pools, waiting, alive, current, slots)
    wanted = max(for_load, _hosts_after_refusal(serving, refused_at, now), at_least)
    needed = max(fleet.min_hosts, min(wanted, fleet.max_hosts))

    cordon = _replaced(outdated, current, pools, slots, needed, now) + _idle(current, needed, fleet.idle_seconds, now)
    staying = [host for host in serving if host not in cordon]
    finished = [host for host in members if host not in alive or (_is_empty(host) and not host.is_relaying(now))]
    terminate = [host.id for host in finished if group.instances[host.id].can_be_terminated]
    remaining = len(members) - len(terminate)

    launches = min(
        needed - sum(host in staying for host in current),
        needed + fleet.surge - len(staying),
        fleet.max_hosts + fleet.surge - remaining,
    )
    size = remaining + max(launches, 0)
    if now < retry_at:
        # Hosts that are starting are protected from scale-in and go on, but Auto Scaling will not replace them.
        size = sum(host.ready_at is not None and host.id not in terminate for host in members)
    is_rolling = any(host in staying for host in outdated)
    ready = [host for host in staying if host.state(now) == "ready"]
    return FleetPlan(
        cordon=[host.id for host in cordon],
        terminate=terminate,
        size=size,
        pool_targets=share_pools(pools, ready, slots, needed, is_rolling=is_rolling),
    )


def _is_outdated(host: Host, group: Group) -> bool:
    has_old_ami = bool(group.ami and host.ami and host.ami != group.ami)
    has_broken = host.ready_at is not None and host.health == "unfit"
    has_event = host.scheduled_event is not None
    instance = group.instances[host.id]
    # One that is still starting is left alone, or a host that starts slowly would never serve a shortage of Spot.
    is_stand_in = instance.should_be_spot and host.ready_at is not None
    return has_old_ami or has_broken or has_event or is_stand_in or not instance.template_is_current


def _is_empty(host: Host) -> bool:
    return host.is_drained or (host.cordoned_at is not None and host.ready_at is None)


def _hosts_after_refusal(serving: Sequence[Host], refused_at: float | None, now: float) -> int:
    """Return how many hosts are needed after a create was refused: one more than were ready then.

    Return 0 if none was refused lately. A host that has come since, or is coming, counts as the extra one.
    """
    if refused_at is None or now - refused_at > REFUSAL_COUNTS_FOR_SECONDS:
        return 0
    return 1 + sum(host.ready_at is not None and host.ready_at < refused_at for host in serving)


def _replaced(
    outdated: Sequence[Host], current: Sequence[Host], pools: Sequence[Pool], slots: int, needed: int, now: float
) -> list[Host]:
    """Return the outdated hosts that the fleet can do without, emptiest first."""
    useless = [host for host in outdated if host.ready_at is None or host.health == "unfit"]
    useful = sorted((host for host in outdated if host not in useless), key=lambda host: (host.claimed, host.id))
    served = [pool.version for pool in pools if any(pool.version.name in host.versions for host in useful)]
    warm = sum(host.state(now) == "ready" and all(host.has_filled(each, slots) for each in served) for host in current)
    return useless + useful[: max(0, warm + len(useful) - needed)]


def _idle(current: Sequence[Host], needed: int, idle_seconds: int, now: float) -> list[Host]:
    """Return the surplus hosts that nobody has used for a while, newest first."""
    ready = [host for host in current if host.state(now) == "ready"]
    unused = [host for host in ready if not (host.claimed or host.build) and now - host.last_used_at >= idle_seconds]
    return sorted(unused, key=lambda host: -host.first_seen_at)[: max(0, len(ready) - needed)]
