"""An AWS WAF web ACL for the load balancer, and its log."""

# pulumi_aws loads wafv2 when it is first used, which takes a second. A stack without WAF should not pay that.
from __future__ import annotations

from dataclasses import dataclass

import pulumi
import pulumi_aws as aws
from pulumi_aws import wafv2

from sandyard_aws.resources.component import Component
from sandyard_aws.resources.logs import log_group

# AWS's core rule set is left out: it refuses bodies over 8 KB, and much that commands and source code contain.
RULE_SET = "AWSManagedRulesKnownBadInputsRuleSet"
# A body is a command or a file, which may quote an exploit for good reasons. So these are logged, and not blocked.
BODY_RULES = ("JavaDeserializationRCE_BODY", "Log4JRCE_BODY", "ReactJSRCE_BODY")
# WAF logs every header and the query, and these can contain keys and tokens.
SECRET_HEADERS = (
    "authorization",
    "cookie",
    "e2b-traffic-access-token",
    "referer",
    "x-access-token",
    "x-api-key",
    "x-daytona-preview-token",
    "sec-websocket-protocol",
)


@dataclass(frozen=True)
class WebFirewall:
    """A web ACL, and the setting that logs the requests that its rules match."""

    acl: wafv2.WebAcl
    logging: wafv2.WebAclLoggingConfiguration


def create_web_firewall(owner: Component) -> WebFirewall:
    """Create a web ACL that blocks known exploits and allows everything else."""
    acl = wafv2.WebAcl(
        owner.name,
        scope="REGIONAL",
        default_action={"allow": {}},
        # The log's own redaction does not cover a rule that inspects all headers, as these do.
        data_protection_config={
            "data_protections": [
                {"action": "SUBSTITUTION", "field": {"field_type": "SINGLE_HEADER", "field_keys": SECRET_HEADERS}},
                {"action": "SUBSTITUTION", "field": {"field_type": "QUERY_STRING"}},
            ]
        },
        rules=[
            {
                "name": "known-bad-inputs",
                "priority": 100,
                "override_action": {"none": {}},
                "statement": {
                    "managed_rule_group_statement": {
                        "vendor_name": "AWS",
                        "name": RULE_SET,
                        "rule_action_overrides": [
                            {"name": name, "action_to_use": {"count": {}}} for name in BODY_RULES
                        ],
                    }
                },
                # A sampled request is one more place that a key could reach.
                "visibility_config": {
                    "metric_name": "known-bad-inputs",
                    "cloudwatch_metrics_enabled": True,
                    "sampled_requests_enabled": False,
                },
            }
        ],
        visibility_config={
            "metric_name": owner.name,
            "cloudwatch_metrics_enabled": True,
            "sampled_requests_enabled": False,
        },
        opts=owner.child(),
    )
    return WebFirewall(acl, _log_matches(owner, acl))


def _log_matches(owner: Component, acl: wafv2.WebAcl) -> wafv2.WebAclLoggingConfiguration:
    group = log_group(owner, "waf", pulumi.Output.concat("aws-waf-logs-", acl.name))  # WAF requires this prefix
    redacted: list[wafv2.WebAclLoggingConfigurationRedactedFieldArgsDict] = [
        {"single_header": {"name": name}} for name in SECRET_HEADERS
    ]
    return wafv2.WebAclLoggingConfiguration(
        owner.name,
        resource_arn=acl.arn,
        log_destination_configs=[group.arn],
        redacted_fields=[*redacted, {"query_string": {}}],
        logging_filter={
            "default_behavior": "DROP",
            "filters": [
                {
                    "behavior": "KEEP",
                    "requirement": "MEETS_ANY",
                    "conditions": [{"action_condition": {"action": action}} for action in ("BLOCK", "COUNT")],
                }
            ],
        },
        opts=owner.child(),
    )


def associate_web_acl(
    owner: Component, acl_arn: pulumi.Input[str], balancer: aws.lb.LoadBalancer
) -> wafv2.WebAclAssociation:
    """Put a web ACL in front of the load balancer, through which CloudFront's requests pass too."""
    # Deleting an association removes whichever web ACL the load balancer has, so the old one must go first.
    first_the_old = owner.child(delete_before_replace=True)
    return wafv2.WebAclAssociation(owner.name, web_acl_arn=acl_arn, resource_arn=balancer.arn, opts=first_the_old)
