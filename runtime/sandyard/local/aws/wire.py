"""Helpers that read AWS requests and build errors in each service's wire protocol."""

import hmac
import json
import re
from typing import Any
from xml.sax.saxutils import escape

from werkzeug import Request, Response

from sandyard.local.environment import ADMINISTRATOR, DEFAULT_REGION

CREDENTIAL = re.compile(r"Credential=(?P<key_id>[^/]*)/\d+/(?P<region>[^/]+)/(?P<service>[^/]+)/")
ACCOUNT_ID = "123456789012"

_BUCKET_HOST = re.compile(r"(?P<bucket>.+)\.s3(\.dualstack)?(\.[a-z0-9-]+)?\.amazonaws\.com(:\d+)?")
_XML_SERVICES = ("cloudfront", "route53")  # S3 and the query protocol aside


def path_style(environ: dict[str, Any]) -> dict[str, Any]:
    """Return the request with the bucket of a virtual-hosted S3 call moved from its host name into its path."""
    if not (host := _BUCKET_HOST.fullmatch(environ.get("HTTP_HOST", ""))):
        return environ
    paths = {name: f"/{host['bucket']}{environ[name]}" for name in ("PATH_INFO", "REQUEST_URI")}
    return environ | paths | {"HTTP_HOST": "localhost"}


def has_token(request: Request, token: str) -> bool:
    given = request.headers.get("X-Amz-Security-Token", "")
    return hmac.compare_digest(given.encode(), token.encode())


def body_of(request: Request) -> bytes:
    """Return the request's body, and rewind it for whoever answers the request."""
    stream = request.environ["wsgi.input"]
    body: bytes = stream.read()
    stream.seek(0)
    return body


def _credential_of(request: Request) -> re.Match[str] | None:
    """Return the parts of the credential in the request's header or, for a presigned URL, in its query."""
    return CREDENTIAL.search(
        request.environ.get("HTTP_AUTHORIZATION") or f"Credential={request.args.get('X-Amz-Credential')}"
    )


def scope_of(request: Request) -> tuple[str, str]:
    """Return the region and service that the request was signed for."""
    signed = _credential_of(request)
    return (signed["region"], signed["service"]) if signed else (DEFAULT_REGION, "s3")


def signer_of(request: Request) -> str:
    """Return the request's access key id, which here is the name of an IAM role or user."""
    signed = _credential_of(request)
    return signed["key_id"] if signed else ADMINISTRATOR


def is_from_pulumi(request: Request) -> bool:
    return "aws-sdk-go" in request.user_agent.string


def json_error(status: int, code: str, message: str) -> Response:
    body = json.dumps({"__type": code, "message": message, "Message": message})
    return Response(body, status, {"X-Amzn-ErrorType": code}, content_type="application/json")


def error_for(request: Request, service: str, code: str, message: str, status: int = 400) -> Response:
    """Return an error response in the service's own protocol."""
    error = f"<Error><Code>{code}</Code><Message>{escape(message)}</Message></Error>"
    if service == "ec2":
        error = f"<Response><Errors>{error}</Errors></Response>"
    elif request.mimetype == "application/x-www-form-urlencoded" or service in _XML_SERVICES:
        error = f"<ErrorResponse>{error}</ErrorResponse>"
    elif service != "s3":
        return json_error(status, code, message)
    return Response(error, status, content_type="text/xml")


def access_denied(request: Request, message: str) -> Response:
    service = scope_of(request)[1]
    if service == "ec2":
        return error_for(request, service, "UnauthorizedOperation", message, 403)
    if service in ("s3", *_XML_SERVICES) or request.mimetype == "application/x-www-form-urlencoded":
        return error_for(request, service, "AccessDenied", message, 403)
    return json_error(400 if "X-Amz-Target" in request.headers else 403, "AccessDeniedException", message)
