import hashlib
import re
import shutil
import subprocess
import zipfile
from pathlib import Path

import pytest
from pulumi.runtime.proto import provider_pb2 as pb

from tools.pulumi import assets
from tools.pulumi.aws_plugin import give_name, translate
from tools.pulumi.errors import RefusedError
from tools.pulumi.guard import refuse_real_aws
from tools.pulumi.sdk_types import SECRET_SIGNATURE, SIGNATURE_KEY, UNKNOWN
from tools.pulumi.shape import Shape

REPOSITORY = Path(__file__).parents[2]
LOCAL = {"AWS_ENDPOINT_URL": "http://127.0.0.1:5000"}


def hint(is_list=False, **fields):
    return {"is_list": is_list, "is_text": False, "fields": fields}


# The SDK has `name`, one `rule` with `ports`, and `later`; the bridge has `functionName`, and `rules` with `port`.
SHAPE = Shape(
    hints={"name": hint(), "rule": hint(ports=hint(is_list=True)), "later": hint()},
    properties={"functionName": {"type": "string"}, "rules": {"type": "array", "items": {"$ref": "#/types/Rule"}}},
    types={"Rule": {"properties": {"port": {"type": "array", "items": {"type": "number"}}}}},
    renames={"name": "functionName"},
)


def secret(value):
    return {SIGNATURE_KEY: SECRET_SIGNATURE, "value": value}


@pytest.mark.parametrize(
    ("in_sdk", "in_bridge"),
    [
        ({"name": "f", "rule": {"ports": [1, 2]}}, {"functionName": "f", "rules": [{"port": [1, 2]}]}),
        ({"rule": secret({"ports": [1]})}, {"rules": secret([{"port": [1]}])}),
        ({"rule": UNKNOWN, "__meta": "kept"}, {"rules": UNKNOWN, "__meta": "kept"}),
    ],
)
def test_values_translate_both_ways(in_sdk, in_bridge):
    assert SHAPE.to_bridge(in_sdk) == in_bridge
    assert SHAPE.to_sdk(in_bridge) == in_sdk


def test_a_field_that_the_provider_lacks_is_refused_not_dropped():
    with pytest.raises(RefusedError, match="'later'"):
        SHAPE.to_bridge({"later": 1})


def test_ignored_paths_and_diffs_are_translated():
    request = pb.DiffRequest(ignoreChanges=["name", "rule.ports[1]", "rule.ports[*]", 'tags["a.b"]'])
    translate(request, SHAPE.to_bridge, SHAPE.path_to_bridge)
    assert request.ignoreChanges == ["functionName", "rules[0].port[1]", "rules[0].port[*]", 'tags["a.b"]']

    replace = pb.PropertyDiff(kind=pb.PropertyDiff.UPDATE_REPLACE)
    response = pb.DiffResponse(replaces=["functionName"], diffs=["rules"], detailedDiff={"rules[0].port[1]": replace})
    translate(response, SHAPE.to_sdk, SHAPE.path_to_sdk)
    assert response == pb.DiffResponse(replaces=["name"], diffs=["rule"], detailedDiff={"rule.ports[1]": replace})


def test_a_generated_name_is_kept_until_replacement_and_never_overrides_the_users():
    def named(seed, olds=None, news=None):
        request = pb.CheckRequest(type="aws:s3/bucket:Bucket", name="Data", randomSeed=seed, olds=olds, news=news)
        give_name(request)
        return dict(request.news)

    first = named(b"1")
    assert first["bucket"].startswith("data-")
    assert named(b"2", olds=first) == first != named(b"2")
    assert named(b"1", news={"bucketPrefix": "p"}) == {"bucketPrefix": "p"}


def test_an_assets_file_follows_its_content(tmp_path, monkeypatch):
    monkeypatch.setenv("SANDYARD_LOCAL_DIR", str(tmp_path))
    (tmp_path / "folder").mkdir()
    (tmp_path / "folder/a").write_text("same")
    assert assets.file_for({"text": "same"}) == assets.file_for({"path": str(tmp_path / "folder/a")})
    assert assets.file_for({"text": "same"}) != assets.file_for({"text": "other"})
    archive = {"assets": {"b": {"text": "b"}, "lib": {"path": str(tmp_path / "folder")}}}
    with zipfile.ZipFile(assets.file_for(archive)) as zipped:
        assert {name: zipped.read(name) for name in zipped.namelist()} == {"b": b"b", "lib/a": b"same"}


@pytest.mark.parametrize(
    ("environment", "configured"),
    [
        ({}, []),
        ({"AWS_ENDPOINT_URL": "https://s3.example.test"}, []),
        ({"AWS_ENDPOINT_URL": "http://127.0.0.1@example.test"}, []),
        ({"AWS_ENDPOINT_URL": "http://127.0.0.1.example.test"}, []),
        (LOCAL | {"AWS_ENDPOINT_URL_S3": "http://192.0.2.1"}, []),
        (LOCAL | {"AWS_IGNORE_CONFIGURED_ENDPOINT_URLS": "TRUE"}, []),
        (LOCAL, ["https://ec2.example.test"]),
    ],
)
def test_anything_but_loopback_is_refused(environment, configured):
    refuse_real_aws(LOCAL, ["http://localhost:1", "http://[::1]:1"])
    with pytest.raises(RefusedError, match="official Pulumi"):
        refuse_real_aws(environment, configured)


@pytest.mark.parametrize("missing", ["go", "micromamba", "setpriv"])
def test_the_installer_names_a_missing_prerequisite(tmp_path, missing):
    shutil.copytree(REPOSITORY / "tools/pulumi", tmp_path / "tools/pulumi")
    programs = tmp_path / ".venv/bin"
    programs.mkdir(parents=True)
    for name in "awk bash cat cut dirname flock ls mkdir realpath rm sed sha256sum uname".split():  # noqa: SIM905
        (programs / name).symlink_to(shutil.which(name))
    # There is no curl, so nothing is downloaded.
    for name, script in {"python": "echo 7.0.0", "go": "true", "micromamba": "false", "setpriv": "false"}.items():
        if name != missing:
            (programs / name).write_text(f"#!/bin/sh\n{script}\n")
            (programs / name).chmod(0o755)
    result = subprocess.run(
        [tmp_path / "tools/pulumi/install"],
        env={"PATH": str(programs), "HOME": str(tmp_path)},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 1
    assert f"needs '{missing}'" in result.stderr


def test_the_fallback_gives_way_once_the_official_pulumi_is_installed(tmp_path):
    shutil.copytree(REPOSITORY / "tools/pulumi", tmp_path / "tools/pulumi")
    programs, official = tmp_path / ".venv/bin", tmp_path / ".pulumi/bin"

    def script(file, text):
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(f"#!/bin/sh\n{text}\n")
        file.chmod(0o755)

    def installed():
        variables = {"PATH": str(programs), "HOME": str(tmp_path)}
        subprocess.run([tmp_path / "tools/pulumi/install"], env=variables, check=True)
        return subprocess.check_output([programs / "pulumi"], env=variables, text=True).strip()

    script(programs / "python", "echo 7.0.0")
    script(programs / "setpriv", "")
    # There is no curl, so nothing is downloaded.
    for name in "bash cat chmod cut dirname flock ls mkdir mv realpath rm sed sha256sum timeout uname".split():  # noqa: SIM905
        (programs / name).symlink_to(shutil.which(name))
    cache = tmp_path / ".cache/sandyard/pulumi"
    for part, name in {"engine": "pulumi", "bridge": "pulumi-resource-terraform-provider"}.items():
        sources = b"".join(file.read_bytes() for file in sorted((tmp_path / "tools/pulumi" / part).glob("go.*")))
        script(cache / f"{part}-{hashlib.sha256(sources).hexdigest()[:12]}" / name, "echo fallback")
    version = re.search("PROVIDER_VERSION=(.*)", (tmp_path / "tools/pulumi/install").read_text())[1]
    script(cache / f"terraform-provider-aws-{version}", "")
    assert installed() == "fallback"
    script(official / "pulumi", "echo official")
    script(official / "pulumi-language-python-exec", "")
    assert installed() == "official"
