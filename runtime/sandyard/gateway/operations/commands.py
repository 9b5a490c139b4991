"""Starts commands in a workspace, finds them again, and sends them input and signals. All of it is traced."""

import asyncio
from collections import defaultdict
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, closing

from sandyard.gateway.agent import ANSWER_SECONDS
from sandyard.gateway.errors import RefusalError
from sandyard.gateway.operations.admitted_request import AdmittedRequest
from sandyard.gateway.operations.long_scripts import split_long_script
from sandyard.gateway.operations.running_command import Command, TracedCommand
from sandyard.gateway.operations.tracing import Fields, describe_error
from sandyard.guest import protocol
from sandyard.guest.protocol import Message
from sandyard.spec.runtime.commands import WAIT_FOR_READER
from sandyard.spec.runtime.trace import MAX_KEPT_FILE, MAX_KEPT_OUTPUT
from sandyard.spec.units import MIB
from sandyard.store.traces.events import STDIN

MAX_LISTING = 8 * MIB
MAX_UNWATCHED = 256  # for each workspace: commands whose client has gone, and that the trace still follows

_unwatched: dict[str, set[asyncio.Task[None]]] = defaultdict(set)


@asynccontextmanager
async def started(admitted: AdmittedRequest, wanted: protocol.Start) -> AsyncIterator[TracedCommand]:
    """Start a command and yield it.

    If the block ends before the command does, the command goes on, and its exit is still traced. `wanted` has only what
    the client gave. The workspace's variables are added here, and the timeout counts from the request's arrival.
    """
    command = await _start(admitted, wanted)
    if {**admitted.workspace.env, **wanted.env}.items().isdisjoint(WAIT_FOR_READER.items()):
        command.allow_dropping()
    try:
        yield command
    finally:
        if command.recorded:
            command.close()
        else:
            _follow_unwatched(admitted.workspace.id, command)


@asynccontextmanager
async def attached(admitted: AdmittedRequest, pid: int) -> AsyncIterator[Command]:
    """Yield a command that was started earlier. It begins with the output that no client has received."""
    call, answer = await admitted.agent.open(protocol.Attach(pid))
    with closing(call):
        command = Command(call, answer)
        command.allow_dropping()
        yield command


async def list_running(admitted: AdmittedRequest) -> list[tuple[int, Message]]:
    """Return the pid of each running command, and the label that it was started with."""
    processes = [process async for process in admitted.agent.answers(protocol.ListProcesses(), MAX_LISTING)]
    labelled = [(process.get("pid"), process.get("label")) for process in processes]
    return [(pid, label) for pid, label in labelled if type(pid) is int and isinstance(label, dict)]


async def send_signal(admitted: AdmittedRequest, pid: int, number: int) -> None:
    await _send_traced(admitted, protocol.Signal(pid, number), "signal", {"signal": number})


async def resize(admitted: AdmittedRequest, pid: int, columns: int, rows: int) -> None:
    await _send_traced(admitted, protocol.Resize(pid, columns, rows), "resize", {"terminal": (columns, rows)})


async def close_stdin(admitted: AdmittedRequest, pid: int) -> None:
    await _send_traced(admitted, protocol.Input(pid, close=True), "stdin_close", {})


async def send_input(admitted: AdmittedRequest, pid: int, data: bytes, *, is_typed: bool) -> None:
    """Write to a command's stdin or terminal, and wait until it has taken the data.

    The trace keeps typed keys only if the terminal shows them. They get no digest, from which they could be guessed.
    """
    content = admitted.trace.content(MAX_KEPT_FILE)
    content.add(data)
    await content.finish()
    with admitted.trace.operation(STDIN, {"pid": pid, "content_bytes": len(data)}) as event:
        answer = await admitted.agent.ask(protocol.Input(pid, data), None)  # a command reads when it likes
        event["command"] = _command_id(answer)
        is_typed = is_typed or "echo" in answer
        if is_typed and answer.get("echo") is not True:
            event["content_withheld"] = "the terminal may have been asking for a password"
        else:
            event |= admitted.trace.describe("content", content)
        if is_typed:
            event.pop("content_sha256", None)
            event["typed"] = True


async def _send_traced(
    admitted: AdmittedRequest, request: protocol.Signal | protocol.Resize | protocol.Input, kind: str, fields: Fields
) -> None:
    timeout_seconds = None if isinstance(request, protocol.Input) else ANSWER_SECONDS  # a command reads when it likes
    with admitted.trace.operation(kind, {"pid": request.pid, **fields}) as event:
        event["command"] = _command_id(await admitted.agent.ask(request, timeout_seconds))


def _command_id(answer: protocol.Message) -> str:
    return str(answer.get("id"))[:40]


async def _start(admitted: AdmittedRequest, wanted: protocol.Start) -> TracedCommand:
    workspace, settings, trace = admitted.workspace, admitted.settings, admitted.trace
    remaining = None
    if wanted.timeout:
        remaining = admitted.arrived_at + wanted.timeout - asyncio.get_running_loop().time()
        if remaining <= 0:
            raise RefusalError("deadline_exceeded", "the command timed out before it could start")
    traced = {name: value for name, value in wanted._asdict().items() if name != "label"}
    command_id = trace.command({**traced, "tag": wanted.label.get("tag")})
    env = {**settings.egress.placeholders(workspace.team or ""), **workspace.env, **wanted.env}
    label = {"id": command_id, **wanted.label}
    request = wanted._replace(argv=split_long_script(wanted.argv), env=env, timeout=remaining, label=label)
    try:
        call, answer = await admitted.agent.open(request)
    except BaseException as error:
        trace.emit("command_exit", {"command": command_id, "error": describe_error(error)})
        raise
    keep = MAX_KEPT_OUTPUT if settings.traces.command_output else 0
    output = {name: trace.content(keep, wanted.env, with_tail=True) for name in ("stdout", "stderr")}
    return TracedCommand(call, answer, trace, command_id, output)


def _follow_unwatched(workspace_id: str, command: TracedCommand) -> None:
    """Keep reading a command in the background, so that the trace gets its exit status.

    The real agent runs no more than `MAX_UNWATCHED` commands, but the guest may have replaced it.
    """
    tasks = _unwatched[workspace_id]
    if len(tasks) >= MAX_UNWATCHED:
        command.close()
        return

    def forget(task: asyncio.Task[None]) -> None:
        tasks.discard(task)
        if not tasks:
            del _unwatched[workspace_id]

    task = asyncio.create_task(command.follow_unwatched())
    tasks.add(task)
    task.add_done_callback(forget)
