"""Forwards an HTTP or WebSocket request, either to another host's gateway or to a port in a guest."""

import asyncio
import re
import socket
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import aiohttp
from aiohttp import WSCloseCode, WSMsgType, hdrs, web
from multidict import CIMultiDict, MultiMapping
from yarl import URL

from sandyard.spec.units import KIB, MIB

MAX_WEBSOCKET_MESSAGE = 4 * MIB
MAX_HEADER_LINE = 16 * KIB  # as much as an ALB lets through
_CONNECT_SECONDS = 5
_PROBES = {socket.TCP_KEEPIDLE: 10, socket.TCP_KEEPINTVL: 5, socket.TCP_KEEPCNT: 4}
_PER_HOP = ("connection", "keep-alive", "proxy-connection", "te", "trailer", "transfer-encoding", "upgrade", "expect")
_CONTROL_CHARACTER = re.compile(r"[\x00-\x08\x0a-\x1f\x7f]")
_PASSED_ON = (WSMsgType.TEXT, WSMsgType.BINARY, WSMsgType.PING, WSMsgType.PONG)

WebSocket = web.WebSocketResponse | aiohttp.ClientWebSocketResponse


def transparent_session(connector: aiohttp.BaseConnector, *observers: aiohttp.TraceConfig) -> aiohttp.ClientSession:
    """Return a client session that changes nothing in a request or its reply.

    By default aiohttp would share cookies between workspaces, decompress replies, and end them after five minutes.
    """
    return aiohttp.ClientSession(
        connector=connector,
        cookie_jar=aiohttp.DummyCookieJar(),
        auto_decompress=False,
        timeout=aiohttp.ClientTimeout(total=None, sock_connect=_CONNECT_SECONDS),
        skip_auto_headers=[hdrs.ACCEPT, hdrs.ACCEPT_ENCODING, hdrs.CONTENT_TYPE, hdrs.USER_AGENT],
        max_line_size=MAX_HEADER_LINE,
        max_field_size=MAX_HEADER_LINE,
        middlewares=[_stop_at_declined_upgrade],
        trace_configs=list(observers),
    )


def peer_connector() -> aiohttp.TCPConnector:
    """Return the connector for other hosts' gateways, with TCP keepalive turned on.

    A host that vanishes sends no reset, so without keepalive probes a stream from it would wait for ever.
    """

    def probing_socket(address: aiohttp.AddrInfoType) -> socket.socket:
        stream = socket.socket(*address[:3])
        stream.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for option, value in _PROBES.items():
            stream.setsockopt(socket.IPPROTO_TCP, option, value)
        return stream

    return aiohttp.TCPConnector(limit=0, socket_factory=probing_socket)


async def forward(
    request: web.Request,
    session: aiohttp.ClientSession,
    url: str,
    headers: MultiMapping[str],
    edit_reply_headers: Callable[[CIMultiDict[str]], CIMultiDict[str]] = CIMultiDict,
) -> web.StreamResponse:
    """Send a request to `url`, and stream the reply to the client.

    It raises `aiohttp.ClientError` only before any of the reply has been sent.
    """
    address, onward = URL(url, encoded=True), _end_to_end(headers)
    if request.headers.get(hdrs.UPGRADE, "").lower() == "websocket":
        return await _forward_websocket(request, session, address, onward)
    body = request.content if request.body_exists else None
    async with session.request(request.method, address, headers=onward, data=body, allow_redirects=False) as reply:
        if reply.status < 200:
            raise aiohttp.ClientError("the protocol was switched unasked")
        if _CONTROL_CHARACTER.search("".join(reply.headers.values())):  # aiohttp reads these, but will not write them
            raise aiohttp.ClientError("a header contains a control character")
        response = web.StreamResponse(status=reply.status, headers=edit_reply_headers(_end_to_end(reply.headers)))
        await response.prepare(request)
        try:
            async for chunk in reply.content.iter_any():
                await response.write(chunk)
        except aiohttp.ClientError:
            abort_response(request)
        return response


def abort_response(request: web.Request) -> None:
    """Close the client's connection, which is the only way to show that a reply that has begun is incomplete."""
    if request.transport:
        request.transport.close()


async def _forward_websocket(
    request: web.Request, session: aiohttp.ClientSession, url: URL, headers: CIMultiDict[str]
) -> web.StreamResponse:
    offered = [name.strip() for line in headers.getall(hdrs.SEC_WEBSOCKET_PROTOCOL, []) for name in line.split(",")]
    for name in {name for name in headers if name.lower().startswith("sec-websocket-")}:
        headers.popall(name, None)
    options: dict[str, Any] = {"autoping": False, "max_msg_size": MAX_WEBSOCKET_MESSAGE}
    try:
        async with session.ws_connect(url, headers=headers, protocols=offered, **options) as server:
            client = web.WebSocketResponse(protocols=[server.protocol or ""], compress=False, **options)
            await client.prepare(request)
            await asyncio.gather(_pass_messages(client, server), _pass_messages(server, client))
            return client
    except _UpgradeDeclinedError as declined:
        return web.Response(status=declined.status, text="the WebSocket was declined\n")


async def _pass_messages(source: WebSocket, target: WebSocket) -> None:
    code, reason = WSCloseCode.GOING_AWAY, ""
    with suppress(ConnectionError, aiohttp.ClientError):
        while (message := await source.receive()).type in _PASSED_ON:
            data = message.data.encode() if message.type is WSMsgType.TEXT else message.data
            await target.send_frame(data, message.type)
        if message.type is WSMsgType.CLOSE:
            code, reason = message.data or WSCloseCode.OK, message.extra or ""
    await target.close(code=code, message=reason.encode())


def _end_to_end(headers: MultiMapping[str]) -> CIMultiDict[str]:
    """Return the headers without the hop-by-hop ones, which a proxy must not pass on."""
    named = {name.strip().lower() for line in headers.getall(hdrs.CONNECTION, []) for name in line.split(",")}
    return CIMultiDict((name, value) for name, value in headers.items() if name.lower() not in {*named, *_PER_HOP})


class _UpgradeDeclinedError(Exception):
    def __init__(self, status: int) -> None:
        self.status = status


async def _stop_at_declined_upgrade(
    request: aiohttp.ClientRequest, send: aiohttp.ClientHandlerType
) -> aiohttp.ClientResponse:
    """Raise if a server declines a WebSocket.

    Otherwise `ws_connect` would follow a redirect, with which a guest could point the gateway at any address.
    """
    reply = await send(request)
    if hdrs.UPGRADE in request.headers and reply.status != 101:
        reply.close()
        raise _UpgradeDeclinedError(reply.status)
    return reply
