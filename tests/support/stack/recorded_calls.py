"""Compare the calls that an embedded cloud has evaluated with the policies that are deployed to it."""

import re
from collections import defaultdict

from sandyard.local.aws.assumed_roles import role_and_tags
from tests.support.components.iam import Role, statements_in

LOGGING = ("logs:CreateLogStream", "logs:PutLogEvents")
AMI_SWEEP = (
    *("ssm:GetParametersByPath", "ec2:DescribeImages", "ec2:DeregisterImage", "ec2:DeleteSnapshot"),
    *(
        f"imagebuilder:{call}"
        for call in ("ListImages", "ListImageBuildVersions", "CancelImageCreation", "DeleteImage")
    ),
)
# What a role is granted, though the embedded cloud never sees it call: the role, the actions, and why.
EXPLAINED = [
    (
        "host|changes",
        ["s3:ListBucket"],
        "without it, S3 says that a missing snapshot is forbidden, and not that it is missing",
    ),
    ("api", ["sts:TagSession"], "AWS checks it behind an AssumeRole that has tags"),
    ("upload", ["s3:AbortMultipartUpload"], "a client's S3 library calls it when an upload fails"),
    ("tick", ["lambda:InvokeFunction"], "it wakes itself when traffic wakes a workspace that no host has room for"),
    ("tick", ["ec2:GetConsoleOutput"], "only for a host that is slow to register, as test_launches.py shows"),
    ("tick", ["autoscaling:DescribeScalingActivities"], "only then, or while the group is short of hosts"),
    ("ami-start", ["imagebuilder:GetImagePipeline", "iam:CreateServiceLinkedRole"], "AWS checks them behind a start"),
    ("compile", ["s3:DeleteObject"], "only when the functions' code changes, as test_compiled_bundle.py shows"),
    ("dns-rules", ["route53resolver:DeleteFirewallRule"], "only for a rule added by hand, as test_drift.py shows"),
    ("api|tick|changes|ami-start|dns-rules|compile", LOGGING, "Lambda writes a function's output with its role"),
    ("host", LOGGING, "the AMI's log shipper, which test_host_log_shipping.py runs"),
    ("schedule|rebuild", ["lambda:InvokeFunction"], "EventBridge Scheduler invokes the tick with this role"),
    ("ami-pipeline", ["ssm:GetParameter"], "Image Builder reads the parent AMI's parameter with this role"),
    (
        "ami-sweep",
        [*LOGGING, *AMI_SWEEP],
        "used only by `pulumi destroy`, as test_engine.py and test_ami_sweep.py show",
    ),
]


def actions_called(stack):
    """Return the actions that each role or user has called, by its name."""
    actions = defaultdict(set)
    for call in stack.iam.calls():
        actions[role_and_tags(call.caller)[0]].add(call.action)
    return actions


def unexplained_grants(stack):
    called, unexplained = actions_called(stack), []
    for role in stack.client("iam").get_account_authorization_details(Filter=["Role"])["RoleDetailList"]:
        name, policies = role["RoleName"], role.get("RolePolicyList", [])
        granted = Role([each for policy in policies for each in statements_in(policy["PolicyDocument"])]).actions
        explained = {action for roles, actions, _ in EXPLAINED if re.search(f"-({roles})-", name) for action in actions}
        unexplained += [(name, action) for action in sorted(granted - called[name] - explained)]
    return unexplained
