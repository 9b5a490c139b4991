"""Tracks the snapshot folders on a host's volume, and who is using them."""

import os
import shutil
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from itertools import accumulate
from pathlib import Path
from typing import Literal, Self

from pydantic import ValidationError

from sandyard.host.atomic_write import write_atomically
from sandyard.host.on_demand.source import ARRIVED, FILES, INDEX, Layer, LayerFile, boot_id
from sandyard.host.snapshot_cache.files import opened, sync, write
from sandyard.spec.base import StoredRecord
from sandyard.store.snapshots.format import Contents, File, Manifest, SnapshotExistsError

_RECORD = "record.json"
# A partial entry has these instead: its record, and the boot in which its extents arrived.
_DOWNLOAD, _BOOT_ID = "download.json", "boot-id"


class Record(StoredRecord):
    """A cached snapshot's record. A folder without one is an unfinished draft, and is deleted."""

    format: Literal[1] = 1
    id: str
    draft: str
    parent: str | None = None
    base: str | None = None
    manifest: Manifest | None = None  # once it is in S3


@dataclass
class Entry:
    """One snapshot in the cache: its folder, its record and its count of users. It is partial while it downloads."""

    home: Path
    record: Record
    users: int = 0
    used_at: float = field(default_factory=time.monotonic)
    is_whole: bool = True
    held_at: float = 0  # when its packs were last known to be safe from the garbage collector

    @classmethod
    def load(cls, home: Path) -> Self:
        is_whole = (home / _RECORD).exists()
        record = Record.model_validate_json((home / (_RECORD if is_whole else _DOWNLOAD)).read_bytes())
        return cls(home, record, is_whole=is_whole)

    @property
    def folder(self) -> Path:
        return self.home / FILES

    def file(self, name: str) -> Path | None:
        return self.folder / name if (self.folder / name).is_file() else None

    def contents(self) -> Contents | None:
        manifest = self.record.manifest
        return Contents(manifest, (self.home / INDEX).read_bytes()) if manifest else None

    def layer(self) -> Layer:
        """Describe an entry for those who read or fill it."""
        if self.record.manifest:
            files = self.record.manifest.files
        else:
            files = [File(name=path.name, size=path.stat().st_size) for path in self.folder.iterdir()]
        edges = list(accumulate((file.extents for file in files), initial=0))
        described = {
            file.name: LayerFile(file.size, edges[n], edges[n + 1], edges[-1] + n) for n, file in enumerate(files)
        }
        return Layer(str(self.home), str(self.home), self.is_whole, described)

    def is_linked(self) -> bool:
        """Return whether a workspace runs on this partial entry, and so has linked its files."""
        with suppress(FileNotFoundError):
            return not self.is_whole and (self.home / ARRIVED).stat().st_nlink > 1
        return False

    def prepare_download(self, contents: Contents) -> None:
        """Write what a `Download` needs: empty files, the index, and a record that nothing has arrived."""
        contents.verify()
        for file in contents.manifest.files:
            with opened(self.folder / file.name, os.O_WRONLY | os.O_CREAT) as descriptor:
                os.ftruncate(descriptor, file.size)
        self.mark_stored(contents)
        self._forget_arrivals()
        self._write(_DOWNLOAD, self.record.model_dump_json().encode())

    def recover_download(self) -> None:
        """Start a download again if the host has restarted, since what had arrived may not have been flushed."""
        if not self.is_whole and (self.home / _BOOT_ID).read_bytes() != boot_id():
            self._forget_arrivals()

    def _forget_arrivals(self) -> None:
        files = self.record.manifest.files if self.record.manifest else []
        with opened(self.home / ARRIVED, os.O_WRONLY | os.O_CREAT) as arrived:  # in place, for those who link to it
            write(arrived, 0, bytes(sum(file.extents + 1 for file in files)))
        (self.home / _BOOT_ID).write_bytes(boot_id())

    def mark_stored(self, contents: Contents) -> None:
        self._write(INDEX, bytes(contents.index))
        self.record = self.record.model_copy(update={"manifest": contents.manifest})

    def save(self) -> None:
        self._write(_RECORD, self.record.model_dump_json().encode())

    def _write(self, name: str, content: bytes) -> None:
        write_atomically(self.home / name, content)


class Entries:
    """The index of cached snapshots, rebuilt from the volume at start. Safe to share between threads."""

    def __init__(self, root: Path) -> None:
        self._root = root
        self._lock = threading.Lock()
        self._by_id: dict[str, Entry] = {}
        root.mkdir(mode=0o700, parents=True, exist_ok=True)
        for home in root.iterdir():
            try:
                entry = Entry.load(home)
                entry.recover_download()
            except (FileNotFoundError, ValidationError):
                shutil.rmtree(home)
            else:
                self._by_id[entry.record.id] = entry

    def get(self, snapshot_id: str, *, partial: bool = False) -> Entry | None:
        """Return a snapshot's entry if it is whole, or with `partial`, in either state."""
        entry = self._by_id.get(snapshot_id)
        return entry if entry and (partial or entry.is_whole) else None

    def all(self) -> list[Entry]:
        """Return every whole entry, the least recently used first."""
        with self._lock:
            return sorted((entry for entry in self._by_id.values() if entry.is_whole), key=lambda entry: entry.used_at)

    def partial(self) -> list[Entry]:
        with self._lock:
            return [entry for entry in self._by_id.values() if not entry.is_whole]

    @contextmanager
    def new(self, record: Record) -> Iterator[Entry]:
        """Yield an entry with an empty folder. It is deleted after the block, unless it was committed."""
        entry = Entry(self._root / uuid.uuid4().hex, record, users=1)
        entry.folder.mkdir(parents=True)
        try:
            yield entry
        finally:
            self._release(entry, used=True)

    @contextmanager
    def begin(self, contents: Contents) -> Iterator[Entry]:
        """Add a partial entry for a stored snapshot, and yield it as `in_use` does."""
        manifest = contents.manifest
        record = Record(id=manifest.id, draft=manifest.draft, base=manifest.base.id if manifest.base else None)
        with self.new(record) as entry:
            entry.is_whole, entry.held_at = False, time.time()
            entry.prepare_download(contents)
            with self._lock:
                self._require_no_other(entry)
                self._by_id[record.id] = entry
            yield entry

    def commit(self, entry: Entry) -> None:
        """Flush the files of a new or partial entry to disk, and add it to the index as whole."""
        sync(*entry.folder.iterdir(), entry.folder, *([] if entry.is_whole else [entry.home / ARRIVED]))
        with self._lock:
            self._require_no_other(entry)
            entry.save()
            entry.is_whole = True
            self._by_id[entry.record.id] = entry
        sync(entry.home)

    def update(self, entry: Entry) -> None:
        with self._lock:
            if self.get(entry.record.id) is entry:
                entry.save()

    @contextmanager
    def in_use(self, snapshot_id: str, *, used: bool = True, partial: bool = False) -> Iterator[Entry | None]:
        """Yield a snapshot's entry, or None. Its files stay until the block ends, even if it is removed meanwhile."""
        with self._lock:
            if entry := self.get(snapshot_id, partial=partial):
                entry.users += 1
        try:
            yield entry
        finally:
            if entry:
                self._release(entry, used)

    def remove(self, entry: Entry, *, if_unused: bool = False) -> bool:
        """Remove an entry, and return whether it was there. A partial one stays while anything needs its download."""
        with self._lock:
            if self._by_id.get(entry.record.id) is not entry or entry.is_linked():
                return False
            if entry.users and (if_unused or not entry.is_whole):
                return False
            for name in (_DOWNLOAD, _RECORD):
                (entry.home / name).unlink(missing_ok=True)
            del self._by_id[entry.record.id]
            entry.users += 1
        self._release(entry, used=False)
        return True

    def _require_no_other(self, entry: Entry) -> None:
        if self._by_id.get(entry.record.id, entry) is not entry:
            raise SnapshotExistsError(f"this host already has a snapshot {entry.record.id}")

    def _release(self, entry: Entry, used: bool) -> None:
        with self._lock:
            entry.users -= 1
            if used:
                entry.used_at = time.monotonic()
            is_garbage = not entry.users and self._by_id.get(entry.record.id) is not entry
        if is_garbage:
            shutil.rmtree(entry.home)
