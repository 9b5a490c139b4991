"""Begins, finishes and resumes a host's downloads."""

import logging
import os
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

from sandyard.host.errors import describe
from sandyard.host.keyed_lock import KeyedLock
from sandyard.host.snapshot_cache.entries import Entries, Entry
from sandyard.host.snapshot_cache.fetcher import Fetcher, FetcherProcesses
from sandyard.spec.runtime.snapshots import is_checkpoint
from sandyard.store.snapshots.bucket import Snapshots
from sandyard.store.snapshots.format import Base, Manifest, SnapshotCorruptError, SnapshotMissingError

# How often an unfinished download renews its hold on its packs. The garbage collector honours one for 6 hours.
HOLD_SECONDS = 1800
# A snapshot that was found damaged is tried again after this long, and until then starts no workspace.
DAMAGED_SECONDS = 300
_MAX_REUSED = 3

log = logging.getLogger(__name__)


class Downloads:
    """The downloads of a host's cache. Blocking, and safe to share between threads.

    A download is a partial entry until it is finished. One that fails or is interrupted goes on from where it was.
    """

    def __init__(self, entries: Entries, snapshots: Snapshots, fetcher: Fetcher | FetcherProcesses) -> None:
        self._entries = entries
        self._snapshots = snapshots
        self._fetcher = fetcher
        self._beginning, self._finishing = KeyedLock(), KeyedLock()  # lock a checkpoint before its base, never after
        self._lock = threading.Lock()
        self._attended: Counter[str] = Counter()  # the ids that a background thread is seeing to
        self._damaged: dict[str, tuple[float, str]] = {}  # when and how

    @contextmanager
    def begun(self, snapshot_id: str) -> Iterator[Entry]:
        """Yield a snapshot's entry, whole or partial. If there is none, only its manifest and index are downloaded."""
        with ExitStack() as stack:
            if not (entry := stack.enter_context(self._entries.in_use(snapshot_id, partial=True))):
                with self._beginning.lock(snapshot_id):
                    if not (entry := stack.enter_context(self._entries.in_use(snapshot_id, partial=True))):
                        contents = self._snapshots.contents(self._snapshots.manifest(snapshot_id))
                        entry = stack.enter_context(self._entries.begin(contents))
            yield entry

    def begun_base(self, base: Base, stack: ExitStack) -> Entry:
        """Return a checkpoint's base, whole or partial, and protect it from eviction until `stack` closes."""
        with self.begun(base.id) as entry:
            is_other = entry.record.draft != base.draft
        if is_other and self._snapshots.manifest(base.id).draft == base.draft:
            self._entries.remove(entry)
        entry = stack.enter_context(self.begun(base.id))
        if entry.record.draft != base.draft:
            raise SnapshotMissingError(f"the base snapshot {base.id} has been replaced by a different one")
        return entry

    @contextmanager
    def whole(self, snapshot_id: str) -> Iterator[Entry]:
        """Yield a snapshot's entry, once all of it is here."""
        with ExitStack() as stack:
            entry = stack.enter_context(self.begun(snapshot_id))
            try:
                self.finish(entry)
            except (SnapshotCorruptError, SnapshotMissingError) as error:
                self._damaged[snapshot_id] = time.monotonic(), str(error)
                stack.close()
                self._entries.remove(entry)
                raise
            self._damaged.pop(snapshot_id, None)
            yield entry

    def finish(self, entry: Entry) -> None:
        """Download the rest of an entry that the caller is using."""
        if entry.is_whole:
            return
        with self._finishing.lock(entry.record.id), ExitStack() as stack:
            if not entry.is_whole and (manifest := entry.record.manifest):
                base = self.begun_base(manifest.base, stack) if manifest.base else None
                home, names = str(entry.home), [file.name for file in manifest.files]
                similar = (self._entries.in_use(each, used=False) for each in self._relatives(manifest))
                relatives = [str(local.home) for local in map(stack.enter_context, similar) if local]
                self._fetcher.call(home, "fetch_files", names, relatives)
                if base:
                    self.finish(base)
                for name in names:
                    original = base.file(name) if base else None
                    self._fetcher.call(home, "finish_file", name, original and str(original))
                self._entries.commit(entry)

    def most_left(self, entry: Entry) -> float:
        """Return an upper limit on the stored bytes that an entry still needs."""
        if entry.is_whole or not entry.record.manifest:
            return 0
        has_base = not entry.record.base or self._entries.get(entry.record.base)
        return entry.record.manifest.stored_bytes if has_base else float("inf")

    def require_undamaged(self, snapshot_id: str) -> None:
        """Raise SnapshotCorruptError if a recent download of this snapshot found it damaged."""
        if damage := self._damage(snapshot_id):
            raise SnapshotCorruptError(damage)

    def finish_later(self, entries: list[Entry], first: Callable[[], None] = lambda: None) -> None:
        """In the background, call `first` and then finish a snapshot. `entries` are it and perhaps its base."""
        ids = Counter(entry.record.id for entry in entries)

        def work() -> None:
            try:
                first()
                with self.whole(entries[0].record.id):
                    pass
            except Exception as error:
                log.warning("The download of %s has not finished: %s", entries[0].record.id, describe(error))
            finally:
                with self._lock:
                    self._attended -= ids

        with self._lock:
            self._attended += ids
        threading.Thread(target=work, name="download", daemon=True).start()

    def keep_up(self, idle_seconds: float) -> None:
        """Resume the downloads that workspaces run on and hold their packs. Remove the others once they are idle."""
        for entry in self._entries.partial():
            if not entry.is_linked():
                if time.monotonic() - entry.used_at > idle_seconds:
                    self._entries.remove(entry)
                continue
            if not self._attended[entry.record.id] and not self._damage(entry.record.id):
                self.finish_later([entry])
            if time.time() - entry.held_at > HOLD_SECONDS:
                entry.held_at = time.time()
                threading.Thread(target=self._snapshots.hold, args=[entry.record.manifest], daemon=True).start()

    def _damage(self, snapshot_id: str) -> str | None:
        found_at, how = self._damaged.get(snapshot_id, (float("-inf"), ""))
        return how if time.monotonic() - found_at < DAMAGED_SECONDS else None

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
