"""Passes a response's chunked body on without copying it, so that a download is not held to h11's speed."""

import asyncio
import re
from contextlib import closing
from typing import cast

import h11

from sandyard.local.alb.http import MAX_HEAD_BYTES, IdleTimer, Peer
from sandyard.splicing import Splicer

_SIZE_LINE = re.compile(rb"([0-9A-Fa-f]{1,16})(;.*)?\r\n")
_SIZE_LINE_BYTES = 32
_CHUNK_END = b"\r\n"


def can_splice(response: h11.Response, upstream: Peer, client: Peer) -> bool:
    """Return whether a response whose head has been sent is a download, chunked and unencrypted on both sides."""
    headers = dict(response.headers)
    return (
        response.status_code == 200
        and b"content-disposition" in headers
        and headers.get(b"transfer-encoding") == b"chunked"
        and client.http.their_http_version == b"1.1"
        and not client.writer.transport.get_write_buffer_size()
        and not any(peer.writer.get_extra_info("ssl_object") for peer in (upstream, client))
    )


async def splice_body(upstream: Peer, client: Peer, idle: IdleTimer) -> None:
    """Pass on every chunk of the body and end it, leaving out any trailers. `upstream` cannot be read afterwards."""
    unsent = await _take_buffered(upstream)
    source, sink = (peer.writer.get_extra_info("socket").fileno() for peer in (upstream, client))
    with closing(Splicer(source, sink)) as splicer:
        while True:
            while b"\n" not in unsent and len(unsent) < MAX_HEAD_BYTES:
                unsent += await splicer.receive(_SIZE_LINE_BYTES)
            if not (line := _SIZE_LINE.match(unsent)):
                raise h11.RemoteProtocolError("a chunk does not begin with its size")
            if not (size := int(line[1], 16)):
                break
            whole = line.end() + size + len(_CHUNK_END)
            start, unsent = unsent[:whole], unsent[whole:]
            await splicer.send(start)
            await splicer.move(whole - len(start))
            idle.restart()
            await asyncio.sleep(0)  # other requests share the loop
    await client.send(h11.EndOfMessage())


async def _take_buffered(peer: Peer) -> bytes:
    """Stop reading from a peer, and return what has been read but not parsed."""
    peer.reader.feed_eof()
    unread = await peer.reader.read()
    cast(asyncio.Transport, peer.writer.transport).pause_reading()
    return peer.http.trailing_data[0] + unread
