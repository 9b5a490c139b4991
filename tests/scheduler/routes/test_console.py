import json
import os
import re
import time

import pytest

from sandyard.cli.workspace.console import console
from sandyard.scheduler.routes.console.files import STATIC
from sandyard.spec.runtime.settings import SANDBOX_URL_VARIABLE
from sandyard.store.teams.tickets import TICKET_SECONDS
from tests.support.control_plane.platform import alb_event


@pytest.fixture
def get(api):
    """With no key. Gives the reply's status, text and headers."""

    def get(target, **headers):
        reply = api.resolver.resolve(alb_event("GET", target, {"Host": "api.test:8"} | headers, b""), None)
        return reply["statusCode"], reply["body"], {name: each[-1] for name, each in reply["multiValueHeaders"].items()}

    return get


def policy_of(headers):
    return {name: values for name, *values in map(str.split, headers["Content-Security-Policy"].split(";"))}


def test_the_page_allows_nothing_inline_and_nothing_from_elsewhere(get):
    status, _, headers = get("/console")
    policy = policy_of(headers)
    assert (status, headers["Cache-Control"], headers["Cross-Origin-Opener-Policy"]) == (200, "no-store", "same-origin")
    assert policy.pop("require-trusted-types-for") == ["'script'"]
    assert [policy.pop(name) for name in ("connect-src", "script-src")] == [["'self'"], ["api.test:8/console/"]]
    assert {value for values in policy.values() for value in values} == {"'none'", "api.test:8/console/"}
    assert policy["default-src"] == policy["frame-ancestors"] == policy["trusted-types"] == ["'none'"]
    assert (get("/console/")[0], get("/console", Host="a; script-src *")[0]) == (200, 400)


def test_every_file_is_served_and_only_this_releases_are_cached(get):
    folder = re.search(r'src="(/console/\w+)/main.js"', get("/console")[1])[1]
    files = [file for file in STATIC.rglob("*.*") if file.name != "index.html"]
    assert len(files) > 20
    for file in files:
        status, text, headers = get(f"{folder}/{file.relative_to(STATIC)}")
        assert (status, text, headers["X-Content-Type-Options"]) == (200, file.read_text(), "nosniff")
        assert "immutable" in headers["Cache-Control"]
        assert policy_of(headers)["sandbox"] == ["allow-scripts"]
    assert get("/console/older/main.js")[2]["Cache-Control"] == "no-store"
    assert [get(f"{folder}/{name}")[0] for name in ("index.html", "../files.py", "..%2Ffiles.py")] == [404] * 3


@pytest.mark.parametrize(
    ("domain", "scheme", "cloudfront", "expected"),
    [
        (None, "http", None, None),
        ("box.example.com", "http", None, None),
        ("box.example.com", "https", None, "https://*.box.example.com"),
        (None, "http", "https://d2.cloudfront.net", "https://d2.cloudfront.net"),
    ],
)
def test_the_page_may_reach_workspaces_wherever_the_stack_has_them(
    store, get, monkeypatch, domain, scheme, cloudfront, expected
):
    settings = store.settings.current().model_copy(update={"domain": domain})
    monkeypatch.setattr(store.settings, "current", lambda **_: settings)
    if cloudfront:
        monkeypatch.setenv(SANDBOX_URL_VARIABLE, cloudfront)
    headers = {"X-Forwarded-Proto": scheme, "X-API-Key": store.api_keys.create("red", "ci", 0)}
    assert policy_of(get("/console", **headers)[2])["connect-src"] == ["'self'", *filter(None, [expected])]
    assert json.loads(get("/console/session", **headers)[1])["workspaceOrigin"] == expected


def test_all_but_the_files_needs_the_teams_key(store, call, box):
    tokens = f"/console/sandboxes/{box.sandbox_id}"
    for method, path in [("GET", "/console/session"), ("POST", "/console/tickets"), ("GET", tokens)]:
        assert call(method, path, headers={})[0] == 401
    assert call("GET", tokens, headers={"X-API-Key": store.api_keys.create("blue", "ci", 0)})[0] == 404
    box.pause()
    assert call("GET", tokens)[1]["trafficAccessToken"] == box.traffic_access_token
    assert store.workspaces.get(box.sandbox_id).state == "paused"


def test_a_ticket_gives_its_key_once_and_the_table_holds_neither(store, call, monkeypatch):
    key, written, put = store.api_keys.create("red", "me", 0), [], store.tickets._table.put
    monkeypatch.setattr(store.tickets._table, "put", lambda item: (written.append(item), put(item)))
    ticket = call("POST", "/console/tickets", headers={"X-API-Key": key})[1]["ticket"]
    assert [secret in json.dumps(*written) for secret in (key, key.encode().hex(), ticket)] == [False] * 3

    def redeem(ticket):
        return call("POST", "/console/tickets/redeem", {"ticket": ticket}, headers={})[:2]

    assert redeem(ticket) == (200, {"apiKey": key})
    expired = store.tickets.issue(key, time.time() - TICKET_SECONDS)
    assert [redeem(each)[0] for each in (ticket, expired, "0" * 64, "x")] == [401, 401, 401, 400]


def test_the_command_opens_a_link_that_has_a_ticket_for_the_key(store, fleet, monkeypatch, capsys):
    opened = []
    monkeypatch.setattr("webbrowser.open", opened.append)
    console("ABC")
    address, _, ticket = capsys.readouterr().out.strip().partition("?ticket=")
    assert (address, opened) == (f"{os.environ['E2B_API_URL']}/console#/runs/abc", [f"{address}?ticket={ticket}"])
    assert store.tickets.redeem(ticket, time.time()) == os.environ["E2B_API_KEY"]
