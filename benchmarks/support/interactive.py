"""Measure time to interactive through the E2B SDK, on whichever service the SDK's variables name."""

import math
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from e2b import Sandbox

# How many start together, and how many times.
ROUNDS = {1: 30, 10: 3, 100: 2}
TIMEOUT_SECONDS = 300


@dataclass
class Samples:
    """The times from all rounds of one burst size. Failures are counted, and have no time."""

    seconds: list[float] = field(default_factory=list)
    totals: list[float] = field(default_factory=list)
    failures: list[str] = field(default_factory=list)

    def add_burst(self, size: int, work: Callable[[], object]) -> None:
        gate = threading.Barrier(size + 1)

        def attempt() -> tuple[float, float]:
            gate.wait()
            began = time.perf_counter()
            work()
            return began, time.perf_counter()

        with ThreadPoolExecutor(size) as threads:
            attempts = [threads.submit(attempt) for _ in range(size)]
            gate.wait()
        self.failures += [repr(error) for each in attempts if (error := each.exception())]
        if spans := [each.result() for each in attempts if not each.exception()]:
            self.seconds += [ended - began for began, ended in spans]
            self.totals.append(max(ended for _, ended in spans) - min(began for began, _ in spans))

    def figures(self) -> dict[str, Any]:
        if not self.seconds:
            raise SystemExit(f"Every attempt failed, the first with {self.failures[0]}")
        return {
            **{f"p{rank}_ms": 1000 * percentile(self.seconds, rank) for rank in (50, 95, 99)},
            "whole_burst_ms": 1000 * percentile(self.totals, 50),
            "failures": self.failures,
            "samples_ms": [round(1000 * each, 1) for each in self.seconds],
        }


def percentile(values: list[float], rank: int) -> float:
    """Return a percentile by nearest rank, so that it is always a time that was measured."""
    return sorted(values)[math.ceil(rank * len(values) / 100) - 1]


@contextmanager
def workspaces(template: str) -> Iterator[tuple[Callable[[], None], list[Sandbox]]]:
    """Yield the function to time, and the workspaces that it has made. They are killed afterwards, off the clock."""
    boxes: list[Sandbox] = []

    def create_and_run() -> None:
        boxes.append(box := Sandbox.create(template, timeout=2 * TIMEOUT_SECONDS, request_timeout=TIMEOUT_SECONDS))
        said = box.commands.run("echo ready", timeout=TIMEOUT_SECONDS, request_timeout=TIMEOUT_SECONDS).stdout
        if said != "ready\n":
            raise RuntimeError(f"the command said {said!r}")

    try:
        yield create_and_run, boxes
    finally:
        for box in boxes:
            box.kill()


def title(size: int) -> str:
    return "one at a time" if size == 1 else f"burst of {size}"


def show(name: str, figures: dict[str, Any]) -> None:
    times = "".join(f"  p{rank} {figures[f'p{rank}_ms']:7.0f} ms" for rank in (50, 95, 99))
    print(f"  {name:<12}{times}  whole burst {figures['whole_burst_ms']:7.0f} ms  failed {len(figures['failures'])}")
    for failure in sorted(set(figures["failures"]))[:3]:
        print(f"    {failure!r}")
