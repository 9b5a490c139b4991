"""Measure a first command on a host that has never seen the image, against `docker pull` and `docker run`."""

import statistics
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.support.docker_baseline import Docker, docker_engine
from benchmarks.support.fullstack_bucket import FullstackBucket
from sandyard.spec.image.model import ImageSpec
from sandyard.spec.runtime.snapshots import PACKS_PREFIX
from sandyard.spec.units import MIB
from sandyard.store.snapshots.format import Manifest
from tests.support.host.folder_store import FolderStore
from tests.support.host.machine import CACHE_DIR
from tests.support.host.on_demand_lab import lab_on
from tests.support.stack.fullstack import IMAGE
from tests.support.waiting import wait_with_backoff

# S3 within a region: the time to a reply's first byte, and the bytes a second on one connection.
LATENCY, SPEED = 0.030, 85 * 10**6
ROUNDS = 3
COMMAND = "true"
QUERY = "psql -Atc 'SELECT max(id) FROM orders'"
WORK = "head -c 64M /dev/urandom >~/data; cp -r /usr/lib/python3 ~/"
SMALL, LARGE, SERVICES, CHECKPOINT = "images/app/small", "images/app/large", "images/app/services", "checkpoints/one"


class Start(NamedTuple):
    seconds: float
    mib: float  # fetched until then


def run() -> dict[str, float]:
    with tempfile.TemporaryDirectory(dir=CACHE_DIR.parent) as folder:
        bucket, store = FullstackBucket(Path(folder)), FolderStore(folder, LATENCY, SPEED)
        # `docker run` starts none of the image's services either.
        bare = ImageSpec(**{name: getattr(bucket.spec, name) for name in ("base", "resources", "user", "env")})
        resources = bare.resources.model_copy(update={"disk": 10 * bare.resources.disk})
        large = bare.model_copy(update={"resources": resources})
        image = bucket.add(SMALL)
        unrecorded = _first_start(store, bare, image, COMMAND)
        _first_start(store, large, bucket.add(LARGE, times=10), COMMAND)
        _first_start(store, bucket.spec, bucket.add(SERVICES), QUERY)
        checkpoint_bytes = _work_and_pause(store, bare)

        with docker_engine() as docker, store.serving(docker.network()) as port:
            contenders: dict[str, Callable[[], Start]] = {
                "docker": partial(_pull_and_run, store, docker, f"127.0.0.1:{port}/{IMAGE}"),
                "image": partial(_on_new_host, store, bare, SMALL, COMMAND),
                "large": partial(_on_new_host, store, large, LARGE, COMMAND),
                "resume": partial(_on_new_host, store, bare, CHECKPOINT, COMMAND),
            }
            rounds = [{name: measure() for name, measure in contenders.items()} for _ in range(ROUNDS)]
        services = _on_new_host(store, bucket.spec, SERVICES, QUERY)
        whole = _on_new_host(store, bucket.spec, SERVICES, QUERY, download_first=True)

    seconds = {name: statistics.median(each[name].seconds for each in rounds) for name in contenders}
    mib = {name: statistics.median(each[name].mib for each in rounds) for name in contenders}
    figures = {
        **{f"{name}_seconds": value for name, value in seconds.items()},
        **{f"{name}_mib": value for name, value in mib.items()},
        "stored_image_mib": image.stored_bytes / MIB,
        "stored_checkpoint_mib": checkpoint_bytes / MIB,
        "against_docker": seconds["image"] / seconds["docker"],
        "ten_times_the_size": seconds["large"] / seconds["image"],
        "resume_share_fetched": mib["resume"] * MIB / (image.stored_bytes + checkpoint_bytes),
        "no_working_set_seconds": unrecorded.seconds,
        "services_seconds": services.seconds,
        "services_share_fetched": services.mib * MIB / image.stored_bytes,
        "services_after_download_seconds": whole.seconds,
    }
    for name, figure in figures.items():
        print(f"{name:32} {figure:9.3f}")
    return figures


def _measure(store: Any, work: Callable[[], object]) -> Start:
    began, sent = time.perf_counter(), store.bytes_sent
    work()
    return Start(time.perf_counter() - began, (store.bytes_sent - sent) / MIB)


def _pull_and_run(store: Any, docker: Docker, name: str) -> Start:
    def work() -> None:
        docker("pull", "--quiet", name)
        docker("run", "--rm", "--network", "none", name, "sh", "-c", COMMAND)

    start = _measure(store, work)
    docker("rmi", name)
    return start


def _start_and_run(lab: Any, spec: ImageSpec, snapshot_id: str, command: str, download_first: bool = False) -> None:
    if download_first:
        lab.call("download", snapshot_id)
    lab.call("starter.start", "one", spec, snapshot_id)
    lab.output("one", command)


def _on_new_host(store: Any, spec: ImageSpec, snapshot_id: str, command: str, download_first: bool = False) -> Start:
    with lab_on(store, "container") as lab:
        return _measure(store, partial(_start_and_run, lab, spec, snapshot_id, command, download_first))


def _first_start(store: Any, spec: ImageSpec, manifest: Manifest, command: str) -> Start:
    """Start a snapshot that has no working set, and wait until that start's is recorded."""
    with lab_on(store, "container") as lab:
        start = _measure(store, partial(_start_and_run, lab, spec, manifest.id, command))
        wait_with_backoff(store.path(PACKS_PREFIX + manifest.working_sets.recorded).exists)
    return start


def _work_and_pause(store: Any, spec: ImageSpec) -> int:
    """Make the checkpoint, and return its stored size."""
    with lab_on(store, "container") as lab:
        _start_and_run(lab, spec, SMALL, WORK, download_first=True)
        return int(lab.call("pause", "one", CHECKPOINT, SMALL).bytes_stored)


if __name__ == "__main__":
    run()
