"""A command's round trip beside `docker exec true`, and 1 GiB up and down beside a plain HTTP copy over loopback.

The SDK's calls also pass the embedded load balancer, which is one more Python process, and slower than AWS's.
"""

import os
import random
import tempfile
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import httpx
from e2b import Sandbox

from benchmarks.support.docker_baseline import IMAGE, docker_engine
from benchmarks.support.plain_http import CHUNK, plain_server
from benchmarks.support.processes import memory_mib, status_mib
from benchmarks.support.stack import deployed_stack, root_filesystem
from benchmarks.support.timing import interleaved_medians, seconds_for
from sandyard.spec.units import GIB, MIB
from tests.support.stack.local_host import workers_of

COMMAND_ROUNDS = 40
TRANSFER_ROUNDS = 3
SIZE = GIB
TARGETS = {"upload": 0.5, "download": 0.6}
_PEAK = "VmHWM"
_BLOCK = random.Random(0).randbytes(CHUNK)


def run() -> dict[str, Any]:
    stack = deployed_stack()
    with Sandbox.create(timeout=3600) as box:
        host = stack.store.workspaces.get(box.sandbox_id).host
        return time_commands(box) | time_transfers(box, stack.host_process(host, "gateway"))


def time_commands(box: Sandbox) -> dict[str, float]:
    with docker_engine(root_filesystem()) as docker:
        container = docker("run", "--detach", "--network", "none", IMAGE, "sleep", "3600")
        docker_exec = partial(docker, "exec", container, "true")
        seconds = _medians({"docker exec": docker_exec, "sandyard": partial(box.commands.run, "true")}, COMMAND_ROUNDS)
    print("A command's round trip (target: at most 0.5 of docker exec)")
    for name, taken in seconds.items():
        print(f"  {name:<14}{taken * 1000:8.1f} ms  {taken / seconds['docker exec']:.2f}")
    return {f"command ms, {name}": taken * 1000 for name, taken in seconds.items()}


def time_transfers(box: Sandbox, gateway_pid: int) -> dict[str, float]:
    figures = {}
    workers = {f"gateway worker {number}": pid for number, pid in enumerate(workers_of(gateway_pid), 1)}
    processes = {"client": os.getpid(), **workers}
    before = {name: _reset_peak_memory(pid) for name, pid in processes.items()}
    agent_before = _agent_peak_memory(box)
    with (
        tempfile.TemporaryDirectory() as scratch,
        plain_server(Path(scratch, "file")) as url,
        httpx.Client(trust_env=False, timeout=600) as http,
    ):
        for direction, plain, through_sdk in (("upload", _plain_put, _upload), ("download", _plain_get, _download)):
            rivals = {"plain HTTP": partial(plain, http, url), "sandyard": partial(through_sdk, box)}
            seconds = _medians(rivals, TRANSFER_ROUNDS)
            print(f"The {direction} of {SIZE // MIB} MiB (target: at least {TARGETS[direction]} of plain HTTP)")
            for name, taken in seconds.items():
                figures[f"{direction} MiB/s, {name}"] = speed = SIZE / MIB / taken
                print(f"  {name:<14}{speed:8.0f} MiB/s  {seconds['plain HTTP'] / taken:.2f}")
    added = {name: memory_mib(pid, _PEAK) - before[name] for name, pid in processes.items()}
    added["guest agent"] = _agent_peak_memory(box) - agent_before
    print("Added memory (target: under 100 MiB): " + ", ".join(f"{name} {mib:.0f} MiB" for name, mib in added.items()))
    return figures | {f"added MiB, {name}": mib for name, mib in added.items()}


def _medians(rivals: Mapping[str, Callable[[], object]], rounds: int) -> dict[str, float]:
    return interleaved_medians({name: partial(seconds_for, work) for name, work in rivals.items()}, rounds)


def _blocks() -> Iterator[bytes]:
    return (_BLOCK for _ in range(SIZE // CHUNK))


def _upload(box: Sandbox) -> None:
    box.files.write("large", _blocks())


def _download(box: Sandbox) -> None:
    with box.files.read("large", format="stream") as chunks:
        assert sum(map(len, chunks)) == SIZE


def _plain_put(http: httpx.Client, url: str) -> None:
    http.put(url, content=_blocks()).raise_for_status()


def _plain_get(http: httpx.Client, url: str) -> None:
    with http.stream("GET", url) as reply:
        assert sum(map(len, reply.iter_raw())) == SIZE


def _reset_peak_memory(pid: int) -> float:
    Path(f"/proc/{pid}/clear_refs").write_text("5")
    return memory_mib(pid, _PEAK)


def _agent_peak_memory(box: Sandbox) -> float:
    return status_mib(box.commands.run("cat /proc/$PPID/status", user="root").stdout, _PEAK)
