"""What reflinks save. Bytes read are the kernel's count for this process, not the cache's own."""

import os
import random
from itertools import pairwise
from pathlib import Path
from unittest import mock

import pytest

from sandyard.host import capacity
from sandyard.host.drivers.linux.disks import reflink
from sandyard.host.snapshot_cache.files import copy, punch_hole, space
from sandyard.spec.units import MIB
from sandyard.store.snapshots.bucket import Snapshots
from sandyard.store.snapshots.format import BLOCK
from tests.support.host.machine import isolated_host
from tests.support.host.snapshots import cache_in, noise, put, read, received, requests

pytestmark = pytest.mark.slow

IMAGE = "images/app/1"


@pytest.fixture(scope="module")
def volume():
    with isolated_host() as host:
        yield host.path(host.machine.data_dir)


@pytest.fixture
def hosts(volume, tmp_path, store):
    return [cache_in(volume / tmp_path.name / name, store) for name in ("here", "there")]


def bytes_read():
    return int(Path("/proc/self/io").read_text().split()[1])


def spying_on_copies():
    return mock.patch.object(os, "copy_file_range", wraps=os.copy_file_range)


def derive(cache, snapshot_id, source, change, parent=None):
    with cache.using(source) as original, cache.draft(snapshot_id, parent or source) as folder:
        reflink(original / "disk", folder / "disk")
        with (folder / "disk").open("r+b", buffering=0) as disk:
            change(disk)


def scatter(blocks, first=0):
    return lambda disk: [
        os.pwrite(disk.fileno(), noise(1, n + 1), n * 17 * BLOCK) for n in range(first, first + blocks)
    ]


@pytest.mark.parametrize("image_size", [8 * MIB, 32 * MIB])
def test_a_checkpoint_costs_what_changed_whatever_the_images_size(store, hosts, image_size):
    here, there = hosts
    put(here, IMAGE, {"disk": noise(image_size // BLOCK)})
    read(there, IMAGE)
    source = IMAGE
    for first, blocks in [(0, 10), (10, 100), (110, 10)]:
        checkpoint = f"checkpoints/{first}"
        derive(here, checkpoint, source, scatter(blocks, first), parent=IMAGE)
        before = bytes_read()
        uploaded = here.upload(checkpoint, like=[source])
        assert bytes_read() - before < 2 * blocks * BLOCK + MIB
        assert uploaded.bytes_read == blocks * BLOCK
        assert uploaded.bytes_sent < blocks * BLOCK + (first + blocks) * 100

        before = bytes_read()
        with spying_on_copies() as copies, requests(store) as seen, there.using(checkpoint) as folder:
            # The kernel counts a copy as read, even when it is a reflink. The space taken shows that these were.
            assert bytes_read() - before - sum(call.args[2] for call in copies.call_args_list) < image_size / 4
            assert space(folder)[0] == blocks * BLOCK
        assert received(seen) < uploaded.bytes_sent + 2000
        assert read(there, checkpoint) == read(here, checkpoint)
        source = checkpoint


def test_a_new_version_reads_what_changed_and_shares_the_rest_on_every_host(store, hosts):
    here, there = hosts
    put(here, "steps/app/early", {"disk": noise(8192)})
    derive(here, IMAGE, "steps/app/early", scatter(3))
    assert here.upload(IMAGE).bytes_read < MIB
    read(there, "steps/app/early")
    Snapshots(store).delete("steps/app/early")
    with there.using(IMAGE) as folder:
        assert space(folder)[0] < MIB
    assert read(there, IMAGE) == read(here, IMAGE)


@pytest.mark.parametrize("seed", range(8))
def test_reflinked_edits_round_trip(hosts, seed):
    here, there = hosts
    rng = random.Random(seed)

    def place():
        return rng.randrange(300) * BLOCK + rng.choice([0, 0, rng.randrange(BLOCK)])

    def change(disk):
        for _ in range(rng.randrange(6)):
            start, length = place(), place() // 10 + 1
            rng.choice(
                [
                    lambda start, length: os.pwrite(disk.fileno(), rng.randbytes(length), start),
                    lambda start, length: os.pwrite(disk.fileno(), bytes(length), start),
                    lambda start, length: punch_hole(disk.fileno(), start, start + length),
                    lambda start, length: os.posix_fallocate(disk.fileno(), start, length),
                    lambda start, length: disk.truncate(start),
                    lambda start, length: copy(
                        disk.fileno(), 0, disk.fileno(), 400 * BLOCK, min(size(disk), 9 * BLOCK)
                    ),
                ]
            )(start, length)

    line = ["steps/app/0", "steps/app/1", IMAGE, *(f"checkpoints/{n}" for n in range(5))]
    put(here, line[0], {"disk": noise(200) + bytes(20 * BLOCK) + noise(50, 1)[:-7]})
    for source, derived in pairwise(line):
        # The workspace moves from host to host.
        derive(here, derived, source, change)
        here.upload(derived)
        assert read(there, derived) == read(here, derived)
        if rng.random() < 0.5:
            here, there = there, here


def size(file):
    return os.fstat(file.fileno()).st_size


def test_a_full_volume_keeps_a_base_whose_blocks_workspaces_hold(monkeypatch, volume, hosts):
    here, _ = hosts
    put(here, IMAGE, {"disk": noise(64)})
    with here.using(IMAGE) as folder:
        reflink(folder / "disk", volume / "workspace")
    monkeypatch.setattr(capacity, "USABLE_DISK", 0)
    assert here.evict(keep=[IMAGE]) == []
    assert here.evict() == [IMAGE]
