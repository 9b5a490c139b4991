import pulumi
import pytest

from sandyard.spec.runtime import table
from sandyard.spec.runtime.settings import BUCKET_VARIABLE, FOREVER, TABLE_VARIABLE
from sandyard_aws.bundling.bundle import Target
from sandyard_aws.host_fleet import HostFleet
from sandyard_aws.storage import Storage, StorageArgs
from tests.support.components.pulumi_mocks import allowed, deploy, run_program, settings_of, stack_values


def test_the_settings_say_what_the_stack_file_does_and_name_what_was_made(prod):
    settings = settings_of(prod)
    assert settings.tick_function == prod.one("Function", "sandyard-tick").outputs["name"]
    assert settings.fleet.group == prod.one("Group").outputs["name"]
    assert settings.fleet.ami_parameter == prod.one("Parameter")["name"]
    assert (settings.fleet.min_hosts, settings.fleet.max_hosts, settings.fleet.surge) == (2, 14, 2)
    assert (settings.fleet.overcommit, settings.fleet.idle_pause_seconds) == (8, 0)
    assert (settings.images["base"].warm, settings.teams["evals"].images) == (8, ["base"])
    assert settings.images["base"].spec.env["PIP_INDEX_URL"] == "https://artifacts.corp.example.com/pip/simple"
    assert settings.images["base"].source_key == prod.one("BucketObjectv2", "sandyard-source-base")["key"]
    assert (settings.images["base"].warm_max, settings.images["base"].stale_after) == (40, 3 * 86400)
    payments = settings.teams["payments"]
    assert (payments.max_running, payments.max_paused, payments.max_lifetime) == (60, 200, 8 * 3600)
    assert settings.debian_mirror == "https://artifacts.corp.example.com/debian"
    assert settings.egress.teams["evals"] == ["anthropic"]
    assert (settings.traces.keep_days, settings.traces.command_output) == (400, False)


def test_both_functions_run_the_uploaded_bundle(prod):
    variables = {TABLE_VARIABLE: prod.one("Table").outputs["name"], BUCKET_VARIABLE: prod.one("Bucket", "sandyard").id}
    for name in ("api", "tick"):
        function = prod.one("Function", f"sandyard-{name}")
        assert function["handler"] == f"sandyard.scheduler.{name}.handler"
        assert function["environment"]["variables"] == variables
        uploaded = prod.one("BucketObjectv2", "sandyard-lambda-bundle")["key"]
        assert function["s3Key"] == uploaded.replace(".zip", ".compiled.zip")
        assert (function["runtime"], function["architectures"]) == ("python3.13", ["arm64"])
    assert all(group["retentionInDays"] for group in prod.all("LogGroup"))


def test_the_tick_runs_every_minute_and_is_never_retried(prod):
    schedule = prod.one("Schedule", "sandyard-tick")
    assert (schedule["scheduleExpression"], schedule["flexibleTimeWindow"]) == ("rate(1 minute)", {"mode": "OFF"})
    assert schedule["target"]["arn"] == prod.one("Function", "sandyard-tick").arn
    assert schedule["target"]["retryPolicy"]["maximumRetryAttempts"] == 0
    assert prod.one("FunctionEventInvokeConfig", "sandyard-tick")["maximumRetryAttempts"] == 0
    assert "scheduler.amazonaws.com" in prod.one("Role", "sandyard-schedule")["assumeRolePolicy"]


def test_a_comparison_of_disks_is_never_retried(prod):
    assert prod.one("FunctionEventInvokeConfig", "sandyard-changes")["maximumRetryAttempts"] == 0


def test_the_table_has_the_shape_that_the_store_expects(prod):
    made = prod.one("Table")
    indexes = [
        table.Index(each["name"], *(key["attributeName"] for key in each["keySchemas"]), each["projectionType"])
        for each in made["globalSecondaryIndexes"]
    ]
    assert indexes == list(table.INDEXES)
    assert made["ttl"] == {"attributeName": table.TTL_ATTRIBUTE, "enabled": True}


def test_on_destroy_keeps_or_deletes_the_data(prod, public):
    for kind in ("Bucket", "BucketPolicy", "BucketPublicAccessBlock", "Table"):
        assert prod.one(kind, "sandyard").request.retainOnDelete
        assert not public.one(kind).request.retainOnDelete
    assert (prod.one("Bucket", "sandyard")["forceDestroy"], public.one("Bucket")["forceDestroy"]) == (False, True)


def test_only_traces_templates_inputs_and_reports_of_changes_expire(prod):
    rules = [
        rule
        for rule in prod.one("BucketLifecycleConfiguration", "sandyard")["rules"]
        if "days" in rule.get("expiration", {})
    ]
    kept = {"traces/": 400, "uploads/": 7, "logins/": 1, "changes/reports/": 1, "changes/indexes/": 30}
    assert [(rule["filter"], rule["expiration"]) for rule in rules] == [
        ({"prefix": prefix}, {"days": days}) for prefix, days in kept.items()
    ]


def test_a_deleted_object_can_be_restored_for_a_week_and_nothing_can_shorten_that(prod):
    versioning, lifecycle = (
        prod.one("BucketVersioning", "sandyard"),
        prod.one("BucketLifecycleConfiguration", "sandyard"),
    )
    assert (versioning["versioningConfiguration"], versioning.request.retainOnDelete) == ({"status": "Enabled"}, True)
    assert lifecycle.waits_for(versioning)
    undo = [rule for rule in lifecycle["rules"] if "noncurrentVersionExpiration" in rule]
    assert {rule["filter"]["prefix"]: rule["noncurrentVersionExpiration"]["noncurrentDays"] for rule in undo} == {
        "": 7,
        "traces/incoming/": 1,
        "snapshots/collector/": 1,
        "uploads/": 1,
        "logins/": 1,
        "changes/reports/": 1,
        "changes/indexes/": 1,
    }
    # S3 refuses a rule that has both this and `days`.
    assert all(rule["expiration"].keys() in ({"expiredObjectDeleteMarker"}, {"days"}) for rule in undo)
    erasable = [
        arn for role in prod.all("Role") for arn in allowed(prod.statements(role.name), "s3:DeleteObjectVersion")
    ]
    assert erasable == [prod.one("Bucket", "sandyard").arn + "/logins/*"]


def test_by_default_nothing_expires_and_destroy_keeps_the_data():
    dev = deploy(stack_values("dev"), stack="dev")
    assert settings_of(dev).keep_paused_seconds == settings_of(dev).keep_checkpoints_seconds == FOREVER
    assert [dev.one(kind).request.retainOnDelete for kind in ("Bucket", "Table")] == [True, True]


@pytest.mark.slow
def test_a_fork_takes_a_components_place_and_the_local_stack_targets_this_machine():
    class OurFleet(HostFleet):
        pass

    local = deploy(stack_values("local"), forks={"host_fleet": OurFleet})
    assert isinstance(local.result.host_fleet, OurFleet)
    assert local.result.host_fleet.bundle.target == local.result.scheduler.bundle.target == Target.this_machine()
    assert settings_of(local).fleet.group == local.one("Group").outputs["name"]


def test_a_name_that_would_not_fit_aws_is_refused():
    for name in ("a" * 19, "Agents", "my.agents", "internal-agents"):
        with pytest.raises(pulumi.RunError, match="up to 18 lower-case"):
            run_program(lambda name=name: Storage(name, StorageArgs()))
