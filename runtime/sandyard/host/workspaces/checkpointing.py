"""Takes checkpoints for pauses and snapshots, and uploads them to S3."""

import logging
import time
from dataclasses import dataclass, field

from sandyard.host.drivers.base import Driver
from sandyard.host.errors import describe
from sandyard.host.snapshot_cache import SnapshotCache
from sandyard.host.traces.collector import TraceCollector
from sandyard.host.workspaces.checkpoint_space import CheckpointSpace
from sandyard.spec.units import MIB
from sandyard.store.connect import STORE_ERRORS, Store
from sandyard.store.snapshots.bucket import Snapshots
from sandyard.store.workspaces.checkpoints import Checkpoint, snapshot_of
from sandyard.store.workspaces.model import Capture, Workspace
from sandyard.store.workspaces.recovery import roll_back_or_end

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class CheckpointHandler:
    """Carries out a pause or a snapshot: `capture` writes it to this host's volume, and then `save` uploads it."""

    store: Store
    driver: Driver
    cache: SnapshotCache
    traces: TraceCollector
    space: CheckpointSpace = field(default_factory=CheckpointSpace)

    def pause_at_deadline(self, record: Workspace) -> None:
        """Request a pause of a workspace that has reached its timeout. `capture` follows on a later pass."""
        self.store.pauses.pause_at_deadline(record, time.time())

    def pause_to_drain(self, record: Workspace) -> None:
        """Request a pause of a workspace whose host is being drained. `capture` follows on a later pass."""
        self.store.pauses.pause_to_drain(record)

    def pause_to_move(self, record: Workspace) -> None:
        """Request a pause of a workspace that is to run on elsewhere. `capture` follows on a later pass."""
        self.store.pauses.pause_to_move(record)

    def capture(self, record: Workspace, is_evacuating: bool = False) -> None:
        """Write the checkpoint that the record asks for, stop the machine if it is a pause, and update the record.

        `is_evacuating` means that EC2 is about to stop this host. A pause then saves only the disk, and leaves the
        machine frozen for `add_memory`. A snapshot or a fork is refused.
        """
        assert record.capture
        capture, is_pause = record.capture, record.capture.kind == "pause"
        snapshot, later = snapshot_of(capture.id), None
        if is_evacuating and not is_pause:
            self.store.pauses.capture_failed(record, capture, "it is about to move to another host; ask again")
            return
        if is_evacuating and capture.memory and self.driver.fingerprint:
            capture, later = capture.model_copy(update={"memory": False}), Capture(kind="pause")
        began_at = time.time()
        try:
            if not self.cache.has(snapshot):
                is_urgent = is_evacuating or (capture.needs_memory and record.is_moving)
                if capture.kind != "fork" and not is_urgent:  # a fork cannot wait either, and wants its cache
                    self.driver.shrink(record.id, memory=capture.memory)
                began_at = time.time()
                self._write_snapshot(record, capture)
        except Exception as error:
            self.driver.thaw(record.id)
            self.store.pauses.capture_failed(record, capture, describe(error))
            raise
        self.traces.note_checkpoint(record, capture, began_at)
        self.traces.note_secrets(record, capture.id)  # first, as a fork that waits for the checkpoint may start now
        self.store.checkpoints.add(self._checkpoint_record(record, capture))
        if later:
            self.traces.note_secrets(record, later.id)
        elif is_pause:
            self.driver.stop(record.id)  # first, because a resume may follow the next write at once
        latest = self.store.pauses.captured(record, capture, time.time(), later) or self.store.workspaces.get(record.id)
        if is_pause and latest and latest.state == "ended" and latest.keep_disk and not latest.disk_checkpoint:
            self.store.workspaces.note_final_disk(record.id, capture.id)  # it was killed meanwhile, with this disk
        elif latest is None or capture.id not in latest.unsaved:  # it was killed meanwhile
            self.cache.discard(snapshot)
            self.traces.discard_secrets(capture.id)
        elif latest.state == "paused":
            self.traces.end(latest)
            self.store.usage.note(latest)

    def keep_final_disk(self, record: Workspace) -> None:
        """Write the disk of a workspace that has ended as a checkpoint, which `save` uploads. Safe to repeat."""
        capture = Capture(id=f"snap-{record.id}", kind="pause", memory=False)
        try:
            if not self.cache.has(snapshot_of(capture.id)):
                self._draft(record, capture, memory=False)
        except STORE_ERRORS:
            raise
        except Exception as error:
            self.store.workspaces.stop_keeping_disk(record.id, describe(error)[-2000:])
            raise
        self.store.checkpoints.add(self._checkpoint_record(record, capture))
        self.traces.begin_late(record)  # or the trace may have yet to learn its secrets
        self.traces.note_secrets(record, capture.id)
        self.store.workspaces.note_final_disk(record.id, capture.id)

    def add_memory(self, record: Workspace, until: float) -> None:
        """Save a frozen workspace's memory too, after `capture` saved only its disk because EC2 is stopping the host.

        It is skipped after the time `until`, and the machine is stopped either way. The record changes only once the
        new checkpoint is in S3, so a failure, or the host's end, loses only the memory.
        """
        assert record.capture
        capture, snapshot = record.capture, snapshot_of(record.capture.id)
        try:
            if time.time() < until:
                if not self.cache.has(snapshot):
                    self._draft(record, capture, memory=True)
                self.store.checkpoints.add(self._checkpoint_record(record, capture))
                self.traces.upload_secrets(record, capture.id)
                self._upload(snapshot, [snapshot_of(record.source or "")])
                self.store.checkpoints.mark_saved(capture.id)
                self.store.pauses.captured(record, capture, record.paused_at or time.time(), is_saved=True)
        finally:
            self.driver.stop(record.id)

    def save(self, record: Workspace) -> None:
        """Upload the workspace's oldest checkpoint that is not yet in S3. Safe to repeat.

        The oldest goes first so that `record.previous` is always the newest in S3.
        """
        checkpoint_id = min(record.unsaved, key=self._taken_at)
        like = [snapshot_of(each) for each in (record.previous, record.source) if each and each != checkpoint_id]
        snapshot = snapshot_of(checkpoint_id)
        self.traces.upload_secrets(record, checkpoint_id)
        if is_here := self.cache.has(snapshot):
            self._upload(snapshot, like)
        if is_here or Snapshots(self.store).exists(snapshot):  # an earlier try's upload lets the cache evict it
            self.store.checkpoints.mark_saved(checkpoint_id)
            self.store.pauses.no_longer_unsaved(record.id, checkpoint_id)
        elif record.source != checkpoint_id or record.state not in ("paused", "starting"):
            self.store.pauses.no_longer_unsaved(record.id, checkpoint_id, is_saved=False)
        elif record.state == "paused":  # as one that is starting soon will be
            roll_back_or_end(self.store, record, "failed", "its checkpoint vanished from its host", time.time())

    def _upload(self, snapshot: str, like: list[str]) -> None:
        with self.cache.using(snapshot) as folder:
            self.driver.seal(folder)
        self.cache.upload(snapshot, like)

    def _taken_at(self, checkpoint_id: str) -> float:
        checkpoint = self.store.checkpoints.get(checkpoint_id)
        return checkpoint.created_at if checkpoint else 0

    def _write_snapshot(self, record: Workspace, capture: Capture) -> None:
        """Write the checkpoint's files to the snapshot cache.

        A pause at a timeout or for a drain must happen, so it goes without the memory if that cannot be saved.
        """
        try:
            self._draft(record, capture, capture.memory)
        except Exception:
            if capture.id == record.last_capture or capture.needs_memory or not capture.memory:
                raise
            log.exception("workspace %s is paused without its memory", record.id)
            self._draft(record, capture, memory=False)

    def _draft(self, record: Workspace, capture: Capture, memory: bool) -> None:
        size = record.memory_mib * MIB if memory and self.driver.fingerprint else 0  # the disk is a reflink
        with self.space.reserve(size, self.cache), self.cache.draft(snapshot_of(capture.id), record.origin) as folder:
            is_pause = capture.kind == "pause"
            self.driver.capture(record.id, folder, memory=memory, resume=not is_pause, force=is_pause)

    def _checkpoint_record(self, record: Workspace, capture: Capture) -> Checkpoint:
        return Checkpoint.of(record, capture, self.driver.fingerprint, time.time())
