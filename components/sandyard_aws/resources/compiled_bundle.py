"""Adds bytecode to the functions' zip in the account, so that the upload is the same from every deployer."""

from typing import NamedTuple

import pulumi
import pulumi_aws as aws

from sandyard_aws.bundling.bundle import Bundle
from sandyard_aws.resources import iam
from sandyard_aws.resources.compliance.kms import key_statements
from sandyard_aws.resources.component import Component
from sandyard_aws.resources.deploy_function import invoke_on_deploy

_SUFFIX = ".compiled.zip"


class CompiledBundle(NamedTuple):
    """The function that compiles a bundle, and its run. The copy at `key` exists once that has ended."""

    function: aws.lambda_.Function
    invocation: aws.lambda_.Invocation
    key: str


def compile_on_deploy(
    owner: Component, bucket: aws.s3.Bucket, bundle: Bundle, upload: aws.s3.BucketObjectv2
) -> CompiledBundle:
    """Have a function with the bundle's own Python write a copy of it that has bytecode."""
    key = bundle.key.removesuffix(".zip") + _SUFFIX
    bundles = pulumi.Output.concat(bucket.arn, "/", bundle.key.rpartition("/")[0], "/*")
    function, invocation = invoke_on_deploy(
        owner,
        "compile",
        module="compile_bundle",
        grant="copy-bundles",
        statements=[
            iam.allow(["s3:GetObject"], [bundles]),
            iam.allow(["s3:PutObject", "s3:DeleteObject"], [pulumi.Output.concat(bundles, _SUFFIX)]),
            *key_statements(owner, "s3"),
        ],
        event={"bucket": upload.bucket, "source": upload.key, "target": key, "kmsKey": owner.compliance.kms_key},
        python=bundle.target.python,
    )
    return CompiledBundle(function, invocation, key)
