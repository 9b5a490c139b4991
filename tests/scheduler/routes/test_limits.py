"""What a create costs, and what it may never exceed."""

import re
import time

import pytest

from sandyard.scheduler.errors import ApiError
from sandyard.scheduler.placement.permits import MAX_CLEARED_SHARDS, clear_large_quotas
from sandyard.scheduler.routes import rate_limit
from sandyard.scheduler.routes.rate_limit import RateLimit
from sandyard.spec.runtime.settings import TeamSettings
from sandyard.store.hosts.model import SILENT_AFTER_SECONDS, HostReport
from sandyard.store.teams.quotas import PERMITS_PER_SHARD, PermitHolder, Quota
from sandyard.store.workspaces.checkpoints import Checkpoint
from sandyard.store.workspaces.model import Capture, new_workspace, new_workspace_id
from tests.support.control_plane.platform import make_settings, publish
from tests.support.control_plane.records import add_workspace, claim_for, ready_host, released

BASE = {"templateID": "base"}


def limit(store, **quota):
    publish(store, make_settings(teams={"red": TeamSettings(images=["base"], **quota)}))


@pytest.mark.parametrize(("quota", "write"), [(None, "UpdateItem"), (1, "TransactWriteItems")])
def test_a_warm_create_is_one_query_and_one_write(store, call, monkeypatch, quota, write):
    limit(store, max_running=quota)
    host, now, calls = ready_host(store), time.time(), []
    pool = {add_workspace(store, host).id for _ in range(2)}
    monkeypatch.setattr(time, "time", lambda: now)
    first = call("POST", "/sandboxes", BASE)[1]["sandboxID"]
    call("DELETE", f"/sandboxes/{first}")
    monkeypatch.setattr(store.inboxes, "notify_workspace_changed", lambda *_: calls.append("notification"))
    for client in (store.hosts._table._client, store.s3):
        client.meta.events.register("before-call", lambda model, **_: calls.append(model.name))
    _, made, _ = call("POST", "/sandboxes", BASE)
    assert calls == ["Query", write, "notification"]
    assert (pool, made["envdAccessToken"]) == (
        {first, made["sandboxID"]},
        store.workspaces.get(made["sandboxID"]).token,
    )


def test_a_silent_or_full_host_is_given_no_create_even_before_a_tick(store, call):
    silent = ready_host(store, "i-silent")
    store.hosts.heartbeat(silent.id, HostReport(**dict(silent)), time.time() - SILENT_AFTER_SECONDS - 1)
    for host in (silent, ready_host(store, "i-full", not_admitting="its disk is 80% full")):
        add_workspace(store, host)
    status, body, _ = call("POST", "/sandboxes", BASE)
    assert (status, body["message"]) == (429, "no room: a host has stopped admitting: its disk is 80% full")


def test_a_quota_of_nothing(store, call):
    limit(store, max_running=0)
    add_workspace(store, ready_host(store))
    assert call("POST", "/sandboxes", BASE)[1]["message"] == "over quota: team red may have 0 running workspaces"


def test_freeing_permits_does_not_end_a_timed_out_workspace_in_the_middle_of_a_snapshot(store):
    host, shard, later = ready_host(store), Quota("red", "running", 2).shards[0], time.time() + 10**6
    plain, saving = (add_workspace(store, host, claim_for()) for _ in range(2))
    assert store.pauses.ask(store.workspaces.mark_running(saving, None), Capture(kind="snapshot"), time.time())
    holders = [PermitHolder(each.id) for each in (plain, saving)]
    for holder in holders:
        store.hosts._table.write(shard.take(holder))
    store.quotas.clear(shard, {holder.name for holder in holders}, later)
    assert [store.workspaces.get(each.id).state for each in (plain, saving)] == ["ended", "running"]


def test_the_tick_frees_the_permits_of_a_quota_too_large_for_a_request_to_clear(store):
    quota = Quota("red", "running", MAX_CLEARED_SHARDS * PERMITS_PER_SHARD + 1)
    limit(store, max_running=quota.limit)
    live = PermitHolder(add_workspace(store, ready_host(store), claim_for()).id)
    for holder in (live, PermitHolder("gone")):
        store.hosts._table.write(quota.shards[0].take(holder))
    clear_large_quotas(store, time.monotonic() + 60)
    assert store.quotas.read(quota.shards)[quota.shards[0]] == {live.name}


def test_the_rate_limit_holds_across_workers_for_one_team_and_one_window(store, monkeypatch):
    monkeypatch.setattr(rate_limit, "MAX_REQUESTS", 200)
    workers, refusals = [RateLimit(store) for _ in range(3)], []
    for number in range(600):
        try:
            workers[number % 3].count("red", 1003.5)
        except ApiError as error:
            refusals.append((error.status, error.retry_after, str(error)))
    assert 200 <= 600 - len(refusals) <= 200 + len(workers) * rate_limit.BATCH
    assert set(refusals) == {(429, 7, "too many requests: team red may make 200 in 10 s")}
    workers[0].count("blue", 1004)
    workers[0].count("red", 1010)


def test_every_route_counts_towards_the_rate_limit(call, monkeypatch):
    for name, value in {"MAX_REQUESTS": 0, "BATCH": 1}.items():
        monkeypatch.setattr(rate_limit, name, value)
    assert [call(method, "/sandboxes", BASE)[0] for method in ("GET", "POST")] == [429, 429]


def test_a_resume_counts_once(store, call, monkeypatch):
    paused = new_workspace(new_workspace_id(), released(store), ready_host(store), claim_for())
    checkpoint_id = "snap-" + "a" * 20
    where = {"workspace": paused.id, "image": "base", "version": paused.version, "host": paused.host}
    store.checkpoints.add(Checkpoint(id=checkpoint_id, kind="pause", team="red", created_at=1, **where))
    store.workspaces.add(paused.model_copy(update={"state": "paused", "source": checkpoint_id}))
    counted = []
    monkeypatch.setattr(RateLimit, "count", lambda _, team, now, is_poll: counted.append(team))
    start = store.workspaces.mark_running  # as its host would
    monkeypatch.setattr(
        store.inboxes, "notify_workspace_changed", lambda *_: start(store.workspaces.get(paused.id), None)
    )
    status, _, _ = call("POST", f"/sandboxes/{paused.id}/resume", {})
    assert (status, counted) == (201, ["red"])


def test_what_is_another_teams_is_a_404_on_every_route(store, api, call):
    theirs = add_workspace(store, ready_host(store), claim_for("blue"))
    where = {"workspace": theirs.id, "image": "base", "version": theirs.version, "host": theirs.host}
    snapshot = Checkpoint(id="snap-" + "a" * 20, kind="snapshot", team="blue", created_at=1, is_saved=True, **where)
    store.checkpoints.add(snapshot)
    store.checkpoints.give_name(snapshot, "theirs")
    routes = [(route.method, route.path.replace("<position>", "0.1")) for route in api.resolver._dynamic_routes]
    routes = [(method, path) for method, path in routes if not path.startswith("/daytona/")]  # see test_daytona.py
    assert len(routes) >= 14
    for method, path in routes:
        body = {"timeout": 1} if path.endswith("timeout") else {}
        for name in (theirs.id, snapshot.id, "theirs"):
            status, reply, _ = call(method, re.sub("<.*?>", name, path), body)
            nobodys = name[:-1] + ("c" if name.endswith("b") else "b")  # a message may go by a name's form
            unknown = call(method, re.sub("<.*?>", nobodys, path), body)[1]["message"]
            assert (status, reply["message"]) == (404, unknown.replace(nobodys, name)), (method, path)
    assert {call("POST", "/sandboxes", {"templateID": name})[0] for name in (snapshot.id, "theirs")} == {404}
    assert [call("GET", path)[1] for path in ("/sandboxes", "/v2/sandboxes", "/snapshots")] == [[], [], []]
    assert (store.workspaces.get(theirs.id), store.checkpoints.get(snapshot.id).deleted_at) == (theirs, None)
