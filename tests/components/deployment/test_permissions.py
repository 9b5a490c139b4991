"""What the roles may do, by evaluating their policies. The end-to-end tests hold them against real calls."""

import json

import pytest
from moto.iam.aws_managed_policies import aws_managed_policies_data

from sandyard.spec.runtime.changes import REPORTS_PREFIX
from sandyard.spec.runtime.settings import GUEST_FILES_PREFIX, SETTINGS_KEY
from sandyard.spec.runtime.snapshots import (
    COLLECTION_KEY,
    HOLDS_PREFIX,
    MANIFESTS_PREFIX,
    PACKS_PREFIX,
    SECRETS_PREFIX,
    TOMBSTONES_PREFIX,
)
from sandyard.spec.runtime.table import TEAM_INDEX
from sandyard.spec.runtime.templates import LOGINS_PREFIX, UPLOADS_PREFIX
from sandyard.spec.runtime.trace import ARCHIVE_PREFIX, OPEN_PREFIX, SEGMENTS_PREFIX
from sandyard.spec.runtime.version_manifest import manifest_key
from sandyard.spec.stack.egress_policy import MAX_SECRET_ARN_CHARACTERS
from tests.support.components.iam import Call, Role, document_of, listed, problems_in, resource_types, statements_in
from tests.support.components.pulumi_mocks import ACCOUNT, allowed
from tools.iam.enforcement import DEPLOYER, OPERATOR, published_policies

IF_NEW = {"s3:if-none-match": ["*"]}
ITEM_ACTIONS = [
    *("GetItem", "BatchGetItem", "Query", "Scan", "PutItem", "UpdateItem", "DeleteItem", "BatchWriteItem"),
    *("ConditionCheckItem", "PartiQLSelect", "PartiQLInsert", "PartiQLUpdate", "PartiQLDelete"),
]


def role(deployment, purpose):
    tags = deployment.one("Role", f"sandyard-{purpose}").inputs.get("tags", {})
    bucket_policy = statements_in(deployment.one("BucketPolicy", "sandyard")["policy"])
    return Role(deployment.statements(f"sandyard-{purpose}"), tags, bucket_policy)


@pytest.fixture
def host(prod):
    return role(prod, "host")


@pytest.fixture
def bucket(prod):
    return prod.one("Bucket", "sandyard").arn


@pytest.fixture
def on_items(prod, host):
    """The actions that a host may take on items with these partition keys."""

    def on_items(*partitions, attributes=("pk", "sk", "state")):
        context = {"dynamodb:LeadingKeys": partitions, "dynamodb:Attributes": attributes}
        # A scan names no partition.
        calls = {name: Call(f"dynamodb:{name}", table, {} if name == "Scan" else context) for name in ITEM_ACTIONS}
        return {name for name, call in calls.items() if host.may(call)}

    table = prod.one("Table").arn
    return on_items


def test_every_action_is_named_and_exists_and_only_what_takes_no_resource_is_allowed_on_all(prod, existing):
    policies = prod.all("RolePolicy") + existing.all("RolePolicy")
    for statement in (each for policy in policies for each in statements_in(policy["policy"])):
        for action in listed(statement["Action"]):
            assert ("*" in statement.get("Resource", [])) == (not resource_types(action)), statement


def test_every_policy_has_only_actions_and_condition_keys_that_aws_has(prod, existing, public):
    places = [
        ("RolePolicy", "policy", "identity"),
        ("Role", "assumeRolePolicy", "trust"),
        ("BucketPolicy", "policy", "resource"),
        ("VpcEndpoint", "policy", "endpoint"),
    ]
    for resource, field, kind in places:
        policies = {each[field] for deployment in (prod, existing, public) for each in deployment.all(resource)}
        assert policies
        assert [problem for policy in policies for problem in problems_in(policy, kind)] == []


@pytest.mark.parametrize(
    ("action", "key", "problem"),
    [
        ("s3:HeadObject", "aws:SecureTransport", "AWS has no action s3:HeadObject"),
        ("s3:Fetch*", "aws:SecureTransport", "AWS has no action s3:Fetch*"),
        ("s3:GetObject", "aws:SecureTransfer", "AWS has no condition key aws:SecureTransfer"),
        ("dynamodb:GetItem", "dynamodb:LeadingKey", "AWS has no condition key dynamodb:LeadingKey"),
        ("s3:GetObject", "s3:prefix", "s3:GetObject has no condition key s3:prefix"),
    ],
)
def test_a_made_up_action_or_condition_key_is_found(action, key, problem):
    statement = {"Effect": "Allow", "Action": action, "Resource": "*", "Condition": {"Null": {key: "false"}}}
    assert problems_in(document_of([statement])) == [problem]


def test_an_ami_build_reads_no_parameter_but_its_own_and_the_public_ones(prod):
    build, managed = role(prod, "ami-build"), json.loads(aws_managed_policies_data)
    for attachment in prod.all("RolePolicyAttachment"):
        if "-ami-build-" in attachment.name:
            build.statements += statements_in(managed[attachment["policyArn"].rpartition("/")[2]]["Document"])
    ours = f"arn:aws:ssm:us-east-1:{ACCOUNT}:parameter"
    for action in ("ssm:GetParameter", "ssm:GetParameters"):
        assert build.may(Call(action, ours + prod.one("Parameter")["name"]))
        assert build.may(Call(action, "arn:aws:ssm:us-east-1::parameter/aws/service/canonical/ubuntu"))
        assert not build.may(Call(action, f"{ours}/payments/database-password"))
        assert not build.may(Call(action, f"{ours}/imagebuilder/another-stacks/pointer"))
    for action in ("ssm:GetParametersByPath", "ssm:GetParameterHistory"):
        assert not build.may(Call(action, f"{ours}/payments"))


def test_a_host_can_neither_create_nor_read_an_api_key(prod, host, on_items):
    assert on_items("workspace#a") >= {"GetItem", "UpdateItem"}
    assert on_items("key#abc") == set()
    assert on_items("workspace#a", "key#abc") == set()
    assert not host.may(Call("dynamodb:Query", f"{prod.one('Table').arn}/index/{TEAM_INDEX.name}"))


def test_a_host_can_neither_release_a_version_nor_change_what_one_is_made_of(on_items):
    assert on_items("releases") == set()
    assert on_items("builds#base") == {"GetItem", "Query", "UpdateItem"}
    assert on_items("builds#base", attributes=["pk", "sk", "settings"]) == {"GetItem", "Query"}


@pytest.mark.parametrize(
    "prefix",
    [MANIFESTS_PREFIX, PACKS_PREFIX, SECRETS_PREFIX, HOLDS_PREFIX, SEGMENTS_PREFIX, OPEN_PREFIX, GUEST_FILES_PREFIX],
)
@pytest.mark.parametrize("granted_later", [[], [{"Effect": "Allow", "Action": "s3:*", "Resource": "*"}]])
def test_a_host_adds_snapshots_and_traces_but_neither_rewrites_nor_erases_one(host, bucket, prefix, granted_later):
    host.statements += granted_later
    assert host.may(Call("s3:PutObject", f"{bucket}/{prefix}x", IF_NEW))
    for action in ("PutObject", "DeleteObject", "DeleteObjectVersion"):
        assert not host.may(Call(f"s3:{action}", f"{bucket}/{prefix}x"))
    for action in ("PutLifecycleConfiguration", "PutBucketPolicy", "DeleteBucketPolicy", "PutBucketVersioning"):
        assert not host.may(Call(f"s3:{action}", bucket))


@pytest.mark.parametrize(
    "key", [SETTINGS_KEY, COLLECTION_KEY, TOMBSTONES_PREFIX, ARCHIVE_PREFIX, "bundles/host/", "sources/base/"]
)
def test_a_host_creates_nothing_that_others_act_on(host, bucket, key):
    assert not host.may(Call("s3:PutObject", f"{bucket}/{key}", IF_NEW))


def test_only_hosts_read_registry_logins_and_only_the_api_signs_uploads(prod, host, bucket, on_items):
    api, tick = role(prod, "api"), role(prod, "tick")
    login, upload = f"{bucket}/{LOGINS_PREFIX}x", f"{bucket}/{UPLOADS_PREFIX}x"

    def who_may(*call):
        return [each.may(Call(*call)) for each in (api, tick, host)]

    assert who_may("s3:GetObject", login) == [False, False, True]
    assert who_may("s3:DeleteObjectVersion", login) == [False, True, False]
    assert who_may("s3:PutObject", login, IF_NEW) == who_may("s3:PutObject", upload, IF_NEW) == [True, False, False]
    assert host.may(Call("s3:GetObject", f"{bucket}/{manifest_key('base', 'v')}")), (
        "of the version that a build starts from"
    )
    assert on_items("template#red.app") == on_items("build-queue") == set()


def test_the_function_that_parses_disks_reaches_no_record_and_the_api_no_disk(prod, bucket):
    api, changes = role(prod, "api"), role(prod, "changes")
    for prefix, readers in {PACKS_PREFIX: [changes], REPORTS_PREFIX: [api], UPLOADS_PREFIX: [api]}.items():
        assert [each for each in (api, changes) if each.may(Call("s3:GetObject", f"{bucket}/{prefix}x"))] == readers
    assert not changes.may(Call("s3:PutObject", f"{bucket}/{MANIFESTS_PREFIX}x", IF_NEW))
    for partition, actions in {"lease#changes#red#0": ["UpdateItem"], "workspace#a": [], "key#a": []}.items():
        table, context = prod.one("Table").arn, {"dynamodb:LeadingKeys": [partition]}
        assert [each for each in ITEM_ACTIONS if changes.may(Call(f"dynamodb:{each}", table, context))] == actions


def test_a_host_reads_no_trace(host, bucket):
    assert not any(host.may(Call("s3:GetObject", f"{bucket}/{each}x")) for each in (SEGMENTS_PREFIX, ARCHIVE_PREFIX))


def test_the_tick_may_delete_what_hosts_may_not_but_never_over_plain_http(prod, bucket):
    tick, segment = role(prod, "tick"), f"{bucket}/{SEGMENTS_PREFIX}x"
    assert tick.may(Call("s3:DeleteObject", segment))
    assert not tick.may(Call("s3:DeleteObject", segment, {"aws:SecureTransport": ["false"]}))


def test_hosts_read_exactly_the_granted_secrets(prod, public):
    names = ["agents/evals/anthropic", "agents/github-app", "agents/payments/anthropic", "agents/tickets"]
    assert allowed(prod.statements("sandyard-host"), "secretsmanager:GetSecretValue") == [
        f"arn:aws:secretsmanager:us-east-1:{ACCOUNT}:secret:{name}-??????" for name in names
    ]
    assert "secretsmanager:GetSecretValue" not in role(public, "host").actions


def test_the_hosts_role_leaves_the_room_that_preview_promises_to_secrets(prod):
    name = prod.one("Role", "sandyard-host").outputs["name"]
    others = [each["policy"] for each in prod.all("RolePolicy") if each["role"] == name and "secrets" not in each.name]
    assert len("".join(others).replace(" ", "")) + MAX_SECRET_ARN_CHARACTERS < 10_240


def test_every_roles_inline_policies_are_within_iams_limit(prod):
    for each in prod.all("Role"):
        policies = [policy["policy"] for policy in prod.all("RolePolicy") if policy["role"] == each.outputs["name"]]
        assert len("".join(policies).replace(" ", "")) < 10_240, each.name


@pytest.mark.parametrize("user", [DEPLOYER, OPERATOR])
def test_the_published_policies_fit_iam_and_scope_only_actions_that_take_a_resource(user):
    policies = published_policies(user)
    assert 1 <= len(policies) <= 10
    for policy in policies.values():
        assert problems_in(policy) == []
        assert len(json.dumps(json.loads(policy), separators=(",", ":"))) <= 6144
        for statement in statements_in(policy):
            unscoped = [action for action in statement["Action"] if not resource_types(action)]
            assert statement["Resource"] == "*" or not unscoped


def test_the_operator_reads_no_secret_or_disk_and_changes_only_keys_and_images():
    operator, account = Role(statements_in(published_policies(OPERATOR)["operator"])), f"us-east-1:{ACCOUNT}"
    secret = f"arn:aws:secretsmanager:{account}:secret:"
    assert operator.may(Call("secretsmanager:PutSecretValue", f"{secret}sandyard/api-AbCdEf"))
    assert not operator.may(Call("secretsmanager:GetSecretValue", f"{secret}sandyard/api-AbCdEf"))
    assert not operator.may(Call("secretsmanager:PutSecretValue", f"{secret}payments/database-AbCdEf"))
    assert operator.may(Call("s3:GetObject", f"arn:aws:s3:::sandyard-1/{ARCHIVE_PREFIX}x"))
    assert operator.may(Call("s3:GetObject", f"arn:aws:s3:::sandyard-1/{MANIFESTS_PREFIX}x"))  # for their sizes
    assert not operator.may(Call("s3:GetObject", f"arn:aws:s3:::sandyard-1/{PACKS_PREFIX}x"))
    assert not operator.may(Call("s3:GetObject", f"arn:aws:s3:::sandyard-1/{SECRETS_PREFIX}x"))
    assert not any(operator.may(Call(f"s3:{each}")) for each in ("PutObject", "DeleteObject"))

    def may_write(partition):
        table, context = f"arn:aws:dynamodb:{account}:table/sandyard-1", {"dynamodb:LeadingKeys": [partition]}
        return any(operator.may(Call(f"dynamodb:{each}Item", table, context)) for each in ("Put", "Update", "Delete"))

    assert all(map(may_write, ["key#a", "releases", "builds#base"]))
    assert not any(map(may_write, ["workspace#a", "checkpoint#a", "hosts"]))


def test_promoting_adds_versions_but_replaces_nothing_and_forges_no_checkpoint():
    def may_put(key, if_none_match=("*",)):
        context = {"s3:if-none-match": list(if_none_match)}
        return Role.published(OPERATOR).may(Call("s3:PutObject", f"arn:aws:s3:::sandyard-1/{key}", context))

    allowed = [f"{PACKS_PREFIX}x/0", f"{MANIFESTS_PREFIX}images/base/1.json"]
    assert all(map(may_put, allowed))
    assert not any(may_put(key, if_none_match=()) for key in allowed)
    assert not any(map(may_put, [f"{MANIFESTS_PREFIX}checkpoints/a.json", "settings/platform.json"]))
