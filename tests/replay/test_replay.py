"""Runs through a real gateway and agent, whose "image" is a folder that is emptied for each workspace."""

import json
import shutil
import signal
import time
from types import SimpleNamespace

import e2b
import pytest
import typer
from typer.testing import CliRunner

from sandyard.cli.workspace import replay
from sandyard.client import api, sdk, traces
from sandyard.client.errors import CliError
from sandyard.spec.egress.restriction import NetworkRestriction
from sandyard.spec.runtime.trace import MAX_KEPT_FILE
from sandyard.store.traces.masking import Masker
from sandyard.store.workspaces.model import Capture
from tests.support.control_plane.platform import make_settings, serve_api_to_sdk
from tests.support.host.gateways import SH, running_gateways
from tests.support.host.traces import TracedHost

pytestmark = pytest.mark.slow

SECRET = "from-create-123"


@pytest.fixture
def lab(tmp_path, store, monkeypatch):
    with running_gateways(tmp_path, make_settings(plain_env=["MODE"])) as gateways:
        host, disk = TracedHost(gateways.owner, store), tmp_path / "disk"
        disk.mkdir()
        record = host.begin(gateways.add(env={"KEY": SECRET}, network=NetworkRestriction(allow_out=["example.com"])))
        store.workspaces.add(record)
        lab = SimpleNamespace(
            box=gateways.sandbox(record), disk=disk, outside=tmp_path / "outside", host=host, record=record, updates=[]
        )

        def create(image, envs, **options):
            shutil.rmtree(disk)
            disk.mkdir()
            lab.created = {"image": image, **options}
            box = gateways.sandbox(gateways.add(env=envs))
            box.kill = box.set_timeout = lambda *seconds: lab.created.update(kept=bool(seconds))
            box.update_network = lambda update: lab.updates.append((update, [path.name for path in disk.iterdir()]))
            return box

        def run_replay(*arguments, of=record):
            if store.workspaces.get(record.id).state != "ended":
                host.end(record)
            app = typer.Typer()
            app.command()(replay.replay)
            return CliRunner().invoke(app, [of.id, *arguments], catch_exceptions=False)

        lab.replay, lab.gateways = run_replay, gateways
        lab.sh = lambda script, **options: lab.box.commands.run(
            script, cwd=str(disk), shell=["/bin/sh", "-c"], **options
        )
        monkeypatch.setattr(e2b.Sandbox, "create", create)
        monkeypatch.setattr(sdk, "point_sdk_at", lambda *_: None)
        monkeypatch.setattr(signal, "signal", lambda *_: None)
        monkeypatch.setattr(api, "open_stack", lambda _: SimpleNamespace(store=store))
        monkeypatch.setattr(traces, "UPLOAD_SECONDS", -600)
        yield lab


def results(result):
    return [step["result"] for step in json.loads(result.stdout)["steps"]]


def test_every_kind_of_step_is_repeated(lab):
    files, disk = lab.box.files, lab.disk
    files.write(f"{disk}/a", b"\xff\x00", metadata={"by": "me"})
    files.write(f"{disk}/empty", "")
    files.make_dir(f"{disk}/d")
    files.make_dir(f"{disk}/d")
    files.rename(f"{disk}/a", f"{disk}/d/b")
    files.remove(f"{disk}/empty")
    sleeper, reader = lab.sh("sleep 600", background=True), lab.sh("cat | tee typed", background=True, stdin=True)
    reader.send_stdin("hello")
    reader.close_stdin()
    reader.wait()
    sleeper.kill()
    with pytest.raises(e2b.CommandExitException):
        sleeper.wait()
    with pytest.raises(e2b.CommandExitException):
        lab.sh("cat d/b; seq 30000; echo $KEY $OTHER >&2; exit 3", envs={"OTHER": "from-a-command"})

    result = lab.replay("--json", "--env", "KEY=another-value", "--env", "OTHER=yet-another")
    assert (result.exit_code, results(result)) == (0, ["same"] * 8)
    assert {path.name: path.read_bytes() for path in disk.rglob("*") if path.is_file()} == {
        "b": b"\xff\0",
        "typed": b"hello",
    }
    assert files.get_info(f"{disk}/d/b").metadata == {"by": "me"}
    assert {"image": "base:v1", "allow_internet_access": False, "kept": False}.items() <= lab.created.items()


@pytest.mark.parametrize(
    ("script", "words"),
    [
        ("cat ../outside", "+\\x1b[2Jnew"),
        ("grep -q old ../outside", "it exited with 1; in the trace it exited with 0"),
        ("seq 30000; cat ../outside", "+\\x1b[2Jnew"),
        ("seq 30000; cat ../outside; seq 30000", "stdout differs in bytes that the trace did not keep"),
    ],
)
def test_the_first_difference_is_reported(lab, script, words):
    lab.outside.write_text("old")
    for step in ("touch first", script, "touch last"):
        lab.sh(step)
    lab.outside.write_text("\x1b[2Jnew")
    result = lab.replay()
    assert (result.exit_code, words in result.stdout) == (1, True)
    assert result.stdout.endswith("Step 2 is the first that differs.\n")
    assert [path.name for path in lab.disk.iterdir()] == ["first"]


def test_until_leaves_the_workspace_at_that_step(lab):
    for number in range(1, 4):
        lab.sh(f"echo {number} >> steps")
    result = lab.replay("--until", "2", "--json")
    assert (results(result), (lab.disk / "steps").read_text(), lab.created["kept"]) == (["same"] * 2, "1\n2\n", True)
    with pytest.raises(CliError, match="the trace has 3 steps"):
        lab.replay("--until", "4")


def test_what_cannot_be_repeated_is_named_and_not_run(lab):
    lab.box.files.write(f"{lab.disk}/large", bytes(MAX_KEPT_FILE + 1))
    lab.box.files.write(f"{lab.disk}/key", SECRET)
    lab.sh(f"touch {SECRET}")
    lab.sh("touch needs", envs={"TOKEN": "from-a-command"})
    result = lab.replay()
    assert (result.exit_code, list(lab.disk.iterdir())) == (3, [])
    for words in (
        "did not keep its 262145 bytes",
        "content holds a masked",
        "it holds a masked",
        "--env TOKEN=",
        "The replay is incomplete: 4 skipped",
    ):
        assert words in result.stdout
    assert "KEY was masked" in result.stderr


def test_it_has_the_runs_network_only_if_asked(lab):
    lab.sh("touch before")
    lab.host.deny(lab.record, allowed=True)
    lab.host.gateway.emit(lab.record.id, "network", {"network": {"allow_internet_access": False}})
    lab.sh("touch after")
    assert "--network sends its requests again" in lab.replay().stderr
    assert (lab.created["allow_internet_access"], lab.updates) == (False, [])
    assert lab.replay("--network").exit_code == 0
    assert (lab.created["allow_internet_access"], lab.created["network"]["allow_out"]) == (True, ["example.com"])
    assert lab.updates == [({"deny_out": [], "allow_internet_access": False}, ["before"])]


def test_a_trace_that_lacks_events_is_an_incomplete_replay(lab):
    lab.sh("seq 30000; echo $MODE", envs={"MODE": "production"})
    lab.host.gateway.emit(lab.record.id, "dropped", {"count": 2})
    result = lab.replay("--json")
    assert (result.exit_code, results(result), json.loads(result.stdout)["complete"]) == (3, ["same"], False)


def test_a_trace_whose_masks_have_no_names_is_still_replayed(lab, monkeypatch):
    with monkeypatch.context() as older:
        older.setattr(Masker, "_mask_for", lambda *_: b"[masked]")
        lab.sh("echo $OTHER > kept; seq 30000; echo $KEY", envs={"OTHER": "from-a-command"})
        lab.sh("cat kept")
        lab.sh(f"touch {SECRET}")
        lab.host.round()
    result = lab.replay("--json", "--env", "KEY=another-value", "--env", "OTHER=yet-another")
    assert results(result) == ["same", "same", "skipped"]


def test_a_fork_is_replayed_through_its_parents(lab, store, monkeypatch):
    """With a key alone. The workspaces share a disk here, so the parent's later step writes elsewhere."""
    host, records = lab.host, [lab.record]
    lab.sh("echo first >> steps")
    for kind, env in (("fork", {}), ("snapshot", {"ADDED": "second"})):
        host.collector.note_checkpoint(records[-1], capture := Capture(kind=kind), began_at := time.time())
        host.collector.note_checkpoint(records[-1], capture, began_at)
        lab.gateways.sandbox(records[-1]).commands.run("touch ../after-the-fork", cwd=str(lab.disk), **SH)
        child = lab.gateways.add(parent=records[-1].id, source=capture.id, env={"KEY": SECRET, **env})
        store.workspaces.add(host.begin(child))
        lab.gateways.sandbox(child).commands.run(f"echo {kind} $ADDED >> steps; cat steps", cwd=str(lab.disk), **SH)
        records.append(child)
        host.collector.note_secrets(records[-2], capture.id)
    host.end(records[-1])
    assert (host.kinds(records[0]).count("fork"), host.events(records[2])[0]["fields"]["parent"]) == (1, records[1].id)
    (after := lab.disk.parent / "after-the-fork").unlink()

    with serve_api_to_sdk(store, monkeypatch):
        monkeypatch.setattr(api, "open_stack", None)
        result = lab.replay("--json", of=records[-1])
        steps = [(step["workspace"], step["step"], step["result"]) for step in json.loads(result.stdout)["steps"]]
        assert (result.exit_code, steps) == (0, [(record.id, 1, "same") for record in records])
        assert ((lab.disk / "steps").read_text(), after.exists()) == ("first\nfork\nsnapshot second\n", False)
        assert f"1 of {records[1].id}  same" in lab.replay("--until", "0", of=records[-1]).stdout
        assert (lab.disk / "steps").read_text() == "first\nfork\n"
