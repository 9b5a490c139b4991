"""A download passes the load balancer whole, or visibly broken."""

import asyncio
import random

import h11
import httpx
import pytest

from sandyard.local.alb.http import Peer, Request
from sandyard.local.alb.proxy import relay

HEAD = b"HTTP/1.1 200 OK\r\nContent-Disposition: attachment\r\nTransfer-Encoding: chunked\r\n\r\n"
CHUNKS = [random.Random(size).randbytes(size) for size in (1, 17, 300_000, 2, 5_000_000, 40)]
BODY = b"".join(b"%x\r\n%s\r\n" % (len(chunk), chunk) for chunk in CHUNKS)


async def download_twice(reply):
    """Return two bodies, read over one connection, from a target that sends `reply` in pieces."""

    async def target(reader, writer):
        await reader.readuntil(b"\r\n\r\n")
        chance, rest = random.Random(1), memoryview(reply)
        while rest:
            size = chance.choice([1, 100, 200_000])
            writer.write(rest[:size])
            rest = rest[size:]
            await asyncio.sleep(0)
        writer.close()

    async def balancer(reader, writer):
        client = Peer(h11.SERVER, reader, writer)
        try:
            for _ in range(2):
                await client.receive()
                upstream = Peer(h11.CLIENT, *await asyncio.open_connection(*behind.sockets[0].getsockname()))
                await relay(client, Request("GET", "/", [("Host", "x")], ""), upstream, idle_seconds=60)
                client.http.start_next_cycle()
        except (OSError, h11.ProtocolError):
            pass
        writer.close()

    async with (
        await asyncio.start_server(target, "127.0.0.1") as behind,
        await asyncio.start_server(balancer, "127.0.0.1") as front,
        httpx.AsyncClient(trust_env=False, timeout=60) as http,
    ):
        url = f"http://127.0.0.1:{front.sockets[0].getsockname()[1]}/"
        return [(await http.get(url)).content for _ in range(2)]


async def test_chunks_of_any_size_arrive_whole_and_the_connection_stays_usable():
    assert await download_twice(HEAD + BODY + b"0\r\n\r\n") == [b"".join(CHUNKS)] * 2


@pytest.mark.parametrize("body", [BODY, BODY[:1_000_000], BODY + b"no size\r\n"], ids=["no end", "cut", "garbled"])
async def test_a_broken_body_is_an_error(body):
    with pytest.raises(httpx.RemoteProtocolError):
        await download_twice(HEAD + body)
