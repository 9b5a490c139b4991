"""A cookie that one workspace's page sets for the parent domain does not reach another workspace."""

import json
import re
import subprocess
from contextlib import asynccontextmanager

import pytest
from aiohttp import web

from sandyard.gateway.ports import sent_cookies
from tests.support.host.gateways import DOMAIN, free_port, in_background

TOKEN = "e2b-traffic-access-token"
PAGE_LOAD = {"Sec-Fetch-Site": "same-site", "Sec-Fetch-Mode": "navigate"}
# The first page has cookies of its own. The second, in another workspace, plants some and sends the browser back.
OWN = "document.cookie = 'session=own; Path=/'; document.cookie = 'theme=dark; Path=/'; location = '{next}'"
PLANT = """
for (const path of ['/', '/a', '/a/', '/a/b']) for (const name of ['session', 'planted', '{token}'])
    document.cookie = `${{name}}=planted; Domain={domain}; Path=${{path}}`;
if (!document.cookie.includes('planted')) throw 'no cookie was planted';
location = '{next}'
"""
# Calls another port of its own workspace with credentials, as a front end calls its API.
SHOW = """
fetch('{api}', {{method: 'POST', body: 'sent', credentials: 'include'}}).then(reply => reply.json()).then(api =>
    document.body.textContent = 'RESULT' + JSON.stringify({{server: SEEN, script: document.cookie, api}}) + 'END')
"""


@pytest.fixture(scope="module")
def app():
    """Serves the scripts that a test puts in the dict as pages, on two ports. Any other path echoes the request."""
    scripts, ports = {}, []

    async def handle(request):
        cookies = request.headers.get("Cookie", "")
        if script := scripts.get(request.path):
            page = f"<body><script>const SEEN = {json.dumps(cookies)}; {script}</script>"
            return web.Response(text=page, content_type="text/html")
        cors = {"Access-Control-Allow-Origin": request.headers.get("Origin", "*")}
        cors["Access-Control-Allow-Credentials"] = "true"
        return web.json_response({"cookies": cookies, "body": await request.text()}, headers=cors)

    @asynccontextmanager
    async def serving():
        runner = web.ServerRunner(web.Server(handle))
        await runner.setup()
        for _ in range(2):
            ports.append(free_port())
            await web.TCPSite(runner, "127.0.0.1", ports[-1]).start()
        yield
        await runner.cleanup()

    with in_background(serving()):
        yield scripts, ports


@pytest.fixture
def get(gateways, via, app):
    record = gateways.add()

    def send(path, cookie, headers=PAGE_LOAD):
        gateways.http.cookies.clear()
        named = {"Host": f"{app[1][0]}-{record.id}.{DOMAIN}", TOKEN: record.traffic_token, "Cookie": cookie}
        return gateways.http.get(gateways.url(via) + path, headers=named | headers)

    return send


@pytest.mark.slow
def test_chromium_brings_a_workspace_its_own_cookies_and_no_others(gateways, app, tmp_path):
    (scripts, (port, api_port)), victim, other = app, gateways.add(), gateways.add()
    domain = "sandyard.localhost"  # which Chromium trusts as it does HTTPS, and so sends Sec-Fetch headers to

    def url(record, path, port=port, sign_in=True):
        query = f"?{TOKEN}={record.traffic_token}" if sign_in else ""
        return f"http://{port}-{record.id}.{domain}:{gateways.port}{path}{query}"

    scripts["/api-own"] = OWN.format(next=url(victim, "/own"))
    scripts["/own"] = OWN.format(next=url(other, "/plant"))
    scripts["/plant"] = PLANT.format(token=TOKEN, domain=domain, next=url(victim, "/a/b", sign_in=False))
    scripts["/a/b"] = SHOW.format(api=url(victim, "/api", api_port, sign_in=False))
    options = ["--no-sandbox", "--no-zygote", "--disable-gpu", "--disable-background-networking", "--no-proxy-server"]
    options += [f"--host-resolver-rules=MAP *.{domain} {gateways.other.address}, MAP * ~NOTFOUND"]
    options += [f"--user-data-dir={tmp_path}", "--virtual-time-budget=20000", "--dump-dom"]
    command = ["chromium-headless-shell", *options, url(victim, "/api-own", api_port)]
    page = subprocess.run(command, capture_output=True, text=True, timeout=120, check=True).stdout

    own = "session=own; theme=dark"
    result = re.search(r"RESULT(\{.*\})END", page)
    assert result, page
    assert json.loads(result[1]) == {"server": own, "script": own, "api": {"cookies": own, "body": "sent"}}


def test_a_page_load_is_redirected_once_even_if_the_client_keeps_its_cookies(get):
    for _ in range(2):
        reply = get("//x?y", "a=1")
        assert (reply.status_code, reply.headers["Location"]) == (307, "/.//x?y")
        expected = {f"a=x; Domain={DOMAIN}; Path={path}; Max-Age=0" for path in ("/", "//", "//x")}
        assert expected <= set(reply.headers.get_list("Set-Cookie"))
        assert get("//x?y", "a=1").json()["cookies"] == "a=1"


def test_workers_share_what_was_sent_and_forget_the_old_and_the_excess(tmp_path, monkeypatch):
    one, other = (sent_cookies.SentCookies(tmp_path / "sent") for _ in range(2))
    monkeypatch.setattr(sent_cookies, "MAX_REMEMBERED", 3)
    for request, headers in enumerate([{1}, {2, -(2**63)}, {4}]):
        one.put(request, headers)
    assert [other.take(0), other.take(1), one.take(1)] == [set(), {2, -(2**63)}, set()]
    monkeypatch.setattr(sent_cookies, "FOLLOW_SECONDS", 0)
    assert other.take(2) == set()


def test_programs_and_a_pages_calls_to_its_own_origin_are_not_redirected(get):
    assert get("/", "a=1", {}).status_code == 200
    assert get("/", "a=1", {"Sec-Fetch-Site": "same-origin", "Sec-Fetch-Mode": "cors"}).status_code == 200
    assert get("/", "__Host-a=1").status_code == 200
    assert get("/", "a=1", PAGE_LOAD | {"Sandyard-Relayed": "1"}).status_code == 200


def test_many_cookies_take_several_redirects_and_too_many_are_refused(get):
    cookies = "; ".join(f"c{number}=1" for number in range(60))
    assert [get("/x/y", cookies).status_code for _ in range(4)] == [307, 307, 307, 200]
    assert get("/x" * 20, cookies).status_code == 431
