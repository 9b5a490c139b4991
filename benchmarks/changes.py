"""Measure the search for ten changed files, in one image and in another of ten times its files and bytes."""

import random
import shutil
import subprocess
from functools import partial
from itertools import count
from pathlib import Path

from benchmarks.snapshots import DISK, moto_store
from benchmarks.support.timing import interleaved_medians, seconds_for
from sandyard.changes.report import write_report
from sandyard.host.drivers.linux.disks import reflink
from sandyard.host.snapshot_cache import SnapshotCache
from sandyard.spec.units import KIB, MIB
from sandyard.store.changes import Comparison, Reports
from sandyard.store.connect import Store
from sandyard.store.workspaces.checkpoints import snapshot_of
from sandyard.store.workspaces.model import Capture
from tests.support.disks import make_disk, write_tree
from tests.support.host.machine import isolated_host
from tests.support.host.snapshots import cache_in, received, requests

FILES = {"small": 4_000, "large": 40_000}
FILE_BYTES = 16 * KIB
CHANGED = 10
ROUNDS = 9

# Linux appends to the files, and the disk is copied while it is still mounted, as for a checkpoint.
_EDIT = """
disk=$1 copy=$2; shift 2
mount --no-canonicalize -o loop,noinit_itable "$disk" /mnt
for file; do echo edited >>"/mnt/$file"; done
sync -f /mnt
cp --reflink=always "$disk" "$copy"
"""


class _Image:
    """A stored image of this many text files, twenty to a folder."""

    def __init__(self, store: Store, cache: SnapshotCache, folder: Path, files: int) -> None:
        self._store, self._cache, self._folder = store, cache, folder
        self._id, self._chance, self._numbers = f"images/of-{files}/1", random.Random(0), count()
        self._paths = [f"{number // 400}/{number // 20}/{number}" for number in range(files)]
        self.reads: list[tuple[str, int]] = []
        for path in self._paths:
            write_tree(folder / "tree", {path: self._chance.randbytes(FILE_BYTES // 2).hex("\n", 32)[:FILE_BYTES]})
        with cache.draft(self._id) as draft:
            make_disk(folder / "tree", draft / DISK, f"{4 * files * FILE_BYTES // MIB}M")
        shutil.rmtree(folder / "tree")
        cache.upload(self._id)

    def measure(self) -> float:
        """Change ten files, and return how long it takes to upload the checkpoint and to write its report."""
        checkpoint, disk = Capture(kind="fork").id, self._folder / f"disk-{next(self._numbers)}-of-{len(self._paths)}"
        with self._cache.using(self._id) as image, self._cache.draft(snapshot_of(checkpoint), self._id) as draft:
            reflink(image / DISK, disk)
            arguments = [str(disk), str(draft / DISK), *self._chance.sample(self._paths, CHANGED)]
            subprocess.run(["unshare", "--mount", "sh", "-ec", _EDIT, "sh", *arguments], check=True)
        comparison = Comparison(team="bench", checkpoint=checkpoint, image=self._id)
        seconds = seconds_for(partial(self._cache.upload, snapshot_of(checkpoint)))
        with requests(self._store) as self.reads:
            seconds += seconds_for(partial(write_report, self._store, comparison))
        page = Reports(self._store).page(comparison, 0)
        assert page
        assert ["\n+" in (change.diff or "") for change in page.changes] == [True] * CHANGED, page
        return seconds


def run() -> dict[str, float]:
    figures: dict[str, float] = {}
    with isolated_host() as host, moto_store() as store:
        folder = host.path(host.machine.data_dir)
        cache = cache_in(folder / "cache", store)
        images = {name: _Image(store, cache, folder, files) for name, files in FILES.items()}
        first = {name: image.measure() for name, image in images.items()}  # which builds the image's index
        medians = interleaved_medians({name: image.measure for name, image in images.items()}, ROUNDS)
    for name, image in images.items():
        figures |= {f"{name}_seconds": medians[name], f"{name}_first_seconds": first[name]}
        print(
            f"{FILES[name]:6} files: {medians[name]:5.2f} s, with {len(image.reads)} requests for"
            f" {received(image.reads) / MIB:.1f} MiB. The first comparison on the image took {first[name]:.1f} s"
        )
    figures["ratio"] = medians["large"] / medians["small"]
    print(f"Ten times the image takes {figures['ratio']:.2f} times as long (target: under 2)")
    return figures


if __name__ == "__main__":
    run()
