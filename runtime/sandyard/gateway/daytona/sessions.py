"""Handlers for sessions: shells whose commands run in turn, keep their logs, and share a directory and variables."""

import posixpath
import re
import secrets
import signal
import time
from contextlib import suppress
from typing import Any

from aiohttp import web
from pydantic import Field

from sandyard.gateway.daytona import session_scripts as scripts
from sandyard.gateway.daytona.call import BASH, Call, Text, until_first_ends
from sandyard.gateway.daytona.errors import ToolboxError
from sandyard.gateway.errors import RefusalError, invalid
from sandyard.gateway.operations import commands, files
from sandyard.gateway.operations.collecting import in_chunks, write_record
from sandyard.gateway.operations.long_scripts import MAX_ARGUMENT, in_pieces
from sandyard.gateway.operations.running_command import Command
from sandyard.guest import protocol
from sandyard.guest.protocol import AgentError, Exit
from sandyard.spec.base import UserInput
from sandyard.spec.runtime.commands import SESSIONS_FOLDER, WAIT_FOR_READER

MAX_ID_BYTES = 120  # in hexadecimal, it is a folder's name
_COMMAND_FILE = re.compile(r"([0-9a-f]{24})\.(?:command|exit\.([0-9]{1,3}))")
_KILLED = 128 + signal.SIGKILL
_STREAM_MARKS = {"stdout": b"\x01\x01\x01", "stderr": b"\x02\x02\x02"}


class CreateSession(UserInput):
    """The body of a request to create a session."""

    id: Text = Field(alias="sessionId", min_length=1)


class SessionExecute(UserInput):
    """The body of a request to run a command in a session."""

    command: Text = Field(min_length=1)
    run_async: bool | None = Field(default=None, alias="runAsync")
    older_run_async: bool | None = Field(default=None, alias="async")
    suppress_input_echo: bool | None = Field(default=None, alias="suppressInputEcho")


class SendInput(UserInput):
    """The body of a request to send a line to a running command."""

    data: str


class LogsQuery(UserInput):
    """The query of a request for a command's logs."""

    follow: bool = False


class _Session:
    """One session, as its folder and the agent's list of processes show it."""

    def __init__(self, call: Call, session_id: str) -> None:
        if len(session_id.encode()) > MAX_ID_BYTES:
            raise invalid(f"a session's id may have at most {MAX_ID_BYTES} bytes")
        self._call = call
        self.id = session_id
        self.folder = f"{SESSIONS_FOLDER}/{session_id.encode().hex()}"

    async def running(self) -> dict[str, tuple[int, bool]]:
        """Return the pid of each command that runs or waits for its turn, and whether it echoes its input."""
        labelled = await commands.list_running(self._call.admitted)
        own = ((pid, label) for pid, label in labelled if label.get("session") == self.id)
        return {str(label.get("command")): (pid, label.get("echo") is True) for pid, label in own}

    async def exit_codes(self) -> dict[str, int | None]:
        """Return each command's exit status, or None while it runs, oldest first."""
        codes = await self._recorded_codes()
        if unfinished := [command_id for command_id, code in codes.items() if code is None]:
            running = await self.running()
            if gone := [command_id for command_id in unfinished if command_id not in running]:
                # It has ended since the first look, or else it was killed before it could say so.
                latest = await self._recorded_codes()
                codes |= {each: _KILLED if latest.get(each) is None else latest[each] for each in gone}
        return codes

    async def exit_code(self, command_id: str) -> int | None:
        if command_id not in (codes := await self.exit_codes()):
            raise ToolboxError(404, "PROCESS_NOT_FOUND", f"command {command_id[:64]!r} was not found")
        return codes[command_id]

    async def describe(self) -> dict[str, Any]:
        described = [await self.describe_command(*each) for each in (await self.exit_codes()).items()]
        return {"sessionId": self.id, "commands": described}

    async def describe_command(self, command_id: str, code: int | None) -> dict[str, Any]:
        described = {"id": command_id, "command": await self.text_of(command_id, "command")}
        return described if code is None else described | {"exitCode": code}

    async def text_of(self, command_id: str, kind: str) -> str:
        """Return one of a command's files. A log is missing until its command has had its turn."""
        try:
            return (await self._call.read(f"{self.folder}/{command_id}.{kind}")).decode(errors="replace")
        except AgentError as error:
            if error.code != "not_found":
                raise
            return ""

    async def require(self) -> None:
        try:
            await self._call.stat(f"{self.folder}/run")
        except AgentError as error:
            raise self._if_missing(error) from None

    async def _recorded_codes(self) -> dict[str, int | None]:
        try:
            entries = await self._call.list_dir(self.folder)
        except AgentError as error:
            raise self._if_missing(error) from None
        # By name, a command's text comes before its exit status.
        found = filter(None, (_COMMAND_FILE.fullmatch(posixpath.basename(entry.path)) for entry in entries))
        return {match[1]: int(match[2]) if match[2] else None for match in found}

    def _if_missing(self, error: AgentError) -> Exception:
        missing = ToolboxError(404, "PROCESS_NOT_FOUND", f"session {self.id!r} was not found")
        return missing if error.code == "not_found" else error


async def create(call: Call) -> None:
    session = _Session(call, (await call.body(CreateSession)).id)
    try:
        await files.make_dir(call.admitted, protocol.MakeDir(session.folder, call.user))
    except AgentError as error:
        if error.code != "already_exists":
            raise
        raise RefusalError("already_exists", "session already exists") from None  # Harbor looks for these words
    script = protocol.WriteFile(f"{session.folder}/run", call.user)
    await files.write(call.admitted, script, in_chunks(scripts.RUN.encode()))


async def describe(call: Call, session_id: str) -> dict[str, Any]:
    return await _Session(call, session_id).describe()


async def list_all(call: Call) -> list[dict[str, Any]]:
    try:
        folders = await call.list_dir(SESSIONS_FOLDER)
    except AgentError as error:
        if error.code != "not_found":
            raise
        return []
    described = []
    for folder in folders:
        with suppress(ValueError, ToolboxError):  # it is not a session's, or was deleted meanwhile
            described.append(await describe(call, bytes.fromhex(posixpath.basename(folder.path)).decode()))
    return described


async def delete(call: Call, session_id: str) -> None:
    session = _Session(call, session_id)
    await session.require()
    for _, (pid, _) in sorted((await session.running()).items(), reverse=True):  # so that none gets its turn
        await _kill(call, pid)
    finished = await call.run([BASH, "-c", scripts.DELETE, "delete-session", session.folder])
    if finished.exit.code:
        raise RefusalError("internal", f"the session's files could not be removed: {finished.text()[-300:]}")


async def execute(call: Call, session_id: str) -> dict[str, Any]:
    """Start a command once the session's earlier ones have ended. Unless it is asynchronous, wait for it."""
    body, session = await call.body(SessionExecute), _Session(call, session_id)
    await session.require()
    is_async, running = bool(body.run_async or body.older_run_async), await session.running()
    command_id = f"{time.time_ns():016x}{secrets.token_hex(4)}"
    after = f"{running[max(running)][0]}:{max(running)}" if running else ""
    wanted = protocol.Start(
        argv=[BASH, "-l", f"{session.folder}/run", command_id, *in_pieces(body.command)],
        user=call.user,
        env={scripts.SESSION_VARIABLE: f"{session.folder}/", scripts.AFTER_VARIABLE: after},
        stdin=is_async,
        label={"session": session_id, "command": command_id, "echo": not body.suppress_input_echo},
    )
    async with commands.started(call.admitted, wanted) as command:
        text = protocol.WriteFile(f"{session.folder}/{command_id}.command", call.user)
        await write_record(call.admitted, text, body.command.encode())
        if is_async:
            return {"cmdId": command_id}
        finished = await call.collector.wait_for(command)
    output = {"output": finished.text(), "stdout": finished.text("stdout"), "stderr": finished.text("stderr")}
    return {"cmdId": command_id, "exitCode": finished.exit.code} | output


async def describe_command(call: Call, session_id: str, command_id: str) -> dict[str, Any]:
    session = _Session(call, session_id)
    return await session.describe_command(command_id, await session.exit_code(command_id))


async def send_input(call: Call, session_id: str, command_id: str) -> None:
    """Send a line to an asynchronous command. As in a terminal, it shows in the output, unless that was declined."""
    body, session = await call.body(SendInput), _Session(call, session_id)
    await session.exit_code(command_id)
    if command_id not in (running := await session.running()):
        raise ToolboxError(410, "COMMAND_ALREADY_COMPLETED", f"command {command_id} has ended")
    (pid, echoes), line = running[command_id], body.data.removesuffix("\n") + "\n"
    if echoes:
        if len(line.encode()) > MAX_ARGUMENT or "\0" in line:
            raise invalid("input that is echoed must be text of up to 128 KiB: use suppress_input_echo")
        await call.run([BASH, "-c", scripts.ECHO, "echo-input", f"{session.folder}/{command_id}", line])
    await commands.send_input(call.admitted, pid, line.encode(), is_typed=False)


async def logs(call: Call, session_id: str, command_id: str) -> web.StreamResponse:
    """Answer with a command's output so far, or follow it over a WebSocket until the command ends."""
    query, session = call.query(LogsQuery), _Session(call, session_id)
    await session.exit_code(command_id)
    if not query.follow:
        kinds = ("output", "stdout", "stderr")
        return web.json_response({kind: await session.text_of(command_id, kind) for kind in kinds})
    pid, _ = (await session.running()).get(command_id, (0, False))
    argv = [BASH, "-c", scripts.FOLLOW, "follow-logs", f"{session.folder}/{command_id}", str(pid)]
    socket = await call.accept_websocket()
    async with commands.started(call.admitted, protocol.Start(argv, call.user, env=WAIT_FOR_READER)) as follower:
        try:
            await until_first_ends(_send_marked(follower, socket), _until_closed(socket))
        finally:
            if not follower.recorded:
                await _kill(call, follower.pid)
    await socket.close()
    return socket


async def _send_marked(follower: Command, socket: web.WebSocketResponse) -> None:
    while not isinstance(event := await follower.next(), Exit):
        await socket.send_bytes(_STREAM_MARKS[event.stream] + event.data)


async def _until_closed(socket: web.WebSocketResponse) -> None:
    async for _ in socket:
        pass


async def _kill(call: Call, pid: int) -> None:
    with suppress(AgentError):  # it has just ended by itself
        await commands.send_signal(call.admitted, pid, signal.SIGKILL)
