"""The `Ingress` component: the load balancer through which clients reach the API and the workspaces."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import pulumi
import pulumi_aws as aws

from sandyard.spec.runtime.daytona import GATEWAY_PATH
from sandyard.spec.runtime.host import GATEWAY_HEALTH_PATH, GATEWAY_PORT
from sandyard.spec.stack_account import IngressConfig
from sandyard_aws.resources.cloudfront import API, ROUTE_HEADER, SANDBOX, CloudFrontDistributions, admit_cloudfront
from sandyard_aws.resources.compliance.cloudfront_logs import CloudFrontLogs, log_distributions
from sandyard_aws.resources.compliance.waf import WebFirewall, associate_web_acl, create_web_firewall
from sandyard_aws.resources.component import Component, ComponentArgs
from sandyard_aws.resources.dns import IssuedCertificate, create_alias_record, find_zone, issue_certificate

WORKSPACE_HEADER = "E2b-Sandbox-Id"
# Below the gateway's keep-alive, or the load balancer would reuse connections that the gateway is closing.
IDLE_SECONDS = 3600
# Auto Scaling may wait all of this, and bill for it, even for an idle host. The tick has already waited for the streams
# that the host relayed.
DRAIN_SECONDS = 120
TLS_POLICY = "ELBSecurityPolicy-TLS13-1-2-Res-2021-06"


@dataclass(frozen=True, kw_only=True)
class IngressArgs(ComponentArgs):
    """The arguments of `Ingress`."""

    config: IngressConfig
    """The stack file's `ingress` section: visibility, allowed addresses, domain and certificate."""
    vpc_id: pulumi.Input[str]
    """The id of the VPC that the load balancer is in."""
    subnets: Mapping[str, pulumi.Input[str]]
    """The ids of the load balancer's subnets, by zone. It needs at least two."""
    after: Sequence[pulumi.Resource] = ()
    """Resources that must exist first. A public load balancer or CloudFront needs the internet gateway."""
    log_bucket: pulumi.Input[str] | None = None
    """The name of a bucket for the load balancer's and CloudFront's access logs, such as `AccessLogs.destination`."""


class Ingress(Component):
    """Receives all client traffic on one Application Load Balancer, directly or through CloudFront.

    Requests for a workspace go to the hosts, and all others to the API function. Only `allow_from` may connect.
    """

    api_url: pulumi.Output[str]
    """The URL of the API, for the SDK's `E2B_API_URL`."""
    sandbox_url: pulumi.Output[str]
    """The URL for commands and files in workspaces, for the SDK's `E2B_SANDBOX_URL`."""
    dns_name: pulumi.Output[str]
    """The load balancer's DNS name."""
    port: int
    """The port that the load balancer listens on: 443 with a certificate, otherwise 80."""
    certificate_arn: pulumi.Input[str] | None
    """The ARN of the listener's certificate, if it has one."""
    security_group: aws.ec2.SecurityGroup
    """The load balancer's security group."""
    load_balancer: aws.lb.LoadBalancer
    """The Application Load Balancer."""
    listener: aws.lb.Listener
    """The load balancer's only listener."""
    api_targets: aws.lb.TargetGroup
    """The target group of the API function."""
    host_targets: aws.lb.TargetGroup
    """The target group of the hosts."""
    cloudfront: CloudFrontDistributions | None
    """The CloudFront distributions, if `visibility` is `cloudfront`."""
    client_rules: dict[str, aws.vpc.SecurityGroupIngressRule]
    """The rules that let clients in, by entry of `allow_from`. Empty with CloudFront."""
    host_rules: list[aws.vpc.SecurityGroupEgressRule | aws.vpc.SecurityGroupIngressRule]
    """The rules that let the load balancer reach hosts. Created by `connect_hosts`."""
    listener_rules: dict[str, aws.lb.ListenerRule]
    """The listener's rules: `by-header`, `by-path` (not with CloudFront), `by-name` and `api-by-name` (domain)."""
    api_permission: aws.lambda_.Permission
    """The permission for the load balancer to invoke the API function. Created by `connect_api`."""
    api_attachment: aws.lb.TargetGroupAttachment
    """The API function's place in `api_targets`. Created by `connect_api`."""
    cloudfront_security_group: aws.ec2.SecurityGroup | None = None
    """The load balancer's second security group, which lets CloudFront in."""
    cloudfront_rule: aws.vpc.SecurityGroupIngressRule | None = None
    """That group's one rule."""
    issued_certificate: IssuedCertificate | None = None
    """The certificate and its validation, if `zone` is given without `certificate`."""
    alias_record: aws.route53.Record | None = None
    """The record that points `*.<domain>` at the load balancer, if `zone` is given."""
    web_firewall: WebFirewall | None = None
    """The web ACL and its logging, with `compliance.waf`."""
    web_acl_association: "aws.wafv2.WebAclAssociation | None" = None
    """The association of that web ACL, or of `compliance.web_acl`, with the load balancer."""
    cloudfront_logs: CloudFrontLogs | None = None
    """The delivery of CloudFront's access logs, if `log_bucket` is given."""

    def __init__(self, name: str, args: IngressArgs, opts: pulumi.ResourceOptions | None = None) -> None:
        super().__init__("Ingress", name, args, opts)
        config = args.config
        if config.contradiction:
            raise pulumi.RunError(f"Ingress {name!r}: {config.contradiction}")
        self.port = 443 if config.has_certificate else 80
        uses_cloudfront = config.visibility == "cloudfront"
        self.security_group = aws.ec2.SecurityGroup(
            f"{name}-entrance", vpc_id=args.vpc_id, description="Who may reach sandyard", opts=self.child()
        )
        self.client_rules, self.host_rules, self.listener_rules = {}, [], {}
        groups = [self.security_group]
        if uses_cloudfront:
            self.cloudfront_security_group, self.cloudfront_rule = admit_cloudfront(self, args.vpc_id)
            groups.append(self.cloudfront_security_group)
        for source in [] if uses_cloudfront else config.allow_from:
            self.client_rules[str(source)] = aws.vpc.SecurityGroupIngressRule(
                f"{name}-from-{source}",
                security_group_id=self.security_group.id,
                cidr_ipv4=None if isinstance(source, str) else str(source),
                prefix_list_id=source if isinstance(source, str) else None,
                ip_protocol="tcp",
                from_port=self.port,
                to_port=self.port,
                opts=self.child(),
            )
        self.load_balancer = aws.lb.LoadBalancer(
            name,
            load_balancer_type="application",
            internal=config.visibility != "public",
            subnets=list(args.subnets.values()),
            security_groups=[group.id for group in groups],
            idle_timeout=IDLE_SECONDS,
            enable_http2=False,  # it closes a connection, and its open streams, after 10,000 requests
            drop_invalid_header_fields=False,  # file metadata travels in headers whose names may hold _ and .
            preserve_host_header=True,
            access_logs={"enabled": True, "bucket": args.log_bucket} if args.log_bucket else None,
            enable_deletion_protection=self.compliance.deletion_protection,
            opts=self.protected_child(depends_on=list(args.after)),
        )
        self._add_web_firewall()
        self.api_targets = aws.lb.TargetGroup(
            f"{name}-api", target_type="lambda", lambda_multi_value_headers_enabled=True, opts=self.child()
        )
        self.host_targets = aws.lb.TargetGroup(
            f"{name}-hosts",
            vpc_id=args.vpc_id,
            port=GATEWAY_PORT,
            protocol="HTTP",
            deregistration_delay=DRAIN_SECONDS,
            health_check=aws.lb.TargetGroupHealthCheckArgs(
                path=GATEWAY_HEALTH_PATH, interval=5, timeout=3, healthy_threshold=2, unhealthy_threshold=2
            ),
            opts=self.child(),
        )
        self.certificate_arn = config.certificate
        if config.zone and config.domain:
            zone_id = find_zone(config, self.lookup())
            if not config.certificate:
                self.issued_certificate = issue_certificate(self, config.domain, zone_id)
                self.certificate_arn = self.issued_certificate.validation.certificate_arn
            self.alias_record = create_alias_record(self, config.domain, zone_id, self.load_balancer)
        self._listen(config)
        self.cloudfront = (
            CloudFrontDistributions(self, self.load_balancer, config.ranges, [*args.after, self.listener])
            if uses_cloudfront
            else None
        )
        if self.cloudfront and args.log_bucket:
            distributions = {API: self.cloudfront.api, SANDBOX: self.cloudfront.sandbox}
            self.cloudfront_logs = log_distributions(self, distributions, args.log_bucket)

        self.dns_name = self.load_balancer.dns_name
        self.api_url = self._url("api", config)
        self.sandbox_url = self._url("sandbox", config)
        self.register_outputs({"apiUrl": self.api_url, "sandboxUrl": self.sandbox_url, "dnsName": self.dns_name})

    def connect_api(self, function: aws.lambda_.Function) -> None:
        """Register the API function with the load balancer, and let the load balancer invoke it."""
        self.api_permission = aws.lambda_.Permission(
            f"{self.name}-entrance",
            function=function.name,
            action="lambda:InvokeFunction",
            principal="elasticloadbalancing.amazonaws.com",
            source_arn=self.api_targets.arn,
            opts=self.child(),
        )
        self.api_attachment = aws.lb.TargetGroupAttachment(
            f"{self.name}-api",
            target_group_arn=self.api_targets.arn,
            target_id=function.arn,
            opts=self.child(depends_on=[self.api_permission]),
        )

    def connect_hosts(self, hosts: aws.ec2.SecurityGroup) -> None:
        """Let the load balancer reach the gateway port of the hosts in that security group.

        Call it once for each group, however many fleets share that.
        """
        suffix = f"-{hosts.pulumi_resource_name}" if self.host_rules else ""
        for rule, group, other, direction in [
            (aws.vpc.SecurityGroupEgressRule, self.security_group, hosts, "entrance-to-hosts"),
            (aws.vpc.SecurityGroupIngressRule, hosts, self.security_group, "hosts-from-entrance"),
        ]:
            made = rule(
                f"{self.name}-{direction}{suffix}",
                security_group_id=group.id,
                referenced_security_group_id=other.id,
                ip_protocol="tcp",
                from_port=GATEWAY_PORT,
                to_port=GATEWAY_PORT,
                opts=self.child(),
            )
            self.host_rules.append(made)

    def _add_web_firewall(self) -> None:
        self.web_firewall = create_web_firewall(self) if self.compliance.waf else None
        if acl_arn := self.web_firewall.acl.arn if self.web_firewall else self.compliance.web_acl:
            self.web_acl_association = associate_web_acl(self, acl_arn, self.load_balancer)

    def _listen(self, config: IngressConfig) -> None:
        self.listener = aws.lb.Listener(
            self.name,
            load_balancer_arn=self.load_balancer.arn,
            port=self.port,
            protocol="HTTPS" if config.has_certificate else "HTTP",
            certificate_arn=self.certificate_arn,
            ssl_policy=TLS_POLICY if config.has_certificate else None,
            default_actions=[aws.lb.ListenerDefaultActionArgs(type="forward", target_group_arn=self.api_targets.arn)],
            # A load balancer has one listener a port.
            opts=self.child(delete_before_replace=True),
        )
        if config.has_certificate:
            # Ahead of the header's rule, so that no workspace ever answers under the API's name.
            self._forward("api-by-name", 5, _has_host(f"api.{config.domain}"), self.api_targets)
        # Two rules, because the conditions of one must all hold.
        header = (ROUTE_HEADER, SANDBOX) if config.visibility == "cloudfront" else (WORKSPACE_HEADER, "?*")
        self._forward("by-header", 10, _has_header(*header), self.host_targets)
        if config.domain:
            self._forward("by-name", 20, _has_host(f"*-*.{config.domain}"), self.host_targets)
        if config.visibility != "cloudfront":  # there, Daytona's clients are given the workspaces' distribution
            self._forward("by-path", 30, _has_path(f"{GATEWAY_PATH}/*"), self.host_targets)

    def _forward(
        self, how: str, priority: int, condition: aws.lb.ListenerRuleConditionArgs, targets: aws.lb.TargetGroup
    ) -> None:
        self.listener_rules[how] = aws.lb.ListenerRule(
            f"{self.name}-{how}",
            listener_arn=self.listener.arn,
            priority=priority,
            conditions=[condition],
            actions=[aws.lb.ListenerRuleActionArgs(type="forward", target_group_arn=targets.arn)],
            opts=self.child(),
        )

    def _url(self, label: str, config: IngressConfig) -> pulumi.Output[str]:
        if self.cloudfront:
            distribution = self.cloudfront.sandbox if label == SANDBOX else self.cloudfront.api
            return pulumi.Output.concat("https://", distribution.domain_name)
        if config.has_certificate:
            return pulumi.Output.from_input(f"https://{label}.{config.domain}")
        return pulumi.Output.concat("http://", self.dns_name)


def _has_header(name: str, pattern: str) -> aws.lb.ListenerRuleConditionArgs:
    header = aws.lb.ListenerRuleConditionHttpHeaderArgs(http_header_name=name, values=[pattern])
    return aws.lb.ListenerRuleConditionArgs(http_header=header)


def _has_path(pattern: str) -> aws.lb.ListenerRuleConditionArgs:
    return aws.lb.ListenerRuleConditionArgs(path_pattern=aws.lb.ListenerRuleConditionPathPatternArgs(values=[pattern]))


def _has_host(pattern: str) -> aws.lb.ListenerRuleConditionArgs:
    return aws.lb.ListenerRuleConditionArgs(host_header=aws.lb.ListenerRuleConditionHostHeaderArgs(values=[pattern]))
