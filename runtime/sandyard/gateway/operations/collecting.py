"""Collects a command's whole output, or a file's whole content, for a protocol that answers in one piece."""

from collections import Counter
from collections.abc import AsyncIterator
from contextlib import closing

from sandyard.gateway.errors import invalid
from sandyard.gateway.operations import commands
from sandyard.gateway.operations.admitted_request import AdmittedRequest
from sandyard.gateway.operations.running_command import Command, Output
from sandyard.guest import protocol
from sandyard.guest.protocol import Exit
from sandyard.spec.units import MIB

MAX_COLLECTED = 32 * MIB  # by all of one workspace's requests at once
_LEAST_COST = 64  # of a chunk, so that a stream of single bytes is bounded too

_collected: Counter[str] = Counter()


class Collector:
    """Holds what one request reads from a workspace in memory, within `MAX_COLLECTED`, until `release`."""

    def __init__(self, admitted: AdmittedRequest) -> None:
        self._admitted = admitted
        self._size = 0

    def release(self) -> None:
        """Stop counting what has been collected so far."""
        workspace_id = self._admitted.workspace.id
        _collected[workspace_id] -= self._size
        self._size = 0
        if not _collected[workspace_id]:
            del _collected[workspace_id]

    async def run(self, wanted: protocol.Start) -> "Finished":
        """Run a command to its end."""
        async with commands.started(self._admitted, wanted) as command:
            return await self.wait_for(command)

    async def wait_for(self, command: Command) -> "Finished":
        chunks = []
        while not isinstance(event := await command.next(), Exit):
            self._count(event.data)
            chunks.append(event)
        return Finished(event, chunks)

    async def read(self, request: protocol.ReadFile) -> bytes:
        """Return a file's content. It is not traced, being a protocol's own record or a step towards a write."""
        call, _ = await self._admitted.agent.open(request)
        content = bytearray()
        with closing(call):
            while (frame := await call.receive())[0] == protocol.DATA:
                self._count(frame[1])
                content += frame[1]
        protocol.parse_message(*frame)
        return bytes(content)

    def _count(self, chunk: bytes) -> None:
        workspace_id, cost = self._admitted.workspace.id, max(len(chunk), _LEAST_COST)
        self._size += cost
        _collected[workspace_id] += cost
        if _collected[workspace_id] > MAX_COLLECTED:
            limit = f"a workspace's answers may hold at most {MAX_COLLECTED // MIB} MiB at once"
            raise invalid(f"{limit}: send long output to a file, and download that")


class Finished:
    """A command that has ended, with its output."""

    def __init__(self, ended: Exit, chunks: list[Output]) -> None:
        self.exit = ended
        self._chunks = chunks

    def text(self, stream: str | None = None) -> str:
        """Return "stdout" or "stderr", or else both in the order in which they arrived."""
        return b"".join(chunk.data for chunk in self._chunks if stream in (None, chunk.stream)).decode(errors="replace")


async def in_chunks(content: bytes) -> AsyncIterator[bytes]:
    """Yield content that is in memory, as `files.write` takes it."""
    for start in range(0, len(content), protocol.CHUNK):
        yield content[start : start + protocol.CHUNK]


async def write_record(admitted: AdmittedRequest, request: protocol.WriteFile, content: bytes) -> None:
    """Write one of a protocol's own records into the workspace. It is not the client's doing, so it is not traced."""
    call, _ = await admitted.agent.open(request)
    with closing(call):
        await call.send(protocol.frame(protocol.DATA, content) + protocol.message_frame({}))
        await call.receive_message()
