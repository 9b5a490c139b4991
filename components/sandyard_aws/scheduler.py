"""The `Scheduler` component: the control plane."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import pulumi
import pulumi_aws as aws

from sandyard.spec.runtime import table
from sandyard.spec.runtime.changes import FUNCTION_SECONDS, LEASE_PREFIX
from sandyard.spec.runtime.settings import (
    BUCKET_VARIABLE,
    SANDBOX_URL_VARIABLE,
    SETTINGS_KEY,
    TABLE_VARIABLE,
    PlatformSettings,
)
from sandyard.spec.runtime.table import Index
from sandyard_aws.bundling.bundle import LAMBDA, LAMBDA_TARGET, Bundle, Target, build_bundle
from sandyard_aws.resources.compiled_bundle import compile_on_deploy
from sandyard_aws.resources.compliance.kms import grant_key, grant_schedule_key, key_grants, object_encryption
from sandyard_aws.resources.component import Component, ComponentArgs
from sandyard_aws.resources.drift.edited_object import metadata_against_edits
from sandyard_aws.resources.iam import USE_TABLE, allow, grant, service_role, within_partitions
from sandyard_aws.resources.logs import log_group_with_writer


@dataclass(frozen=True, kw_only=True)
class SchedulerArgs(ComponentArgs):
    """The arguments of `Scheduler`."""

    bucket: aws.s3.Bucket
    """The platform's bucket, to which the functions' code and the settings are uploaded."""
    retain: bool = True
    """Whether `pulumi destroy` keeps the table. It also turns on deletion protection and backups."""
    adopt: str | None = None
    """The name of an existing table to import, instead of creating one. It gets the settings that it lacks."""
    target: Target = LAMBDA_TARGET
    """The Python and processor that the functions run on."""
    before_settings_change: Sequence[pulumi.ResourceHook] = ()
    """Pulumi hooks to run before the settings object is updated."""
    sandbox_url: pulumi.Input[str] | None = None
    """With CloudFront, `Ingress.sandbox_url`, through which the console's terminal reaches workspaces."""


class Scheduler(Component):
    """Creates the control plane: a DynamoDB table, and the API, tick and changes functions.

    The tick runs every minute, once `start` is called. It sizes the fleet and the warm pools, and starts image builds.
    """

    table: aws.dynamodb.Table
    """The table of workspaces, hosts, builds and API keys."""
    api: aws.lambda_.Function
    """The function that serves the API."""
    tick: aws.lambda_.Function
    """The function that runs every minute."""
    changes: aws.lambda_.Function
    """The function that compares disks, for the API's `/changes`."""
    api_role: aws.iam.Role
    """The API function's IAM role."""
    tick_role: aws.iam.Role
    """The tick function's IAM role."""
    changes_role: aws.iam.Role
    """The changes function's IAM role."""
    bundle: Bundle
    """The zip of the functions' code, on the deploying machine."""
    code: aws.s3.BucketObjectv2
    """The uploaded zip."""
    compile_function: aws.lambda_.Function
    """The function that adds bytecode to the zip."""
    compilation: aws.lambda_.Invocation
    """Its run for this zip, which writes the copy that the functions are made from."""
    settings: aws.s3.BucketObjectv2
    """The settings that the functions and hosts read. Created by `start`."""
    schedule: aws.scheduler.Schedule
    """The schedule that invokes the tick. Created by `start`."""
    tick_invoke_config: aws.lambda_.FunctionEventInvokeConfig
    """The setting that stops Lambda from retrying a tick."""
    changes_invoke_config: aws.lambda_.FunctionEventInvokeConfig
    """The setting that stops Lambda from retrying a comparison."""

    def __init__(self, name: str, args: SchedulerArgs, opts: pulumi.ResourceOptions | None = None) -> None:
        super().__init__("Scheduler", name, args, opts)
        self._bucket = args.bucket
        self._settings_hooks = pulumi.ResourceHookBinding(before_update=[*args.before_settings_change])
        self.table = self._table(args.retain, args.adopt)
        self.bundle = build_bundle(LAMBDA, args.target)
        self.code = aws.s3.BucketObjectv2(
            f"{name}-lambda-bundle",
            bucket=args.bucket.id,
            key=self.bundle.key,
            source=pulumi.FileAsset(self.bundle.path),
            **object_encryption(self),
            opts=self.child(),
        )
        compiled = compile_on_deploy(self, args.bucket, self.bundle, self.code)
        self.compile_function, self.compilation, self._code_key = compiled
        self.api_role = service_role(self, "api", "lambda")
        self.tick_role = service_role(self, "tick", "lambda")
        for_console = {SANDBOX_URL_VARIABLE: args.sandbox_url} if args.sandbox_url else {}
        # Memory buys processor time, and 1769 MB is one whole core.
        self.api = self._function("api", self.api_role, memory_mb=1769, timeout=60, variables=for_console)
        self.tick = self._function("tick", self.tick_role, memory_mb=1024, timeout=120, variables={})
        # A tick that failed or waited is not worth running: the next one sees all that it would have.
        self.tick_invoke_config = self._no_retries("tick", self.tick)
        indexes = allow(["dynamodb:Query"], [self._index(index) for index in table.INDEXES])
        for role, batches in ((self.api_role, []), (self.tick_role, ["dynamodb:BatchWriteItem"])):
            items = allow([*USE_TABLE, *batches, "dynamodb:DeleteItem"], [self.table.arn])
            grant(self, role, "use-table", items, indexes)
            grant_key(self, role, "dynamodb")
            self.grant_wake_tick(role)  # the tick invokes itself when a resumed workspace finds no capacity
        self._add_changes_function()
        self.register_outputs({"table": self.table.name, "tickFunction": self.tick.name})

    def start(self, settings: pulumi.Input[PlatformSettings]) -> None:
        """Publish the settings and schedule the tick.

        This is a separate step because the settings name the fleet, and the fleet needs the table first.
        """
        content = pulumi.Output.all(settings, self.compliance.kms_key, self.changes.name).apply(
            lambda known: (
                known[0].model_copy(update={"kms_key": known[1], "changes_function": known[2]}).model_dump_json()
            )
        )
        self.settings = aws.s3.BucketObjectv2(
            f"{self.name}-settings",
            bucket=self._bucket.id,
            key=SETTINGS_KEY,
            content=content,
            content_type="application/json",
            metadata=metadata_against_edits(self, self._bucket, SETTINGS_KEY, content),
            **object_encryption(self),
            opts=self.child(hooks=self._settings_hooks, depends_on=key_grants(self, "s3")),
        )
        role = service_role(self, "schedule", "scheduler")
        self.schedule = aws.scheduler.Schedule(
            f"{self.name}-tick",
            schedule_expression="rate(1 minute)",
            flexible_time_window=aws.scheduler.ScheduleFlexibleTimeWindowArgs(mode="OFF"),
            target=aws.scheduler.ScheduleTargetArgs(
                arn=self.tick.arn,
                role_arn=role.arn,
                retry_policy=aws.scheduler.ScheduleTargetRetryPolicyArgs(
                    maximum_retry_attempts=0, maximum_event_age_in_seconds=60
                ),
            ),
            kms_key_arn=self.compliance.kms_key,
            opts=self.child(depends_on=[self.settings, self.grant_wake_tick(role), *grant_schedule_key(self, role)]),
        )

    def grant_wake_tick(self, role: aws.iam.Role) -> aws.iam.RolePolicy:
        """Let `role` invoke the tick function."""
        return grant(self, role, "wake-tick", allow(["lambda:InvokeFunction"], [self.tick.arn]))

    def grant_host_records(self, role: aws.iam.Role) -> aws.iam.RolePolicy:
        """Let `role` use the table's partitions that hosts need. API keys are not among them."""
        grant_key(self, role, "dynamodb")
        builds = within_partitions([table.BUILD_PARTITIONS])
        progress = {"ForAllValues:StringEquals": {"dynamodb:Attributes": list(table.BUILD_PROGRESS)}}
        return grant(
            self,
            role,
            "use-table",
            allow(USE_TABLE, [self.table.arn], within_partitions(table.HOST_PARTITIONS)),
            allow(["dynamodb:GetItem", "dynamodb:Query"], [self.table.arn], builds),
            allow(["dynamodb:UpdateItem"], [self.table.arn], builds | progress),
            # This index needs no condition: its partition key is a host's id, and it contains only keys.
            allow(["dynamodb:Query"], [self._index(table.HOST_INDEX)]),
        )

    def _no_retries(self, purpose: str, function: aws.lambda_.Function) -> aws.lambda_.FunctionEventInvokeConfig:
        """Have Lambda drop an asynchronous invocation that has failed, or has waited for a minute."""
        return aws.lambda_.FunctionEventInvokeConfig(
            f"{self.name}-{purpose}",
            function_name=function.name,
            maximum_retry_attempts=0,
            maximum_event_age_in_seconds=60,
            opts=self.child(),
        )

    def _add_changes_function(self) -> None:
        """Create the function that parses guests' disks. Of the table it may touch only its own leases."""
        self.changes_role = service_role(self, "changes", "lambda")
        # A new account may have no more memory than this.
        self.changes = self._function(
            "changes", self.changes_role, memory_mb=3008, timeout=FUNCTION_SECONDS, variables={}
        )
        # A retry would run after its lease has ended, and so outside its team's limit.
        self.changes_invoke_config = self._no_retries("changes", self.changes)
        leases = allow(["dynamodb:UpdateItem"], [self.table.arn], within_partitions([f"lease#{LEASE_PREFIX}*"]))
        grant(self, self.changes_role, "release-leases", leases)
        grant_key(self, self.changes_role, "dynamodb")
        grant(self, self.api_role, "compare-disks", allow(["lambda:InvokeFunction"], [self.changes.arn]))

    def _index(self, index: Index) -> pulumi.Output[str]:
        return pulumi.Output.concat(self.table.arn, "/index/", index.name)

    def _table(self, retain: bool, adopt: str | None) -> aws.dynamodb.Table:
        keys = {table.PARTITION_KEY, table.SORT_KEY}
        keys.update(name for index in table.INDEXES for name in (index.partition_key, index.sort_key))
        return aws.dynamodb.Table(
            self.name,
            name=adopt,
            billing_mode="PAY_PER_REQUEST",
            hash_key=table.PARTITION_KEY,
            range_key=table.SORT_KEY,
            attributes=[aws.dynamodb.TableAttributeArgs(name=name, type="S") for name in sorted(keys)],
            global_secondary_indexes=[
                aws.dynamodb.TableGlobalSecondaryIndexArgs(
                    name=index.name,
                    key_schemas=[
                        aws.dynamodb.TableGlobalSecondaryIndexKeySchemaArgs(attribute_name=name, key_type=kind)
                        for name, kind in [(index.partition_key, "HASH"), (index.sort_key, "RANGE")]
                    ],
                    projection_type=index.projection,
                )
                for index in table.INDEXES
            ],
            ttl=aws.dynamodb.TableTtlArgs(attribute_name=table.TTL_ATTRIBUTE, enabled=True),
            point_in_time_recovery=aws.dynamodb.TablePointInTimeRecoveryArgs(enabled=retain),
            server_side_encryption=aws.dynamodb.TableServerSideEncryptionArgs(
                enabled=True, kms_key_arn=self.compliance.kms_key
            ),
            deletion_protection_enabled=retain or self.compliance.deletion_protection,
            tags=self.stack_tag(),
            opts=self.protected_child(retain_on_delete=retain, import_=adopt, depends_on=key_grants(self, "dynamodb")),
        )

    def _function(
        self, purpose: str, role: aws.iam.Role, memory_mb: int, timeout: int, variables: Mapping[str, pulumi.Input[str]]
    ) -> aws.lambda_.Function:
        logs, may_log = log_group_with_writer(self, purpose, role)
        target = self.bundle.target
        return aws.lambda_.Function(
            f"{self.name}-{purpose}",
            role=role.arn,
            handler=f"sandyard.scheduler.{purpose}.handler",
            runtime=f"python{target.python}",
            architectures=[target.architecture.replace("aarch64", "arm64")],
            s3_bucket=self.code.bucket,
            s3_key=self._code_key,
            memory_size=memory_mb,
            timeout=timeout,
            environment=aws.lambda_.FunctionEnvironmentArgs(
                variables={TABLE_VARIABLE: self.table.name, BUCKET_VARIABLE: self._bucket.bucket, **variables}
            ),
            kms_key_arn=self.compliance.kms_key,
            logging_config=aws.lambda_.FunctionLoggingConfigArgs(log_format="Text", log_group=logs.name),
            opts=self.child(depends_on=[may_log, self.compilation]),
        )
