"""`sandyard kill`."""

import os
import sys
import time
from typing import TYPE_CHECKING, Annotated

import typer

from sandyard.cli.errors import CliError
from sandyard.cli.stack import open_stack
from sandyard.cli.trace import checked_id
from sandyard.cli.workspace_options import SdkStackOption

if TYPE_CHECKING:
    from sandyard.store.connect import Store


def kill(
    workspace_ids: Annotated[list[str], typer.Argument(metavar="ID...", help="Running or paused workspaces.")],
    stack: SdkStackOption = None,
) -> None:
    """End workspaces for good. Exits 1 if any was not found. A removed team's are ended with your AWS credentials."""
    from e2b import Sandbox

    from sandyard.cli.sdk import using_sdk

    remaining, refusal = list(dict.fromkeys(map(checked_id, workspace_ids))), None
    try:
        with using_sdk(stack):
            for workspace_id in list(remaining):
                if Sandbox.kill(workspace_id):
                    print(workspace_id)
                    remaining.remove(workspace_id)
    except CliError as error:  # a removed team has no key that works
        refusal = error
    if remaining and (store := _operators_store(stack)):
        for workspace_id in list(remaining):
            if _kill_if_its_team_is_removed(store, workspace_id):
                print(workspace_id)
                remaining.remove(workspace_id)
    if remaining and refusal:
        raise refusal
    for workspace_id in remaining:
        print(f"workspace {workspace_id} was not found", file=sys.stderr)
    raise typer.Exit(1 if remaining else 0)


def _operators_store(stack_name: str | None) -> "Store | None":
    """The records of the stack that the SDK is pointed at, or None for a caller who has only an API key."""
    from sandyard.store.connect import STORE_ERRORS

    try:
        stack = open_stack(stack_name or os.environ.get("PULUMI_STACK"))
        if stack.outputs["apiUrl"] != os.environ.get("E2B_API_URL"):
            return None
        stack.store.settings.current()
    except (CliError, *STORE_ERRORS):
        return None
    return stack.store


def _kill_if_its_team_is_removed(store: "Store", workspace_id: str) -> bool:
    workspace = store.workspaces.get(workspace_id)
    if workspace is None or workspace.team is None or workspace.team in store.settings.current().teams:
        return False
    killed = store.workspaces.kill(workspace_id, workspace.team, time.time())
    if killed and not killed.is_released:
        store.doorbells.ring(killed.host, workspace_id)
    return killed is not None
