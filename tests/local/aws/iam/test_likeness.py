import random

import pytest

from sandyard.local.aws.iam.access import refusal
from sandyard.local.aws.iam.actions import Permission
from sandyard.local.aws.iam.likeness import likeness
from sandyard.local.aws.iam.policies import Policies
from sandyard.local.aws.wire import ACCOUNT_ID
from tests.support.components.iam import document_of, simulator

pytestmark = pytest.mark.slow

TABLE = f"arn:aws:dynamodb:us-east-1:{ACCOUNT_ID}:table/t"
PATTERNS = ["a*", "a/b", "*/b", "a?", "A*", "*", "b/*/a", "${aws:PrincipalTag/name}*"]
OPERATORS = ["ForAllValues:StringLike", "ForAnyValue:StringNotLike", "ForAnyValue:StringEqualsIgnoreCase"]


def statement(generator, effect):
    patterns = generator.sample(PATTERNS, 2)
    condition = {generator.choice(OPERATORS): {"dynamodb:LeadingKeys": patterns}}
    objects = {generator.choice(["Resource", "NotResource"]): [f"arn:aws:s3:::bucket/{each}" for each in patterns]}
    return [
        {"Effect": effect, "Action": "dynamodb:GetItem", "Resource": TABLE, "Condition": condition},
        {"Effect": effect, "Action": "s3:GetObject", **objects},
    ]


def test_calls_that_are_alike_get_the_same_decision_from_the_simulator():
    generator, repeats, outcomes = random.Random(1), 0, set()
    for _ in range(10):
        statements = statement(generator, "Allow") + generator.choice([[], statement(generator, "Deny")])
        policies = Policies(f"arn:aws:iam::{ACCOUNT_ID}:role/r", (("name", "b"),), (document_of(statements),))
        decided = {}
        for name in sorted({"".join(generator.choices("aAb/", k=generator.randint(1, 4))) for _ in range(16)}):
            for permission in (
                Permission("dynamodb:GetItem", TABLE, (("dynamodb:LeadingKeys", (name,)),)),
                Permission("s3:GetObject", f"arn:aws:s3:::bucket/{name}"),
            ):
                reason, kind = refusal(simulator(), policies, permission, "us-east-1"), likeness(permission, policies)
                repeats += kind in decided
                outcomes.add(reason is None)
                assert decided.setdefault(kind, reason) == reason, (permission, statements)
    assert repeats > 50
    assert outcomes == {True, False}
