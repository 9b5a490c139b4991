"""The firecracker driver's restore and pause, beside Firecracker's bare load and bare diff snapshot."""

import itertools
import json
import os
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from unittest import mock

from sandyard.guest import client
from sandyard.guest.protocol import AgentError
from sandyard.host.drivers.firecracker import microvm
from sandyard.host.drivers.firecracker.driver import FirecrackerDriver
from sandyard.host.drivers.firecracker.jail import Jail
from sandyard.host.drivers.local_base_files import LocalBaseFiles
from sandyard.host.drivers.workspace_slots import REFILL_THREAD
from sandyard.spec.image.model import ImageSpec
from sandyard.spec.runtime.host import Machine
from tests.support.host.machine import base_image, debian_mirror, isolated_host

ROUNDS = 10
CHANGED_MIB = 16
SECONDS = 120
_RESULT = "result: "
_TAKING_TURNS = itertools.cycle([True, False])
# Each figure's title and baseline.
_ROWS = {
    "bare_reply": ("bare load, then one vsock reply", "bare_reply"),
    "driver_start": ("driver's start, with set-up", "bare_reply"),
    "bare_command": ("bare load and a first command", "bare_command"),
    "driver_command": ("driver's start and a first command", "bare_command"),
    "bare_diff": ("bare diff snapshot", "bare_diff"),
    "driver_pause": ("frozen for a pause, until it is saved", "bare_diff"),
    "driver_snapshot": ("frozen for a snapshot, until it thaws", "bare_diff"),
}


def run() -> dict[str, Any]:
    """Run the benchmark on this machine's KVM, or else in an emulated host, where only the ratios mean anything."""
    argv = [sys.executable, "-m", "tools.firecracker_suite", "--module", "benchmarks.restore"]
    figures: dict[str, Any] = {}
    with subprocess.Popen(argv, stdout=subprocess.PIPE, text=True) as suite:
        for line in suite.stdout or ():
            if line.startswith(_RESULT):
                figures = json.loads(line.removeprefix(_RESULT))
            else:
                print(line, end="", flush=True)
    if suite.returncode or not figures:
        raise SystemExit(f"The restore benchmark did not finish (status {suite.returncode}); the cause is above.")
    return figures


def time_bare(driver: FirecrackerDriver, image: ImageSpec, snapshot: Path) -> dict[str, float]:
    """Time a load and then a diff snapshot without the driver. The VMM and its files are ready beforehand."""
    with driver.slots.borrow() as slot:
        jail = Jail(slot, driver.machine.firecracker_dir)
        microvm.place_snapshot(jail, image.resources, snapshot)
        began = time.perf_counter()
        microvm.load(jail)
        client.wait_until_ready(slot.agent_socket, SECONDS, interval=0.002)
        replied = time.perf_counter()
        assert client.run(slot.agent_socket, ["true"], timeout=SECONDS).exit_code == 0
        ran = time.perf_counter()

        change_memory(slot.agent_socket)
        microvm.flush(jail)
        froze = time.perf_counter()
        microvm.pause(jail)
        jail.call("PUT", "/snapshot/create", {"snapshot_type": "Diff", "snapshot_path": "s", "mem_file_path": "m"})
        return {"bare_reply": replied - began, "bare_command": ran - began, "bare_diff": time.perf_counter() - froze}


def time_driver(driver: FirecrackerDriver, image: ImageSpec, snapshot: Path) -> dict[str, float]:
    """Time a start and a first command, then how long a snapshot and a pause each keep the guest frozen."""
    began = time.perf_counter()
    assert driver.start("measured", image, None, snapshot)
    started = time.perf_counter()
    assert client.run(driver.machine.agent_socket("measured"), ["true"], timeout=SECONDS).exit_code == 0
    seconds = {"driver_start": started - began, "driver_command": time.perf_counter() - began}

    wait_for_spare_slots()
    is_pause = next(_TAKING_TURNS)
    change_memory(driver.machine.agent_socket("measured"))
    with tempfile.TemporaryDirectory(dir=snapshot.parent) as folder, noting_calls() as calls:
        driver.capture("measured", Path(folder), memory=True, resume=not is_pause)
        ended = time.perf_counter() if is_pause else calls["Resumed"][1]
    driver.stop("measured")
    return seconds | {"driver_pause" if is_pause else "driver_snapshot": ended - calls["Paused"][0]}


def change_memory(agent_socket: Path) -> None:
    fill = ["fallocate", "-l", f"{CHANGED_MIB}M", "/dev/shm/changed"]
    assert client.run(agent_socket, fill, timeout=SECONDS).exit_code == 0


@contextmanager
def noting_calls() -> Iterator[dict[str, tuple[float, float]]]:
    """Yield when each request to change the microVM's state began and ended, by that state."""
    calls, call = {}, Jail.call

    def noted(jail: Jail, method: str, path: str, body: Mapping[str, Any], *more: float) -> None:
        began = time.perf_counter()
        call(jail, method, path, body, *more)
        calls[body.get("state", path)] = began, time.perf_counter()

    with mock.patch.object(Jail, "call", noted):
        yield calls


def wait_for_spare_slots() -> None:
    for thread in threading.enumerate():
        if thread.name == REFILL_THREAD:
            thread.join()


def make_snapshot(driver: FirecrackerDriver, image: ImageSpec, disk: Path) -> Path:
    snapshot = disk / "booted"
    snapshot.mkdir()
    driver.start("first", image, None, disk)
    client.run(driver.machine.agent_socket("first"), ["true"], timeout=SECONDS)
    driver.capture("first", snapshot, memory=True, resume=False)
    driver.seal(snapshot)
    driver.stop("first")
    return snapshot


def measure(machine: Machine, disk: Path) -> None:
    driver = FirecrackerDriver(machine, LocalBaseFiles("firecracker", machine))
    # Under emulation, guests with two CPUs crash now and then.
    image = base_image(resources=base_image().resources.model_copy(update={"cpus": 1}))
    driver.open()
    driver.prepare_guest(debian_mirror())
    snapshot = make_snapshot(driver, image, disk)
    samples: dict[str, list[float]] = {}
    for way in [time_bare, time_driver] * ROUNDS:
        wait_for_spare_slots()
        try:
            timed = way(driver, image, snapshot)
        except AgentError:
            driver.stop("measured")  # which logs a dead machine's last output
            raise
        for name, seconds in timed.items():
            samples.setdefault(name, []).append(seconds * 1000)
    p50 = {name: statistics.median(values) for name, values in samples.items()}
    for name, (title, baseline) in _ROWS.items():
        print(f"{title:<40}p50 {p50[name]:7.1f} ms {p50[name] / p50[baseline]:5.2f}x")
    figures = {f"{name}_p50_ms": round(value, 1) for name, value in p50.items()}
    ratios = {"ratio": "driver_command", "pause_ratio": "driver_pause", "snapshot_ratio": "driver_snapshot"}
    figures |= {ratio: round(p50[name] / p50[_ROWS[name][1]], 2) for ratio, name in ratios.items()}
    print(_RESULT + json.dumps(figures))


def main() -> None:
    """Run the measurement inside an isolated host, so that the driver's firewall rules and mounts stay there."""
    if sys.argv[1:]:
        measure(Machine.model_validate_json(sys.argv[1]), Path(sys.argv[2]))
        return
    with isolated_host(firecracker_dir=Path(os.environ["FIRECRACKER_DIR"])) as host:
        arguments = [host.machine.model_dump_json(), host.snapshot_of(base_image())]
        sys.exit(host.popen([sys.executable, "-m", "benchmarks.restore", *arguments]).wait())


if __name__ == "__main__":
    main()
