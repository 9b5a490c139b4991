import json
import subprocess
import sys
from pathlib import Path

import httpx
import pytest
from e2b import CommandExitException, Sandbox

from tests.support.waiting import eventually


def test_a_failed_fork_is_found_read_and_replayed_with_a_key_alone(platform, tmp_path):
    def sandyard(*arguments):
        command, env = [Path(sys.executable).with_name("sandyard"), *arguments], platform.sdk_variables
        ran = subprocess.run(command, cwd=tmp_path, env=env | {"PATH": ""}, capture_output=True, text=True, check=False)
        assert ran.returncode == 0, ran.stdout + ran.stderr
        return ran.stdout

    variables, job = platform.sdk_variables, tmp_path.parent.name
    api = httpx.Client(base_url=variables["E2B_API_URL"], headers={"X-API-Key": variables["E2B_API_KEY"]}, timeout=60)
    with api, Sandbox.create(metadata={"job": job}) as parent:
        parent.files.write("before", "from the parent\n")
        (forked,) = api.post(f"/sandboxes/{parent.sandbox_id}/fork", json={"metadata": {"try": "1"}}).json()
        parent.files.remove("before")
        with Sandbox.connect(forked["sandbox"]["sandboxID"]) as fork, pytest.raises(CommandExitException):
            fork.commands.run("curl -s https://denied.demo.test/; seq 50000; cat before; exit 1")

        printed = sandyard("trace", fork.sandbox_id, "--follow", "--verify")
        assert "stdout| 50000\n      stdout| from the parent\n" in printed
        assert f"parent={parent.sandbox_id}" in printed
        denials = api.get(f"/sandboxes/{fork.sandbox_id}/denials").json()
        assert ("denied.demo.test", "unlisted") in {(denial["host"], denial["cause"]) for denial in denials}

    store = platform.store
    eventually(lambda: platform.tick() or not any(store.workspaces.ended_of_team("default")), interval=1)
    found = sandyard("runs", "-q", "-m", f"job={job}", "-m", "try=1", "--end-reason", "killed")
    assert found.split() == [fork.sandbox_id]
    steps = json.loads(sandyard("replay", fork.sandbox_id, "--json"))["steps"]
    assert [(step["workspace"], step["result"]) for step in steps] == [
        (parent.sandbox_id, "same"),
        (fork.sandbox_id, "same"),
    ]
    assert "current" in sandyard("image", "list")
    assert sandyard("image", "logs", "base") == platform.sandyard("image", "logs", "base", "--stack", "local").stdout
