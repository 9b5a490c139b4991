"""An HTTP/1.1 server for a WSGI application, with a thread for each connection.

The usual servers pass each request between threads and poll every open connection for it, or parse its headers as an
email's. Either costs several times what a fast path does.
"""

import io
import socket
import ssl
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterable
from contextlib import closing, suppress
from functools import lru_cache
from typing import IO, Any
from urllib.parse import unquote, urlsplit

from werkzeug.http import http_date
from werkzeug.serving import DechunkedInput
from werkzeug.wsgi import ClosingIterator

from sandyard.spec.units import GIB, KIB, MIB

Application = Callable[[dict[str, Any], Any], Iterable[bytes]]

MAX_HEAD_BYTES = 256 * KIB
MAX_BODY_BYTES = 5 * GIB
_IN_MEMORY_BYTES = 32 * MIB
_TLS_HANDSHAKE = b"\x16"
_BAD_REQUEST = b"HTTP/1.1 400 Bad Request\r\nContent-Length: 0\r\nConnection: close\r\n\r\n"


class HangUpError(ConnectionError):
    """An application raises this to close the connection in the middle of a request."""


class _BadRequestError(Exception):
    pass


def start(application: Application, listener: socket.socket, tls: ssl.SSLContext | None = None) -> None:
    """Serve in the background, for as long as the process runs. With `tls`, the port takes that too."""

    def keep_accepting() -> None:
        while True:
            try:
                connection, (client, *_) = listener.accept()
            except OSError:  # such as having no descriptor to spare
                time.sleep(0.1)
            else:
                threading.Thread(target=_accept, args=(application, connection, client, tls), daemon=True).start()

    listener.setblocking(True)
    threading.Thread(target=keep_accepting, name="api", daemon=True).start()


def _accept(application: Application, connection: socket.socket, client: str, tls: ssl.SSLContext | None) -> None:
    with connection, suppress(ConnectionError, TimeoutError, ssl.SSLError):
        if tls and connection.recv(1, socket.MSG_PEEK) == _TLS_HANDSHAKE:
            with tls.wrap_socket(connection, server_side=True) as secure:
                _serve(application, secure, secure.makefile("rb"), client)
        else:
            _serve(application, connection, open(connection.fileno(), "rb", closefd=False), client)  # noqa: SIM115


def _serve(application: Application, connection: socket.socket, incoming: io.BufferedReader, client: str) -> None:
    with incoming:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)  # a host can vanish without a word
        address, port = connection.getsockname()
        shared = {"REMOTE_ADDR": client, "SERVER_NAME": address, "SERVER_PORT": str(port), "SCRIPT_NAME": ""}
        shared |= {"wsgi.version": (1, 0), "wsgi.url_scheme": "http", "wsgi.errors": sys.stderr}
        try:
            while incoming.peek(1):
                environ = shared | _read_head(incoming)
                if environ.get("HTTP_EXPECT", "").lower() == "100-continue":
                    connection.sendall(b"HTTP/1.1 100 Continue\r\n\r\n")
                with _read_body(incoming, environ) as environ["wsgi.input"]:
                    if not _respond(application, environ, connection):
                        return
        except _BadRequestError:
            connection.sendall(_BAD_REQUEST)


def _read_head(incoming: IO[bytes]) -> dict[str, Any]:
    lines, left = [], MAX_HEAD_BYTES
    while (line := incoming.readline(left)) != b"\r\n":
        if not line.endswith(b"\r\n"):
            raise _BadRequestError
        lines.append(line.decode("latin-1"))
        left -= len(line)
    if not lines or len(words := lines[0].split()) != 3:
        raise _BadRequestError
    method, target, protocol = words
    if not target.startswith("/"):  # as sent to a proxy
        target = urlsplit(target)._replace(scheme="", netloc="").geturl()
    path, _, query = target.partition("?")
    environ = {"REQUEST_METHOD": method, "REQUEST_URI": target, "SERVER_PROTOCOL": protocol}
    environ |= {"PATH_INFO": unquote(path, "latin-1"), "QUERY_STRING": query}
    for header in lines[1:]:
        name, _, value = header.partition(":")
        key, value = _environ_key(name), value.strip(" \t\r\n")
        environ[key] = f"{environ[key]}, {value}" if key in environ else value
    return environ


@lru_cache(1024)
def _environ_key(header: str) -> str:
    key = header.upper().replace("-", "_")
    return key if key in ("CONTENT_LENGTH", "CONTENT_TYPE") else f"HTTP_{key}"


def _read_body(incoming: IO[bytes], environ: dict[str, Any]) -> IO[bytes]:
    """Read a request's whole body, so that it can be read more than once."""
    is_chunked = environ.pop("HTTP_TRANSFER_ENCODING", "").lower() == "chunked"
    length = environ.get("CONTENT_LENGTH", "0")
    if not (length.isascii() and length.isdecimal() and len(length) < 20 and int(length) <= MAX_BODY_BYTES):
        raise _BadRequestError
    source: Any = DechunkedInput(incoming) if is_chunked else incoming
    left = MAX_BODY_BYTES if is_chunked else int(length)
    body: IO[bytes] = io.BytesIO() if left <= _IN_MEMORY_BYTES else tempfile.TemporaryFile()  # noqa: SIM115
    try:
        while left and (part := source.read(min(left, MIB))):
            left -= body.write(part)
    except OSError as error:
        raise _BadRequestError from error
    if bool(left) != is_chunked:  # it broke off, or is too long
        raise _BadRequestError
    if is_chunked:
        environ["CONTENT_LENGTH"] = str(body.tell())
    body.seek(0)
    return body


def _respond(application: Application, environ: dict[str, Any], connection: socket.socket) -> bool:
    """Send the application's response. Return whether the connection can take another request."""
    started: list[Any] = []
    parts: list[bytes] = []
    is_whole = True
    result = application(environ, lambda status, headers, *_: started.extend((status, headers)))
    with closing(ClosingIterator(result)) as produced:
        try:
            parts.extend(produced)
        except HangUpError:
            is_whole = False
    status, headers = started
    body, names = b"".join(parts), {name.lower() for name, _ in headers}
    stays_open = environ["SERVER_PROTOCOL"] == "HTTP/1.1" and environ.get("HTTP_CONNECTION", "").lower() != "close"
    if "content-length" not in names and status[:3] not in ("204", "304"):
        headers.append(("Content-Length", len(body)))
    if "date" not in names:
        headers.append(("Date", _date(int(time.time()))))
    if not stays_open:
        headers.append(("Connection", "close"))
    head = "".join([f"HTTP/1.1 {status}\r\n", *(f"{name}: {value}\r\n" for name, value in headers), "\r\n"])
    connection.sendall(head.encode("latin-1") + body)
    return stays_open and is_whole


_date = lru_cache(1)(http_date)
