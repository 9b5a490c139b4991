"""Workspaces that start before their snapshot's download has ended, with the real FUSE server and fetchers."""

import hashlib
import os
import random
import shlex
import signal
import subprocess
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import partial
from mmap import PROT_READ, mmap
from pathlib import Path
from typing import NamedTuple

import pytest

from sandyard.base_files.agent_drive import MOUNT_POINT, python_command
from sandyard.host.drivers.base import ROOT_DRIVE, DriverError
from sandyard.host.snapshot_cache import SnapshotCorruptError
from sandyard.host.snapshot_cache.files import merged, unshared
from sandyard.spec.image.model import ImageSpec
from sandyard.spec.runtime.snapshots import MANIFESTS_PREFIX, PACKS_PREFIX
from sandyard.spec.units import GIB
from sandyard.store.snapshots.format import Contents, parse_manifest
from tests.support.host.driver_rig import CONTAINER, REAL, STAND_IN
from tests.support.host.folder_store import FolderStore
from tests.support.host.on_demand_lab import Lab, lab_on
from tests.support.host.snapshots import noise
from tests.support.waiting import wait_with_backoff

IMAGE = "images/app/1"
DATABASE = shlex.join([*python_command(MOUNT_POINT), "-c", Path(__file__).with_name("database.py").read_text()])
SHIPPED = noise(2048)  # the image's one large file
FILE = "/var/tmp/noise"
MAKE_FILE = f"head -c 12000000 /dev/urandom >{FILE}; sync; sha256sum <{FILE}"
HASH_FILE = f"sha256sum <{FILE}"


class Hosts(NamedTuple):
    kind: str
    store: FolderStore
    here: Lab  # has the image
    there: Lab
    spec: ImageSpec

    def start(self, lab, snapshot_id):
        workspace_id = uuid.uuid4().hex[:12]
        was_restored = lab.call("starter.start", workspace_id, self.spec, snapshot_id)
        assert was_restored == (self.kind != "container")
        return workspace_id

    def pause(self, lab, workspace_id, like=()):
        lab.call("pause", workspace_id, checkpoint := f"checkpoints/{uuid.uuid4().hex}", IMAGE, like)
        return checkpoint

    def paused_with_file(self):
        """A checkpoint that only `here` has, and the hash of its FILE."""
        workspace = self.start(self.here, IMAGE)
        digest = self.here.output(workspace, MAKE_FILE)
        return self.pause(self.here, workspace), digest

    def contents(self, snapshot_id):
        manifest = parse_manifest(self.store.path(f"{MANIFESTS_PREFIX}{snapshot_id}.json").read_bytes(), snapshot_id)
        return Contents(manifest, self.store.path(PACKS_PREFIX + manifest.index).read_bytes())


def tiny_disk(host, tree):
    """A snapshot with little but SHIPPED, so that it moves quickly. Its programs are the agent drive's."""
    for name in (".sandyard", "bin", "dev", "etc", "media", "proc", "root", "run", "sys", "tmp", "var/tmp"):
        (tree / name).mkdir(parents=True)
    for name in ("cat", "head", "mkdir", "seq", "setsid", "sh", "sha256sum", "sleep", "sync", "tee"):
        (tree / "bin" / name).symlink_to(MOUNT_POINT / "bin/busybox")
    (tree / "bin/bash").write_text("#!/bin/sh\n")  # for the login shell of a start that is recorded
    (tree / "bin/bash").chmod(0o755)
    (tree / "etc/passwd").write_text("root:x:0:0:root:/root:/bin/sh\n")
    (tree / "etc/group").write_text("root:x:0:\n")
    (tree / "shipped").write_bytes(SHIPPED)
    folder = host.new_folder()
    subprocess.run(["mkfs.ext4", "-q", "-b4096", "-d", tree, host.path(folder) / ROOT_DRIVE, "1G"], check=True)
    return folder


@pytest.fixture(scope="module")
def hosts(request, tmp_path_factory):
    kind, store = request.param, FolderStore(tmp_path_factory.mktemp("bucket"))
    # On x86, memory past 3 GiB is a second region. The guest fills that first, and the held memory is larger.
    spec = ImageSpec(
        user="root", resources={"cpus": 1, "memory": "3200MiB" if kind == "firecracker" else "256MiB", "disk": "1GiB"}
    )
    with ExitStack() as stack:
        here, there = (stack.enter_context(lab_on(store, kind, tmp_path_factory.mktemp("programs"))) for _ in range(2))
        here.call("driver.start", "first", spec, None, tiny_disk(here.host, tmp_path_factory.mktemp("tree")))
        here.call("pause", "first", IMAGE, None)
        if kind != "container":  # as when an image's memory is saved
            here.call("starter.start", "trial", spec, IMAGE, record=True)
            wait_with_backoff(lambda: any(store.path(PACKS_PREFIX).glob("*/working-set")), "the image's working set")
            here.call("driver.stop", "trial")
        yield Hosts(kind, store, here, there, spec)


@pytest.fixture(autouse=True)
def leave_nothing(hosts):
    yield
    for lab in (hosts.here, hosts.there):
        lab.signal("bulk", signal.SIGCONT)
        for workspace_id in lab.call("driver.workspaces") | lab.call("driver.stopped").keys():
            lab.call("driver.stop", workspace_id)
        assert not lab.pids("server")
        assert "fuse" not in lab.host.run("sh", "-c", f"grep {lab.host.folder} /proc/self/mounts")


def on(*kinds):
    return pytest.mark.parametrize("hosts", kinds, indirect=True)


@contextmanager
def killing(lab, role, moments):
    """Kill a fetcher once for each moment: that many seconds into the block, or after the last was replaced."""

    def kill():
        socket = lab.host.machine.run_dir / "fetchers" / role
        for seconds in moments:
            time.sleep(seconds)
            before = socket.stat().st_ctime_ns
            lab.signal(role, signal.SIGKILL)
            wait_with_backoff(lambda before=before: socket.exists() and socket.stat().st_ctime_ns != before)

    with ThreadPoolExecutor(1) as pool:
        killer = pool.submit(kill)
        yield
        killer.result()


def check_database(lab, workspace):
    rows, memory = lab.output(workspace, f"{DATABASE} check").split()
    return int(rows), memory


@on(CONTAINER, STAND_IN, REAL)
@pytest.mark.timeout(3000)
def test_memory_and_a_database_survive_two_moves_and_killed_fetchers(hosts):
    here, there, is_real = hosts.here, hosts.there, hosts.kind == "firecracker"
    chance = random.Random(os.environ.get("SANDYARD_TEST_SEED", "0"))
    moment = partial(chance.uniform, 0, 10 if is_real else 0.3)
    run = f"mkdir -p /dev/shm; setsid {DATABASE} run {160 if is_real else 1} >/tmp/log 2>&1 &"
    run += " until [ -e /dev/shm/pid ]; do sleep 0.1; done"
    workspace = hosts.start(here, IMAGE)
    digest = here.output(workspace, MAKE_FILE)
    here.output(workspace, run)
    rows, memory = check_database(here, workspace)
    first = hosts.pause(here, workspace)

    there.hold_bulk_download()
    with killing(there, "urgent", [moment()]):
        workspace = hosts.start(there, first)
    with killing(there, "urgent", [moment()]):
        if not is_real:  # only a real microVM keeps its processes
            there.output(workspace, run)
        more_rows, memory_there = check_database(there, workspace)
    assert (more_rows > rows, memory_there) == (True, memory)
    note = there.output(workspace, "head -c 1000000 /dev/urandom | tee /var/tmp/note | sha256sum")
    assert there.output(workspace, "head -c 999999 /shipped | sha256sum")[:64] == sha256(SHIPPED[:999999])
    assert there.call("cache.has", first) is there.call("cache.has", IMAGE) is False

    with ThreadPoolExecutor(1) as pool:
        pausing = pool.submit(hosts.pause, there, workspace, [first])
        with killing(there, "bulk", [moment(), moment() / 3]):
            second = pausing.result()

    workspace = hosts.start(here, second)
    last_rows, last_memory = check_database(here, workspace)
    assert last_rows > more_rows
    assert last_memory == (memory if is_real else "none")
    assert here.output(workspace, f"{HASH_FILE}; sha256sum </var/tmp/note").split("\n") == [digest, note]
    for sender, receiver, snapshot in ((here, there, first), (there, here, second)):
        ours, theirs = (lab.host.path(lab.call("download", snapshot)) for lab in (sender, receiver))
        assert_same_files(ours, theirs)
    assert here.output(workspace, "sha256sum /shipped")[:64] == sha256(SHIPPED)
    if is_real:
        path, held = theirs / "memory", b"held by a process, at 0"
        below = [(start, min(end, 3 * GIB)) for start, end in unshared(path, None) if start < 3 * GIB]
        with path.open("rb") as file, mmap(file.fileno(), 0, prot=PROT_READ) as saved:
            assert any(saved.find(held, *span) >= 0 for span in below), "nothing was held below the gap"
            assert saved.find(held, 3 * GIB) >= 0, "nothing was held above the gap"


def sha256(content):
    return hashlib.sha256(content).hexdigest()


def assert_same_files(ours, theirs):
    assert {file.name: file.stat().st_size for file in ours.iterdir()} == {
        file.name: file.stat().st_size for file in theirs.iterdir()
    }
    for file in ours.iterdir():
        with file.open("rb") as one, (theirs / file.name).open("rb") as other:
            for start, end in merged(sorted(unshared(file, None) + unshared(theirs / file.name, None))):
                one.seek(start), other.seek(start)
                for at in range(start, end, 2**22):
                    is_same = one.read(min(2**22, end - at)) == other.read(min(2**22, end - at))
                    assert is_same, f"{file.name} differs after {at}"


@on(CONTAINER)
def test_the_working_set_comes_first_and_is_handed_on(hosts):
    there, store = hosts.there, hosts.store
    checkpoint, _ = hosts.paused_with_file()
    recorded = store.path(PACKS_PREFIX + hosts.contents(checkpoint).manifest.working_sets.recorded)
    there.hold_bulk_download()
    workspace = hosts.start(there, checkpoint)
    there.output(workspace, f"head -c 4000000 {FILE} >/dev/null")
    wait_with_backoff(recorded.exists, "the recording of its working set")
    there.call("driver.stop", workspace)
    there.signal("bulk", signal.SIGCONT)
    there.call("download", checkpoint)
    there.call("cache.discard", checkpoint)
    there.hold_bulk_download()

    before = store.bytes_sent
    workspace = hosts.start(there, checkpoint)
    wait_with_backoff(lambda: store.bytes_sent - before > 3 * 2**20, "the arrival of what has not been read yet")
    assert store.bytes_sent - before < hosts.contents(checkpoint).manifest.stored_bytes * 0.75

    there.signal("bulk", signal.SIGCONT)
    following = hosts.contents(hosts.pause(there, workspace, [checkpoint])).manifest
    assert store.path(PACKS_PREFIX + following.working_sets.inherited).read_bytes() == recorded.read_bytes()


@on(CONTAINER)
@pytest.mark.parametrize("damage", ["corrupt", "missing"])
def test_a_damaged_chunk_is_never_served(hosts, damage):
    there = hosts.there
    checkpoint, digest = hosts.paused_with_file()
    contents = hosts.contents(checkpoint)
    chunks = [extent.chunk for extent in contents.extents()[ROOT_DRIVE] if extent.chunk]
    # Only the file's random bytes do not compress, and the second pack has nothing else.
    chunk = max((chunk for chunk in chunks if chunk.pack.endswith("/1")), key=lambda chunk: chunk.stored)
    pack = hosts.store.path(PACKS_PREFIX + chunk.pack)
    good, at = pack.read_bytes(), chunk.position + chunk.stored // 2
    pack.unlink()
    if damage == "corrupt":
        pack.write_bytes(good[:at] + bytes([good[at] ^ 1]) + good[at + 1 :])

    workspace = hosts.start(there, checkpoint)
    assert b"Input/output error" in there.shell(workspace, HASH_FILE).stderr
    with pytest.raises(DriverError, match="cannot be downloaded"):
        hosts.pause(there, workspace)
    with pytest.raises(SnapshotCorruptError):
        there.call("download", checkpoint)
    with pytest.raises(SnapshotCorruptError):
        hosts.start(there, checkpoint)

    pack.write_bytes(good)
    assert there.output(workspace, HASH_FILE) == digest


@on(CONTAINER)
def test_a_guest_waits_out_a_stall_of_s3_and_a_restart_of_the_agent(hosts):
    there = hosts.there
    checkpoint, digest = hosts.paused_with_file()
    there.hold_bulk_download()
    workspace = hosts.start(there, checkpoint)
    there.call("set_watchdog_timeout", 0.5)
    with ThreadPoolExecutor(1) as pool:
        with hosts.store.stalled():
            reading = pool.submit(there.output, workspace, HASH_FILE)
            slot = there.host.agent_socket(workspace).parent.name
            waiting, began = there.host.machine.run_dir / "cells" / slot / "waiting", time.time()
            wait_with_backoff(lambda: waiting.stat().st_mtime > began + 0.5, "a wait for S3")
            socket = there.host.agent_socket(workspace)
            socket.rename(socket.with_name("hidden"))  # a microVM's agent is held up by such a read
            for _ in range(3):
                assert there.call("driver.reap") == {}
                time.sleep(0.4)
            socket.with_name("hidden").rename(socket)
            there.restart()
            assert not reading.done()
        assert reading.result() == digest
    wait_with_backoff(lambda: there.call("cache.evict", [IMAGE]) == [] and there.call("cache.has", checkpoint))


@on(CONTAINER)
@pytest.mark.parametrize("seed", [1, 2])
def test_no_commit_is_lost_with_the_fuse_server(hosts, seed):
    there = hosts.there
    checkpoint, digest = hosts.paused_with_file()
    there.hold_bulk_download()
    workspace = hosts.start(there, checkpoint)
    append = "cd /var/tmp; for n in $(seq 9999); do echo $n >$n && sync $n && sync . || break; echo $n; done"
    with ThreadPoolExecutor(1) as pool:
        writing = pool.submit(there.shell, workspace, append)
        wait_with_backoff(lambda: there.shell(workspace, "test -e /var/tmp/3").exit_code == 0)
        time.sleep(random.Random(seed).uniform(0, 0.3))
        there.signal("server", signal.SIGKILL)
        acknowledged = writing.result().stdout.decode().split()

    assert "served its disk" in wait_with_backoff(lambda: there.call("driver.reap"))[workspace]
    there.signal("bulk", signal.SIGCONT)
    there.call("starter.reboot", workspace, hosts.spec)
    assert there.output(workspace, f"cd /var/tmp; cat {' '.join(acknowledged)}").split() == acknowledged
    assert there.output(workspace, HASH_FILE) == digest
    assert not there.pids("server")


@on(STAND_IN)
def test_memory_that_does_not_restore_falls_back_to_booting_the_disk_on_demand(hosts):
    here, there = hosts.here, hosts.there
    checkpoint, digest = hosts.paused_with_file()
    folder = here.call("download", checkpoint)
    here.host.path(folder / "state").write_bytes(b"not a state")
    here.call("copy", folder, broken := f"{checkpoint}-broken", IMAGE)
    there.hold_bulk_download()
    assert not there.call("starter.start", "booted", hosts.spec, broken)
    assert there.pids("server")
    assert there.output("booted", HASH_FILE) == digest
