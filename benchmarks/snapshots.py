"""Measure the cost of uploading and downloading the base image, a rebuild of it, and a checkpoint."""

import os
import random
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from unittest import mock

import boto3

from sandyard.base_files.filesystem import build_filesystem
from sandyard.host.drivers.linux.disks import reflink
from sandyard.host.snapshot_cache import SnapshotCache
from sandyard.spec.units import MIB
from sandyard.store.connect import Store
from sandyard.store.snapshots.format import BLOCK
from tests.support.host.machine import CACHE_DIR, base_image, debian_mirror, isolated_host
from tests.support.host.snapshots import cache_in, received, requests

FIRST, SECOND, CHECKPOINT = "images/base/1", "images/base/2", "checkpoints/one"
DISK = "root.ext4"
WRITES = 1000
_SERVE = "from tests.support.moto_server import *\nwith serve_moto() as port: print(port, flush=True); open(0).read()"


def run() -> dict[str, dict[str, float]]:
    image = build_filesystem(base_image(), CACHE_DIR, debian_mirror())
    with isolated_host() as host, moto_store() as store:
        here, there = (cache_in(host.path(host.machine.data_dir) / name, store) for name in ("here", "there"))
        tree = host.folder / "tree"
        tree.mkdir()
        _quietly("debugfs", "-R", f"rdump / {tree}", image)
        for version in (FIRST, SECOND):
            # Each is made anew, and an early file grows by a block, so that the later ones move.
            with (tree / "etc/debian_version").open("a") as file:
                file.write("x" * BLOCK + "\n")
            with here.draft(version) as folder:
                _quietly("mkfs.ext4", "-b", BLOCK, "-d", tree, folder / DISK, "1G")
        with here.using(SECOND) as original, here.draft(CHECKPOINT, SECOND) as folder:
            reflink(original / DISK, folder / DISK)
            _scatter(folder / DISK)

        figures = {}
        for name, snapshot_id in {"image": FIRST, "rebuild": SECOND, "checkpoint": CHECKPOINT}.items():
            figures[f"{name}_upload"] = _measure(store, partial(_upload, here, snapshot_id))
            figures[f"{name}_download"] = _measure(store, partial(_download, store, there, snapshot_id))
    for name, figure in figures.items():
        figure["share_of_image"] = figure["mib"] / figures["image_upload"]["mib"]
        print(
            f"{name:20} {figure['mib']:7.1f} MiB {figure['share_of_image']:7.1%} {figure['requests']:4.0f} requests"
            f" {figure['seconds']:6.2f} s, {figure['cpu_seconds']:5.2f} s of CPU"
        )
    return figures


def _upload(cache: SnapshotCache, snapshot_id: str) -> int:
    return cache.upload(snapshot_id, like=[FIRST]).bytes_sent


def _download(store: Store, cache: SnapshotCache, snapshot_id: str) -> int:
    with requests(store) as seen, cache.using(snapshot_id):
        return int(received(seen))


def _measure(store: Store, transfer: Callable[[], int]) -> dict[str, float]:
    began, cpu = time.perf_counter(), time.process_time()
    with requests(store) as seen:
        moved = transfer()
    seconds, cpu = time.perf_counter() - began, time.process_time() - cpu
    return {"mib": moved / MIB, "requests": len(seen), "seconds": seconds, "cpu_seconds": cpu}


def _scatter(path: Path) -> None:
    chance = random.Random(0)
    with path.open("r+b") as disk:
        for block in chance.sample(range(path.stat().st_size // BLOCK), WRITES):
            os.pwrite(disk.fileno(), chance.randbytes(BLOCK), block * BLOCK)


def _quietly(*argv: object) -> None:
    subprocess.run([str(each) for each in argv], check=True, capture_output=True)


@contextmanager
def moto_store() -> Iterator[Store]:
    """Provide a store on moto, which runs in a separate process so that its work is not counted."""
    with subprocess.Popen([sys.executable, "-c", _SERVE], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as moto:
        assert moto.stdout
        with mock.patch.dict(os.environ, AWS_ENDPOINT_URL_S3=f"http://127.0.0.1:{int(moto.stdout.readline())}"):
            store = Store(boto3.Session("bench", "bench", region_name="us-east-1"), "unused", "snapshots")
        store.s3.create_bucket(Bucket=store.bucket)
        yield store


if __name__ == "__main__":
    run()
