"""One call to the toolbox: its arguments, and the ways in which it can be answered."""

import asyncio
import json
from collections.abc import Coroutine, Mapping, Sequence
from contextlib import suppress
from typing import Annotated, Any, TypeVar

from aiohttp import hdrs, web
from pydantic import StringConstraints, ValidationError

from sandyard.gateway.daytona.errors import error_body
from sandyard.gateway.errors import RefusalError, invalid
from sandyard.gateway.forwarding import MAX_WEBSOCKET_MESSAGE, abort_response
from sandyard.gateway.operations.admitted_request import AdmittedRequest
from sandyard.gateway.operations.collecting import Collector, Finished
from sandyard.gateway.operations.entries import Entry, parse_batch
from sandyard.gateway.operations.files import MAX_PATH
from sandyard.guest import protocol
from sandyard.spec.base import UserInput
from sandyard.spec.units import MIB

Model = TypeVar("Model", bound=UserInput)

MAX_BODY = 2 * MIB
MAX_LISTING = 16 * MIB
# How long a reply may be silent. CloudFront waits for 120 s, and the load balancer for an hour.
SILENT_SECONDS, SILENT_SECONDS_BEHIND_CLOUDFRONT = 3000.0, 100.0
KEEPALIVE_SECONDS = 30.0
BASH = "/bin/bash"

Text = Annotated[str, StringConstraints(pattern=r"^[^\x00]*$")]
Path = Annotated[str, StringConstraints(pattern=r"^[^\x00]+$", max_length=MAX_PATH)]
Variables = dict[Annotated[str, StringConstraints(pattern=r"^[^=\x00]+$")], Text]

_CLOUDFRONT_HEADER = "Sandyard-Entrance"
_BEGUN = web.RequestKey("toolbox_response", web.StreamResponse)
_MAX_CLOSE_REASON = 120  # bytes


class Call:
    """An admitted request to the toolbox. Everything that it does in the workspace, it does as `user`."""

    def __init__(self, admitted: AdmittedRequest, collector: Collector) -> None:
        self.admitted = admitted
        self.request = admitted.request
        self.user = admitted.workspace.user
        self.collector = collector

    async def body(self, model: type[Model]) -> Model:
        """Read and validate the JSON body. An unknown field is refused, so that no option is ignored."""
        body = bytearray()
        async for chunk in self.request.content.iter_any():
            body += chunk
            if len(body) > MAX_BODY:
                raise invalid(f"a call may hold at most {MAX_BODY // MIB} MiB; upload larger content as a file")
        return parse_json(model, bytes(body))

    def query(self, model: type[Model]) -> Model:
        try:
            return model.model_validate(dict(self.request.query))
        except ValidationError as error:
            raise _invalid_fields(error) from None

    async def run(self, argv: Sequence[str], **options: Any) -> Finished:
        """Run a command to its end. `options` are further fields of `protocol.Start`."""
        return await self.collector.run(protocol.Start(argv, self.user, **options))

    async def read(self, path: str) -> bytes:
        return await self.collector.read(protocol.ReadFile(path, self.user))

    async def stat(self, path: str) -> Entry:
        return parse_batch({"entries": [await self.admitted.agent.ask(protocol.Stat(path, self.user))]}).entries[0]

    async def list_dir(self, path: str, depth: int = 1) -> list[Entry]:
        batches = self.admitted.agent.answers(protocol.ListDir(path, self.user, depth), MAX_LISTING)
        return [entry async for batch in batches for entry in parse_batch(batch).entries]

    async def as_argument(self, path: str) -> str:
        """Return a path as a command must be given it: with `~` expanded, and so that it cannot be an option."""
        if f"{path}/".startswith("~/"):
            return (await self.stat("~")).path + path[1:]
        return f"./{path}" if path.startswith(("-", "!", "(")) else path

    async def begin(self, headers: Mapping[str, str]) -> web.StreamResponse:
        """Send the headers of a streamed reply. If the handler raises later, `refuse` breaks the connection."""
        response = web.StreamResponse(headers=headers)
        await response.prepare(self.request)
        self.request[_BEGUN] = response
        return response

    async def accept_websocket(self, protocols: Sequence[str] = ()) -> web.WebSocketResponse:
        """Accept a WebSocket. If the handler raises later, `refuse` closes it with the reason."""
        socket = web.WebSocketResponse(
            protocols=protocols, heartbeat=KEEPALIVE_SECONDS, compress=False, max_msg_size=MAX_WEBSOCKET_MESSAGE
        )
        if not socket.can_prepare(self.request):
            raise invalid("this call must open a WebSocket")
        await socket.prepare(self.request)
        self.request[_BEGUN] = socket
        return socket

    async def answer(self, work: Coroutine[Any, Any, object]) -> web.StreamResponse:
        """Answer with the result of `work` as JSON, however long that takes.

        Before the entrance would give up, the reply begins with spaces, which JSON allows. That is put off for as long
        as it can be, because an error can then no longer have a status of its own.
        """
        silent = SILENT_SECONDS_BEHIND_CLOUDFRONT if _CLOUDFRONT_HEADER in self.request.headers else SILENT_SECONDS
        task = asyncio.create_task(work)
        try:
            await asyncio.wait([task], timeout=self.admitted.arrived_at + silent - asyncio.get_running_loop().time())
            if task.done():
                return web.json_response(_or_empty(task.result()))
            response = await self.begin({hdrs.CONTENT_TYPE: "application/json"})
            while not task.done():
                await response.write(b" ")
                await asyncio.wait([task], timeout=KEEPALIVE_SECONDS)
            await response.write_eof(json.dumps(_or_empty(task.result())).encode())
            return response
        finally:
            await stop(task)


async def stop(*tasks: asyncio.Task[Any]) -> None:
    """Cancel the tasks that have not ended, and wait until they have."""
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)


async def until_first_ends(*work: Coroutine[Any, Any, None]) -> None:
    """Run coroutines together until one returns or raises, and cancel the others."""
    tasks = [asyncio.create_task(each) for each in work]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        for task in done:
            with suppress(ConnectionError):  # the client has gone
                task.result()
    finally:
        await stop(*tasks)


async def refuse(request: web.Request, error: RefusalError) -> web.StreamResponse:
    """Answer with an error, in whichever way is still open."""
    body = error_body(error)
    if _BEGUN not in request:
        return web.json_response(body, status=body["statusCode"])
    begun = request[_BEGUN]
    if isinstance(begun, web.WebSocketResponse):
        reason = body["message"].encode(errors="replace")[:_MAX_CLOSE_REASON].decode(errors="ignore")
        await begun.close(code=1011, message=reason.encode())
    else:
        abort_response(request)
    return begun


def parse_json(model: type[Model], text: bytes) -> Model:
    try:
        return model.model_validate_json(text or b"{}")
    except ValidationError as error:
        raise _invalid_fields(error) from None


def _invalid_fields(error: ValidationError) -> RefusalError:
    problems = [f"{'.'.join(map(str, each['loc']))[:100] or 'body'}: {each['msg']}" for each in error.errors()[:5]]
    return invalid("; ".join(problems))


def _or_empty(result: object) -> object:
    return {} if result is None else result
