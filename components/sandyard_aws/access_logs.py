"""The `AccessLogs` component: the bucket that other services write their access logs to."""

from dataclasses import dataclass
from typing import Any

import pulumi
import pulumi_aws as aws

from sandyard_aws.resources import iam
from sandyard_aws.resources.buckets import block_public_access, require_tls
from sandyard_aws.resources.compliance.cloudfront_logs import CLOUDFRONT_REGION
from sandyard_aws.resources.component import Component, ComponentArgs


@dataclass(frozen=True, kw_only=True)
class AccessLogsArgs(ComponentArgs):
    """The arguments of `AccessLogs`."""

    retain: bool = True
    """Whether the bucket and its logs are kept when the component is deleted."""
    for_cloudfront: bool = False
    """Whether CloudFront may write to it too."""


class AccessLogs(Component):
    """Creates a private bucket for the access logs of load balancers, CloudFront and other buckets in this account.

    It is encrypted with S3's own keys, since load balancers and S3 cannot deliver logs under a customer-managed key.
    """

    destination: pulumi.Output[str]
    """The bucket's name, known once the services may write to it. Pass it as another component's `log_bucket`."""
    bucket: aws.s3.Bucket
    """The bucket."""
    public_access_block: aws.s3.BucketPublicAccessBlock
    """The setting that blocks all public access."""
    policy: aws.s3.BucketPolicy
    """The bucket policy, which requires TLS and lets the services add logs."""
    encryption: aws.s3.BucketServerSideEncryptionConfiguration
    """The default encryption."""
    versioning: aws.s3.BucketVersioning
    """The versioning that keeps a deleted or replaced log."""
    lifecycle: aws.s3.BucketLifecycleConfiguration
    """The rules that expire logs after `compliance.log_retention`."""

    def __init__(self, name: str, args: AccessLogsArgs, opts: pulumi.ResourceOptions | None = None) -> None:
        super().__init__("AccessLogs", name, args, opts)
        name, kept = f"{name}-logs", self.child(retain_on_delete=args.retain)
        self.bucket = aws.s3.Bucket(name, force_destroy=not args.retain, tags=self.stack_tag(), opts=kept)
        # Each setting waits for the one before it, because S3 refuses calls that overlap.
        self.public_access_block = block_public_access(name, self.bucket, kept)
        self.encryption = aws.s3.BucketServerSideEncryptionConfiguration(
            name,
            bucket=self.public_access_block.bucket,
            rules=[{"apply_server_side_encryption_by_default": {"sse_algorithm": "AES256"}}],
            opts=kept,
        )
        self.policy = aws.s3.BucketPolicy(
            name, bucket=self.encryption.bucket, policy=iam.document(*self._statements(args.for_cloudfront)), opts=kept
        )
        self.versioning = aws.s3.BucketVersioning(
            name, bucket=self.policy.bucket, versioning_configuration={"status": "Enabled"}, opts=kept
        )
        self.lifecycle = aws.s3.BucketLifecycleConfiguration(
            name, bucket=self.versioning.bucket, rules=self._lifecycle_rules(), opts=kept
        )
        self.destination = self.policy.bucket
        self.register_outputs({"bucket": self.bucket.bucket})

    def _lifecycle_rules(self) -> list[aws.s3.BucketLifecycleConfigurationRuleArgsDict]:
        return [
            {
                "id": "logs",
                "status": "Enabled",
                "filter": {"prefix": ""},
                "expiration": {"days": self.compliance.log_days},
                "noncurrent_version_expiration": {"noncurrent_days": 7},
                "abort_incomplete_multipart_upload": {"days_after_initiation": 1},
            }
        ]

    def _statements(self, for_cloudfront: bool) -> list[iam.Statement]:
        account = aws.get_caller_identity_output(opts=self.lookup()).account_id
        everything = pulumi.Output.concat(self.bucket.arn, "/*")
        # A load balancer and CloudWatch Logs write below the id of the account that they log for.
        our_folder = pulumi.Output.concat(self.bucket.arn, "/AWSLogs/", account, "/*")
        sources = pulumi.Output.format(
            "arn:{}:logs:{}:{}:delivery-source:*", iam.partition(self), CLOUDFRONT_REGION, account
        )
        our_delivery = {
            "StringEquals": {"aws:SourceAccount": account, "s3:x-amz-acl": "bucket-owner-full-control"},
            "ArnLike": {"aws:SourceArn": sources},
        }
        cloudfront = _may_write("delivery.logs", our_folder, our_delivery) | {"Sid": "AWSLogDeliveryWrite"}
        return [
            require_tls(self.bucket),
            _may_write("logdelivery.elasticloadbalancing", our_folder),
            _may_write("logging.s3", everything, {"StringEquals": {"aws:SourceAccount": account}}),
            *([cloudfront] if for_cloudfront else []),
        ]


def _may_write(service: str, objects: pulumi.Input[str], condition: dict[str, Any] | None = None) -> iam.Statement:
    return iam.allow(["s3:PutObject"], [objects], condition) | {"Principal": {"Service": f"{service}.amazonaws.com"}}
