import hashlib
import http.client
import random
import socket
from contextlib import closing

import pytest

from sandyard.local.aws import wsgi_server


def digest(environ, start_response):
    body = environ["wsgi.input"].read()
    start_response("200 OK", [])
    return [f"{environ['PATH_INFO']} {environ.get('CONTENT_LENGTH')} {hashlib.sha256(body).hexdigest()}".encode()]


@pytest.fixture(scope="module")
def address():
    listener = socket.create_server(("127.0.0.1", 0))
    wsgi_server.start(digest, listener)
    return listener.getsockname()


def test_bodies_arrive_whole_on_one_connection_however_they_are_sent(address, monkeypatch):
    monkeypatch.setattr(wsgi_server, "_IN_MEMORY_BYTES", 100)
    with closing(http.client.HTTPConnection(*address, timeout=30)) as connection:
        for size in (0, 10, 3_000_000):
            body = random.Random(size).randbytes(size)
            for sent in (body, iter([body[:7], body[7:]])):  # an iterator is sent in chunks
                connection.request("PUT", "/a%20b?c", sent, {"Expect": "100-continue"})
                assert connection.getresponse().read().decode() == f"/a b {size} {hashlib.sha256(body).hexdigest()}"


@pytest.mark.parametrize(
    "rest",
    [
        b"Content-Length: -1\r\n\r\n",
        b"Content-Length: 99999999999\r\n\r\n",
        b"Content-Length: 10\r\n\r\nshort",
        b"Transfer-Encoding: chunked\r\n\r\nzz\r\n",
        b"Unfinished: ",
    ],
)
def test_a_malformed_request_is_refused_and_not_performed(address, rest):
    with socket.create_connection(address, timeout=30) as connection:
        connection.sendall(b"PUT / HTTP/1.1\r\n" + rest)
        connection.shutdown(socket.SHUT_WR)
        assert connection.recv(100).startswith(b"HTTP/1.1 400 ")
