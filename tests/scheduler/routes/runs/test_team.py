import time

import pytest

from sandyard.scheduler.routes.runs import team
from sandyard.spec.egress.policy import EgressPolicy
from sandyard.spec.image.model import ImageSpec
from sandyard.spec.runtime.settings import ImageSettings, TeamSettings
from tests.support.control_plane.platform import make_settings, publish
from tests.support.control_plane.records import add_workspace, claim_for, good_build, ready_host, released


@pytest.fixture(autouse=True)
def _two_teams(store):
    images = dict.fromkeys(["base", "private"], ImageSettings(spec=ImageSpec()))
    teams = {"red": TeamSettings(images=["base"], max_running=5), "blue": TeamSettings(images=["private"])}
    egress = EgressPolicy(groups={"a": ["a.example"], "b": ["b.example"]}, teams={"red": ["a"], "blue": ["b"]})
    publish(store, make_settings(images, teams, egress=egress))


def test_a_team_sees_its_quota_and_usage(store, call, monkeypatch):
    host, now = ready_host(store), time.time()
    for name in ("red", "red", "blue"):
        workspace = add_workspace(store, host, claim_for(name, running_since=now - 3600))
    add_workspace(store, host, claim_for(running_since=now - 1800))
    workspace = next(store.workspaces.of_team("red"))
    store.usage.note(store.workspaces.kill(workspace.id, "red", now))
    described = call("GET", "/team")[1]
    assert (described["team"], described["quota"]["running"], described["quota"]["paused"]) == ("red", 5, None)
    usage = described["usage"]
    assert (usage["running"], round(usage["workspaceHours"], 1), usage["isComplete"]) == (2, 2.5, True)
    monkeypatch.setattr(team, "MAX_RECORDS", 1)
    assert call("GET", "/team")[1]["usage"]["isComplete"] is False


def test_a_team_sees_only_its_images_and_their_logs(store, call):
    version, private = released(store), good_build(store, "private")
    for first, text in ((0, "a\nb\n"), (2, "c\n")):
        store.build_logs.add(store.builds.get(version.name), first, text)
    (image,) = call("GET", "/images")[1]
    assert (image["name"], image["current"], image["builds"][0]["state"]) == ("base", version.id, "good")
    log = call("GET", f"/images/base/builds/{version.id}/logs?offset=1")[1]
    assert log == {"lines": ["b", "c"], "nextOffset": 3, "state": "good", "error": None}
    assert call("GET", f"/images/private/builds/{private.id}/logs")[0] == 404


def test_egress_is_explained_for_the_keys_team(call):
    replies = [call("GET", f"/egress/explain?host={host}")[1] for host in ("A.example", "b.example", "192.0.2.1")]
    assert [(each["allowed"], each["layers"]["proxy"]["cause"]) for each in replies] == [
        (True, "granted"),
        (False, "unlisted"),
        (False, "address"),
    ]
    assert call("GET", "/egress/explain?host=a..b")[0] == 400
