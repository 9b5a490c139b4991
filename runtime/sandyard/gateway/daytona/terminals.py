"""Handlers for terminals, which Daytona calls PTY sessions. Each is a shell whose label in the agent has its id."""

import base64
import json
import signal
from contextlib import suppress
from datetime import UTC, datetime
from typing import Annotated, Any

from aiohttp import WSMsgType, hdrs, web
from pydantic import Field

from sandyard.gateway.daytona.call import BASH, Call, Text, Variables, parse_json, until_first_ends
from sandyard.gateway.daytona.errors import ToolboxError
from sandyard.gateway.errors import RefusalError, invalid
from sandyard.gateway.operations import commands
from sandyard.gateway.operations.collecting import in_chunks, write_record
from sandyard.gateway.operations.running_command import Command
from sandyard.guest import protocol
from sandyard.guest.protocol import AgentError, Exit, Message
from sandyard.spec.base import UserInput

FOLDER = "/tmp/.sandyard-terminals"  # has the size of each that was resized, since a label cannot change
_EXIT_CONTROL = "X-Daytona-Pty-Exit-Control"
_VARIABLES_PREFIX = "X-Daytona-Pty-Envs~"

Length = Annotated[int, Field(ge=1, le=9999)]


class Size(UserInput):
    """A terminal's size, which is also the body of a request to change it."""

    cols: Length = 80
    rows: Length = 24


class Open(Size):
    """The query of a request to create a terminal and connect to it."""

    id: Text = Field(min_length=1, max_length=255)
    cwd: Text | None = None


class Create(Open):
    """The body of a request to create a terminal."""

    envs: Variables | None = None
    # Nobody can tell that the shell starts at once: its output waits for the first client.
    lazy_start: bool | None = Field(default=None, alias="lazyStart")


async def create(call: Call) -> web.StreamResponse:
    wanted = await call.body(Create)
    async with commands.started(call.admitted, await _shell(call, wanted)) as shell:
        shell.note_client_gone()
    return web.json_response({"sessionId": wanted.id}, status=201)


async def create_and_connect(call: Call) -> web.StreamResponse:
    wanted = {**call.query(Open).model_dump(), "envs": _offered_variables(call.request)}
    start = await _shell(call, parse_json(Create, json.dumps(wanted).encode()))
    async with commands.started(call.admitted, start) as shell:
        return await _serve(call, shell)


async def connect(call: Call, terminal_id: str) -> web.StreamResponse:
    async with commands.attached(call.admitted, (await _find(call, terminal_id))[0]) as shell:
        return await _serve(call, shell)


async def list_all(call: Call) -> dict[str, Any]:
    return {"sessions": [await _describe(call, label) for _, label in await _running(call)]}


async def describe(call: Call, terminal_id: str) -> Message:
    return await _describe(call, (await _find(call, terminal_id))[1])


async def resize(call: Call, terminal_id: str) -> Message:
    size, (pid, label) = await call.body(Size), await _find(call, terminal_id)
    await commands.resize(call.admitted, pid, size.cols, size.rows)
    record = protocol.WriteFile(_size_file(label), call.user)
    await write_record(call.admitted, record, size.model_dump_json().encode())
    return await _describe(call, label)


async def kill(call: Call, terminal_id: str) -> None:
    await commands.send_signal(call.admitted, (await _find(call, terminal_id))[0], signal.SIGKILL)


async def _shell(call: Call, wanted: Create) -> protocol.Start:
    if any(label["terminal"].get("id") == wanted.id for _, label in await _running(call)):
        raise RefusalError("already_exists", f"PTY session {wanted.id!r} already exists")
    cwd, env = (await call.stat(wanted.cwd or ".")).path, {"TERM": "xterm-256color", **(wanted.envs or {})}
    described = {"id": wanted.id, "cwd": cwd, "envs": env, "cols": wanted.cols, "rows": wanted.rows}
    described |= {"active": True, "lazyStart": bool(wanted.lazy_start), "createdAt": datetime.now(UTC).isoformat()}
    size = wanted.cols, wanted.rows
    return protocol.Start([BASH, "-i", "-l"], call.user, cwd, env, label={"terminal": described}, terminal=size)


def _offered_variables(request: web.Request) -> object:
    """Return the variables that the client sends as the name of a subprotocol, to keep them out of access logs."""
    for name in ",".join(request.headers.getall(hdrs.SEC_WEBSOCKET_PROTOCOL, [])).split(","):
        if name.strip().startswith(_VARIABLES_PREFIX):
            try:
                return json.loads(base64.urlsafe_b64decode(name.strip().removeprefix(_VARIABLES_PREFIX) + "=="))
            except (ValueError, RecursionError):
                raise invalid("the terminal's variables are not JSON in base64") from None
    return None


async def _running(call: Call) -> list[tuple[int, Message]]:
    labelled = await commands.list_running(call.admitted)
    return [(pid, label) for pid, label in labelled if isinstance(label.get("terminal"), dict)]


async def _find(call: Call, terminal_id: str) -> tuple[int, Message]:
    for pid, label in await _running(call):
        if label["terminal"].get("id") == terminal_id:
            return pid, label
    raise ToolboxError(404, "PROCESS_NOT_FOUND", f"PTY session {terminal_id[:255]!r} was not found")


def _size_file(label: Message) -> str:
    return f"{FOLDER}/{str(label.get('id'))[:40]}"


async def _describe(call: Call, label: Message) -> Message:
    described: Message = label["terminal"]
    with suppress(AgentError):  # it was never resized
        return described | parse_json(Size, await call.read(_size_file(label))).model_dump()
    return described


async def _serve(call: Call, shell: Command) -> web.StreamResponse:
    """Connect a WebSocket to a terminal, until the shell ends or the client leaves it running."""
    try:
        socket = await call.accept_websocket([_EXIT_CONTROL])
        await socket.send_json({"type": "control", "status": "connected"})
        await until_first_ends(_send_output(shell, socket), _take_keys(call, shell, socket))
    finally:
        shell.note_client_gone()
    await socket.close()
    return socket


async def _send_output(shell: Command, socket: web.WebSocketResponse) -> None:
    while not isinstance(event := await shell.next(), Exit):
        await socket.send_bytes(event.data)
    if socket.ws_protocol:
        await socket.send_json({"type": "control", "status": "exited", "exitCode": event.code})
    await socket.close(message=json.dumps({"exitCode": event.code}).encode())


async def _take_keys(call: Call, shell: Command, socket: web.WebSocketResponse) -> None:
    async for message in socket:
        if message.type in (WSMsgType.BINARY, WSMsgType.TEXT):
            keys = message.data.encode() if message.type is WSMsgType.TEXT else message.data
            with suppress(AgentError):  # the shell has ended, and the output says how
                async for chunk in in_chunks(keys):
                    await commands.send_input(call.admitted, shell.pid, chunk, is_typed=True)
