"""Pass one request to an instance target, streaming in both directions at once."""

import asyncio
from collections.abc import Coroutine
from contextlib import suppress
from typing import Any

import h11

from sandyard.local.alb.chunked_body import can_splice, splice_body
from sandyard.local.alb.http import HOP_BY_HOP, READ_BYTES, IdleTimer, Peer, Request, encoded, headers_of, without
from sandyard.local.deployment import Target

CONNECT_SECONDS = 10


async def forward(client: Peer, request: Request, target: Target, idle_seconds: float) -> None:
    """Connect to a target, send it the request, and stream its response to the client.

    Raises OSError (TimeoutError among them) or h11.ProtocolError when either side fails.
    """
    async with asyncio.timeout(CONNECT_SECONDS):
        upstream = Peer(h11.CLIENT, *await asyncio.open_connection(target.address, target.port, limit=READ_BYTES))
    await relay(client, request, upstream, idle_seconds)


async def relay(client: Peer, request: Request, upstream: Peer, idle_seconds: float) -> None:
    """Send a request over an open connection to a target, stream the response to the client, and close it."""
    headers = without(request.headers, HOP_BY_HOP)
    if request.wants_websocket:
        headers += [("Connection", "upgrade"), ("Upgrade", "websocket")]
    idle = IdleTimer(idle_seconds)
    try:
        async with idle.timeout:
            await upstream.send(h11.Request(method=request.method, target=request.target, headers=encoded(headers)))
            await _first_of(
                _send_request_body(client, upstream, idle), _return_response(request, upstream, client, idle)
            )
            if client.http.our_state is h11.SWITCHED_PROTOCOL:
                await _first_of(_tunnel(client, upstream, idle), _tunnel(upstream, client, idle))
    finally:
        upstream.writer.close()


async def _first_of(*work: Coroutine[Any, Any, None]) -> None:
    tasks = [asyncio.create_task(item) for item in work]
    try:
        await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in tasks:
            task.cancel()
        results = await asyncio.gather(*tasks, return_exceptions=True)
    for result in results:
        if isinstance(result, Exception):
            raise result


async def _send_request_body(client: Peer, upstream: Peer, idle: IdleTimer) -> None:
    """Stream the request's body to the target, then wait until the client hangs up.

    The target must learn of a hang-up even while it has nothing to send.
    """
    while client.http.their_state is h11.SEND_BODY:
        event = await client.receive()
        idle.restart()
        with suppress(ConnectionError):  # a target may answer, and close, without reading the body
            await upstream.send(event)
    while data := await client.reader.read(READ_BYTES):
        client.http.receive_data(data)
        if len(client.http.trailing_data[0]) > READ_BYTES:
            await asyncio.Event().wait()  # enough of its next request is buffered: read no more until cancelled


async def _return_response(request: Request, upstream: Peer, client: Peer, idle: IdleTimer) -> None:
    while client.http.our_state in (h11.SEND_RESPONSE, h11.SEND_BODY):
        event = await upstream.receive()
        idle.restart()
        if isinstance(event, h11.Response):
            headers = encoded(without(headers_of(event), HOP_BY_HOP))
            event = h11.Response(status_code=event.status_code, reason=event.reason, headers=headers)
        await client.send(event)
        if request.method == "GET" and isinstance(event, h11.Response) and can_splice(event, upstream, client):
            await splice_body(upstream, client, idle)


async def _tunnel(source: Peer, sink: Peer, idle: IdleTimer) -> None:
    sink.writer.write(source.http.trailing_data[0])
    while data := await source.reader.read(READ_BYTES):
        idle.restart()
        sink.writer.write(data)
        await sink.writer.drain()
