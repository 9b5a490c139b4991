"""Chooses the workspaces that a host pauses because they are idle, or to make room. These are pure functions."""

from collections.abc import Sequence
from typing import NamedTuple

from sandyard.host.overcommit.meter import SAMPLE_SECONDS, Measurement
from sandyard.host.overcommit.pressure import Pressure
from sandyard.host.steps import DRAIN_BATCH, Step
from sandyard.store.workspaces.model import Workspace

# Under pressure, a workspace that has been idle this long is paused at once. A busy one waits until the pressure has
# lasted this long, since it may pass and a pause breaks the workspace's connections.
PATIENCE_SECONDS = 10


class Candidate(NamedTuple):
    """A claimed workspace, and what the host knows of it."""

    record: Workspace
    measured: Measurement
    idle_pause: int  # 0 for never
    is_leaving: bool  # a pause of it is under way, or its checkpoint is not in S3 yet
    may_pause: bool  # it is running, its memory would be kept, and no pause of it has just been given up

    @property
    def is_idle(self) -> bool:
        return self.measured.idle_seconds >= PATIENCE_SECONDS


def pauses_when_idle(candidates: Sequence[Candidate], now: float) -> dict[str, Step]:
    """Return the step for each workspace that has reached its `auto_stop` or its `idle_pause`, by id."""
    steps = {}
    for record, measured, idle_pause, is_leaving, may_pause in candidates:
        if is_leaving or record.state != "running":
            continue
        if record.auto_stop:
            if now - max(measured.since, measured.request_at, record.active_at) >= record.auto_stop:
                steps[record.id] = Step.PAUSE_UNUSED
        elif may_pause and 0 < idle_pause <= measured.idle_seconds:
            steps[record.id] = Step.PUT_TO_SLEEP
    places = DRAIN_BATCH - sum(each.is_leaving for each in candidates)
    return dict(list(steps.items())[: max(places, 0)])


def pauses_to_make_room(candidates: Sequence[Candidate], pressure: Pressure, now: float) -> dict[str, Step]:
    """Return the step for each workspace that must go to end the pressure, by id.

    The idlest go first. Busy ones follow, the largest first so that few have to, and those with an open request last.
    """
    # Memory is free once the checkpoint is written, and disk only once that is uploaded.
    leaving = [each for each in candidates if each.is_leaving and (pressure.disk or each.record.state != "paused")]
    memory = pressure.memory - sum(each.measured.usage.memory for each in leaving if each.record.state != "paused")
    disk = pressure.disk - sum(each.measured.own_disk for each in leaving)

    def order(candidate: Candidate) -> tuple[bool, bool, float]:
        measured = candidate.measured
        if candidate.is_idle:
            return False, False, measured.busy_at
        has_request = measured.at - measured.request_at < SAMPLE_SECONDS
        return True, has_request, -(measured.usage.memory if pressure.memory else measured.usage.disk)

    is_patient = now - pressure.since < PATIENCE_SECONDS
    able = [each for each in candidates if each.may_pause and not each.is_leaving and (each.is_idle or not is_patient)]
    places = DRAIN_BATCH - sum(each.record.state != "paused" for each in leaving)
    steps = {}
    for each in sorted(able, key=order)[: max(places, 0)]:
        if memory > 0 or disk > 0:
            steps[each.record.id] = Step.PAUSE_TO_MAKE_ROOM
            memory, disk = memory - each.measured.usage.memory, disk - each.measured.own_disk
    return steps
