import gzip
import json
import math
import time
from pathlib import Path

import pytest

from sandyard.scheduler.cleanup.trace_compaction import compact_traces
from sandyard.scheduler.routes.runs import context
from sandyard.spec.runtime.trace import ARCHIVE_PREFIX, MAX_KEPT_FILE
from sandyard.store.runs import trace_reader
from sandyard.store.traces import archives, events, open_chain
from sandyard.store.traces.bucket import Traces
from tests.support.control_plane.platform import alb_event
from tests.support.host.gateways import make_machine
from tests.support.host.traces import TracedHost, encoded

RELEASED = Path(__file__).parent / "released_traces"


@pytest.fixture
def host(tmp_path, store):
    return TracedHost(make_machine(tmp_path), store)


@pytest.fixture
def get(store, api):
    """Gives the reply's lines and headers."""
    key = {"X-API-Key": store.api_keys.create("red", "ci", 0)}

    def get(run_id, query=""):
        reply = api.resolver.resolve(alb_event("GET", f"/sandboxes/{run_id}/trace{query}", key), None)
        assert (reply["statusCode"], len(json.dumps(reply)) < 1_000_000) == (200, True), reply["body"][:200]
        headers = {name: values[0] for name, values in reply["multiValueHeaders"].items()}
        return reply["body"].encode().splitlines(keepends=True), headers

    return get


def forwards(get, run_id, limit, after="0.0"):
    lines = []
    while True:
        page, headers = get(run_id, f"?limit={limit}&after={after}")
        lines, after = lines + page, headers["x-next-token"]
        if headers["x-trace-state"] != "more":
            return lines, headers["x-trace-state"], after


def backwards(get, run_id, limit):
    lines, before = [], "end"
    while before:
        page, headers = get(run_id, f"?limit={limit}&before={before}")
        lines, before = page + lines, headers.get("x-previous-token")
    return lines


def change(store, record, **fields):
    store.workspaces._table.update({"pk": f"workspace#{record.id}", "sk": "-"}, fields)
    return store.workspaces.get(record.id)


def test_it_reads_both_ways_from_any_event_before_and_after_compaction(host, store, get, tmp_path, monkeypatch):
    monkeypatch.setattr(archives, "BLOCK_BYTES", 700)
    monkeypatch.setattr(archives, "HEAD_BYTES", 600)
    monkeypatch.setattr(trace_reader, "HEAD_BYTES", 600)
    monkeypatch.setattr(archives, "_BLOCKS_A_READ", 2)
    other, record = TracedHost(make_machine(tmp_path, 2), store), host.claim()
    for generation, place in enumerate([host, host, other]):
        record = change(store, record, state="starting", generation=generation, host=place.machine.instance_id)
        place.begin(record)
        for count in (1, 4, 2):
            for _ in range(count):
                place.gateway.emit(record.id, "step", {})
            place.round()
        if generation < 2:
            place.collector.end(change(store, record, state="paused"))
    host.round()
    other.end(record)
    stored = host.lines(record)
    assert len(stored) == 27

    for is_archived in (False, True):
        if is_archived:
            compact_traces(store, math.inf)
            assert (host.keys("traces/incoming"), host.lines(record)) == ([], stored)
        assert forwards(get, record.id, 5)[:2] == (stored, "complete")
        assert backwards(get, record.id, 7) == stored
        for index in range(0, 27, 4):
            position = f"{index // 9}.{index % 9 + 1}"
            assert get(record.id, f"?after={position}&limit=3")[0] == stored[index + 1 : index + 4]
            assert get(record.id, f"?before={position}&limit=3")[0] == stored[max(index - 3, 0) : index]
    whole = store.s3.get_object(Bucket=store.bucket, Key=f"{ARCHIVE_PREFIX}{record.id}.jsonl.gz")["Body"].read()
    assert gzip.decompress(whole) == b"".join(stored[:9])


def test_it_is_followed_through_a_pause_whose_upload_is_late(host, store, get, tmp_path):
    other, record = TracedHost(make_machine(tmp_path, 2), store), host.begin()
    followed, token = [], "0.0"

    def follow():
        nonlocal token
        lines, state, token = forwards(get, record.id, 100, token)
        followed.extend(lines)
        return [json.loads(line)["kind"] for line in lines], state

    assert follow() == ([], "waiting")
    host.round()
    assert (follow(), follow()) == ((["create"], "waiting"), ([], "waiting"))
    host.collector.end(change(store, record, state="paused"))
    other.begin(record := change(store, record, state="starting", generation=1, host="i-2"))
    other.round()
    assert follow() == ([], "waiting")
    host.round()
    assert follow() == (["pause", "resume"], "waiting")
    ended = other.kill(record)
    assert follow() == ([], "waiting")
    other.collector.end(ended)
    other.round()
    compact_traces(store, math.inf)
    assert (follow(), follow()) == ((["end"], "complete"), ([], "complete"))
    assert events.verify(record.id, followed).is_complete


def test_a_compaction_during_a_read_loses_nothing(host, store, get, monkeypatch):
    record = host.begin()
    host.round()
    host.end(record)
    stored, numbered = host.lines(record), open_chain.OpenChain._read
    monkeypatch.setattr(open_chain.OpenChain, "_read", lambda *both: compact_traces(store, math.inf) or numbered(*both))
    assert get(record.id)[0] == stored


def test_pages_fit_the_load_balancer_and_a_larger_event_comes_in_pieces(host, get):
    record = host.begin()
    for content in (b'"' * 100_000, b'"' * 100_000, b'"' * 100_000, b"\x01" * MAX_KEPT_FILE):
        host.gateway.emit(record.id, "file_write", {"path": "/a", "content_base64": encoded(content)})
    host.end(record)
    stored, (lines, _, _) = host.lines(record), forwards(get, record.id, 100)
    shortened = json.loads(lines[4])
    assert (shortened["oversize"], shortened["fields"]["path"]) == ({"position": "0.5", "bytes": len(stored[4])}, "/a")
    lines[4] = b""
    while len(lines[4]) < len(stored[4]):
        lines[4] += get(record.id, f"/0.5?offset={len(lines[4])}")[0][0]
    assert lines == stored


def test_traces_of_the_first_release_read_and_verify(store, call, get):
    """The files are what d10c33f wrote to its bucket, for a workspace that paused once. It has no record left."""
    for path in RELEASED.glob("*.gz"):
        store.s3.put_object(Bucket=store.bucket, Key=ARCHIVE_PREFIX + path.name, Body=path.read_bytes())
    run_id, last_hash = (RELEASED / "verified.txt").read_text().split()
    lines, state, _ = forwards(get, run_id, 3)
    assert (lines, backwards(get, run_id, 3), state) == (list(Traces(store).read(run_id)), lines, "complete")
    verdict = events.verify(run_id, lines)
    assert (verdict.problem, verdict.is_complete, verdict.last_hash) == (None, True, last_hash)
    run = call("GET", f"/runs/{run_id}")[1]
    assert {"hasRecord": False, "generation": 1, "endReason": "killed", "metadata": {"job": "7"}}.items() <= run.items()
    assert [denial["host"] for denial in call("GET", f"/sandboxes/{run_id}/denials")[1]] == ["example.com"]
    assert call("GET", f"/runs/{run_id}", headers={"X-API-Key": store.api_keys.create("blue", "ci", 0)})[0] == 404


def test_a_damaged_trace_and_a_bad_position_are_named(host, store, call):
    record = host.begin()
    store.s3.put_object(Bucket=store.bucket, Key=f"{ARCHIVE_PREFIX}{record.id}.jsonl.gz", Body=b"junk")
    for query, status, words in [
        ("", 422, "damaged"),
        ("?after=1", 400, "after"),
        ("?after=0.1&before=end", 400, "not both"),
        ("/one", 400, "GENERATION.NUMBER"),
        ("/5.1", 404, "no event 5.1"),
    ]:
        reply = call("GET", f"/sandboxes/{record.id}/trace{query}")
        assert (reply[0], words in reply[1]["message"]) == (status, True)


def test_denials_come_with_their_reasons(host, call, monkeypatch):
    record = host.begin()
    host.deny(record, "a.example", cause="unlisted", reason="no grant covers it", protocol="tls")
    host.deny(record, "allowed.example", allowed=True)
    host.gateway.emit(record.id, "command", {"env": {"allowed": False}})
    host.deny(record, "b.example", None, enforced=False)
    host.end(record)
    _, (first, second), headers = call("GET", f"/sandboxes/{record.id}/denials")
    assert {"position": "0.2", "port": 443, "reason": "no grant covers it", "enforced": True}.items() <= first.items()
    assert (second["host"], second["enforced"], headers["x-trace-state"]) == ("b.example", False, ["complete"])

    monkeypatch.setattr(context, "SEARCH_SECONDS", 0)
    found, token = [], ["0.0"]
    while token:
        _, page, headers = call("GET", f"/sandboxes/{record.id}/denials?nextToken={token[0]}")
        found, token = found + page, headers.get("x-next-token")
    assert found == [first, second]


def test_logs_are_in_e2bs_shapes_and_go_on_from_a_time(host, call):
    from e2b.api.client.models import SandboxLogs, SandboxLogsV2Response

    start = int(time.time()) - 500
    record = host.begin(started_at=start)
    for step in (1, 2, 3):
        host.gateway.emit(record.id, "command", {"argv": ["make", str(step)]}, at=start + 100 * step)
        ending = {"exit_code": step - 1, "stdout_base64": encoded(b"out")}
        host.gateway.emit(record.id, "command_exit", ending, at=start + 100 * step)
        host.round()

    old = SandboxLogs.from_dict(call("GET", f"/sandboxes/{record.id}/logs?start={(start + 200) * 1000 + 1}")[1])
    assert [entry.message for entry in old.log_entries] == ["make 3", "exited with 2"]
    assert {"level": "error", "logger": "command_exit", "stdout": "out"}.items() <= json.loads(old.logs[1].line).items()

    def messages(query):
        reply = call("GET", f"/v2/sandboxes/{record.id}/logs?{query}")[1]
        return [entry.message for entry in SandboxLogsV2Response.from_dict(reply).logs]

    assert messages("limit=2") == ["create base"], "a page must not end within a millisecond"
    assert messages("level=warn") == ["exited with 1", "exited with 2"]
    assert messages(f"direction=backward&search=make&cursor={(start + 200) * 1000}") == ["make 2", "make 1"]
