import json
import socket
from contextlib import asynccontextmanager

import aiohttp
import pytest
from aiohttp import web

from sandyard.gateway.ports import recording
from sandyard.host.traces import chain
from sandyard.store.traces import events
from tests.support.control_plane.platform import make_settings
from tests.support.host.gateways import DOMAIN, free_port, in_background, make_machine, running_gateways
from tests.support.host.traces import TracedHost
from tests.support.waiting import eventually

pytestmark = pytest.mark.slow

PRIVATE = "not-for-the-trace"


async def guest_app(request):
    if request.path == "/socket":
        peer = web.WebSocketResponse()
        await peer.prepare(request)
        await peer.close()
        return peer
    return web.Response(status=418, body=await request.read())


@pytest.fixture
def port():
    @asynccontextmanager
    async def serving(listener):
        runner = web.ServerRunner(web.Server(guest_app))
        await runner.setup()
        await web.SockSite(runner, listener).start()
        yield
        await runner.cleanup()

    with socket.create_server(("127.0.0.1", 0)) as listener, in_background(serving(listener)):
        yield listener.getsockname()[1]


@pytest.fixture
def traced(tmp_path, store, port):
    with running_gateways(tmp_path, make_settings()) as gateways:
        host = TracedHost(gateways.owner, store)
        record = host.begin(gateways.add(env={"KEY": "from-create-123"}))
        store.workspaces.add(record)

        def headers(port=port):
            return {"Host": f"{port}-{record.id}.{DOMAIN}", "e2b-traffic-access-token": record.traffic_token}

        def recorded(count):
            eventually(lambda: host.round() or len(host.events(record)) > count)
            assert PRIVATE.encode() not in b"".join(host.lines(record))
            found = host.events(record)[1:]
            return [(each["kind"], {k: v for k, v in each["fields"].items() if k != "seconds"}) for each in found]

        yield gateways, headers, recorded


async def test_a_request_is_recorded_once_without_its_body_or_query(traced, port):
    gateways, headers, recorded = traced
    url, closed = gateways.url(gateways.other), free_port()
    assert gateways.http.post(f"{url}/from-create-123?a={PRIVATE}", headers=headers(), content=PRIVATE).text == PRIVATE
    recorded(1)
    gateways.http.get(url, headers=headers(closed))
    async with aiohttp.ClientSession() as session, session.ws_connect(f"{url}/socket", headers=headers()) as peer:
        await peer.receive()
    posted, refused, upgraded = recorded(3)
    assert posted == ("port", {"port": port, "method": "POST", "path": "/[masked:KEY]", "status": 418})
    assert (refused[1]["port"], "port is not open" in refused[1]["error"]) == (closed, True)
    assert upgraded[1] == {"port": port, "method": "GET", "path": "/socket", "websocket": True, "status": 101}


def test_an_mcp_tool_call_is_recorded_by_name(traced, port, monkeypatch):
    gateways, headers, recorded = traced
    monkeypatch.setattr(recording, "MCP_PORT", port)
    call = {"method": "tools/call", "params": {"name": "fetch", "arguments": {"url": PRIVATE}}}
    named = {"Mcp-Method": "tools/call", "Mcp-Name": "upload"}
    for count, (body, more) in enumerate(
        [
            (json.dumps(call), {}),
            (json.dumps({"method": "tools/list"}), {}),
            ("[" * 100_000, {}),
            (json.dumps(call | {"large": "x" * recording.MAX_READ_BODY}), named),
        ],
        1,
    ):
        assert gateways.http.post(f"{gateways.url()}/mcp", headers=headers() | more, content=body).text == body
        found = recorded(count)
    expected = [("mcp_call", "fetch"), ("port", None), ("port", None), ("mcp_call", "upload")]
    assert [(kind, fields.get("tool")) for kind, fields in found] == expected


def test_a_busy_port_neither_crowds_out_commands_nor_fails_the_trace(tmp_path, store, monkeypatch):
    monkeypatch.setitem(chain.MAX_EVENT_BYTES, "port", 1)
    host = TracedHost(make_machine(tmp_path), store)
    record = host.begin()
    for kind in ("port", "port", "port", "command"):
        host.gateway.emit(record.id, kind, {})
    host.end(record)
    assert host.kinds(record) == ["create", "port", "port_limit", "command", "end"]
    assert events.verify(record.id, host.lines(record)).dropped == 0
