"""The steps of the smoke test. They use the stack as an agent would: through its ingress, with the unmodified SDK."""

import secrets
import shlex
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack
from urllib.parse import urlsplit

from e2b import CommandExitException, RateLimitException, Sandbox
from e2b.exceptions import ServiceBusyException

from sandyard.client.errors import CliError
from sandyard.client.sdk import SDK_ERRORS, new_workspace
from sandyard.client.terminal import printable
from sandyard.client.traces import assess_trace, read_with_stack
from sandyard.spec.egress.decision import decide
from sandyard.spec.egress.names import HTTP_PORT, HTTPS_PORT
from sandyard.spec.egress.policy import EgressPolicy, Grantee
from sandyard.spec.mirrors.config import check_url, endpoint_of
from sandyard.store.connect import Store
from sandyard.store.traces import events as trace_events
from sandyard.store.traces.archives import DamagedTraceError

UNLISTED_HOST = "sandyard-smoke.invalid"  # reserved, so it leads nowhere even in report mode
_RETRY_SECONDS = 5
_PROGRESS_SECONDS = 30
_SAVE_SECONDS = 300


class StepFailedError(Exception):
    """A step of the smoke test failed. The message says what went wrong and where to look."""


def allowed_url(policy: EgressPolicy, team: str, given: str | None, mirror: str | None = None) -> str | None:
    """Return a URL that the team may fetch: the one given, else its Debian mirror, else a host in its groups.

    It never picks a credential's host by itself, since that would use a real key.
    """
    grantee = Grantee("team", team)
    if given is None:
        rules = [grant.rule for grant in policy.grants(grantee) if not grant.is_credential]
        keyed = {grant.rule.pattern for grant in policy.grants(grantee) if grant.is_credential}
        if mirror and endpoint_of(mirror)[0] not in keyed and decide(policy, grantee, *endpoint_of(mirror)).allowed:
            return mirror  # it is known to answer on this scheme, which a bare host name is not
        names = (rule for rule in rules if "*" not in rule.pattern and rule.pattern not in keyed)
        schemes = {None: "https", HTTPS_PORT: "https", HTTP_PORT: "http"}
        return next((f"{schemes[rule.port]}://{rule.pattern}" for rule in names if rule.port in schemes), None)
    try:
        verdict = decide(policy, grantee, *endpoint_of(check_url(given)))
    except ValueError as error:
        raise CliError(f"--url: {error}") from None
    if not verdict.allowed:
        raise CliError(f"--url: {verdict.reason}")
    return given.strip()


def wait_for_workspace(create: Callable[[], Sandbox], seconds: int) -> Sandbox:
    """Retry `create` for up to `seconds`.

    A fleet with no hosts refuses for minutes, and each refused create keeps up the demand for a host.
    """
    began = time.monotonic()
    said, said_at = "", 0.0
    while True:
        try:
            return create()
        except (RateLimitException, ServiceBusyException) as error:
            why = str(error).split(" - ", 1)[-1]  # without the SDK's preface, which speaks of a rate limit
        waited = time.monotonic() - began
        _expect(not why.startswith("over quota"), why)
        _expect(waited + _RETRY_SECONDS <= seconds, f"{why}, after {waited:.0f} s; --wait allows longer")
        if why != said or waited - said_at >= _PROGRESS_SECONDS:
            print(f"waiting create: {printable(why)} ({waited:.0f} s)", file=sys.stderr)
            said, said_at = why, waited
        time.sleep(_RETRY_SECONDS)


def _expect(condition: object, otherwise: str) -> None:
    if not condition:
        raise StepFailedError(otherwise)


class SmokeTest:
    """Takes one workspace through create, a streamed command, egress, pause and resume, then checks its trace."""

    def __init__(self, store: Store, image: str, url: str | None, wait: int) -> None:
        self._store, self._image, self._url, self._wait = store, image, url, wait
        self._word = secrets.token_hex(8)
        self._cleanup = ExitStack()
        self._box: Sandbox

    def run(self) -> None:
        """Run the steps in order, printing a line for each. Raise `StepFailedError` at the first that fails."""
        with self._cleanup:
            self._step("create", self._create, "`sandyard status`; this machine must be in ingress.allow_from")
            self._step("stream", self._stream, "`sandyard hosts`, and any proxy that buffers replies to this machine")
            trace = f"`sandyard trace {self._box.sandbox_id}`"
            self._step("egress", self._egress, f"{trace} and `sandyard egress explain`; --url names another host")
            self._step("pause", self._pause, "`sandyard hosts`, and the team's quota.paused")
            self._step("trace", self._trace, f"{trace}, and the hosts' logs")

    def _step(self, name: str, perform: Callable[[], str], see: str) -> None:
        started = time.monotonic()
        try:
            found = perform()
        except (StepFailedError, CliError, DamagedTraceError, *SDK_ERRORS) as error:
            raise StepFailedError(f"failed  {name}: {str(error).strip()}\n        see {see}") from None
        print(f"ok      {name}: {found} ({time.monotonic() - started:.1f} s)", flush=True)

    def _create(self) -> str:
        """Create the workspace. Its timeout is not renewed, since a renewal would undo the pause step."""

        def create() -> Sandbox:
            return self._cleanup.enter_context(new_workspace(self._image, keep=False, retries=0))

        self._box = wait_for_workspace(create, self._wait)
        return f"workspace {self._box.sandbox_id}, from {self._image}"

    def _stream(self) -> str:
        """Check that output is streamed.

        The command cannot end until its first line is seen, so buffering times out.
        """
        command = self._box.commands.run('echo ready; read -r word; echo "$word"', background=True, stdin=True)
        answered = False

        def answer(_: str) -> None:
            nonlocal answered
            if not answered:
                answered = True
                self._box.commands.send_stdin(command.pid, f"{self._word}\n")

        output = command.wait(on_stdout=answer).stdout
        _expect(output.split()[-2:] == ["ready", self._word], f"the command printed {output[:200]!r}")
        return "output arrived while the command ran, and input reached it"

    def _fetch(self, url: str) -> str:
        """Fetch a URL from the workspace. Return the HTTP status, or curl's error if there was no reply."""
        try:
            curl = self._box.commands.run(f"curl -sS -m 30 -o /dev/null -w '%{{http_code}}' {shlex.quote(url)}")
            return str(curl.stdout)
        except CommandExitException as error:
            _expect(error.exit_code != 127, f"image {self._image} has no curl; name another with --image")
            return str(error.stderr).strip()

    def _egress(self) -> str:
        _expect(not self._fetch(f"https://{UNLISTED_HOST}").isdigit(), f"{UNLISTED_HOST} answered")
        if self._url is None:
            return "an unlisted host is out of reach; the team's groups have no web host to try"
        status = self._fetch(self._url)
        # The proxy answers 502 when a host is allowed but it cannot connect.
        _expect(status.isdigit() and status != "502", f"{self._url} gave {status}")
        return f"an unlisted host is out of reach, and {self._url} gave {status}"

    def _pause(self) -> str:
        box, path = self._box, f"smoke-{self._word}"
        box.files.write(path, self._word)
        box.pause()
        deadline = time.monotonic() + _SAVE_SECONDS
        # A resume on the same host would work without S3, and so prove less.
        while not ((record := self._store.workspaces.get(box.sandbox_id)) and record.is_released):
            _expect(time.monotonic() < deadline, f"its checkpoint was not in S3 after {_SAVE_SECONDS} s")
            time.sleep(0.5)
        _expect(box.connect().files.read(path) == self._word, "a file had changed after the resume")
        return "saved to S3, and resumed with its files"

    def _trace(self) -> str:
        workspace_id = self._box.sandbox_id
        self._cleanup.close()
        lines, record = read_with_stack(self._store, workspace_id)
        is_intact, summary = assess_trace(trace_events.verify(workspace_id, lines), record)
        _expect(is_intact, summary)
        events = list(filter(None, map(trace_events.parse, lines)))
        missing = {"create", "command", "file_write", "pause", "resume", "end"} - {event.kind for event in events}
        _expect(not missing, f"it has no event of kind {', '.join(sorted(missing))}")
        last = {event.fields.get("host"): event.fields for event in events if event.kind == "egress"}
        _expect(last.get(UNLISTED_HOST, {}).get("allowed") is False, f"it has no denial of {UNLISTED_HOST}")
        if self._url:
            decision = last.get(urlsplit(self._url).hostname, {})
            _expect(decision.get("allowed"), f"the proxy did not pass {self._url}: {decision.get('reason')}")
        return f"{len(events)} events, complete and unedited"
