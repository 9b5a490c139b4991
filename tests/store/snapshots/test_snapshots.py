import time
from datetime import UTC, datetime
from types import SimpleNamespace

import moto.s3.models
import pytest
from botocore.awsrequest import AWSResponse
from botocore.exceptions import ClientError

from sandyard.host.snapshot_cache import downloads
from sandyard.spec.runtime.snapshots import HOLDS_PREFIX, MANIFESTS_PREFIX, PACKS_PREFIX, TOMBSTONES_PREFIX
from sandyard.store.snapshots import bucket as snapshots
from sandyard.store.snapshots import garbage_collection as snapshot_collection
from sandyard.store.snapshots.bucket import Snapshots
from sandyard.store.snapshots.format import MAX_UPLOAD_SECONDS
from sandyard.store.snapshots.garbage_collection import GRACE, MAX_INTERVAL
from tests.support.host.snapshots import before, cache_in, keys, make, noise, put, read, refusal, requests
from tests.support.waiting import eventually

V1, V2, V3 = (f"images/app/{n}" for n in (1, 2, 3))
DISK = {"root.ext4": noise(8)}


@pytest.fixture
def clock(monkeypatch):
    """S3's and the collector's. Each look at `monotonic` takes a second, so a deadline is a number of pages."""
    clock = SimpleNamespace(now=time.time(), looks=0)

    def monotonic():
        clock.looks += 1
        return clock.looks

    for module in (snapshot_collection, snapshots):
        monkeypatch.setattr(module, "time", SimpleNamespace(time=lambda: clock.now, monotonic=monotonic))
    monkeypatch.setattr(moto.s3.models, "utcnow", lambda: datetime.fromtimestamp(clock.now, UTC).replace(tzinfo=None))
    return clock


@pytest.fixture
def collect(store, clock):
    def collect(after=0, pages=1000):
        clock.now += after
        return Snapshots(store).collect_garbage(clock.looks + pages + 2)

    return collect


@pytest.fixture
def host(tmp_path, store, clock):
    return cache_in(tmp_path, store)


def fetch(host, snapshot_id):
    for each in (V1, V2, V3):
        host.discard(each)
    return read(host, snapshot_id)


def test_listing_and_deleting(store, host):
    stored = Snapshots(store)
    for each in (V1, V1 + "/cpu", "images/apple/1", "checkpoints/one"):
        put(host, each, {})
    assert stored.ids("images/app/") == stored.ids(V1) == [V1, V1 + "/cpu"]
    assert stored.ids("checkpoints/one") == ["checkpoints/one"]
    stored.delete(V1)
    stored.delete(V1)
    assert not stored.exists(V1)
    assert stored.ids() == ["checkpoints/one", V1 + "/cpu", "images/apple/1"]


def test_only_what_nothing_needs_is_freed_and_only_after_the_grace(store, host, collect):
    put(host, V1, DISK)
    put(host, V2, DISK, like=[V1])
    put(host, V3, {"other": noise(1, 1)})
    assert collect(after=2 * GRACE) == 0
    Snapshots(store).delete(V1)
    Snapshots(store).delete(V3)
    assert collect(after=GRACE - 60) == 0
    assert collect(after=120) == 5  # two tombstones, two indexes and a pack
    assert fetch(host, V2) == DISK
    Snapshots(store).delete(V2)
    collect(after=GRACE + 60)
    assert keys(store, PACKS_PREFIX) == keys(store, TOMBSTONES_PREFIX) == []


def test_a_working_set_lasts_as_long_as_its_snapshot(store, host, collect):
    stored, working_set = Snapshots(store), [("root.ext4", 0, 4096)]
    put(host, V1, DISK)
    stored.working_sets.record(manifest := stored.manifest(V1), working_set)
    stored.working_sets.record(manifest, [("root.ext4", 4096, 8192)])
    collect(after=2 * GRACE)
    assert stored.working_sets.get(manifest) == working_set
    stored.delete(V1)
    collect(after=GRACE + 60)
    assert keys(store, PACKS_PREFIX) == []


def test_a_download_that_a_workspace_runs_on_keeps_the_packs_of_a_deleted_snapshot(
    monkeypatch, tmp_path, store, host, collect, clock
):
    put(host, V1, DISK)
    there, outage = cache_in(tmp_path / "there", store), refusal(403, "AccessDenied")
    monkeypatch.setattr(downloads, "time", SimpleNamespace(time=lambda: clock.now, monotonic=time.monotonic))
    with before(store, "GetObject", lambda url: outage if url.endswith("/0") else None):
        with pytest.raises(ClientError):
            read(there, V1)
        (arrived,) = (tmp_path / "there").glob("snapshots/*/arrived")
        (tmp_path / "a workspace's link").hardlink_to(arrived)
        Snapshots(store).delete(V1)
        for _ in range(2):
            clock.now += GRACE - 60
            earlier = keys(store, HOLDS_PREFIX)
            there.evict()
            eventually(lambda earlier=earlier: set(keys(store, HOLDS_PREFIX)) - set(earlier))
            collect()
    assert read(there, V1) == DISK
    collect(after=MAX_INTERVAL)
    assert keys(store, PACKS_PREFIX) == keys(store, TOMBSTONES_PREFIX) == []


def test_it_is_cheap_when_nothing_was_deleted(store, host, collect):
    put(host, V1, DISK)
    collect()
    with requests(store) as seen:
        collect(after=60)
        collect(after=GRACE)
    assert [name for name, _ in seen] == ["GetObject", "GetObject", "ListObjectsV2"]


def test_an_abandoned_upload_is_cleared_away(store, host, collect):
    collect()
    outage = before(store, "PutObject", lambda url: refusal(500, "InternalError") if MANIFESTS_PREFIX in url else None)
    with outage, pytest.raises(ClientError):
        put(host, V1, DISK)
    assert collect(after=MAX_INTERVAL) == 2
    assert keys(store, PACKS_PREFIX) == []


def test_an_upload_in_flight_keeps_its_own_packs_and_those_of_a_deleted_lender(store, host, collect, clock):
    files = DISK | {"new": noise(1, 1)}
    put(host, V1, DISK)
    make(host, V2, files)
    clock.now += 10 * GRACE

    def meanwhile(url):
        if MANIFESTS_PREFIX in url:
            Snapshots(store).delete(V1)
            collect(after=MAX_UPLOAD_SECONDS)

    with before(store, "PutObject", meanwhile):
        assert host.upload(V2, like=[V1]).bytes_sent < len(DISK["root.ext4"])
    assert collect(after=MAX_INTERVAL) == 2
    assert fetch(host, V2) == files


def test_a_lender_that_is_only_left_on_the_host_lends_nothing(store, host, collect):
    put(host, V1, DISK)
    Snapshots(store).delete(V1)
    collect(after=2 * GRACE)
    put(host, V2, DISK, V1)
    assert fetch(host, V2) == DISK


@pytest.mark.parametrize("pages_before", range(5))
def test_chunks_may_change_hands_at_any_point_of_a_sweep(monkeypatch, store, host, collect, pages_before):
    monkeypatch.setattr(snapshot_collection, "READ_PAGE", 1)
    put(host, V2, {})
    put(host, V3, DISK)
    collect(after=2 * GRACE, pages=pages_before)
    put(host, V1, DISK, like=[V3])
    Snapshots(store).delete(V3)
    collect(after=2 * GRACE)
    assert fetch(host, V1) == DISK


def test_a_sweep_stops_at_its_deadline_and_goes_on_page_by_page(monkeypatch, store, host, collect, clock):
    monkeypatch.setattr(snapshot_collection, "READ_PAGE", 2)
    monkeypatch.setattr(snapshot_collection, "PAGE", 3)
    for n in range(6):
        put(host, f"images/app/{n}", {"disk": noise(1, n)})
    for n in (0, 3, 4):
        Snapshots(store).delete(f"images/app/{n}")
    clock.now += 2 * GRACE
    deleted = [collect(pages=1) for _ in range(12)]
    assert max(deleted) <= 3
    assert sum(deleted) == 9
    assert fetch(host, V2) == {"disk": noise(1, 2)}


def test_a_manifest_of_a_newer_format_stops_collection(store, collect, caplog):
    store.s3.put_object(Bucket=store.bucket, Key=PACKS_PREFIX + "its/0", Body=b"data")
    store.s3.put_object(Bucket=store.bucket, Key=f"{MANIFESTS_PREFIX}{V1}.json", Body=b'{"format": 2}')
    assert collect(after=2 * GRACE) == 0
    assert V1 in caplog.text
    Snapshots(store).delete(V1)
    assert collect(after=2 * GRACE) == 2


def test_a_deletion_that_fails_inside_a_good_reply_is_an_error(store, host):
    put(host, V1, {})
    reply = AWSResponse("", 200, {}, None), {"Errors": [{"Key": "key", "Code": "InternalError"}]}
    with before(store, "DeleteObjects", lambda url: reply), pytest.raises(ClientError, match="InternalError"):
        Snapshots(store).delete(V1)
