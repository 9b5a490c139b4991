"""Compares two stored disks, and writes the result to S3 in pages for the API to serve."""

from collections.abc import Container, Iterator
from concurrent.futures import Executor, ThreadPoolExecutor

from sandyard.changes.entries import Entries
from sandyard.changes.errors import ComparisonError
from sandyard.changes.ext4 import Filesystem
from sandyard.changes.image_index import ImageIndex, Untouched, build_index
from sandyard.changes.stored_disk import StoredDisks
from sandyard.changes.trees import Trees
from sandyard.spec.runtime.changes import COMPARISON_SECONDS
from sandyard.spec.units import KIB
from sandyard.store.changes import MAX_PAGE_ENTRIES, Change, Comparison, Page, Reports
from sandyard.store.objects import Bucket
from sandyard.store.snapshots.bucket import Snapshots
from sandyard.store.snapshots.format import SnapshotCorruptError, SnapshotMissingError
from sandyard.store.traces.secrets import TraceSecrets
from sandyard.store.workspaces.checkpoints import snapshot_of

# The load balancer takes 1 MB from a function, in which a page is JSON inside JSON.
MAX_PAGE_BYTES = 400 * KIB

_THREADS = 24  # they mostly wait for S3


def write_report(store: Bucket, comparison: Comparison) -> None:
    """Write each page of a comparison as soon as it is ready. If it fails for good, the next page has the reason."""
    reports, number = Reports(store), 0
    pool = ThreadPoolExecutor(_THREADS)
    try:
        for page in _pages(*find_changes(store, comparison, pool)):
            reports.put_page(comparison, number, page)
            number += 1
    except (ComparisonError, SnapshotCorruptError, SnapshotMissingError) as error:
        reports.put_page(comparison, number, Page(error=str(error)))
    finally:
        pool.shutdown(cancel_futures=True)


def find_changes(store: Bucket, comparison: Comparison, pool: Executor) -> tuple[int, Iterator[Change]]:
    """Return how many changes there are, and their entries, which are made as they are asked for."""
    disks = StoredDisks(Snapshots(store), COMPARISON_SECONDS)
    after = Filesystem(disks.open(snapshot_of(comparison.checkpoint)))
    # Its base is the disk that the workspace started from. With a memory snapshot that is the image after its boot.
    base = after.disk.layers[0].manifest.base
    image = base.id if base else comparison.image
    before = Filesystem(disks.open(snapshot_of(comparison.since) if comparison.since else image))

    trees = Trees(before, after, _untouched(store, before, after, pool), comparison.exclude)
    differences = trees.differences(comparison.path.encode(), pool)
    secrets = [TraceSecrets(store).get(each) for each in (comparison.since, comparison.checkpoint) if each]
    return len(differences), Entries(before, after, comparison, secrets).describe(differences, pool)


def _untouched(store: Bucket, before: Filesystem, after: Filesystem, pool: Executor) -> Container[int]:
    """Return the inodes that need no comparing. The first comparison on an image builds that image's index."""
    if before.disk.image != after.disk.image:
        return ()
    image = before if before.disk == before.disk.image else Filesystem(before.disk.image)
    if not image.geometry == before.geometry == after.geometry:
        return ()
    reports, draft = Reports(store), image.disk.layers[0].manifest.draft
    if (stored := reports.image_index(draft)) is None:
        reports.put_image_index(draft, stored := build_index(image, pool))
    return Untouched(image, ImageIndex(stored), [each for each in (before, after) if each is not image], pool)


def _pages(total: int, changes: Iterator[Change]) -> Iterator[Page]:
    page: list[Change] = []
    size = 0
    for change in changes:
        own_size = len(change.model_dump_json(ensure_ascii=True))
        if len(page) == MAX_PAGE_ENTRIES or (page and size + own_size > MAX_PAGE_BYTES):
            yield Page(changes=page, total=total, is_last=False)
            page, size = [], 0
        page.append(change)
        size += own_size
    yield Page(changes=page, total=total)
