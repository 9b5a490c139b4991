"""Previews a stack file against an empty embedded cloud, leaving the file and any running cloud as they are."""

import json
import os
import re
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path
from typing import Any

from sandyard.local.cloud import LocalCloud
from sandyard.local.environment import PROJECT, STACK
from sandyard.local.errors import CloudError
from sandyard.spec.errors import ConfigError, choices
from sandyard.spec.yaml_file import read_text
from tools.stand_ins import with_stand_ins


def run_preview(stack: str, stack_file: Path, scratch: Path) -> subprocess.CompletedProcess[str]:
    # Pulumi writes its own keys into the file that it is given, and the real stack's would need its passphrase.
    copy = scratch / stack_file.name
    text = re.sub(r"(?m)^(encryptionsalt|encryptedkey|secretsprovider):.*", "", read_text(stack_file))
    (scratch / "Pulumi.yaml").write_text(f"name: {PROJECT}\nruntime: python\n")
    cloud = LocalCloud(scratch / "cloud")

    def pulumi(*arguments: str | Path) -> subprocess.CompletedProcess[str]:
        environment = os.environ | cloud.environment() | {"PULUMI_STACK": stack}
        return subprocess.run(
            ["pulumi", "--non-interactive", *arguments], env=environment, capture_output=True, text=True
        )

    try:
        cloud.up(hosts=False)
        copy.write_text(with_stand_ins(text, cloud.client))
        if stack != STACK and (made := pulumi("stack", "init", stack, "--no-select", "--cwd", scratch)).returncode:
            return made
        return pulumi("preview", "--json", "--config-file", copy)
    finally:
        cloud.down()


def summary(preview: dict[str, Any]) -> str:
    kinds = Counter(step["newState"]["type"] for step in preview.get("steps", []) if "newState" in step)
    return "\n".join(f"{count:4}  {kind}" for kind, count in sorted(kinds.items()))


def main(stack: str) -> None:
    files = {
        file.name.removeprefix("Pulumi.").removesuffix(".yaml"): file for file in Path("stacks").glob("Pulumi.*.yaml")
    }
    if stack not in files:
        sys.exit(f"There is no stack {stack!r} in stacks/; {choices(stack, files)}")
    output = Path(f"build/preview-{stack}.json")
    output.unlink(missing_ok=True)
    print(f"==> Previewing {files[stack]}", flush=True)
    with tempfile.TemporaryDirectory(prefix="sandyard-preview-") as scratch:
        done = run_preview(stack, files[stack], Path(scratch))
    if not done.stdout.startswith("{"):
        sys.exit(done.stdout + done.stderr)
    output.parent.mkdir(exist_ok=True)
    output.write_text(done.stdout)
    preview = json.loads(done.stdout)
    for diagnostic in preview.get("diagnostics", []):
        print(diagnostic["message"].strip(), file=sys.stderr)
    if done.returncode:
        sys.exit(done.stderr or done.returncode)
    print(f"{summary(preview)}\nWrote {output}")


if __name__ == "__main__":
    try:
        main(" ".join(sys.argv[1:]))
    except (CloudError, ConfigError) as error:
        sys.exit(str(error))
