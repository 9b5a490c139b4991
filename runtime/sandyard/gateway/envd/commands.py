"""Handlers for the calls of envd's process service that start commands, list them and reconnect to them."""

from aiohttp import web

from sandyard.gateway.envd import command_stream, connect_rpc
from sandyard.gateway.envd import process_messages as messages
from sandyard.gateway.envd.access import user_of
from sandyard.gateway.errors import RefusalError, invalid
from sandyard.gateway.operations import commands
from sandyard.gateway.operations.admitted_request import AdmittedRequest
from sandyard.gateway.operations.long_scripts import MAX_ARGUMENT
from sandyard.guest import protocol
from sandyard.guest.protocol import Message


async def start(admitted: AdmittedRequest) -> web.StreamResponse:
    """Start a command, and stream its output and its exit status."""
    message = await connect_rpc.read_message(admitted.request, messages.StartRequest, connect_rpc.STREAM)
    keepalive = connect_rpc.keepalive_seconds(admitted.request)
    timeout_ms = connect_rpc.whole_number_header(admitted.request, "Connect-Timeout-Ms")
    config = message.process
    listed = config.model_dump(exclude_none=True) | {"args": [argument[:MAX_ARGUMENT] for argument in config.args]}
    wanted = protocol.Start(
        argv=[config.cmd, *config.args],
        user=user_of(admitted.request),
        cwd=config.cwd,
        env=config.envs,
        stdin=message.stdin,
        timeout=timeout_ms / 1000 if timeout_ms else None,
        label={"config": listed, "tag": message.tag},
        terminal=message.pty.columns_and_rows if message.pty else None,
    )
    async with commands.started(admitted, wanted) as command:
        return await command_stream.stream(admitted.request, command, keepalive)


async def connect(admitted: AdmittedRequest) -> web.StreamResponse:
    """Stream a command that was started earlier."""
    message = await connect_rpc.read_message(admitted.request, messages.ProcessRequest, connect_rpc.STREAM)
    keepalive = connect_rpc.keepalive_seconds(admitted.request)
    async with commands.attached(admitted, await find_pid(admitted, message.process)) as command:
        return await command_stream.stream(admitted.request, command, keepalive)


async def list_running(admitted: AdmittedRequest) -> web.Response:
    await connect_rpc.read_message(admitted.request, messages.ListRequest)
    return web.json_response({"processes": await _running(admitted)})


async def _running(admitted: AdmittedRequest) -> list[Message]:
    labelled = await commands.list_running(admitted)
    return [{"pid": pid, "config": label.get("config", {}), "tag": label.get("tag")} for pid, label in labelled]


async def find_pid(admitted: AdmittedRequest, selector: messages.Selector) -> int:
    """Return the pid of the command that a request names by its pid or its tag."""
    if (selector.pid is None) == (selector.tag is None):
        raise invalid("name the process by either its pid or its tag")
    if selector.pid is not None:
        return selector.pid
    for process in await _running(admitted):
        if process["tag"] == selector.tag:
            return int(process["pid"])
    raise RefusalError("not_found", "no running command has that tag")
