"""`sandyard console`: opens the console in a browser, signed in."""

import os
import webbrowser
from typing import Annotated

import typer

from sandyard.cli.workspace.options import SdkStackOption, checked_id
from sandyard.client.errors import CliError
from sandyard.client.terminal import printable


def console(
    workspace_id: Annotated[str | None, typer.Argument(metavar="[ID]", help="A workspace whose run to show.")] = None,
    open_browser: Annotated[bool, typer.Option("--open/--no-open", help="Whether to open a browser.")] = True,
    stack: SdkStackOption = None,
) -> None:
    """Open the console in a browser, signed in with E2B_API_KEY.

    It also prints the link, which signs one browser in within two minutes. The key itself is not in it.
    """
    import httpx
    from e2b import ConnectionConfig

    from sandyard.client.sdk import using_sdk

    page = f"/runs/{checked_id(workspace_id)}" if workspace_id else "/runs"
    with using_sdk(stack):
        address = ConnectionConfig().api_url.rstrip("/") + "/console"
        reply = httpx.post(f"{address}/tickets", headers={"X-API-Key": os.environ["E2B_API_KEY"]}, timeout=30)
    if not reply.is_success:
        raise CliError(f"the API answered {reply.status_code}: {printable(reply.text[:500])}")
    link = f"{address}#{page}?ticket={reply.json()['ticket']}"
    print(link, flush=True)
    if open_browser:
        webbrowser.open(link)
