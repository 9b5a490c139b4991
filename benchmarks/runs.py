"""Count the store calls for a page of runs in a short and a long history, and time the first screen of a trace."""

import json
import math
import os
import time
from collections import Counter
from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import Any
from unittest import mock

from moto import mock_aws

from benchmarks.support.timing import interleaved_medians, seconds_for
from sandyard.scheduler.api import Api
from sandyard.scheduler.cleanup.trace_compaction import compact_traces
from sandyard.scheduler.routes.timestamps import timestamp
from sandyard.spec.units import DAY
from sandyard.store.connect import Store
from sandyard.store.dynamo.table import Table
from sandyard.store.runs.model import Run
from sandyard.store.traces import events, segments
from sandyard.store.traces.bucket import Traces
from tests.simulation.fakes.cloud import Bucket
from tests.simulation.fakes.dynamo import MemoryDynamo
from tests.support.control_plane.platform import alb_event, create_store, make_settings
from tests.support.control_plane.records import add_workspace, claim_for, ready_host

HISTORIES = (1000, 100_000)
TRACES = (500, 50_000)
LIVE_RUNS, JOB_SIZE, SCREEN_EVENTS, SEGMENT_EVENTS, ROUNDS = 100, 20, 200, 100, 31


def _client(store: Store) -> Callable[[str], str]:
    api, key = Api(store), {"X-API-Key": store.api_keys.create("red", "bench", 0)}

    def get(target: str) -> str:
        reply = api.resolver.resolve(alb_event("GET", target, key), mock.Mock())
        assert reply["statusCode"] == 200, reply["body"]
        return str(reply["body"])

    return get


def _ended_run(number: int, started_at: float) -> Run:
    """Return one of a history's runs. Each job's first run is the parent of its others, and one run in five fails."""
    first = number - number % JOB_SIZE
    return Run(
        id=f"r{number}",
        team="red",
        state="ended",
        image="base" if number % 2 else "other",
        version="v1",
        host="i-1",
        metadata={"suite": "nightly", "job": str(first)},
        parent=f"r{first}" if number != first else None,
        started_at=started_at,
        ended_at=started_at + 1,
        end_reason="killed" if number % 5 else "failed",
    )


def _calls_for_pages(count: int) -> dict[str, tuple[int, int]]:
    """Return the store calls and the rows of each kind of page, among `count` ended runs and some that are running."""
    dynamo, bucket, calls = MemoryDynamo(), Bucket(), mock.Mock()
    bucket.publish(make_settings())
    counted = SimpleNamespace(exceptions=dynamo.exceptions, meta=mock.Mock())
    for name in ("get_item", "batch_get_item", "query", "put_item", "update_item", "transact_write_items"):
        setattr(counted, name, partial(lambda name, **request: calls(name) and getattr(dynamo, name)(**request), name))
    session: Any = SimpleNamespace(client=lambda service, **_: counted if service == "dynamodb" else bucket)
    store, start = Store(session, "records", "objects"), time.time() - 30 * DAY
    history = [_ended_run(number, start + number * 29 * DAY / count) for number in range(count)]
    with mock.patch.object(Table, "put_many", lambda _, items: [dynamo.load(None, item) for item in items]):
        store.runs.archive(history, 90 * DAY)
    host = ready_host(store)
    for _ in range(LIVE_RUNS):
        add_workspace(store, host, claim_for(lasts=3600))
    get, middle = _client(store), history[count // 2]
    get("/runs?limit=1")  # which caches the key
    figures = {}
    for name, query in {
        "newest": "",
        "from the middle": f"nextToken={middle.position}",
        "by time": f"startedBefore={timestamp(middle.started_at)}",
        "by image": "image=other",
        "by end reason": "endReason=failed",
        "by parent": "parent=r40",
        "by rare metadata": "metadata=job%3D40",
        "by common and rare metadata": "metadata=suite%3Dnightly%26job%3D40",
        "by metadata that no run has": "metadata=job%3Dnone",
        "by image and end reason": "image=other&endReason=failed&limit=40",
    }.items():
        calls.reset_mock()
        rows = len(json.loads(get(f"/runs?{query}")))
        figures[name] = (calls.call_count, rows)
    return figures


def _traced_run(store: Store, count: int, is_ended: bool) -> str:
    """Store a run of commands as its host would have, in a segment for every five seconds up to now."""
    host = ready_host(store, f"i-{count}-{is_ended}".lower())
    start, previous, lines = time.time() - 5 * count / SEGMENT_EVENTS, events.NO_HASH, []
    run = add_workspace(store, host, claim_for(lasts=3600, started_at=start))
    for number in range(1, count + 1):
        kind, fields = events.COMMAND, {"command": f"{number // 2:08x}", "argv": ["make", os.urandom(8).hex()]}
        if number % 2:
            kind, fields = events.COMMAND_EXIT, {"command": fields["command"], "stdout": os.urandom(50).hex()}
        kind = events.CREATE if number == 1 else events.END if number == count and is_ended else kind
        line, previous = events.seal(run.id, number, start + 5 * number / SEGMENT_EVENTS, kind, fields, previous)
        lines.append(line)
    uploads = {segments.marker_key(host.id, run.id): b""}
    for first in range(0, count, SEGMENT_EVENTS):
        stamp = int(1000 * (start + 5 * (first / SEGMENT_EVENTS + 1)))
        uploads |= dict(segments.pack(host.id, stamp, {run.id: lines[first : first + SEGMENT_EVENTS]}))
    Traces(store).create_all(uploads)
    if is_ended:
        store.workspaces.kill(run.id, "red", time.time())
        compact_traces(store, math.inf)
    return str(run.id)


def _first_screens() -> dict[str, dict[str, float]]:
    """Time the API's answer to a first screen, with moto for S3."""
    figures = {}
    for state in ("ended", "running"):
        with mock_aws():
            store, calls = create_store(), Counter[str]()
            runs = {count: _traced_run(store, count, state == "ended") for count in TRACES}
            get = _client(store)
            store.s3.meta.events.register("before-call.s3", lambda calls=calls, **_: calls.update(["s3"]))

            def screen(run_id: str, query: str, get: Callable[[str], str] = get) -> None:
                get(f"/runs/{run_id}")
                assert get(f"/sandboxes/{run_id}/trace?limit={SCREEN_EVENTS}{query}").count("\n") == SCREEN_EVENTS

            for place, query in {"start": "", "end": "&before=end"}.items():
                screens = {str(count): partial(screen, run_id, query) for count, run_id in runs.items()}
                short, long = interleaved_medians(
                    {name: partial(seconds_for, each) for name, each in screens.items()}, ROUNDS
                ).values()
                figure = {"short_ms": round(1000 * short, 1), "long_ms": round(1000 * long, 1)}
                for name, each in zip(("short", "long"), screens.values(), strict=True):
                    calls.clear()
                    each()
                    figure[f"{name}_s3_calls"] = calls["s3"]
                figures[f"{state}, from the {place}"] = figure | {"ratio": round(long / short, 2)}
    return figures


def run() -> dict[str, Any]:
    screens = _first_screens()
    for name, figure in screens.items():
        print(f"First screen of {TRACES[0]} and {TRACES[1]:,} events, {name}: {figure}", flush=True)
    pages = {count: _calls_for_pages(count) for count in HISTORIES}
    for name in pages[HISTORIES[0]]:
        among = (f"{pages[count][name][0]} calls for {pages[count][name][1]} among {count:,}" for count in HISTORIES)
        print(f"Runs {name}: {', '.join(among)}")
    return {"first_screens": screens, "pages": pages}
