"""Copies an image's snapshot to another stack's bucket, sending only the chunks that the other lacks.

The data passes through this process, so neither bucket needs to trust the other's account. To the target's garbage
collector a copy is an upload like a host's, and keeps the same rules: it borrows only from manifests that it read after
it began, reuses only young packs of an earlier attempt, and gives up after `MAX_UPLOAD_SECONDS`.
"""

import hashlib
import secrets
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import groupby
from typing import NamedTuple

import zstandard

from sandyard.spec.units import MIB
from sandyard.store.snapshots.bucket import Snapshots
from sandyard.store.snapshots.compression import unpack
from sandyard.store.snapshots.format import (
    MAX_CHUNK,
    MAX_RESUME_SECONDS,
    MAX_UPLOAD_SECONDS,
    Chunk,
    Contents,
    SnapshotCorruptError,
    SnapshotError,
    SnapshotExistsError,
    SnapshotMissingError,
    borrowable_chunks,
    pack_index,
)

PACK_BYTES = 4 * MIB
_PARALLEL = 8
_PLAN_DIGITS = 24  # of the 32 in an upload's name. The rest tell its attempts apart.


class Copied(NamedTuple):
    """The outcome of a copy."""

    bytes_sent: int  # by this call
    bytes_stored: int
    sha256: str  # the snapshot's `content_sha256`, which is the same in both buckets


def content_sha256(contents: Contents) -> str:
    """Return a hash of the bytes of a snapshot's files, which does not depend on the packs that have them."""
    checksum = hashlib.sha256(repr([(file.name, file.size, file.extents) for file in contents.manifest.files]).encode())
    for extents in contents.extents().values():
        for start, end, chunk in extents:
            checksum.update(b"%d %d %s" % (start, end, chunk.digest if chunk else b""))
    return checksum.hexdigest()


def copy_snapshot(
    snapshot_id: str,
    source: Snapshots,
    target: Snapshots,
    like: Iterable[str] = (),
    progress: Callable[[int, int], None] = lambda sent, total: None,
) -> Copied:
    """Copy a snapshot, unless the target has it. Safe to repeat, and continues an attempt that was interrupted.

    `like` names snapshots in the target that may have the same data. `progress` is given the bytes that have been sent,
    and the total to send.
    """
    original = source.contents(source.manifest(snapshot_id))
    sent = 0
    if not target.exists(snapshot_id):
        copy = _Copy(original, source, target)
        for similar_id in like:
            copy.borrow_from(similar_id)
        sent = copy.send(progress)
    arrived = target.contents(target.manifest(snapshot_id))
    if (sha256 := content_sha256(arrived)) != content_sha256(original):
        raise SnapshotExistsError(f"the target already has a snapshot {snapshot_id}, with other bytes")
    if sent:
        target.working_sets.record(arrived.manifest, source.working_sets.get(original.manifest))
    return Copied(sent, arrived.manifest.stored_bytes, sha256)


class _Copy:
    """One attempt to copy a snapshot. Call `borrow_from` for each similar snapshot, and then `send`."""

    def __init__(self, original: Contents, source: Snapshots, target: Snapshots) -> None:
        self._manifest = original.manifest
        self._extents = original.extents()
        self._source = source
        self._target = target
        self._began = time.time()  # the monotonic clock stands still while a laptop sleeps
        self._lengths = {chunk: end - start for each in self._extents.values() for start, end, chunk in each if chunk}
        self._in_target: dict[bytes, Chunk] = {}
        self._pack_sizes: dict[str, int] = {}

    def borrow_from(self, snapshot_id: str) -> None:
        """Refer to the chunks of one of the target's snapshots, instead of sending them again."""
        with suppress(SnapshotMissingError, SnapshotCorruptError):
            similar = self._target.contents(self._target.manifest(snapshot_id))
            for chunk in borrowable_chunks(similar.manifest, similar.extents()):
                self._in_target.setdefault(chunk.digest, chunk)
            self._pack_sizes |= similar.manifest.packs

    def send(self, progress: Callable[[int, int], None]) -> int:
        """Upload the missing chunks, the index and the manifest. Return the number of bytes sent."""
        packs = list(self._plan_packs())
        # Attempts with the same plan make the same packs, and find each other's by the start of their names.
        plan = hashlib.sha256(repr(packs).encode()).hexdigest()[:_PLAN_DIGITS]
        upload = plan + secrets.token_hex(4)
        young = self._target.pack_names(plan, since=self._began - MAX_RESUME_SECONDS)
        earlier = {name.rpartition("/")[2]: name for name in young}
        to_send = {}
        for number, chunks in enumerate(packs):
            name = earlier.get(str(number), f"{upload}/{number}")
            self._place(name, chunks)
            if name.startswith(upload):
                to_send[name] = chunks

        sent, total = 0, sum(self._pack_sizes[name] for name in to_send)
        with ThreadPoolExecutor(_PARALLEL) as pool:
            for size in pool.map(self._send_pack, to_send, to_send.values()):
                sent += size
                progress(sent, total)
        return sent + self._finish(f"{upload}/index")

    def _plan_packs(self) -> Iterator[list[Chunk]]:
        """Divide the chunks that the target lacks into new packs, in the order in which the source has them."""
        missing = {chunk.digest: chunk for chunk in self._lengths if chunk.digest not in self._in_target}
        pack: list[Chunk] = []
        size = 0
        for chunk in sorted(missing.values(), key=lambda chunk: (chunk.pack, chunk.position)):
            if pack and size + chunk.stored > PACK_BYTES:
                yield pack
                pack, size = [], 0
            pack.append(chunk)
            size += chunk.stored
        if pack:
            yield pack

    def _place(self, name: str, chunks: list[Chunk]) -> None:
        """Note where the chunks lie in a new pack."""
        position = 0
        for chunk in chunks:
            self._in_target[chunk.digest] = chunk._replace(pack=name, position=position)
            position += chunk.stored
        self._pack_sizes[name] = position

    def _send_pack(self, name: str, chunks: list[Chunk]) -> int:
        self._require_time()
        body = b"".join(frame for run in _runs(chunks) for frame in self._read_checked(run))
        self._target.create_pack(name, body)
        return len(body)

    def _read_checked(self, run: list[Chunk]) -> Iterator[bytes]:
        """Yield the compressed bytes of neighbouring chunks, after checking each against its SHA-256."""
        pack, first = run[0].pack, run[0].position
        body = self._source.read_pack(pack, first, max(chunk.position + chunk.stored for chunk in run))
        decompressor = zstandard.ZstdDecompressor()
        for chunk in run:
            frame = body[chunk.position - first : chunk.position - first + chunk.stored]
            data = unpack(decompressor, frame, {self._lengths[chunk]})
            if data is None or hashlib.sha256(data).digest() != chunk.digest:
                raise SnapshotCorruptError(
                    f"{self._manifest.id} has a damaged chunk at {chunk.position} of pack {pack}"
                )
            yield frame

    def _finish(self, index_name: str) -> int:
        """Upload the index and then the manifest, and return the size of the index."""
        extents = {
            name: [each._replace(chunk=self._in_target[each.chunk.digest]) if each.chunk else each for each in of_file]
            for name, of_file in self._extents.items()
        }
        chunks = {self._in_target[chunk.digest] for chunk in self._lengths}
        packs = {name: self._pack_sizes[name] for name in sorted({chunk.pack for chunk in chunks})}
        index = pack_index(extents, packs)
        self._target.create_pack(index_name, index)
        self._require_time()
        relocated = {
            "packs": packs,
            "index": index_name,
            "index_sha256": hashlib.sha256(index).hexdigest(),
            "stored_bytes": len(index) + sum(chunk.stored for chunk in chunks),
        }
        self._target.create_manifest(self._manifest.model_copy(update=relocated))
        return len(index)

    def _require_time(self) -> None:
        if time.time() - self._began > MAX_UPLOAD_SECONDS:
            raise SnapshotError(f"the copy of {self._manifest.id} took more than {MAX_UPLOAD_SECONDS // 3600} hours")


def _runs(chunks: list[Chunk]) -> Iterator[list[Chunk]]:
    """Divide sorted chunks into runs that one request reads. A small gap is read too, as that is faster."""
    for _, of_pack in groupby(chunks, key=lambda chunk: chunk.pack):
        run: list[Chunk] = []
        for chunk in of_pack:
            if run and chunk.position - (run[-1].position + run[-1].stored) > MAX_CHUNK:
                yield run
                run = []
            run.append(chunk)
        yield run
