"""`sandyard env`: prints the variables that point a shell at a stack."""

import os
import shlex
import sys
from typing import Annotated

import typer

from sandyard.cli.options import TeamOption
from sandyard.client.stack import (
    LOCAL_STACK,
    DeployedStack,
    local_environment,
    local_key,
    open_stack,
    read_outputs,
    sdk_addresses,
)

_StackOption = Annotated[str, typer.Option("--stack", "-s", envvar="PULUMI_STACK", help="The Pulumi stack to use.")]


def env(stack: _StackOption = LOCAL_STACK, team: TeamOption = None) -> None:
    """Print the shell variables that point E2B's and Daytona's SDKs at a stack.

    Use it as: eval "$(sandyard env)". For the local stack, it also sets an API key, and points Pulumi and AWS clients
    at the embedded cloud.
    """
    variables = _for_local_stack(team) if stack == LOCAL_STACK else sdk_addresses(open_stack(stack))
    for name, value in variables.items():
        print(f"export {name}={shlex.quote(value)}" if value else f"unset {name}")


def _for_local_stack(team: str | None) -> dict[str, str]:
    """Return the local stack's variables, with an API key. On AWS, only `sandyard key create` makes a key."""
    variables = local_environment()
    os.environ.update(variables)
    outputs = read_outputs(LOCAL_STACK)
    if "table" not in outputs:
        print("# The local stack is not deployed. After `pulumi up`, run this again for the SDK.", file=sys.stderr)
        return variables
    stack = DeployedStack(LOCAL_STACK, outputs)
    return variables | sdk_addresses(stack) | dict.fromkeys(["E2B_API_KEY", "DAYTONA_API_KEY"], local_key(stack, team))
