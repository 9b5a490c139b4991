"""`sandyard egress`: explains the egress policy, and suggests additions to it."""

import json
import sys
from collections import Counter, defaultdict
from ipaddress import ip_address
from typing import TYPE_CHECKING, Annotated
from urllib.parse import urlsplit

import typer

from sandyard.cli.options import JsonOption, StackOption, TeamOption, duration_option
from sandyard.client.errors import CliError
from sandyard.client.stack import DeployedStack, choose_team, open_stack
from sandyard.client.terminal import print_table

if TYPE_CHECKING:
    from sandyard.spec.egress.names import Rule
    from sandyard.spec.egress.policy import EgressPolicy
    from sandyard.store.traces.denials import Denial

app = typer.Typer(help="Inspect which hosts workspaces may reach.", no_args_is_help=True)


@app.command()
def explain(
    target: Annotated[
        str, typer.Argument(metavar="HOST[:PORT]", help="The host or URL to check. The default port is 443.")
    ],
    team: TeamOption = None,
    as_json: JsonOption = False,
    stack: StackOption = None,
) -> None:
    """Show whether a team's workspaces may reach a host, with each layer's verdict and the rule behind it.

    With E2B_API_KEY and E2B_API_URL, it answers for the key's team. Exits 0 if the host is allowed, and 1 if it is
    denied.
    """
    from sandyard.client.api import Api, RefusedError, with_key_or_stack
    from sandyard.spec.egress import layers

    host, port = _host_and_port(target)

    def with_key(api: Api) -> layers.Explanation:
        found = layers.Explanation.model_validate(api.get("/egress/explain", host=host, port=port).json())
        if team not in (None, found.team):
            raise RefusedError(404, f"the key is team {found.team}'s, and cannot see team {team!r}")
        return found

    def with_stack(deployed: DeployedStack) -> layers.Explanation:
        return layers.explain(deployed.store.settings.current().egress, choose_team(deployed.store, team), host, port)

    found = with_key_or_stack(stack, with_key, with_stack)
    if as_json:
        print(json.dumps(found.model_dump(), indent=2))
    else:
        answer = "allowed" if found.allowed else "denied"
        print(f"{host}:{port} is {answer} for team {found.team} (policy {found.policy}).\n")
        rows = [
            [layer, "allow" if verdict.allowed else "deny", verdict.reason] if verdict else [layer, "off", ""]
            for layer, verdict in found.layers.items()
        ]
        print_table(["LAYER", "VERDICT", "WHY"], rows, if_empty="")
    raise typer.Exit(0 if found.allowed else 1)


def _host_and_port(target: str) -> tuple[str, int]:
    """Parse HOST, HOST:PORT or a URL. An IP address is accepted too, so that its denial can be explained."""
    from sandyard.spec.egress.names import HTTP_PORT, HTTPS_PORT, normal_name

    text = target.strip()
    if address := _as_address(text):  # IPv6 without brackets is no URL
        return address, HTTPS_PORT
    try:
        url = urlsplit(text if "://" in text else f"//{text}")
        if url.port == 0:
            raise ValueError("there is no port 0")
        host = url.hostname or ""
        port = url.port or {"http": HTTP_PORT, "ssh": 22}.get(url.scheme, HTTPS_PORT)
        return _as_address(host) or normal_name(host), port
    except ValueError as error:
        raise CliError(f"{target[:100]!r} is not HOST or HOST:PORT: {error}") from None


def _as_address(text: str) -> str | None:
    try:
        return str(ip_address(text))
    except ValueError:
        return None


@app.command()
def suggest(
    team: Annotated[str | None, typer.Option(help="Use only this team's denials.")] = None,
    since: Annotated[str, typer.Option(help="How far back to look, such as 30m or 7d.")] = "24h",
    stack: StackOption = None,
) -> None:
    """Print stack file lines that would allow the hosts that were recently denied.

    Code in workspaces chose these names, so review them before you add them.
    """
    from sandyard.store.traces.bucket import Traces

    seconds = duration_option("--since", since)
    store = open_stack(stack).store
    team = team and choose_team(store, team)
    policy = store.settings.current().egress
    denials = [denial for denial in Traces(store).recent_denials(seconds) if team in (None, denial.team)]
    if wanted := _still_missing(policy, denials):
        print(*_stack_file_lines(policy, wanted), sep="\n")
    else:
        print(f"Nothing that a grant would allow was denied in the last {since}.", file=sys.stderr)


def _still_missing(policy: "EgressPolicy", denials: list["Denial"]) -> dict[str, Counter["Rule"]]:
    """Count the denials by team and by the rule that would allow them.

    Hosts that have been granted since, or that no grant could allow, are left out.
    """
    from sandyard.spec.egress.decision import decide
    from sandyard.spec.egress.names import INTERNET, WEB_PORTS, Rule, normal_name
    from sandyard.spec.egress.policy import Grantee

    wanted: dict[str, Counter[Rule]] = defaultdict(Counter)
    # In report mode a lookup is followed by a connection, which knows the port too.
    connected = {(denial.team, denial.host) for denial in denials if denial.port}
    for denial in denials:
        if denial.team not in policy.teams or denial.host.endswith(".arpa"):
            continue
        if denial.host.lower().removesuffix(".") == INTERNET:  # as a rule, this name would allow every host
            continue
        if denial.port is None and (denial.team, denial.host) in connected:
            continue
        if decide(policy, Grantee("team", denial.team), denial.host, denial.port).cause == "unlisted":
            port = None if denial.port in WEB_PORTS else denial.port
            wanted[denial.team][Rule(normal_name(denial.host), port)] += denial.count
    return dict(sorted(wanted.items()))


def _stack_file_lines(policy: "EgressPolicy", wanted: dict[str, Counter["Rule"]]) -> list[str]:
    groups, teams = ["  sandyard:egress:", "    groups:"], ["  sandyard:teams:"]
    taken = {*policy.groups, *policy.credentials}
    for team, counts in wanted.items():
        names = (f"{team[:28]}-more{number or ''}" for number in range(len(taken) + 1))
        group = next(name for name in names if name not in taken)
        taken.add(group)
        groups.append(f"      {group}:")
        groups += [f'        - "{rule}"  # denials: {count}' for rule, count in counts.most_common()]
        teams += [f'    "{team}":', f"      access: {json.dumps([*policy.teams[team], group])}"]
    return ["# Merge into the stack file what these teams should reach, then run `pulumi up`.", *groups, *teams]
