"""Sleep and overcommit on real containers. Memory is bounded by the host's own cgroup, and disk by a filler file."""

import os
import shutil
import tempfile
from concurrent.futures import ThreadPoolExecutor

import pytest
from e2b import Sandbox

from sandyard.host.overcommit.pressure import DISK_KEPT_FREE, DISK_SHORT_BY
from sandyard.spec.units import GIB, MIB
from tests.support.stack.bounded_memory import bounded_memory
from tests.support.waiting import eventually

# Each writes a file, and then holds 320 MiB in `tail`, which prints nothing until it has them all.
GROW = """
head -c 24M /dev/zero | tr '\\0' x > file
for _ in $(seq 20); do head -c 16M /dev/zero; sleep 0.03; done | tail -c 1G | wc -c
"""


def run_in_all(boxes, command):
    with ThreadPoolExecutor(len(boxes)) as threads:
        return list(threads.map(lambda box: box.commands.run(command, timeout=600).stdout.strip(), boxes))


def test_an_idle_container_sleeps_unnoticed_unless_that_would_end_a_process(platform, shared_fleet):
    idle, serving = Sandbox.create(timeout=600, envs={"A": "b"}), Sandbox.create(timeout=600)
    idle.files.write("note", "kept")
    serving.commands.run("nohup sleep 600 >/dev/null 2>&1 &")
    before = idle.get_info()
    shared_fleet.change(idle_pause_seconds=6)  # after its first metrics
    eventually(lambda: shared_fleet.record(idle).is_released)
    shared_fleet.change(idle_pause_seconds=0)

    assert idle.is_running()
    assert idle.get_info() == before
    assert idle.get_metrics()
    assert shared_fleet.record(idle).state == "paused", "none of those wakes it"
    assert idle.commands.run("cat note; echo $A").stdout == "keptb\n"
    assert idle.get_info() == before
    assert (shared_fleet.record(serving).state, shared_fleet.record(serving).generation) == ("running", 0)
    shared_fleet.kill_all()


@pytest.mark.platform
def test_workspaces_that_all_grow_at_once_lose_nothing(platform, shared_fleet):
    """Seven want more memory than their host's 2 GiB, and write past the point at which it is short of disk."""
    shared_fleet.kill_all()
    shared_fleet.change(overcommit=8, warm=7, min_hosts=1, max_hosts=1)
    shared_fleet.settle()
    [host] = shared_fleet.hosts
    boxes = [Sandbox.create(timeout=900) for _ in range(7)]  # first, as so small a host would not admit them all
    with bounded_memory(platform, host, 2 * GIB), tempfile.TemporaryFile(dir=host.data_dir) as filler:
        volume = shutil.disk_usage(host.data_dir)
        left = int((DISK_KEPT_FREE + DISK_SHORT_BY) * volume.total) + 64 * MIB
        os.posix_fallocate(filler.fileno(), 0, volume.free - left)
        assert run_in_all(boxes, GROW) == [str(320 * MIB)] * 7
        assert host.record.is_under_pressure
    eventually(lambda: not host.record.not_admitting)
    assert run_in_all(boxes, "tr -cd x < file | wc -c") == [str(24 * MIB)] * 7
    assert not any(shared_fleet.record(box).restart or shared_fleet.record(box).rollback for box in boxes)
    shared_fleet.kill_all()
