"""A bucket in a folder, with S3's latency and speed if asked. It counts what it sends, and can stall.

It is much lighter than moto, and knows only the requests that hosts make for snapshots, and that `docker pull` makes.
"""

import json
import socket
import threading
import time
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote, urlsplit

BUCKET = "snapshots"
_PIECE = 2**18


class FolderStore:
    """`latency` is the seconds before a reply's first byte, and `speed` the bytes a second on each connection."""

    def __init__(self, folder, latency=0.0, speed=float("inf")):
        self.folder, self.latency, self.speed = Path(folder), latency, speed
        self.bytes_sent = self.requests = 0
        self.answering = threading.Event()
        self.answering.set()
        self._lock = threading.Lock()

    def path(self, key):
        return self.folder / BUCKET / key

    @contextmanager
    def serving(self, network):
        """Listen on the loopback that the context manager `network` enters, and yield the port."""
        with network:
            server = _Server(("127.0.0.1", 0), _Handler)
        server.store = self
        threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
        try:
            yield server.server_address[1]
        finally:
            server.shutdown()
            server.server_close()

    @contextmanager
    def stalled(self):
        self.answering.clear()
        try:
            yield
        finally:
            self.answering.set()

    def count(self, size, requests=0):
        with self._lock:
            self.bytes_sent += size
            self.requests += requests


class _Server(ThreadingHTTPServer):
    request_queue_size = 256
    block_on_close = False

    def server_bind(self):
        self.socket.bind(self.server_address)  # the inherited one looks its own name up
        self.server_address = self.socket.getsockname()


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def handle(self):
        self.connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        with suppress(ConnectionError):
            super().handle()

    def log_message(self, *_):
        pass

    def do_GET(self):
        path = self._begin()
        if self.path == "/v2/":
            return self._reply(200)
        if not path.is_file():
            return self._refuse(404, "NoSuchKey")
        size = path.stat().st_size
        first, _, last = self.headers.get("Range", "bytes=0-").removeprefix("bytes=").partition("-")
        start, end = int(first), min(size, int(last or size) + 1)
        if start >= size:
            return self._refuse(416, "InvalidRange")
        headers = {"Content-Range": f"bytes {start}-{end - 1}/{size}"} if "Range" in self.headers else {}
        if self.path.startswith("/v2/") and path.parent.name == "manifests":
            headers["Content-Type"] = json.loads(path.read_bytes())["mediaType"]
        self._reply(206 if "Range" in self.headers else 200, end - start, headers)
        return None if self.command == "HEAD" else self._send(path, start, end)

    def do_HEAD(self):
        self.do_GET()

    def do_PUT(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        path = self._begin()
        assert self.headers["If-None-Match"] == "*", "hosts can only create objects"
        path.parent.mkdir(parents=True, exist_ok=True)
        draft = path.with_name(f".{threading.get_ident()}")
        draft.write_bytes(body)
        try:
            path.hardlink_to(draft)
        except FileExistsError:
            return self._refuse(412, "PreconditionFailed")
        finally:
            draft.unlink()
        return self._reply(200)

    def _begin(self):
        store = self.server.store
        store.answering.wait()
        store.count(0, requests=1)
        time.sleep(store.latency)
        return store.folder / unquote(urlsplit(self.path).path).lstrip("/")

    def _send(self, path, start, end):
        store, began = self.server.store, time.monotonic()
        with path.open("rb") as file:
            for at in range(start, end, _PIECE):
                size = min(_PIECE, end - at)
                time.sleep(max(0, began + (at + size - start) / store.speed - time.monotonic()))
                store.count(size)
                self.connection.sendfile(file, at, size)

    def _reply(self, status, length=0, headers=None):
        self.send_response(status)
        for name, value in {"Content-Length": length, **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()

    def _refuse(self, status, code):
        body = f"<Error><Code>{code}</Code></Error>".encode()
        self._reply(status, len(body))
        if self.command != "HEAD":
            self.wfile.write(body)
