"""STS's AssumeRole. A session's access key id is its role's name, followed by its tags."""

import json
from datetime import UTC, datetime, timedelta
from typing import Any
from urllib.parse import parse_qsl
from xml.sax.saxutils import escape

from moto.iam.models import iam_backends
from werkzeug import Request, Response

from sandyard.local.aws.wire import ACCOUNT_ID, access_denied, body_of, signer_of
from sandyard.local.environment import function_credentials

_SEPARATOR = "~"


def role_and_tags(key_id: str) -> tuple[str, dict[str, str]]:
    role, *pairs = key_id.split(_SEPARATOR)
    return role, dict(zip(pairs[::2], pairs[1::2], strict=False))


def answer(request: Request, cloud_token: str) -> Response | None:
    """Answer an AssumeRole by a role that the wanted one trusts by name. Return None for any other call to STS."""
    call = dict(parse_qsl(body_of(request).decode()))
    if call.get("Action") != "AssumeRole":
        return None
    iam: Any = iam_backends[ACCOUNT_ID]["aws"]
    roles = {role.name: role for role in list(iam.roles.values())}
    caller, wanted = roles.get(signer_of(request)), roles.get(call["RoleArn"].rpartition("/")[2])
    if caller is None:
        return None
    tags = [call[name] for number in range(1, 51) for name in _tag_fields(number) if name in call]
    needed = {"sts:AssumeRole", *(["sts:TagSession"] if tags else [])}
    trust = json.loads(wanted.assume_role_policy_document)["Statement"] if wanted else []
    if not any(each["Principal"] == {"AWS": caller.arn} and needed <= set(each["Action"]) for each in trust):
        return access_denied(
            request, f"{call['RoleArn']} does not trust {caller.name} with {', '.join(sorted(needed))}"
        )
    key_id = _SEPARATOR.join([call["RoleArn"].rpartition("/")[2], *tags])
    secret, token = function_credentials(key_id, cloud_token)
    expiry = datetime.now(UTC) + timedelta(seconds=int(call.get("DurationSeconds", 3600)))
    fields = {"AccessKeyId": key_id, "SecretAccessKey": secret, "SessionToken": token, "Expiration": expiry.isoformat()}
    credentials = "".join(f"<{name}>{escape(value)}</{name}>" for name, value in fields.items())
    result = f"<AssumeRoleResult><Credentials>{credentials}</Credentials></AssumeRoleResult>"
    return Response(f"<AssumeRoleResponse>{result}</AssumeRoleResponse>", mimetype="text/xml")


def _tag_fields(number: int) -> tuple[str, str]:
    return f"Tags.member.{number}.Key", f"Tags.member.{number}.Value"
