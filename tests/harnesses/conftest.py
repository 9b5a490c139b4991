"""One local stack for all the harnesses, with a registry, and a way to run each in its own virtual environment."""

import json
import os
import subprocess
from contextlib import ExitStack
from pathlib import Path

import pytest

from tests.harnesses.stand_ins import docker_repository, refusing_proxy
from tests.support.oci.layers import PATH, alpine_layer, debian_layer
from tests.support.oci.registry import HOST, running_registry
from tests.support.stack.deployment import Deployment
from tests.support.stack.local_stack import REPOSITORY

ENVIRONMENTS = REPOSITORY / "build/harnesses"  # tools/install-harnesses makes them
NO_TELEMETRY = {
    "HARBOR_TELEMETRY": "off",
    "LITELLM_OFFLINE_MODE": "true",
    "LITELLM_LOCAL_MODEL_COST_MAP": "true",
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
    "HF_HUB_OFFLINE": "1",
}
# Prints the host and the version that inspect-sandboxes installs Docker from.
FIND_DOCKER_REPOSITORY = """
import inspect, re
from inspect_sandboxes.e2b import _dind_project as dind
print(re.search("https://([^/]+)/linux/ubuntu/gpg", inspect.getsource(dind))[1], dind.DOCKER_CE_VERSION)
"""


def configure(config, docker_host):
    """Add the registry, the stand-in for Docker's repository, and a team `solo` with a quota of one workspace."""
    config["sandyard:registry"] = {"short_names": HOST}
    config["sandyard:egress"]["groups"]["docker"] = [docker_host]
    config["sandyard:egress"]["private_hosts"][docker_host] = config["sandyard:egress"]["private_hosts"]["*.demo.test"]
    default = config["sandyard:teams"]["default"]
    default["access"].append("docker")
    config["sandyard:teams"]["solo"] = default | {"images": ["base"], "access": ["mirrors"], "quota": {"running": 1}}


@pytest.fixture(scope="package")
def deployment(tmp_path_factory):
    python = ENVIRONMENTS / "evals/bin/python"
    assert python.exists(), "run these tests with `make test-harnesses`"
    docker_host, docker_version = subprocess.check_output([python, "-c", FIND_DOCKER_REPOSITORY], text=True).split()
    kept = os.environ.get("SANDYARD_TEST_STACK")  # so that the next run need not deploy
    deployment = Deployment(Path(kept) if kept else tmp_path_factory.mktemp("harnesses"))
    with ExitStack() as held:
        if deployment.cloud.status().running:
            deployment.attach()
        else:
            deployment.__enter__()
            if not kept:
                held.push(deployment)
            deployment.use_shipped_base()
            with deployment.editing() as config:
                configure(config, docker_host)
            deployment.deploy(images=["base", "code-interpreter-v1"])
        registry = held.enter_context(running_registry())
        registry.push("library/ubuntu:24.04", [debian_layer()], Env=[PATH], Cmd=["/bin/bash"])
        registry.push("library/alpine:3", [alpine_layer()], Env=[PATH], Cmd=["/bin/sh"])
        held.enter_context(registry.on_local_stack(deployment.cloud))
        held.enter_context(docker_repository(deployment.cloud, docker_host, docker_version))
        yield deployment


@pytest.fixture
def platform(deployment, monkeypatch):
    """The local stack with the `base` that users get and the code interpreter, and the SDK pointed at it."""
    with deployment.used_by_sdk(monkeypatch):
        yield deployment


@pytest.fixture
def proxy():
    """The address of a proxy that passes nothing on, and fails the test if it is asked for anything."""
    with refusing_proxy() as (address, asked):
        yield address
    assert asked == []


@pytest.fixture
def run(platform, proxy, tmp_path):
    """A function that runs a harness's program with only the variables of `sandyard env`, and returns its last line.

    Whatever a harness would send beyond loopback goes to a proxy that passes nothing on, and fails the test.
    """

    def run(environment, program, *arguments, **variables):
        own = {"HOME": str(tmp_path), "PATH": os.environ["PATH"], "LANG": "C.UTF-8", "NO_PROXY": "127.0.0.1"}
        proxies = dict.fromkeys(["HTTP_PROXY", "HTTPS_PROXY"], proxy)
        done = subprocess.run(
            [ENVIRONMENTS / environment / "bin" / program, *arguments],
            cwd=tmp_path,
            env=own | proxies | NO_TELEMETRY | platform.sdk_variables | variables,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=900,
        )
        print(done.stdout)
        assert done.returncode == 0, done.stderr
        return done.stdout.splitlines()[-1]

    return run


@pytest.fixture
def run_program(run):
    """A function that runs a file of `programs`, and returns the JSON that it prints."""
    programs = Path(__file__).with_name("programs")
    return lambda environment, name, *arguments: json.loads(run(environment, "python", programs / name, *arguments))
