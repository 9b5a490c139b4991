"""Calls one of the host's fetchers. A call is a line of JSON on a connection of its own, and so is its answer."""

import json
import socket
import time
from collections.abc import Callable
from contextlib import suppress

# Each is a process, and its socket's name. The first serves what a guest waits for, so that no bulk transfer delays it.
URGENT, BULK = "urgent", "bulk"
RESTART_SECONDS = 180
_WAIT_SECONDS = 1
_RETRY_SECONDS = 0.05


class UnavailableError(Exception):
    """The data cannot be fetched now, but may be later."""


class CorruptError(Exception):
    """The data is missing from S3, or fails its checksum."""


def ask(address: str, home: str, call: str, *arguments: object, on_wait: Callable[[], None] = lambda: None) -> None:
    """Have a fetcher call a method of the `Download` into `home`. If it dies, the next fetcher is asked.

    `on_wait` is called at once, and then at least every second.
    """
    request = json.dumps([home, call, arguments]).encode() + b"\n"
    answer, deadline = b"", time.monotonic() + RESTART_SECONDS
    while not answer.endswith(b"\n"):
        on_wait()
        try:
            answer = _exchange(address, request, on_wait)
            deadline = time.monotonic() + RESTART_SECONDS
        except OSError as error:
            if time.monotonic() > deadline:
                raise UnavailableError(f"the host's fetcher does not answer: {error}") from error
            time.sleep(_RETRY_SECONDS)
    problem, is_corrupt = json.loads(answer)
    if problem:
        raise (CorruptError if is_corrupt else UnavailableError)(problem)


def _exchange(address: str, request: bytes, on_wait: Callable[[], None]) -> bytes:
    with socket.socket(socket.AF_UNIX) as connection:
        connection.settimeout(_WAIT_SECONDS)
        connection.connect(address)
        connection.sendall(request)
        answer = b""
        while not answer.endswith(b"\n"):
            with suppress(TimeoutError):
                if not (more := connection.recv(65536)):
                    break
                answer += more
            on_wait()
        return answer
