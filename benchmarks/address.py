"""`make bench ADDRESS=URL [TEMPLATE=name] [ONLY=part]`: measure any E2B-compatible service through the SDK alone."""

import os
import random
import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import Any

from e2b import Sandbox

from benchmarks.support.interactive import ROUNDS, TIMEOUT_SECONDS, Samples, show, title, workspaces
from benchmarks.support.timing import seconds_for
from sandyard.spec.units import MIB

# For a service that keeps a pool to replace what a round took.
REST_SECONDS = {1: 1, 10: 10, 100: 60}
UNPOOLED_ROUNDS = 20
COMMAND_ROUNDS = 40
CHECKPOINT_ROUNDS = 5
TRANSFER_ROUNDS = 3
CHANGED_MIB = 100
TRANSFER_MIB = 256

NOT_FROM_OUTSIDE = """These cannot be taken from outside:
  the ratios to Docker, plain HTTP and bare Firecracker, which need the same machine;
  how long a pause freezes the guest, and how many bytes a resume fetches;
  a resume on another host, or a start on a host that has never seen the image, since the service chooses the host;
  how many idle workspaces a host holds, CPU time, and which creates were warm."""


def run() -> dict[str, Any]:
    address, template = os.environ.get("ADDRESS", ""), os.environ.get("TEMPLATE") or "base"
    if not address.startswith(("http://", "https://")):
        raise SystemExit(f"ADDRESS is the API's URL, such as https://api.sandbox.example.com, not {address!r}")
    if not os.environ.get("E2B_API_KEY"):
        raise SystemExit(f"Set E2B_API_KEY to a key for {address}")
    chosen = os.environ.get("ONLY", "").split() or list(PARTS)
    if unknown := sorted(set(chosen) - PARTS.keys()):
        raise SystemExit(f"With ADDRESS, ONLY is one of {', '.join(PARTS)}, not {unknown[0]!r}")
    os.environ["E2B_API_URL"] = address.rstrip("/")
    figures: dict[str, Any] = {"address": address, "template": template}
    failed = {}
    for name in chosen:
        try:
            figures |= PARTS[name](template)
        except (Exception, SystemExit) as error:  # a service may lack one feature, and the others still count
            failed[name] = repr(error)
            print(f"{name} could not be measured: {error!r}")
    if len(failed) == len(chosen):
        raise SystemExit(f"Nothing could be measured at {address}")
    print(NOT_FROM_OUTSIDE)
    return figures | {"failed": failed}


def time_creates(sizes: tuple[int, ...], template: str) -> dict[str, Any]:
    """Time bursts of these sizes, each from the create until a first command's output."""
    figures = {}
    for size in sizes:
        samples = Samples()
        for _ in range(ROUNDS[size]):
            time.sleep(REST_SECONDS[size])
            with workspaces(template) as (create_and_run, _):
                samples.add_burst(size, create_and_run)
            if not samples.seconds:
                break
        figures[title(size)] = samples.figures()
        print(title(size))
        show(template, figures[title(size)])
    return figures


def time_unpooled_creates(template: str) -> dict[str, Any]:
    """Time creates from a snapshot of the template, which has no pool, in turn with creates of the template."""
    with _workspace(template) as box:
        snapshot = box.create_snapshot(request_timeout=TIMEOUT_SECONDS).snapshot_id
    samples = {template: Samples(), snapshot: Samples()}
    try:
        for _ in range(UNPOOLED_ROUNDS):
            for source, taken in samples.items():
                time.sleep(REST_SECONDS[1])
                with workspaces(source) as (create_and_run, _):
                    taken.add_burst(1, create_and_run)
    finally:
        Sandbox.delete_snapshot(snapshot)
    pooled, unpooled = (taken.figures() for taken in samples.values())
    ratio = unpooled["p50_ms"] / pooled["p50_ms"]
    print(f"with no pool: {ratio:.1f} times a create of {template}")
    show(template, pooled)
    show("no pool", unpooled)
    return {"no pool": {"warm": pooled, "no pool": unpooled, "ratio": ratio}}


def time_commands(template: str) -> dict[str, Any]:
    """Time a command's round trip, and a file's upload and download."""
    block = random.Random(0).randbytes(MIB)
    with _workspace(template) as box:

        def upload() -> None:
            box.files.write("large", block * TRANSFER_MIB, request_timeout=TIMEOUT_SECONDS)

        def download() -> None:
            with box.files.read("large", format="stream", request_timeout=TIMEOUT_SECONDS) as chunks:
                if (size := sum(map(len, chunks))) != TRANSFER_MIB * MIB:
                    raise RuntimeError(f"the download had {size} bytes")

        figures = {
            "command ms": 1000 * _median(partial(box.commands.run, "true"), COMMAND_ROUNDS),
            "upload MiB/s": TRANSFER_MIB / _median(upload, TRANSFER_ROUNDS),
            "download MiB/s": TRANSFER_MIB / _median(download, TRANSFER_ROUNDS),
        }
    return _shown("commands", figures)


def time_checkpoints(template: str) -> dict[str, Any]:
    """Time a pause after some writing, and a resume and a fork until a first command's output."""
    rounds = [_time_one_checkpoint(template) for _ in range(CHECKPOINT_ROUNDS)]
    return _shown("checkpoints", {name: statistics.median(each[name] for each in rounds) for name in rounds[0]})


def _time_one_checkpoint(template: str) -> dict[str, float]:
    with _workspace(template) as box:
        box.commands.run(f"head -c {CHANGED_MIB}M /dev/urandom > noise", timeout=TIMEOUT_SECONDS)
        figures = {"pause s": seconds_for(partial(box.pause, request_timeout=TIMEOUT_SECONDS))}
        figures["resume s"] = seconds_for(lambda: box.connect(request_timeout=TIMEOUT_SECONDS).commands.run("true"))
        began = time.perf_counter()
        [fork] = box.fork(request_timeout=TIMEOUT_SECONDS)
        if isinstance(fork, Exception):
            raise fork
        with fork:
            fork.commands.run("true")
            return figures | {"fork s": time.perf_counter() - began}


def _workspace(template: str) -> Sandbox:
    return Sandbox.create(template, timeout=2 * TIMEOUT_SECONDS, request_timeout=TIMEOUT_SECONDS)


def _median(work: Callable[[], object], rounds: int) -> float:
    return statistics.median(seconds_for(work) for _ in range(rounds))


def _shown(name: str, figures: dict[str, float]) -> dict[str, Any]:
    print(name)
    for what, figure in figures.items():
        print(f"  {what:<16}{figure:8.2f}")
    return {name: figures}


PARTS: dict[str, Callable[[str], dict[str, Any]]] = {
    "create": partial(time_creates, (1,)),
    "no-pool": time_unpooled_creates,
    "commands": time_commands,
    "checkpoints": time_checkpoints,
    "burst": partial(time_creates, (10, 100)),
}
