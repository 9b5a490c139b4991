"""A full disk, and snapshots that do not arrive whole."""

import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest
from e2b import RateLimitException, Sandbox, SandboxException

from sandyard.scheduler.images.releases import request_build
from sandyard.spec.runtime.snapshots import MANIFESTS_PREFIX, PACKS_PREFIX
from sandyard.store.snapshots.bucket import Snapshots
from sandyard.store.workspaces.checkpoints import snapshot_of
from tests.support.host.volumes import filled
from tests.support.stack.deployment import output
from tests.support.waiting import eventually


def cached(host, snapshot_id):
    """The record of the host's own copy."""
    return [file for file in host.data_dir.glob("snapshots/*/record.json") if f'"{snapshot_id}"' in file.read_text()]


def test_fault_07_the_workspace_disk_fills(two_hosts):
    full, other = two_hosts.hosts
    doomed, kept, neighbour = (two_hosts.create_on(host) for host in (full, full, other))
    unused = snapshot_of(doomed.create_snapshot().snapshot_id)
    assert cached(full, unused)

    def fill(host):
        top_up = filling.enter_context(filled(host.data_dir))
        eventually(lambda: host.record.not_admitting and not host.record.warm, interval=0.3)
        return top_up

    with ExitStack() as filling:
        top_up = fill(full)
        eventually(lambda: not cached(full, unused))
        with Sandbox.create() as elsewhere:
            assert two_hosts.record(elsewhere).host == other.id
        fill(other)
        with pytest.raises(RateLimitException, match="its disk is over 80% full"):
            Sandbox.create(retries=0)

        top_up()
        full.kill("host")
        full.wait_until_serving()
        assert doomed.kill()
        eventually(lambda: two_hosts.record(doomed).is_released)
        assert full.workspaces() == {kept.sandbox_id}
    assert output(neighbour, "echo alive") == "alive"
    assert output(two_hosts.create_on(full), "echo admitted") == "admitted"


def test_fault_09_a_checkpoints_transfers_are_interrupted_and_corrupted(two_hosts):
    host, store, cloud = two_hosts.hosts[0], two_hosts.store, two_hosts.cloud
    box = two_hosts.create_on(host)
    digest = output(box, "head -c 1M /dev/urandom > noise; sha256sum noise")
    with ThreadPoolExecutor(1) as thread, cloud.losing("request", f"^PUT .*/{PACKS_PREFIX}") as struck:
        pausing = thread.submit(box.pause, request_timeout=300)
        checkpoint = eventually(lambda: two_hosts.record(box).source)
        eventually(lambda: f"work on {box.sandbox_id} failed" in host.log())
        assert struck()
        assert not pausing.done()
        assert not Snapshots(store).exists(snapshot_of(checkpoint))
        assert not store.checkpoints.get(checkpoint).is_saved
        assert not two_hosts.record(box).is_released
    pausing.result()
    eventually(lambda: two_hosts.record(box).is_released)

    [copy] = cached(host, snapshot_of(checkpoint))
    copy.unlink()  # so that the next agent has to download it
    host.kill("host")
    packs = Snapshots(store).manifest(snapshot_of(checkpoint)).packs
    pack = {"Bucket": store.bucket, "Key": PACKS_PREFIX + max(packs, key=packs.get)}
    sound = store.s3.get_object(**pack)["Body"].read()
    damaged = bytearray(sound)
    damaged[len(sound) // 2] ^= 1
    store.s3.put_object(**pack, Body=bytes(damaged))
    host.wait_until_serving()
    with pytest.raises(SandboxException, match=r"(?s)is still paused.*damaged chunk"):
        box.connect()
    assert "damaged chunk" in two_hosts.record(box).problem
    assert not cached(host, snapshot_of(checkpoint))

    store.s3.put_object(**pack, Body=sound)
    with cloud.losing("reply", f"^GET .*/{pack['Key']}", times=2) as struck:
        assert output(box.connect(), "sha256sum noise") == digest
        assert struck() == 2


def test_a_large_checkpoint_resumes_on_demand_and_is_paused_again(two_hosts):
    host = two_hosts.hosts[0]
    box = two_hosts.create_on(host)
    digest = output(box, "head -c 20M /dev/urandom > noise; sha256sum noise")
    box.pause()
    eventually(lambda: two_hosts.record(box).is_released)
    [copy] = cached(host, snapshot_of(two_hosts.record(box).source))
    copy.unlink()  # so that the next agent has to download it
    host.kill("host")
    host.wait_until_serving()

    assert output(box.connect(), "echo kept > note; sha256sum noise") == digest
    assert any(each.data_dir.joinpath("disks", box.sandbox_id, "on-demand").exists() for each in two_hosts.hosts)
    box.pause()
    assert output(box.connect(), "cat note; sha256sum noise") == f"kept\n{digest}"


def test_fault_09_a_version_whose_upload_is_interrupted_is_never_promoted(two_hosts):
    store, before = two_hosts.store, two_hosts.serving()
    with two_hosts.cloud.losing("request", f"^PUT .*/{MANIFESTS_PREFIX}images/") as struck:
        build = request_build(store, "base", store.settings.current().images["base"], "schedule", time.time())
        two_hosts.ticking_until(lambda: not store.builds.get(build.name).is_pending)
        assert struck()
        assert store.builds.get(build.name).state == "interrupted"
        assert not Snapshots(store).exists(build.snapshot)
        with Sandbox.create() as box:
            assert two_hosts.record(box).version == before.id
    after = two_hosts.ticking_until(lambda: (version := two_hosts.serving()) != before and version)
    assert (after.id != build.id, store.builds.get(after.name).attempt) == (True, 2)
