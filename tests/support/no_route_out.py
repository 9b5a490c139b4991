"""A network namespace with only a loopback, on which some of this machine's own loopback ports are relayed.

Daytona's SDKs call its cloud unless they are told otherwise, so they run in one of these.
"""

import asyncio
import os
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, asynccontextmanager, closing, contextmanager, suppress
from urllib.parse import urlsplit

from sandyard.local import linux
from tests.support.host.gateways import in_background


class Namespace:
    def __init__(self, descriptor, outer_thread):
        self._descriptor, self._outer_thread = descriptor, outer_thread

    def entered(self):
        """Enter it in this thread. Threads and processes that start in the block stay in it."""
        return linux.in_network(self._descriptor)

    def outside(self, function, *arguments, **options):
        """Call a function in the machine's own network. E2B's SDK needs this, as its threads outlive the test."""
        return self._outer_thread.submit(function, *arguments, **options).result()


@contextmanager
def no_route_out(*urls):
    """Yield a `Namespace` in which only these addresses on the loopback answer."""
    addresses = {(url.hostname, url.port) for url in map(urlsplit, urls)}
    assert all(host.startswith("127.") for host, _ in addresses)

    def create():
        linux.unshare(linux.NETWORK)
        linux.ip("link set lo up")
        return linux.open_network(), [socket.create_server(address) for address in addresses]

    with ThreadPoolExecutor(1) as doomed_thread:
        descriptor, listeners = doomed_thread.submit(create).result()
    with ExitStack() as stack:
        stack.callback(os.close, descriptor)
        stack.enter_context(in_background(*map(_relaying, listeners)))
        outer_thread = stack.enter_context(ThreadPoolExecutor(1))
        outer_thread.submit(int).result()  # starts it here
        yield Namespace(descriptor, outer_thread)


@asynccontextmanager
async def _relaying(listener):
    async def copy(reader, writer):
        with closing(writer), suppress(OSError):
            while chunk := await reader.read(2**18):
                writer.write(chunk)
                await writer.drain()

    async def serve(reader, writer):
        outer_reader, outer_writer = await asyncio.open_connection(*address)
        await asyncio.gather(copy(reader, outer_writer), copy(outer_reader, writer))

    address = listener.getsockname()
    with closing(await asyncio.start_server(serve, sock=listener)):
        yield
