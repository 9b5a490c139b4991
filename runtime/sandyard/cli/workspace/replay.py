"""`sandyard replay`: runs `sandyard.replay` and prints its outcomes."""

import json
import sys
from collections import Counter
from itertools import takewhile
from typing import TYPE_CHECKING, Annotated, Any

import typer

from sandyard.cli.options import JsonOption, StackOption
from sandyard.cli.workspace.options import EnvOption, checked_id, parse_variables
from sandyard.client.errors import CliError
from sandyard.client.terminal import printable

if TYPE_CHECKING:
    from sandyard.client.stack import DeployedStack
    from sandyard.replay.recording import Recording
    from sandyard.replay.runner import Outcome

_SUMMARY_WIDTH = 100
_DIFFERS, _INCOMPLETE = 1, 3  # exit codes


def replay(
    workspace_id: Annotated[str, typer.Argument(metavar="ID", help="The workspace whose trace to repeat.")],
    until: Annotated[
        int | None, typer.Option(min=0, metavar="N", help="Stop after step N, and leave the workspace running.")
    ] = None,
    env: EnvOption = None,
    network: Annotated[
        bool, typer.Option("--network", help="Allow the original network access. Pushes and paid calls happen again.")
    ] = False,
    as_json: JsonOption = False,
    stack: StackOption = None,
) -> None:
    """Repeat a workspace's traced steps in a new workspace, and report the first that differs.

    A fork's parents are repeated first. The new workspace has no network unless you add --network. Exits 1 if a step
    differs, and 3 if some could not be repeated.
    """
    from sandyard.client import sdk
    from sandyard.replay import plan
    from sandyard.replay.recording import network_options
    from sandyard.replay.runner import Replay

    workspace_id, given = checked_id(workspace_id), parse_variables(env)
    recording = _load(stack, workspace_id)
    events, origin, notes, creates = recording.events, recording.origin, recording.notes, recording.creates
    steps = plan.find_steps(events)
    own = [step for step in steps if step.start.workspace == workspace_id]
    if until is not None and until > len(own):
        raise CliError(f"--until {until}: the trace has {len(own)} steps")
    left_out = set(own[until:] if until is not None else ())
    timeline = list(takewhile(lambda moment: moment[0] not in left_out, plan.timeline(events, steps)))
    variables = plan.workspace_variables(creates, steps, given)
    if ancestors := [event.workspace for event in creates[:-1]]:
        notes.append(f"it was forked, so the steps of {', then '.join(ancestors)} come first")
    notes += plan.caveats(events, given)
    if not network and any(event.kind == "egress" and event.fields.get("allowed") for event in events):
        notes.append("the run used the network, and this replay has none: --network sends its requests again")
    for note in notes:
        print(f"note: {printable(note)}", file=sys.stderr)

    options: dict[str, Any] = {"envs": variables[creates[0].workspace], "metadata": {"replay_of": workspace_id}}
    options |= network_options(creates[0].fields["network"]) if network else {"allow_internet_access": False}
    if size := creates[-1].fields.get("size"):
        options |= {"cpu_count": size["cpus"], "memory_mb": size["memory_mib"]}
    network_changes = plan.network_changes(events) if network else []
    outcomes = []
    with (
        sdk.sdk_errors_explained(),
        sdk.new_workspace(origin, keep=until is not None, **options) as box,
        sdk.keep_alive(box),
    ):
        for outcome in Replay(box, variables, given, network_changes).outcomes(timeline):
            outcomes.append(_describe(outcome))
            if not as_json:
                _print_step(outcomes[-1], workspace_id)
            if outcome.result == "differs" and until is None:
                break
    first = next((outcome for outcome in outcomes if outcome["result"] == "differs"), None)
    report = {"workspace": box.sandbox_id, "kept": until is not None, "origin": origin, "notes": notes}
    is_complete = recording.is_whole and not _has_gaps(outcomes)
    report |= {"complete": is_complete, "first_difference": first}
    report["steps"] = sorted(outcomes, key=lambda each: (list(variables).index(each["workspace"]), each["step"]))
    print(json.dumps(report, indent=2) if as_json else _verdict(outcomes, first, is_complete, workspace_id))
    raise typer.Exit(_DIFFERS if first else 0 if is_complete else _INCOMPLETE)


def _load(stack: str | None, workspace_id: str) -> "Recording":
    """Load a run, and see to it that the SDK has the address and a key."""
    from sandyard.client import sdk
    from sandyard.client.api import with_key_or_stack
    from sandyard.replay.recording import load_with_key, load_with_stack

    def with_stack(deployed: "DeployedStack") -> "Recording":
        recording = load_with_stack(deployed.store, workspace_id)
        sdk.point_sdk_at(deployed, recording.creates[0].fields["team"])
        return recording

    return with_key_or_stack(stack, lambda api: load_with_key(api, workspace_id), with_stack)


def _describe(outcome: "Outcome") -> dict[str, Any]:
    step = outcome.step
    described = {
        "workspace": step.start.workspace,
        "step": step.number,
        "kind": step.start.kind,
        "summary": step.summary,
    }
    return described | {"result": outcome.result, "detail": outcome.detail}


def _step_name(outcome: dict[str, Any], workspace_id: str) -> str:
    return (
        str(outcome["step"]) if outcome["workspace"] == workspace_id else f"{outcome['step']} of {outcome['workspace']}"
    )


def _print_step(outcome: dict[str, Any], workspace_id: str) -> None:
    lines = [f"{_step_name(outcome, workspace_id):>4}  {outcome['result']:<9}  {outcome['summary'][:_SUMMARY_WIDTH]}"]
    lines += [f"{'':17}{line}" for line in outcome["detail"].split("\n")] if outcome["detail"] else []
    print("\n".join(map(printable, lines)), flush=True)


def _has_gaps(outcomes: list[dict[str, Any]]) -> bool:
    """Return whether a step was skipped, or none could be compared. A server left running does not count."""
    results = {each["result"] for each in outcomes}
    return "skipped" in results or results == {"unchecked"}


def _verdict(outcomes: list[dict[str, Any]], first: dict[str, Any] | None, is_complete: bool, workspace_id: str) -> str:
    if first:
        return f"Step {_step_name(first, workspace_id)} is the first that differs."
    counts = ", ".join(f"{count} {result}" for result, count in Counter(each["result"] for each in outcomes).items())
    return f"{'No step differs' if is_complete else 'The replay is incomplete'}: {counts or 'none ran'}."
