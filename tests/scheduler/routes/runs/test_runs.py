import math
import random
import time
from urllib.parse import quote, urlencode

import pytest
from e2b import Sandbox

from sandyard.scheduler.cleanup.run_archive import archive_runs
from sandyard.scheduler.routes.timestamps import timestamp
from sandyard.spec.units import DAY
from sandyard.store.runs import records, terms
from tests.support.control_plane.platform import TABLE
from tests.support.control_plane.records import add_workspace, claim_for, ready_host

ODD = {"a b&c=%": "<é>+%20,"}


@pytest.fixture
def add(store):
    host = ready_host(store)

    def add(end=None, team="red", **fields):
        workspace = add_workspace(store, host, claim_for(team, **fields))
        if end == "killed":
            store.workspaces.kill(workspace.id, team, time.time())
        elif end:
            store.workspaces.fail(workspace, time.time(), end, "why")
        return workspace.id

    return add


@pytest.fixture
def listed(call):
    def listed(metadata=None, **query):
        if metadata:
            query["metadata"] = urlencode({quote(name): quote(value) for name, value in metadata.items()})
        ids = []
        while True:
            status, page, headers = call("GET", f"/runs?{urlencode(query)}")
            assert (status, len(page) <= query.get("limit", 100)) == (200, True), page
            ids += [run["sandboxID"] for run in page]
            if "x-next-token" not in headers:
                return ids
            query["nextToken"] = headers["x-next-token"][0]

    return listed


def test_a_run_outlives_its_record_and_has_no_secrets(store, call, add, listed, mocked_session):
    run_id = add("failed", metadata=ODD, env={"KEY": "not-for-the-list"}, key_name="ci")
    before = call("GET", f"/runs/{run_id}")[1]
    archive_runs(store, math.inf)
    assert list(store.workspaces.ended_of_team("red")) == []
    dynamo = mocked_session.client("dynamodb")
    dynamo.delete_item(TableName=TABLE, Key={"pk": {"S": f"workspace#{run_id}"}, "sk": {"S": "-"}})

    assert call("GET", f"/runs/{run_id}")[1] == before
    assert {"state": "ended", "endReason": "failed", "endDetail": "why", "metadata": ODD}.items() <= before.items()
    assert listed(ODD) == [run_id]
    kept = [item for item in dynamo.scan(TableName=TABLE)["Items"] if item["pk"]["S"] == f"run#{run_id}"]
    assert [round((int(item["ttl"]["N"]) - time.time()) / DAY) for item in kept] == [90] * 5
    assert "not-for-the-list" not in str(kept)


def test_every_filter_pages_through_live_ended_and_archived_runs(store, add, listed, monkeypatch):
    monkeypatch.setattr(records, "MAX_EXAMINED", 5)
    monkeypatch.setattr(terms, "MAX_INDEXED_PAIRS", 2)
    chance, start, runs = random.Random(1), int(time.time()) - 100, []
    for number, second in enumerate(chance.sample(range(24), 24)):
        fields = {"metadata": {"job": chance.choice("ab"), "all": "x"} | chance.choice([{}, {}, ODD])}
        fields |= {"parent": chance.choice([None, "p1"]), "end": chance.choice([None, "killed", "killed", "lost"])}
        runs.append(fields | {"second": second, "id": add(started_at=start + second, **fields)})
        if number == 16:
            archive_runs(store, math.inf)
    add("killed", "blue", metadata={"job": "a"})
    runs.sort(key=lambda run: -run["second"])

    times = {"startedAfter": timestamp(start + 5), "startedBefore": timestamp(start + 12)}
    for query, matches in [
        ({}, lambda run: True),
        ({"metadata": {"all": "x", "job": "a"}}, lambda run: run["metadata"]["job"] == "a"),
        ({"metadata": ODD, "image": "base"}, lambda run: len(run["metadata"]) == 3),
        ({"parent": "p1", "endReason": "lost,killed"}, lambda run: run["parent"] and run["end"]),
        ({"state": "running,paused"}, lambda run: not run["end"]),
        ({"state": "ended", **times}, lambda run: run["end"] and 5 <= run["second"] < 12),
    ]:
        expected = [run["id"] for run in runs if matches(run)]
        assert expected
        assert listed(limit=4, **query) == expected
        assert listed(order="asc", **query) == expected[::-1]
    assert listed(image="base:other") == []


def test_a_page_fits_the_load_balancer(store, call, add, listed):
    ids = [add(metadata={"large": '"' * 8000}) for _ in range(30)]
    assert len(call("GET", "/runs")[1]) < 30
    assert listed() == ids[::-1]


def test_a_fork_names_its_parent_and_takes_its_own_metadata(call, listed, box):
    forking = f"/sandboxes/{box.sandbox_id}/fork"
    forks = call("POST", forking, {"count": 2, "metadata": [{"try": "1"}, {"try": "2", "job": "8"}]})[1]
    first, second = (call("GET", f"/runs/{each['sandbox']['sandboxID']}")[1] for each in forks)
    assert (first["metadata"], second["metadata"]) == ({"job": "7", "try": "1"}, {"job": "8", "try": "2"})
    snapshot = box.create_snapshot().snapshot_id
    copy = Sandbox.create(snapshot)
    copy.pause()
    assert listed(parent=box.sandbox_id) == [copy.sandbox_id, second["sandboxID"], first["sandboxID"]]
    assert {"checkpointID": snapshot, "state": "paused"}.items() <= call("GET", f"/runs/{copy.sandbox_id}")[1].items()

    assert "count is 1" in call("POST", forking, {"metadata": [{}, {}]})[1]["message"]
    assert "with the parent's" in call("POST", forking, {"metadata": {"a": "x" * 16370}})[1]["message"]


def test_another_teams_run_is_not_found_by_any_route(store, call, add):
    ids = [add(team="blue"), add("killed", "blue"), "nosuch", "No_Such"]
    archive_runs(store, math.inf)
    for path in ("/runs/{}", "/v2/sandboxes/{}/logs", *("/sandboxes/{}/" + p for p in ("trace", "denials", "logs"))):
        replies = [call("GET", path.format(each))[:2] for each in ids]
        assert replies == [(404, {"code": 404, "message": f"sandbox {each!r} was not found"}) for each in ids]
        assert call("GET", path.format(ids[0]), headers={})[0] == 401


@pytest.mark.parametrize("query", ["limit=0", "endReason=bored", "startedAfter=today", "metadata=a", "image=", "x=1"])
def test_a_bad_filter_is_named(call, query):
    status, error, _ = call("GET", f"/runs?{query}")
    assert (status, error["message"].startswith(query.partition("=")[0])) == (400, True)
