"""The protections that every bucket of the platform has."""

import pulumi
import pulumi_aws as aws

from sandyard_aws.resources.iam import Statement, deny_everyone


def block_public_access(
    name: str, bucket: aws.s3.Bucket, opts: pulumi.ResourceOptions
) -> aws.s3.BucketPublicAccessBlock:
    return aws.s3.BucketPublicAccessBlock(
        name,
        bucket=bucket.id,
        block_public_acls=True,
        block_public_policy=True,
        ignore_public_acls=True,
        restrict_public_buckets=True,
        opts=opts,
    )


def require_tls(bucket: aws.s3.Bucket) -> Statement:
    """Return the statement of a bucket policy that refuses plain HTTP."""
    everything = [bucket.arn, pulumi.Output.concat(bucket.arn, "/*")]
    return deny_everyone(["s3:*"], everything, {"Bool": {"aws:SecureTransport": "false"}})
