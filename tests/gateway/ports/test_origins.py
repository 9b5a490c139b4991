"""What a workspace serves under a name that is not its own can do nothing to that name's web origin."""

from contextlib import asynccontextmanager

import pytest
from aiohttp import web

from tests.support.host.gateways import DOMAIN, free_port, in_background

ORIGIN_WIDE = {"Alt-Svc": 'h2="other.test:443"', "Clear-Site-Data": '"storage"', "Service-Worker-Allowed": "/"}
OWN_HEADERS = {"Content-Security-Policy": "img-src 'self'", "Vary": "Accept", "Cache-Control": "max-age=600"}


@pytest.fixture(scope="module")
def port():
    async def handle(_):
        return web.Response(text="<p>page", content_type="text/html", headers=ORIGIN_WIDE | OWN_HEADERS)

    @asynccontextmanager
    async def serving(port):
        runner = web.ServerRunner(web.Server(handle))
        await runner.setup()
        await web.TCPSite(runner, "127.0.0.1", port).start()
        yield
        await runner.cleanup()

    with in_background(serving(port := free_port())):
        yield port


@pytest.fixture
def get(gateways, via, port):
    """Names the workspace in headers, and sends the request under the given host name."""
    record = gateways.add()

    def send(host, **headers):
        named = {
            "Host": host.format(port=port, id=record.id),
            "E2b-Sandbox-Id": record.id,
            "E2b-Sandbox-Port": str(port),
        }
        return gateways.http.get(
            gateways.url(via), headers=named | headers | {"e2b-traffic-access-token": record.traffic_token}
        )

    return send


@pytest.mark.parametrize("host", ["internal-lb.test", f"{{port}}-another.{DOMAIN}", f"1-{{id}}.{DOMAIN}"])
def test_under_another_name_a_page_is_sandboxed_cached_apart_and_gets_no_service_worker(get, host):
    reply = get(host)
    own, added = reply.headers.get_list("Content-Security-Policy")
    assert (reply.text, own, added.split()[0]) == ("<p>page", "img-src 'self'", "sandbox")
    assert "allow-same-origin" not in added
    assert reply.headers["Vary"] == "Accept, E2b-Sandbox-Id, E2b-Sandbox-Port"
    assert not [name for name in ORIGIN_WIDE if name in reply.headers]
    assert get(host, **{"Service-Worker": "script"}).status_code == 403


def test_under_its_own_name_a_page_keeps_its_headers_and_may_have_a_service_worker(get):
    headers = get(f"{{port}}-{{id}}.{DOMAIN}", **{"Service-Worker": "script"}).headers
    assert {name: headers[name] for name in ORIGIN_WIDE | OWN_HEADERS} == ORIGIN_WIDE | OWN_HEADERS


def test_a_signed_urls_file_is_never_a_page_or_a_script(gateways, via, tmp_path):
    (file := tmp_path / "page.html").write_text("<script></script>")
    record = gateways.add()
    url = gateways.sandbox(record, via).download_url(str(file), user="root")
    reply = gateways.http.get(url, headers={"E2b-Sandbox-Id": record.id})
    expected = {"Content-Type": "application/octet-stream", "X-Content-Type-Options": "nosniff"}
    assert "sandbox" in reply.headers.get_list("Content-Security-Policy")
    assert (reply.text, {name: reply.headers[name] for name in expected}) == (file.read_text(), expected)


def test_a_preflight_that_cannot_name_its_workspace_is_allowed_without_cookies(gateways):
    asked = {"Origin": "https://console.test", "Access-Control-Request-Method": "POST"}
    reply = gateways.http.options(f"{gateways.url()}/process.Process/Start", headers=asked)
    assert (reply.status_code, reply.headers["Access-Control-Allow-Origin"]) == (204, "*")
    assert "Access-Control-Allow-Credentials" not in reply.headers
