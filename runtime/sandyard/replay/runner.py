"""Repeats a trace's steps in a workspace."""

import time
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from typing import Literal, NamedTuple

from e2b import RateLimitException, Sandbox, SandboxException, SandboxNetworkUpdate, TimeoutException

from sandyard.client.remote_command import RemoteCommand
from sandyard.replay.command import RepeatedCommand
from sandyard.replay.plan import Step, content
from sandyard.spec.egress.restriction import NetworkRestriction
from sandyard.store.traces.events import COMMAND, Event
from sandyard.store.traces.masking import Secrets, secrets_in, tokens_as_secrets

# A gap between steps is repeated up to this length, since the run may have waited for a background server.
LONGEST_PAUSE_SECONDS = 5
EXTRA_TIMEOUT_SECONDS = 60


class Outcome(NamedTuple):
    """The result of repeating one step."""

    step: Step
    result: Literal["same", "differs", "skipped", "unchecked"]
    detail: str | None = None


class Replay:
    """Repeats steps in a workspace, in the trace's order.

    `variables` are those of each traced workspace, of which `box` has the first's. `given` are those from `--env`.
    """

    def __init__(
        self,
        box: Sandbox,
        variables: Mapping[str, Mapping[str, str]],
        given: Mapping[str, str],
        network_changes: Sequence[Event],
    ) -> None:
        self._box = box
        self._network_changes = deque(network_changes)
        self._given = given
        self._variables = variables
        self._env = next(iter(variables.values()))
        self._tokens = tokens_as_secrets(
            box.connection_config.sandbox_headers["X-Access-Token"], box.traffic_access_token
        )
        self._all_secrets: Secrets = {}
        self._commands: dict[Step, RepeatedCommand] = {}

    def outcomes(self, timeline: Sequence[tuple[Step, Event]]) -> Iterator[Outcome]:
        """Run the timeline, and yield each step's outcome as the step ends."""
        before = None
        for step, event in timeline:
            if before and event is not step.exit and any(each.is_running for each in self._commands.values()):
                time.sleep(min(max(event.time - before.time, 0), LONGEST_PAUSE_SECONDS))
            before = event
            self._change_network(until=event.time)
            if event is step.start:
                if outcome := self._begin(step):
                    yield outcome
            elif step in self._commands and event is step.exit:
                timeout = 3 * max(event.time - step.start.time, 0) + EXTRA_TIMEOUT_SECONDS
                command = self._commands.pop(step)
                if difference := command.difference(event.fields, timeout, self._all_secrets):
                    yield Outcome(step, "differs", difference)
                else:
                    unchecked = command.unchecked_output(event.fields)
                    yield Outcome(step, "unchecked" if unchecked else "same", unchecked)
            elif step in self._commands:
                self._commands[step].send_input(event)
        for step in self._commands:
            yield Outcome(step, "unchecked", "it had not ended by this point of the trace")

    def _change_network(self, until: float) -> None:
        while self._network_changes and self._network_changes[0].time <= until:
            recorded = NetworkRestriction.model_validate(self._network_changes.popleft().fields["network"])
            update = SandboxNetworkUpdate(
                deny_out=recorded.deny_out, allow_internet_access=recorded.allow_internet_access
            )
            if recorded.allow_out is not None:
                update["allow_out"] = recorded.allow_out
            self._box.update_network(update)

    def _begin(self, step: Step) -> Outcome | None:
        if skip_reason := step.skip_reason(self._given):
            return Outcome(step, "skipped", skip_reason)
        try:
            if step.start.kind == COMMAND:
                self._start_command(step)
                return None
            self._change_file(step.start)
        except SandboxException as error:
            if isinstance(error, (TimeoutException, RateLimitException)) or not self._box.is_running():
                raise
            return Outcome(step, "differs", f"it failed: {error}")
        return Outcome(step, "same")

    def _start_command(self, step: Step) -> None:
        fields = step.start.fields
        added = dict(self._variables[step.start.workspace].items() - self._env.items())  # by a create from a snapshot
        env = added | {name: self._given.get(name, value) for name, value in fields["env"].items()}
        options = {name: fields[name] for name in ("user", "cwd", "stdin", "terminal", "timeout")}
        command = RemoteCommand(self._box, fields["argv"], env=env, **options)
        plain = fields.get("plain_env", ())
        secrets = self._tokens | secrets_in(self._env, plain) | secrets_in(env, plain)
        self._all_secrets |= secrets
        self._commands[step] = RepeatedCommand(command, secrets, bool(fields["terminal"]))

    def _change_file(self, event: Event) -> None:
        files, path, user = self._box.files, event.fields["path"], event.fields["user"]
        match event.kind:
            case "file_write":
                files.write(path, content(event) or b"", user, use_octet_stream=True, metadata=event.fields["metadata"])
            case "make_dir":
                files.make_dir(path, user)
            case "move":
                files.rename(path, event.fields["destination"], user)
            case "remove":
                files.remove(path, user)
