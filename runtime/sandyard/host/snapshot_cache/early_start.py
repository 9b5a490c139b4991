"""Orders a download around a start that does not wait for it: the working set first, and the rest behind the start."""

import logging
import threading
import uuid
from collections import defaultdict
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path

from sandyard.host.errors import describe
from sandyard.host.on_demand.fetcher_client import BULK
from sandyard.host.on_demand.read_log import ranges_in
from sandyard.host.on_demand.snapshot_file import SnapshotFile
from sandyard.host.on_demand.source import Source
from sandyard.host.snapshot_cache.downloads import Downloads
from sandyard.host.snapshot_cache.entries import Entry
from sandyard.host.snapshot_cache.fetcher import FetcherProcesses
from sandyard.spec.units import MIB
from sandyard.store.connect import STORE_ERRORS
from sandyard.store.snapshots.format import SnapshotError
from sandyard.store.snapshots.working_sets import WorkingSet, WorkingSets

# A start counts as over this long after its workspace is up, so that it includes the first command.
FIRST_COMMAND_SECONDS = 2.0
# The rest of the download waits for that, but never for longer than this.
HEAD_START_SECONDS = 10.0
# The host itself reads files of this size whole, before the machine starts.
_SMALL_FILE = MIB

log = logging.getLogger(__name__)


class EarlyStarts:
    """Prepares snapshots for starts on demand, and records their working sets."""

    def __init__(self, downloads: Downloads, working_sets: WorkingSets, fetcher: FetcherProcesses) -> None:
        self._downloads = downloads
        self._working_sets = working_sets
        self._fetcher = fetcher

    @contextmanager
    def source(self, entry: Entry) -> Iterator[Source]:
        """Yield the source for a start from an entry that the caller is using. The block should last for that start."""
        with ExitStack() as stack:
            entries = [entry]
            if not entry.is_whole and entry.record.manifest and (base := entry.record.manifest.base):
                entries.append(self._downloads.begun_base(base, stack))
            read_log = entry.home / f"reads-{uuid.uuid4().hex}"
            read_log.touch()
            source = Source([each.layer() for each in entries], str(self._fetcher.sockets), str(read_log))
            is_over = threading.Event()
            if not entry.is_whole:
                self._downloads.finish_later(entries, first=lambda: self._fetch_working_set(entries, source, is_over))
            try:
                yield source
            except BaseException:
                read_log.unlink()
                is_over.set()
                raise
            timer = threading.Timer(FIRST_COMMAND_SECONDS, self._record, [entry, read_log, is_over])
            timer.daemon = True
            timer.start()

    def _fetch_working_set(self, entries: list[Entry], source: Source, is_over: threading.Event) -> None:
        """Fetch what earlier starts read. Then keep the network free for this start, if that told us what it needs."""
        manifests = [entry.record.manifest for entry in entries if entry.record.manifest]
        small = [(name, 0, file.size) for name, file in source.files.items() if file.size <= _SMALL_FILE]
        try:
            with ThreadPoolExecutor() as pool:
                fetching_small = pool.submit(self._fetch, source, small)
                # A checkpoint mostly has the same files and kernel in the same places as its image.
                working_set = [each for found in pool.map(self._working_sets.get, manifests) for each in found]
                self._fetch(source, working_set)
                fetching_small.result()
        except (*STORE_ERRORS, SnapshotError) as error:
            log.warning("Cannot fetch the working set of %s: %s", entries[0].record.id, describe(error))
        else:
            if working_set:
                is_over.wait(HEAD_START_SECONDS)
        self._fetcher.start(BULK)

    def _fetch(self, source: Source, ranges: WorkingSet) -> None:
        numbers: dict[str, list[int]] = defaultdict(list)
        with ExitStack() as stack:
            files = {name: SnapshotFile(source, name, stack) for name in source.files}
            for name, start, end in ranges:
                for home, number in files[name].missing(start, end) if name in files else ():
                    numbers[home].append(number)
        with ThreadPoolExecutor() as pool:
            list(pool.map(lambda home: self._fetcher.call(home, "fetch", numbers[home]), numbers))

    def _record(self, entry: Entry, read_log: Path, is_over: threading.Event) -> None:
        is_over.set()
        try:
            working_set = ranges_in(read_log)
            read_log.unlink()
            if entry.record.manifest:
                self._working_sets.record(entry.record.manifest, working_set)
        except (*STORE_ERRORS, OSError, ValueError) as error:
            log.warning("Cannot record the working set of %s: %s", entry.record.id, describe(error))
