import gzip
import hashlib
import io
import re
import shutil
import subprocess
import sys
import zipfile
import zlib
from concurrent.futures import ThreadPoolExecutor

import pytest
from uv import find_uv_bin

from sandyard.spec.host_recipe import HostRecipe, _gzip
from sandyard_aws.bundling.bundle import HOST, LAMBDA, LAMBDA_TARGET, Target, _zipped, build_bundle
from sandyard_aws.bundling.file_cache import cached
from sandyard_aws.bundling.sources import RUNTIME, bundle_sources

TARGETS = pytest.mark.parametrize("contents", [LAMBDA, HOST], ids=lambda contents: contents.name)


def sources(contents, root=RUNTIME):
    return bundle_sources(contents.entry_points, contents.copied, root)


@pytest.fixture
def runtime(tmp_path):
    shutil.copytree(RUNTIME / "sandyard", tmp_path / "sandyard", ignore=shutil.ignore_patterns("__pycache__"))
    return tmp_path


def edit(file, old, new):
    assert old in file.read_text()
    file.write_text(file.read_text().replace(old, new, 1))


def test_what_only_the_deployer_sees_and_its_line_ends_change_no_bundle(runtime):
    spec = runtime / "sandyard/spec"
    edit(spec / "stack/config.py", "The minimum number of hosts", "The least hosts")
    edit(spec / "image/image.schema.json", "debian-13, or", "debian-13 or")
    edit(
        spec / "egress/credentials.py", 'description="The user name to send."', '\n description="Whom"\n " to send.",\n'
    )
    edit(runtime / "sandyard/cli/main.py", "Agent workspaces", "Workspaces")
    for file in runtime.rglob("*.py"):
        file.write_text(file.read_text(), newline="\r\n")
    (runtime / "pydantic.py").write_text("")  # as in site-packages
    assert [sources(each, runtime) == sources(each) for each in (HOST, LAMBDA)] == [True, True]


def test_a_bundle_follows_imports_and_keeps_data_files_and_the_whole_guest(runtime):
    package = runtime / "sandyard"
    added = ["spec/runtime/late.py", "base_files/data/archive.gpg", "guest/services/by_name.py"]
    for name in [*added, "spec/unused.py", "cli/data.json"]:
        (package / name).parent.mkdir(exist_ok=True)
        (package / name).write_bytes(b"1\r\n")
    edit(package / "spec/runtime/trace.py", "        return math", "        from . import late\n        return math")
    edit(package / "spec/egress/credentials.py", "max_length=500", "max_length=501")
    before, after = sources(HOST), sources(HOST, runtime)
    assert after.keys() - before.keys() == {f"sandyard/{name}" for name in added}
    assert after["sandyard/base_files/data/archive.gpg"] == b"1\r\n"
    assert b"Field(min_length=1, max_length=501)" in after["sandyard/spec/egress/credentials.py"]
    assert not {"sandyard/spec/stack/config.py", "sandyard/scheduler/tick.py"} & after.keys()


def test_every_module_that_a_host_or_a_function_starts_is_in_its_bundle(prod):
    started = set(re.findall(r"-m (sandyard[\w.]*)", HostRecipe().setup_script()))
    code = "".join(content.decode() for name, content in sources(HOST).items() if name.endswith(".py"))
    started |= set(re.findall(r'python_command\(\s*"(sandyard[\w.]*)"', code))
    assert {"sandyard.gateway", "sandyard.host.snapshot_cache"} <= started
    runnable = {name.removesuffix(".py").removesuffix("/__main__").replace("/", ".") for name in sources(HOST)}
    assert started <= runnable
    handlers = {each["handler"].rpartition(".")[0] for each in prod.all("Function") if "s3Key" in each.inputs}
    assert handlers == set(LAMBDA.entry_points)


def test_no_input_to_pulumi_depends_on_the_deployers_zlib(monkeypatch):
    for name in ("compress", "compressobj"):
        monkeypatch.setattr(zlib, name, None)
    assert zipfile.ZipFile(io.BytesIO(_zipped({"a": b"a" * 100}))).read("a") == b"a" * 100
    assert HostRecipe().component_document()
    text = "".join(f"echo {number**3}\n" for number in range(2000))
    assert gzip.decompress(_gzip(text)).decode() == text
    assert hashlib.sha256(_gzip(text)).hexdigest()[:16] == "257c384643741131"  # another would roll every fleet


@TARGETS
def test_a_bundle_keeps_the_model_of_every_service_that_its_code_calls(contents):
    code = "".join(content.decode() for name, content in sources(contents).items() if name.endswith(".py"))
    called = set(re.findall(r'\.client\(\s*"([a-z0-9-]+)"', code))
    assert "dynamodb" in called
    # The store has a module for secrets, which no Lambda function uses, and one for uploads, which no host does.
    assert called - {"sts" if contents is HOST else "secretsmanager"} <= set(contents.services)


def test_the_cache_makes_a_file_once_for_racing_callers_and_keeps_no_half(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    writes = []
    with pytest.raises(ZeroDivisionError):
        cached("file", lambda file: file.write(b"half") / 0)
    with ThreadPoolExecutor(8) as pool:
        paths = list(pool.map(lambda _: cached("file", lambda file: writes.append(file.write(b"all"))), range(8)))
    assert {path.read_bytes() for path in paths} == {b"all"}
    assert writes == [3]


@pytest.mark.slow
def test_two_builds_give_the_same_bytes_with_the_targets_wheels_and_nothing_needless(tmp_path, monkeypatch):
    monkeypatch.setenv("UV_CACHE_DIR", subprocess.check_output([find_uv_bin(), "cache", "dir"], text=True).strip())
    bundles = []
    for cache in ("first", "second"):
        monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / cache))
        bundles.append(build_bundle(LAMBDA, LAMBDA_TARGET))
    assert bundles[0].path != bundles[1].path
    assert bundles[0].path.read_bytes() == bundles[1].path.read_bytes()
    entries = zipfile.ZipFile(bundles[0].path).infolist()
    names = [entry.filename for entry in entries]
    assert {(entry.date_time, entry.external_attr >> 16) for entry in entries} == {((1980, 1, 1, 0, 0, 0), 0o100644)}
    assert any(name.endswith("cpython-313-aarch64-linux-gnu.so") for name in names)
    assert not any(
        name.startswith(("pulumi", "moto", "sandyard/host", "sandyard/cli", "botocore/data/rds/")) for name in names
    )
    # The hash of what its makers' packages build to. See requirements/xterm.in.
    xterm = zipfile.ZipFile(bundles[0].path).read("sandyard/scheduler/routes/console/static/terminal/xterm.js")
    assert hashlib.sha256(xterm).hexdigest() == "cc19cbe38d4f79b91aefd6e63b75e39c31d0ef8b045dd7de21706fe5c95b5907"
    assert not any(name.startswith("nicegui") for name in names)
    assert bundles[0].path.stat().st_size < 50_000_000


@pytest.mark.slow
@TARGETS
def test_every_entry_point_and_module_imports_from_the_bundle_alone(contents, tmp_path):
    with zipfile.ZipFile(build_bundle(contents, Target.this_machine()).path) as archive:
        archive.extractall(tmp_path)
    files = [file.relative_to(tmp_path) for file in (tmp_path / "sandyard").rglob("[a-z]*.py")]
    modules = ", ".join([*contents.entry_points, *(".".join(file.with_suffix("").parts) for file in files)])
    script = f"import boto3, {modules}; print(len([boto3.client(name) for name in {contents.services}]))"
    done = subprocess.run([sys.executable, "-S", "-E", "-c", script], cwd=tmp_path, capture_output=True, text=True)
    assert done.stdout.strip() == str(len(contents.services)), done.stderr
