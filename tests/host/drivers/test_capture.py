"""Capturing a workspace, and starting others from what was captured."""

import os
import shutil

import pytest

from sandyard.guest import client
from sandyard.guest.protocol import AgentError
from sandyard.host.drivers.base import ROOT_DRIVE, DriverError
from sandyard.host.drivers.watchdog import SILENCE_TIMEOUT_SECONDS
from sandyard.host.snapshot_cache.files import unshared
from sandyard.spec.image.model import Resources
from sandyard.spec.units import GIB, MIB
from tests.support.host.driver_rig import CONTAINER, IMAGE, REAL, only
from tests.support.waiting import wait_with_backoff

# It holds a secret that is nowhere on the disk, and tells it to whoever reads the pipe.
REMEMBER = """
mkfifo /tmp/pipe
setsid bash -c 'secret=$SRANDOM$SRANDOM; while :; do echo $secret >/tmp/pipe; done' </dev/null >/dev/null 2>&1 &
"""
RECALL = "head -1 /tmp/pipe"


def test_forks_start_equal_and_then_diverge(rig):
    parent = rig.start()
    rig.output(parent, "echo before >file")
    snapshot = rig.capture(parent)
    rig.output(parent, "echo parent >>file")

    forks = [rig.start(snapshot) for _ in range(2)]
    shutil.rmtree(rig.host.path(snapshot))

    for name in forks:
        rig.output(name, "hostname >>file")
    assert [rig.output(name, "cat file").split() for name in forks] == [["before", name] for name in forks]
    assert rig.output(parent, "cat file").split() == ["before", "parent"]
    assert len({rig.output(name, "cat /etc/machine-id") for name in (parent, *forks)}) == 3


def test_nothing_is_lost_over_rounds_of_capture_and_start(rig):
    workspace = rig.start()
    for number in range(3):
        rig.output(workspace, f"echo {number} >>file")
        snapshot = rig.capture(workspace, resume=False)
        rig.driver.stop(workspace)
        workspace = rig.start(snapshot)

    assert rig.output(workspace, "cat file").split() == ["0", "1", "2"]
    rig.assert_has_only(workspace)


def test_the_disk_alone_holds_every_write(rig):
    workspace = rig.start()
    written = rig.output(workspace, "head -c 1M /dev/urandom >file; md5sum file")

    snapshot = rig.capture(workspace, memory=False)

    assert os.listdir(rig.host.path(snapshot)) == [ROOT_DRIVE]
    assert rig.output(rig.start(snapshot, restored=False), "md5sum file") == written


def test_a_new_filesystem_grows_to_the_size_asked_for_and_no_disk_shrinks(rig):
    larger = IMAGE.model_copy(update={"resources": Resources(cpus=1, memory=256 * MIB, disk=3 * GIB)})
    booted = rig.start(rig.host.snapshot_of(IMAGE), restored=False, image=larger)

    assert 2.8 * GIB < int(rig.output(booted, "df -B1 --output=size / | tail -1")) <= 3 * GIB
    with pytest.raises(DriverError, match=r"needs 3072 MiB, and its resources\.disk is 1024 MiB"):
        rig.start(rig.capture(booted, memory=False))


def test_a_snapshot_takes_space_only_for_what_changed(rig):
    workspace = rig.start()
    rig.output(workspace, "head -c 4M /dev/urandom >file")

    snapshot, source = rig.host.path(rig.capture(workspace)), rig.host.path(rig.source)

    changed = {file.name: sum(b - a for a, b in unshared(file, source / file.name)) for file in snapshot.iterdir()}
    assert 4 * MIB <= changed.pop(ROOT_DRIVE) < 16 * MIB
    assert sum(changed.values()) < 48 * MIB


def test_shrinking_keeps_every_file_and_never_fails(rig):
    workspace = rig.start()
    written = rig.output(workspace, "head -c 1M /dev/urandom >file; md5sum file")

    for name in (workspace, "unknown"):
        rig.driver.shrink(name, memory=True)
    snapshot = rig.capture(workspace, resume=False)
    rig.driver.shrink(workspace, memory=True)

    assert rig.output(rig.start(snapshot), "md5sum file") == written


@only(CONTAINER)
def test_a_deleted_file_is_left_out_of_a_snapshot_after_shrinking(rig):
    workspace = rig.start()
    rig.output(workspace, "head -c 32M /dev/urandom >file; sync; rm file")

    rig.driver.shrink(workspace, memory=False)

    sizes = [(rig.host.path(each) / ROOT_DRIVE).stat().st_blocks * 512 for each in (rig.source, rig.capture(workspace))]
    assert sizes[1] - sizes[0] < 8 * MIB


def test_a_frozen_workspace_stays_so_through_a_restart_and_is_not_taken_for_hung(rig):
    workspace = rig.start()
    rig.output(workspace, "echo kept >file")
    rig.capture(workspace, resume=False)
    rig.open_driver()

    with pytest.raises(AgentError):
        client.ping(rig.host.agent_socket(workspace), 1)
    rig.driver.call("watchdog.__setattr__", "timeout", 0)
    assert rig.driver.reap() == {}
    rig.driver.call("watchdog.__setattr__", "timeout", SILENCE_TIMEOUT_SECONDS)
    again = rig.capture(workspace, resume=False)
    rig.driver.thaw(workspace)
    assert rig.output(workspace, "cat file") == "kept"
    rig.driver.stop(workspace)
    assert rig.output(rig.start(again), "cat file") == "kept"


def test_a_capture_that_fails_or_is_cut_short_leaves_the_workspace_running(rig):
    workspace = rig.start()
    with pytest.raises(DriverError, match="No such file"):
        rig.driver.capture(workspace, rig.host.new_folder() / "missing", memory=True, resume=False)
    with pytest.raises(DriverError, match="not running"):
        rig.capture("unknown")
    rig.output(workspace, "echo later >file")

    snapshot = rig.capture(workspace, resume=False)
    marks = rig.host.machine.run_dir / "cells" / rig.slot_dir(workspace).name
    (marks / "frozen").rename(marks / "capturing")
    rig.open_driver()

    assert rig.output(workspace, "cat file") == rig.output(rig.start(snapshot), "cat file") == "later"


@only(REAL)
def test_a_process_in_memory_survives_pause_and_fork(rig):
    parent = rig.start()
    rig.output(parent, REMEMBER)
    secret = wait_with_backoff(lambda: rig.output(parent, RECALL))
    rig.capture(parent)

    fork = rig.start(rig.capture(parent))
    paused = rig.capture(fork, resume=False)
    rig.driver.stop(fork)

    assert [rig.output(name, RECALL) for name in (parent, rig.start(paused))] == [secret, secret]


@only(REAL)
def test_memory_can_be_added_to_a_pause_that_took_only_the_disk(rig):
    workspace = rig.start()
    rig.output(workspace, f"echo kept >file; {REMEMBER}")
    secret = wait_with_backoff(lambda: rig.output(workspace, RECALL))
    disk, whole = (rig.capture(workspace, memory=memory, resume=False) for memory in (False, True))
    rig.driver.stop(workspace)

    assert rig.output(rig.start(disk, restored=False), "cat file") == "kept"
    assert rig.output(rig.start(whole), RECALL) == secret


def test_only_a_driver_that_keeps_memory_has_a_fingerprint(rig):
    assert bool(rig.driver.fingerprint()) == rig.keeps_memory
