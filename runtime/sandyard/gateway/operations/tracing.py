"""Records commands and file operations in a workspace's trace.

The trace collector masks secrets in text. A digest cannot be masked afterwards, so it is computed here from masked
bytes.
"""

import asyncio
import base64
import math
import secrets
import time
from collections.abc import Collection, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from weakref import WeakValueDictionary

from sandyard.gateway.errors import RefusalError
from sandyard.guest.protocol import AgentError
from sandyard.spec.units import KIB
from sandyard.store.traces.events import COMMAND
from sandyard.store.traces.feed import TraceFeed
from sandyard.store.traces.kept_output import KeptBytes
from sandyard.store.traces.masking import LEAD_IN_BYTES, MaskedDigest, secrets_in, tokens_as_secrets
from sandyard.store.workspaces.model import Workspace

Fields = dict[str, object]

_BATCH_BYTES = 128 * KIB
# A stream's size times the number of values to mask, up to which a digest takes less time than reaching a thread.
_INLINE_WORK = 32 * KIB
_MIN_WORK_PER_VALUE = KIB
# Masking blocks other threads (the GIL). A workspace whose output is slow to mask waits nine times the excess.
_ORDINARY_SECONDS, _ORDINARY_SECONDS_PER_BYTE = 0.001, 30e-9
_WAIT_FACTOR = 9

_digest_threads = ThreadPoolExecutor(4, "digest")
# A workspace uses one of those threads at a time, however many streams it has.
_digest_locks: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()


class TracedContent:
    """What the trace keeps of a stream of bytes: its size, its digest, and the bytes in `kept`.

    Call `add` for each chunk, await `drain` between chunks, and await `finish` at the end.
    """

    def __init__(self, values: Collection[str], lock: asyncio.Lock, kept: KeptBytes, digest_up_to: float) -> None:
        self.kept = kept
        self.sha256: str | None = None
        self._values = values
        self._lock = lock
        self._digest_up_to = digest_up_to
        self._digest: MaskedDigest | None = None
        self._waiting: list[bytes] = []
        self._digested = 0
        self._job: asyncio.Task[None] | None = None
        self._is_finished = False

    @property
    def size(self) -> int:
        return self.kept.size

    def add(self, chunk: bytes) -> None:
        self.kept.add(chunk)
        if self._wants_digest:
            self._waiting.append(chunk)

    async def drain(self) -> None:
        """Hash the added bytes in a thread, once a full batch is waiting. Safe to cancel and call again."""
        await self._wait_for_job()
        if self._wants_digest and self.size - self._digested >= _BATCH_BYTES:
            self._job = asyncio.create_task(self._digest_in_thread(self._take_waiting(), is_last=False))
            await self._wait_for_job()

    async def finish(self) -> None:
        """Set `sha256`, unless the stream is too long or too costly to mask. Safe to cancel and call again."""
        await self._wait_for_job()
        if self._wants_digest and not self._is_finished:
            self._is_finished = True
            if max(self.size, _MIN_WORK_PER_VALUE) * len(self._values) <= _INLINE_WORK:
                self._update(self._take_waiting(), is_last=True)
            else:
                self._job = asyncio.create_task(self._digest_in_thread(self._take_waiting(), is_last=True))
                await self._wait_for_job()

    @property
    def _wants_digest(self) -> bool:
        return self.size <= self._digest_up_to and not (self._digest and self._digest.has_given_up)

    def _take_waiting(self) -> bytes:
        waiting, self._waiting, self._digested = self._waiting, [], self.size
        return b"".join(waiting)

    async def _wait_for_job(self) -> None:
        if self._job:
            await asyncio.shield(self._job)
            self._job = None

    async def _digest_in_thread(self, data: bytes, is_last: bool) -> None:
        async with self._lock:
            took = await asyncio.get_running_loop().run_in_executor(_digest_threads, self._update, data, is_last)
            if (excess := took - _ORDINARY_SECONDS - len(data) * _ORDINARY_SECONDS_PER_BYTE) > 0:
                await asyncio.sleep(_WAIT_FACTOR * excess)

    def _update(self, data: bytes, is_last: bool) -> float:
        """Add data to the digest, and return the processor time that this took."""
        began = time.thread_time()
        self._digest = self._digest or MaskedDigest(self._values if data else (), may_give_up=True)
        self._digest.update(data)
        if is_last:
            self.sha256 = self._digest.finish()
        return time.thread_time() - began


class TraceRecorder:
    """Sends one workspace's events to the trace collector."""

    def __init__(self, feed: TraceFeed, workspace: Workspace, plain_env: Collection[str] = ()) -> None:
        self._feed = feed
        self._workspace = workspace
        self._plain_env = plain_env

    def content(
        self,
        keep: int,
        env: Mapping[str, str] | None = None,
        digest_up_to: float = math.inf,
        *,
        with_tail: bool = False,
    ) -> TracedContent:
        """Return a `TracedContent` that collects one stream, such as a command's output, for the trace.

        It keeps what `KeptBytes` does, and hashes the stream unless that is longer than `digest_up_to` bytes. The hash
        is taken with the workspace's tokens and secret variables masked, and those in `env` too.
        """
        workspace = self._workspace
        values = tokens_as_secrets(workspace.token, workspace.traffic_token)
        values |= secrets_in(workspace.env, self._plain_env) | secrets_in(env or {}, self._plain_env)
        lock = _digest_locks.setdefault(workspace.id, asyncio.Lock())
        return TracedContent(values, lock, KeptBytes(keep, with_tail=with_tail), digest_up_to)

    def describe(self, name: str, content: TracedContent, *, finished: bool = True, partial_ok: bool = False) -> Fields:
        """Return an event's fields for a stream: `<name>_bytes`, and its digest and content where they are kept.

        An unfinished stream has no digest, since it may have stopped in the middle of a secret.
        """
        fields: Fields = {f"{name}_bytes": content.size}
        if finished and content.sha256:
            fields[f"{name}_sha256"] = content.sha256
        kept = content.kept
        head, tail = (kept.head, kept.tail) if kept.has_gap else (kept.head + kept.tail, bytearray())
        whole = finished and not kept.has_gap
        wanted = head and (whole or partial_ok)
        if wanted and self._feed.has_room_for_content(self._workspace.id, len(head) + len(tail)):
            fields[f"{name}_base64"] = base64.b64encode(head).decode()
            if not whole:
                fields[f"{name}_truncated"] = True
            if tail:
                fields[f"{name}_tail_base64"] = base64.b64encode(tail).decode()
                fields[f"{name}_omitted"] = content.size - len(head) - len(tail) + LEAD_IN_BYTES
            if tail and not finished:
                fields[f"{name}_tail_truncated"] = True
        return fields

    def command(self, fields: Fields) -> str:
        """Record that a command is about to start, and return its id in the trace.

        If the event cannot be sent, the command is refused: without the event, nothing would mask its variables.
        """
        command_id = secrets.token_hex(4)
        plain = {"plain_env": list(self._plain_env)} if self._plain_env else {}
        if not self._feed.emit(self._workspace.id, COMMAND, {"command": command_id, **fields, **plain}):
            raise RefusalError("resource_exhausted", "the trace cannot keep up, and no command runs unrecorded")
        return command_id

    def emit(self, kind: str, fields: Fields) -> None:
        self._feed.emit(self._workspace.id, kind, fields)

    @contextmanager
    def operation(self, kind: str, fields: Fields) -> Iterator[Fields]:
        """Record an event when the block ends, with the fields that it added and the error that it raised, if any."""
        try:
            yield fields
        except BaseException as error:
            fields["error"] = describe_error(error)
            raise
        finally:
            self.emit(kind, fields)


def describe_error(error: BaseException) -> str:
    """Return an error's text for the trace. A cancellation, or any unexpected error, is "interrupted"."""
    return str(error) if isinstance(error, (AgentError, RefusalError)) else "interrupted"
