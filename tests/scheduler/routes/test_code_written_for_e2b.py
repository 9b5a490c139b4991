"""Details of E2B's API that its clients and harnesses count on."""

import pytest
from e2b import RateLimitException, Sandbox, SandboxException, SandboxQuery

from sandyard.scheduler.routes.e2b import metrics
from sandyard.spec.egress.policy import EgressPolicy
from sandyard.spec.runtime.settings import TeamSettings
from sandyard.store.workspaces.metrics import Sample
from tests.support.control_plane.platform import make_settings, publish, serve_api_to_sdk
from tests.support.control_plane.records import add_workspace, claim_for, ready_host


@pytest.fixture
def host(store, wakes, monkeypatch):
    """A host's record that stays ready, with the SDK pointed at the API."""
    monkeypatch.setattr("sandyard.store.hosts.model.SILENT_AFTER_SECONDS", 3600)
    with serve_api_to_sdk(store, monkeypatch):
        yield ready_host(store)


def test_a_full_quota_has_the_words_that_harnesses_wait_on_and_a_kill_frees_it(store, host):
    publish(store, make_settings(teams={"red": TeamSettings(images=["base"], max_running=1)}))
    box = Sandbox.create()
    with pytest.raises(RateLimitException, match=r"over quota: .* maximum number of concurrent"):
        Sandbox.create()
    box.kill()
    assert Sandbox.create().sandbox_id != box.sandbox_id


@pytest.mark.parametrize("started_at", [1_800_000_000.0000007, 1_800_000_000.0000012])
def test_a_list_from_a_workspaces_own_start_time_has_it(store, host, started_at):
    record = add_workspace(store, host, claim_for(started_at=started_at))
    query = SandboxQuery(started_after=Sandbox.get_info(record.id).started_at)
    assert [each.sandbox_id for each in Sandbox.list(query).next_items()] == [record.id]


def test_allow_out_must_have_something_in_common_with_a_grant(store, host):
    policy = EgressPolicy(groups={"web": ["*.example.com", "db.example.org:5432"]}, teams={"red": ["web"]})
    publish(store, make_settings(egress=policy))
    box = Sandbox.create(network={"allow_out": ["a.example.com", "*.a.example.com", "*.org", "192.0.2.0/24"]})
    for name in ("example.com", "*.example.net"):
        with pytest.raises(SandboxException, match="nothing granted to team red covers") as refusal:
            Sandbox.create(network={"allow_out": ["a.example.com", name]})
        assert f"covers {name};" in str(refusal.value)
        with pytest.raises(SandboxException, match="nothing granted"):
            box.update_network({"allow_out": [name]})
    publish(store, make_settings(egress=policy.model_copy(update={"mode": "report"})))
    box.update_network({"allow_out": ["example.com"]})


def test_the_metrics_of_several_workspaces_are_only_the_teams_own(store, host, call, monkeypatch):
    monkeypatch.setattr(metrics, "WAIT_SECONDS", 0.2)
    monkeypatch.setattr(metrics, "FRESH_SECONDS", 3600)
    mine, silent, theirs = (
        store.workspaces.mark_running(add_workspace(store, host, claim_for(team)), None).id
        for team in ("red", "red", "blue")
    )
    for name in (mine, theirs):
        store.metrics.write(name, [Sample(1, 0, 10, 0, 0, 0), Sample(2, 0, 20, 0, 0, 0)])

    status, body, _ = call("GET", f"/sandboxes/metrics?sandbox_ids={mine},{silent},{theirs},unknown")

    assert (status, {name: sample["memUsed"] for name, sample in body["sandboxes"].items()}) == (200, {mine: 20})
    assert store.inboxes.take(host.id).metrics_requested == {silent}
    for query in ("", "?sandbox_ids=" + ",".join(["a"] * 101)):
        assert call("GET", f"/sandboxes/metrics{query}")[0] == 400
