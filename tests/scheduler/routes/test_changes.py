"""The route for changes: which disk it compares in each state, its pages, and the final disk's life."""

import math
import time

import pytest
from e2b import RateLimitException, Sandbox
from typer.testing import CliRunner

from sandyard.cli.main import app
from sandyard.scheduler import changes as changes_function
from sandyard.scheduler.cleanup.retention import GRACE_SECONDS, Retention
from sandyard.spec.runtime.settings import TeamSettings
from sandyard.store.changes import Page, Reports
from sandyard.store.workspaces.checkpoints import Checkpoint, snapshot_of
from tests.support.control_plane.platform import make_settings, publish, serve_api_to_sdk
from tests.support.disks import Disks, write_tree
from tests.support.host.snapshots import cache_in, read
from tests.support.waiting import eventually

KEEP = {"sandyard.keep_disk": "2h"}


@pytest.fixture
def compared(store, call, tmp_path, monkeypatch):
    """Asks for changes, and gives the texts of the two disks that the function was told to compare."""
    comparisons, cache = {}, cache_in(tmp_path / "reader", store)

    def start(_function, job):
        comparisons[job.comparison.checkpoint, bool(job.comparison.since)] = job.comparison
        Reports(store).put_page(job.comparison, 0, Page())
        store.leases.release(job.comparison.lease, job.holder)

    def text(checkpoint):
        return checkpoint and read(cache, snapshot_of(checkpoint))["disk"].decode().partition(" ")[2]

    def compared(name, since=None):
        status, content, _ = call("GET", f"/sandboxes/{name}/changes" + (f"?since={since}" if since else ""))
        assert status == 200, content
        comparison = comparisons[content["checkpoint"], bool(since)]
        return text(comparison.since), text(comparison.checkpoint)

    monkeypatch.setattr(store.changes_function, "start", start)
    return compared


def kept_box(fleet, **options):
    box = Sandbox.create(metadata=KEEP, **options)
    fleet.write(box.sandbox_id, " work")
    return box


def sweep(store, *times_later):
    for later in times_later:
        Retention(store, time.time() + later).run(math.inf)


def test_a_workspace_is_compared_as_it_is_now_and_is_neither_stopped_nor_woken(store, fleet, box, compared):
    assert compared(box.sandbox_id) == (None, "work")
    snapshot = box.create_snapshot("early").snapshot_id
    fleet.write(box.sandbox_id, " more")
    assert compared(box.sandbox_id, since="early") == ("work", "work more")
    assert compared(snapshot) == (None, "work")
    fleet.write(box.sandbox_id, " paused")
    box.pause()
    assert compared(box.sandbox_id) == (None, "work more paused")
    record = store.workspaces.get(box.sandbox_id)
    assert (record.state, record.generation) == ("paused", 0)


def test_other_teams_see_nothing_and_a_disk_that_was_not_kept_is_gone(store, box, call):
    snapshot, blue = box.create_snapshot().snapshot_id, {"X-API-Key": store.api_keys.create("blue", "ci", 0)}
    theirs = call("POST", "/sandboxes", {"templateID": "base"}, blue)[1]["sandboxID"]
    for target in (f"{box.sandbox_id}/changes", f"{snapshot}/changes", f"{theirs}/changes?since={snapshot}"):
        assert call("GET", f"/sandboxes/{target}", headers=blue)[0] == 404
    assert call("GET", f"/sandboxes/{theirs}/changes?nextToken=0.0.{snapshot}", headers=blue)[0] == 410
    box.kill()
    assert call("GET", f"/sandboxes/{box.sandbox_id}/changes", headers=blue)[0] == 404
    assert call("DELETE", f"/sandboxes/{box.sandbox_id}/disk", headers=blue)[0] == 404
    status, content, _ = call("GET", f"/sandboxes/{box.sandbox_id}/changes")
    assert (status, "sandyard.keep_disk" in content["message"]) == (410, True)


def test_a_slow_upload_is_waited_for_with_a_token_and_no_second_checkpoint(box, s3_outage, call, compared, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("sandyard.scheduler.lifecycle.deadline.WAIT_SECONDS", 0.3)
        status, pending, _ = call("GET", f"/sandboxes/{box.sandbox_id}/changes")
    assert (status, pending["changes"]) == (202, [])
    s3_outage.clear()
    status, page, _ = call("GET", f"/sandboxes/{box.sandbox_id}/changes?nextToken={pending['nextToken']}")
    assert (status, page["checkpoint"], page["nextToken"]) == (200, pending["checkpoint"], None)


def test_the_final_disk_is_kept_however_the_workspace_ends(store, fleet, host, compared, monkeypatch):
    killed, expired, paused, resumed, pausing = boxes = [kept_box(fleet) for _ in range(5)]
    paused.pause()
    resumed.pause()
    resumed.connect()
    fleet.write(resumed.sandbox_id, " again")
    expired.set_timeout(0)
    for box in (killed, paused, resumed):
        box.kill()

    def killed_meanwhile(workspace_id, *arguments, capture=host.machines.capture, **options):
        capture(workspace_id, *arguments, **options)
        if workspace_id == pausing.sandbox_id:
            pausing.kill()

    monkeypatch.setattr(host.machines, "capture", killed_meanwhile)
    with pytest.raises(Exception, match="not found"):
        pausing.pause()
    assert [compared(box.sandbox_id)[1] for box in boxes] == ["work", "work", "work", "work again", "work"]
    eventually(lambda: all(store.workspaces.get(box.sandbox_id).is_released for box in boxes))


def test_a_final_disk_that_cannot_be_saved_does_not_hold_up_the_end(store, fleet, host, call):
    box, host.machines.broken["capture"] = kept_box(fleet), "no space"
    box.kill()
    eventually(lambda: store.workspaces.get(box.sandbox_id).is_released)
    status, content, _ = call("GET", f"/sandboxes/{box.sandbox_id}/changes")
    assert (status, content["message"].endswith("no space")) == (410, True)


def test_a_forks_start_and_final_disk_last_as_long_as_was_asked(store, fleet, host, call, compared):
    with kept_box(fleet) as parent:
        [fork] = parent.fork()
    fleet.write(fork.sandbox_id, " forked")
    fork.pause()
    fork.connect()
    fork.kill()
    eventually(lambda: all(store.workspaces.get(box.sandbox_id).is_released for box in (parent, fork)))
    sweep(store, *range(GRACE_SECONDS + 1, 5 * GRACE_SECONDS, GRACE_SECONDS + 1))
    assert compared(fork.sandbox_id, since="start") == ("work", "work forked")
    sweep(store, *range(7201, 7201 + 4 * GRACE_SECONDS, GRACE_SECONDS + 1))
    assert list(store.checkpoints.of_team("red", snapshots=False)) == []


def test_a_final_disk_counts_as_a_paused_workspace_until_it_is_deleted(store, fleet, host, call):
    publish(store, make_settings(teams={"red": TeamSettings(images=["base"], max_paused=1)}))
    box = kept_box(fleet)
    box.pause()
    assert call("DELETE", f"/sandboxes/{box.sandbox_id}/disk")[0] == 409
    box.kill()
    with pytest.raises(RateLimitException, match="1 paused"):
        Sandbox.create(metadata=KEEP)
    assert call("DELETE", f"/sandboxes/{box.sandbox_id}/disk")[0] == 204
    assert call("GET", f"/sandboxes/{box.sandbox_id}/changes")[0] == 410
    assert Sandbox.create(metadata=KEEP).kill()


@pytest.mark.parametrize("value", ["yes", "30", "8d", ""])
def test_a_bad_time_to_keep_the_disk_is_refused(call, value):
    status, content, _ = call("POST", "/sandboxes", {"templateID": "base", "metadata": {"sandyard.keep_disk": value}})
    assert (status, "sandyard.keep_disk" in content["message"]) == (400, True)


def test_one_forks_bad_time_to_keep_the_disk_leaves_no_other_fork_behind(store, box, call):
    forks = {"count": 2, "metadata": [KEEP, {"sandyard.keep_disk": "yes"}]}
    assert call("POST", f"/sandboxes/{box.sandbox_id}/fork", forks)[0] == 400
    assert [each.id for each in store.workspaces.of_team("red")] == [box.sandbox_id]


@pytest.fixture
def snapshot(store, tmp_path, monkeypatch):
    """The id of a snapshot of a real disk with five new files, which the real function compares, three to a page."""
    disks = Disks(store, tmp_path, write_tree(tmp_path / "tree", {"app/old": ""}), size="8M")
    name = disks.checkpoint(*((f"/app/{number}", f"{number}\n") for number in range(5)))
    about = {"team": "red", "workspace": "w", "image": "base", "version": "1", "host": "i-1"}
    store.checkpoints.add(Checkpoint(id=name, kind="snapshot", created_at=time.time(), is_saved=True, **about))
    monkeypatch.setattr("sandyard.changes.report.MAX_PAGE_ENTRIES", 3)
    monkeypatch.setattr(store.changes_function, "start", lambda _, job: changes_function.run(store, job))
    return name


def test_pages_follow_each_other_to_the_end(call, snapshot):
    pages, more = [], ""
    while more is not None:
        _, page, headers = call("GET", f"/sandboxes/{snapshot}/changes?limit=2&path=/app/{more}")
        assert (page["total"], headers.get("x-next-token", [None])) == (5, [page["nextToken"]])
        pages.append([change["path"] for change in page["changes"]])
        more = page["nextToken"] and f"&nextToken={page['nextToken']}"
    assert pages == [["/app/0", "/app/1"], ["/app/2"], ["/app/3", "/app/4"]]


@pytest.mark.parametrize(
    ("query", "status"),
    [
        *(
            (query, 400)
            for query in ("path=app", "exclude=a/b", "limit=0", "nextToken=x", "nextToken=9.0.{}", "what=1")
        ),
        ("since=nothing", 404),
        ("path=/nowhere", 422),
    ],
)
def test_a_bad_parameter_is_refused(call, snapshot, query, status):
    assert call("GET", f"/sandboxes/{snapshot}/changes?{query.format(snapshot)}")[0] == status


def test_a_function_that_keeps_failing_is_not_started_for_ever(store, call, snapshot, monkeypatch):
    monkeypatch.setattr(
        store.changes_function, "start", lambda _, job: store.leases.release(job.comparison.lease, job.holder)
    )
    assert call("GET", f"/sandboxes/{snapshot}/changes")[0] == 500


def test_the_command_prints_every_page_with_a_key_alone(store, snapshot, monkeypatch):
    with serve_api_to_sdk(store, monkeypatch):
        patch, names = (CliRunner().invoke(app, ["diff", snapshot, "/app", *more]) for more in ([], ["--names"]))
    assert (patch.exception, names.exception) == (None, None)
    assert (patch.stdout.count("new file mode"), patch.stdout.endswith("+++ b/4\n@@ -0,0 +1 @@\n+4\n")) == (5, True)
    assert names.stdout.splitlines() == [f"added    /app/{number}" for number in range(5)]
