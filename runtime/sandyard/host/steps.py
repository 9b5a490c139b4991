"""Decides what a host should do next with each workspace. These are pure functions of records and machine states."""

from collections.abc import Collection
from enum import Enum, auto
from typing import Literal

from sandyard.spec.runtime.settings import PlatformSettings
from sandyard.store.hosts.model import Host
from sandyard.store.workspaces.model import Restart, Workspace

# A stopped machine has left its disk. A missing one has left nothing.
MachineState = Literal["running", "stopped", "missing"]

# A workspace that stops more often than this in a row, each time so soon after the last, is paused.
MAX_RESTART_STREAK = 5
STREAK_SECONDS = 120
# A drain pauses this many at a time, so that their checkpoints fit the volume and the others run on meanwhile.
DRAIN_BATCH = 4


class Step(Enum):
    """One thing that a host can do with a workspace. `Reconciler` maps each to the handler that does it."""

    START = auto()
    CAPTURE = auto()
    ADD_MEMORY = auto()
    KEEP_DISK = auto()
    EXPIRE = auto()
    GIVE_UP_RESUMING = auto()
    RETIRE_BUILDER = auto()
    PAUSE_AT_DEADLINE = auto()
    PAUSE_TO_DRAIN = auto()
    PAUSE_TO_MOVE = auto()
    PAUSE_TO_MAKE_ROOM = auto()
    PAUSE_UNUSED = auto()
    PUT_TO_SLEEP = auto()
    REBOOT = auto()
    RETIRE = auto()
    REPORT_MISSING = auto()
    CLEAN_UP = auto()


def next_step(record: Workspace, machine: MachineState, pause: Step | None, now: float) -> Step | None:
    """Return the step that brings a workspace's machine closer to its record, or None if there is nothing to do.

    `pause` is the step to take if the workspace must leave this host, or has been idle for long enough.
    """
    if record.state in ("ended", "paused"):
        return _step_once_stopped(record, machine)
    if record.capture:
        return Step.CAPTURE
    is_overdue = record.state != "warm" and now >= record.ends_at
    if is_overdue and record.is_resuming:
        return Step.GIVE_UP_RESUMING
    if is_overdue and not record.auto_pause:
        return Step.EXPIRE
    if record.build:
        return Step.RETIRE_BUILDER  # unless a build is using it, which the caller knows
    if record.state == "starting":
        return Step.START
    if record.state == "warm":
        return None if machine == "running" else Step.RETIRE
    if machine == "missing":
        return None if record.unsaved else Step.REPORT_MISSING  # it will fall back to one that is on its way to S3
    if is_overdue:
        return Step.PAUSE_AT_DEADLINE
    if pause:
        return pause
    return Step.REBOOT if machine == "stopped" else None


def _step_once_stopped(record: Workspace, machine: MachineState) -> Step | None:
    """Return the next step for a workspace that is paused or has ended."""
    if record.state == "paused" and record.capture and machine == "running":
        return None if record.unsaved else Step.ADD_MEMORY
    if record.state == "ended" and record.keep_disk and not record.disk_checkpoint and machine != "missing":
        return Step.KEEP_DISK
    # Until its checkpoints are in S3 it keeps its reservation, and so keeps its host from being terminated.
    return Step.CLEAN_UP if machine != "missing" or not record.unsaved else None


def pause_to_leave(record: Workspace, host: Host, settings: PlatformSettings, leaving: int, now: float) -> Step | None:
    """Return the step that pauses a workspace which must leave this host, or None if it stays for now.

    `leaving` is how many of the host's workspaces are busy already. Only `DRAIN_BATCH` leave at a time, unless EC2 is
    about to stop the host.
    """
    if host.is_evacuating(now):
        return Step.PAUSE_TO_MOVE
    if leaving >= DRAIN_BATCH:
        return None
    if record.team and not settings.may_run(record.team, host.fleet):
        return Step.PAUSE_TO_MOVE
    if host.cordoned_at is not None and now >= host.cordoned_at + settings.fleet_named(host.fleet).drain_seconds:
        return Step.PAUSE_TO_MOVE if host.scheduled_event else Step.PAUSE_TO_DRAIN
    return None


def has_disk_to_save(record: Workspace) -> bool:
    """Return whether a workspace may have files that are on this host only."""
    return bool(record.team) and (record.state in ("running", "pausing") or bool(record.unsaved))


def next_restart(record: Workspace, reason: str, now: float) -> Restart:
    """Return the `Restart` to record for a workspace's latest reboot, with a count of those in quick succession."""
    if (last := record.restart) is None:
        return Restart(at=now, reason=reason)
    is_soon = last.at >= max(record.running_since, now - STREAK_SECONDS)
    return Restart(at=now, reason=reason, count=last.count + 1, streak=last.streak + 1 if is_soon else 1)


def pool_target(host: Host, version_name: str) -> int:
    """Return how many warm workspaces of a version this host should keep."""
    is_closed = host.cordoned_at is not None or host.not_admitting
    return 0 if is_closed else (host.pool_targets or {}).get(version_name, 0)


def surplus(warm: Collection[Workspace], host: Host) -> list[Workspace]:
    """Return the warm workspaces that no pool wants any more."""
    unwanted = [record for record in warm if record.pool_shard >= host.pool_shards.get(record.version_name, 1)]
    for name in {record.version_name for record in warm}:
        pool = [record for record in warm if record.version_name == name and record not in unwanted]
        unwanted += pool[pool_target(host, name) :]
    return unwanted
