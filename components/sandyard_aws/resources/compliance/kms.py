"""The grants and arguments for a customer-managed KMS key. Without a key, each function does nothing."""

from typing import Literal, TypedDict

import pulumi
import pulumi_aws as aws

from sandyard_aws.resources import iam
from sandyard_aws.resources.component import Component
from sandyard_aws.resources.program import RunningProgram, descendants

Service = Literal["s3", "dynamodb", "secretsmanager"]


class ObjectEncryption(TypedDict, total=False):
    """The arguments that encrypt an S3 object."""

    server_side_encryption: str
    kms_key_id: str


def object_encryption(owner: Component) -> ObjectEncryption:
    """Return the arguments that encrypt an uploaded object with the key.

    The bucket's default is not enough, since the provider uploads an existing object with the encryption that it had.
    """
    key = owner.compliance.kms_key
    return {"server_side_encryption": "aws:kms", "kms_key_id": key} if key else {}


def grant_key(owner: Component, role: aws.iam.Role, service: Service) -> None:
    """Let `role` use the key, but only through `service`, and so only on data that its other policies let it reach.

    The grant covers every key of the key's account, so that data under an earlier key stays readable.
    """
    if (statements := key_statements(owner, service)) and _grant_name(role, service) not in owner.grants:
        iam.grant(owner, role, f"key-{service}", *statements)


def key_statements(owner: Component, service: Service) -> list[iam.Statement]:
    """Return what `grant_key` grants, for a policy that has other statements too."""
    key = owner.compliance.kms_key
    if not key:
        return []
    keys = pulumi.Output.from_input(key).apply(lambda arn: f"{arn.rpartition('/')[0]}/*")
    through = {"StringLike": {"kms:ViaService": f"{service}.*.amazonaws.com"}}
    actions = ["kms:Decrypt", "kms:GenerateDataKey"] if service == "s3" else ["kms:Decrypt"]
    return [iam.allow(actions, [keys], through)]


def grant_schedule_key(owner: Component, role: aws.iam.Role) -> list[aws.iam.RolePolicy]:
    """Let a schedule's role decrypt the schedule's payload, and return the policies for the schedule to wait for."""
    key = owner.compliance.kms_key
    return [iam.grant(owner, role, "key-schedule", iam.allow(["kms:Decrypt"], [key]))] if key else []


def key_grants(owner: Component, service: Service) -> pulumi.Input[list[pulumi.Resource]]:
    """Return the grants of the key to the platform's own roles, including those yet to be declared, for `depends_on`.

    A running stack's data must not move to the key before the roles that read it may use the key.
    """
    if not owner.compliance.kms_key:
        return []
    program = RunningProgram()

    async def declared() -> list[pulumi.Resource]:
        await program.finished()
        everything = descendants(owner.outermost())
        names = {_grant_name(role, service) for role in everything if isinstance(role, aws.iam.Role)}
        return [each for each in everything if each.pulumi_resource_name in names]

    return pulumi.Output.from_input(declared())


def _grant_name(role: aws.iam.Role, service: Service) -> str:
    return f"{role.pulumi_resource_name}-key-{service}"
