"""Creates a workspace: take a warm one, else reserve capacity for a fresh one, else refuse."""

import time
from itertools import islice

from cachetools import TTLCache

from sandyard.scheduler.errors import ApiError
from sandyard.scheduler.placement.admission import Admission, RepeatedRequestError
from sandyard.scheduler.placement.capacity import refuse_for_no_room, reserve_capacity
from sandyard.scheduler.placement.catalog import Source
from sandyard.scheduler.placement.host_index import HostIndex
from sandyard.scheduler.placement.permits import OverQuotaError
from sandyard.scheduler.placement.warm_pool import warm_candidates
from sandyard.spec.runtime.settings import PlatformSettings
from sandyard.store.connect import Store
from sandyard.store.hosts.reservations import Reservation
from sandyard.store.workspaces.model import Claim, Workspace, new_workspace, new_workspace_id

MAX_LOST_CLAIMS = 5  # races for a warm workspace that a create may lose before it starts a fresh one
# A refused write costs as much as one that succeeds, so a team that was just over quota is checked by reading first.
_OVER_QUOTA_SECONDS = 5
_MAX_CACHED_TEAMS = 1024


class Placement:
    """Creates workspaces for one Lambda worker. A create makes a bounded number of calls, whatever the fleet's size."""

    def __init__(self, store: Store, index: HostIndex) -> None:
        self._store = store
        self._index = index
        # The wall clock, because the monotonic one may stand still while Lambda freezes a worker.
        self._recently_over_quota: TTLCache[str | None, bool] = TTLCache(
            _MAX_CACHED_TEAMS, _OVER_QUOTA_SECONDS, time.time
        )

    def create(
        self,
        settings: PlatformSettings,
        source: Source,
        claim: Claim,
        admission: Admission,
        workspace_id: str | None = None,
    ) -> Workspace:
        """Give the claim's team a workspace and notify its host. Raise `ApiError` if there is no quota or capacity.

        `workspace_id` is an id that the caller has been told already. It is for a template, which has no warm pool.
        """
        store, index, version, now = self._store, self._index, source.version, claim.started_at
        fleet = settings.fleet_for(claim.team, version.image)
        try:
            if claim.team in self._recently_over_quota:
                admission.check()

            # Take a warm workspace.
            for candidate in islice(warm_candidates(store, index, fleet, source, now), MAX_LOST_CLAIMS):
                if admission.claim_warm(candidate.id, version, claim):
                    store.inboxes.notify_workspace_changed(candidate.host, candidate.id)
                    return candidate.taken_by(claim, version)

            # Else reserve capacity, and have that host start a fresh one.
            if checkpoint := source.checkpoint:
                lineage = {"started_from": checkpoint.id, "parent": checkpoint.workspace}
                claim = claim.model_copy(
                    update={"source": checkpoint.id, "restore_memory": checkpoint.memory, **lineage}
                )
            claim = claim.model_copy(update={"is_resized": source.is_resized})
            reservation = Reservation(workspace_id or new_workspace_id(), "", version.memory_mib, version.disk_mib)
            host, examined = reserve_capacity(store, index, settings, fleet, source, reservation, now)
            if host:
                workspace = new_workspace(reservation.workspace, version, host, claim)
                try:
                    admission.add(workspace)
                except (
                    ApiError,
                    RepeatedRequestError,
                ):  # after any other error the write may have landed, and the host finds out
                    store.hosts.cancel_reservation(host.id, reservation)
                    raise
                store.inboxes.notify_workspace_changed(host.id, workspace.id)
                return workspace

            # Else refuse. The quota comes first, so that a team that is over it cannot grow the fleet.
            admission.check()
            raise refuse_for_no_room(store, index, settings, fleet, source, examined, now)
        except OverQuotaError:
            self._recently_over_quota[claim.team] = True
            raise
