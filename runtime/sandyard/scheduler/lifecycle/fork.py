"""Forks a running workspace into new ones."""

import time
from collections.abc import Sequence

from sandyard.scheduler.errors import ApiError
from sandyard.scheduler.lifecycle.checkpoints import take_checkpoint
from sandyard.scheduler.lifecycle.deadline import Deadline
from sandyard.scheduler.placement.admission import Admission, new_claim
from sandyard.scheduler.placement.catalog import source_of_checkpoint
from sandyard.scheduler.placement.create import Placement
from sandyard.store.connect import STORE_ERRORS, Store
from sandyard.store.teams.api_keys import ApiKey
from sandyard.store.workspaces.model import Capture, Workspace

_INHERITED: tuple[str, ...] = ("env", "network", "auto_pause", "auto_pause_memory", "auto_resume", "keep_paused")
_INHERITED += ("auto_stop", "user", "delete_at", "archive_after")


def fork(
    store: Store,
    placement: Placement,
    workspace_id: str,
    caller: ApiKey,
    metadata: Sequence[dict[str, str]],
    timeout: int | None,
    name: str | None = None,
) -> list[Workspace | ApiError]:
    """Take one checkpoint, and create a workspace from it for each entry of `metadata`.

    Return each fork, or the error that prevented it.
    """
    for own in metadata:  # refuse a bad timeout or option before the checkpoint is taken, and before any fork is made
        new_claim(caller, store.settings.current(), timeout, time.time(), metadata=own)

    capture = Capture(kind="fork")
    parent, checkpoint = take_checkpoint(store, workspace_id, caller.team, capture, Deadline(), may_promise=True)
    source = source_of_checkpoint(store, checkpoint)
    inherited = {field: getattr(parent, field) for field in _INHERITED}

    forks: list[Workspace | ApiError] = []
    for own in metadata:
        settings, now = store.settings.current(), time.time()
        claim = new_claim(caller, settings, timeout, now, metadata=own, name=name, **inherited)
        try:
            forks.append(placement.create(settings, source, claim, Admission.to_start(store, settings, claim, now)))
        except ApiError as error:
            forks.append(error)
        except STORE_ERRORS:  # the forks already made must still be reported
            forks.append(ApiError(503, "the platform's records are out of reach"))
    return forks
