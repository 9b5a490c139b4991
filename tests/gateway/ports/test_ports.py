import gzip
import socket
import threading
from contextlib import asynccontextmanager

import aiohttp
import httpx
import pytest
from aiohttp import web

from sandyard.gateway.ports import access, code_interpreter
from sandyard.scheduler.routes.e2b.network import from_create, to_api, updated
from sandyard.spec.egress.restriction import NetworkRestriction
from sandyard.spec.runtime.envd import ENVD_PORT
from tests.support.host.gateways import DOMAIN, in_background

TOKEN = "e2b-traffic-access-token"


async def guest_app(request):
    if request.path == "/moved":
        raise web.HTTPFound("/socket")
    if request.path == "/socket":
        peer = web.WebSocketResponse(protocols=["chat"])
        await peer.prepare(request)
        await peer.send_json({"headers": list(request.headers.values()), "path": request.raw_path})
        await peer.send_bytes(await peer.receive_bytes())
        await peer.close(code=4321, message=b"done")
        return peer
    if request.path == "/zipped":
        headers = [("Content-Encoding", "gzip"), ("Set-Cookie", "a=1"), ("Set-Cookie", "b=2")]
        return web.Response(body=gzip.compress(b"text"), headers=headers)
    if request.path == "/cookies":
        cookies = [f"a=domain=1; Path=/; Domain={DOMAIN}; HttpOnly", f"b=2;\tDOMAIN =.{DOMAIN};domain={DOMAIN}"]
        return web.Response(headers=[*(("Set-Cookie", each) for each in cookies), ("Clear-Site-Data", '"*"')])
    if request.path == "/broken":
        response = web.StreamResponse()
        await response.prepare(request)
        await response.write(b"half")
        request.transport.close()
        return response
    if request.path == "/hang-up":
        request.transport.close()
    seen = {"path": request.raw_path, "headers": dict(request.headers), "size": len(await request.read())}
    return web.json_response(seen, status=201)


@pytest.fixture(scope="module")
def port(public_listener):
    @asynccontextmanager
    async def serving(listeners):
        runner = web.ServerRunner(web.Server(guest_app))
        await runner.setup()
        for listener in listeners:
            await web.SockSite(runner, listener.dup()).start()
        yield
        await runner.cleanup()

    with socket.create_server(("127.0.0.1", 0)) as private, in_background(serving([private, public_listener])):
        yield private.getsockname()[1]


@pytest.fixture
def record(gateways):
    return gateways.add()


@pytest.fixture
def fetch(gateways, via, record, port):
    def send(path, method="GET", port=port, record=record, content=None, **headers):
        gateways.http.cookies.clear()
        headers = {"Host": f"{port}-{record.id}.{DOMAIN}"} | headers
        return gateways.http.request(method, gateways.url(via) + path, headers=headers, content=content)

    return send


def test_a_request_reaches_the_port_as_written_but_for_tokens(fetch, record, port):
    tokens = {
        TOKEN: record.traffic_token,
        "X-Access-Token": record.token,
        "Cookie": f"a=1; {TOKEN}={record.traffic_token}",
    }
    path = f"/a%2Fb//c%0A?x=%41+1&{TOKEN}={record.traffic_token}&y"
    reply = fetch(path, "PUT", content=iter([bytes(300_000)] * 2), Authorization="Bearer own", **tokens)
    seen = reply.json()
    assert (reply.status_code, seen["path"], seen["size"]) == (201, "/a%2Fb//c%0A?x=%41+1&y", 600_000)
    expected = {"Host": f"{port}-{record.id}.{DOMAIN}", "Authorization": "Bearer own", "Cookie": "a=1"}
    assert expected.items() <= seen["headers"].items()
    assert record.token not in reply.text
    assert record.traffic_token not in reply.text


def test_a_reply_sets_and_clears_no_cookie_of_another_workspace(fetch, record):
    headers = fetch("/cookies", **{TOKEN: record.traffic_token}).headers
    assert headers.get_list("Set-Cookie") == ["a=domain=1; Path=/; HttpOnly", "b=2"]
    assert headers["Clear-Site-Data"] == '"cache", "storage", "executionContexts"'


def test_headers_can_name_the_port(fetch, record, port):
    named = {"Host": "1-2.elb.example.com", "E2b-Sandbox-Id": record.id, "E2b-Sandbox-Port": str(port)}
    assert fetch("/gateway/health", **named, **{TOKEN: record.traffic_token}).json()["path"] == "/gateway/health"


def test_replies_come_back_untouched_and_leave_nothing_behind(fetch, record):
    token = {TOKEN: record.traffic_token}
    reply = fetch("/zipped", **token)
    assert (reply.text, reply.headers.get_list("Set-Cookie")) == ("text", ["a=1", "b=2"])
    assert "Cookie" not in fetch("/", **token).json()["headers"]
    assert fetch("/moved", **token).headers["Location"] == "/socket"
    assert fetch("/", "HEAD", **token).status_code == 201
    assert fetch("/hang-up", **token).status_code == 502
    with pytest.raises(httpx.RemoteProtocolError):
        fetch("/broken", **token)


def test_a_port_needs_the_token_unless_the_image_says_otherwise(gateways, fetch, record, public_port):
    for token in ({}, {TOKEN: record.token}, {TOKEN: gateways.add().traffic_token}):
        assert fetch("/", **token).status_code == 401
    assert fetch("/", port=public_port).status_code == 201
    private = gateways.add(network=NetworkRestriction(allow_public_traffic=False))
    assert fetch("/", port=public_port, record=private).status_code == 401


def created_with(gateways, **network):
    return gateways.add(network=updated(from_create({"network": network}), {}))


def test_the_caller_can_make_ports_public_but_for_those_that_run_code_or_that_the_image_closes(gateways, fetch):
    public = created_with(gateways, allowPublicTraffic=True)
    assert fetch("/", record=public).status_code == 201
    for closed in (1, access.MCP_PORT, code_interpreter.PORT, ENVD_PORT):
        assert fetch("/health", port=closed, record=public).status_code == 401
    older = gateways.add(network=NetworkRestriction.model_validate({"allow_public_traffic": True}))
    for record in (older, created_with(gateways), created_with(gateways, allowPublicTraffic=None)):
        assert fetch("/", record=record).status_code == 401
        assert "allowPublicTraffic" not in to_api(record.network)


def test_the_host_can_be_masked(gateways, fetch, port):
    record = created_with(gateways, maskRequestHost="localhost:${PORT}")
    seen = fetch("/", record=record, **{TOKEN: record.traffic_token}).json()["headers"]
    assert (seen["Host"], seen["X-Forwarded-Host"]) == (f"localhost:{port}", f"{port}-{record.id}.{DOMAIN}")


def test_a_preflight_needs_no_token_and_neither_reaches_nor_wakes_the_guest(gateways, fetch, public_port, port):
    paused = gateways.add(state="paused", auto_resume=True, has_agent=False)

    def ask(origin, port=port):
        asking = {"Access-Control-Request-Method": "PUT", "Access-Control-Request-Headers": f"{TOKEN}, content-type"}
        reply = fetch("/", "OPTIONS", port, paused, Origin=origin, **asking)
        allowed = [reply.headers[f"Access-Control-Allow-{name}"] for name in ("Origin", "Methods", "Headers")]
        assert (reply.status_code, allowed) == (204, [origin, *asking.values()])
        return "Access-Control-Allow-Credentials" in reply.headers

    assert ask(f"https://3000-{paused.id}.{DOMAIN}")
    assert ask("http://localhost:3000", public_port)
    assert not ask(f"https://3000-another.{DOMAIN}", public_port)
    assert fetch("/", "OPTIONS", record=paused).status_code == 401
    assert paused.id not in gateways.woken


def test_a_closed_port_says_so(fetch, record):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        reply = fetch("/", port=unused.getsockname()[1], **{TOKEN: record.traffic_token})
    assert reply.status_code == 502
    assert "port is not open" in reply.json()["message"]


@pytest.mark.parametrize(
    ("answer", "status"),
    [
        (b"SSH-2.0-server\r\n", 502),
        (b"HTTP/1.1 200 OK\r\nA: " + b"a" * 100_000, 502),
        (b"HTTP/1.1 101 Switching\r\nConnection: upgrade\r\nUpgrade: websocket\r\n\r\n", 502),
        (b"HTTP/1.1 200 OK\r\nContent-Length: 0\r\nName: a\x01b\r\n\r\n", 502),
        (b"HTTP/1.1 200 OK\r\nContent-Length: 9\r\nTransfer-Encoding: chunked\r\n\r\n1\r\na\r\n0\r\n\r\n", 502),
        (b"HTTP/1.0 200 OK\r\nName: caf\xe9\r\n\r\nuntil it closes", 200),
    ],
    ids=["not HTTP", "endless header", "unasked upgrade", "control character", "two lengths", "old server"],
)
def test_odd_servers(fetch, record, answer, status):
    def serve():
        with server.accept()[0] as peer:
            peer.recv(65536)
            peer.sendall(answer)

    with socket.create_server(("127.0.0.1", 0)) as server:
        threading.Thread(target=serve, daemon=True).start()
        assert fetch("/", port=server.getsockname()[1], **{TOKEN: record.traffic_token}).status_code == status


def test_a_browser_trades_the_token_for_a_cookie(fetch, record):
    reply = fetch(f"//page?{TOKEN}={record.traffic_token}&a=1", Accept="text/html", **{"X-Forwarded-Proto": "https"})
    assert (reply.status_code, reply.headers["Location"]) == (303, "/page?a=1")
    cookie, *attributes = reply.headers["Set-Cookie"].split("; ")
    assert set(attributes) == {"HttpOnly", "Path=/", "SameSite=Lax", "Secure"}
    assert fetch("/page", Cookie=cookie).status_code == 201
    assert fetch("/page", "POST", Cookie=cookie, Origin=f"https://3000-{record.id}.{DOMAIN}").status_code == 201
    assert fetch("/page", "POST", Cookie=cookie, Origin=f"https://3000-another.{DOMAIN}").status_code == 401


async def test_websockets(gateways, via, record, port):
    host = {"Host": f"{port}-{record.id}.{DOMAIN}"}
    async with aiohttp.ClientSession(gateways.url(via), headers=host) as session:
        async with session.ws_connect(f"/socket?{TOKEN}={record.traffic_token}", protocols=["other", "chat"]) as peer:
            assert peer.protocol == "chat"
            assert record.traffic_token not in await peer.receive_str()
            await peer.send_bytes(bytes(500_000))
            assert await peer.receive_bytes() == bytes(500_000)
            closing = await peer.receive()
            assert (closing.data, closing.extra) == (4321, "done")
        for path, status in (("/socket", 401), (f"/moved?{TOKEN}={record.traffic_token}", 302)):
            with pytest.raises(aiohttp.WSServerHandshakeError) as raised:
                await session.ws_connect(path)
            assert raised.value.status == status


def test_the_mcp_port_takes_the_token_that_the_workspace_holds(gateways, via, record, port, tmp_path, monkeypatch):
    monkeypatch.setattr(access, "MCP_TOKEN_FILE", str(file := tmp_path / "token"))

    def status(authorization):
        headers = {"Host": f"{port}-{record.id}.{DOMAIN}"} | ({"Authorization": authorization} if authorization else {})
        return gateways.http.post(gateways.url(via) + "/mcp", headers=headers, content=b"{}").status_code

    file.write_text("right\n")
    assert status("Bearer right") == 401  # on any other port
    monkeypatch.setattr(access, "MCP_PORT", port)
    assert list(map(status, ["Bearer right", "Bearer wrong", "Bearer", "Basic right", None])) == [201] + [401] * 4
    file.write_text("")
    assert status("Bearer {}") == 401
    file.unlink()
    assert status("Bearer right") == 401
