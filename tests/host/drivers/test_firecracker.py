"""What the firecracker driver promises beyond the contract."""

import json
import os
import re
import shutil
import time
import uuid
from mmap import PROT_READ, mmap
from pathlib import Path

import pytest

from sandyard.host.drivers.base import DriverError
from sandyard.host.drivers.console import KEPT_BYTES
from sandyard.host.drivers.firecracker.seccomp import is_confined
from sandyard.host.drivers.firecracker.snapshots import HASHED_FILES, MANIFEST, hash_file, read_manifest
from sandyard.host.snapshot_cache.files import unshared
from sandyard.spec.image.model import Resources
from sandyard.spec.units import GIB, MIB
from tests.support import firecracker_stand_in
from tests.support.firecracker_stand_in import JOURNAL
from tests.support.host.driver_rig import IMAGE, REAL, STAND_IN, only
from tests.support.host.machine import isolated_host
from tests.support.waiting import wait_with_backoff


def jail(rig, workspace):
    (root,) = rig.slot_dir(workspace).glob("firecracker/*/root")
    return root


def journal(rig, workspace):
    return [json.loads(line) for line in (jail(rig, workspace) / JOURNAL).read_text().splitlines()]


def overwrite(file, offset):
    with file.open("r+b") as opened:
        opened.seek(offset)
        opened.write(b"damaged")


@only(STAND_IN, REAL)
def test_clones_share_the_snapshot_and_own_only_their_drive(rig):
    jails = [jail(rig, rig.start()) for _ in range(2)]

    owners = [root.stat().st_uid for root in jails]
    assert len({0, *owners}) == 3
    for root, owner in zip(jails, owners, strict=True):
        assert (root / "memory").samefile(rig.host.path(rig.source) / "memory")
        assert ((root / "memory").stat().st_uid, (root / "memory").stat().st_mode & 0o777) == (0, 0o644)
        assert ((root / "root.ext4").stat().st_uid, (root / "root.ext4").stat().st_mode & 0o777) == (owner, 0o600)


@only(STAND_IN)
def test_a_restore_is_one_call_and_then_the_clock_and_fresh_entropy(rig):
    before = time.time()
    journals = [journal(rig, rig.start()) for _ in range(2)]

    for entries in journals:
        assert [entry["request"] for entry in entries] == ["PUT /serial", "PUT /snapshot/load", "Setup"]
        assert entries[0]["body"]["rate_limiter"]["size"] > 0
        assert before <= entries[-1]["clock"] <= time.time()
    first, second = (bytes.fromhex(entries[-1]["entropy"]) for entries in journals)
    assert first != second
    assert len(first) == 32


@only(STAND_IN)
def test_every_drive_and_the_network_have_rate_limiters(rig):
    devices = json.loads((rig.host.path(rig.source) / "state").read_bytes()[:-4])

    limiters = [value for device in devices.values() for name, value in device.items() if "rate_limiter" in name]
    assert [set(limiter) for limiter in limiters] == [{"bandwidth", "ops"}] * 5
    assert devices["/drives/root"]["rate_limiter"]["ops"]["size"] <= 6000 / 3, "of the fleet's volume"
    assert devices["/drives/root"]["cache_type"] == "Writeback"
    assert devices["/balloon"]["free_page_reporting"]


@only(STAND_IN)
@pytest.mark.parametrize("is_early_build", [True, False])
def test_discard_and_an_unsynced_save_are_used_only_if_firecracker_has_them(rig, is_early_build):
    marker = rig.host.machine.firecracker_dir / firecracker_stand_in.EARLY_BUILD
    if is_early_build:
        marker.touch()
        rig.open_driver()
    try:
        workspace = rig.start(rig.host.snapshot_of(IMAGE), restored=False)
        rig.capture(workspace)
        bodies = {entry["request"]: entry.get("body") for entry in journal(rig, workspace)}
    finally:
        if is_early_build:
            marker.unlink()
            rig.open_driver()

    options = bodies["PUT /drives/root"].get("discard"), bodies["PUT /snapshot/create"].get("sync_snapshot_files")
    assert options == ((None, None) if is_early_build else (True, False))


@only(STAND_IN)
def test_a_capture_hashes_nothing_and_its_snapshot_is_usable_before_it_is_sealed(rig):
    def capture(workspace):
        rig.driver.capture(workspace, folder := rig.host.new_folder(), memory=True, resume=True)
        return folder

    first = capture(rig.start())
    rig.open_driver()  # which no longer knows that this host made it
    second = capture(rig.start(first))
    pending = [set(read_manifest(rig.host.path(each)).files["memory"].pending) for each in (first, second)]
    assert set() < pending[0] <= pending[1]

    rig.driver.seal(second)

    folder = rig.host.path(second)
    assert read_manifest(folder).files == {name: hash_file(folder / name) for name in HASHED_FILES}


@only(REAL)
def test_memory_that_a_guest_frees_goes_back_to_the_host_and_its_cache_is_not_saved(rig):
    def held():
        statuses = "".join(Path(f"/proc/{pid}/status").read_text() for pid in rig.processes(workspace))
        return sum(map(int, re.findall(r"RssAnon:\s+(\d+)", statuses))) * 1024

    workspace, marker = rig.start(), uuid.uuid4().hex
    rig.output(workspace, "fallocate -l 80M /dev/shm/file")
    full = held()
    rig.output(workspace, "rm /dev/shm/file")
    wait_with_backoff(lambda: held() < full - 40 * MIB, "the balloon's giving memory back")

    written = rig.output(workspace, f"yes {marker} | head -c 80M >file; cksum file")
    rig.driver.shrink(workspace, memory=True)
    snapshot = rig.capture(workspace, resume=False)
    rig.driver.stop(workspace)

    with (rig.host.path(snapshot) / "memory").open("rb") as memory:
        cached = sum(marker.encode() in page[:70] for page in iter(lambda: memory.read(4096), b"")) * 4096
    print(f"{cached // MIB} of the file's 80 MiB were saved as memory")
    assert cached < 48 * MIB
    assert rig.output(rig.start(snapshot), "cksum file") == written


@only(STAND_IN, REAL)
def test_memory_that_was_damaged_since_its_last_use_is_refused_and_the_disk_boots(rig):
    snapshot = rig.copy_of_source()
    rig.driver.stop(rig.start(snapshot))
    overwrite(rig.host.path(snapshot) / "memory", 2**26)

    booted = rig.start(snapshot, restored=False)

    assert rig.output(booted, "hostname") == booted
    rig.assert_has_only(booted)


@only(STAND_IN)
def test_good_memory_is_left_unused_on_request(rig):
    assert rig.driver.start("rebooted", IMAGE, None, rig.source, memory=False) is False
    assert "PUT /actions" in [entry["request"] for entry in journal(rig, "rebooted")]


@only(STAND_IN)
def test_memory_from_another_kind_of_host_is_refused_and_the_disk_boots(rig):
    snapshot = rig.copy_of_source()
    manifest = rig.host.path(snapshot) / MANIFEST
    ours = json.loads(manifest.read_text())
    manifest.write_text(json.dumps({**ours, "fingerprint": {**ours["fingerprint"], "cpu": "another"}}))

    booted = rig.start(snapshot, restored=False)

    assert rig.output(rig.start(rig.capture(booted)), "echo restored") == "restored"


@only(STAND_IN, REAL)
def test_the_disk_boots_if_firecracker_itself_refuses_the_snapshot(rig):
    snapshot = rig.copy_of_source()
    rig.driver.stop(rig.start(snapshot))
    state = rig.host.path(snapshot) / "state"
    verified = state.stat()
    overwrite(state, 100)
    os.utime(state, ns=(verified.st_atime_ns, verified.st_mtime_ns))

    booted = rig.start(snapshot, restored=False)

    assert rig.output(booted, "hostname") == booted
    rig.assert_has_only(booted)


@pytest.mark.slow
def test_a_host_that_cannot_run_a_vm_says_why(tmp_path):
    with isolated_host(firecracker_dir=tmp_path) as host:
        driver = host.driver("firecracker")
        with pytest.raises(DriverError, match="has no program named firecracker"):
            driver.open()

        shutil.copy("/bin/true", tmp_path / "firecracker")
        (tmp_path / "jailer").write_text("#!/bin/sh\nprintf 'Error creating KVM object \\033[2J'; exit 1\n")
        (tmp_path / "jailer").chmod(0o755)
        with pytest.raises(DriverError, match=r"(?s)(KVM is not usable|no /dev/kvm).*creating KVM object \?\[2J"):
            driver.open()
        assert os.listdir(host.machine.run_dir / "cells") == []


@pytest.mark.slow
def test_a_host_whose_firecracker_allows_every_system_call_says_so(tmp_path):
    (firecracker_stand_in.install(tmp_path, []) / firecracker_stand_in.DEBUG_BUILD).touch()
    with isolated_host(firecracker_dir=tmp_path) as host, pytest.raises(DriverError, match="no seccomp filter"):
        host.driver("firecracker").open()


@only(STAND_IN, REAL)
def test_the_host_follows_no_link_that_a_vmm_leaves_in_its_jail(rig):
    workspace, neighbour = rig.start(), rig.start()
    api = jail(rig, workspace) / "run/firecracker.socket"
    api.unlink()
    api.symlink_to("/" / (jail(rig, neighbour) / "run/firecracker.socket").relative_to(rig.host.path("/")))

    rig.capture(workspace, resume=False)

    assert rig.output(neighbour, "echo awake", timeout=60) == "awake"


@only(REAL)
def test_memory_on_both_sides_of_the_gap_below_4_gib_survives_successive_snapshots(rig):
    """On x86, memory past 3 GiB is a second region. The guest fills that first, so it is smaller than the file."""
    large = IMAGE.model_copy(update={"resources": Resources(cpus=1, memory=3 * GIB + 256 * MIB, disk=GIB)})
    workspace = rig.start(rig.capture(rig.start(), memory=False), restored=False, image=large)
    rig.output(workspace, "fallocate -l 400M /dev/shm/file")
    for number in range(3):
        marker = uuid.uuid4().hex
        write = f"yes {marker} | dd of=/dev/shm/file bs=1M seek=$at count=1 iflag=fullblock conv=notrunc status=none"
        expected = rig.output(workspace, f"for at in $(seq {number} 20 399); do {write}; done; cksum /dev/shm/file")
        snapshot = rig.capture(workspace)
        if number:  # the second snapshot is a diff from the same machine, and the third from a restored one
            rig.driver.stop(workspace)
            workspace = rig.start(snapshot, image=large)
            assert rig.output(workspace, "cksum /dev/shm/file") == expected

        path, page = rig.host.path(snapshot) / "memory", f"{marker}\n".encode() * 100
        below = [(start, min(end, 3 * GIB)) for start, end in unshared(path, None) if start < 3 * GIB]
        with path.open("rb") as file, mmap(file.fileno(), 0, prot=PROT_READ) as memory:
            assert any(memory.find(page, *span) >= 0 for span in below), "nothing was written below the gap"
            assert memory.find(page, 3 * GIB) >= 0, "nothing was written above the gap"


@only(REAL)
def test_two_clones_have_the_right_clock_and_different_random_bytes(rig):
    made = (rig.host.path(rig.source) / "state").stat().st_mtime
    wait_with_backoff(lambda: time.time() > made + 60)
    randomness = set()

    for _ in range(2):
        before = time.time()
        workspace = rig.start()
        clock, random = rig.output(workspace, "echo $EPOCHREALTIME; od -An -N16 -tx1 /dev/urandom").splitlines()
        assert before <= float(clock) <= time.time() + 1
        randomness.add(random)

    assert len(randomness) == 2


@only(REAL)
def test_the_vmm_is_jailed(rig):
    workspace = rig.start()
    (pid,) = [pid for pid in rig.processes(workspace) if Path(f"/proc/{pid}/comm").read_text() == "firecracker\n"]
    status = dict(line.split(":\t") for line in Path(f"/proc/{pid}/status").read_text().splitlines())

    assert status["Uid"].split() == [str(jail(rig, workspace).stat().st_uid)] * 4
    assert (status["Seccomp"], int(status["CapEff"], 16), status["NSpid"].split()[-1]) == ("2", 0, "1")
    assert is_confined(pid)
    assert Path(f"/proc/{pid}/root").samefile(jail(rig, workspace))
    assert not Path(f"/proc/{pid}/ns/net").samefile(rig.host.network_namespace)


@only(REAL)
def test_the_guest_has_debians_kernel_and_loads_its_modules_on_demand(rig):
    workspace = rig.start()

    assert "cloud" in rig.output(workspace, "uname -r")
    overlay = "cd /tmp; mkdir a b c; mount -t overlay -o lowerdir=a:b overlay c && grep -c ^overlay /proc/modules"
    assert rig.output(workspace, overlay, user="root") == "1"


@only(REAL)
def test_a_flood_on_the_serial_port_is_bounded_and_a_panic_is_reported(rig):
    workspace = rig.start()
    began = time.monotonic()
    rig.output(workspace, "head -c 70000 /dev/zero | tr '\\0' x >/dev/console", user="root")
    pipe = rig.host.machine.run_dir / "cells" / rig.slot_dir(workspace).name / "console"
    with open(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK), "rb", buffering=0) as console:
        assert 30000 < console.read(2**20).count(b"x") <= 32768 + 1024 * (time.monotonic() - began + 1)
    assert rig.driver.reap() == {}

    rig.output(workspace, "(sleep 10; echo c >/proc/sysrq-trigger) >/dev/null 2>&1 &", user="root")

    reason = wait_with_backoff(rig.driver.reap)[workspace]
    assert reason.startswith("its machine stopped; its last output")
    assert "Kernel panic" in reason
    assert len(reason) < KEPT_BYTES + 100
