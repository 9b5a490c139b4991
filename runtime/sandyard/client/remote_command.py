"""Runs a command in a workspace, and passes its input and output on as exact bytes.

It calls the process service through the SDK's generated Connect client. The SDK's `commands.run` will not do: it
decodes output as text, and gives a terminal only to bash.
"""

import base64
import queue
import shlex
import signal
import threading
from collections.abc import Iterator, Mapping, Sequence
from typing import Literal

from connectrpc.code import Code
from connectrpc.errors import ConnectError
from e2b import Sandbox, SandboxException
from e2b.envd.client_sync import create_rpc_client
from e2b.envd.process import process_pb
from e2b.envd.process.process_connect import ProcessClientSync
from protobuf import Oneof

from sandyard.spec.runtime.commands import WAIT_FOR_READER

_SILENCE_SECONDS = 180  # a quiet stream is pinged far more often
_SIGNALS = {(signal.strsignal(number) or "").partition(":")[0].lower(): number for number in range(1, 32)}


class RemoteCommand:
    """A command that has been started in a workspace. `terminal` is a size, as columns and rows."""

    def __init__(
        self,
        box: Sandbox,
        argv: Sequence[str],
        *,
        user: str | None = None,
        cwd: str | None = None,
        env: Mapping[str, str] | None = None,
        stdin: bool = False,
        terminal: Sequence[int] | None = None,
        timeout: float | None = None,
    ) -> None:
        self.box = box
        self.exit_code: int | None = None  # after a signal, 128 plus its number, as in a shell
        self.timed_out = False
        self._client = create_rpc_client(ProcessClientSync, box.envd_api_url.rstrip("/"), box.connection_config)
        envs = {**WAIT_FOR_READER, **(env or {})}
        request = process_pb.StartRequest(
            process=process_pb.ProcessConfig(cmd=argv[0], args=list(argv[1:]), envs=envs, cwd=cwd),
            pty=process_pb.PTY(size=process_pb.PTY.Size(cols=terminal[0], rows=terminal[1])) if terminal else None,
            stdin=stdin,
        )
        # With `timeout_ms`, the client would hang up at the deadline too, and lose the command's last output.
        headers = {"Connect-Timeout-Ms": str(round(timeout * 1000))} if timeout else {}
        if user:
            headers["Authorization"] = "Basic " + base64.b64encode(f"{user}:".encode()).decode()
        self._responses = _read_in_thread(self._client.start(request, headers=headers))
        try:
            first = next(self._responses, None)
        except ConnectError as error:
            raise _sandbox_error(error, "began") from None
        match first and first.event and first.event.event:
            case Oneof(value=process_pb.ProcessEvent.StartEvent() as start):
                self.pid: int = start.pid
            case _:
                raise SandboxException("the connection to the workspace broke before the command began")

    def output(self) -> Iterator[tuple[str, bytes]]:
        """Yield each chunk of output with its stream's name: "stdout", "stderr" or "pty". Then set `exit_code`."""
        try:
            for response in self._responses:
                match response.event and response.event.event:
                    case Oneof(value=process_pb.ProcessEvent.DataEvent() as data) if data.output:
                        yield data.output.field, data.output.value
                    case Oneof(value=process_pb.ProcessEvent.EndEvent() as end):
                        self.exit_code = _exit_code(end)
        except ConnectError as error:
            if error.code is Code.DEADLINE_EXCEEDED and error.__cause__ is None:
                self.timed_out, self.exit_code = True, 128 + signal.SIGKILL
            elif self.exit_code is None:
                raise _sandbox_error(error, "ended") from None
        if self.exit_code is None:
            raise SandboxException("the connection to the workspace broke before the command ended")

    def send(self, data: bytes) -> None:
        """Write to the command's input, and wait for as long as it takes to read that."""
        self.box.commands.send_stdin(self.pid, data, request_timeout=0)

    def send_signal(self, number: int) -> None:
        if number == signal.SIGKILL:
            self.box.commands.kill(self.pid)
        elif number == signal.SIGTERM:
            process = process_pb.ProcessSelector(selector=Oneof[Literal["pid"], int]("pid", self.pid))
            request = process_pb.SendSignalRequest(process=process, signal=process_pb.Signal.SIGTERM)
            try:
                self._client.send_signal(request, timeout_ms=_SILENCE_SECONDS * 1000)
            except ConnectError as error:
                raise SandboxException(error.message) from None
        else:  # the protocol has no call for other signals
            self.box.commands.run(f"kill -{number:d} -- -{self.pid} || true", user="root")


def in_login_shell(argv: Sequence[str]) -> list[str]:
    """Wrap `argv` in a login shell, as the SDK does. It gets the same variables, and a missing program exits 127."""
    return ["/bin/bash", "-l", "-c", "exec -- " + shlex.join(argv)]


def _exit_code(end: process_pb.ProcessEvent.EndEvent) -> int:
    return end.exit_code if end.exited else 128 + _SIGNALS.get(end.status.removeprefix("signal: "), 0)


def _sandbox_error(error: ConnectError, before: str) -> SandboxException:
    """Convert a Connect RPC error to the SDK's exception.

    One with a `__cause__` is a broken connection. Any other has the server's own message.
    """
    if error.__cause__ is None:
        return SandboxException(error.message)
    return SandboxException(f"the connection to the workspace broke before the command {before}: {error.message}")


def _read_in_thread(responses: Iterator[process_pb.StartResponse]) -> Iterator[process_pb.StartResponse]:
    """Yield `responses`, which another thread reads.

    The client waits in native code, where Python runs no signal handler, so Ctrl-C would not reach a quiet command.
    The queue is short, so that a slow reader here slows the command down.
    """
    received: queue.Queue[process_pb.StartResponse | Exception | None] = queue.Queue(maxsize=4)

    def read() -> None:
        try:
            for response in responses:
                received.put(response)
        except Exception as error:
            received.put(error)
        else:
            received.put(None)

    threading.Thread(target=read, daemon=True).start()
    try:
        while (item := received.get(timeout=_SILENCE_SECONDS)) is not None:
            if isinstance(item, Exception):
                raise item
            yield item
    except queue.Empty:
        raise SandboxException(f"the workspace sent nothing for {_SILENCE_SECONDS} s") from None
