"""A copy of the project, deployed by the real Pulumi engine to an embedded cloud of its own.

with LocalStack(tmp_path) as stack:
    stack.up()
    with stack.editing() as config:
        config["sandyard:images"]["base"]["warm"] = 3
    stack.up()

The cloud enforces IAM. Pulumi runs as the published deployer, and `sandyard` as the operator.
A refused call fails the test, unless `stack.iam.expect` has been told of it.
"""

import json
import os
import shutil
import subprocess
import sys
from contextlib import contextmanager, nullcontext
from pathlib import Path

import boto3
import yaml

from sandyard.base_files.filesystem import build_filesystem
from sandyard.local.cloud import LocalCloud
from sandyard.local.environment import ADMINISTRATOR
from sandyard.spec.image.loading import load_image
from tests.support.host.machine import CACHE_DIR, debian_mirror
from tools.iam.enforcement import DEPLOYER, OPERATOR, Enforcement

REPOSITORY = Path(__file__).parents[3]
BASE_IMAGE = "images/workspaces/base/image.yaml"
COMMAND_SECONDS = 600
CALLERS = {"pulumi": DEPLOYER, "sandyard": OPERATOR}


def session_for(cloud: LocalCloud, region="us-east-1"):
    """A boto3 session whose clients call `cloud`."""
    session = boto3.Session("local", "local", cloud.token, region_name=region)
    client, endpoint = session.client, cloud.status().endpoint
    session.client = lambda service_name, **options: client(service_name, **{**options, "endpoint_url": endpoint})
    return session


def logs_of(cloud: LocalCloud, lines=40) -> str:
    """The end of each of the cloud's logs."""
    tails = {path.name: path.read_text(errors="replace").splitlines()[-lines:] for path in cloud.state.logs.glob("*")}
    return "\n".join(f"----- {name}\n" + "\n".join(tail) for name, tail in sorted(tails.items()) if tail)


class LocalStack:
    """A project folder and its embedded cloud. As a context manager, it starts and stops the cloud."""

    def __init__(self, directory: Path, *, stack="local", hosts=True, quiet=False, enforce_iam=True):
        self.project = directory / "project"
        self.cloud = LocalCloud(directory / "cloud")
        self.name, self._hosts, self._quiet = stack, hosts, quiet
        self.iam, self._enforce_iam = Enforcement(self.cloud), enforce_iam
        if not self.project.exists():
            self._copy_project()

    def _copy_project(self):
        self.project.mkdir(parents=True)
        shutil.copy(REPOSITORY / "Pulumi.yaml", self.project)
        for folder in ("infra", "stacks", "images", "examples"):
            shutil.copytree(REPOSITORY / folder, self.project / folder, ignore=shutil.ignore_patterns("__pycache__"))
        shutil.copy(REPOSITORY / "tests/support/small_image.yaml", self.project / BASE_IMAGE)
        (self.project / ".venv").symlink_to(sys.prefix)

    def use_shipped_base(self):
        """Deploy the `base` that users get, in place of the small one. Its filesystem is built once, and cached."""
        shutil.copy(REPOSITORY / BASE_IMAGE, self.project / BASE_IMAGE)
        build_filesystem(load_image(REPOSITORY / BASE_IMAGE), CACHE_DIR, debian_mirror())

    def __enter__(self):
        subprocess.run([REPOSITORY / "tools/pulumi/install"], check=True)
        self.cloud.up(hosts=self._hosts, project=self.project)
        try:
            if self._enforce_iam:
                self.iam = Enforcement.start(self.cloud)
            if self.name != "local":
                self.pulumi("stack", "init", self.name, "--no-select")
        except BaseException:
            self.cloud.down()
            raise
        return self

    def __exit__(self, *failure):
        if not self._quiet:
            print(self.logs())  # pytest shows this only beside a failure
        try:
            self.iam.check()
        finally:
            self.cloud.down()

    def environment(self, caller=ADMINISTRATOR) -> dict[str, str]:
        return os.environ | self.cloud.environment(caller) | {"PULUMI_STACK": self.name}

    def run(self, *command, check=True, input=None) -> subprocess.CompletedProcess[str]:
        """Run `pulumi`, `sandyard` or anything else in the project, as after `sandyard env`."""
        result = subprocess.run(
            command,
            cwd=self.project,
            env=self.environment(CALLERS.get(Path(command[0]).name, ADMINISTRATOR)),
            input=input or "",
            capture_output=True,
            text=True,
            timeout=COMMAND_SECONDS,
        )
        self.iam.check()
        if check and result.returncode != 0:
            raise AssertionError(f"{command} failed:\n{result.stdout}\n{result.stderr}\n{self.logs()}")
        return result

    def pulumi(self, *arguments, check=True) -> subprocess.CompletedProcess[str]:
        with self.iam.destroying() if "destroy" in arguments else nullcontext():
            return self.run("pulumi", "--non-interactive", *arguments, check=check)

    def up(self) -> subprocess.CompletedProcess[str]:
        return self.pulumi("up", "--yes", "--skip-preview")

    def outputs(self) -> dict:
        return json.loads(self.pulumi("stack", "output", "--json").stdout)

    def client(self, service: str, region="us-east-1"):
        return session_for(self.cloud, region).client(service)

    @property
    def stack_file(self) -> Path:
        return self.project / "stacks" / f"Pulumi.{self.name}.yaml"

    @contextmanager
    def editing(self):
        """Yield the stack file's `config` mapping, and write it back afterwards."""
        document = yaml.safe_load(self.stack_file.read_text())
        yield document["config"]
        self.stack_file.write_text(yaml.safe_dump(document, sort_keys=False))

    def logs(self, lines=40) -> str:
        return logs_of(self.cloud, lines)

    def host_process(self, instance_id: str, name: str) -> int | None:
        """The id on this machine of a host's `host`, `gateway` or `egress` process."""
        return host_process(self.cloud, instance_id, name)


def host_process(cloud: LocalCloud, instance_id: str, name: str) -> int | None:
    """Return the id on this machine of a host's `host`, `gateway` or `egress` process: its first worker."""
    log = cloud.state.logs / f"{instance_id}-{name}.log"
    for process in Path("/proc").glob("[0-9]*"):
        try:
            runs_module = (process / "cmdline").read_bytes().endswith(f"\0sandyard.{name}\0".encode())
            if runs_module and (process / "fd/1").samefile(log) and os.getsid(int(process.name)) == int(process.name):
                return int(process.name)
        except OSError:
            continue
    return None
