"""What retention keeps and deletes, from records alone."""

import json
import math
import os
import time
from types import SimpleNamespace

import pytest
from botocore.exceptions import ClientError
from typer.testing import CliRunner

from sandyard.cli.main import app
from sandyard.cli.stack import keys, status, usage
from sandyard.cli.workspace import kill
from sandyard.scheduler import tick
from sandyard.scheduler.cleanup.retention import GRACE_SECONDS, KEEP_REMOVED_IMAGE_SECONDS, Retention
from sandyard.scheduler.images.releases import advance_images
from sandyard.spec.image.model import ImageSpec
from sandyard.spec.runtime.settings import ImageSettings, TeamSettings
from sandyard.spec.units import DAY
from sandyard.store.images.releases import Release
from sandyard.store.retention_progress import RetentionProgress
from sandyard.store.snapshots.bucket import Snapshots
from sandyard.store.workspaces.checkpoints import Checkpoint, snapshot_of
from sandyard.store.workspaces.model import Capture
from tests.support.control_plane.platform import make_settings, publish, serve_api_to_sdk
from tests.support.control_plane.records import add_workspace, claim_for, good_build, ready_host
from tests.support.host.snapshots import cache_in, noise, put

YEAR = 365 * DAY
ONLY_BLUE = {"blue": TeamSettings(images=["base"])}
OTHER_IMAGE = {"other": ImageSettings(spec=ImageSpec())}


def running(store, team="red", **fields):
    workspace = add_workspace(store, ready_host(store), claim_for(team, **fields))
    return store.workspaces.mark_running(workspace, None)


def checkpoint_of(store, workspace, kind, is_saved=True):
    described = {name: getattr(workspace, name) for name in ("team", "image", "version", "host")}
    checkpoint = Checkpoint(
        id=Capture(kind=kind).id,
        kind=kind,
        workspace=workspace.id,
        created_at=time.time(),
        is_saved=is_saved,
        **described,
    )
    store.checkpoints.add(checkpoint)
    return checkpoint


def paused(store, **fields):
    workspace = running(store, **fields)
    capture = Capture(id=checkpoint_of(store, workspace, "pause").id, kind="pause")
    store.pauses.captured(store.pauses.ask(workspace, capture, time.time()), capture, time.time())
    store.pauses.no_longer_unsaved(workspace.id, capture.id)
    store.workspaces.release(store.workspaces.get(workspace.id), time.time())
    return store.workspaces.get(workspace.id)


def sweep(store, *times_later):
    for later in times_later:
        Retention(store, time.time() + later).run(math.inf)


def state(store, workspace):
    return store.workspaces.get(workspace.id).state


@pytest.fixture
def sandyard(store, monkeypatch):
    stack = SimpleNamespace(store=store, outputs={})
    for module in (keys, kill, status, usage):
        monkeypatch.setattr(module, "open_stack", lambda _: stack)

    def run(*arguments):
        return CliRunner().invoke(app, arguments)

    run.stack = stack
    return run


def test_by_default_only_what_its_owner_set_to_expire_does(store, call):
    kept, asked = paused(store), paused(store, keep_paused=30 * DAY)
    snapshot = checkpoint_of(store, asked, "snapshot")
    assert call("GET", f"/sandboxes/{kept.id}")[1]["expiresAt"] is None
    assert call("GET", f"/sandboxes/{asked.id}")[1]["expiresAt"]

    sweep(store, 29 * DAY)
    assert state(store, asked) == "paused"
    sweep(store, 31 * DAY, YEAR, 150 * YEAR, 151 * YEAR)
    assert (state(store, kept), state(store, asked)) == ("paused", "ended")
    assert [store.checkpoints.get(each).is_usable for each in (kept.source, snapshot.id)] == [True, True]
    assert store.checkpoints.get(asked.source) is None
    assert store.builds.get(kept.version_name).is_usable


def test_a_snapshot_whose_long_upload_has_just_ended_is_not_taken_for_abandoned(store, monkeypatch):
    listed = checkpoint_of(store, running(store), "snapshot", is_saved=False)
    store.checkpoints.mark_saved(listed.id)
    monkeypatch.setattr(store.checkpoints, "of_team", lambda *_, **__: [listed])  # as an index that lags has it
    sweep(store, GRACE_SECONDS + 1)
    assert store.checkpoints.get(listed.id).is_usable


def test_a_pass_goes_on_where_the_last_tick_ran_out_of_time(store):
    due = [paused(store, keep_paused=1)]
    parent = paused(store)
    forked = checkpoint_of(store, parent, "fork")
    fork = running(store, source=forked.id)
    due += [paused(store, team="blue", keep_paused=1), paused(store, keep_paused=1)]
    for _ in range(2):
        good_build(store)
    store.releases.save(Release(image="base", current=good_build(store).version))
    publish(store, make_settings({"base": ImageSettings(spec=ImageSpec(), keep=1)}))

    passes, later = 0, 0
    while passes < 4:
        later += 100
        assert later < 10_000
        Retention(store, time.time() + later).run(deadline=0)
        passes += RetentionProgress(store).load() is None
    assert [state(store, each) for each in due] == ["ended"] * 3
    assert [store.checkpoints.get(each.source) for each in due] == [None] * 3
    assert [store.checkpoints.get(each.source).is_usable for each in (parent, fork)] == [True, True]
    assert {build.name for build in store.builds.of_image("base")} == {
        fork.version_name,
        store.releases.all()["base"].current.name,
    }


def test_nothing_is_deleted_by_a_pass_that_began_before_it_was_hidden(store):
    snapshot = checkpoint_of(store, running(store, team="blue"), "snapshot")
    Retention(store, time.time()).run(deadline=0)
    store.checkpoints.mark_deleted(snapshot, time.time())
    sweep(store, DAY)
    assert store.checkpoints.get(snapshot.id)
    sweep(store, DAY)
    assert store.checkpoints.get(snapshot.id) is None


@pytest.mark.parametrize("seen_by", ["the tick", "the API"])
def test_a_removed_teams_keys_stay_dead_when_its_name_comes_back(store, call, seen_by):
    others = {"X-API-Key": store.api_keys.create("blue", "ci", 0)}
    sweep(store, 0)
    publish(store, make_settings(teams=ONLY_BLUE))
    if seen_by == "the tick":
        sweep(store, 0)
    else:
        assert call("GET", "/v2/sandboxes")[0] == 401
    publish(store, make_settings())
    code, reply, _ = call("GET", "/v2/sandboxes")
    assert (code, "ended the key for good" in reply["message"]) == (401, True)
    for headers in (others, {"X-API-Key": store.api_keys.create("red", "new", 0)}):
        assert call("GET", "/v2/sandboxes", headers=headers)[0] == 200


def test_a_removed_teams_work_is_paused_kept_and_shown(store, call, sandyard, monkeypatch, tmp_path):
    busy, asleep, neighbour = running(store), paused(store), running(store, team="blue")
    snapshot = checkpoint_of(store, asleep, "snapshot")
    for checkpoint_id, blocks in ((asleep.source, 2), (snapshot.id, 5)):
        put(cache_in(tmp_path, store), snapshot_of(checkpoint_id), {"disk": noise(blocks, seed=blocks)})
    assert call("GET", "/v2/sandboxes")[0] == 200  # no tick has seen the team
    publish(store, make_settings(teams=ONLY_BLUE))
    sweep(store, 0, YEAR, 2 * YEAR)

    assert [state(store, each) for each in (busy, asleep, neighbour)] == ["pausing", "paused", "running"]
    blue, red = json.loads(sandyard("usage", "--json").stdout)
    assert (blue["removed"], blue["paused"], blue["snapshot_bytes"], blue["stranded"]) == (False, 0, 0, 0)
    assert (red["removed"], red["paused"], red["snapshots"], red["stranded"]) == (True, 1, 1, 2)
    assert 0 < red["paused_bytes"] < red["snapshot_bytes"] == Snapshots(store).size(snapshot_of(snapshot.id))
    assert "red (removed)" in sandyard("usage").stdout
    shown = {line.split()[0]: line for line in sandyard("status").stdout.splitlines() if line}
    assert shown[asleep.id].endswith("stranded: team removed")
    assert " red " in sandyard("key", "list").stdout

    context = SimpleNamespace(get_remaining_time_in_millis=lambda: 60_000)
    monkeypatch.setattr(tick, "store_from_environment", lambda: store)
    monkeypatch.setattr(store.ticks, "_invoke", lambda _, event: tick.handler(event, context))
    store.ticks.ask_to_kill("tick", neighbour.id)
    with serve_api_to_sdk(store, monkeypatch):
        sandyard.stack.outputs["apiUrl"] = "http://127.0.0.1:1"
        assert sandyard("kill", asleep.id).exit_code != 0  # the SDK is pointed at another stack
        sandyard.stack.outputs["apiUrl"] = os.environ["E2B_API_URL"]
        assert sandyard("kill", neighbour.id).exit_code != 0
        assert (sandyard("kill", asleep.id).stdout, state(store, neighbour)) == (f"{asleep.id}\n", "running")
    assert store.workspaces.get(asleep.id).end_reason == "killed"


def test_retention_runs_although_aws_refuses_the_chores_before_it(store, monkeypatch):
    def refuse(*_):
        raise ClientError({"Error": {"Code": "AccessDeniedException"}}, "BatchWriteItem")

    for name in ("report_platform", "note_scheduled_events", "archive_runs"):
        monkeypatch.setattr(tick, name, refuse)
    expired = paused(store, delete_at=1)
    with pytest.raises(ClientError, match="AccessDeniedException"):
        tick._run_housekeeping(store, time.time() + 60)
    assert store.workspaces.get(expired.id).end_reason


def put_back(store):
    """The version that `base` then hands out, and the states of its builds."""
    publish(store, make_settings())
    for _ in range(2):
        advance_images(store, store.settings.current(), {}, time.time())
    return store.releases.all()["base"].current, [build.state for build in store.builds.of_image("base")]


@pytest.mark.parametrize(("has_work", "away"), [(False, 900), (True, 900), (True, YEAR)])
def test_an_image_that_is_put_back_hands_out_what_it_did(store, sandyard, has_work, away):
    workspace = has_work and paused(store)
    store.releases.save(Release(image="base", current=(newest := good_build(store).version)))
    publish(store, make_settings(OTHER_IMAGE))
    sweep(store, 0, away, away + 900)
    assert ("stranded: image removed" in sandyard("status").stdout) == has_work
    assert put_back(store)[0] == newest
    sweep(store, away + 900)
    assert store.builds.get(newest.name).is_usable
    assert not workspace or store.builds.get(workspace.version_name).is_usable


def test_a_removed_image_that_nothing_uses_goes_after_a_week_and_is_built_again(store):
    ready_host(store)
    publish(store, make_settings(OTHER_IMAGE))
    sweep(store, 0, KEEP_REMOVED_IMAGE_SECONDS + 1)
    assert put_back(store) == (None, ["queued"])


def test_a_release_that_names_a_deleted_version_is_repaired_and_rebuilt(store):
    oldest, deleted = good_build(store), good_build(store)
    store.releases.save(Release(image="base", current=deleted.version))
    store.releases.hold("base", deleted.id)
    store.builds.forget(deleted)
    assert put_back(store) == (oldest.version, ["queued", "good"])


def test_removing_a_delete_marker_brings_a_snapshot_back(store, tmp_path):
    """As docs/guides/operations.md describes."""
    s3, bucket, snapshots = store.s3, store.bucket, Snapshots(store)
    put(cache_in(tmp_path, store), "checkpoints/one", {"disk": noise(2)})
    manifest = snapshots.manifest("checkpoints/one")
    assert not snapshots.create_manifest(manifest)
    snapshots.delete("checkpoints/one")
    assert (snapshots.exists("checkpoints/one"), snapshots.ids()) == (False, [])
    for marker in s3.list_object_versions(Bucket=bucket, Prefix="snapshots/manifests/")["DeleteMarkers"]:
        s3.delete_object(Bucket=bucket, Key=marker["Key"], VersionId=marker["VersionId"])
    assert snapshots.manifest("checkpoints/one") == manifest


def test_a_removed_teams_templates_are_kept_and_shown(store, call, sandyard):
    call("POST", "/v3/templates", {"name": "app"})
    publish(store, make_settings(teams=ONLY_BLUE))
    sweep(store, 0, YEAR)
    _, red = json.loads(sandyard("usage", "--json").stdout)
    assert (red["removed"], red["templates"], red["stranded"]) == (True, 1, 1)
