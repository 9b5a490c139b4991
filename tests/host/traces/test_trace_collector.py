"""Collecting, masking and uploading traces."""

import random
import threading
import time

import pytest
from botocore.exceptions import EndpointConnectionError

from sandyard.host.traces import chain as trace_chain
from sandyard.host.traces import collector as trace_collector
from sandyard.host.traces import secret_values
from sandyard.spec.egress.restriction import NetworkRestriction
from sandyard.spec.runtime.host import GATEWAY
from sandyard.spec.runtime.trace import SEGMENTS_PREFIX
from sandyard.store.traces import feed as trace_feed
from sandyard.store.traces import secrets as trace_secrets
from sandyard.store.traces import segments
from sandyard.store.traces.bucket import Traces
from sandyard.store.traces.denials import Denial
from tests.support.host.gateways import make_machine, make_record
from tests.support.host.traces import TracedHost, encoded

pytestmark = pytest.mark.slow

SECRET, LATER = "from-create-123", "from-a-command-456"


@pytest.fixture
def host(tmp_path, store):
    return TracedHost(make_machine(tmp_path), store)


def test_a_trace_runs_from_create_to_end_in_order(host, store):
    record, neighbour = host.claim(key_name="ci", env={"MODE": "fast"}), host.begin()
    host.gateway.emit(record.id, "command", {"argv": ["curl"]})
    host.deny(record)
    host.round()
    host.begin(record)
    host.begin(record)
    host.gateway.emit(record.id, "end", {"reason": "only the host agent may say so"})
    host.deny(neighbour)
    host.collector.end(host.kill(record))
    host.collector.round(settle_seconds=600)
    host.gateway.emit(record.id, "command_exit", {})
    host.round()
    host.deny(record, "too.late")
    host.round()

    assert host.kinds(record) == ["create", "command", "egress", "command_exit", "end"]
    expected = {"team": "red", "key_name": "ci", "image": "base", "version": "v1", "env": {"MODE": "fast"}}
    assert (expected | {"policy": store.settings.current().egress.hash}).items() <= host.events(record)[0][
        "fields"
    ].items()
    assert host.events(record, "end") == [{"generation": 0, "reason": "killed", "detail": None}]
    assert host.kinds(neighbour) == ["create", "egress"]
    assert len(host.keys(SEGMENTS_PREFIX)) == 3


def test_a_trace_and_its_masks_go_on_after_a_reboot_of_the_host(host, store):
    host.machine.data_dir.mkdir()
    record = host.begin()
    host.gateway.emit(record.id, "command", {"argv": ["true"], "env": {"KEY": LATER}})
    host.round()
    for file in [file for file in host.machine.run_dir.rglob("*") if file.is_file()]:
        file.unlink()

    rebooted = TracedHost(host.machine, store)
    rebooted.begin(record)
    rebooted.gateway.emit(record.id, "command", {"argv": ["echo", LATER]})
    rebooted.end(record)

    assert rebooted.kinds(record) == ["create", "command", "command", "end"]
    assert LATER not in str(rebooted.events(record)[2])


def test_an_ending_is_owed_until_it_is_in_s3(host):
    record = host.begin()
    host.round()
    assert not host.collector.has_unsent_endings()
    host.collector.end(host.kill(record))
    host.collector.round(settle_seconds=600)
    assert host.collector.has_unsent_endings()
    host.round()
    assert (host.collector.has_unsent_endings(), host.kinds(record)) == (False, ["create", "end"])


def test_each_network_update_is_traced_once(host, store):
    record = host.begin()
    closed = store.workspaces.set_network(
        record.id, "red", time.time(), NetworkRestriction(allow_internet_access=False)
    )
    host.begin(closed)
    host.begin(closed)
    host.round()
    host.collector = trace_collector.TraceCollector(host.machine, store)
    host.begin(closed)
    store.workspaces.set_network(record.id, "red", time.time(), NetworkRestriction(allow_out=["a.test"]))
    host.end(record)
    assert host.kinds(record) == ["create", "network", "network", "end"]
    assert [fields["network"] for fields in host.events(record, "network")] == [
        {"allow_internet_access": False},
        {"allow_out": ["a.test"]},
    ]


def test_a_workspace_that_ended_before_its_claim_was_seen_has_a_trace(host):
    host.end(record := host.claim())
    assert host.kinds(record) == ["create", "end"]


@pytest.mark.parametrize("state", ["paused", "ended"])
def test_a_pause_whose_upload_is_slow_does_not_begin_its_trace_again(host, monkeypatch, state):
    monkeypatch.setattr(trace_collector, "_REMEMBER_CLOSED_SECONDS", 0)
    record = host.begin()
    paused = record.model_copy(update={"state": "paused", "paused_at": record.started_at + 1})
    host.collector.end(paused)
    host.round()
    host.collector.end(paused.model_copy(update={"state": state}))
    host.round()
    assert host.kinds(record) == ["create", "pause"]


def test_secrets_are_masked_everywhere(host, store):
    record = host.begin(env={"KEY": SECRET, "SHORT": "1234567"}, metadata={SECRET: SECRET})
    host.gateway.emit(record.id, "command", {"argv": ["echo", f"{SECRET} {record.token}"], "env": {"B": LATER}})
    host.round()
    host.restart()
    output = f"{LATER}, {record.traffic_token}, 1234567, {LATER[:9]}".encode()
    host.gateway.emit(record.id, "command_exit", {"stdout_base64": encoded(output), "stdout_truncated": True})
    host.gateway.emit(record.id, "file_write", {"path": f"/{LATER}\udcff", "content_base64": encoded(b"\xff" + output)})
    host.deny(record, f"{SECRET}.example.com", path=f"/?key={LATER}")
    host.end(record)

    assert host.events(record, "command_exit")[0]["stdout"] == "[masked:B], [masked:traffic-token], 1234567, [masked:B]"
    kept = b"\xff[masked:B], [masked:traffic-token], 1234567, from-a-co"
    assert host.events(record, "file_write") == [{"path": "/[masked:B]?", "content_base64": encoded(kept)}]
    stored = b"".join(host.lines(record)).decode() + repr(Traces(store).recent_denials(600))
    assert not any(secret in stored for secret in (SECRET, LATER, record.token, record.traffic_token))


@pytest.mark.parametrize("is_collected", [True, False])
def test_a_commands_variables_stay_masked_in_a_fork_of_a_fork_on_another_host(host, store, tmp_path, is_collected):
    other, parent = TracedHost(make_machine(tmp_path, 2), store), host.begin()
    host.gateway.emit(parent.id, "command", {"env": {"B": LATER}})
    if is_collected:
        host.round()
    host.collector.note_secrets(parent, "snap-1")
    host.collector.upload_secrets(parent, "snap-1")
    other.collector.note_secrets(other.begin(source="snap-1"), "snap-2")  # not uploaded yet
    fork = other.begin(source="snap-2")
    other.gateway.emit(fork.id, "command_exit", {"stdout_base64": encoded(f"{LATER} {parent.token}".encode())})
    other.round()
    assert other.events(fork, "command_exit") == [{"stdout": "[masked:B] [masked:access-token]"}]


def test_the_final_disk_of_a_fork_that_was_never_seen_running_has_its_secrets(host, store):
    ended = make_record(host.machine, state="ended", source="snap-1", env={"KEY": SECRET})
    host.collector.begin_late(ended)
    host.collector.upload_secrets(ended, "snap-2")
    assert (SECRET, "KEY") in trace_secrets.TraceSecrets(store).get("snap-2").values


def test_no_content_is_kept_after_a_checkpoint_that_could_not_hold_every_value(host, monkeypatch):
    monkeypatch.setattr(trace_secrets, "MAX_VALUES", 2)
    host.collector.note_secrets(host.begin(env={"KEY": SECRET}), "snap-1")
    fork = host.begin(source="snap-1")
    host.gateway.emit(fork.id, "command_exit", {"exit_code": 0, "stdout_base64": encoded(b"anything")})
    host.round()
    assert list(host.events(fork, "command_exit")[0]) == ["exit_code", "stdout_withheld"]


def test_a_secret_file_leaves_only_its_digest_and_what_it_set_is_masked(host):
    record = host.begin()
    for path, content in {"/app/.env": f"export DSN='{LATER}'\nDEBUG=1\n", "/app/a.yml": f"token: {SECRET}"}.items():
        written = {"path": path, "content_sha256": "ab", "content_base64": encoded(content.encode())}
        host.gateway.emit(record.id, "file_write", written)
    host.gateway.emit(record.id, "command_exit", {"stdout_base64": encoded(f"{LATER} {SECRET}".encode())})
    host.round()
    assert host.events(record, "file_write") == [
        {"path": "/app/.env", "content_sha256": "ab", "content_withheld": "it is named like a secret"},
        {"path": "/app/a.yml", "content_sha256": "ab", "content_withheld": "it is shaped like a secret"},
    ]
    assert host.events(record, "command_exit") == [{"stdout": "[masked:DSN] [masked:secret]"}]


def test_keys_typed_one_by_one_are_joined_and_masked(host):
    record = host.begin(env={"KEY": SECRET})
    for number, key in enumerate(f"echo {SECRET}\rexi"):
        host.gateway.emit(record.id, "stdin", {"command": "c", "typed": True, "content_base64": encoded(key.encode())})
        if number == 10:
            host.round()
            host.restart()
    host.end(record)
    assert [fields["content"] for fields in host.events(record, "stdin")] == ["echo [masked:KEY]\r", "exi"]


@pytest.mark.parametrize("step", ["before the upload", "after the upload", "before the save"])
def test_a_crash_neither_loses_nor_repeats_an_event(host, monkeypatch, step):
    record = host.begin()
    host.deny(record, "first")
    create_all = Traces.create_all

    def fail(self, objects):
        if step == "after the upload":
            create_all(self, objects)
            if not any(objects.values()):
                return
        raise EndpointConnectionError(endpoint_url="s3")

    monkeypatch.setattr(
        *((host.collector, "_save", lambda _: fail(None, {})) if "save" in step else (Traces, "create_all", fail))
    )
    with pytest.raises(EndpointConnectionError):
        host.round()
    monkeypatch.undo()
    host.deny(record, "second")
    host.restart()
    host.begin(record)
    host.end(record)
    assert [event["fields"].get("host") for event in host.events(record)] == [record.host, "first", "second", None]


def test_a_backlog_is_read_in_rounds_and_its_files_are_deleted(host, monkeypatch):
    monkeypatch.setattr(trace_feed, "FILE_BYTES", 500)
    monkeypatch.setattr(trace_collector, "ROUND_BYTES", 2000)
    record = host.begin()
    for number in range(40):
        (host.gateway if number % 3 else host.egress).emit(record.id, "step", {"number": number})
    host.end(record)
    assert [fields["number"] for fields in host.events(record, "step")] == list(range(40))
    assert len(list(trace_feed.feed_directory(host.machine, GATEWAY).iterdir())) == 1


def test_a_flood_is_counted_and_hides_neither_commands_nor_neighbours(host, monkeypatch):
    monkeypatch.setattr(trace_feed, "SHARE_SECONDS", 600)
    monkeypatch.setitem(trace_chain.MAX_EVENT_BYTES, "egress", 1000)
    record, neighbour = host.begin(), host.begin()
    monkeypatch.setattr(trace_feed, "SHARE_BYTES", 3000)
    for _ in range(100):
        host.deny(record)
    host.deny(neighbour)
    host.gateway.emit(record.id, "command", {})
    host.end(record)
    dropped = host.events(record, "dropped")
    assert len(dropped) == 2
    assert len(host.events(record, "egress")) + sum(fields["count"] for fields in dropped) == 100
    assert "command" in host.kinds(record)
    assert host.kinds(neighbour) == ["create", "egress"]


def test_a_full_feed_drops_events_and_says_so_later(host, monkeypatch):
    record = host.begin()
    with monkeypatch.context() as patch:
        patch.setattr(trace_feed, "BACKLOG_BYTES", 0)
        assert not host.gateway.emit(record.id, "command", {})
    assert host.gateway.emit(record.id, "command", {})
    host.round()
    assert host.events(record, "dropped")[0]["count"] == 1


def test_past_the_content_limit_only_digests_are_kept(host, monkeypatch):
    monkeypatch.setattr(trace_chain, "MAX_CONTENT_BYTES", 10)
    record = host.begin()
    for _ in range(2):
        host.gateway.emit(record.id, "file_write", {"content_sha256": "ab", "content_base64": encoded(b"x" * 20)})
    host.round()
    assert host.events(record, "file_write") == [
        {"content_sha256": "ab", "content": "x" * 20},
        {"content_sha256": "ab"},
    ]


@pytest.mark.parametrize("limit", [(secret_values, "MAX_SECRETS", 2), (trace_collector, "MAX_EARLY_BYTES", 0)])
def test_what_could_not_be_masked_is_not_stored(host, monkeypatch, limit):
    monkeypatch.setattr(*limit)
    record = host.claim()
    host.gateway.emit(record.id, "command", {"env": {"KEY": LATER}})
    host.round()
    host.begin(record)
    host.deny(record, LATER)
    host.end(record)
    assert set(host.kinds(record)) == {"create", "dropped", "end"}
    assert sum(fields["count"] for fields in host.events(record, "dropped")) == 2


def test_create_is_masked_even_with_too_many_values(host, monkeypatch):
    monkeypatch.setattr(secret_values, "MAX_SECRETS", 1)
    host.end(record := host.begin(env={"A": SECRET, "B": LATER}))
    assert host.events(record, "create")[0]["env"] == {"A": "[masked:A]", "B": "[masked:B]"}


def test_a_reader_fetches_only_its_own_parts(host, store, monkeypatch):
    noisy, quiet = host.begin(id="aaaaaaaa"), host.begin(id="bbbbbbbb")
    host.gateway.emit(noisy.id, "file_write", {"content_base64": encoded(random.Random(1).randbytes(200_000))})
    host.round()
    host.deny(noisy)
    host.round()
    sizes, get_object = [], store.s3.get_object
    monkeypatch.setattr(
        store.s3, "get_object", lambda **ask: (got := get_object(**ask), sizes.append(got["ContentLength"]))[0]
    )
    assert len(list(Traces(store).read(quiet.id))) == 1
    assert len(sizes) == 2
    assert sum(sizes) < 70_000
    assert host.kinds(noisy) == ["create", "file_write", "egress"]


def test_a_crowded_hosts_keys_fit_s3():
    lines = {f"{number:05}{'x' * 15}": [b"{}\n"] for number in range(400)}
    keys = [key for key, _ in segments.pack("i-0123456789abcdef0", 10**13 - 1, lines)]
    assert max(map(len, keys)) <= 1024
    assert sorted(tag for key in keys for tag in segments.tags_in(key)) == [name[:5] for name in lines]


def test_recent_denials_are_added_up(host, store):
    red, blue = host.begin(), host.begin(team="blue")
    host.deny(red)
    host.deny(red, "fine.example.com", allowed=True)
    host.round()
    host.deny(red)
    host.deny(blue, port=None)
    host.round()
    assert Traces(store).recent_denials(600) == [
        Denial("red", "example.com", 443, 2),
        Denial("blue", "example.com", None, 1),
    ]
    assert Traces(store).recent_denials(-600) == []


def test_stopping_uploads_what_is_left(host):
    record, stop = host.begin(), threading.Event()
    host.collector.end(host.kill(record))
    stop.set()
    host.collector.run(stop)
    assert host.kinds(record) == ["create", "end"]
