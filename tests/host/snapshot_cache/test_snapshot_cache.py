"""Uploading, downloading and evicting snapshots."""

import hashlib
import io
import json
import shutil
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import count
from types import SimpleNamespace

import pytest
import zstandard
from botocore.exceptions import ClientError
from botocore.response import StreamingBody
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from tenacity import wait_none

from sandyard.host import capacity
from sandyard.host.snapshot_cache import SnapshotCorruptError, SnapshotError, SnapshotExistsError, SnapshotMissingError
from sandyard.host.snapshot_cache import cache as snapshot_cache
from sandyard.host.snapshot_cache import files as cache_files
from sandyard.host.snapshot_cache import upload as cache_upload
from sandyard.host.snapshot_cache.transfers import PARALLEL, Transfers
from sandyard.spec.runtime.snapshots import MANIFESTS_PREFIX, PACKS_PREFIX
from sandyard.store import objects
from sandyard.store.snapshots.bucket import Snapshots
from sandyard.store.snapshots.format import BLOCK, Chunk, Extent, pack_index
from tests.support.host.snapshots import (
    before,
    cache_in,
    hooked,
    keys,
    make,
    noise,
    put,
    read,
    received,
    refusal,
    requests,
)

V1, V2, ONE, TWO = "images/app/1", "images/app/2", "checkpoints/one", "checkpoints/two"
DISK = {"root.ext4": noise(64)}


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    monkeypatch.setattr(objects, "wait_random_exponential", lambda *_, **__: wait_none())
    monkeypatch.setattr(cache_files.os, "fsync", lambda descriptor: None)


@pytest.fixture
def here(tmp_path, store):
    return cache_in(tmp_path / "here", store)


@pytest.fixture
def there(tmp_path, store):
    return cache_in(tmp_path / "there", store)


def left_in(folder):
    return list((folder / "snapshots").iterdir())


def edited(content, edit):
    kind, at, length = edit
    at %= len(content) + 1
    return {
        "write": content[:at] + noise(20, at)[:length] + content[at + length :],
        "zero": content[:at] + bytes(length) + content[at + length :],
        "insert": content[:at] + noise(length // BLOCK, at) + content[at:],
        "repeat": content + content[:length],
        "cut": content[:at],
        "grow": content + bytes(length),
    }[kind]


sizes = st.integers(0, 20).map(BLOCK.__mul__) | st.integers(0, 20 * BLOCK)
edits = st.lists(
    st.tuples(st.sampled_from(["write", "zero", "insert", "repeat", "cut", "grow"]), sizes, sizes), max_size=5
)
examples = count()


@settings(max_examples=10, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.tuples(edits, edits, edits, edits))
def test_a_line_of_edited_snapshots_round_trips(tmp_path, store, rounds):
    n = next(examples)
    here, there = cache_in(tmp_path / f"here{n}", store), cache_in(tmp_path / f"there{n}", store)
    content, parent, expected = noise(30) + bytes(9 * BLOCK) + noise(5, 1), None, {}
    for kind, step in zip(["steps/a", "images/a", "checkpoints/a", "checkpoints/b"], rounds, strict=True):
        for edit in step:
            content = edited(content, edit)
        snapshot_id = f"{kind}/{n}"
        expected[snapshot_id] = {"disk": content, f"extra{len(step) % 2}": content[:5000], "empty": b""}
        put(here, snapshot_id, expected[snapshot_id], parent)
        parent = snapshot_id
    assert {each: read(there, each) for each in reversed(expected)} == expected


spans = st.sets(st.integers(0, 30)).map(lambda points: (points, cache_files.merged((p, p + 1) for p in sorted(points))))


@settings(max_examples=50)
@given(spans, spans)
def test_spans_subtract_like_sets(ours, theirs):
    left = cache_files.without(ours[1], theirs[1])
    assert [point for span in left for point in range(*span)] == sorted(ours[0] - theirs[0])


def test_holes_are_neither_read_nor_stored_nor_filled(here, there):
    with here.draft(V1) as folder, (folder / "root.ext4").open("wb") as disk:
        disk.seek(40 << 30)
        disk.write(bytes(64 * BLOCK) + b"text" * BLOCK)
    uploaded = here.upload(V1)
    assert uploaded.bytes_read == 68 * BLOCK
    assert uploaded.bytes_sent < 200
    with there.using(V1) as folder:
        status = (folder / "root.ext4").stat()
    assert status.st_size == (40 << 30) + 68 * BLOCK
    assert status.st_blocks * 512 < 16 * BLOCK


def test_data_that_only_moved_is_neither_sent_nor_fetched_again(store, here, there):
    old = noise(1000)
    new = {"root.ext4": old[: 7 * BLOCK] + noise(3, 1) + old[7 * BLOCK :]}
    put(here, V1, {"root.ext4": old})
    assert put(here, V2, new, like=["images/app/gone", V1]).bytes_sent < len(old) * 0.05
    read(there, V1)
    with requests(store) as seen:
        assert read(there, V2) == new
    assert received(seen) < len(old) * 0.05


def test_a_filesystem_made_anew_after_a_small_change_sends_under_a_twentieth(tmp_path, here):
    tree = tmp_path / "tree"
    for number in range(60):
        (tree / str(number)).mkdir(parents=True)
        (tree / str(number) / "file").write_bytes(noise(number % 40, number))
    for version, lines in ((V1, 1), (V2, 1000)):
        (tree / "0" / "source").write_text("a line\n" * lines)
        with here.draft(version) as folder:
            subprocess.run(["mkfs.ext4", "-q", "-b4096", "-d", tree, folder / "root.ext4", "32M"], check=True)
        uploaded = here.upload(version, like=[V1])
    assert uploaded.bytes_sent < uploaded.bytes_stored / 20


def test_a_checkpoint_holds_only_changed_blocks_and_needs_only_its_base(store, here, there):
    disk = bytearray(DISK["root.ext4"])
    put(here, V1, DISK)
    disk[5], disk[30 * BLOCK] = disk[5] ^ 1, disk[30 * BLOCK] ^ 1
    assert put(here, ONE, {"root.ext4": disk}, V1).bytes_sent < 2.1 * BLOCK
    disk[-1] ^= 1
    here.discard(ONE)
    here.discard(V1)
    assert put(here, TWO, {"root.ext4": disk}, ONE).bytes_sent < 1.1 * BLOCK
    Snapshots(store).delete(ONE)
    assert there.base_of(TWO) == V1
    assert read(there, TWO) == {"root.ext4": disk}


def test_a_base_is_uploaded_first_and_a_deleted_one_is_done_without(store, here, there):
    make(here, V1, DISK)
    assert put(here, ONE, DISK, V1).bytes_sent == 0
    assert read(there, ONE) == DISK
    Snapshots(store).delete(V1)
    put(here, TWO, DISK, V1)
    there.discard(V1)
    assert read(there, TWO) == DISK


def test_a_checkpoint_is_never_laid_over_a_different_base(tmp_path, store, here, there):
    put(here, V1, DISK)
    put(here, ONE, DISK, V1)
    make(there, V1, {"root.ext4": noise(64, 1)})
    assert read(there, ONE) == DISK

    Snapshots(store).delete(V1)
    third = cache_in(tmp_path / "third", store)
    put(third, V1, {"root.ext4": noise(64, 2)})
    with pytest.raises(SnapshotMissingError, match="replaced"):
        read(third, ONE)


def test_no_image_and_no_stranger_depends_on_a_checkpoint(store, here):
    put(here, ONE, DISK)
    put(here, V1, DISK, like=[ONE])
    put(here, TWO, DISK)
    packs = [pack for each in (ONE, V1, TWO) for pack in Snapshots(store).manifest(each).packs]
    assert len(set(packs)) == len(packs) == 3
    with pytest.raises(ValueError, match="shared between teams"):
        make(here, V2, DISK, ONE)


def test_a_pack_that_is_mostly_dead_is_not_borrowed_from_again(store, here):
    remnant = {"root.ext4": noise(400)[: 60 * BLOCK]}
    put(here, V1, {"root.ext4": noise(400)})
    put(here, V2, remnant, like=[V1])
    put(here, "images/app/3", remnant, like=[V2])
    first, second, third = (set(Snapshots(store).manifest(f"images/app/{n}").packs) for n in (1, 2, 3))
    assert first & second
    assert not first & third


def test_a_draft_survives_a_restart_and_an_unfinished_one_does_not(tmp_path, store, here):
    make(here, V1, DISK)
    with here.draft(V2):
        shutil.copytree(tmp_path / "here", tmp_path / "crashed")
    restarted = cache_in(tmp_path / "crashed", store)
    assert len(left_in(tmp_path / "crashed")) == 1
    assert (restarted.pending(), read(restarted, V1)) == ([V1], DISK)
    restarted.upload(V1)
    again = cache_in(tmp_path / "crashed", store)
    assert (again.has(V1), again.pending()) == (True, [])


@pytest.mark.parametrize(
    ("fill", "error"),
    [
        (lambda folder: 1 / 0, ZeroDivisionError),
        (lambda folder: (folder / "link").symlink_to(__file__), SnapshotError),
        (lambda folder: (folder / "inner").mkdir(), SnapshotError),
        (lambda folder: (folder / "a b").touch(), SnapshotError),
        (lambda folder: [(folder / str(n)).touch() for n in range(65)], SnapshotError),
    ],
)
def test_a_bad_draft_leaves_nothing(tmp_path, fill, error):
    cache = cache_in(tmp_path, SimpleNamespace(s3=None, bucket=None))
    with pytest.raises(error), cache.draft(V1) as folder:
        fill(folder)
    assert not cache.has(V1)
    assert not left_in(tmp_path)


def test_bad_and_unknown_ids_are_refused(here):
    for bad in ["", "images", "images/../x", "other/x", "images/a/", "images/a\n", "images/" + "a" * 300]:
        with pytest.raises(ValueError, match="not a snapshot id"):
            read(here, bad)
    for call in (lambda: read(here, V1), lambda: here.upload(V1)):
        with pytest.raises(SnapshotMissingError, match=V1):
            call()


def test_the_first_upload_wins_even_in_a_race(store, here, there):
    make(here, V1, {"root.ext4": b"late"})
    make(there, V1, DISK)
    rival = [there]

    def overtake(url):
        if MANIFESTS_PREFIX in url and rival:
            rival.pop().upload(V1)

    for _ in range(2):
        with before(store, "PutObject", overtake), pytest.raises(SnapshotExistsError):
            here.upload(V1)
    with pytest.raises(SnapshotExistsError):
        make(here, V1, DISK)
    here.discard(V1)
    assert read(here, V1) == DISK


@pytest.mark.parametrize("failing", ["/0", "/index", ".json"])
def test_an_interrupted_upload_does_not_exist_and_can_be_repeated(store, here, there, failing):
    make(here, V1, DISK)
    outage = before(store, "PutObject", lambda url: refusal(503, "SlowDown") if url.endswith(failing) else None)
    with outage, pytest.raises(ClientError):
        here.upload(V1)
    assert (Snapshots(store).exists(V1), here.pending()) == (False, [V1])
    assert (here.upload(V1).bytes_sent == Snapshots(store).size(V1)) == (failing == "/0")
    assert here.upload(V1).bytes_sent == 0
    assert read(there, V1) == DISK


@pytest.mark.parametrize("is_stale", [False, True], ids=["recent packs", "packs that may be collected"])
def test_an_upload_goes_on_from_the_packs_that_arrived(monkeypatch, tmp_path, store, here, there, is_stale):
    disk = {"root.ext4": noise(400)}
    monkeypatch.setattr(cache_upload, "PACK_INPUT", 40 * BLOCK)
    make(here, V1, disk)
    outage = before(store, "PutObject", lambda url: refusal(403, "AccessDenied") if url.endswith("/6") else None)
    with outage, pytest.raises(ClientError):
        here.upload(V1)
    if is_stale:
        monkeypatch.setattr("sandyard.host.snapshot_cache.sent_packs.MAX_RESUME_SECONDS", 0)

    sent = cache_in(tmp_path / "here", store).upload(V1).bytes_sent

    assert sent == Snapshots(store).size(V1) if is_stale else sent < Snapshots(store).size(V1) / 2
    assert read(there, V1) == disk


def test_conflicts_and_lost_replies_do_no_harm(store, here, there):
    conflicted, headers = set(), []

    def conflict_once(url):
        if url not in conflicted:
            conflicted.add(url)
            return refusal(409, "ConditionalRequestConflict")
        return None

    def send_again(attempts, request_dict, **_):
        headers.append(request_dict["headers"])
        return 0.001 if attempts == 1 else None

    with before(store, "PutObject", conflict_once), hooked(store, "needs-retry.s3.PutObject", send_again):
        put(here, V1, DISK)
    assert [each["If-None-Match"] for each in headers] == ["*"] * 6
    assert (here.pending(), read(there, V1)) == ([], DISK)


def test_an_upload_that_outlasts_its_time_limit_is_given_up(monkeypatch, store, here):
    monkeypatch.setattr(snapshot_cache, "MAX_UPLOAD_SECONDS", -1)
    with pytest.raises(SnapshotError, match="took more than"):
        put(here, V1, DISK)
    assert not Snapshots(store).exists(V1)


@pytest.mark.parametrize("damage", [lambda body: body[:-9], lambda body: body[:-1] + bytes([body[-1] ^ 1])])
def test_a_download_that_is_damaged_on_the_way_is_tried_again(store, here, there, damage):
    put(here, V1, DISK)
    chances = [1]

    def spoil(parsed, **_):
        if parsed["ContentLength"] > 10 * BLOCK and chances and chances.pop():
            parsed["Body"] = StreamingBody(io.BytesIO(damage(parsed["Body"].read())), parsed["ContentLength"])

    with hooked(store, "after-call.s3.GetObject", spoil):
        assert read(there, V1) == DISK
    assert not chances


def test_damage_to_any_object_is_found_and_leaves_nothing(monkeypatch, tmp_path, store, here, there):
    monkeypatch.setattr(cache_upload, "PACK_INPUT", 40 * BLOCK)
    put(here, V1, DISK)
    for key in keys(store, PACKS_PREFIX):
        body = store.s3.get_object(Bucket=store.bucket, Key=key)["Body"].read()
        for damaged in (body[:-1], body[:50] + bytes([body[50] ^ 1]) + body[51:], b"", None):
            store.s3.delete_object(Bucket=store.bucket, Key=key)
            if damaged is not None:
                store.s3.put_object(Bucket=store.bucket, Key=key, Body=damaged)
            with pytest.raises(SnapshotCorruptError):
                read(there, V1)
            assert not there.has(V1)
            assert not left_in(tmp_path / "there")
        store.s3.put_object(Bucket=store.bucket, Key=key, Body=body)
    assert read(there, V1) == DISK


@pytest.mark.parametrize("has_rebooted", [False, True], ids=["a new agent", "a new boot of the host"])
def test_a_download_goes_on_from_the_chunks_that_arrived(monkeypatch, tmp_path, store, here, there, has_rebooted):
    disk = {"root.ext4": noise(400)}
    monkeypatch.setattr(cache_upload, "PACK_INPUT", 40 * BLOCK)
    put(here, V1, disk)
    outage = before(store, "GetObject", lambda url: refusal(403, "AccessDenied") if url.endswith("/6") else None)
    with outage, pytest.raises(ClientError):
        read(there, V1)
    assert not there.has(V1)
    if has_rebooted:
        monkeypatch.setattr("sandyard.host.snapshot_cache.entries.boot_id", lambda: b"another")
        (home,) = left_in(tmp_path / "there")
        (home / "files/root.ext4").write_bytes(bytes(400 * BLOCK))  # it had not been flushed

    with requests(store) as seen:
        assert read(cache_in(tmp_path / "there", store), V1) == disk
    assert (received(seen) < 200 * BLOCK) != has_rebooted


def test_a_manifest_is_not_trusted(tmp_path, store, there):
    pack, index, data = "a" * 32 + "/0", "a" * 32 + "/index", b"x" * BLOCK

    def forge(frame=None, spans=((0, BLOCK),), position=0, name="disk", size=2 * BLOCK, extents=None, **changes):
        frame = frame or zstandard.compress(data)
        chunk = Chunk(hashlib.sha256(data).digest(), pack, position, len(frame))
        table = pack_index({name: [Extent(*span, chunk) for span in spans]}, {pack: 0})
        manifest = {
            "id": V1, "draft": "b" * 32, "base": None, "packs": {pack: len(frame)}, "stored_bytes": 0,
            "files": [{"name": name, "size": size, "extents": extents or len(spans)}],
            "index": index, "index_sha256": hashlib.sha256(table).hexdigest(),
        } | changes  # fmt: skip
        bodies = {PACKS_PREFIX + pack: frame, PACKS_PREFIX + index: table}
        for key, body in (bodies | {f"{MANIFESTS_PREFIX}{V1}.json": json.dumps(manifest).encode()}).items():
            store.s3.put_object(Bucket=store.bucket, Key=key, Body=body)

    for forgery in [
        {"name": "../outside"},
        {"size": 1 << 60},
        {"extents": 1 << 40},
        {"format": 2},
        {"id": V2},
        {"index": "../../settings.json"},
        {"base": {"id": V1, "draft": "b" * 32}},
        {"files": [{"name": "disk", "size": 0}] * 2},
        {"spans": [(2 * BLOCK, 3 * BLOCK)]},
        {"spans": [(0, BLOCK), (0, BLOCK)]},
        {"spans": [(0, 2 * BLOCK)]},
        {"position": 1},
        {"frame": zstandard.compress(bytes(1 << 22))},
        {"frame": zstandard.ZstdCompressor(write_content_size=False).compress(data)},
    ]:
        forge(**forgery)
        with pytest.raises(SnapshotCorruptError):
            read(there, V1)
        assert not left_in(tmp_path / "there"), forgery
    forge()
    assert read(there, V1) == {"disk": data + bytes(BLOCK)}


def test_many_users_share_one_download(store, here, there):
    put(here, V1, DISK)
    with requests(store) as seen, ThreadPoolExecutor(8) as pool:
        assert list(pool.map(lambda _: read(there, V1), range(8))) == [DISK] * 8
    assert len(seen) == 3


def test_transfers_run_sixteen_at_once_and_take_jobs_no_faster():
    together, taken, done, ahead = threading.Barrier(PARALLEL, timeout=60), [], [], []

    def jobs():
        for number in range(3 * PARALLEL):
            taken.append(number)
            ahead.append(len(taken) - len(done))
            yield lambda: done.append(together.wait())

    Transfers().run(jobs())
    assert len(done) == 3 * PARALLEL
    assert max(ahead) <= PARALLEL + 1


def test_a_discarded_snapshot_stays_for_whoever_is_using_it(tmp_path, here):
    make(here, V1, DISK)
    with here.using(V1) as folder:
        here.discard(V1)
        assert not here.has(V1)
        assert (folder / "root.ext4").read_bytes() == DISK["root.ext4"]
    assert not left_in(tmp_path / "here")


def test_eviction(monkeypatch, here):
    def fill_to(excess):
        monkeypatch.setattr(capacity, "disk_usage", lambda _: SimpleNamespace(total=10**9, used=8 * 10**8 + excess))

    kept, old, recent, idle, busy, base = ids = [f"images/app/{n}" for n in range(6)]
    for each in ids:
        put(here, each, {"disk": noise(2)})
    make(here, ONE, DISK, base)
    read(here, old), read(here, idle), read(here, recent)

    with here.using(busy):
        fill_to(0)
        assert here.evict(keep=[kept]) == []
        fill_to(BLOCK)
        assert here.evict(keep=[kept]) == [old]
        assert not here.is_volume_full, "evicting made room"
        fill_to(0)
        with monkeypatch.context() as later:
            later.setattr(snapshot_cache, "time", SimpleNamespace(monotonic=lambda: time.monotonic() + 3600))
            assert here.evict(keep=[kept]) == [idle, recent]
        fill_to(10**8)
        assert here.evict(keep=[kept]) == [kept]
        assert here.is_volume_full
    assert [each for each in (*ids, ONE) if here.has(each)] == [busy, base, ONE]
