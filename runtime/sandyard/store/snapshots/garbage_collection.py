"""Deletes the packs that no snapshot needs, in a sweep that may span many ticks.

A sweep notes the packs of every manifest, then those of every tombstone younger than GRACE, and then deletes all other
packs older than GRACE. An upload that it misses was in flight during the sweep. That upload's own packs are young, and
it borrows only from manifests that it saw after it began, so each of those was noted, or has left a young tombstone, or
was in flight itself. A download that lasts writes holds, which are tombstones too.
"""

import logging
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Literal

from pydantic import ValidationError

from sandyard.spec.base import StoredRecord
from sandyard.spec.runtime.snapshots import COLLECTION_KEY, MANIFESTS_PREFIX, PACKS_PREFIX, TOMBSTONES_PREFIX
from sandyard.spec.units import DAY, GIB
from sandyard.store.objects import PAGE, Listed, Objects
from sandyard.store.snapshots.format import MAX_MANIFEST, MAX_UPLOAD_SECONDS, SnapshotCorruptError, parse_manifest

GRACE = 2 * MAX_UPLOAD_SECONDS
MIN_INTERVAL = 3600
MAX_INTERVAL = DAY  # an abandoned upload leaves no tombstone to prompt a sweep
READ_PAGE = 128
_PARALLEL = 16

log = logging.getLogger(__name__)


class Sweep(StoredRecord):
    """The saved progress of one garbage collection."""

    format: Literal[1] = 1
    started_at: float = 0
    stage: Literal["manifests", "tombstones", "packs", "done"] = "done"
    after: str = ""
    needed: frozenset[str] = frozenset()

    def is_old(self, entry: Listed) -> bool:
        return entry.written_at < self.started_at - GRACE


_STAGES = {
    "manifests": (MANIFESTS_PREFIX, "tombstones"),
    "tombstones": (TOMBSTONES_PREFIX, "packs"),
    "packs": (PACKS_PREFIX, "done"),
}


class Collector:
    """Runs one tick's part of a sweep."""

    def __init__(self, objects: Objects) -> None:
        self._objects = objects
        self._deleted = 0

    def run(self, deadline: float) -> int:
        """Start or continue a sweep until `deadline`, and return how many objects were deleted."""
        if time.monotonic() >= deadline:
            return 0
        sweep = saved = self._load()
        fresh = Sweep(started_at=time.time(), stage="manifests")
        if saved.stage == "done" and self._is_due(saved, fresh):
            sweep = fresh
        try:
            while sweep.stage != "done" and time.monotonic() < deadline:
                sweep = self._advance(sweep)
        except SnapshotCorruptError as error:
            # It may be of a newer format, and need any pack.
            log.error("No snapshot's storage is freed while %s", error)
            sweep = Sweep(started_at=sweep.started_at)
        finally:
            if sweep is not saved:
                self._objects.replace(COLLECTION_KEY, sweep.model_dump_json().encode())
        return self._deleted

    def _load(self) -> Sweep:
        try:
            return Sweep.model_validate_json(self._objects.read(COLLECTION_KEY, GIB) or b"{}")
        except ValidationError:
            return Sweep()  # starting again is always safe

    def _is_due(self, last: Sweep, fresh: Sweep) -> bool:
        waited = fresh.started_at - last.started_at
        if waited < MIN_INTERVAL:
            return False
        # Tombstones' names begin with their time, so the first is the oldest.
        oldest = next(self._objects.pages(TOMBSTONES_PREFIX, size=1), [])
        return waited >= MAX_INTERVAL or any(map(fresh.is_old, oldest))

    def _advance(self, sweep: Sweep) -> Sweep:
        """Process one page of the current stage, and return the sweep's new state."""
        prefix, following = _STAGES[sweep.stage]
        page = next(self._objects.pages(prefix, sweep.after, PAGE if sweep.stage == "packs" else READ_PAGE), None)
        if page is None:
            needed = frozenset() if following == "done" else sweep.needed
            return sweep.model_copy(update={"stage": following, "after": "", "needed": needed})

        old = [] if sweep.stage == "manifests" else [entry.key for entry in page if sweep.is_old(entry)]
        if sweep.stage == "packs":
            self._delete([key for key in old if key.removeprefix(PACKS_PREFIX) not in sweep.needed])
            return sweep.model_copy(update={"after": page[-1].key})

        self._delete(old)
        with ThreadPoolExecutor(_PARALLEL) as pool:
            needed = sweep.needed.union(*pool.map(self._packs_of, {entry.key for entry in page}.difference(old)))
        return sweep.model_copy(update={"after": page[-1].key, "needed": needed})

    def _packs_of(self, key: str) -> list[str]:
        if (body := self._objects.read(key, MAX_MANIFEST + 1)) is None:
            return []  # deleted since it was listed, so its tombstone is still to come
        manifest = parse_manifest(body, key)
        return [manifest.index, *manifest.working_sets, *manifest.packs]

    def _delete(self, keys: list[str]) -> None:
        self._objects.delete(keys)
        self._deleted += len(keys)
