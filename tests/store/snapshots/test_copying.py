"""Copying a snapshot between two buckets."""

import time
from datetime import UTC, datetime
from types import SimpleNamespace

import moto.s3.models
import pytest
from botocore.exceptions import ClientError

from sandyard.spec.runtime.snapshots import PACKS_PREFIX
from sandyard.store.snapshots import bucket, copying, garbage_collection
from sandyard.store.snapshots.bucket import Snapshots
from sandyard.store.snapshots.copying import copy_snapshot
from sandyard.store.snapshots.format import (
    BLOCK,
    MAX_RESUME_SECONDS,
    MAX_UPLOAD_SECONDS,
    SnapshotCorruptError,
    SnapshotError,
    SnapshotExistsError,
)
from sandyard.store.snapshots.garbage_collection import GRACE, MAX_INTERVAL
from tests.support.host.snapshots import before, cache_in, keys, noise, put, read, received, refusal, requests

V1, V2 = "images/app/1", "images/app/2"
DATA = noise(400)
FILES = {"root.ext4": DATA + bytes(50 * BLOCK) + DATA[: 100 * BLOCK] + b"tail", "manifest.json": b"{}", "empty": b""}
CHANGED = FILES | {"root.ext4": noise(10, seed=1) + FILES["root.ext4"]}


@pytest.fixture
def clock(monkeypatch):
    """The time of S3, the copy and the collector."""
    clock = SimpleNamespace(now=time.time())
    for module in (copying, garbage_collection, bucket):
        monkeypatch.setattr(module, "time", SimpleNamespace(time=lambda: clock.now, monotonic=time.monotonic))
    monkeypatch.setattr(moto.s3.models, "utcnow", lambda: datetime.fromtimestamp(clock.now, UTC).replace(tzinfo=None))
    return clock


@pytest.fixture
def target(store, mocked_session, tmp_path, clock, monkeypatch):
    """A bucket in another region. The source has V1 and V2, and a copy makes several small packs, one at a time."""
    monkeypatch.setattr(copying, "PACK_BYTES", 64 * BLOCK)
    monkeypatch.setattr(copying, "_PARALLEL", 1)
    builder = cache_in(tmp_path / "builder", store)
    put(builder, V1, FILES)
    put(builder, V2, CHANGED, like=[V1])
    target = SimpleNamespace(s3=mocked_session.client("s3", region_name="eu-west-1"), bucket="target")
    target.s3.create_bucket(Bucket="target", CreateBucketConfiguration={"LocationConstraint": "eu-west-1"})
    return target


@pytest.fixture
def copy(store, target):
    return lambda snapshot_id, **options: copy_snapshot(snapshot_id, Snapshots(store), Snapshots(target), **options)


@pytest.fixture
def fetch(target, tmp_path):
    return lambda snapshot_id: read(cache_in(tmp_path / snapshot_id, target), snapshot_id)


def collect(target):
    return Snapshots(target).collect_garbage(time.monotonic() + 60)


def interrupt(copy, target, after):
    puts = []
    failing = before(
        target, "PutObject", lambda url: puts.append(url) or (len(puts) > after and refusal(403, "No")) or None
    )
    with failing, pytest.raises(ClientError):
        copy(V1)


def test_a_copy_has_the_same_bytes_and_repeating_it_sends_nothing(copy, fetch):
    first, again = copy(V1), copy(V1)
    assert fetch(V1) == FILES
    assert first.bytes_sent == first.bytes_stored < 1.1 * len(DATA)
    assert again == first._replace(bytes_sent=0)


def test_a_copy_has_the_working_set_too(store, target, copy):
    ours, theirs = Snapshots(store), Snapshots(target)
    ours.working_sets.record(ours.manifest(V1), [("root.ext4", 0, BLOCK)])
    copy(V1)
    assert theirs.working_sets.get(theirs.manifest(V1)) == [("root.ext4", 0, BLOCK)]


def test_only_the_chunks_that_the_target_lacks_are_read_and_sent(store, copy, fetch):
    first = copy(V1)
    with requests(store) as seen:
        second = copy(V2, like=["images/app/gone", V1])
    assert max(second.bytes_sent, received(seen)) < first.bytes_sent / 5
    assert second.sha256 != first.sha256
    assert fetch(V2) == CHANGED


def test_a_damaged_chunk_stops_the_copy(store, target, copy):
    key = PACKS_PREFIX + next(iter(Snapshots(store).manifest(V1).packs))
    body = bytearray(store.s3.get_object(Bucket=store.bucket, Key=key)["Body"].read())
    body[len(body) // 2] ^= 1
    store.s3.put_object(Bucket=store.bucket, Key=key, Body=bytes(body))
    with pytest.raises(SnapshotCorruptError, match="damaged chunk"):
        copy(V1)
    assert not Snapshots(target).exists(V1)


def test_other_bytes_under_the_same_id_are_refused_and_kept(target, copy, fetch, tmp_path):
    put(cache_in(tmp_path / "other", target), V1, CHANGED)
    with pytest.raises(SnapshotExistsError, match="with other bytes"):
        copy(V1)
    assert fetch(V1) == CHANGED


def test_an_interrupted_copy_continues_and_is_no_snapshot_meanwhile(target, copy, fetch):
    interrupt(copy, target, after=4)
    assert not Snapshots(target).exists(V1)
    collect(target)
    resumed = copy(V1)
    assert 0 < resumed.bytes_sent < 0.6 * resumed.bytes_stored
    assert fetch(V1) == FILES


@pytest.mark.parametrize("waited", [MAX_RESUME_SECONDS - 5, MAX_RESUME_SECONDS + 5, GRACE - 5])
def test_a_sweep_at_the_last_moment_takes_nothing_that_a_resumed_copy_needs(target, copy, fetch, clock, waited):
    interrupt(copy, target, after=4)
    clock.now += waited
    began = clock.now

    def sweep_before_the_manifest(url):
        if "manifests/" in url:
            clock.now = began + MAX_UPLOAD_SECONDS
            collect(target)

    with before(target, "PutObject", sweep_before_the_manifest):
        copy(V1)
    assert fetch(V1) == FILES


def test_a_version_may_be_deleted_while_a_copy_borrows_from_it(target, copy, fetch, clock):
    copy(V1)
    clock.now += MAX_INTERVAL

    def delete_and_sweep(*_):
        Snapshots(target).delete(V1)
        collect(target)

    copy(V2, like=[V1], progress=delete_and_sweep)
    clock.now += MAX_INTERVAL
    assert collect(target) > 0
    assert fetch(V2) == CHANGED


def test_a_copy_that_outlasts_the_collectors_promise_gives_up_and_is_swept(target, copy, clock):
    def sleep(*_):
        clock.now += MAX_UPLOAD_SECONDS / 2

    with pytest.raises(SnapshotError, match="more than 3 hours"):
        copy(V1, progress=sleep)
    clock.now += MAX_INTERVAL
    collect(target)
    assert keys(target, PACKS_PREFIX) == keys(target, "snapshots/manifests/") == []
