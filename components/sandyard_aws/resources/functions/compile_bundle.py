"""Copies the functions' zip with bytecode added, which halves their import time. It is invoked by `pulumi up`.

Only the Python of Lambda's own runtime can write that runtime's bytecode, and the deployer may have any other.
"""

import io
import py_compile
import tempfile
import time
import zipfile
from importlib.util import cache_from_source
from pathlib import Path
from typing import Any

RETRY_SECONDS = 5
ATTEMPTS = 12
TASK_ROOT = "/var/task"


def handler(event: dict[str, Any], _context: object) -> dict[str, None]:
    if event["tf"]["action"] == "delete":  # the copy stays, since an invocation that replaces this one may need it
        return {}
    import boto3

    s3 = boto3.client("s3")
    for attempt in range(1, ATTEMPTS + 1):
        try:
            write_copy(s3, event)
            break
        except s3.exceptions.ClientError as error:
            # The function's policy was made a moment ago, and IAM takes some seconds to apply it everywhere.
            if error.response["ResponseMetadata"]["HTTPStatusCode"] != 403 or attempt == ATTEMPTS:
                raise
            time.sleep(RETRY_SECONDS)
    return {}


def write_copy(s3: Any, event: dict[str, Any]) -> None:
    """Write the copy, and delete any that it replaces. Lambda keeps its own copy of a function's code."""
    source = s3.get_object(Bucket=event["bucket"], Key=event["source"])["Body"].read()
    encryption = {"ServerSideEncryption": "aws:kms", "SSEKMSKeyId": event["kmsKey"]} if event["kmsKey"] else {}
    s3.put_object(Bucket=event["bucket"], Key=event["target"], Body=with_bytecode(source), **encryption)
    earlier = event["tf"].get("prev_input")
    if earlier and earlier["bucket"] == event["bucket"] and earlier["target"] != event["target"]:
        s3.delete_object(Bucket=event["bucket"], Key=earlier["target"])


def with_bytecode(bundle: bytes) -> bytes:
    """Return a zip with each module's bytecode added. It is never checked against the source, which cannot change."""
    content = io.BytesIO(bundle)
    with zipfile.ZipFile(content, "a") as archive, tempfile.TemporaryDirectory() as folder:
        source, compiled = Path(folder, "module.py"), Path(folder, "module.pyc")
        for module in [entry for entry in archive.infolist() if entry.filename.endswith(".py")]:
            source.write_bytes(archive.read(module))
            mode = py_compile.PycInvalidationMode.UNCHECKED_HASH
            name = f"{TASK_ROOT}/{module.filename}"
            # One that does not compile is left for its import to report, if anything imports it.
            if py_compile.compile(str(source), str(compiled), name, invalidation_mode=mode, quiet=2):
                entry = zipfile.ZipInfo(cache_from_source(module.filename), module.date_time)
                entry.external_attr = module.external_attr
                archive.writestr(entry, compiled.read_bytes())
    return content.getvalue()
