"""Creates, uploads, downloads and evicts a host's snapshots."""

import time
import uuid
from collections.abc import Collection, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from sandyard.host.capacity import excess_bytes, free_bytes
from sandyard.host.keyed_lock import KeyedLock
from sandyard.host.on_demand.source import Source
from sandyard.host.snapshot_cache.downloads import Downloads
from sandyard.host.snapshot_cache.early_start import EarlyStarts
from sandyard.host.snapshot_cache.entries import Entries, Entry, Record
from sandyard.host.snapshot_cache.fetcher import Fetcher, FetcherProcesses
from sandyard.host.snapshot_cache.files import space
from sandyard.host.snapshot_cache.transfers import Transfers
from sandyard.host.snapshot_cache.upload import UploadJob, list_files
from sandyard.host.snapshot_cache.upload_worker import MIN_BYTES, UploadWorkers
from sandyard.spec.runtime.host import Machine
from sandyard.spec.runtime.snapshots import checked_id, is_checkpoint
from sandyard.spec.units import MIB
from sandyard.store.connect import STORE_ERRORS, Store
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
# A start waits for a download of this many stored bytes, which takes no longer than fetching a working set.
_SMALL_DOWNLOAD = 8 * MIB


class Uploaded(NamedTuple):
    """The byte counts of one upload."""

    bytes_sent: int  # by this call
    bytes_stored: int  # as Snapshots.size
    bytes_read: int  # of the snapshot's files, by this call


class SnapshotCache:
    """A host's cache of snapshots. Blocking, and safe to share between threads.

    A host has only one, because creating it deletes unfinished folders.
    """

    def __init__(
        self,
        machine: Machine,
        store: Store,
        workers: UploadWorkers | None = None,
        fetchers: FetcherProcesses | None = None,
    ) -> None:
        """Open the cache. Without `workers`, even a large upload runs in this process.

        So do downloads without `fetchers`, and a workspace then starts only once its own has ended.
        """
        self._root = machine.data_dir / "snapshots"
        self._snapshots = Snapshots(store)
        self._entries = Entries(self._root)
        self._transfers = Transfers()
        self._workers = workers
        self._locks = KeyedLock()  # lock a checkpoint before its base, never after
        self._downloads = Downloads(self._entries, self._snapshots, fetchers or Fetcher(store, self._transfers))
        self._early_starts = EarlyStarts(self._downloads, self._snapshots.working_sets, fetchers) if fetchers else None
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
        if entry := self._entries.get(snapshot_id, partial=True):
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
        if (stale := self._entries.get(snapshot_id, partial=True)) and not stale.is_whole:
            self._entries.remove(stale)  # the download of one that has been deleted since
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
                manifest, sent, read = self._send(entry, like := list(like))
                self._inherit_working_set(manifest, like)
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
        with self._downloads.whole(snapshot_id) as entry:
            yield entry.folder

    def prepare(self, snapshot_id: str) -> None:
        """Download as much of a snapshot as `on_demand` needs. Raises SnapshotCorruptError if it is damaged."""
        self._downloads.require_undamaged(snapshot_id)
        with (self._downloads.begun if self._early_starts else self._downloads.whole)(snapshot_id):
            pass

    @contextmanager
    def on_demand(self, snapshot_id: str, *, record: bool = False) -> Iterator[Path | Source]:
        """Yield a snapshot for the length of a workspace's start: its folder, or a source if much is not here.

        The download then goes on in the background. With `record`, it is a source even so, to find its working set.
        """
        if self._early_starts:
            with self._downloads.begun(snapshot_id) as entry:
                is_recorded = record and entry.record.manifest
                if is_recorded or self._downloads.most_left(entry) > _SMALL_DOWNLOAD:
                    self._downloads.require_undamaged(snapshot_id)
                    with self._early_starts.source(entry) as source:
                        yield source
                    return
        with self.using(snapshot_id) as folder:
            yield folder

    def discard(self, snapshot_id: str) -> None:
        """Remove a snapshot from this host, whether or not it is uploaded. Whoever is using it may finish."""
        if entry := self._entries.get(snapshot_id, partial=True):
            self._entries.remove(entry)

    def evict(self, keep: Collection[str] = ()) -> list[str]:
        """Remove idle snapshots, and more if the volume is too full. Return their ids.

        Those in `keep`, and their bases, go last and only to free space. One that is not uploaded yet never goes.
        It also resumes the downloads that running workspaces still need.
        """
        self._downloads.keep_up(0 if self.is_volume_full else IDLE_SECONDS)
        entries = self._entries.all()
        kept = {*keep, *(entry.record.base for entry in entries if entry.record.id in keep)}
        pending = [entry.record for entry in entries if not entry.record.manifest]
        spared = {each for record in pending for each in (record.id, record.parent, record.base)}
        spared |= {entry.record.base for entry in self._entries.partial()}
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
            base = self._downloads.begun_base(Base(id=base_id, draft=self._snapshots.manifest(base_id).draft), stack)
            self._downloads.finish(base)
            return base
        except (SnapshotMissingError, SnapshotCorruptError, SnapshotExistsError):
            return None

    def _inherit_working_set(self, manifest: Manifest, like: list[str]) -> None:
        """Tell a checkpoint's next start what its workspace read when it was last resumed."""
        earlier = [each for each in like if is_checkpoint(each) and is_checkpoint(manifest.id)]
        with suppress(SnapshotError, *STORE_ERRORS):
            if earlier and (stored := self._stored(earlier[-1])):
                self._snapshots.working_sets.inherit(manifest, stored)
