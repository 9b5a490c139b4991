"""Find the policies that apply to a call, as they are in moto at that moment."""

from typing import Any, NamedTuple

from moto.ec2.models import ec2_backends
from moto.iam.models import iam_backends
from moto.s3.models import s3_backends

from sandyard.local.aws.assumed_roles import role_and_tags
from sandyard.local.aws.iam.actions import Permission
from sandyard.local.aws.read import in_use
from sandyard.local.aws.wire import ACCOUNT_ID
from sandyard.local.errors import CloudError

_S3_ARN = "arn:aws:s3:::"


class Policies(NamedTuple):
    """A principal, and the JSON text of each policy that applies to its call."""

    principal: str
    tags: tuple[tuple[str, str], ...]
    identity: tuple[str, ...]
    boundary: str | None = None
    bucket: str | None = None
    endpoints: tuple[str, ...] = ()


def policies_for(caller: str, permission: Permission, region: str) -> Policies | None:
    """Return the policies that apply to the caller's request, or None if there is no user or role of that name."""
    iam: Any = iam_backends[ACCOUNT_ID]["aws"]
    bucket = _bucket_policy(permission.resource)
    if user := iam.users.get(caller):
        return Policies(user.arn, (), _identity_policies(user), bucket=bucket)
    name, session_tags = role_and_tags(caller)
    role = next((role for role in list(iam.roles.values()) if role.name == name), None)
    if role is None:
        return None
    boundary = role.permissions_boundary_arn
    if boundary and boundary not in iam.managed_policies:
        raise CloudError(f"its permissions boundary {boundary} does not exist")
    # Instances are in the VPC, and so pass through its gateway endpoints. Functions are not.
    is_in_vpc = "ec2.amazonaws.com" in role.assume_role_policy_document
    return Policies(
        principal=role.arn,
        tags=tuple(({tag["Key"]: tag["Value"] for tag in role.tags} | session_tags).items()),
        identity=_identity_policies(role),
        boundary=_text_of(iam.managed_policies[boundary]) if boundary else None,
        bucket=bucket,
        endpoints=_endpoint_policies(permission.action.partition(":")[0], region) if is_in_vpc else (),
    )


def _identity_policies(principal: Any) -> tuple[str, ...]:
    return *list(principal.policies.values()), *map(_text_of, list(principal.managed_policies.values()))


def _text_of(managed: Any) -> str:
    return str(next(version.document for version in managed.versions if version.is_default))


def _bucket_policy(resource: str) -> str | None:
    if not resource.startswith(_S3_ARN):
        return None
    bucket = s3_backends[ACCOUNT_ID]["aws"].buckets.get(resource.removeprefix(_S3_ARN).partition("/")[0])
    return bucket.policy.decode() if bucket and bucket.policy else None


def _endpoint_policies(service: str, region: str) -> tuple[str, ...]:
    endpoints = (each for backend in in_use(ec2_backends) for each in list(backend.vpc_end_points.values()))
    wanted = (f"com.amazonaws.{region}.{service}", "available")
    return tuple(each.policy_document for each in endpoints if (each.service_name, each.state) == wanted)
