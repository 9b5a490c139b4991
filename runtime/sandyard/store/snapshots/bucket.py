"""Reads, writes and deletes snapshots in S3. One exists from the moment its manifest does, which is written last."""

import time
import uuid
from concurrent.futures import ThreadPoolExecutor

from sandyard.spec.runtime.snapshots import HOLDS_PREFIX, MANIFESTS_PREFIX, PACKS_PREFIX, TOMBSTONES_PREFIX, checked_id
from sandyard.spec.units import MIB
from sandyard.store.objects import Bucket, DownloadError, Objects
from sandyard.store.snapshots.format import (
    MAX_MANIFEST,
    Contents,
    Manifest,
    SnapshotCorruptError,
    SnapshotError,
    SnapshotMissingError,
    parse_manifest,
)
from sandyard.store.snapshots.garbage_collection import Collector
from sandyard.store.snapshots.working_sets import WorkingSets

_SUFFIX = ".json"
# One connection to S3 is slow, so a large index is read in parts.
_INDEX_PART, _PARTS_AT_ONCE = MIB, 16


class Snapshots:
    """The snapshots in the platform's bucket."""

    def __init__(self, store: Bucket) -> None:
        self._objects = Objects(store)
        self.working_sets = WorkingSets(store)

    def exists(self, snapshot_id: str) -> bool:
        return self._read(_manifest_key(snapshot_id), 1) is not None

    def ids(self, prefix: str = "", before: float = float("inf")) -> list[str]:
        """Return the sorted ids of the snapshots that begin with `prefix` and were made before the time `before`."""
        pages = self._objects.pages(MANIFESTS_PREFIX + prefix)
        keys = (entry.key for page in pages for entry in page if entry.written_at < before)
        return sorted(key.removeprefix(MANIFESTS_PREFIX).removesuffix(_SUFFIX) for key in keys)

    def size(self, snapshot_id: str) -> int:
        """Return a snapshot's compressed size in bytes, counting shared chunks but not a checkpoint's base."""
        return self.manifest(snapshot_id).stored_bytes

    def manifest(self, snapshot_id: str) -> Manifest:
        if (body := self._read(_manifest_key(snapshot_id), MAX_MANIFEST + 1)) is None:
            raise SnapshotMissingError(f"there is no snapshot {snapshot_id}")
        manifest = parse_manifest(body, snapshot_id)
        if manifest.id != snapshot_id:
            raise SnapshotCorruptError(f"the manifest of {snapshot_id} describes {manifest.id}")
        return manifest

    def contents(self, manifest: Manifest) -> Contents:
        def read(start: int) -> bytes:
            return self.read_pack(manifest.index, start, min(start + _INDEX_PART, manifest.index_size))

        if manifest.index_size <= _INDEX_PART:
            return Contents(manifest, read(0))
        with ThreadPoolExecutor(_PARTS_AT_ONCE) as pool:
            return Contents(manifest, b"".join(pool.map(read, range(0, manifest.index_size, _INDEX_PART))))

    def read_pack(self, name: str, start: int, end: int) -> bytes:
        body = self._read(PACKS_PREFIX + name, end - start, start)
        if body is None or len(body) < end - start:
            raise SnapshotCorruptError(
                f"the object {PACKS_PREFIX}{name} is {'missing' if body is None else 'cut short'}"
            )
        return body

    def pack_names(self, prefix: str, since: float) -> list[str]:
        """Return the names of the packs that begin with `prefix` and were written after the time `since`."""
        pages = self._objects.pages(PACKS_PREFIX + prefix)
        return [entry.key.removeprefix(PACKS_PREFIX) for page in pages for entry in page if entry.written_at > since]

    def create_pack(self, name: str, body: bytes) -> None:
        """Upload a pack. Its name is random, so if that is taken, an earlier attempt arrived."""
        self._objects.create(PACKS_PREFIX + name, body)

    def create_manifest(self, manifest: Manifest) -> bool:
        """Upload a manifest, which completes its snapshot. Return False if the id has one already."""
        return self._objects.create(_manifest_key(manifest.id), manifest.model_dump_json().encode())

    def delete(self, snapshot_id: str) -> None:
        """Delete a snapshot, which is safe to repeat.

        The caller must keep a checkpoint's base; nothing else depends on another snapshot.
        """
        key = _manifest_key(snapshot_id)
        if (body := self._read(key, MAX_MANIFEST + 1)) is not None:
            # An upload in flight may be borrowing its chunks. The tombstone keeps them until that must be over.
            self._objects.replace(f"{TOMBSTONES_PREFIX}{int(time.time())}-{uuid.uuid4().hex}", body)
            self._objects.delete([key])

    def hold(self, manifest: Manifest) -> None:
        """Keep a snapshot's packs for as long as a tombstone would, for a download that may outlast the snapshot."""
        self._objects.create(f"{HOLDS_PREFIX}{uuid.uuid4().hex}", manifest.model_dump_json().encode())

    def collect_garbage(self, deadline: float) -> int:
        """Delete unused packs until `deadline`, a `time.monotonic()` value, and return how many objects were deleted.

        The next call continues from there.
        """
        return Collector(self._objects).run(deadline)

    def _read(self, key: str, length: int, start: int = 0) -> bytes | None:
        try:
            return self._objects.read(key, length, start)
        except DownloadError as error:
            raise SnapshotError(str(error)) from error


def _manifest_key(snapshot_id: str) -> str:
    return MANIFESTS_PREFIX + checked_id(snapshot_id) + _SUFFIX
