"""A deployed stack, found through its Pulumi outputs."""

import json
import os
import subprocess
import sys
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Annotated, Any

import typer

from sandyard.cli.errors import CliError
from sandyard.cli.pulumi_cli import require_pulumi, selected_stack

if TYPE_CHECKING:
    import boto3

    from sandyard.local.cloud import LocalCloud
    from sandyard.store.connect import Store

LOCAL_STACK = "local"

StackOption = Annotated[
    str | None,
    typer.Option(
        "--stack", "-s", envvar="PULUMI_STACK", help="The Pulumi stack.", show_default="the selected one, or local"
    ),
]
JsonOption = Annotated[bool, typer.Option("--json", help="Print JSON.")]


@dataclass(frozen=True)
class Stack:
    name: str
    outputs: dict[str, Any]

    @cached_property
    def session(self) -> "boto3.Session":
        import boto3

        return boto3.Session(region_name=self.outputs["region"])

    @cached_property
    def store(self) -> "Store":
        from sandyard.store.connect import Store

        return Store(self.session, self.outputs["table"], self.outputs["bucket"])


def chosen_stack(name: str | None) -> str:
    """Without a name: the stack that Pulumi has selected, or else the local one."""
    return name or selected_stack() or LOCAL_STACK


def local_cloud() -> "LocalCloud":
    if sys.platform != "linux":
        raise CliError("the embedded cloud needs Linux: name a --stack, or make one on AWS with `sandyard init`")
    from sandyard.local.cloud import LocalCloud

    return LocalCloud()


def local_environment() -> dict[str, str]:
    cloud = local_cloud()
    if not cloud.status().running:
        raise CliError("the embedded cloud is not running: start it with `sandyard local up`, or name a --stack")
    return cloud.environment()


def open_stack(name: str | None) -> Stack:
    """The local stack is on the embedded cloud; any other is where the Pulumi and AWS settings of this shell say."""
    name = chosen_stack(name)
    if name == LOCAL_STACK:
        os.environ.update(local_environment())
    outputs = read_outputs(name)
    if "table" not in outputs:
        raise CliError(f"stack {name!r} is not deployed: run `pulumi up`")
    return Stack(name, outputs)


def read_outputs(name: str) -> dict[str, Any]:
    command = [require_pulumi(), "stack", "output", "--json", "--non-interactive", f"--stack={name}"]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    if result.returncode != 0:
        raise CliError(f"cannot read the outputs of stack {name!r}: {result.stderr.strip()}")
    outputs: dict[str, Any] = json.loads(result.stdout)
    return outputs
