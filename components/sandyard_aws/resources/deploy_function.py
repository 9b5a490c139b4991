"""Runs a one-file Lambda function during `pulumi up` and `pulumi destroy`."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import pulumi
import pulumi_aws as aws

from sandyard_aws.bundling.bundle import LAMBDA_TARGET
from sandyard_aws.resources import iam
from sandyard_aws.resources.component import Component
from sandyard_aws.resources.logs import log_group_with_writer


def invoke_on_deploy(
    owner: Component,
    purpose: str,
    *,
    module: str,
    grant: str,
    statements: Sequence[iam.Statement],
    event: Mapping[str, pulumi.Input[Any]],
    after: Sequence[pulumi.Resource] = (),
    triggers: Mapping[str, pulumi.Input[str]] | None = None,
    python: str = LAMBDA_TARGET.python,
    opts: pulumi.ResourceOptions | None = None,
) -> tuple[aws.lambda_.Function, aws.lambda_.Invocation]:
    """Deploy functions/`module`.py, and invoke it when the returned invocation is created, changed or deleted.

    Its role gets `statements`, in a policy named after `grant`. `triggers` and `opts` are the invocation's.
    """
    source = Path(__file__).parent / f"functions/{module}.py"
    role = iam.service_role(owner, purpose, "lambda")
    logs, may_log = log_group_with_writer(owner, purpose, role)
    may_act = iam.grant(owner, role, grant, *statements)
    function = aws.lambda_.Function(
        f"{owner.name}-{purpose}",
        role=role.arn,
        handler=f"{module}.handler",
        runtime=f"python{python}",
        code=pulumi.AssetArchive({source.name: pulumi.StringAsset(source.read_text(encoding="utf-8"))}),
        memory_size=512,
        timeout=600,
        logging_config={"log_format": "Text", "log_group": logs.name},
        opts=owner.child(depends_on=[may_log, may_act]),
    )
    return function, aws.lambda_.Invocation(
        f"{owner.name}-{purpose}",
        function_name=function.name,
        input=pulumi.Output.json_dumps(dict(event)),
        lifecycle_scope="CRUD",
        triggers=triggers,
        opts=pulumi.ResourceOptions.merge(owner.child(depends_on=list(after)), opts),
    )
