"""The entry point of the tick function, the control loop that runs every minute and whenever it is woken.

Each round compares the records with the settings and moves images, hosts and warm pools a step closer. A scheduled tick
then does the housekeeping. Start at `run_round`.
"""

import time
import uuid
from collections.abc import Callable
from functools import cache
from typing import Any

import boto3
from aws_lambda_powertools import Logger
from botocore.exceptions import BotoCoreError, ClientError

from sandyard.scheduler.cleanup import removed_teams
from sandyard.scheduler.cleanup.retention import Retention
from sandyard.scheduler.cleanup.run_archive import archive_runs
from sandyard.scheduler.cleanup.trace_compaction import compact_traces
from sandyard.scheduler.environment import store_from_environment
from sandyard.scheduler.errors import ApiError
from sandyard.scheduler.fleet.auto_scaling import AutoScaling
from sandyard.scheduler.fleet.maintenance import note_scheduled_events
from sandyard.scheduler.fleet.observation import Fleet, observe_fleets
from sandyard.scheduler.fleet.removal import evacuate_group
from sandyard.scheduler.fleet.resizing import resize_fleet
from sandyard.scheduler.images.release_plan import assign_builds
from sandyard.scheduler.images.releases import Images, advance_images, request_build
from sandyard.scheduler.monitoring import report_platform
from sandyard.scheduler.placement.host_index import HostIndex
from sandyard.scheduler.placement.moves import finish_moves
from sandyard.scheduler.placement.permits import clear_large_quotas
from sandyard.scheduler.placement.resume import resume
from sandyard.scheduler.templates.dispatch import advance_template_builds
from sandyard.spec.runtime.settings import PlatformSettings
from sandyard.store.connect import Store, client_config
from sandyard.store.ticks import WOKEN
from sandyard.store.workspaces.model import Workspace

log = Logger(service="tick")

# Time to finish a round and release the lease before Lambda stops the function.
_MARGIN_SECONDS = 15
# The most that each may take. They seldom all do, so two ticks' housekeeping seldom overlaps.
_QUOTA_SECONDS = 10
_RUNS_SECONDS = 10
_COMPACTION_SECONDS = 25
_RETENTION_SECONDS = 20


def run_round(store: Store, auto_scaling: AutoScaling, now: float) -> float | None:
    """Run one round of the control loop. Return when the next is due, if that is sooner than the schedule."""
    settings = store.settings.current(max_age=0)

    # Observe the hosts, recover the workspaces of those that are lost, and resume those that have left one.
    seen = observe_fleets(store, auto_scaling, settings, now)
    waiting = finish_moves(store, settings, now)

    # Give templates' builds to hosts first, since their clients are waiting.
    hosts_for_templates = advance_template_builds(store, settings, list(seen.hosts.values()), now)

    # Queue builds and release new versions, which decides the size of each pool.
    images = advance_images(store, settings, seen.hosts, now)

    # Size each fleet and give out its builds. One that fails must not hold up the others.
    errors = list(seen.errors)
    for fleet in seen.fleets:
        try:
            _run_fleet(
                store,
                auto_scaling,
                settings,
                fleet,
                images,
                waiting.get(fleet.name, []),
                hosts_for_templates[fleet.name],
                now,
            )
        except (BotoCoreError, ClientError) as error:
            errors.append(error)
    if errors:
        raise errors[0]
    return images.next_switch_at


def _run_fleet(
    store: Store,
    auto_scaling: AutoScaling,
    settings: PlatformSettings,
    fleet: Fleet,
    images: Images,
    waiting: list[Workspace],
    hosts_for_templates: int,
    now: float,
) -> None:
    pools = [pool for pool in images.pools if pool.fleet == fleet.name]
    builds = {name: each for name, each in images.builds.items() if settings.fleet_for(None, name) == fleet.name}
    has_builds = any(build.is_pending for of_image in builds.values() for build in of_image)
    for_builds = max(int(has_builds), hosts_for_templates)
    hosts = resize_fleet(
        store, auto_scaling, settings, fleet, now, pools=pools, hosts_for_builds=for_builds, waiting=waiting
    )
    for host_id, build in assign_builds(builds, hosts, now).items():
        store.hosts.set_build(host_id, build)
        store.inboxes.notify_host_changed(host_id)


def _run_rounds(store: Store, stopped_at: float) -> None:
    """Run rounds under the tick's lease, for as long as another is asked for and there is time."""
    holder, again = uuid.uuid4().hex, True
    while again and time.time() < stopped_at - _MARGIN_SECONDS:
        if not store.ticks.acquire(holder, time.time(), until=stopped_at):
            return
        try:
            due_at = run_round(store, _auto_scaling(), time.time())
        finally:
            again = store.ticks.release(holder)
        if due_at and not again:
            time.sleep(max(0, min(due_at, stopped_at - _MARGIN_SECONDS) - time.time()))
            again = True


def wake_workspace(store: Store, workspace_id: str) -> None:
    """Resume a paused workspace that has traffic and is set to resume automatically, or that is moving."""
    paused = store.workspaces.get(workspace_id)
    if paused and paused.state == "paused" and paused.wakes_on_traffic(time.time()):
        try:
            resume(store, HostIndex(store), paused, paused.timeout_on_wake, True, time.time())
        except ApiError as error:
            log.warning("cannot wake a workspace", workspace=workspace_id, why=str(error))


def _run_housekeeping(store: Store, stopped_at: float) -> None:
    """Publish metrics, look for EC2 maintenance, free quota permits, archive runs and traces, and apply retention."""

    def deadline(seconds: float) -> float:
        return time.monotonic() + min(seconds, stopped_at - _MARGIN_SECONDS - time.time())

    chores: list[Callable[[], object]] = [
        lambda: report_platform(store, time.time(), _auto_scaling().ami_written_at(store.settings.current().fleet)),
        lambda: note_scheduled_events(store, _ec2()),
        lambda: clear_large_quotas(store, deadline(_QUOTA_SECONDS)),
        lambda: archive_runs(store, deadline(_RUNS_SECONDS)),
        lambda: compact_traces(store, deadline(_COMPACTION_SECONDS)),
        lambda: Retention(store, time.time()).run(deadline(_RETENTION_SECONDS)),
    ]
    # One that AWS refuses must not hold up the others.
    errors = []
    for chore in chores:
        try:
            chore()
        except (BotoCoreError, ClientError) as error:
            errors.append(error)
    if errors:
        raise errors[0]


@cache
def _auto_scaling() -> AutoScaling:
    return AutoScaling(boto3.Session())


@cache
def _ec2() -> Any:
    return boto3.Session().client("ec2", config=client_config(read_timeout=5, attempts=2))


def handler(event: dict[str, Any], context: Any) -> dict[str, Any] | None:
    """Handle one event: the schedule, a wake-up, or a `resume`, `kill`, `rebuild` or `evacuate` that someone asks for.

    Only `evacuate`, which `pulumi up` sends before it deletes a group of hosts, has a reply.
    """
    store = store_from_environment()
    stopped_at = time.time() + context.get_remaining_time_in_millis() / 1000
    if "evacuate" in event:
        return {"busy": evacuate_group(store, _auto_scaling(), str(event["evacuate"]), time.time())}
    if "kill" in event:
        removed_teams.kill_workspace(store, str(event["kill"]), time.time())
        return None
    if "resume" in event:
        wake_workspace(store, str(event["resume"]))
        return None
    image = store.settings.current(max_age=0).images.get(event.get("rebuild", ""))
    if image and not image.promoted_only:
        request_build(store, event["rebuild"], image, "schedule", time.time())
    _run_rounds(store, stopped_at)
    if event != WOKEN and "rebuild" not in event:
        _run_housekeeping(store, stopped_at)
    return None
