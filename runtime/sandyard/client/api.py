"""Calls the API's own routes with a team's key, which is all that it needs."""

import os
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, TypeVar

import httpx

from sandyard.client.errors import CliError
from sandyard.client.stack import open_stack
from sandyard.client.terminal import printable

if TYPE_CHECKING:
    from sandyard.client.stack import DeployedStack

T = TypeVar("T")

_TIMEOUT_SECONDS = 70  # the API function's is 60
_ATTEMPTS = 5


class RefusedError(CliError):
    """The API answered with an error."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


class Api:
    """A client of one stack's API. A failure raises `CliError`."""

    def __init__(self, http: httpx.Client) -> None:
        self._http = http

    def get(self, path: str, /, **parameters: Any) -> httpx.Response:
        """Return the reply to a GET, asking again when the API says to. Parameters that are None are left out."""
        given = {name: value for name, value in parameters.items() if value is not None}
        for _ in range(_ATTEMPTS - 1):
            if not (wait := (reply := self._send(path, given)).headers.get("retry-after", "")).isdecimal():
                return _checked(reply)
            time.sleep(int(wait))
        return _checked(self._send(path, given))

    def items(self, path: str, /, **parameters: Any) -> Iterator[Any]:
        """Yield the entries of a list, fetching each page when it is reached."""
        token = None
        while True:
            reply = self.get(path, **parameters, nextToken=token)
            yield from reply.json()
            if not (token := reply.headers.get("x-next-token")):
                return

    def post(self, path: str) -> httpx.Response:
        """Return the reply to a POST with no body."""
        return _checked(self._send(path, {}, "POST"))

    def _send(self, path: str, parameters: dict[str, Any], method: str = "GET") -> httpx.Response:
        try:
            return self._http.request(method, path, params=parameters)
        except httpx.HTTPError as error:
            raise CliError(f"the connection to the platform failed: {printable(str(error))}") from None


def _checked(reply: httpx.Response) -> httpx.Response:
    if reply.is_success:
        return reply
    try:
        message = str(reply.json()["message"])
    except (ValueError, KeyError, TypeError):
        message = f"the API answered {reply.status_code} {reply.reason_phrase}"
    raise RefusedError(reply.status_code, printable(message))


def _address() -> str | None:
    domain = os.environ.get("E2B_DOMAIN")
    return os.environ.get("E2B_API_URL") or (f"https://api.{domain}" if domain else None)


@contextmanager
def open_api(stack_name: str | None) -> Iterator[Api]:
    """Return a client of the API that the E2B_* variables name, or else that of a stack."""
    if stack_name or not _address():
        from sandyard.client.sdk import point_sdk_at

        point_sdk_at(open_stack(stack_name or os.environ.get("PULUMI_STACK")))
    if not (key := os.environ.get("E2B_API_KEY", "").strip()):
        raise CliError("set E2B_API_KEY: `sandyard key create` makes one")
    if not (key.isascii() and key.isprintable()):
        raise CliError("E2B_API_KEY is not an API key")
    try:
        http = httpx.Client(base_url=_address() or "", headers={"X-API-Key": key}, timeout=_TIMEOUT_SECONDS)
    except httpx.InvalidURL as error:
        raise CliError(f"E2B_API_URL: {error}") from None
    with http:
        yield Api(http)


def with_key_or_stack(
    stack_name: str | None, with_key: Callable[[Api], T], with_stack: Callable[["DeployedStack"], T]
) -> T:
    """Read something with the key in the E2B_* variables or, as an operator does, with AWS credentials.

    Those are used if a stack is named, if there is no key, or if the key cannot see it and there is a stack to ask.
    """
    if stack_name or not (_address() and os.environ.get("E2B_API_KEY")):
        return with_stack(open_stack(stack_name))
    try:
        with open_api(None) as api:
            return with_key(api)
    except RefusedError as refusal:
        if refusal.status not in (401, 404, 501):
            raise
        try:
            stack = open_stack(None)
        except CliError:
            raise refusal from None
        print(f"note: {refusal}; asking stack {stack.name} with AWS credentials", file=sys.stderr)
    return with_stack(stack)
