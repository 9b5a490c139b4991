"""One deployed local stack for all the benchmarks of a run, with the SDK pointed at it."""

import atexit
import os
import tempfile
from contextlib import ExitStack
from functools import cache
from pathlib import Path
from typing import Any

import yaml
from e2b import Sandbox

from tests.support.stack.deployment import Deployment


@cache
def deployed_stack() -> Any:
    held = ExitStack()
    folder = held.enter_context(tempfile.TemporaryDirectory())
    # After the folder's own clean-up, so that it runs before it: the cloud cannot be stopped without its files.
    atexit.register(held.close)
    stack = held.enter_context(Deployment(Path(folder), quiet=True, enforce_iam=False))
    stack.deploy()
    os.environ.update(stack.sdk_variables)
    return stack


def add_image(name: str, pool: int, **changes: object) -> None:
    """Add a copy of the base image with those keys changed, and wait until its pool is full."""
    declare_image(name, pool, **changes)
    deployed_stack().up()
    deployed_stack().sandyard("status", "--wait", "--timeout", "500")


def declare_image(name: str, pool: int, **changes: object) -> None:
    """Put such a copy in the stack file, for the next `add_image` to deploy along with its own."""
    stack, path = deployed_stack(), f"images/workspaces/{name}"
    base = yaml.safe_load((stack.project / "images/workspaces/base/image.yaml").read_text())
    (stack.project / path).mkdir()
    (stack.project / path / "image.yaml").write_text(yaml.safe_dump(base | changes))
    with stack.editing() as config:
        config["sandyard:images"][name] = {"path": path, "warm": {"min": pool, "max": pool}, "rebuild": "never"}
        config["sandyard:teams"]["default"]["images"].append(name)


@cache
def root_filesystem() -> Path:
    """Export the base image's files as a tar archive, so that Docker can start the same ones."""
    archive = Path(deployed_stack().project, "root.tar")
    with Sandbox.create("base") as box, archive.open("wb") as file:
        box.commands.run("tar -C / --one-file-system --exclude=./root.tar -cf /root.tar .", user="root", timeout=300)
        with box.files.read("/root.tar", format="stream", user="root") as chunks:
            file.writelines(chunks)
    return archive
