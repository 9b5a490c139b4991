"""Runs the host agent: `python -m sandyard.host`. With `--check`, it only tests that the store can be reached."""

import logging
import os
import signal
import sys
import threading
from collections.abc import Callable
from functools import partial

from sandyard.host.agent import Agent
from sandyard.host.drivers.select import make_driver
from sandyard.host.images.builder import ImageBuilder
from sandyard.host.images.fetcher import ImageFetcher
from sandyard.host.shared_base_files import SharedBaseFiles
from sandyard.host.snapshot_cache import SnapshotCache
from sandyard.host.snapshot_cache.fetcher import FetcherProcesses
from sandyard.host.snapshot_cache.upload_worker import UploadWorkers
from sandyard.host.startup.starter import WorkspaceStarter
from sandyard.host.startup.trust import authorities_to_trust
from sandyard.spec.runtime.host import load_host
from sandyard.store.connect import STORE_ERRORS, Store

log = logging.getLogger(__name__)


def main() -> None:
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(levelname)s %(name)s: %(message)s")
    config, machine = load_host()
    store = Store.connect(config.table, config.bucket, config.region)
    if sys.argv[1:] == ["--check"]:
        sys.exit(store_problem(store, machine.instance_id))
    base_files = SharedBaseFiles(config.driver, machine, store)
    threading.Thread(target=base_files.keep_fresh, name="base-files", daemon=True).start()
    driver = make_driver(config.driver, machine, base_files)
    cache = SnapshotCache(machine, store, UploadWorkers(config), FetcherProcesses(store, machine))
    trusted_ca = partial(authorities_to_trust, machine, store)
    starter = WorkspaceStarter(machine, driver, cache, trusted_ca, lambda: store.settings.current().debian_mirror)
    fetcher = ImageFetcher(machine, store, driver, cache, starter)
    builder = ImageBuilder(machine, store, driver, cache, fetcher, starter, trusted_ca)
    agent = Agent(machine, store, driver, cache, builder, fetcher, starter, config.fleet)
    agent.start_watchers.listen(machine.start_socket)
    signal.signal(signal.SIGTERM, lambda *_: agent.stop(will_return=True))
    run_or_crash(agent.run)


def store_problem(store: Store, instance_id: str) -> str | None:
    """Return why this host cannot use the bucket or the table, or None if it can.

    The host's boot reports this on the console, because an agent with no store has nowhere to report it.
    """
    try:
        store.settings.current()
        store.hosts.get_many([instance_id])
    except STORE_ERRORS as error:
        return f"cannot reach the stack's bucket or table: {error}"
    return None


def run_or_crash(run: Callable[[], None]) -> None:
    """Call `run`, and end the process at once if it raises.

    An ordinary exit waits for every job, and a long upload would keep the next agent out until the lease is lost.
    """
    try:
        run()
    except Exception:
        log.exception("the agent failed")
        os._exit(1)


if __name__ == "__main__":
    main()
