"""What the host measures of a machine, and how it freezes one under pressure."""

import os
import shutil
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from types import SimpleNamespace

import pytest

from sandyard.guest import client
from sandyard.guest.protocol import AgentError
from sandyard.host import capacity
from sandyard.host.drivers.linux import cgroups
from sandyard.host.overcommit.pressure import Limits, PressureGuard
from sandyard.spec.units import GIB, MIB
from tests.support.host.driver_rig import CONTAINER, IMAGE, REAL, only
from tests.support.host.machine import base_image
from tests.support.waiting import eventually


def control(rig, name, *arguments):
    return rig.driver.call(f"control.{name}", *arguments)


@only(CONTAINER, REAL)
def test_memory_disk_and_cpu_are_measured_from_outside(rig):
    name = rig.start()
    before, disk_before = control(rig, "usage")[name], control(rig, "own_disk", name)
    rig.output(name, "head -c 32M /dev/urandom > /dev/shm/held; head -c 16M /dev/urandom > file; sync file")
    after = control(rig, "usage")[name]
    assert 28 * MIB < after.memory - before.memory < 100 * MIB
    assert 16 * MIB <= control(rig, "own_disk", name) - disk_before < 32 * MIB
    assert after.cpu_seconds > before.cpu_seconds
    assert control(rig, "total_memory").held > 28 * MIB
    assert not control(rig, "has_commands", name)
    assert not control(rig, "network_use")[name].is_connected


def test_a_held_machine_stands_still_until_it_is_released_or_captured(rig):
    name = rig.start()
    rig.output(name, "echo kept > file")
    for end_hold in (lambda: control(rig, "release", name), lambda: rig.capture(name)):
        control(rig, "hold", name)
        time.sleep(0.1)
        assert control(rig, "held") == {name}
        with pytest.raises(AgentError):
            client.ping(rig.host.agent_socket(name), 0.3)
        end_hold()
        assert (control(rig, "held"), rig.output(name, "cat file")) == (set(), "kept")
    control(rig, "hold", name)
    rig.driver.stop(name)
    assert not rig.driver.workspaces()


@only(CONTAINER)
@pytest.mark.parametrize("command", ["nohup sleep 100 >/dev/null 2>&1 &", "echo 1 > /dev/shm/file"])
def test_a_container_is_bare_only_if_a_boot_would_bring_everything_back(rig, command):
    name = rig.start()
    rig.output(name, "echo 1 > file; echo 1 > /tmp/file")
    assert control(rig, "is_bare", name)
    rig.output(name, command)
    assert not control(rig, "is_bare", name)


@only(REAL)
def test_the_kernel_throttles_a_microvm_that_outgrows_the_host_and_kills_nothing(rig):
    assert cgroups.version() == 2
    name = rig.start()
    limit = control(rig, "total_memory").held + 16 * MIB
    control(rig, "throttle_above", limit)
    try:
        fill = "nohup sh -c 'sleep 1; head -c 100M /dev/zero > /dev/shm/held; touch done' >/dev/null 2>&1 &"
        rig.output(name, fill)
        time.sleep(30)
        assert limit - 8 * MIB < control(rig, "total_memory").held < limit + 32 * MIB
    finally:
        control(rig, "throttle_above", None)
    assert rig.output(name, "until [ -e done ]; do sleep 1; done; stat -c %s /dev/shm/held") == str(100 * MIB)


@only(REAL)
def test_an_idle_microvm_of_2_gib_holds_little_of_it(rig):
    """At 160 MiB or less, a host holds five times as many as its memory divided by 2 GiB."""
    image = base_image(resources={"cpus": 1, "memory": "2GiB", "disk": "1GiB"})
    booted = rig.start(rig.host.snapshot_of(image), restored=False, image=image)
    restored = rig.start(rig.capture(booted), image=image)
    rig.output(restored, "true")
    time.sleep(20)
    held = {name: each.memory / MIB for name, each in control(rig, "usage").items()}
    print(f"\nAn idle 2 GiB microVM holds {held[restored]:.0f} MiB restored, and {held[booted]:.0f} MiB booted")
    assert held[restored] <= 160


class RemoteControl:
    def __init__(self, rig):
        self._rig = rig

    def __getattr__(self, name):
        return partial(control, self._rig, name)


@only(CONTAINER)
def test_writers_are_frozen_before_they_fill_the_volume_and_go_on_once_there_is_room(rig, monkeypatch):
    """Four write 160 MiB each to a volume that has 512 MiB free, and that the guard takes for one of 2 GiB."""
    volume, names = rig.host.path(rig.host.machine.data_dir), [rig.start() for _ in range(4)]
    monkeypatch.setattr(capacity, "volume_bytes", lambda _: 2 * GIB)
    guard = PressureGuard(SimpleNamespace(control=RemoteControl(rig), fingerprint=None), volume)
    guard.limits = Limits(has_disk=True)
    write = "for _ in $(seq 40); do head -c 4M /dev/zero; sleep 0.02; done > file && sync file && stat -c %s file"

    with ThreadPoolExecutor(4) as threads:
        with tempfile.TemporaryFile(dir=volume) as filler:
            os.posix_fallocate(filler.fileno(), 0, shutil.disk_usage(volume).free - 512 * MIB)
            writers = [threads.submit(rig.output, name, write) for name in names]
            eventually(lambda: guard.check() or control(rig, "held") == set(names), interval=0.1)
            rig.host.run("sh", "-c", f"sync -f {rig.host.machine.run_dir}/cells/*/root")
            assert shutil.disk_usage(volume).free > 64 * MIB
            assert not all(writer.done() for writer in writers)
        eventually(lambda: guard.check() or guard.pressure is None, interval=0.1)
        assert [writer.result() for writer in writers] == [str(160 * MIB)] * 4


@only(CONTAINER)
def test_containers_that_together_want_more_memory_than_there_is_finish_in_turn(rig):
    """Five each hold 150 MiB in `tail`, and the kernel would kill one at 640 MiB in all."""
    names, parent = [rig.start() for _ in range(5)], cgroups.Cgroup(rig.host.machine.cgroup)
    guard = PressureGuard(SimpleNamespace(control=RemoteControl(rig), fingerprint=None), rig.host.folder)
    guard.limits, were_held = Limits(memory=576 * MIB, largest=IMAGE.resources.memory), set()
    grow = "for _ in $(seq 30); do head -c 5M /dev/zero; sleep 0.04; done | tail -c 1G | (sleep 0.3; wc -c)"

    def have_finished():
        guard.check()
        were_held.update(control(rig, "held"))
        return all(grower.done() for grower in growers)

    parent.limit_memory(640 * MIB)
    with ThreadPoolExecutor(5) as threads:
        growers = [threads.submit(rig.output, name, grow) for name in names]
        try:
            eventually(have_finished, interval=0.1)
        finally:
            parent.limit_memory(2**63 - 1)
            guard.limits = Limits()
            guard.check()
    assert [grower.result() for grower in growers] == [str(150 * MIB)] * 5
    assert len(were_held) >= 2
