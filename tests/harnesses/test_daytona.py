"""Daytona's other SDKs, and the harnesses that speak its protocol, in a namespace with no route out."""

import json
import shutil
from pathlib import Path

import pytest

from tests.harnesses.conftest import ENVIRONMENTS
from tests.support.no_route_out import no_route_out

pytestmark = [pytest.mark.harnesses, pytest.mark.usefixtures("isolated")]

HERE = Path(__file__).parent
AWKWARD = """it's "a" $b (é) 名前"""


@pytest.fixture
def isolated(platform, proxy):
    aws = platform.cloud.environment()["AWS_ENDPOINT_URL"]
    with no_route_out(platform.stack_outputs["apiUrl"], aws, proxy) as namespace, namespace.entered():
        yield


def test_the_common_calls_through_the_typescript_sdk(run, platform):
    program = HERE / "programs/daytona_calls.mjs"
    trust = {"NODE_EXTRA_CA_CERTS": str(platform.cloud.state.ca_certificate)}
    assert json.loads(run("typescript", shutil.which("node"), program, ENVIRONMENTS / "typescript", **trust)) == {
        "exec": [3, f"{AWKWARD} b\n/usr\n"],
        "code": "42\n",
        "followed": ["yes /usr\n", "é\n"],
        "logs": "yes /usr\n",
        "terminal": [7, True],
        "file": AWKWARD,
        "listed": [".git", AWKWARD],
        "staged": [[AWKWARD, "Added"]],
        "preview": "3000-ID.sandyard.localhost",
        "states": ["stopped", "started"],
        "errors": ["DaytonaFileNotFoundError", "DaytonaProcessExecutionTimeoutError", "DaytonaNotFoundError"],
        "image": "built in",
        "found": [{"file": "/srv/page", "line": 1, "content": "built in"}],
    }


def test_the_newer_api_is_refused_in_words_that_its_sdk_shows(run_program):
    seen = run_program("daytona-2", "daytona_2.py")
    assert "sandyard speaks the API of Daytona's SDK 0.x" in seen["v2"]
    assert seen["v0"] == "hello\n"


def test_swe_rex_runs_a_shell_session_once_its_start_is_mended(run_program):
    seen = run_program("swe-rex", "swe_rex_shell.py")
    assert (seen["output"], seen["left"]) == ("名前 é /usr", 0)
    assert seen["faults"] == ["Failed to start SWE Rex server", "host: Input should be a valid string"]


def test_harbor_builds_a_tasks_dockerfile_and_solves_it(run, platform, tmp_path):
    # The SDK hides all that is in os.environ from its S3 client.
    trusted = str(platform.cloud.state.trust_bundle)
    (tmp_path / "sitecustomize.py").write_text(f"import os; os.putenv('SSL_CERT_FILE', {trusted!r})")
    task = ["--path", HERE / "tasks/harbor", "--env", "daytona", "--agent", "oracle"]
    run("evals", "harbor", "run", *task, PYTHONPATH=str(tmp_path))
    [trial] = [json.loads(path.read_text()) for path in tmp_path.glob("jobs/*/*/result.json")]
    assert (trial["exception_info"], trial["verifier_result"]["rewards"]["reward"]) == (None, 1)
