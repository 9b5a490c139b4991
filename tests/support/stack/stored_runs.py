"""Runs with long traces, written straight to a stack's store."""

import gzip
import time

from sandyard.store.runs.model import Run
from sandyard.store.traces import events
from sandyard.store.traces.bucket import Traces
from sandyard.store.workspaces.model import new_workspace_id


def store_run(store, count):
    """Store an ended run with a trace of `count` events, as the tick would, and return its id."""
    run_id, now = new_workspace_id(), time.time()
    lines, previous = [], events.NO_HASH
    for number, (kind, fields) in enumerate(_events(count), 1):
        line, previous = events.seal(run_id, number, now - (count - number) / 10, kind, fields, previous)
        lines.append(line)
    Traces(store).archive("i-1", run_id, gzip.compress(b"".join(lines)))
    where = {"team": "default", "image": "base", "version": "v1", "host": "i-1"}
    ending = {"state": "ended", "started_at": now - count / 10, "ended_at": now, "end_reason": "killed"}
    store.runs.archive([Run.model_validate({"id": run_id} | where | ending)], keep_seconds=3600)
    return run_id


def _events(count):
    yield events.CREATE, {"team": "default", "image": "base", "version": "v1", "generation": 0}
    for step in range((count - 2) // 2):
        command, output = {"command": f"{step:08x}"}, "".join(f"test_{step}_{n} passed\n" for n in range(8))
        yield events.COMMAND, command | {"argv": ["/bin/bash", "-l", "-c", f"pytest -k test_{step}"]}
        yield "command_exit", command | {"exit_code": 0, "stdout": output, "stdout_bytes": len(output)}
    yield events.END, {"reason": "killed", "generation": 0}
