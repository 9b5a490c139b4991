"""Uploads a snapshot's packs and index, leaving out whatever S3 already has."""

import hashlib
import stat
import time
import uuid
from bisect import bisect_right
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from functools import partial
from itertools import count
from pathlib import Path
from typing import NamedTuple

import zstandard
from pydantic import ValidationError

from sandyard.host.snapshot_cache.chunks import Piece, pieces
from sandyard.host.snapshot_cache.entries import Entry
from sandyard.host.snapshot_cache.files import opened, unshared, without
from sandyard.host.snapshot_cache.sent_packs import SentPack, SentPacks
from sandyard.host.snapshot_cache.transfers import Transfers
from sandyard.spec.units import MIB
from sandyard.store.snapshots.bucket import Snapshots
from sandyard.store.snapshots.format import (
    BLOCK,
    MAX_FILES,
    Base,
    Chunk,
    Contents,
    Extent,
    File,
    Manifest,
    SnapshotCorruptError,
    SnapshotError,
    borrowable_chunks,
    explain,
    pack_index,
)

PACK_INPUT = 4 * MIB
_LEVEL = 3


def list_files(folder: Path) -> list[File]:
    """List a snapshot's files. Raises SnapshotError for anything that a manifest could not describe."""
    found = {path.name: path.lstat() for path in sorted(folder.iterdir())}
    if len(found) > MAX_FILES:
        raise SnapshotError(f"a snapshot holds at most {MAX_FILES} files, not {len(found)}")
    files = []
    for name, status in found.items():
        if not stat.S_ISREG(status.st_mode):
            raise SnapshotError(f"a snapshot holds only plain files, and {name!r} is not one")
        try:
            files.append(File(name=name, size=status.st_size))
        except ValidationError as error:
            raise SnapshotError(f"a snapshot cannot hold {name!r}: {explain(error)}") from None
    return files


class Sent(NamedTuple):
    """What an upload stored, and how many bytes it sent and read to do so."""

    contents: Contents
    bytes_sent: int
    bytes_read: int


class UploadJob(NamedTuple):
    """All that an upload needs, as plain data that can be given to another process."""

    entry: Entry
    base: Entry | None
    similar: list[tuple[Contents, Entry | None]]  # as for `Upload.borrow_from`

    def size(self) -> int:
        """Return how many bytes of the snapshot differ from its base, which is the most that the upload reads."""
        bases = {file: self.base.file(file.name) if self.base else None for file in self.entry.folder.iterdir()}
        return sum(end - start for file, base in bases.items() for start, end in unshared(file, base))

    def run(self, snapshots: Snapshots, transfers: Transfers) -> Sent:
        upload = Upload(snapshots, self.entry, self.base)
        for stored, local in self.similar:
            with suppress(SnapshotCorruptError):
                upload.borrow_from(stored, local)
        return Sent(upload.send(transfers), upload.bytes_sent, upload.bytes_read)


class Upload:
    """One attempt to upload a snapshot. Call `borrow_from` for each similar stored snapshot, and then `send`."""

    def __init__(self, snapshots: Snapshots, entry: Entry, base: Entry | None) -> None:
        self._snapshots = snapshots
        self._entry = entry
        self._base = base
        self._name = uuid.uuid4().hex
        self._files = list_files(entry.folder)
        self._chunks: dict[bytes, Chunk] = {}
        self._pack_sizes: dict[str, int] = {}
        self._relative: tuple[Entry, dict[str, list[Extent]]] | None = None
        # For each file, (start, end, digest): where a new chunk lies is known only once its pack is made.
        self._found: dict[str, list[tuple[int, int, bytes | None]]] = {file.name: [] for file in self._files}
        self.bytes_read = 0
        self.bytes_sent = 0
        self._sent = SentPacks(entry.home / "sent")
        for pack in self._sent.recent():
            self._pack_sizes[pack.name] = pack.size
            self._chunks |= {chunk.digest: chunk for chunk in pack.chunks}

    def borrow_from(self, stored: Contents, local: Entry | None) -> None:
        """Refer to a stored snapshot's chunks instead of sending them again.

        What is reflinked from the first such snapshot that is on this host is not even read.
        """
        manifest, extents = stored.manifest, stored.extents()
        for chunk in borrowable_chunks(manifest, extents):
            self._chunks.setdefault(chunk.digest, chunk)
        self._pack_sizes |= manifest.packs
        if local and local.record.draft == manifest.draft and not self._relative:
            self._relative = local, extents

    def send(self, transfers: Transfers) -> Contents:
        """Upload the packs and the index, and return the contents. The caller writes the manifest."""
        transfers.run(self._packs())
        extents = {
            name: [Extent(start, end, self._chunks[digest] if digest else None) for start, end, digest in sorted(found)]
            for name, found in self._found.items()
        }
        chunks = {extent.chunk for of_file in extents.values() for extent in of_file if extent.chunk}
        packs = {name: self._pack_sizes[name] for name in sorted({chunk.pack for chunk in chunks})}
        index = pack_index(extents, packs)
        try:
            manifest = Manifest(
                id=self._entry.record.id,
                draft=self._entry.record.draft,
                base=Base(id=self._base.record.id, draft=self._base.record.draft) if self._base else None,
                files=[file.model_copy(update={"extents": len(extents[file.name])}) for file in self._files],
                packs=packs,
                index=f"{self._name}/index",
                index_sha256=hashlib.sha256(index).hexdigest(),
                stored_bytes=len(index) + sum(chunk.stored for chunk in chunks),
            )
        except ValidationError as error:
            raise SnapshotError(f"{self._entry.record.id} cannot be stored: {explain(error)}") from None
        self._snapshots.create_pack(manifest.index, index)
        self.bytes_sent = len(index) + sum(size for name, size in packs.items() if name.startswith(self._name))
        return Contents(manifest, index)

    def _packs(self) -> Iterator[Callable[[], None]]:
        numbers, seen = count(), set(self._chunks)
        batch: dict[bytes, bytes] = {}
        size = 0
        for file in self._files:
            for start, end, data in self._pieces(file):
                digest = hashlib.sha256(data).digest() if data else None
                self._found[file.name].append((start, end, digest))
                if data and digest and digest not in seen:
                    seen.add(digest)
                    batch[digest] = data
                    size += len(data)
                if size >= PACK_INPUT:
                    yield partial(self._send_pack, next(numbers), batch)
                    batch, size = {}, 0
        if batch:
            yield partial(self._send_pack, next(numbers), batch)

    def _pieces(self, file: File) -> Iterator[Piece]:
        path = self._entry.folder / file.name
        base = self._base.file(file.name) if self._base else None
        inherited = list(self._inherited(file))
        self._found[file.name] += [(start, end, chunk.digest if chunk else None) for start, end, chunk in inherited]
        spans = list(without(unshared(path, base), [(extent.start, extent.end) for extent in inherited]))
        self.bytes_read += sum(end - start for start, end in spans)
        with ExitStack() as stack:
            base_descriptor = stack.enter_context(opened(base)) if base else None
            yield from pieces(stack.enter_context(opened(path)), base_descriptor, spans)

    def _inherited(self, file: File) -> Iterator[Extent]:
        """Yield the extents of a file that are unchanged from the similar local snapshot, and so need not be read."""
        if not self._relative:
            return
        relative, extents = self._relative
        changed = unshared(self._entry.folder / file.name, relative.file(file.name))
        for extent in extents.get(file.name, []):
            following = bisect_right(changed, extent.start, key=lambda span: span[1])
            is_shared = following == len(changed) or changed[following][0] >= extent.end
            fits = extent.end == file.size or (extent.end < file.size and not extent.end % BLOCK)
            if is_shared and fits and (extent.chunk is None or extent.chunk.digest in self._chunks):
                yield extent

    def _send_pack(self, number: int, batch: dict[bytes, bytes]) -> None:
        name, body = f"{self._name}/{number}", bytearray()
        digests, began = list(batch), time.time()
        compressor = zstandard.ZstdCompressor(_LEVEL)
        while batch:
            digest = next(iter(batch))
            frame = compressor.compress(batch.pop(digest))
            self._chunks[digest] = Chunk(digest, name, len(body), len(frame))
            body += frame
        self._pack_sizes[name] = len(body)
        self._snapshots.create_pack(name, bytes(body))
        chunks = [self._chunks[digest] for digest in digests]
        self._sent.add(SentPack(name=name, size=len(body), sent_at=began, chunks=chunks))
