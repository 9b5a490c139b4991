"""The snapshots on a host's volume: made here and uploaded to S3, or downloaded when first used.

Start with `SnapshotCache` in `cache.py`. `entries.py` tracks the folders on the volume, and `upload.py` and
`download.py` move only the chunks that the other side lacks. `downloads.py` decides when to download, `fetcher.py`
runs that work, and `early_start.py` lets a workspace start meanwhile. `sandyard.store.snapshots.format` has the format.
"""

from sandyard.host.snapshot_cache.cache import SnapshotCache, Uploaded
from sandyard.store.snapshots.format import (
    SnapshotCorruptError,
    SnapshotError,
    SnapshotExistsError,
    SnapshotMissingError,
)

__all__ = [
    "SnapshotCache",
    "SnapshotCorruptError",
    "SnapshotError",
    "SnapshotExistsError",
    "SnapshotMissingError",
    "Uploaded",
]
