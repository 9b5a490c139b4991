"""Reads blocks of a snapshot's disk from S3, fetching only the chunks that have them."""

import hashlib
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass

import zstandard
from cachetools import LRUCache, cached

from sandyard.changes.errors import DamagedError, TooLargeError
from sandyard.changes.spans import Span
from sandyard.spec.units import KIB, MIB
from sandyard.store.snapshots.bucket import Snapshots
from sandyard.store.snapshots.compression import unpack
from sandyard.store.snapshots.format import BLOCK, Chunk, FileExtents, SnapshotCorruptError, SnapshotMissingError

# A pack is read this much at a time, which takes S3 little longer than one chunk.
_WINDOW = 256 * KIB
_CACHE_BYTES = 256 * MIB
_DISK = "root.ext4"


class Layer:
    """The extents that one snapshot stores of its disk."""

    def __init__(self, snapshots: Snapshots, snapshot_id: str) -> None:
        self.manifest = snapshots.manifest(snapshot_id)
        self.extents = FileExtents(snapshots.contents(self.manifest), _DISK)


class StoredDisks:
    """Opens the disks of one comparison. They share caches, and may be read from several threads for `seconds`."""

    def __init__(self, snapshots: Snapshots, seconds: float) -> None:
        self._snapshots = snapshots
        self._seconds = seconds
        self._ends_at = time.monotonic() + seconds
        self._layers: dict[str, Layer] = {}
        self._pack_sizes: dict[str, int] = {}
        self._window = cached(LRUCache(_CACHE_BYTES, len), condition=threading.Condition())(self._read_window)
        self.chunk = cached(LRUCache(_CACHE_BYTES, len), condition=threading.Condition())(self._read_chunk)

    def open(self, snapshot_id: str) -> "StoredDisk":
        layer = self._layer(snapshot_id)
        if (base := layer.manifest.base) is None:
            return StoredDisk(self, (layer,))
        if self._layer(base.id).manifest.draft != base.draft:
            raise SnapshotMissingError(f"the base snapshot {base.id} has been replaced by a different one")
        return StoredDisk(self, (layer, self._layer(base.id)))

    def check_time(self) -> None:
        if time.monotonic() > self._ends_at:
            raise TooLargeError(f"the comparison takes more than {self._seconds:g} s")

    def _layer(self, snapshot_id: str) -> Layer:
        if snapshot_id not in self._layers:
            self._layers[snapshot_id] = layer = Layer(self._snapshots, snapshot_id)
            self._pack_sizes |= layer.manifest.packs
        return self._layers[snapshot_id]

    def _read_window(self, pack: str, number: int) -> bytes:
        return self._snapshots.read_pack(pack, number * _WINDOW, min((number + 1) * _WINDOW, self._pack_sizes[pack]))

    def _read_chunk(self, chunk: Chunk, length: int) -> bytes:
        first, offset = divmod(chunk.position, _WINDOW)
        last = (chunk.position + chunk.stored - 1) // _WINDOW
        windows = b"".join(self._window(chunk.pack, number) for number in range(first, last + 1))
        data = unpack(zstandard.ZstdDecompressor(), windows[offset : offset + chunk.stored], {length})
        if data is None or hashlib.sha256(data).digest() != chunk.digest:
            raise SnapshotCorruptError(f"the chunk at {chunk.position} of pack {chunk.pack} is damaged")
        return data


@dataclass(frozen=True)
class StoredDisk:
    """One snapshot's disk: a checkpoint's extents laid over its image's, or an image's alone."""

    disks: StoredDisks
    layers: tuple[Layer, ...]  # the topmost first

    @property
    def image(self) -> "StoredDisk":
        return StoredDisk(self.disks, self.layers[-1:])

    @property
    def blocks(self) -> int:
        return self.layers[0].extents.size // BLOCK

    def read(self, block: int, count: int = 1) -> bytes:
        self.disks.check_time()
        if not count:
            return b""
        if not 0 <= block <= self.blocks - count:
            raise DamagedError(f"it uses block {block + count - 1}, and the disk has {self.blocks}")
        return b"".join(self._pieces(self.layers, block * BLOCK, (block + count) * BLOCK))

    def differences(self, other: "StoredDisk") -> Iterator[Span]:
        """Yield the blocks in which two disks may differ, from their indexes alone. Elsewhere they are equal."""
        if self.image != other.image:
            yield 0, max(self.blocks, other.blocks)
        else:
            yield from ((start // BLOCK, -(-end // BLOCK)) for start, end, _ in self._own() ^ other._own())

    def _own(self) -> set[tuple[int, int, bytes | None]]:
        extents = (extent for layer in self.layers[:-1] for extent in layer.extents.within(0, layer.extents.size))
        return {(start, end, chunk.digest if chunk else None) for start, end, chunk in extents}

    def _pieces(self, layers: tuple[Layer, ...], start: int, end: int) -> Iterator[bytes]:
        if not layers:
            yield bytes(end - start)
            return
        for first, last, chunk in layers[0].extents.within(start, end):
            if start < first:
                yield from self._pieces(layers[1:], start, first)
            start, stop = max(start, first), min(end, last)
            yield self.disks.chunk(chunk, last - first)[start - first : stop - first] if chunk else bytes(stop - start)
            start = stop
        if start < end:
            yield from self._pieces(layers[1:], start, end)
