"""Daytona's sync and async clients behind one interface, so that one test runs both."""

import asyncio
import inspect
from contextlib import contextmanager

from daytona import AsyncDaytona, Daytona

KINDS = ("sync", "async")
AWKWARD = """it's "a" $b; `c` \\ %22 (é) 名前 -x*"""


class Blocking:
    """Wraps an object of the async SDK, and runs each of its calls to the end."""

    def __init__(self, wrapped, loop):
        self._wrapped, self._loop = wrapped, loop

    def __getattr__(self, name):
        value = getattr(self._wrapped, name)
        if not inspect.isroutine(value):
            return self._wrap(value)
        return lambda *arguments, **options: self._wrap(self._loop.run_until_complete(_call(value, arguments, options)))

    def _wrap(self, value):
        if isinstance(value, list):
            return [self._wrap(each) for each in value]
        return Blocking(value, self._loop) if type(value).__name__.startswith("Async") else value


async def _call(function, arguments, options):
    result = function(*(getattr(each, "_wrapped", each) for each in arguments), **options)
    result = await result if inspect.isawaitable(result) else result
    return [each async for each in result] if hasattr(result, "__aiter__") else result


@contextmanager
def client_of_kind(kind, config=None):
    if kind == "sync":
        yield Daytona(config)
        return

    async def create():
        return AsyncDaytona(config)

    with asyncio.Runner() as runner:
        client = Blocking(runner.run(create()), runner.get_loop())
        try:
            yield client
        finally:
            client.close()


def follow_logs(process, session_id, command_id):
    """Follow a command's logs to its end, and return its stdout and its stderr."""
    stdout, stderr = [], []
    following = process.get_session_command_logs_async(session_id, command_id, stdout.append, stderr.append)
    if inspect.isawaitable(following):  # it is a coroutine in the sync client too
        asyncio.run(following)
    return "".join(stdout), "".join(stderr)


def type_and_wait(process, method, terminal_id, keys, **options):
    """Open a terminal with that method of `process`, and type. Return what it showed and how it ended."""
    shown = []
    is_async = isinstance(process, Blocking)
    terminal = getattr(process, method)(terminal_id, *([shown.append] if is_async else []), **options)
    terminal.wait_for_connection()
    terminal.send_input(keys)
    result = terminal.wait() if is_async else terminal.wait(shown.append, timeout=60)
    terminal.disconnect()
    return b"".join(shown).decode(), result.exit_code
