"""Reads, writes, moves and removes a workspace's files. All of it is traced."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, closing

from aiohttp import web

from sandyard.gateway.errors import invalid
from sandyard.gateway.forwarding import abort_response
from sandyard.gateway.operations.admitted_request import AdmittedRequest
from sandyard.gateway.operations.spliced_download import splice_data
from sandyard.guest import protocol
from sandyard.guest.protocol import AgentError, Message
from sandyard.spec.runtime.trace import MAX_DIGESTED_FILE, MAX_KEPT_FILE

MAX_PATH = 4096


@asynccontextmanager
async def reading(
    admitted: AdmittedRequest, request: protocol.ReadFile, splice_to: web.StreamResponse | None = None
) -> AsyncIterator[AsyncIterator[bytes]]:
    """Open a file, and yield its content in chunks.

    If the caller only writes them to `splice_to`, those that the trace does not need may go there directly.
    """

    async def chunks() -> AsyncIterator[bytes]:
        content = admitted.trace.content(keep=0, digest_up_to=MAX_DIGESTED_FILE)
        while (frame := await call.receive())[0] == protocol.DATA:
            content.add(frame[1])
            yield frame[1]
            await content.drain()
            if splice_to is not None and content.size > MAX_DIGESTED_FILE:
                content.kept.size += await splice_data(call, admitted.request, splice_to)
        protocol.parse_message(*frame)
        await content.finish()
        event.update(admitted.trace.describe("content", content))

    with admitted.trace.operation("file_read", request._asdict()) as event:
        call, opened = await admitted.agent.open(request)
        event["path"] = _resolved_path(opened)
        with closing(call):
            yield chunks()


async def download(
    admitted: AdmittedRequest, request: protocol.ReadFile, response: web.StreamResponse
) -> web.StreamResponse:
    """Stream a file as the body of `response`, which is begun only once the file is open."""
    try:
        async with reading(admitted, request, splice_to=response) as chunks:
            await response.prepare(admitted.request)
            async for chunk in chunks:
                await response.write(chunk)
    except AgentError:
        if not response.prepared:
            raise
        abort_response(admitted.request)
    return response


async def write(admitted: AdmittedRequest, request: protocol.WriteFile, chunks: AsyncIterator[bytes]) -> str:
    """Replace a file's content with `chunks`, and return its absolute path."""
    with admitted.trace.operation("file_write", request._asdict()) as event:
        chunk: bytes | None = await _read_head(chunks)
        call, opened = await admitted.agent.open(request)
        event["path"] = path = _resolved_path(opened)
        content = admitted.trace.content(MAX_KEPT_FILE, digest_up_to=MAX_DIGESTED_FILE)
        with closing(call):
            while chunk is not None and not call.has_answered():
                content.add(chunk)
                await call.send(protocol.frame(protocol.DATA, chunk))
                await content.drain()
                chunk = await anext(chunks, None)
            await content.finish()
            await call.send(protocol.message_frame({}))
            await call.receive_message()
        event |= admitted.trace.describe("content", content)
    return path


async def _read_head(chunks: AsyncIterator[bytes]) -> bytes:
    """Read the start of an upload before the file is opened.

    An older agent empties a file as it opens it, so this keeps a small broken upload from destroying the content.
    """
    head = bytearray()
    while len(head) <= protocol.CHUNK and (chunk := await anext(chunks, None)) is not None:
        head += chunk
    return bytes(head)


async def make_dir(admitted: AdmittedRequest, request: protocol.MakeDir) -> Message:
    """Make a directory and its parents, and return the agent's entry for it."""
    with admitted.trace.operation("make_dir", request._asdict()):
        return await admitted.agent.ask(request)


async def move(admitted: AdmittedRequest, request: protocol.Move) -> Message:
    """Move a file or a directory, however long that takes, and return the agent's entry for the destination."""
    with admitted.trace.operation("move", request._asdict()):
        return await admitted.agent.ask(request, timeout_seconds=None)


async def remove(admitted: AdmittedRequest, request: protocol.Remove) -> None:
    """Remove a file or a whole directory, however long that takes."""
    with admitted.trace.operation("remove", request._asdict()):
        await admitted.agent.ask(request, timeout_seconds=None)


def checked_path(path: str | None) -> str:
    """Return a client's path, or refuse it if it is empty, too long or contains a NUL."""
    if not path or len(path) > MAX_PATH or "\0" in path:
        raise invalid(f"a path must have 1 to {MAX_PATH} characters, and no NUL")
    return path


def _resolved_path(opened: Message) -> str:
    return str(opened.get("path"))[:MAX_PATH]
