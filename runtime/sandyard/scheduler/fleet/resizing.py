"""Plans one fleet, and writes the plan to its hosts' records and its Auto Scaling groups."""

from collections.abc import Sequence

from aws_lambda_powertools import Logger

from sandyard.scheduler.fleet.auto_scaling import AutoScaling
from sandyard.scheduler.fleet.fleet_plan import FleetPlan, plan_fleet
from sandyard.scheduler.fleet.launches import track_launches
from sandyard.scheduler.fleet.observation import Fleet
from sandyard.scheduler.fleet.pool_plan import Pool
from sandyard.scheduler.fleet.sleepers import has_sleepers
from sandyard.scheduler.fleet.spot_plan import combined, spot_size
from sandyard.spec.runtime.settings import PlatformSettings
from sandyard.store.connect import Store
from sandyard.store.hosts.model import Host
from sandyard.store.hosts.reservations import Size

log = Logger(service="tick")


def resize_fleet(
    store: Store,
    auto_scaling: AutoScaling,
    settings: PlatformSettings,
    fleet: Fleet,
    now: float,
    *,
    pools: Sequence[Pool],
    hosts_for_builds: int,
    waiting: Sequence[Size],
) -> list[Host]:
    """Add, drain and terminate a fleet's hosts, and share its pools among them. Return the updated hosts.

    `waiting` are the workspaces that have left one of its hosts and found no other yet.
    """
    history = track_launches(store, auto_scaling, settings, fleet, now)
    wants_spot = now >= history.spot.retry_at
    group = combined(fleet.on_demand, fleet.spot, wants_spot=wants_spot)
    refused_at = store.ticks.last_refusal(fleet.name)
    is_unused = not any(host.claimed for host in fleet.hosts)
    at_least = max(hosts_for_builds, int(is_unused and has_sleepers(store, fleet.name, now)))
    plan = plan_fleet(fleet.settings, pools, fleet.hosts, group, refused_at, at_least, now, history.retry_at, waiting)

    _instruct_hosts(store, fleet, plan, pools, now)

    if plan.cordon or plan.terminate or plan.size != group.desired:
        log.info("changing a fleet", fleet=fleet.name, cordon=plan.cordon, terminate=plan.terminate, size=plan.size)
    _resize_groups(auto_scaling, fleet, plan, wants_spot)
    return [host.model_copy(update={"cordoned_at": now}) if host.id in plan.cordon else host for host in fleet.hosts]


def _instruct_hosts(store: Store, fleet: Fleet, plan: FleetPlan, pools: Sequence[Pool], now: float) -> None:
    """Write each host's part of the plan on its record, and notify it."""
    shards = {pool.version.name: pool.shards for pool in pools if pool.shards > 1}
    for host in fleet.hosts:
        targets = plan.pool_targets.get(host.id)
        if host.id in plan.cordon:
            store.hosts.cordon(host.id, now)
        elif targets is not None and (targets, shards) != (host.pool_targets, host.pool_shards):
            store.hosts.set_pool_targets(host.id, targets, shards)
        else:
            continue
        store.inboxes.notify_host_changed(host.id)


def _resize_groups(auto_scaling: AutoScaling, fleet: Fleet, plan: FleetPlan, wants_spot: bool) -> None:
    on_demand, spot, of_spot = fleet.on_demand, fleet.spot, 0
    if spot and fleet.settings.spot_group:
        of_spot = spot_size(plan.size, on_demand, spot, plan.terminate, wants_spot=wants_spot)
        terminate = [each for each in plan.terminate if each in spot.instances]
        auto_scaling.apply(fleet.settings.spot_group, spot, terminate, of_spot)
    terminate = [each for each in plan.terminate if each in on_demand.instances]
    auto_scaling.apply(fleet.settings.group, on_demand, terminate, plan.size - of_spot)
