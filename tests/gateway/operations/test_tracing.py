"""From the SDK, through the gateway and the collector, to what S3 holds."""

import hashlib
import threading

import e2b
import pytest

from sandyard.gateway.operations import commands, files, running_command
from sandyard.spec.runtime.trace import MAX_KEPT_FILE, MAX_KEPT_OUTPUT, TraceSettings
from sandyard.store.traces import feed as trace_feed
from sandyard.store.traces.masking import MaskedDigest
from tests.support.control_plane.platform import make_settings
from tests.support.host.gateways import SH, running_gateways
from tests.support.host.traces import TracedHost
from tests.support.waiting import eventually

pytestmark = pytest.mark.slow

SECRET, OTHER = "from-create-123", "from-a-command-456"


def sha256(data):
    return hashlib.sha256(data).hexdigest()


@pytest.fixture
def traced(request, tmp_path, store):
    settings = make_settings(traces=TraceSettings(command_output=getattr(request, "param", True)), plain_env=["MODE"])
    with running_gateways(tmp_path, settings) as gateways:
        host = TracedHost(gateways.owner, store)
        record = host.begin(gateways.add(env={"KEY": SECRET}))
        yield host, record, gateways.sandbox(record, gateways.other)


def test_each_call_is_recorded_once_and_holds_no_secret(traced, tmp_path):
    host, record, box = traced
    small, large = f"{tmp_path}/{SECRET}", f"{tmp_path}/large"
    box.files.write(small, f"key={SECRET}")
    box.files.write(large, bytes(MAX_KEPT_FILE + 1))
    box.files.read(small)
    with pytest.raises(e2b.FileNotFoundException):
        box.files.read("/no/such")
    # The secret comes in two chunks: the second is printed only once the first has arrived.
    command = box.commands.run(
        "printf from-cre; read _; echo ate-123 $B", envs={"B": OTHER}, background=True, stdin=True, **SH
    )
    assert command.wait(on_stdout=lambda text: text == "from-cre" and command.send_stdin("\n")).stdout.startswith(
        SECRET
    )
    box.commands.run(f"head -c {MAX_KEPT_OUTPUT - 12} /dev/zero; echo {OTHER}; seq 30000; echo FAILED", **SH)
    host.round()

    first, second = host.events(record, "file_write")
    assert (first["path"], first["content"]) == (f"{tmp_path}/[masked:KEY]", "key=[masked:KEY]")
    assert (second["content_sha256"], "content" in second) == (sha256(bytes(MAX_KEPT_FILE + 1)), False)
    found, missing = host.events(record, "file_read")
    assert (found["content_sha256"], "No such file" in missing["error"]) == (sha256(b"key=[masked]"), True)
    assert host.events(record, "stdin")[0]["content"] == "\n"
    started, ended = host.events(record, "command"), host.events(record, "command_exit")
    assert [each["command"] for each in started] == [each["command"] for each in ended]
    assert (started[0]["env"], started[0]["timeout"], ended[0]["exit_code"]) == ({"B": "[masked:B]"}, 60, 0)
    assert (ended[0]["stdout"], ended[0]["stdout_sha256"]) == (
        "[masked:KEY] [masked:B]\n",
        sha256(b"[masked] [masked]\n"),
    )
    assert (ended[1]["stdout"].lstrip("\0"), ended[1]["stdout_truncated"]) == ("[masked:B]", True)
    assert ended[1]["stdout_tail"].endswith("\n30000\nFAILED\n")
    assert MAX_KEPT_OUTPUT + ended[1]["stdout_omitted"] + len(ended[1]["stdout_tail"]) == ended[1]["stdout_bytes"]
    stored = b"".join(host.lines(record)).decode()
    assert not any(secret in stored for secret in (SECRET, OTHER, record.token))


def test_terminals_and_changes_to_files_are_recorded(traced, tmp_path, monkeypatch):
    host, record, box = traced
    monkeypatch.setattr(files, "MAX_DIGESTED_FILE", 3)
    box.files.make_dir(folder := f"{tmp_path}/folder")
    box.files.write(f"{folder}/a", "four", metadata={"key": SECRET})
    box.files.rename(f"{folder}/a", f"{folder}/{SECRET}")
    box.files.list(folder)
    box.files.remove(folder)
    terminal = box.pty.create(e2b.PtySize(rows=2, cols=80), envs={"HOME": str(tmp_path)})
    box.pty.resize(terminal.pid, e2b.PtySize(rows=3, cols=90))
    box.pty.stream_input(terminal.pid, ["echo $KEY; exit\n"])
    terminal.wait()
    host.round()

    assert host.kinds(record)[:7] == ["create", "make_dir", "file_write", "move", "remove", "command", "resize"]
    (written,), (moved,), (started,), (typed,), (ended,) = (
        host.events(record, kind) for kind in ("file_write", "move", "command", "stdin", "command_exit")
    )
    assert (written["metadata"], written["content_bytes"], "content_sha256" in written) == (
        {"key": "[masked:KEY]"},
        4,
        False,
    )
    assert moved["destination"].endswith("/folder/[masked:KEY]")
    assert (started["terminal"], typed["command"]) == ([80, 2], started["command"])
    assert "[masked:KEY]\r\n" in ended["stdout"]


def test_a_plain_variable_is_not_masked(traced):
    host, record, box = traced
    box.commands.run("echo $MODE", envs={"MODE": "production"}, **SH)
    host.round()
    (started,), (ended,) = host.events(record, "command"), host.events(record, "command_exit")
    assert (started["env"], ended["stdout"]) == ({"MODE": "production"}, "production\n")
    assert ended["stdout_sha256"] == sha256(b"production\n")


def test_long_output_is_masked_off_the_event_loop(traced, monkeypatch):
    host, record, box = traced
    threads, update = set(), MaskedDigest.update

    def noting_the_thread(digest, chunk):
        threads.update([threading.current_thread().name.partition("_")[0]] if chunk else [])
        update(digest, chunk)

    monkeypatch.setattr(MaskedDigest, "update", noting_the_thread)
    box.commands.run("head -c 2000000 /dev/zero | tr '\\0' a; echo", envs={"LONG": "a" * 60_000}, **SH)
    host.round()
    (ended,) = host.events(record, "command_exit")
    assert (ended["stdout"], ended["stdout_sha256"], threads) == ("[masked:LONG]", sha256(b"[masked]\n"), {"digest"})


def test_a_password_typed_at_a_prompt_is_not_kept(traced, tmp_path):
    host, record, box = traced
    terminal = box.pty.create(e2b.PtySize(rows=24, cols=80), envs={"HOME": str(tmp_path)})
    shown = (chunk for _, _, chunk in terminal if chunk)

    def wait_for(words):
        seen = b""
        while words not in seen:
            seen += next(shown)

    box.pty.send_stdin(terminal.pid, b"PS1=$((6*7))\n")
    wait_for(b"42")
    box.pty.stream_input(terminal.pid, list("read -s -p $((7*8)) x\r"))
    wait_for(b"56")
    box.pty.stream_input(terminal.pid, list("hunter\r"))
    terminal.kill()
    host.round()
    typed = host.events(record, "stdin")
    assert [fields.get("content") for fields in typed[1:]] == ["read -s -p $((7*8)) x\r", *[None] * 7]
    assert not any("content_sha256" in fields for fields in typed)


@pytest.mark.parametrize("traced", [False], indirect=True)
def test_a_command_is_followed_after_its_client_has_gone(traced):
    host, record, box = traced
    # Enough to be muted, but not to be given up on, however late the agent takes note of that.
    size = running_command.MAX_UNWATCHED_OUTPUT * 15 // 8
    for script in ("read _; echo late; exit 4", f"read _; head -c {size} /dev/zero; exit 5"):
        command = box.commands.run(script, background=True, stdin=True, **SH)
        command.disconnect()
        command.send_stdin("\n")

    def endings():
        host.round()
        ended = {fields.get("exit_code"): fields for fields in host.events(record, "command_exit")}
        return len(ended) == 2 and ended

    ended = eventually(endings)
    assert (ended[4]["stdout_sha256"], "stdout" in ended[4]) == (sha256(b"late\n"), False)
    assert "stdout_sha256" not in ended[5]


def test_the_trace_says_when_a_command_is_not_followed(traced, monkeypatch):
    host, record, box = traced
    monkeypatch.setattr(commands, "MAX_UNWATCHED", 0)
    command = box.commands.run("cat", background=True, stdin=True, **SH)
    command.disconnect()

    def endings():
        host.round()
        return host.events(record, "command_exit")

    assert [ending["error"] for ending in eventually(endings)] == ["the gateway stopped following it"]
    command.kill()


def test_no_command_runs_unrecorded(box, tmp_path, monkeypatch):
    monkeypatch.setattr(trace_feed, "SHARE_BYTES", 0)
    with pytest.raises(e2b.RateLimitException, match="no command runs unrecorded"):
        box.commands.run(f"touch {tmp_path}/ran")
    assert not (tmp_path / "ran").exists()
