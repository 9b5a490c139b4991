"""Builds under the firecracker driver. They are small, and need no network, as an emulated host has none."""

import os
from pathlib import Path

import pytest

from sandyard.base_files.agent_drive import AGENT_COMMAND
from sandyard.base_files.filesystem import BOOTSTRAP
from sandyard.host.images.fetcher import memory_id
from sandyard.spec.image.model import ImageSpec
from sandyard.spec.image.recipe import Copy, Env, Recipe, Run, Workdir
from sandyard.spec.yaml_file import load_yaml
from tests.support import firecracker_stand_in
from tests.support.host.driver_rig import IMAGE
from tests.support.host.image_lab import RemoteImages
from tests.support.host.machine import base_image, isolated_host
from tests.support.oci.layers import tar_of


@pytest.mark.firecracker
def test_a_version_is_restored_with_its_service_already_running():
    spec = base_image(
        resources=IMAGE.resources,
        services={"clock": "echo $$ >>starts; exec sleep 99999"},
        seed=[{"from": "rows", "run": "cat >rows"}],
        ready=[{"run": "test -s starts", "timeout": "10m"}],
        verify=["grep two rows; echo spoilt >rows"],
    )
    with isolated_host(firecracker_dir=Path(os.environ["FIRECRACKER_DIR"])) as host:
        images = RemoteImages(host, "firecracker")
        built = images.build("app", "1", spec, files={"rows": b"one\ntwo\n"})
        assert built.error is None
        assert built.log[-1] == "two"
        assert images.start("one", "app", "1", spec), "its memory was not restored"
        # Started once in the build and once for the memory snapshot, and never since.
        said = host.shell("one", "cat rows; wc -l <starts; cat /proc/$(tail -1 starts)/comm").stdout
        assert said == b"one\ntwo\n2\nsleep\n"


@pytest.mark.firecracker
@pytest.mark.timeout(3600)
def test_a_version_is_restored_with_its_compose_services_already_running():
    spec = load_yaml(Path(__file__).with_name("compose_image.yaml"), ImageSpec)
    with isolated_host(firecracker_dir=Path(os.environ["FIRECRACKER_DIR"])) as host:
        images = RemoteImages(host, "firecracker")
        assert images.build("app", "1", spec).error is None
        assert images.start("one", "app", "1", spec), "its memory was not restored"
        said = host.shell("one", "curl -sS localhost:8000; docker ps --format '{{.Image}} {{.State}}'").stdout
        assert said == b"served\nsite running\n"


def start_a_template(host):
    """Build a template, and start the workspace `one` from its memory."""
    images = RemoteImages(host, "firecracker")
    images.call("put", "uploads/greet", tar_of({"greet": b'#!/bin/sh\necho "$GREETING"\n'}))
    steps = [
        Workdir(path="/srv/app"),
        Env(values={"GREETING": "hello"}),
        Copy(source="greet", destination=".", upload="uploads/greet"),
        Run(command="./greet >said"),
    ]
    spec = ImageSpec(
        user="root",
        packages=BOOTSTRAP.packages,
        resources=IMAGE.resources,
        start="echo $$ >>starts; exec sleep 99999",
        ready=[{"run": "test -s starts", "timeout": "10m"}],
    )
    built = images.build("app", "1", spec, team="red", recipe=Recipe(steps=steps))
    assert built.error is None
    assert images.start("one", "app", "1", built.manifest.spec), "its memory was not restored"


@pytest.mark.firecracker
def test_a_template_is_built_and_restored_with_its_start_command_running():
    with isolated_host(firecracker_dir=Path(os.environ["FIRECRACKER_DIR"])) as host:
        start_a_template(host)
        said = host.shell("one", "cat said; pwd; wc -l <starts; cat /proc/$(cat starts)/comm").stdout
        assert said == b"hello\n/srv/app\n1\nsleep\n"


@pytest.mark.slow
def test_memory_is_saved_once_and_then_fetched(tmp_path):
    spec = base_image(resources=IMAGE.resources, seed=["echo seeded >rows"], verify=["cat rows"])
    with isolated_host(firecracker_dir=firecracker_stand_in.install(tmp_path, AGENT_COMMAND)) as host:
        images = RemoteImages(host, "firecracker")
        built = images.build("app", "1", spec)
        assert (built.error, built.log[-1]) == (None, "seeded")
        memory = memory_id("images/app/1", images.call("driver.fingerprint"))
        assert images.call("cache.has", memory)
        assert images.call("cache.pending") == []
        assert images.call("driver.workspaces") == set()

        # As on a new host of the same kind, which must not boot the version again.
        for snapshot_id in (memory, "images/app/1"):
            images.call("cache.discard", snapshot_id)
        assert images.start("one", "app", "1", spec)
        assert not images.call("cache.has", "images/app/1")
        assert not images.call("starter.start", "two", spec, memory, memory=False)
        assert [host.shell(box, "cat rows").stdout for box in ("one", "two")] == [b"seeded\n"] * 2


@pytest.mark.slow
def test_a_templates_start_command_runs_only_once(tmp_path):
    with isolated_host(firecracker_dir=firecracker_stand_in.install(tmp_path, AGENT_COMMAND)) as host:
        start_a_template(host)
        assert host.shell("one", "cat said; wc -l <starts").stdout == b"hello\n1\n"
