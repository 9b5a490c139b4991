"""Resumes a paused workspace, or rescues the files of one that does not boot."""

import time
from dataclasses import replace

from sandyard.scheduler.errors import ApiError
from sandyard.scheduler.placement.admission import Admission, deadline_for
from sandyard.scheduler.placement.capacity import refuse_for_no_room, reserve_capacity
from sandyard.scheduler.placement.catalog import Source, source_of_checkpoint
from sandyard.scheduler.placement.host_index import HostIndex
from sandyard.spec.runtime.settings import PlatformSettings
from sandyard.store.connect import Store
from sandyard.store.workspaces.checkpoints import Checkpoint
from sandyard.store.workspaces.model import Workspace, new_booking


def resume(
    store: Store, index: HostIndex, paused: Workspace, timeout: int | None, memory: bool, now: float
) -> Workspace | None:
    """Ask a host to start a paused workspace again. Return None if it has changed or is leaving its host: try again."""
    if paused.is_asleep and not paused.sleeps(now):
        timed_out = store.pauses.time_out_asleep(paused, now)
        if timed_out is None or timed_out.state == "ended":
            return None
        paused = timed_out
    settings, checkpoint = store.settings.current(), _checkpoint_of(store, paused)
    limits = settings.teams[paused.team or ""]
    ends_at = deadline_for(limits, now, now, timeout, is_exact=False)
    if paused.is_moving:  # to its owner it is still running, and a connect never shortens a running one's timeout
        ends_at = max(ends_at, deadline_for(limits, now, now, paused.timeout_on_wake, is_exact=False))
    if paused.is_asleep:  # its timeout has been counting all along
        ends_at = paused.ends_at
    ends_at = min(ends_at, paused.delete_at or ends_at)
    admission = Admission.to_resume(store, settings, paused, now)
    memory = memory and checkpoint.memory

    if not paused.is_released:
        # Its host still has its reservation, and perhaps the only copy of its checkpoint.
        if _must_leave_host(store, settings, paused):
            return None
        resumed = admission.resume(paused, None, ends_at, memory)
    else:
        # Reserve capacity on any host of its fleet, else refuse.
        fleet = settings.fleet_for(paused.team, paused.image)
        source = source_of_checkpoint(store, checkpoint).resized(paused.cpus, paused.memory_mib)
        reservation = paused.reservation._replace(booking=new_booking())
        host, examined = reserve_capacity(store, index, settings, fleet, source, reservation, now)
        if host is None:
            admission.check()
            raise refuse_for_no_room(store, index, settings, fleet, source, examined, now)
        try:
            resumed = admission.resume(paused, (host, reservation), ends_at, memory)
        except ApiError:  # after any other error the write may have landed, and the host finds out
            store.hosts.cancel_reservation(host.id, reservation)
            raise
        if resumed is None:
            store.hosts.cancel_reservation(host.id, reservation)

    if resumed:
        store.inboxes.notify_workspace_changed(resumed.host, resumed.id)
    return resumed


def source_for_rescue(store: Store, paused: Workspace) -> Source:
    """Return the source of a rescue: a new workspace of the same image, with space for a copy of the old disk."""
    if not paused.looks_paused(time.time()):
        raise ApiError(409, f"sandbox {paused.id} is running, and only a paused one can be rescued")
    source = source_of_checkpoint(store, _checkpoint_of(store, paused))
    version = source.version.model_copy(update={"disk_mib": 2 * source.version.disk_mib})
    return replace(source, version=version)


def _must_leave_host(store: Store, settings: PlatformSettings, paused: Workspace) -> bool:
    """Return whether a workspace has to wait for its upload, and then resume elsewhere."""
    return any(
        (host.scheduled_event and host.cordoned_at)
        or host.is_under_pressure
        or not settings.may_run(paused.team or "", host.fleet)
        for host in store.hosts.get_many([paused.host])
    )


def _checkpoint_of(store: Store, paused: Workspace) -> Checkpoint:
    if store.settings.current().why_stranded(paused.team or "", paused.image):
        raise ApiError(403, f"team {paused.team} no longer has image {paused.image!r}")
    checkpoint = store.checkpoints.get(paused.source or "")
    if checkpoint is None:
        raise ApiError(500, f"the checkpoint of sandbox {paused.id} is gone")
    return checkpoint
