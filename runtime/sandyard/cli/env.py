"""`sandyard env`."""

import os
import shlex
import sys
import time
from typing import Annotated

import typer

from sandyard.cli.keys import TeamOption, choose_team
from sandyard.cli.stack import LOCAL_STACK, Stack, local_environment, open_stack, read_outputs

_StackOption = Annotated[str, typer.Option("--stack", "-s", envvar="PULUMI_STACK", help="The Pulumi stack.")]


def env(stack: _StackOption = LOCAL_STACK, team: TeamOption = None) -> None:
    """Print shell settings for Pulumi and the E2B SDK: eval "$(sandyard env)"."""
    variables = _for_local_stack(team) if stack == LOCAL_STACK else sdk_addresses(open_stack(stack))
    for name, value in variables.items():
        print(f"export {name}={shlex.quote(value)}" if value else f"unset {name}")


def sdk_addresses(stack: Stack) -> dict[str, str]:
    outputs = stack.outputs
    return {
        "E2B_API_URL": outputs["apiUrl"],
        "E2B_SANDBOX_URL": outputs.get("sandboxUrl") or "",
        "E2B_DOMAIN": outputs.get("domain") or "",
    } | _local_trust(outputs["apiUrl"])


def _local_trust(api_url: str) -> dict[str, str]:
    """The embedded cloud's CloudFront has a certificate from that cloud's own authority."""
    if not api_url.startswith("https://127.0.0.1:"):
        return {}
    from sandyard.local.cloud import LocalCloud

    return {"SSL_CERT_FILE": str(LocalCloud().state.trust_bundle)}


def _for_local_stack(team: str | None) -> dict[str, str]:
    """Here a key is made too. On AWS that is `sandyard key create`, a deliberate step."""
    variables = local_environment()
    os.environ.update(variables)
    outputs = read_outputs(LOCAL_STACK)
    if "table" not in outputs:
        print("# The local stack is not deployed. After `pulumi up`, run this again for the SDK.", file=sys.stderr)
        return variables
    stack = Stack(LOCAL_STACK, outputs)
    return variables | sdk_addresses(stack) | {"E2B_API_KEY": local_key(stack, team)}


def local_key(stack: Stack, team: str | None) -> str:
    from sandyard.local.cloud import LocalCloud

    store = stack.store
    team = choose_team(store, team or next(iter(store.settings.current().teams), None))
    saved = LocalCloud().state.root / f"api-key-{team}"
    if not (saved.exists() and store.api_keys.find(saved.read_text())):
        saved.touch(mode=0o600)
        saved.write_text(store.api_keys.create(team, "local", time.time()))
    return saved.read_text()
