"""Finds a deployed stack through its Pulumi outputs, and gives access to its records and its API."""

import json
import os
import subprocess
import sys
import time
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

from sandyard.client.errors import CliError
from sandyard.client.pulumi_cli import require_pulumi, selected_stack
from sandyard.spec.runtime.daytona import API_PATH, NEWER_API_PATH

if TYPE_CHECKING:
    import boto3

    from sandyard.local.cloud import LocalCloud
    from sandyard.store.connect import Store

LOCAL_STACK = "local"


@dataclass(frozen=True)
class DeployedStack:
    """A deployed stack: its Pulumi outputs, and an AWS session and a `Store` made from them."""

    name: str
    outputs: dict[str, Any]
    profile: str | None = None

    @cached_property
    def session(self) -> "boto3.Session":
        import boto3

        return boto3.Session(profile_name=self.profile, region_name=self.outputs["region"])

    @cached_property
    def store(self) -> "Store":
        from sandyard.store.connect import Store

        return Store(self.session, self.outputs["table"], self.outputs["bucket"])


def chosen_stack(name: str | None) -> str:
    """Return `name`, or else the stack that Pulumi has selected, or else the local one."""
    return name or selected_stack() or LOCAL_STACK


def local_cloud() -> "LocalCloud":
    if sys.platform != "linux":
        raise CliError(
            "the embedded cloud needs Linux: open the project in its dev container, name a --stack, "
            "or make one on AWS with `sandyard init`"
        )
    from sandyard.local.cloud import LocalCloud

    return LocalCloud()


def local_environment() -> dict[str, str]:
    """Return the variables that point Pulumi and AWS clients at the running embedded cloud."""
    cloud = local_cloud()
    if not cloud.status().running:
        raise CliError("the embedded cloud is not running: start it with `sandyard local up`, or name a --stack")
    return cloud.environment()


def open_stack(name: str | None, *, profile: str | None = None, backend: str | None = None) -> DeployedStack:
    """Return a deployed stack.

    The local stack is on the embedded cloud. Any other is found with this shell's Pulumi and AWS settings,
    unless it has an AWS `profile` or a Pulumi `backend` of its own.
    """
    name = chosen_stack(name)
    if name == LOCAL_STACK:
        os.environ.update(local_environment())
    outputs = read_outputs(name, _backend_environment(backend, profile) if backend else None)
    if "table" not in outputs:
        raise CliError(f"stack {name!r} is not deployed: run `pulumi up`")
    return DeployedStack(name, outputs, profile)


def _backend_environment(backend: str, profile: str | None) -> dict[str, str]:
    """Return the environment variables with which Pulumi uses this backend and AWS profile.

    With a profile, AWS access keys are left out, because they would take precedence over it.
    """
    environment = os.environ | {"PULUMI_BACKEND_URL": backend}
    if profile:
        keys = ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN")
        return {name: value for name, value in environment.items() if name not in keys} | {"AWS_PROFILE": profile}
    return environment


def read_outputs(name: str, environment: dict[str, str] | None = None) -> dict[str, Any]:
    command = [require_pulumi(), "stack", "output", "--json", "--non-interactive", f"--stack={name}"]
    result = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    if result.returncode != 0:
        raise CliError(f"cannot read the outputs of stack {name!r}: {result.stderr.strip()}")
    outputs: dict[str, Any] = json.loads(result.stdout)
    # A program in another language exports them all as one map.
    return outputs["sandyard"] if isinstance(outputs.get("sandyard"), dict) else outputs


def choose_team(store: "Store", team: str | None) -> str:
    """Return `team` if the stack has it. A stack's only team is the default."""
    teams = list(store.settings.current().teams)
    if team is None and len(teams) == 1:
        return teams[0]
    if team not in teams:
        problem = "choose a team with --team" if team is None else f"there is no team {team!r}"
        raise CliError(f"{problem}; the stack has: {', '.join(teams)}")
    return str(team)


def sdk_addresses(stack: DeployedStack) -> dict[str, str]:
    """Return the variables that point the SDKs at a stack. An empty value means that the variable is to be unset."""
    outputs = stack.outputs
    # With a domain and TLS, the SDK reaches each workspace by its own name, which signed URLs need.
    has_own_names = outputs["apiUrl"] == f"https://api.{outputs.get('domain')}"
    return {
        "E2B_API_URL": outputs["apiUrl"],
        "E2B_SANDBOX_URL": "" if has_own_names else outputs.get("sandboxUrl") or "",
        "E2B_DOMAIN": outputs.get("domain") or "",
        # Each release of Daytona's SDK reads another of these, and without it calls Daytona's own cloud.
        "DAYTONA_API_URL": outputs["apiUrl"] + API_PATH,
        "DAYTONA_V0_API_URL": outputs["apiUrl"] + API_PATH,
        "DAYTONA_V2_API_URL": outputs["apiUrl"] + NEWER_API_PATH,
    } | _local_trust(outputs["apiUrl"])


def _local_trust(api_url: str) -> dict[str, str]:
    """Return `SSL_CERT_FILE`, set to trust the embedded cloud, if that serves the API over TLS. Else return nothing."""
    if not api_url.startswith("https://127.0.0.1:"):
        return {}
    from sandyard.local.cloud import LocalCloud

    return {"SSL_CERT_FILE": str(LocalCloud().state.trust_bundle)}


def local_key(stack: DeployedStack, team: str | None) -> str:
    """Return a team's API key on the local stack. It is created on first use, and saved in the cloud's state."""
    from sandyard.local.cloud import LocalCloud

    store = stack.store
    team = choose_team(store, team or next(iter(store.settings.current().teams), None))
    saved = LocalCloud().state.root / f"api-key-{team}"
    if not (saved.exists() and store.api_keys.find(saved.read_text())):
        saved.touch(mode=0o600)
        saved.write_text(store.api_keys.create(team, "local", time.time()))
    return saved.read_text()
