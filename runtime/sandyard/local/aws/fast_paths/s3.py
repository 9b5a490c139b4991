"""S3's GetObject and PutObject. moto would read a whole object for each range of it."""

import re
import uuid
from typing import Any

from moto.s3.models import FakeKey, s3_backends
from moto.s3.utils import metadata_from_headers
from werkzeug import Request, Response

from sandyard.local.aws.wire import ACCOUNT_ID, body_of

_PATH = re.compile(r"/(?P<bucket>[a-z0-9-]+)/(?P<key>[\w-][\w.-]*(/[\w-][\w.-]*)*)", re.ASCII)
_RANGE = re.compile(r"bytes=([0-9]{1,18})-([0-9]{1,18})")
_HOST = re.compile(r"(localhost|[0-9.]+)(:[0-9]+)?")
# The headers that each fast path knows, as WSGI names them.
_EVERY_CALL = """
    HOST ACCEPT_ENCODING USER_AGENT AUTHORIZATION X_AMZ_DATE X_AMZ_SECURITY_TOKEN X_AMZ_CONTENT_SHA256
    AMZ_SDK_INVOCATION_ID AMZ_SDK_REQUEST IF_NONE_MATCH
"""
_HEADERS = {
    method: {f"HTTP_{name}" for name in f"{_EVERY_CALL} {more}".split()}
    for method, more in {
        "GET": "RANGE X_AMZ_CHECKSUM_MODE",
        "PUT": "EXPECT X_AMZ_SDK_CHECKSUM_ALGORITHM X_AMZ_CHECKSUM_CRC32",
    }.items()
}


def answer(request: Request) -> Response | None:
    """Answer a call, under S3's lock. Return None, with nothing changed, if moto must."""
    environ, backend = request.environ, s3_backends[ACCOUNT_ID]["aws"]
    path, headers = _PATH.fullmatch(environ["REQUEST_URI"]), {name for name in environ if name.startswith("HTTP_")}
    if not (path and {"HTTP_AUTHORIZATION"} <= headers <= _HEADERS.get(request.method, set())):
        return None
    bucket = backend.buckets.get(path["bucket"])
    if bucket is None or bucket.logging or environ.get("CONTENT_TYPE") or not _HOST.fullmatch(request.host):
        return None
    key = backend.get_object(bucket.name, path["key"])
    if request.method == "GET":
        return _get(request, key) if key and key.storage_class == "STANDARD" and not key.multipart else None
    return None if key and "HTTP_IF_NONE_MATCH" in headers else _put(request, backend, bucket, path["key"])


def _get(request: Request, key: FakeKey) -> Response | None:
    headers = key.response_dict | ({} if key.version_id == "null" else {"x-amz-version-id": key.version_id})
    if (unless := request.headers.get("If-None-Match")) and key.etag in (unless, f'"{unless}"'):
        return _response(304, {name: value for name, value in headers.items() if not name.startswith("content-")})
    headers |= {**key.metadata, "Accept-Ranges": "bytes"}
    first, last = 0, key.size - 1
    if wanted := request.headers.get("Range"):
        if not (span := _RANGE.fullmatch(wanted)) or int(span[1]) > min(int(span[2]), last):
            return None
        first, last = int(span[1]), min(int(span[2]), last)
        headers["content-range"] = f"bytes {first}-{last}/{key.size}"
    if last + 1 - first < key.size:
        headers = {name: value for name, value in headers.items() if not name.startswith("x-amz-checksum-")}
    elif request.headers.get("X-Amz-Checksum-Mode") == "ENABLED" and key.checksum_algorithm:
        headers[f"x-amz-checksum-{key.checksum_algorithm.lower()}"] = key.checksum_value
        headers |= {"x-amz-checksum-type": key.checksum_type} if key.checksum_type else {}
    key._value_buffer.seek(first)
    return _response(206 if wanted else 200, headers, key._value_buffer.read(last + 1 - first))


def _put(request: Request, backend: Any, bucket: Any, name: str) -> Response | None:
    checksum, algorithm = (
        request.headers.get(f"X-Amz-{each}") for each in ("Checksum-Crc32", "Sdk-Checksum-Algorithm")
    )
    is_streamed = request.headers.get("X-Amz-Content-Sha256", "").startswith("STREAMING")
    if bucket.object_lock_enabled or is_streamed or algorithm != "CRC32" or not checksum:
        return None
    key = backend.put_object(bucket.name, name, body_of(request), storage="STANDARD", checksum_value=checksum)
    key.set_metadata(metadata_from_headers(dict(request.headers)))
    key.set_acl(bucket.acl)
    key.checksum_algorithm = algorithm
    backend.put_object_tagging(key, {})
    headers = {"x-amz-checksum-crc32": checksum} | key.response_dict
    headers.pop("x-amz-sdk-checksum-algorithm", None)
    return _response(200, headers)


def _response(status: int, headers: dict[str, Any], body: bytes = b"") -> Response:
    return Response(body, status, headers | {"x-amzn-requestid": uuid.uuid4().hex})
