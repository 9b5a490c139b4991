"""Builds the settings that the functions and hosts read, from a stack's configuration and its resources' names."""

from collections.abc import Mapping, Sequence

from sandyard.spec.egress.policy import EgressPolicy
from sandyard.spec.runtime.host import DEFAULT_FLEET
from sandyard.spec.runtime.settings import FOREVER, FleetSettings, ImageSettings, PlatformSettings, TeamSettings
from sandyard.spec.stack.config import TeamConfig
from sandyard.spec.stack.fleets import all_fleets, fleet_of_team, owner_of
from sandyard.spec.stack.loading import Stack
from sandyard.spec.units import MIB


def platform_settings(
    stack: Stack,
    policy: EgressPolicy,
    tick_function: str,
    groups: Mapping[str, Sequence[str]],
    ami_parameter: str,
    sources: Mapping[str, str],
) -> PlatformSettings:
    """Return the settings. `groups` has each fleet's On-Demand group, and then its Spot group if it has one."""
    data, fleets = stack.config.data, {name: _fleet(stack, name, ami_parameter, *groups[name]) for name in groups}
    return PlatformSettings(
        tick_function=tick_function,
        domain=stack.config.ingress.domain,
        debian_mirror=stack.mirrors.debian,
        registry=stack.config.registry.short_names,
        ecr_repositories=stack.config.registry.ecr_repositories,
        mirror_env=stack.mirrors.environment(),
        fleet=fleets.pop(DEFAULT_FLEET),
        fleets=fleets,
        images={name: _image(stack, name, sources.get(name)) for name in stack.images},
        teams={name: _team(team, fleet_of_team(stack, name)) for name, team in stack.teams.items()},
        egress=policy,
        traces=data.traces.settings,
        plain_env=data.traces.plain_env,
        keep_paused_seconds=data.paused.keep or FOREVER,
        keep_checkpoints_seconds=data.checkpoints.keep or FOREVER,
    )


def _fleet(stack: Stack, name: str, ami_parameter: str, group: str, spot_group: str | None = None) -> FleetSettings:
    fleet = all_fleets(stack)[name]
    return FleetSettings(
        group=group,
        spot_group=spot_group,
        on_demand_fallback=fleet.on_demand_fallback,
        team=owner_of(stack, name),
        ami_parameter=ami_parameter,
        min_hosts=fleet.hosts.min,
        max_hosts=fleet.hosts.max,
        workspaces_per_host=fleet.workspaces_per_host,
        overcommit=fleet.overcommit_limit,
        idle_pause_seconds=fleet.idle_pause,
        surge=fleet.rollout.surge,
        idle_seconds=fleet.idle_timeout,
        drain_seconds=fleet.rollout.drain_timeout,
        lost_after_seconds=fleet.lost_after,
    )


def _team(team: TeamConfig, fleet: str | None) -> TeamSettings:
    quota = team.quota
    return TeamSettings(
        images=team.images,
        fleet=fleet,
        idle_pause_seconds=team.idle_pause,
        max_running=quota.running,
        max_paused=quota.paused,
        max_lifetime=quota.max_lifetime,
        max_cpus=quota.max_cpus,
        max_memory_mib=quota.max_memory and quota.max_memory // MIB,
        templates=team.template_settings,
    )


def _image(stack: Stack, name: str, source_key: str | None) -> ImageSettings:
    spec, config = stack.images[name], stack.config.images[name]
    return ImageSettings(
        spec=spec.model_copy(update={"env": stack.mirrors.environment() | spec.env}),
        warm=config.warm.min,
        warm_max=config.warm.max or 0,
        source_key=source_key,
        recipe=stack.recipes.get(name),
        seeds_from=config.seeds_from,
        fleet=config.fleet,
        keep=config.keep,
        pin=config.pin,
        promoted_only=config.promoted_only,
        mirror_env=stack.mirrors.environment(),
        stale_after=config.stale_seconds,
    )
