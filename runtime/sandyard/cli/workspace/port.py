"""`sandyard port`: prints the link to a port in a workspace."""

import os
import shlex
import sys
from typing import Annotated
from urllib.parse import urlsplit

import typer

from sandyard.cli.workspace.options import SdkStackOption, checked_id
from sandyard.client.terminal import printable

_TOKEN = "e2b-traffic-access-token"


def port(
    workspace_id: Annotated[str, typer.Argument(metavar="ID", help="The workspace's id.")],
    number: Annotated[int, typer.Argument(metavar="PORT", min=1, max=65535, help="The port that it listens on.")],
    stack: SdkStackOption = None,
) -> None:
    """Print a link that opens a workspace's port in a browser. Whoever has it can reach all of that workspace's ports.

    A paused workspace is resumed. A stack with no domain has no such links, so there it prints a curl command.
    """
    from e2b import Sandbox

    from sandyard.client.sdk import using_sdk
    from sandyard.scheduler.routes.e2b.replies import NO_DOMAIN

    workspace_id = checked_id(workspace_id)
    with using_sdk(stack):
        box = Sandbox.connect(workspace_id)
    api_url, token = box.connection_config.api_url, box.traffic_access_token
    if box.sandbox_domain == NO_DOMAIN:
        print("This stack has no domain, so a port is named in headers, which a link cannot carry.", file=sys.stderr)
        headers = {"E2b-Sandbox-Id": workspace_id, "E2b-Sandbox-Port": number, _TOKEN: token}
        options = [word for name, value in headers.items() for word in ("-H", f"{name}: {value}")]
        print(printable(shlex.join(["curl", *options, f"{os.environ.get('E2B_SANDBOX_URL') or api_url}/"])))
    else:
        api = urlsplit(api_url)
        print(printable(f"{api.scheme}://{box.get_host(number)}{f':{api.port}' if api.port else ''}/?{_TOKEN}={token}"))
