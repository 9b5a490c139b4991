"""The official client, through the endpoint, to official servers of both kinds."""

import asyncio
import json
import socket
import subprocess
import sys
import threading
import urllib.error
import urllib.request

import httpx
import pytest

from sandyard.guest.services import http_check, mcp_endpoint, mcp_protocol
from sandyard.guest.services.mcp_endpoint import Endpoint
from tests.support.waiting import eventually

pytestmark = pytest.mark.slow

CURRENT = "2026-07-28"

SERVER = """
import asyncio, os, sys
from mcp.server.mcpserver import MCPServer

server = MCPServer("test")

@server.tool()
async def echo(text: str, wait: float = 0) -> str:
    await asyncio.sleep(wait)
    return f"{sys.argv[1]}: {text}"

@server.tool()
def crash() -> str:
    os._exit(1)

@server.prompt()
def greet() -> str:
    return "hello"

@server.resource(f"note://{sys.argv[1]}")
def note() -> str:
    return f"from {sys.argv[1]}"

print("a banner", flush=True)
server.run("streamable-http", port=int(sys.argv[2])) if sys.argv[2:] else server.run()
"""


@pytest.fixture(scope="module")
def ports():
    """Two that nothing listens on. They are held, so that only a server that names one can take it."""
    with socket.socket() as first, socket.socket() as second:
        for holder in (first, second):
            holder.bind(("127.0.0.1", 0))
            holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        yield first.getsockname()[1], second.getsockname()[1]


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("mcp")


@pytest.fixture(scope="module")
def url(folder, ports):
    port, dead_port = ports
    servers = {
        "db": {"argv": [sys.executable, "-c", SERVER, "near"]},
        "db-far": {"url": f"http://127.0.0.1:{port}/mcp"},
        "gone": {"url": f"http://127.0.0.1:{dead_port}/mcp"},
    }
    (folder / "servers.json").write_text(json.dumps(servers))
    remote = subprocess.Popen([sys.executable, "-c", SERVER, "far", str(port)])
    with Endpoint(str(folder), 0) as endpoint:
        threading.Thread(target=endpoint.serve_forever, daemon=True).start()
        try:
            http_check.check(f"http://127.0.0.1:{endpoint.socket.getsockname()[1]}/ready", "300")
            eventually(lambda: is_listening(port), timeout=300)
            yield f"http://127.0.0.1:{endpoint.socket.getsockname()[1]}/mcp"
        finally:
            endpoint.shutdown()
            endpoint.commands[0].close()
            remote.kill()
            remote.wait()


def connect(url, **options):
    from mcp import Client

    return Client(url, **options)


async def said(client, tool, **arguments):
    return (await client.call_tool(tool, arguments)).content[0].text


@pytest.mark.parametrize(("mode", "revision"), [("auto", CURRENT), (CURRENT, CURRENT), ("legacy", "2025-11-25")])
async def test_all_servers_are_offered_as_one(url, mode, revision):
    async with connect(url, mode=mode) as client:
        assert client.protocol_version == revision
        tools = [tool.name for tool in (await client.list_tools()).tools]
        assert tools == ["db-echo", "db-crash", "db-far-echo", "db-far-crash"]
        assert await said(client, "db-echo", text="é\n") == "near: é\n"
        assert await said(client, "db-far-echo", text="x" * 200_000) == "far: " + "x" * 200_000
        assert (await client.get_prompt("db-greet")).messages[0].content.text == "hello"
        assert (await client.read_resource("note://far")).contents[0].text == "from far"
        with pytest.raises(Exception, match="gone cannot be reached"):
            await client.call_tool("gone-echo", {})
        with pytest.raises(Exception, match="db, db-far, gone"):
            await client.call_tool("echo", {})


async def test_calls_overlap_and_a_slow_one_is_kept_alive(url, monkeypatch):
    monkeypatch.setattr(mcp_endpoint, "_KEEP_ALIVE_SECONDS", 0.05)
    async with connect(url) as client:
        calls = [said(client, "db-echo", text=str(number), wait=0.3 - number / 10) for number in range(4)]
        assert await asyncio.gather(*calls) == [f"near: {number}" for number in range(4)]


async def test_a_server_that_crashes_fails_that_call_only(url):
    async with connect(url) as client:
        with pytest.raises(Exception, match="db has ended"):
            await client.call_tool("db-crash", {})
        assert await said(client, "db-echo", text="back") == "near: back"


async def test_mcp_gateway_chooses_among_the_servers(url, folder):
    def choose(config):
        argv = [sys.executable, "-m", "sandyard.guest.services", "choose-mcp", folder, "--config", config]
        return subprocess.run(argv, env={"GATEWAY_ACCESS_TOKEN": "t"}, capture_output=True, text=True).stderr

    assert choose('{"exa": {}}') == "this image has no MCP server 'exa'; it has: db, db-far, gone\n"
    assert "takes no options" in choose('{"db": {"key": "x"}}')
    assert choose('{"db-far": {}}') == ""
    assert (folder / ".token").read_text() == "t"
    async with connect(url) as client:
        assert [tool.name for tool in (await client.list_tools()).tools] == ["db-far-echo", "db-far-crash"]
        with pytest.raises(Exception, match="no server has"):
            await client.call_tool("db-echo", {"text": ""})
    choose("{}")


@pytest.mark.parametrize("body", [b"", b"[]", b"{", b"[" * 100_000], ids=range(4))
def test_a_malformed_request_is_refused(url, body):
    with pytest.raises(urllib.error.HTTPError, match="400"):
        urllib.request.urlopen(url, body)


def test_the_current_revision_is_the_official_clients_newest():
    from mcp_types.version import KNOWN_PROTOCOL_VERSIONS

    assert mcp_protocol.VERSIONS[::-1] == KNOWN_PROTOCOL_VERSIONS


@pytest.mark.parametrize("revision", mcp_protocol.HANDSHAKE_VERSIONS)
def test_an_older_client_gets_its_own_revision(url, revision):
    hello = {"jsonrpc": "2.0", "id": 1, "method": "initialize", "params": {"protocolVersion": revision}}
    assert httpx.post(url, json=hello).json()["result"]["protocolVersion"] == revision


@pytest.mark.parametrize(
    ("method", "version", "headers", "status", "code"),
    [
        ("tools/call", CURRENT, {"Mcp-Name": "=?base64?ZGItZWNobw==?="}, 200, None),
        ("tools/call", CURRENT, {"Mcp-Name": "db-crash"}, 400, -32020),
        ("tools/call", CURRENT, {}, 400, -32020),
        ("tools/list", CURRENT, {"Mcp-Method": "prompts/list"}, 400, -32020),
        ("tools/list", CURRENT, {"MCP-Protocol-Version": "2025-11-25"}, 400, -32020),
        ("tools/list", "2099-01-01", {}, 400, -32022),
        ("tools/list", None, {"MCP-Protocol-Version": CURRENT}, 400, -32602),
        ("ping", CURRENT, {}, 404, -32601),
    ],
)
def test_a_stateless_request_is_checked(url, method, version, headers, status, code):
    meta = {"io.modelcontextprotocol/protocolVersion": version, "io.modelcontextprotocol/clientCapabilities": {}}
    params = {"name": "db-echo", "arguments": {"text": ""}, "_meta": meta}
    headers = {"MCP-Protocol-Version": version, "Mcp-Method": method} | headers
    reply = httpx.post(url, json={"jsonrpc": "2.0", "id": 1, "method": method, "params": params}, headers=headers)
    assert (reply.status_code, reply.json().get("error", {}).get("code")) == (status, code)


STATELESS_SERVER = """
import sys
from typing import Annotated

import uvicorn
from mcp.server.mcpserver import MCPServer
from pydantic import Field
from starlette.responses import Response

server = MCPServer("test")

@server.tool()
def locate(region: Annotated[str, Field(json_schema_extra={"x-mcp-header": "Region"})]) -> str:
    return region

async def without_handshakes(scope, receive, send, app=server.streamable_http_app()):
    is_old = scope["type"] == "http" and b"mcp-method" not in dict(scope["headers"])
    await (Response(status_code=400) if is_old else app)(scope, receive, send)

uvicorn.run(without_handshakes, fd=int(sys.argv[1]), interface="asgi3")
"""


async def test_a_server_that_has_no_handshake_serves_clients_of_both_kinds(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        servers = {"new": {"url": f"http://127.0.0.1:{listener.getsockname()[1]}/mcp"}}
        (tmp_path / "servers.json").write_text(json.dumps(servers))
        argv = [sys.executable, "-c", STATELESS_SERVER, str(listener.fileno())]
        with subprocess.Popen(argv, pass_fds=[listener.fileno()]) as remote, Endpoint(str(tmp_path), 0) as endpoint:
            threading.Thread(target=endpoint.serve_forever, daemon=True).start()
            try:
                for mode in ("auto", "legacy"):
                    async with connect(f"http://127.0.0.1:{endpoint.socket.getsockname()[1]}/mcp", mode=mode) as client:
                        assert await said(client, "new-locate", region="Zürich ") == "Zürich "
            finally:
                endpoint.shutdown()
                remote.kill()
