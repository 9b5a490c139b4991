"""Uploads in a worker process, against a moto server that it shares with the test."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from sandyard.host.snapshot_cache import SnapshotCache, SnapshotError
from sandyard.host.snapshot_cache.upload_worker import UploadWorkers
from sandyard.spec.runtime.host import HostConfig, Machine
from sandyard.spec.units import MIB
from sandyard.store.snapshots.format import BLOCK
from tests.support.control_plane.platform import create_store
from tests.support.host.snapshots import cache_in, make, noise, read, requests
from tests.support.moto_server import serve_moto
from tests.support.waiting import eventually

pytestmark = pytest.mark.slow

IMAGE = "images/app/1"


@pytest.fixture
def store(monkeypatch):
    with serve_moto() as port:
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{port}")
        for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
            monkeypatch.setenv(name, "testing")
        monkeypatch.setattr("sandyard.host.snapshot_cache.cache.MIN_BYTES", MIB)
        yield create_store()


def cache_with_workers(folder, store, bucket=None):
    names = {"table": store.name, "bucket": bucket or store.bucket, "bundle_key": "k", "bundle_sha256": "s"}
    workers = UploadWorkers(HostConfig(region="us-east-1", driver="container", **names))
    return SnapshotCache(Machine(instance_id="i-0", address="127.0.0.1", ami="ami-0", data_dir=folder), store, workers)


def children():
    return {int(pid) for file in Path("/proc/self/task").glob("*/children") for pid in file.read_text().split()}


def test_a_worker_sends_the_packs_and_the_next_goes_on_if_it_is_killed(tmp_path, store):
    cache, disk, others = cache_with_workers(tmp_path / "here", store), noise(96 * MIB // BLOCK), children()
    make(cache, IMAGE, {"root.ext4": disk})
    with ThreadPoolExecutor() as threads:
        upload = threads.submit(cache.upload, IMAGE)
        eventually(lambda: any(b"\n" in file.read_bytes() for file in tmp_path.glob("here/*/*/sent")), 60, 0.005)
        (worker,) = children() - others
        os.kill(worker, signal.SIGKILL)
        with pytest.raises(SnapshotError, match="its process ended with status -9"):
            upload.result()

    with requests(store) as made_here:
        uploaded = cache.upload(IMAGE)

    assert 0 < uploaded.bytes_sent < len(disk) - 3 * MIB
    assert [name for name, _ in made_here].count("PutObject") == 1, "the manifest"
    assert read(cache_in(tmp_path / "there", store), IMAGE) == {"root.ext4": disk}


def test_a_workers_failure_is_named_and_a_small_upload_needs_no_worker(tmp_path, store):
    cache = cache_with_workers(tmp_path, store, bucket="another-bucket")
    make(cache, IMAGE, {"root.ext4": noise(MIB // BLOCK)})
    make(cache, "images/app/small", {"root.ext4": noise(10)})

    with pytest.raises(SnapshotError, match=f"the upload of {IMAGE} failed: .*NoSuchBucket"):
        cache.upload(IMAGE)
    assert cache.upload("images/app/small").bytes_sent
    assert cache.pending() == [IMAGE]
