"""Ends a workspace at its owner's request."""

import time
from contextlib import suppress

from sandyard.scheduler.lifecycle.checkpoints import wait_for_promised
from sandyard.scheduler.placement.permits import quotas_of
from sandyard.store.connect import STORE_ERRORS, Store
from sandyard.store.workspaces.model import Workspace


def kill(store: Store, workspace_id: str, team: str) -> Workspace | None:
    """End one of the team's workspaces and free its permits. Return its record, or None if there is none."""
    wait_for_promised(store, workspace_id, team)
    killed = store.workspaces.kill(workspace_id, team, time.time())
    for quota in quotas_of(store.settings.current(), team, "running"):
        if killed and quota.limit:
            with suppress(*STORE_ERRORS):  # a later create frees the permit in any case
                store.quotas.free_permit(quota, killed)
    return killed
