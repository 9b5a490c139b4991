"""The fetcher, which does the work of downloads. On a host it runs in worker processes, which the agent supervises."""

import json
import logging
import os
import socketserver
import subprocess
import sys
import threading
import time
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

from sandyard.host.errors import describe
from sandyard.host.on_demand.fetcher_client import BULK, URGENT, CorruptError, UnavailableError, ask
from sandyard.host.python_process import python_command, python_environment
from sandyard.host.snapshot_cache.download import Download
from sandyard.host.snapshot_cache.transfers import Transfers
from sandyard.spec.runtime.host import Machine
from sandyard.store.connect import client_config, session_with_credentials
from sandyard.store.objects import Bucket, DownloadError
from sandyard.store.snapshots.bucket import Snapshots
from sandyard.store.snapshots.format import SnapshotCorruptError

if TYPE_CHECKING:
    from types_boto3_s3 import S3Client

_OPEN_DOWNLOADS = 32
_RESTART_SECONDS = 0.2
# A guest waits for an urgent request, so one that stalls is sent again sooner.
_READ_SECONDS = {URGENT: 3, BULK: 10}

log = logging.getLogger(__name__)


class Fetcher:
    """Does downloads' work in this process. Safe to share between threads."""

    def __init__(self, store: Bucket, transfers: Transfers) -> None:
        snapshots = Snapshots(store)
        self._download = lru_cache(_OPEN_DOWNLOADS)(lambda home: Download(snapshots, transfers, Path(home)))
        self._lock = threading.Lock()

    def call(self, home: str, method: str, *arguments: Any) -> None:
        """Call a method of the `Download` into the folder `home`."""
        with self._lock:
            download = self._download(home)
        getattr(download, method)(*arguments)


class FetcherProcesses:
    """Does downloads' work in two worker processes. Each is restarted if it ends, and ends with this process."""

    def __init__(self, store: Bucket, machine: Machine) -> None:
        self.sockets = machine.run_dir / "fetchers"
        self._arguments = [store.bucket, store.s3.meta.region_name]
        self._started: set[str] = set()
        self._lock = threading.Lock()
        self.sockets.mkdir(mode=0o700, parents=True, exist_ok=True)
        self.start(URGENT)

    def start(self, role: str) -> None:
        """Start a worker, unless that was done. A host that has downloaded nothing needs none for bulk transfers."""
        with self._lock:
            if role not in self._started:
                self._started.add(role)
                threading.Thread(target=self._supervise, args=[role], name=f"{role}-fetcher", daemon=True).start()

    def call(self, home: str, method: str, *arguments: Any) -> None:
        """Call a method of the `Download` into the folder `home`."""
        self.start(role := URGENT if method == "fetch" else BULK)
        try:
            ask(str(self.sockets / role), home, method, *arguments)
        except CorruptError as error:
            raise SnapshotCorruptError(str(error)) from None
        except UnavailableError as error:
            raise DownloadError(str(error)) from None

    def _supervise(self, role: str) -> None:
        argv = python_command("sandyard.host.snapshot_cache", self.sockets / role, *self._arguments)
        while True:
            try:
                with subprocess.Popen(argv, stdin=subprocess.PIPE, env=python_environment()) as worker:
                    log.warning("The %s fetcher ended with status %d; starting it again", role, worker.wait())
            except OSError:
                log.exception("Cannot start the %s fetcher", role)
            time.sleep(_RESTART_SECONDS)


@dataclass
class _Bucket:
    s3: "S3Client"
    bucket: str


class _Server(socketserver.ThreadingUnixStreamServer):
    request_queue_size = 1024
    daemon_threads = True
    fetcher: Fetcher


class _Handler(socketserver.StreamRequestHandler):
    server: _Server

    def handle(self) -> None:
        problem, is_corrupt = None, False
        try:
            home, method, arguments = json.loads(self.rfile.readline())
            self.server.fetcher.call(home, method, *arguments)
        except Exception as error:
            problem, is_corrupt = describe(error), isinstance(error, SnapshotCorruptError)
            log.warning("A download failed: %s", problem)
        try:
            self.wfile.write(json.dumps([problem, is_corrupt]).encode() + b"\n")
        except ConnectionError:
            log.debug("Its caller has gone")


def main(address: str, bucket: str, region: str) -> None:
    """Answer calls on the socket `address`, until standard input ends."""
    logging.basicConfig(format="%(asctime)s %(levelname)s fetcher: %(message)s")
    s3 = session_with_credentials(region).client("s3", config=client_config(_READ_SECONDS[Path(address).name]))
    Path(address).unlink(missing_ok=True)
    server = _Server(address, _Handler)
    server.fetcher = Fetcher(_Bucket(s3, bucket), Transfers())
    threading.Thread(target=server.serve_forever, daemon=True).start()
    sys.stdin.read()
    os._exit(0)
