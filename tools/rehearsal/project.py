"""A new project with the shipped dev stack, and the commands that a user runs in it, against an embedded cloud.

The cloud enforces IAM: Pulumi runs as the published deployer, and `sandyard` as the operator.
"""

import os
import shutil
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from sandyard.local.cloud import LocalCloud
from tools.emulated_host.disks import CHECKOUT
from tools.iam.enforcement import DEPLOYER, OPERATOR, Enforcement

STACK, REGION = "dev", "us-east-1"


class RehearsalError(Exception):
    """A step of the rehearsal failed. The message says which, and why."""


class Project:
    """A user's project folder, and the embedded cloud that it deploys to."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.root = folder / "project"
        self.cloud = LocalCloud(folder / "cloud")

    def deploy(self, mirror: str, firecracker_sha256: str | None) -> None:
        """Run `sandyard init` and `pulumi up`. The emulated machine is Debian, so that is its "Ubuntu" mirror too."""
        mirrors = ["--debian", mirror, "--ubuntu", mirror]
        self.run("sandyard", "init", "--stack", STACK, *mirrors, "--allow-from", "127.0.0.0/8", "--yes")
        if firecracker_sha256:
            self.run("pulumi", "config", "set", "--path", "sandyard:fleet.firecracker_sha256", firecracker_sha256)
        self.run("pulumi", "up", "--yes", "--skip-preview", "--non-interactive", "--suppress-progress")

    def run(self, *command: str) -> None:
        """Run a command in the project, printing it and its output."""
        print(f"\n==> {' '.join(command)}", flush=True)
        if status := self.start(*command).wait():
            raise RehearsalError(f"`{' '.join(command)}` ended with status {status}")

    def output(self, *command: str) -> str:
        return self.start(*command, stdout=subprocess.PIPE).communicate()[0]

    def start(self, *command: str, stdout: int | None = None) -> subprocess.Popen[str]:
        environment = os.environ | self.cloud.environment(DEPLOYER if command[0] == "pulumi" else OPERATOR)
        del environment["PULUMI_STACK"]  # `sandyard init` selects the stack
        return subprocess.Popen(
            command, cwd=self.root, env=environment, stdin=subprocess.DEVNULL, stdout=stdout, text=True
        )

    def client(self, service: Any) -> Any:
        return self.cloud.client(service, REGION)


@contextmanager
def new_project(folder: Path) -> Iterator[Project]:
    project = Project(folder)
    sources = {name: name for name in ("Pulumi.yaml", "infra/__main__.py", f"stacks/Pulumi.{STACK}.yaml")}
    sources["images/workspaces/base/image.yaml"] = "tools/rehearsal/image.yaml"
    for name, source in sources.items():
        (project.root / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(CHECKOUT / source, project.root / name)
    (project.root / ".venv").symlink_to(sys.prefix)
    project.cloud.up(project=project.root)
    try:
        iam = Enforcement.start(project.cloud)
        try:
            yield project
        finally:
            iam.check()
    finally:
        project.cloud.down()
