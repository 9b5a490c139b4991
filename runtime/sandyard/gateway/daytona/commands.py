"""Handlers that run one command or one piece of code, and answer with its output."""

import secrets
import shlex
from typing import Any, Literal

from pydantic import Field

from sandyard.gateway.daytona.call import BASH, Call, Text, Variables
from sandyard.gateway.daytona.errors import ToolboxError
from sandyard.spec.base import UserInput

# Each reads its program from standard input, which has no limit on its size. Node runs TypeScript from version 22.18.
_INTERPRETERS = {
    "python": "python3 -u",
    "javascript": "node",
    "typescript": '"$(command -v tsx || echo node)"',
}


class _Run(UserInput):
    envs: Variables | None = None
    timeout: float | None = Field(default=None, ge=0, le=2**31)


class Execute(_Run):
    """The body of a request to run a command in a shell."""

    command: Text = Field(min_length=1)
    cwd: Text | None = None


class CodeRun(_Run):
    """The body of a request to run a program's text."""

    code: Text
    language: Literal["python", "javascript", "typescript"]
    argv: list[Text] | None = None


async def execute(call: Call) -> dict[str, Any]:
    body = await call.body(Execute)
    return await _run_script(call, body.command, body, body.cwd)


async def code_run(call: Call) -> dict[str, Any]:
    body, end = await call.body(CodeRun), f"END_{secrets.token_hex(8)}"
    script = f"{_INTERPRETERS[body.language]} - {shlex.join(body.argv or [])} <<'{end}'\n{body.code}\n{end}"
    return await _run_script(call, script, body, None)


async def _run_script(call: Call, script: str, options: _Run, cwd: str | None) -> dict[str, Any]:
    # Daytona gives one text for both streams, and only one pipe keeps their order.
    argv = [BASH, "-l", "-c", f"exec 2>&1; {script}"]
    finished = await call.run(argv, cwd=cwd or None, env=options.envs or {}, timeout=options.timeout or None)
    if finished.exit.timed_out:
        message = f"the command timed out after {options.timeout:g} s, and was killed"
        raise ToolboxError(408, "PROCESS_EXECUTION_TIMEOUT", message)
    shortage = finished.exit.ran_out_of
    note = f"sandyard: the workspace ran out of {shortage}, and a process was killed\n" if shortage else ""
    return {"exitCode": finished.exit.code, "result": finished.text() + note}
