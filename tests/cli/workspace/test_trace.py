import gzip
import json
import math
from types import SimpleNamespace

import pytest
import typer
from typer.testing import CliRunner

from sandyard.cli.workspace import trace
from sandyard.client import api, traces
from sandyard.client.errors import CliError
from sandyard.scheduler.cleanup.trace_compaction import compact_traces
from sandyard.spec.runtime.trace import ARCHIVE_PREFIX, INCOMING_PREFIX
from tests.support.host.gateways import make_machine
from tests.support.host.traces import TracedHost, encoded

pytestmark = pytest.mark.slow

TRICKY = "\x1b[2J\x9b[bold]hi[/bold]\r\u202e"


@pytest.fixture
def host(tmp_path, store, monkeypatch):
    monkeypatch.setattr(api, "open_stack", lambda _: SimpleNamespace(store=store))
    monkeypatch.setattr(traces, "UPLOAD_SECONDS", -600)
    return TracedHost(make_machine(tmp_path), store)


@pytest.fixture
def record(host):
    record = host.begin()
    host.gateway.emit(record.id, "command", {"argv": ["echo", TRICKY], TRICKY: 1})
    host.gateway.emit(
        record.id, "command_exit", {"exit_code": 0, "stdout_base64": encoded(f"{TRICKY}\nnext\n".encode())}
    )
    host.round()
    return record


def run(*arguments):
    app = typer.Typer()
    app.command()(trace.trace)
    return CliRunner().invoke(app, arguments, catch_exceptions=False)


def test_a_guests_text_prints_as_text(host, record):
    running = run(record.id, "--verify")
    assert (running.exit_code, "still running" in running.stdout) == (0, True)
    host.end(record)
    plain, as_json = run(f" {record.id.upper()} ", "--verify"), run(record.id, "--json", "--verify")
    assert (plain.exit_code, as_json.exit_code) == (0, 0)
    assert (plain.stdout + as_json.stdout).replace("\n", "").isprintable()
    assert r"stdout| \x1b[2J\x9b[bold]hi[/bold]\r\u202e" in plain.stdout
    assert "exit_code=0" in plain.stdout
    assert "Verified: 4 events, complete" in plain.stdout
    assert [json.loads(line) for line in as_json.stdout.splitlines()] == host.events(record)


def test_an_edited_reordered_truncated_or_damaged_trace_fails(host, store, record):
    host.end(record)
    a, b, c, d = host.lines(record)
    for body, words in (
        (gzip.compress(a + b.replace(b"echo", b"true") + c + d), "line 2 was edited"),
        (gzip.compress(a + c + b + d), "out of order"),
        (gzip.compress(a + b + c), "truncated"),
        (gzip.compress(a + b + c + d[:20]), "line 4 is not an event"),
        (gzip.compress(a + b + c + d)[:-30], "damaged"),
    ):
        store.s3.put_object(Bucket=store.bucket, Key=f"{ARCHIVE_PREFIX}{record.id}.jsonl.gz", Body=body)
        result = run(record.id, "--verify")
        assert (result.exit_code, words in result.stderr) == (1, True)


def test_a_trace_that_lacks_events_does_not_pass(host, record):
    host.gateway.emit(record.id, "dropped", {"count": 500})
    host.end(record)
    result = run(record.id, "--verify")
    assert (result.exit_code, "incomplete: 500 events were dropped" in result.stderr) == (1, True)


def test_a_trace_runs_on_through_generations_and_hosts(host, store, tmp_path, monkeypatch):
    other, records = TracedHost(make_machine(tmp_path, 2), store), {}
    record = host.claim(env={"KEY": "from-create-123"})
    monkeypatch.setattr(store.workspaces, "get", records.get)
    monkeypatch.setattr(store.workspaces, "get_many", lambda _: records)

    def becomes(**fields):
        records[record.id] = records.get(record.id, record).model_copy(update=fields)
        return records[record.id]

    def says(words, exit_code=0):
        result = run(record.id, "--verify")
        assert (result.exit_code, words in result.output) == (exit_code, True), result.output

    for generation, place in enumerate([host, host, other]):
        place.begin(becomes(state="starting", generation=generation, host=place.machine.instance_id))
        for _ in range(2):
            place.begin(becomes(state="running", memory_lost=place is other, source="c1" if generation else None))
        env = {} if generation else {"A": "from-a-command"}
        place.gateway.emit(record.id, "command", {"argv": ["from-create-123", "from-a-command"], "env": env})
        paused = becomes(state="paused", source="c1")
        if place is host:  # the other has only seen that it is paused
            place.collector.end(paused)
        place.begin(paused)
    host.round()
    says("generation 2 is missing", exit_code=1)
    other.round()
    says("The workspace is paused")
    assert host.kinds(record) == ["create", "command", "pause", *["resume", "restored", "command", "pause"] * 2]
    assert host.events(record, "restored") == [{"source": "c1", "memory_lost": lost} for lost in (False, True)]
    first, second, elsewhere = (fields["argv"] for fields in host.events(record, "command"))
    assert (first, second, elsewhere[0]) == (*[["[masked:KEY]", "[masked:A]"]] * 2, "[masked:KEY]")

    lines = host.lines(record)
    compact_traces(store, math.inf)
    assert (host.keys(INCOMING_PREFIX), host.lines(record)) == ([], lines)
    becomes(state="ended", ended_at=1)
    says("ended while paused")
    store.s3.delete_object(Bucket=store.bucket, Key=f"{ARCHIVE_PREFIX}{record.id}-1.jsonl.gz")
    says("generation 1, which is missing", exit_code=1)


def test_an_unknown_or_malformed_id_is_named(host):
    with pytest.raises(CliError, match="no trace of workspace nosuch"):
        run("nosuch")
    with pytest.raises(CliError, match="not a workspace id"):
        run("../settings")
