import io
import json
import subprocess
import sys
import zipfile

from sandyard_aws.bundling.bundle import _zipped
from sandyard_aws.resources.functions.compile_bundle import with_bytecode, write_copy

BUNDLE = _zipped({"package/__init__.py": b"print('compiled')", "broken.py": b"print 1", "data.json": b"{}"})


def test_python_runs_the_added_bytecode_without_reading_the_source(tmp_path):
    with zipfile.ZipFile(io.BytesIO(with_bytecode(BUNDLE))) as archive:
        archive.extractall(tmp_path)
    assert (tmp_path / "broken.py").exists()
    (tmp_path / "package/__init__.py").write_text("print('source')")
    assert subprocess.check_output([sys.executable, "-c", "import package"], cwd=tmp_path) == b"compiled\n"


def test_each_copy_replaces_the_last(store):
    def keys_after(action, event, **more):
        write_copy(store.s3, event | {"tf": {"action": action, **more}})
        return [each["Key"] for each in store.s3.list_objects_v2(Bucket=store.bucket, Prefix="bundles/")["Contents"]]

    store.s3.put_object(Bucket=store.bucket, Key="bundles/source", Body=BUNDLE)
    first = {"bucket": store.bucket, "source": "bundles/source", "target": "bundles/1", "kmsKey": None}
    second = first | {"target": "bundles/2"}
    assert keys_after("create", first, prev_input=None) == ["bundles/1", "bundles/source"]
    assert keys_after("update", second, prev_input=first) == ["bundles/2", "bundles/source"]
    assert keys_after("update", second, prev_input=second) == ["bundles/2", "bundles/source"]


def test_the_functions_are_made_from_the_copy_that_their_own_python_compiles(prod):
    event = json.loads(prod.one("Invocation", "sandyard-compile")["input"])
    assert event["source"] == prod.one("BucketObjectv2", "sandyard-lambda-bundle")["key"]
    made = {(each["s3Key"], each["runtime"]) for each in prod.all("Function") if "s3Key" in each.inputs}
    assert made == {(event["target"], prod.one("Function", "sandyard-compile")["runtime"])}
