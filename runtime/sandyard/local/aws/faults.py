"""Fault injection: break chosen AWS calls. A fault is a file in the state directory, so any process can set one."""

import logging
import re
import uuid
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Literal

from boltons.fileutils import atomic_save
from werkzeug import Request, Response

from sandyard.local.aws.wsgi_server import HangUpError
from sandyard.spec.base import StoredRecord

_SEARCHED_BYTES = 64 * 1024

log = logging.getLogger(__name__)


class Fault(StoredRecord):
    """A rule that breaks the connection of matching calls, before they are performed or after."""

    loses: Literal["request", "reply"]
    matching: tuple[str, ...]  # patterns that must all be found in the method, path, operation and start of the body
    sender: str | None = None  # a host's address
    times: int | None = None

    def matches(self, request: Request) -> bool:
        if self.sender not in (None, request.remote_addr):
            return False
        body = request.input_stream.read(_SEARCHED_BYTES).decode(errors="replace")
        request.input_stream.seek(0)
        return all(re.search(pattern, f"{_name_of(request)} {body}") for pattern in self.matching)


class Faults:
    """The faults that are set in one cloud."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory

    @contextmanager
    def set(self, fault: Fault) -> Iterator[Callable[[], int]]:
        """Set a fault for the length of the block. Yield a function that counts the calls that it has broken."""
        file = self._directory / f"{uuid.uuid4().hex}.json"
        hits = file.with_suffix(".hits")
        hits.touch()
        with atomic_save(str(file)) as saved:
            assert saved
            saved.write(fault.model_dump_json().encode())
        try:
            yield lambda: hits.stat().st_size
        finally:
            file.unlink()

    def apply(self, request: Request, perform: Callable[[], Response]) -> Response:
        """Perform the call, unless a fault loses it. Return its response, unless a fault loses that."""
        for file, fault in self._all():
            if fault.matches(request) and _count_hit(file, fault):
                log.info("losing the %s on purpose: %s", fault.loses, _name_of(request))
                if fault.loses == "reply":
                    perform().close()
                return _hang_up(request)
        return perform()

    def _all(self) -> Iterable[tuple[Path, Fault]]:
        for file in self._directory.iterdir():
            if file.suffix == ".json":
                with suppress(FileNotFoundError):
                    yield file, Fault.model_validate_json(file.read_bytes())


def _name_of(request: Request) -> str:
    return f"{request.method} {request.path} {request.headers.get('X-Amz-Target', '')}"


def _hang_up(request: Request) -> Response:
    """Return a response that breaks off partway through its body, as a download can."""
    if request.method == "HEAD":  # its headers alone would be a whole reply
        raise HangUpError

    def half_a_body() -> Iterator[bytes]:
        yield b"{"
        raise HangUpError

    return Response(half_a_body(), headers={"Content-Length": "2"})


def _count_hit(file: Path, fault: Fault) -> bool:
    """Count one more broken call, as a byte of a file. Return False if the fault has reached its `times`."""
    with file.with_suffix(".hits").open("ab") as hits:
        if fault.times is not None and hits.tell() >= fault.times:
            return False
        hits.write(b".")
    return True
