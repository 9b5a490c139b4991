"""Measure a create and its first command through Daytona's SDK, beside the same through E2B's."""

import subprocess
import sys
import time
from collections.abc import Callable
from functools import partial
from typing import Any

from benchmarks.support.stack import deployed_stack
from benchmarks.support.timing import interleaved_medians
from tests.support.no_route_out import no_route_out
from tests.support.waiting import eventually

ROUNDS = 40
TARGET = 1.3
_QUIET_SECONDS = 0.3


def run() -> dict[str, Any]:
    stack = deployed_stack()
    # Both clients run in one process, in a namespace with no route out.
    aws = stack.cloud.environment()["AWS_ENDPOINT_URL"]
    with no_route_out(stack.stack_outputs["apiUrl"], aws) as namespace, namespace.entered():
        command = [sys.executable, "-m", __name__]
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as clients:
            contenders = {name: partial(_time_one, stack, clients, name) for name in ("e2b", "daytona")}
            interleaved_medians(contenders, 2)  # each client's first calls load its modules
            medians = interleaved_medians(contenders, ROUNDS)
    ratio = medians["daytona"] / medians["e2b"]
    print(f"A create and its first command: {ratio:.2f} times as long through Daytona's SDK (target {TARGET})")
    print("  median ms: " + ", ".join(f"{name} {1000 * seconds:.1f}" for name, seconds in medians.items()))
    return {f"{name}_ms": 1000 * seconds for name, seconds in medians.items()} | {"ratio": ratio}


def _time_one(stack: Any, clients: "subprocess.Popen[str]", name: str) -> float:
    def is_settled() -> bool:
        pool = stack.store.settings.current().images["base"].warm
        warm = sum(n for host in stack.hosts() for version, n in host.warm.items() if version.startswith("base:"))
        return bool(warm >= pool and not any(host.claimed for host in stack.hosts()))

    assert clients.stdin
    assert clients.stdout
    eventually(is_settled, timeout=300, interval=0.2)
    time.sleep(_QUIET_SECONDS)
    print(name, file=clients.stdin, flush=True)
    return float(clients.stdout.readline())


def _serve_rounds() -> None:
    """For each SDK's name on standard input, create a workspace, run a command, and print how long that took."""
    from daytona import CreateSandboxFromSnapshotParams, Daytona
    from e2b import Sandbox

    daytona = Daytona()
    end: Callable[[], object]
    for name in sys.stdin:
        began = time.perf_counter()
        if name.strip() == "e2b":
            box = Sandbox.create("base")
            said, end = box.commands.run("echo ready").stdout, box.kill
        else:
            sandbox = daytona.create(CreateSandboxFromSnapshotParams(snapshot="base"))
            said, end = sandbox.process.exec("echo ready").result, sandbox.delete
        took = time.perf_counter() - began
        assert said == "ready\n"
        end()
        print(took, flush=True)


if __name__ == "__main__":
    _serve_rounds()
