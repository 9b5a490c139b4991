"""The credentials of Lambda functions, whose signatures this cloud checks as AWS does.

Other callers prove themselves with the cloud's token. A function cannot be given that, because a URL that it signs for
one of its own callers shows its session token.
"""

import hmac
import re
import time
from datetime import UTC, datetime
from functools import lru_cache
from hashlib import sha256

from botocore.auth import SIGV4_TIMESTAMP, S3SigV4Auth, S3SigV4QueryAuth, SigV4Auth
from botocore.awsrequest import AWSRequest
from botocore.credentials import Credentials
from werkzeug import Request

from sandyard.local.aws.wire import body_of, scope_of, signer_of
from sandyard.local.environment import function_credentials

_AUTHORIZATION = re.compile(r"SignedHeaders=(?P<headers>[^,]+), *Signature=(?P<signature>\w+)")
_PLAIN_HEADERS = "content-type;host;x-amz-date;x-amz-security-token;x-amz-target"


def is_signed_by_a_function(request: Request, cloud_token: str) -> bool:
    """Return whether a request, or the URL that it goes to, has a valid signature by a function's credentials."""
    return _is_plainly_signed(request, cloud_token) or _is_signed(request, cloud_token)


def _is_plainly_signed(request: Request, cloud_token: str) -> bool:
    """Check the signature of a call with no path or query, such as DynamoDB's, in a tenth of botocore's time."""
    environ, (region, service) = request.environ, scope_of(request)
    signed = _AUTHORIZATION.search(environ.get("HTTP_AUTHORIZATION", ""))
    if not signed or environ["REQUEST_URI"] != "/" or service == "s3" or signed["headers"] != _PLAIN_HEADERS:
        return False
    signed_at = environ.get("HTTP_X_AMZ_DATE", "")
    headers = "".join(f"{name}:{request.headers.get(name, '')}\n" for name in _PLAIN_HEADERS.split(";"))
    canonical = "\n".join([request.method, "/", "", headers, _PLAIN_HEADERS, sha256(body_of(request)).hexdigest()])
    scope = f"{signed_at[:8]}/{region}/{service}/aws4_request"
    text = "\n".join(["AWS4-HMAC-SHA256", signed_at, scope, sha256(canonical.encode()).hexdigest()])
    expected = hmac.digest(_signing_key(signer_of(request), cloud_token, scope), text.encode(), "sha256").hex()
    return hmac.compare_digest(signed["signature"].encode(), expected.encode())


@lru_cache(64)
def _signing_key(role: str, cloud_token: str, scope: str) -> bytes:
    key = f"AWS4{function_credentials(role, cloud_token).secret}".encode()
    for part in scope.split("/"):
        key = hmac.digest(key, part.encode(), "sha256")
    return key


def _is_signed(request: Request, cloud_token: str) -> bool:
    role, (region, service) = signer_of(request), scope_of(request)
    credentials = Credentials(role, function_credentials(role, cloud_token).secret)
    signer: SigV4Auth
    if signed := _AUTHORIZATION.search(request.headers.get("Authorization", "")):
        signer = (S3SigV4Auth if service == "s3" else SigV4Auth)(credentials, service, region)
        names, signature, signed_at = signed["headers"], signed["signature"], request.headers.get("X-Amz-Date", "")
    elif service == "s3" and _is_in_time(request):
        signer, query = S3SigV4QueryAuth(credentials, service, region), request.args
        names, signature, signed_at = (
            query.get(f"X-Amz-{part}", "") for part in ("SignedHeaders", "Signature", "Date")
        )
    else:
        return False

    target = re.sub(r"&X-Amz-Signature=\w*", "", request.environ["REQUEST_URI"])
    headers = {name: request.headers.get(name, "") for name in names.split(";")}
    body = b"" if service == "s3" else body_of(request)  # for S3, the hash in a header stands for it
    unsigned = AWSRequest(request.method, f"http://{request.host}{target}", headers, body)
    unsigned.context["timestamp"] = signed_at
    expected = signer.signature(signer.string_to_sign(unsigned, signer.canonical_request(unsigned)), unsigned)
    return hmac.compare_digest(signature.encode(), expected.encode())


def _is_in_time(request: Request) -> bool:
    try:
        signed_at = datetime.strptime(request.args["X-Amz-Date"], SIGV4_TIMESTAMP).replace(tzinfo=UTC)
        return time.time() <= signed_at.timestamp() + int(request.args["X-Amz-Expires"])
    except (KeyError, ValueError):
        return False
