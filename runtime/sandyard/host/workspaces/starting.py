"""Handles a record in the state `starting`: a create, a resume or a fork."""

import logging
import time

from sandyard.host.drivers.base import Driver
from sandyard.host.errors import describe
from sandyard.host.readiness import Readiness
from sandyard.host.snapshot_cache import SnapshotCache, SnapshotMissingError
from sandyard.host.startup.starter import WorkspaceStarter
from sandyard.host.traces.collector import TraceCollector
from sandyard.store.connect import STORE_ERRORS, Store
from sandyard.store.workspaces.checkpoints import is_on_its_way, snapshot_of
from sandyard.store.workspaces.model import Workspace

log = logging.getLogger(__name__)

_UPLOAD_POLL_SECONDS = 0.25


class StartHandler:
    """Starts the machine for a new, resumed or forked workspace, and writes the outcome to its record."""

    def __init__(
        self,
        store: Store,
        driver: Driver,
        cache: SnapshotCache,
        starter: WorkspaceStarter,
        readiness: Readiness,
        traces: TraceCollector,
    ) -> None:
        self._store = store
        self._driver = driver
        self._cache = cache
        self._starter = starter
        self._readiness = readiness
        self._traces = traces

    def start(self, record: Workspace) -> None:
        """Start a workspace from its image or its checkpoint, then mark it as running.

        A failed resume leaves the workspace paused. Any other failed start ends it.
        """
        try:
            if not record.source:
                origin, memory_lost = self._start_from_image(record), False
            elif self._cache.has(snapshot_of(record.source)) or self._is_saved(record.source):
                origin, memory_lost = self._start_from_checkpoint(record, record.source)
            else:
                time.sleep(_UPLOAD_POLL_SECONDS)
                return  # it is on its way: retry later, rather than block a thread meanwhile
        except STORE_ERRORS:
            raise
        except Exception as error:
            log.exception("workspace %s did not start", record.id)
            if record.generation:
                self.give_up_resuming(record, describe(error), boot_failed_at=time.time())
            else:
                self._store.workspaces.fail(record, time.time(), "failed", f"it did not start: {describe(error)}")
        else:
            is_clock_stopped = record.generation and not record.woken_in  # a sleep never stops it
            resume_seconds = time.time() - record.running_since if is_clock_stopped else 0
            self._store.workspaces.mark_running(record, origin, memory_lost, resume_seconds)

    def give_up_resuming(self, record: Workspace, why: str, boot_failed_at: float | None = None) -> None:
        """Put a workspace back in the state `paused`, with the reason that it did not resume."""
        if paused := self._store.pauses.resume_failed(record, f"it did not resume: {why}", boot_failed_at):
            self._traces.end(paused)

    def _start_from_image(self, record: Workspace) -> str | None:
        """Start a new workspace unless it is already warm, run `on_claim`, and return its image's snapshot id."""
        version, origin = self._readiness.fetch(record.version_name), record.origin
        spec = record.sized(version.build.spec)
        if not (record.was_warm and record.id in self._driver.workspaces()):
            self._driver.stop(record.id)  # an earlier agent may have got half way
            origin = version.snapshot
            # The image's memory was saved at the image's own size.
            self._starter.start(record.id, spec, origin, memory=not record.is_resized)
        placeholders = self._store.settings.current().egress.placeholders(record.team or "")
        self._starter.on_claim(record.id, spec, placeholders | record.env)
        return origin

    def _start_from_checkpoint(self, record: Workspace, checkpoint_id: str) -> tuple[str | None, bool]:
        """Start from a checkpoint. Return the id of the image's snapshot behind it, and whether memory was lost."""
        spec, snapshot = record.sized(self._readiness.build_of(record.version_name).spec), snapshot_of(checkpoint_id)
        self._driver.stop(record.id)
        if record.is_rescue and not record.generation:
            origin = self._readiness.fetch(record.version_name).snapshot
            self._starter.start(record.id, spec, origin, memory=False, rescued=snapshot)
            return origin, False
        is_restored = self._starter.start(record.id, spec, snapshot, memory=record.restore_memory)
        return self._cache.base_of(snapshot), record.restore_memory and not is_restored

    def _is_saved(self, checkpoint_id: str) -> bool:
        """Return whether a checkpoint is in S3: False while it is being taken or uploaded. Raises if it is gone."""
        checkpoint = self._store.checkpoints.get(checkpoint_id)
        owner = self._store.workspaces.get(checkpoint.workspace) if checkpoint and not checkpoint.is_saved else None
        if owner and is_on_its_way(checkpoint_id, owner):
            return False
        # Read again: it is marked saved before it leaves `unsaved`.
        if (checkpoint := self._store.checkpoints.get(checkpoint_id)) and checkpoint.is_saved:
            return True
        raise SnapshotMissingError(f"checkpoint {checkpoint_id} was deleted, or lost with its host")
