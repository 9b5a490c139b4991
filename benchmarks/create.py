"""Measure time to interactive beside `docker run`, where that time goes, and what idle workspaces cost."""

import time
from collections import Counter
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.support import plot
from benchmarks.support.docker_baseline import IMAGE, docker_engine
from benchmarks.support.interactive import ROUNDS, Samples, show, title, workspaces
from benchmarks.support.processes import counting_cpu, memory_mib, parts_under
from benchmarks.support.stack import add_image, declare_image, deployed_stack, root_filesystem
from tests.support.waiting import eventually

TEMPLATE = "small"
UNPOOLED_TEMPLATE = "unpooled"
POOL = 20
IDLE_WORKSPACES = 40
TARGETS = {1: 0.12, 100: 0.4}  # the most of docker run's time, by the size of the burst
UNPOOLED_TARGET = 2  # times a warm create
PLOT = Path("build/create.svg")
_HOST_PARTS = ("host agent", "gateway", "egress")
_QUIET_SECONDS = 0.5  # for the host to replace its spare slot, which must not slow the next contender
_SMALL = {"cpus": 2, "memory": "128MiB", "disk": "1GiB"}


def run() -> dict[str, Any]:
    stack = deployed_stack()
    add_images(stack)
    figures: dict[str, Any] = {"idle": measure_idle(stack)}
    with docker_engine(root_filesystem()) as docker:
        docker_run = partial(docker, "run", "--rm", "--network", "none", IMAGE, "true")
        for size, rounds in ROUNDS.items():
            figures[title(size)] = compare(stack, docker_run, size, rounds)
    plot.draw({title(size): figures[title(size)] for size in ROUNDS}, PLOT)
    return figures


def add_images(stack: Any) -> None:
    """Add two equal images, one with a pool. They have less memory and disk, so that a burst fits on one host."""
    with stack.editing() as config:
        config["sandyard:fleet"] |= {"hosts": {"min": 1, "max": 1}, "workspaces_per_host": 160}
    declare_image(UNPOOLED_TEMPLATE, 0, resources=_SMALL)
    add_image(TEMPLATE, POOL, resources=_SMALL)


def compare(stack: Any, docker_run: Callable[[], object], size: int, rounds: int) -> dict[str, Any]:
    """Time the contenders in alternating rounds, so that a busy moment of the machine affects them alike.

    Creates with no pool take part only one at a time.
    """
    templates = {"sandyard": TEMPLATE, "no pool": UNPOOLED_TEMPLATE} if size == 1 else {"sandyard": TEMPLATE}
    samples = {name: Samples() for name in (*templates, "docker run")}
    cpu, warm = {name: Counter[str]() for name in templates}, 0
    for _ in range(rounds):
        for name, template in templates.items():
            _settle(stack)
            with workspaces(template) as (create_and_run, boxes):
                with counting_cpu(stack.cloud.status().pid, cpu[name]):
                    samples[name].add_burst(size, create_and_run)
                warm += sum(stack.store.workspaces.get(box.sandbox_id).was_warm for box in boxes)
        _settle(stack)
        samples["docker run"].add_burst(size, docker_run)

    figures: dict[str, Any] = {name: taken.figures() for name, taken in samples.items()}
    ratio = figures["sandyard"]["whole_burst_ms"] / figures["docker run"]["whole_burst_ms"]
    target = f" (target {TARGETS[size]})" if size in TARGETS else ""
    print(f"{title(size)}: {ratio:.2f} of docker run's time{target}; {warm} of {size * rounds} were warm")
    for name, measured in figures.items():
        show(name, measured)
    for name, used in cpu.items():
        figures[name]["cpu_ms_per_create"] = each = {
            part: us / 1000 / (size * rounds) for part, us in used.most_common()
        }
        print(f"  CPU ms for each create, {name}: " + ", ".join(f"{part} {ms:.1f}" for part, ms in each.items()))
    if unpooled := figures.get("no pool"):
        unpooled["ratio"] = unpooled["p50_ms"] / figures["sandyard"]["p50_ms"]
        print(f"  with no pool: {unpooled['ratio']:.1f} times a warm create (target {UNPOOLED_TARGET})")
    return figures | {"ratio": ratio, "warm_share": warm / (size * rounds)}


def measure_idle(stack: Any) -> dict[str, float]:
    """Measure the memory of idle workspaces that have each run a command.

    Resident memory counts shared pages in full, as a microVM would pay for them.
    """
    _settle(stack)
    with workspaces(TEMPLATE) as (create_and_run, _):
        before = sum(_resident(stack, *_HOST_PARTS))
        for _ in range(IDLE_WORKSPACES):
            create_and_run()
        _settle(stack, claimed=IDLE_WORKSPACES)
        host = (sum(_resident(stack, *_HOST_PARTS)) - before) / IDLE_WORKSPACES
        agent = max(_resident(stack, "guest agent"))
    print(f"An idle workspace costs the host's processes {host:.2f} MiB, and its guest agent {agent:.1f} MiB")
    return {"host_mib": host, "guest_agent_mib": agent}


def _resident(stack: Any, *wanted: str) -> list[float]:
    return [memory_mib(pid) for pid, part in parts_under(stack.cloud.status().pid).items() if part in wanted]


def _settle(stack: Any, claimed: int = 0) -> None:
    """Wait until the pool is full again, and the host has removed the killed workspaces."""

    def is_settled() -> bool:
        (host,) = stack.store.hosts.all()
        warm = sum(count for version, count in host.warm.items() if version.startswith(f"{TEMPLATE}:"))
        return warm == POOL and host.claimed == claimed and host.used_slots == sum(host.warm.values()) + claimed

    eventually(is_settled, timeout=300, interval=0.2)
    time.sleep(_QUIET_SECONDS)
