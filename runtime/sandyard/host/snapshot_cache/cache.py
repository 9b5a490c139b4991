"""Creates, uploads, downloads and evicts a host's snapshots."""

import os
import time
import uuid
from collections.abc import Collection, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from sandyard.host.capacity import excess_bytes, free_bytes
from sandyard.host.keyed_lock import KeyedLock
from sandyard.host.snapshot_cache.download import Download
from sandyard.host.snapshot_cache.entries import Entries, Entry, Record
from sandyard.host.snapshot_cache.files import space
from sandyard.host.snapshot_cache.transfers import Transfers
from sandyard.host.snapshot_cache.upload import UploadJob, list_files
from sandyard.host.snapshot_cache.upload_worker import MIN_BYTES, UploadWorkers
from sandyard.spec.runtime.host import Machine
from sandyard.spec.runtime.snapshots import checked_id, is_checkpoint
from sandyard.store.connect import Store
from sandyard.store.snapshots.bucket import Snapshots
from sandyard.store.snapshots.format import (
    MAX_UPLOAD_SECONDS,
    Base,
    Manifest,
    SnapshotCorruptError,
    SnapshotError,
    SnapshotExistsError,
    SnapshotMissingError,
)

IDLE_SECONDS = 1800
_MAX_REUSED = 3


class Uploaded(NamedTuple):
    """The byte counts of one upload."""

    bytes_sent: int  # by this call
    bytes_stored: int  # as Snapshots.size
    bytes_read: int  # of the snapshot's files, by this call


class SnapshotCache:
    """A host's cache of snapshots. Blocking, and safe to share between threads.

    A host has only one, because creating it deletes unfinished folders.
    """

    def __init__(self, machine: Machine, store: Store, workers: UploadWorkers | None = None) -> None:
        """Open the cache. Without `workers`, even a large upload runs in this process."""
        self._root = machine.data_dir / "snapshots"
        self._snapshots = Snapshots(store)
        self._entries = Entries(self._root)
        self._transfers = Transfers()
        self._workers = workers
        self._locks = KeyedLock()  # lock a checkpoint before its base, never after
        self.is_volume_full = excess_bytes(self._root) > 0  # even after the last `evict`

    def has(self, snapshot_id: str) -> bool:
        return self._entries.get(snapshot_id) is not None

    def free_bytes(self) -> int:
        return free_bytes(self._root)

    def pending(self) -> list[str]:
        """Return the ids of the snapshots that are not uploaded yet."""
        return [entry.record.id for entry in self._entries.all() if not entry.record.manifest]

    def base_of(self, snapshot_id: str) -> str | None:
        """Return the id of the image snapshot that a checkpoint is stored as a difference from.

        Any other snapshot is its own base.
        """
        if not is_checkpoint(snapshot_id):
            return snapshot_id
        if entry := self._entries.get(snapshot_id):
            return entry.record.base
        manifest = self._stored(snapshot_id)
        return manifest.base.id if manifest and manifest.base else None

    @contextmanager
    def draft(self, snapshot_id: str, parent: str | None = None) -> Iterator[Path]:
        """Yield an empty folder, whose files become a new snapshot if the block succeeds.

        `parent` is the snapshot that its files are reflinked from.
        """
        if self.has(checked_id(snapshot_id)):
            raise SnapshotExistsError(f"this host already has a snapshot {snapshot_id}")
        if parent and is_checkpoint(checked_id(parent)) and not is_checkpoint(snapshot_id):
            raise ValueError(f"{snapshot_id} is shared between teams, so it cannot be made from {parent}")
        base = self.base_of(parent) if parent and is_checkpoint(snapshot_id) else None
        with self._entries.new(Record(id=snapshot_id, draft=uuid.uuid4().hex, parent=parent, base=base)) as entry:
            yield entry.folder
            list_files(entry.folder)
            self._entries.commit(entry)

    def upload(self, snapshot_id: str, like: Iterable[str] = ()) -> Uploaded:
        """Upload a snapshot to S3. Safe to repeat.

        `like` names snapshots that may have the same data, which is then not sent again. One that is gone is skipped.
        """
        with self._locks.lock(snapshot_id), self._entries.in_use(snapshot_id) as entry:
            if entry is None:
                raise SnapshotMissingError(f"this host has no snapshot {snapshot_id} to upload")
            sent = read = 0
            if (manifest := self._stored(snapshot_id)) is None:
                manifest, sent, read = self._send(entry, like)
            if manifest.draft != entry.record.draft:
                raise SnapshotExistsError(f"a different snapshot {snapshot_id} was uploaded first")
            if entry.record.manifest != manifest:
                entry.mark_stored(self._snapshots.contents(manifest))
            self._entries.update(entry)
            return Uploaded(sent, manifest.stored_bytes, read)

    @contextmanager
    def using(self, snapshot_id: str) -> Iterator[Path]:
        """Yield a snapshot's folder, downloading it first if need be.

        Read it or reflink from it, but never change it.
        """
        with self._using(snapshot_id) as entry:
            yield entry.folder

    def discard(self, snapshot_id: str) -> None:
        """Remove a snapshot from this host, whether or not it is uploaded. Whoever is using it may finish."""
        if entry := self._entries.get(snapshot_id):
            self._entries.remove(entry)

    def evict(self, keep: Collection[str] = ()) -> list[str]:
        """Remove idle snapshots, and more if the volume is too full. Return their ids.

        Those in `keep`, and their bases, go last and only to free space. One that is not uploaded yet never goes.
        """
        entries = self._entries.all()
        kept = {*keep, *(entry.record.base for entry in entries if entry.record.id in keep)}
        pending = [entry.record for entry in entries if not entry.record.manifest]
        spared = {each for record in pending for each in (record.id, record.parent, record.base)}
        evicted, excess = [], excess_bytes(self._root)
        for entry in sorted(entries, key=lambda entry: entry.record.id in kept):
            snapshot_id = entry.record.id
            is_idle = snapshot_id not in kept and time.monotonic() - entry.used_at > IDLE_SECONDS
            if snapshot_id in spared or not (is_idle or excess > 0):
                continue
            with self._entries.in_use(snapshot_id, used=False) as local:
                own, shared = space(local.folder) if local else (0, 0)
            # Workspaces' reflinks would keep most of its blocks anyway, and their checkpoints would fetch it again.
            if snapshot_id in kept and shared > own:
                continue
            if self._entries.remove(entry, if_unused=True):
                evicted.append(snapshot_id)
                # XFS frees a deleted file's blocks in the background.
                excess = min(excess - own, excess_bytes(self._root))
        self.is_volume_full = excess > 0
        return evicted

    def _stored(self, snapshot_id: str) -> Manifest | None:
        try:
            return self._snapshots.manifest(snapshot_id)
        except SnapshotMissingError:
            return None

    def _send(self, entry: Entry, like: Iterable[str]) -> tuple[Manifest, int, int]:
        """Upload an entry.

        Return the manifest that S3 then has, perhaps another host's, and the bytes sent and read.
        """
        record = entry.record
        with ExitStack() as stack:
            job = UploadJob(entry, self._use_stored_base(record.base, stack), [])
            deadline = time.monotonic() + MAX_UPLOAD_SECONDS
            for similar_id in dict.fromkeys(filter(None, (record.parent, *like))):
                # No image may depend on what a workspace wrote, and a checkpoint has its base for what an image has.
                if is_checkpoint(similar_id) == is_checkpoint(record.id):
                    # Always asked of S3, since only a manifest that is there now keeps its packs from collection.
                    with suppress(SnapshotMissingError, SnapshotCorruptError):
                        contents = self._snapshots.contents(self._snapshots.manifest(similar_id))
                        local = stack.enter_context(self._entries.in_use(similar_id, used=False))
                        job.similar.append((contents, local))
            if self._workers and job.size() >= MIN_BYTES:
                contents, sent, read = self._workers.run(job)
            else:
                contents, sent, read = job.run(self._snapshots, self._transfers)
        if time.monotonic() > deadline:
            raise SnapshotError(f"the upload of {record.id} took more than {MAX_UPLOAD_SECONDS // 3600} hours")
        if not self._snapshots.create_manifest(contents.manifest):
            return self._snapshots.manifest(record.id), sent, read
        entry.mark_stored(contents)
        return contents.manifest, sent, read

    def _use_stored_base(self, base_id: str | None, stack: ExitStack) -> Entry | None:
        """Return a checkpoint's base, protected from eviction until `stack` closes.

        Return None if other hosts could not get it. The checkpoint is then stored whole, rather than lost.
        """
        if base_id is None:
            return None
        try:
            if base_id in self.pending():
                self.upload(base_id)
            return self._use_base(Base(id=base_id, draft=self._snapshots.manifest(base_id).draft), stack)
        except (SnapshotMissingError, SnapshotCorruptError, SnapshotExistsError):
            return None

    def _use_base(self, base: Base, stack: ExitStack) -> Entry:
        entry = stack.enter_context(self._using(base.id))
        if entry.record.draft != base.draft and self._snapshots.manifest(base.id).draft == base.draft:
            self._entries.remove(entry)
            entry = stack.enter_context(self._using(base.id))
        if entry.record.draft != base.draft:
            raise SnapshotMissingError(f"the base snapshot {base.id} has been replaced by a different one")
        return entry

    @contextmanager
    def _using(self, snapshot_id: str) -> Iterator[Entry]:
        with ExitStack() as stack:
            if not (entry := stack.enter_context(self._entries.in_use(snapshot_id))):
                with self._locks.lock(snapshot_id):
                    entry = stack.enter_context(self._entries.in_use(snapshot_id)) or self._download(snapshot_id, stack)
            yield entry

    def _download(self, snapshot_id: str, holder: ExitStack) -> Entry:
        manifest = self._snapshots.manifest(snapshot_id)
        contents = self._snapshots.contents(manifest)
        record = Record(id=snapshot_id, draft=manifest.draft, base=manifest.base.id if manifest.base else None)
        with ExitStack() as stack:
            base = self._use_base(manifest.base, stack) if manifest.base else None
            download = Download(self._snapshots, contents, base)
            for relative in self._relatives(manifest):
                if local := stack.enter_context(self._entries.in_use(relative, used=False)):
                    download.reuse(local)
            entry = holder.enter_context(self._entries.new(record))
            download.write(entry.folder, self._transfers)
        entry.mark_stored(contents)
        self._entries.commit(entry)
        return entry

    def _relatives(self, wanted: Manifest) -> list[str]:
        """Return the ids of the local snapshots that most likely share chunks with `wanted`, best first.

        They are ranked by the packs that they have in common with it, then by how alike their ids are.
        """
        likeness = {
            other.id: (len(other.packs.keys() & wanted.packs.keys()), len(os.path.commonpath([other.id, wanted.id])))
            for entry in self._entries.all()
            if (other := entry.record.manifest) and is_checkpoint(other.id) == is_checkpoint(wanted.id)
        }
        related = [each for each, (packs, _) in likeness.items() if packs or not is_checkpoint(each)]
        return sorted(related, key=likeness.__getitem__, reverse=True)[:_MAX_REUSED]
