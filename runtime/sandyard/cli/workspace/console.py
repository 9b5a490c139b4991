"""`sandyard console`: opens the console in a browser, signed in."""

import webbrowser
from typing import Annotated

import typer

from sandyard.cli.workspace.options import SdkStackOption, checked_id


def console(
    workspace_id: Annotated[str | None, typer.Argument(metavar="[ID]", help="A workspace whose run to show.")] = None,
    open_browser: Annotated[bool, typer.Option("--open/--no-open", help="Whether to open a browser.")] = True,
    stack: SdkStackOption = None,
) -> None:
    """Open the console in a browser, signed in with E2B_API_KEY.

    It also prints the link, which signs one browser in within two minutes. The key itself is not in it.
    """
    from sandyard.client.api import open_api

    page = f"/runs/{checked_id(workspace_id)}" if workspace_id else "/runs"
    with open_api(stack) as api:
        reply = api.post("/console/tickets")
    link = f"{str(reply.url).removesuffix('/tickets')}#{page}?ticket={reply.json()['ticket']}"
    print(link, flush=True)
    if open_browser:
        webbrowser.open(link)
