"""Creates that wait for a template's build. The first request to look after the build ends starts the workspace."""

import time

from sandyard.scheduler.errors import no_such_workspace
from sandyard.scheduler.lifecycle.exclusive import exclusively
from sandyard.scheduler.lifecycle.lookup import find_workspace
from sandyard.scheduler.placement.admission import Admission, deadline_for
from sandyard.scheduler.placement.catalog import Source
from sandyard.scheduler.placement.create import Placement
from sandyard.scheduler.templates.attempts import attempts_from
from sandyard.store.connect import Store
from sandyard.store.images.builds import Build
from sandyard.store.workspaces.model import Workspace
from sandyard.store.workspaces.pending import PendingCreate


def build_of(store: Store, pending: PendingCreate) -> Build:
    """Return the last attempt at the build that a create waits for."""
    if not (attempts := attempts_from(store, pending.version.image, pending.version.id)):
        raise no_such_workspace(pending.id, "its image was deleted")
    return attempts[-1]


def start_pending(store: Store, placement: Placement, pending: PendingCreate, build: Build) -> Workspace:
    """Create the workspace from its finished build, unless another request has."""
    team = pending.claim.team or ""
    with exclusively(store, f"pending#{pending.id}"):
        if store.pending.find(team, pending.id, time.time()) and store.workspaces.get(pending.id) is None:
            settings, now = store.settings.current(), time.time()
            ends_at = deadline_for(settings.teams[team], now, now, pending.claim.timeout, is_exact=False)
            times = {
                "started_at": now,
                "running_since": now,
                "ends_at": min(ends_at, pending.claim.delete_at or ends_at),
            }
            claim, source = pending.claim.model_copy(update=times), Source(build.version, built_on=build.host)
            placement.create(settings, source, claim, Admission.to_start(store, settings, claim, now), pending.id)
        store.pending.forget(pending.id)
    return find_workspace(store, pending.id, team)


def cancel_pending(store: Store, pending: PendingCreate) -> bool:
    """Drop a pending create, and return False if its workspace has started meanwhile. The build goes on."""
    with exclusively(store, f"pending#{pending.id}"):
        store.pending.forget(pending.id)
        return store.workspaces.get(pending.id) is None
