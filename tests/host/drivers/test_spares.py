"""A spare slot's container is started before its image is known, and then moves onto its disk."""

import os
import signal
import subprocess

from sandyard.host.drivers.base import ATTACHED_DRIVE, ROOT_DRIVE
from sandyard.host.drivers.linux.cgroups import Cgroup
from tests.support.host.driver_rig import CONTAINER, IMAGE, only
from tests.support.waiting import wait_with_backoff


def started_spares(rig):
    """Use up the spare slots that were made before the agent drive, and return the cgroups of the next ones."""
    rig.assert_has_only()
    for _ in range(len(rig.slots())):
        rig.driver.stop(rig.start())
    rig.assert_has_only()
    spares = [Cgroup(f"{rig.host.machine.cgroup}/{index}") for index in rig.slots()]
    cells = rig.host.machine.run_dir / "cells"
    wait_with_backoff(lambda: len([*cells.glob("*/bundle/empty/new")]) == len(spares))  # which the agent makes
    return spares


@only(CONTAINER)
def test_a_start_uses_a_container_that_was_waiting_and_replaces_one_that_has_died(rig):
    first, *others = started_spares(rig)
    waiting = first.processes().union(*(spare.processes() for spare in others))
    workspace = rig.start()
    assert rig.processes(workspace) & waiting
    for pid in waiting - rig.processes(workspace):
        os.kill(pid, signal.SIGKILL)
    wait_with_backoff(lambda: sum(spare.is_populated() for spare in (first, *others)) == 1)
    assert rig.output(rig.start(), "echo up") == "up"


@only(CONTAINER)
def test_a_workspace_sees_only_its_own_mounts_and_shares_none(rig):
    mounts = [line.split() for line in rig.output(rig.start(), "cat /proc/self/mountinfo").splitlines()]
    assert {"/" + fields[4].split("/")[1] for fields in mounts} == {"/", "/proc", "/dev", "/sys", "/.sandyard"}
    assert [fields[7] for fields in mounts if fields[4] == "/"] == ["ext4"]
    assert {fields[6] for fields in mounts} == {"-"}  # where a shared mount would name its peers


@only(CONTAINER)
def test_an_image_may_have_a_link_or_a_file_where_a_mount_goes(rig):
    snapshot = rig.capture(rig.start())
    drive = rig.host.path(snapshot) / ROOT_DRIVE
    subprocess.run(["e2fsck", "-fy", drive], capture_output=True)
    edits = "rmdir /proc\nsymlink /proc /etc\nrmdir /sys\nwrite /dev/null sys\nstat /proc\n"
    edited = subprocess.run(["debugfs", "-w", "-f", "-", drive], input=edits, text=True, capture_output=True)
    assert "Type: symlink" in edited.stdout
    workspace = rig.start(snapshot)
    assert rig.output(workspace, "test -e /etc/passwd -a -d /sys/kernel && cat /proc/1/comm") == "sandyard-init"


@only(CONTAINER)
def test_root_can_write_to_an_attached_file(rig):
    attached = rig.host.machine.data_dir / "attached-by-test"
    rig.host.path(attached).write_text("old")
    rig.driver.start("attaching", IMAGE, None, rig.source, True, None, attached)
    assert rig.output("attaching", f"cat {ATTACHED_DRIVE}; printf new >{ATTACHED_DRIVE}", user="root") == "old"
    assert rig.host.path(attached).read_text() == "new"
    rig.host.path(attached).unlink()
