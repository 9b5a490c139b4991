"""Run each deployed Lambda function in a pool of long-lived worker processes."""

import asyncio
import json
import logging
import os
import signal
import socket
import subprocess
import sys
import time
import uuid
import zipfile
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from sandyard.local.deployment import Function
from sandyard.local.environment import aws_variables, function_credentials
from sandyard.local.state import StateDirectory
from sandyard.local.tasks import spawn
from sandyard.local.unpack import LIBRARIES, add_native_modules, unpack

MAX_WORKERS = 32
QUICK_WORKERS = 2 * (os.cpu_count() or 1)
SLOW_SECONDS = 0.5
MAX_PAYLOAD_BYTES = 6 * 1024 * 1024
# Lambda allows 10 s, but here the code is compiled on a machine that is busy with the rest of the platform.
START_TIMEOUT_SECONDS = 120
RUNTIME = Path(__file__).with_name("lambda_runtime.py")

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class InvocationResult:
    """What an invocation returned, or its error, as JSON text."""

    failed: bool
    payload: str


def failure(kind: str, message: str) -> InvocationResult:
    return InvocationResult(True, json.dumps({"errorType": kind, "errorMessage": message}))


TOO_LARGE = failure("Function.ResponseSizeTooLarge", f"Response payload exceeded {MAX_PAYLOAD_BYTES} bytes.")
EXITED = failure("Runtime.ExitError", "Runtime exited without providing a reason")


@dataclass
class Worker:
    """One process that runs a function, for one invocation at a time."""

    process: asyncio.subprocess.Process
    reader: asyncio.StreamReader
    writer: asyncio.StreamWriter
    usable: bool = True

    async def invoke(self, function: Function, event: Any) -> InvocationResult:
        context = {
            "request_id": str(uuid.uuid4()),
            "arn": function.arn,
            "deadline": time.monotonic() + function.timeout,
        }
        self.writer.write(json.dumps({"event": event, "context": context}).encode() + b"\n")
        return await self.reply(function.timeout)

    async def reply(self, seconds: int) -> InvocationResult:
        """Wait for the worker's next reply. Stop the worker if none that can be read arrives in time."""
        try:
            line = await asyncio.wait_for(self.reader.readuntil(), seconds)
        except TimeoutError:
            outcome = failure("Sandbox.Timedout", f"Task timed out after {seconds:.2f} seconds")
        except (asyncio.IncompleteReadError, ConnectionError):
            outcome = EXITED
        except asyncio.LimitOverrunError:
            outcome = TOO_LARGE
        else:
            outcome = InvocationResult(**json.loads(line))
            return outcome if len(outcome.payload) <= MAX_PAYLOAD_BYTES else TOO_LARGE
        self.stop()
        return outcome

    def stop(self) -> None:
        self.usable = False
        self.writer.close()
        with suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)


class Pool:
    """The workers of one function.

    While callers wait it starts one worker at a time, since a burst of cold starts would swamp a small machine. Past
    `QUICK_WORKERS` it does so only while an invocation is slow, as more would not get through quick ones any sooner.
    """

    def __init__(self, function: Function, state: StateDirectory, endpoint: str, token: str) -> None:
        self.function = function
        self._state, self._endpoint, self._token = state, endpoint, token
        self._idle: list[Worker] = []
        self._waiting: list[asyncio.Future[Worker | InvocationResult]] = []
        self._busy = 0
        self._slow: set[asyncio.Future[Worker | InvocationResult]] = set()
        self._retired = False
        self._starting: asyncio.Task[None] | None = spawn(self._add_worker())

    async def invoke(self, event: Any) -> InvocationResult:
        waiter: asyncio.Future[Worker | InvocationResult] = asyncio.get_running_loop().create_future()
        self._waiting.append(waiter)
        self._dispatch()
        worker = await waiter
        if isinstance(worker, InvocationResult):  # none could be started
            return worker
        timer = asyncio.get_running_loop().call_later(SLOW_SECONDS, self._note_slow, waiter)
        outcome = await worker.invoke(self.function, event)
        timer.cancel()
        self._slow.discard(waiter)
        self._busy -= 1
        self._idle.append(worker)
        self._dispatch()
        return outcome

    def retire(self) -> None:
        """Stop the workers, each after the invocation that it is running."""
        self._retired = True
        self._dispatch()

    def _note_slow(self, caller: asyncio.Future[Worker | InvocationResult]) -> None:
        self._slow.add(caller)
        self._dispatch()

    def _dispatch(self) -> None:
        """Give idle workers to waiting callers, and start another worker if some still wait."""
        self._idle = [worker for worker in self._idle if worker.usable and worker.process.returncode is None]
        while self._waiting and self._idle:
            self._busy += 1
            self._waiting.pop(0).set_result(self._idle.pop())
        most = self.function.reserved_concurrency or MAX_WORKERS
        if self._waiting and not self._starting and self._busy < (most if self._slow else min(most, QUICK_WORKERS)):
            self._starting = spawn(self._add_worker())
        while self._retired and self._idle:
            self._idle.pop().stop()

    async def _add_worker(self) -> None:
        try:
            worker = await self._start_worker()
        except (OSError, ValueError, zipfile.BadZipFile) as error:
            self._fail_waiting(failure("Runtime.InvalidEntrypoint", str(error)))
        else:
            started = await worker.reply(START_TIMEOUT_SECONDS)
            if started.failed:
                worker.stop()
                self._fail_waiting(started)
            else:
                self._idle.append(worker)
        self._starting = None
        self._dispatch()

    def _fail_waiting(self, outcome: InvocationResult) -> None:
        log.warning("%s did not start: %s", self.function.name, outcome.payload[:500])
        while self._waiting:
            self._waiting.pop().set_result(outcome)

    async def _start_worker(self) -> Worker:
        function = self.function
        code = await asyncio.to_thread(unpack, function.code, self._state.code)
        await asyncio.to_thread(add_native_modules, code, function.runtime, function.architecture)
        credentials = function_credentials(function.role, self._token)
        variables = {
            "PATH": "/usr/local/bin:/usr/bin:/bin",
            "LANG": "C.UTF-8",
            "TZ": ":UTC",
            **function.variables,
            **aws_variables(self._endpoint, function.region, function.role, token=credentials.token),
            "AWS_SECRET_ACCESS_KEY": credentials.secret,
            "AWS_LAMBDA_FUNCTION_NAME": function.name,
            "AWS_LAMBDA_FUNCTION_VERSION": "$LATEST",
            "AWS_LAMBDA_FUNCTION_MEMORY_SIZE": str(function.memory),
            "AWS_LAMBDA_LOG_GROUP_NAME": f"/aws/lambda/{function.name}",
            "AWS_LAMBDA_LOG_STREAM_NAME": uuid.uuid4().hex,
            "LAMBDA_TASK_ROOT": str(code),
            "_HANDLER": function.handler,
        }
        ours, theirs = socket.socketpair()
        with theirs, (self._state.logs / f"lambda-{function.name}.log").open("ab") as output:
            process = await asyncio.create_subprocess_exec(
                # Isolated, with no site-packages, and unbuffered so that the log never lags.
                *(sys.executable, "-ISu", RUNTIME, str(theirs.fileno()), LIBRARIES),
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                cwd=code,
                env=variables,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )
        return Worker(process, *await asyncio.open_connection(sock=ours, limit=3 * MAX_PAYLOAD_BYTES))


class Functions:
    """The pools of all deployed functions. A function that changes gets a new pool."""

    def __init__(self, state: StateDirectory, endpoint: str, token: str) -> None:
        self._state, self._endpoint, self._token = state, endpoint, token
        self._pools: dict[str, Pool] = {}

    def reconcile(self, functions: dict[str, Function]) -> None:
        for arn, pool in list(self._pools.items()):
            if pool.function != functions.get(arn):
                self._pools.pop(arn).retire()
        for arn in functions.keys() - self._pools.keys():
            self._pools[arn] = Pool(functions[arn], self._state, self._endpoint, self._token)

    def invoke(self, arn: str, event: Any) -> asyncio.Future[InvocationResult]:
        """Start an invocation. It runs to its end whether or not the result is awaited."""
        return asyncio.shield(spawn(self._invoke(arn, event)))

    async def _invoke(self, arn: str, event: Any) -> InvocationResult:
        pool = self._pools.get(arn)
        outcome = await pool.invoke(event) if pool else failure("ResourceNotFoundException", f"No function {arn}")
        if outcome.failed:
            log.warning("%s failed: %s", arn, outcome.payload[:500])
        return outcome
