"""Daytona's API: who may call it, what it refuses, and how its options reach a workspace's record."""

import re
import time

import pytest

from sandyard.scheduler.api import Api
from sandyard.scheduler.cleanup.retention import expires_at
from sandyard.spec.runtime.settings import SANDBOX_URL_VARIABLE
from tests.support.control_plane.platform import publish
from tests.support.waiting import eventually

IMAGE = {"buildInfo": {"dockerfileContent": "FROM registry.example.com/app:1\nRUN true\n"}}


@pytest.fixture
def as_team(store, call):
    def as_team(team, **headers):
        headers["Authorization"] = f"Bearer {store.api_keys.create(team, 'ci', 0)}"
        return lambda route, body=b"": call(route.split()[0], f"/daytona{route.split()[1]}", body, headers)[:2]

    return as_team


@pytest.fixture
def red(as_team):
    return as_team("red")


def test_the_label_that_keeps_a_disk_cannot_be_changed_after_create(host, red):
    path = f"PUT /sandbox/{red('POST /sandbox', {})[1]['id']}/labels"
    status, body = red(path, {"labels": {"sandyard.keep_disk": "true"}})
    assert (status, "fixed at create" in body["message"]) == (400, True)
    assert red(path, {"labels": {"other": "true"}})[0] == 200


def test_another_teams_sandbox_is_a_404_on_every_route(host, store, red, as_team):
    running, waiting = red("POST /sandbox", {"name": "mine"})[1], red("POST /sandbox", IMAGE)[1]
    app = Api(store).resolver
    routes = [(route.method, route.path) for route in app._dynamic_routes if "<sandbox>" in route.path]
    assert len(routes) == 21
    bodies, blue = {"labels": {"labels": {}}, "snapshot": {"name": "taken"}}, as_team("blue")
    for wanted in (running["id"], "mine", waiting["id"], "unknown"):
        for method, path in routes:
            path = re.sub("<.*?>", "1", path.removeprefix("/daytona").replace("<sandbox>", wanted))
            status, body = blue(f"{method} {path}", bodies.get(path.rpartition("/")[2], b""))
            assert (status, body["message"]) == (404, f"sandbox {wanted!r} was not found"), path
    assert blue("GET /sandbox")[1]["items"] == []
    assert (
        blue(f"GET /snapshots/{waiting['snapshot']}")[0] == blue(f"GET /snapshots/red.{waiting['snapshot']}")[0] == 404
    )
    assert blue("POST /sandbox", {"name": "mine"})[0] == 200


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"volumes": [{"volumeId": "a"}]}, "keep files in a snapshot"),
        ({"gpu": 1}, "no GPU"),
        ({"somethingNew": True}, "somethingNew"),
        ({"target": "eu"}, "this stack is in us-east-1"),
        ({"domainAllowList": "example.com"}, "can only narrow"),
        ({"networkBlockAll": True, "networkAllowList": "10.0.0.0/8"}, "cannot be combined"),
        ({"public": True}, "needs ingress.domain"),
        ({"cpu": 64}, "quota.max_cpus"),
        ({"buildInfo": {"dockerfileContent": "FROM a.example.com/a\nCOPY --from=b c d"}}, "Dockerfile:2"),
        ({"buildInfo": IMAGE["buildInfo"] | {"contextHashes": ["0" * 32]}}, "have not been uploaded"),
        ({"buildInfo": IMAGE["buildInfo"] | {"contextHashes": ["../../blue/contexts/x"]}}, "contextHashes"),
    ],
)
def test_an_option_that_cannot_be_honoured_is_refused(store, red, options, words, request):
    if "cpu" in options:
        request.getfixturevalue("host")
    status, body = red("POST /sandbox", options)
    assert (status, words in body["message"]) == (400, True), body


def test_what_is_not_served_says_what_to_use(red, call):
    assert "keep files in a snapshot" in red("GET /volumes")[1]["message"]
    assert "sandyard shell" in red("POST /sandbox/a/ssh-access")[1]["message"]
    assert "daytona<2" in call("POST", "/daytona-v2/sandboxes")[1]["message"]
    assert call("GET", "/daytona/sandbox")[0] == 401


def test_the_intervals_reach_the_record(host, store, red):
    options = {"autoStopInterval": 5, "autoDeleteInterval": 60, "ttlMinutes": 10, "networkAllowList": "10.1.2.3"}
    made = red("POST /sandbox", options)[1]
    record = store.workspaces.get(made["id"])
    assert (record.auto_stop, record.keep_paused, record.network.allow_out) == (300, 3600, ["10.1.2.3/32"])
    assert record.ends_at == record.delete_at == pytest.approx(time.time() + 600, abs=30)

    assert red(f"POST /sandbox/{made['id']}/stop")[1]["state"] == "stopped"
    assert expires_at(store.workspaces.get(made["id"]), store.settings.current()) == record.delete_at
    assert red(f"POST /sandbox/{made['id']}/start")[1]["state"] == "started"
    assert store.workspaces.get(made["id"]).ends_at == pytest.approx(record.delete_at, abs=30)

    red(f"POST /sandbox/{made['id']}/ttl/0")
    assert store.workspaces.get(made["id"]).ends_at > time.time() + 10**9
    red(f"POST /sandbox/{made['id']}/stop")
    red(f"POST /sandbox/{made['id']}/autodelete/0")
    assert red(f"GET /sandbox/{made['id']}")[0] == 404


def test_a_filter_may_write_a_space_in_either_way(host, red):
    red("POST /sandbox", {"name": "a b+c"})
    assert [len(red(f"GET /sandbox?name={name}")[1]["items"]) for name in ("a+b%2Bc", "a%20b", "a+b+c")] == [1, 1, 0]


def test_a_teams_quota_and_lifetime_apply(host, store, red):
    settings = store.settings.current()
    limited = settings.teams["red"].model_copy(update={"max_running": 1, "max_lifetime": 3600})
    publish(store, settings.model_copy(update={"teams": settings.teams | {"red": limited}}))
    made = red("POST /sandbox", {"autoStopInterval": 0})[1]
    assert red(f"POST /sandbox/{made['id']}/ttl/600")[0] == 200
    record = store.workspaces.get(made["id"])
    assert (record.auto_stop, record.auto_pause, record.ends_at <= record.started_at + 3600) == (None, True, True)
    assert red("POST /sandbox")[0] == 429


def test_a_create_from_an_image_keeps_its_id_and_address_until_the_build_ends(host, store, red):
    first, second = (red("POST /sandbox", IMAGE)[1] for _ in range(2))
    assert (first["state"], first["snapshot"]) == ("pending_build", second["snapshot"])
    assert red(f"DELETE /sandbox/{second['id']}")[1]["state"] == "destroyed"
    started = eventually(lambda: (now := red(f"GET /sandbox/{first['id']}")[1])["state"] == "started" and now)
    assert (started["id"], started["toolboxProxyUrl"]) == (first["id"], first["toolboxProxyUrl"])
    assert red(f"GET /sandbox/{second['id']}")[0] == 404
    assert red("POST /sandbox", IMAGE)[1]["state"] == "started"


def test_addresses_follow_the_stacks_entrance(host, store, as_team, monkeypatch):
    def addresses(**headers):
        send = as_team("red", **headers)
        toolbox = send(f"GET /sandbox/{made}")[1]["toolboxProxyUrl"]
        return toolbox.partition("/daytona")[0], send(f"GET /sandbox/{made}/ports/80/preview-url")[1]["url"]

    made = as_team("red")("POST /sandbox")[1]["id"]
    assert addresses(host="lb.test") == ("http://lb.test", f"http://lb.test/daytona-sandbox/preview/{made}/80")
    with monkeypatch.context() as cloudfront:
        cloudfront.setenv(SANDBOX_URL_VARIABLE, "https://two.test")
        assert addresses(host="one.test") == ("https://two.test", f"https://two.test/daytona-sandbox/preview/{made}/80")
    publish(store, store.settings.current().model_copy(update={"domain": "a.test"}))
    secure = {"host": "api.a.test", "x-forwarded-proto": "https"}
    assert addresses(**secure) == ("https://sandbox.a.test", f"https://80-{made}.a.test")
