"""The `Storage` component: the platform's S3 bucket."""

from collections.abc import Sequence
from dataclasses import dataclass

import pulumi
import pulumi_aws as aws

from sandyard.spec.egress.policy import PROXY_ROOT_KEY
from sandyard.spec.runtime.changes import (
    CHANGES_PREFIX,
    IMAGE_INDEXES_PREFIX,
    KEEP_IMAGE_INDEXES_DAYS,
    KEEP_REPORTS_DAYS,
    REPORTS_PREFIX,
)
from sandyard.spec.runtime.settings import BUILD_LOGS_PREFIX, GUEST_FILES_PREFIX, SETTINGS_KEY
from sandyard.spec.runtime.snapshots import (
    COLLECTOR_PREFIX,
    HOLDS_PREFIX,
    MANIFESTS_PREFIX,
    PACKS_PREFIX,
    SECRETS_PREFIX,
    SNAPSHOTS_PREFIX,
)
from sandyard.spec.runtime.templates import (
    KEEP_UPLOADS_DAYS,
    LOGINS_PREFIX,
    TEAM_TAG,
    UPLOADS_PREFIX,
    contexts_prefix,
    template_id,
)
from sandyard.spec.runtime.trace import ARCHIVE_PREFIX, INCOMING_PREFIX, TRACES_PREFIX, TraceSettings
from sandyard.spec.runtime.version_manifest import manifest_key
from sandyard.spec.stack.sections.data import DataConfig
from sandyard_aws.resources.adoption import mark_as_adopted
from sandyard_aws.resources.buckets import block_public_access, require_tls
from sandyard_aws.resources.compliance.kms import grant_key, key_grants
from sandyard_aws.resources.component import Component, ComponentArgs
from sandyard_aws.resources.iam import HOST_TAG_KEY, HOST_TAG_VALUE, Statement, allow, deny_everyone, document, grant


@dataclass(frozen=True, kw_only=True)
class StorageArgs(ComponentArgs):
    """The arguments of `Storage`."""

    retain: bool = True
    """Whether `pulumi destroy` keeps the bucket and its contents."""
    keep_traces_days: int = TraceSettings().keep_days
    """How many days traces are kept."""
    undo_days: int = DataConfig().undo_days
    """For how many days a deleted or replaced object can be restored."""
    adopt: str | None = None
    """The name of an existing bucket to import, instead of creating one."""
    log_bucket: pulumi.Input[str] | None = None
    """The name of a bucket for this one's access logs, such as `AccessLogs.destination`."""


def _lifecycle_rules(args: StorageArgs) -> list[aws.s3.BucketLifecycleConfigurationRuleArgsDict]:
    """Return the bucket's expiry rules. Where two cover an object, S3 applies the shorter time."""
    rules: list[aws.s3.BucketLifecycleConfigurationRuleArgsDict] = [
        {
            "id": "traces",
            "status": "Enabled",
            "filter": {"prefix": TRACES_PREFIX},
            "expiration": {"days": args.keep_traces_days},
        },
        {
            "id": "unfinished-uploads",
            "status": "Enabled",
            "filter": {"prefix": ""},
            "abort_incomplete_multipart_upload": {"days_after_initiation": 1},
        },
    ]
    # The tick deletes a registry's login when its build ends. The rule is for one whose build was never queued.
    short_lived = [
        ("uploads", UPLOADS_PREFIX, KEEP_UPLOADS_DAYS),
        ("logins", LOGINS_PREFIX, 1),
        ("changes", REPORTS_PREFIX, KEEP_REPORTS_DAYS),
        ("image-indexes", IMAGE_INDEXES_PREFIX, KEEP_IMAGE_INDEXES_DAYS),
    ]
    for name, prefix, days in short_lived:
        rules.append(
            {
                "id": name,
                "status": "Enabled",
                "filter": {"prefix": prefix},
                "expiration": {"days": days},
                "noncurrent_version_expiration": {"noncurrent_days": 1},
            }
        )
    # The tick deletes or replaces its working files every minute, and delete markers slow a listing down.
    windows = [
        ("undo", "", args.undo_days),
        ("undo-incoming", INCOMING_PREFIX, 1),
        ("undo-collector", COLLECTOR_PREFIX, 1),
    ]
    for name, prefix, days in windows:
        rules.append(
            {
                "id": name,
                "status": "Enabled",
                "filter": {"prefix": prefix},
                "noncurrent_version_expiration": {"noncurrent_days": days},
                "expiration": {"expired_object_delete_marker": True},
            }
        )
    return rules


def _encryption_rule(key: str | None) -> aws.s3.BucketServerSideEncryptionConfigurationRuleArgsDict:
    if not key:
        return {"apply_server_side_encryption_by_default": {"sse_algorithm": "AES256"}}
    return {
        "apply_server_side_encryption_by_default": {"sse_algorithm": "aws:kms", "kms_master_key_id": key},
        "bucket_key_enabled": True,  # or S3 would call KMS, at a price and within its quota, for every request
    }


class Storage(Component):
    """Creates the bucket for code, settings, image sources, templates' uploads, snapshots and traces.

    It is private, encrypted and versioned. Hosts can add objects, but can never replace or delete one.
    """

    bucket: aws.s3.Bucket
    """The bucket."""
    public_access_block: aws.s3.BucketPublicAccessBlock
    """The setting that blocks all public access."""
    policy: aws.s3.BucketPolicy
    """The bucket policy, which requires TLS and stops hosts from replacing or deleting objects."""
    encryption: aws.s3.BucketServerSideEncryptionConfiguration
    """The default encryption, with `compliance.kms_key` or else with keys that S3 manages."""
    versioning: aws.s3.BucketVersioning
    """The versioning that lets a deleted object be restored."""
    lifecycle: aws.s3.BucketLifecycleConfiguration
    """The rules that expire traces, old versions and unfinished uploads."""
    adoption: aws.s3.BucketObjectv2 | None = None
    """The object that says which stack has adopted the bucket, if `adopt` is given."""
    logging: aws.s3.BucketLogging | None = None
    """The setting that sends access logs to `log_bucket`, if that is given."""
    upload_role: aws.iam.Role
    """The role whose sessions clients get, to upload an image's files. Created by `grant_upload_sessions`."""

    def __init__(self, name: str, args: StorageArgs, opts: pulumi.ResourceOptions | None = None) -> None:
        super().__init__("Storage", name, args, opts)
        # A retained bucket must keep its policy and other protections too.
        kept = self.child(retain_on_delete=args.retain)
        self.bucket = aws.s3.Bucket(
            name,
            bucket=args.adopt,
            force_destroy=not args.retain,
            tags=self.stack_tag(),
            opts=self.protected_child(retain_on_delete=args.retain, import_=args.adopt),
        )
        self.public_access_block = block_public_access(name, self.bucket, kept)
        self.policy = aws.s3.BucketPolicy(
            name,
            bucket=self.public_access_block.bucket,  # S3 refuses the two calls when they overlap
            policy=document(*self._denials()),
            opts=kept,
        )
        self.encryption = aws.s3.BucketServerSideEncryptionConfiguration(
            name,
            bucket=self.policy.bucket,
            rules=[_encryption_rule(self.compliance.kms_key)],
            opts=self.child(retain_on_delete=args.retain, depends_on=key_grants(self, "s3")),
        )
        self.versioning = aws.s3.BucketVersioning(
            name, bucket=self.encryption.bucket, versioning_configuration={"status": "Enabled"}, opts=kept
        )
        self.lifecycle = aws.s3.BucketLifecycleConfiguration(
            name,
            bucket=self.encryption.bucket,
            rules=_lifecycle_rules(args),
            opts=self.child(retain_on_delete=args.retain, depends_on=[self.versioning]),
        )
        if args.adopt:
            self.adoption = mark_as_adopted(self, self.bucket.id)
        if args.log_bucket:
            self.logging = aws.s3.BucketLogging(
                name,
                bucket=self.lifecycle.bucket,
                target_bucket=args.log_bucket,
                target_prefix="s3/",
                opts=self.child(),
            )
        self.register_outputs({"bucket": self.bucket.bucket})

    def grant_read_settings(self, role: aws.iam.Role) -> aws.iam.RolePolicy:
        """Let `role` read the platform's settings."""
        return self._grant(role, "read-settings", allow(["s3:GetObject"], [self._objects(SETTINGS_KEY)]))

    def grant_add_to_traces(self, role: aws.iam.Role) -> aws.iam.RolePolicy:
        """Let `role` upload new trace segments, but not read, replace or delete any."""
        return self._grant(role, "add-to-traces", self._create_only(INCOMING_PREFIX))

    def grant_read_traces(self, role: aws.iam.Role) -> aws.iam.RolePolicy:
        """Let `role` read traces, but not change any."""
        return self._grant(role, "read-traces", self._list(), allow(["s3:GetObject"], self._below(TRACES_PREFIX)))

    def grant_compact_traces(self, role: aws.iam.Role) -> aws.iam.RolePolicy:
        """Let `role` read and delete traces, and write the merged archive of each."""
        archive = allow(["s3:PutObject"], self._below(ARCHIVE_PREFIX))
        return self._grant(role, "compact-traces", self._list(), self._read_and_delete(TRACES_PREFIX), archive)

    def grant_add_snapshots(self, role: aws.iam.Role) -> aws.iam.RolePolicy:
        """Let `role` read and add snapshots, base files and the proxy's root certificate, and add build logs."""
        read = allow(["s3:GetObject"], self._below(SNAPSHOTS_PREFIX, GUEST_FILES_PREFIX, PROXY_ROOT_KEY))
        create = self._create_only(
            *(MANIFESTS_PREFIX, PACKS_PREFIX, SECRETS_PREFIX, HOLDS_PREFIX),
            *(BUILD_LOGS_PREFIX, GUEST_FILES_PREFIX, PROXY_ROOT_KEY),
        )
        return self._grant(role, "add-snapshots", self._list(), read, create)

    def grant_collect_snapshots(self, role: aws.iam.Role) -> aws.iam.RolePolicy:
        """Let `role` read and delete snapshots, build logs and base files, for garbage collection."""
        remove = self._read_and_delete(SNAPSHOTS_PREFIX, BUILD_LOGS_PREFIX, GUEST_FILES_PREFIX)
        progress = allow(["s3:PutObject"], self._below(COLLECTOR_PREFIX))
        return self._grant(role, "collect-snapshots", self._list(), remove, progress)

    def grant_compare_disks(self, role: aws.iam.Role) -> aws.iam.RolePolicy:
        """Let `role` read snapshots, and write reports of their changes and the indexes that speed those up."""
        read = allow(["s3:GetObject"], self._below(SNAPSHOTS_PREFIX, IMAGE_INDEXES_PREFIX))
        return self._grant(
            role, "compare-disks", self._list(), read, allow(["s3:PutObject"], self._below(CHANGES_PREFIX))
        )

    def grant_read_changes(self, role: aws.iam.Role) -> aws.iam.RolePolicy:
        """Let `role` read the reports of disks' changes, but not the disks."""
        return self._grant(role, "read-changes", self._list(), allow(["s3:GetObject"], self._below(REPORTS_PREFIX)))

    def grant_submit_templates(self, role: aws.iam.Role) -> aws.iam.RolePolicy:
        """Let `role` sign URLs for templates' uploads, store registry logins but not read them, and read build logs."""
        read = allow(["s3:GetObject"], self._below(UPLOADS_PREFIX, BUILD_LOGS_PREFIX))
        upload = allow(["s3:PutObject"], self._below(UPLOADS_PREFIX))
        return self._grant(role, "submit-templates", self._list(), read, upload, self._create_only(LOGINS_PREFIX))

    def grant_upload_sessions(self, role: aws.iam.Role) -> aws.iam.RolePolicy:
        """Let `role` give a client credentials for one team's folder of uploads. This creates `upload_role`.

        Daytona's SDKs upload an image's local files with an S3 client of their own, for which no URL can be signed.
        """
        actions = ["sts:AssumeRole", "sts:TagSession"]
        trust = document({"Effect": "Allow", "Action": actions, "Principal": {"AWS": role.arn}})
        self.upload_role = aws.iam.Role(f"{self.name}-upload", assume_role_policy=trust, opts=self.child())
        self.roles["upload"] = self.upload_role
        own = contexts_prefix(f"${{aws:PrincipalTag/{TEAM_TAG}}}")
        # S3 takes a missing object's key as the prefix, and so answers 404, which the SDK needs.
        find = allow(["s3:ListBucket"], [self.bucket.arn], {"StringLike": {"s3:prefix": f"{own}*"}})
        write = allow(["s3:GetObject", "s3:PutObject", "s3:AbortMultipartUpload"], self._below(own))
        self._grant(self.upload_role, "upload-contexts", find, write)
        return grant(self, role, "upload-sessions", allow(actions, [self.upload_role.arn]))

    def grant_build_templates(
        self, role: aws.iam.Role, only_team: str | None = None, except_teams: Sequence[str] = ()
    ) -> aws.iam.RolePolicy:
        """Let `role` read templates' uploads and registry logins: one team's, or those of all but some.

        It may also read versions' manifests, which a build needs of the version that it starts from.
        """

        def of(team: str) -> list[pulumi.Output[str]]:
            return self._below(f"{UPLOADS_PREFIX}{team}/", LOGINS_PREFIX + template_id(team, ""))

        read = allow(["s3:GetObject"], of(only_team) if only_team else self._below(UPLOADS_PREFIX, LOGINS_PREFIX))
        manifests = allow(["s3:GetObject"], [self._objects(manifest_key("*", "*"))])
        others = [arn for team in except_teams for arn in of(team)]
        denials = [allow(["s3:GetObject"], others) | {"Effect": "Deny"}] if others else []
        return self._grant(role, "build-templates", read, manifests, *denials)

    def grant_erase_logins(self, role: aws.iam.Role) -> aws.iam.RolePolicy:
        """Let `role` delete every version of a registry login, so that it cannot be restored."""
        find = allow(["s3:ListBucketVersions"], [self.bucket.arn], {"StringLike": {"s3:prefix": f"{LOGINS_PREFIX}*"}})
        return self._grant(role, "erase-logins", find, allow(["s3:DeleteObjectVersion"], self._below(LOGINS_PREFIX)))

    def _grant(self, role: aws.iam.Role, purpose: str, *statements: Statement) -> aws.iam.RolePolicy:
        """Attach a policy to `role`, and let it use the key that the objects are encrypted with."""
        grant_key(self, role, "s3")
        return grant(self, role, purpose, *statements)

    def _list(self) -> Statement:
        """Allow listing the whole bucket. With a condition on the prefix, a missing object would give 403, not 404."""
        return allow(["s3:ListBucket"], [self.bucket.arn])

    def _create_only(self, *prefixes: str) -> Statement:
        """Allow only puts with If-None-Match, which S3 refuses where the key has a current version."""
        return allow(["s3:PutObject"], self._below(*prefixes), {"Null": {"s3:if-none-match": "false"}})

    def _read_and_delete(self, *prefixes: str) -> Statement:
        return allow(["s3:GetObject", "s3:DeleteObject"], self._below(*prefixes))

    def _below(self, *prefixes: str) -> list[pulumi.Output[str]]:
        return [self._objects(f"{prefix}*") for prefix in prefixes]

    def _denials(self) -> list[Statement]:
        """Return the bucket policy's Deny statements, which apply whatever a host's role is granted later."""
        everything = self._objects("*")
        is_host = {"StringEquals": {f"aws:PrincipalTag/{HOST_TAG_KEY}": HOST_TAG_VALUE}}
        return [
            require_tls(self.bucket),
            deny_everyone(["s3:DeleteObject", "s3:DeleteObjectVersion"], [everything], is_host),
            deny_everyone(["s3:Put*", "s3:Delete*"], [self.bucket.arn], is_host),  # an expiry rule would erase too
            deny_everyone(["s3:PutObject"], [everything], is_host | {"Null": {"s3:if-none-match": "true"}}),
        ]

    def _objects(self, pattern: str) -> pulumi.Output[str]:
        return pulumi.Output.concat(self.bucket.arn, "/", pattern)
