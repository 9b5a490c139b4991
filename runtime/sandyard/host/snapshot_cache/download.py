"""Fills a snapshot's files from chunks that the host has, from S3, and for the rest from its base."""

import hashlib
import os
import threading
from collections import defaultdict
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

import zstandard

from sandyard.host.on_demand.source import ARRIVED, FILES, INDEX, mapped
from sandyard.host.snapshot_cache import files
from sandyard.host.snapshot_cache.entries import Entry
from sandyard.host.snapshot_cache.transfers import Transfers
from sandyard.spec.units import KIB
from sandyard.store.snapshots.bucket import Snapshots
from sandyard.store.snapshots.compression import unpack
from sandyard.store.snapshots.format import MAX_PACK, Chunk, Contents, Extent, SnapshotCorruptError

_URGENT_PARALLEL = 32
# A gap of this size in a pack is read too, which is faster than another request.
_URGENT_GAP = 64 * KIB


class _Place(NamedTuple):
    """An extent that has not arrived: its number in the index, where it goes, and its chunk."""

    number: int
    name: str
    start: int
    end: int
    chunk: Chunk


class Download:
    """The download into one folder of the cache, which `Entries.begin` has prepared. Safe to share between threads.

    It keeps its progress in that folder, and only ever writes the snapshot's own bytes. So several processes may work
    on it at once, and any may die at any moment.
    """

    def __init__(self, snapshots: Snapshots, transfers: Transfers, home: Path) -> None:
        self._snapshots = snapshots
        self._transfers = transfers
        entry = Entry.load(home)
        assert entry.record.manifest
        self._folder = home / FILES
        self._layer = entry.layer()
        self._contents = Contents(entry.record.manifest, memoryview(mapped(home / INDEX)))
        self._arrived = mapped(home / ARRIVED)
        self._in_flight: set[int] = set()
        self._landed = threading.Condition()
        self._finishing = threading.Lock()

    def fetch(self, numbers: list[int]) -> None:
        """Fetch these extents now, the earlier ones first."""
        ranks = {number: rank for rank, number in enumerate(dict.fromkeys(numbers))}
        wanted = ((number, *self._contents.extent(number)) for number in ranks)
        runs = sorted(
            _runs(self._missing(wanted), _URGENT_GAP), key=lambda run: min(ranks[each.number] for each in run)
        )
        if len(runs) == 1:
            self._fetch_run(runs[0])
            return
        with ThreadPoolExecutor(_URGENT_PARALLEL) as pool:
            list(pool.map(self._fetch_run, runs))

    def fetch_files(self, names: list[str], relatives: list[str]) -> None:
        """Fetch all extents of these files. `relatives` are the homes of whole snapshots that may have the same data.

        A damaged chunk is reported last, so that every other one arrives.
        """
        places = self._missing(
            (number, name, extent)
            for name in names
            for number, extent in enumerate(self._contents.extents_of(name), self._layer.files[name].first)
        )
        for home in relatives:
            with suppress(SnapshotCorruptError, FileNotFoundError):
                places = self._reuse(Entry.load(Path(home)), places)
        damage: list[SnapshotCorruptError] = []

        def fetch(run: list[_Place]) -> None:
            try:
                self._fetch_run(run)
            except SnapshotCorruptError as error:
                damage.append(error)

        self._transfers.run(partial(fetch, run) for run in _runs(places, MAX_PACK))
        if damage:
            raise damage[0]

    def finish_file(self, name: str, base: str | None) -> None:
        """Make a file whole, once its extents have arrived, by reflinking the rest from the whole file `base`."""
        file = self._layer.files[name]
        with self._finishing:
            if self._arrived[file.flag]:
                return
            assert self._arrived.find(b"\0", file.first, file.end) < 0
            if base:
                own = files.merged((start, end) for start, end, _ in self._contents.extents_of(name))
                with files.opened(Path(base)) as source, files.opened(self._folder / name, os.O_WRONLY) as target:
                    for start, end in files.without(files.unshared(Path(base), None), own):
                        files.copy(source, start, target, start, min(end, file.size) - start)
            self._arrived[file.flag] = 1

    def _missing(self, extents: Iterable[tuple[int, str, Extent]]) -> list[_Place]:
        places = []
        for number, name, (start, end, chunk) in extents:
            if chunk is None:
                self._arrived[number] = 1  # zeros, which the file has already
            elif not self._arrived[number]:
                places.append(_Place(number, name, start, end, chunk))
        return places

    def _reuse(self, relative: Entry, places: list[_Place]) -> list[_Place]:
        """Reflink the chunks that a local snapshot has, and return the other places.

        Those chunks were hashed when it was uploaded or downloaded.
        """
        local: dict[tuple[bytes, int], tuple[str, int]] = {}
        contents = relative.contents()
        for name, extents in (contents.extents() if contents else {}).items():
            local |= {(chunk.digest, end - start): (name, start) for start, end, chunk in extents if chunk}
        # Neighbours that were neighbours in their source too are reflinked in one go.
        moves: dict[tuple[str, str, int], list[_Place]] = defaultdict(list)
        for place in places:
            if found := local.get((place.chunk.digest, place.end - place.start)):
                moves[found[0], place.name, found[1] - place.start].append(place)
        for (theirs, ours, shift), moved in moves.items():
            spans = files.merged((place.start, place.end) for place in moved)
            with files.opened(relative.folder / theirs) as source, files.opened(self._folder / ours, os.O_WRONLY) as to:
                for start, end in spans:
                    files.copy(source, start + shift, to, start, end - start)
            for place in moved:
                self._arrived[place.number] = 1
        return [place for place in places if not self._arrived[place.number]]

    def _fetch_run(self, run: list[_Place]) -> None:
        numbers = {place.number for place in run}
        with self._landed:
            self._landed.wait_for(lambda: self._in_flight.isdisjoint(numbers))
            self._in_flight |= numbers
        try:
            self._fetch_once(run)
        except SnapshotCorruptError:
            # S3 sends no checksum with part of an object, so the damage may have been done on the way.
            self._fetch_once(run)
        finally:
            with self._landed:
                self._in_flight -= numbers
                self._landed.notify_all()

    def _fetch_once(self, run: list[_Place]) -> None:
        by_chunk: dict[Chunk, list[_Place]] = defaultdict(list)
        for place in run:
            if not self._arrived[place.number]:
                by_chunk[place.chunk].append(place)
        if not by_chunk:
            return
        pack, first = run[0].chunk.pack, min(chunk.position for chunk in by_chunk)
        body = self._snapshots.read_pack(pack, first, max(chunk.position + chunk.stored for chunk in by_chunk))
        decompressor, damaged = zstandard.ZstdDecompressor(), None
        with ExitStack() as stack:
            names = {place.name for place in run}
            targets = {name: stack.enter_context(files.opened(self._folder / name, os.O_WRONLY)) for name in names}
            for chunk, places in by_chunk.items():
                frame = body[chunk.position - first : chunk.position - first + chunk.stored]
                data = unpack(decompressor, frame, {place.end - place.start for place in places})
                if data is None or hashlib.sha256(data).digest() != chunk.digest:
                    damaged = chunk
                    continue
                for place in places:
                    files.write(targets[place.name], place.start, data)
                    self._arrived[place.number] = 1
        if damaged:
            snapshot_id = self._contents.manifest.id
            raise SnapshotCorruptError(f"{snapshot_id} has a damaged chunk at {damaged.position} of pack {pack}")


def _runs(places: list[_Place], gap: int) -> Iterator[list[_Place]]:
    """Divide places into runs that one request reads: chunks of one pack, at most `gap` bytes apart."""
    by_pack: dict[str, list[_Place]] = defaultdict(list)
    for place in places:
        by_pack[place.chunk.pack].append(place)
    for of_pack in by_pack.values():
        run: list[_Place] = []
        for place in sorted(of_pack, key=lambda place: place.chunk.position):
            if run and place.chunk.position - (run[-1].chunk.position + run[-1].chunk.stored) > gap:
                yield run
                run = []
            run.append(place)
        yield run
