"""The local stack, deployed and used as the README says."""

import json
import shlex
from contextlib import contextmanager

from e2b import CommandHandle, Sandbox

from sandyard.store.connect import Store
from sandyard.store.secrets import Secrets
from tests.support.stack.local_stack import REPOSITORY, LocalStack, session_for


class Deployment(LocalStack):
    """A local stack with what end-to-end tests need: its outputs, its hosts and the SDK's settings."""

    def deploy(self, images=("base",)):
        """Deploy the stack. Other images are taken out of the stack file, since building one takes minutes."""
        with self.editing() as config:
            config["sandyard:images"] = {name: config["sandyard:images"][name] for name in images}
            config["sandyard:teams"]["default"]["images"] = list(images)
        self.up()
        self.attach()

    def attach(self):
        """Connect to a stack that is deployed already."""
        self.stack_outputs = self.outputs()
        self.store = Store(session_for(self.cloud), self.stack_outputs["table"], self.stack_outputs["bucket"])
        self.sandyard("status", "--wait", "--timeout", "500")
        exports = (shlex.split(line)[1].split("=", 1) for line in self.sandyard("env").stdout.splitlines())
        self.sdk_variables = {name: value for name, value in exports if name.startswith(("E2B_", "DAYTONA_"))}

    def sandyard(self, *arguments, **options):
        return self.run("sandyard", *arguments, **options)

    def run_example(self, name):
        """Run an example, and return what it prints."""
        return self.run("bash", "-c", 'eval "$(sandyard env)" && python "$0"', REPOSITORY / "examples" / name).stdout

    def status(self, *options):
        return json.loads(self.sandyard("status", "--json", *options).stdout)

    def hosts(self):
        """The hosts' records, without those of hosts that are gone, which stay in the table for a while."""
        return [host for host in self.store.hosts.all() if host.lost_at is None]

    def set_secret(self, name, value):
        Secrets(session_for(self.cloud)).put(name, value)

    def tick(self):
        """Run a tick now, rather than wait up to a minute for the schedule."""
        reply = self.client("lambda").invoke(FunctionName=self.stack_outputs["tickFunction"])
        assert "FunctionError" not in reply, reply["Payload"].read()

    @contextmanager
    def used_by_sdk(self, monkeypatch):
        for name, value in self.sdk_variables.items():
            monkeypatch.setenv(name, value)
        yield
        print(self.logs())
        self.iam.check()


def output(box: Sandbox, command: str, **options) -> str:
    return box.commands.run(command, **options).stdout.strip()


def wait_until_it_says(command: CommandHandle, words: str) -> None:
    """Wait until the output contains the words, which may span several chunks."""
    said = ""
    for stdout, _, _ in command:
        said += stdout or ""
        if words in said:
            return
    raise AssertionError(f"the command ended without saying {words!r}: {said!r}")
