"""The gateway's entry point, which serves until it gets SIGTERM or SIGINT."""

import asyncio
import logging
import resource
import signal
import warnings
from concurrent.futures import ThreadPoolExecutor
from ctypes import c_double

import uvloop
from aiohttp import BadContentDispositionHeader

from sandyard.gateway.relay_tracker import shared_time
from sandyard.gateway.server import serving
from sandyard.spec.runtime.host import load_host
from sandyard.store.connect import Store
from sandyard.workers import fork_workers, worker_count

_STORE_THREADS = 32


async def serve_until_stopped(drained_at: c_double) -> None:
    config, machine = load_host()
    loop = asyncio.get_running_loop()
    loop.set_default_executor(ThreadPoolExecutor(_STORE_THREADS))
    stop = asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        loop.add_signal_handler(number, stop.set)
    async with serving(machine, Store.connect(config.table, config.bucket, config.region), drained_at=drained_at):
        await stop.wait()


def main() -> None:
    logging.basicConfig(level=logging.INFO, format="%(levelname)s %(name)s: %(message)s")
    warnings.simplefilter("ignore", BadContentDispositionHeader)  # it would log users' file names
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    drained_at = shared_time()
    fork_workers(worker_count())
    uvloop.run(serve_until_stopped(drained_at))


if __name__ == "__main__":
    main()
