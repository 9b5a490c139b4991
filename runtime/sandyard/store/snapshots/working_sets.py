"""A snapshot's working set: the ranges of its files that a start read, in order. It is only a hint of what to fetch."""

from pydantic import TypeAdapter, ValidationError

from sandyard.spec.runtime.snapshots import PACKS_PREFIX
from sandyard.spec.units import MIB
from sandyard.store.objects import Bucket, Objects
from sandyard.store.snapshots.format import Manifest

# A file's name, and a start and an end in it.
WorkingSet = list[tuple[str, int, int]]

_MAX_BYTES = 4 * MIB
_MODEL = TypeAdapter(WorkingSet)


class WorkingSets:
    """The working sets in the platform's bucket. Each lies beside its snapshot's index, and the first written wins."""

    def __init__(self, store: Bucket) -> None:
        self._objects = Objects(store)

    def get(self, manifest: Manifest) -> WorkingSet:
        """Return what a start of this snapshot read, or else a start of the checkpoint before it, or else nothing."""
        for name in manifest.working_sets:
            if body := self._objects.read(PACKS_PREFIX + name, _MAX_BYTES):
                try:
                    return _MODEL.validate_json(body)
                except ValidationError:
                    continue
        return []

    def record(self, manifest: Manifest, working_set: WorkingSet) -> None:
        self._create(manifest.working_sets.recorded, working_set)

    def inherit(self, manifest: Manifest, earlier: Manifest) -> None:
        """Give a checkpoint the working set of the one that its workspace was resumed from."""
        self._create(manifest.working_sets.inherited, self.get(earlier))

    def _create(self, name: str, working_set: WorkingSet) -> None:
        if working_set:
            self._objects.create(PACKS_PREFIX + name, _MODEL.dump_json(working_set))
