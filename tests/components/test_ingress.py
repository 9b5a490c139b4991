import pulumi

from sandyard.gateway.ready_waiter import MAX_WAIT_SECONDS
from sandyard.spec.runtime.host import GATEWAY_PORT
from sandyard.spec.stack_account import IngressConfig
from sandyard_aws.ingress import Ingress, IngressArgs
from sandyard_aws.platform import Platform, PlatformArgs
from sandyard_aws.stack_config import read_stack
from tests.support.components.pulumi_mocks import run_program, stack_values


def sources(deployment, group):
    group_id = deployment.one("SecurityGroup", group).id
    rules = [each for each in deployment.all("SecurityGroupIngressRule") if each["securityGroupId"] == group_id]
    return {
        (each.inputs.get("cidrIpv4") or each["referencedSecurityGroupId"], each["fromPort"], each["toPort"])
        for each in rules
    }


def test_allow_from_is_the_only_way_to_the_api_commands_and_ports(prod):
    entrance, hosts = (prod.one("SecurityGroup", f"sandyard-{name}").id for name in ("entrance", "host"))
    assert prod.one("LoadBalancer")["securityGroups"] == [entrance]
    assert prod.one("LaunchTemplate")["vpcSecurityGroupIds"] == [hosts]
    assert prod.one("Listener")["port"] == 443
    assert sources(prod, "sandyard-entrance") == {("10.20.0.0/16", 443, 443)}
    assert sources(prod, "sandyard-host") == {(group, GATEWAY_PORT, GATEWAY_PORT) for group in (entrance, hosts)}
    assert sources(prod, "sandyard-ami-build") == set()
    assert not prod.all("FunctionUrl")
    assert prod.one("Permission")["sourceArn"] == prod.one("TargetGroup", "sandyard-api").arn


def test_the_header_the_name_and_the_path_each_lead_to_the_hosts_and_all_else_to_the_api(prod):
    rules = sorted(prod.all("ListenerRule"), key=lambda rule: rule["priority"])
    assert [rule["conditions"] for rule in rules] == [
        [{"hostHeader": {"values": ["api.agents.example.com"]}}],
        [{"httpHeader": {"httpHeaderName": "E2b-Sandbox-Id", "values": ["?*"]}}],
        [{"hostHeader": {"values": ["*-*.agents.example.com"]}}],
        [{"pathPattern": {"values": ["/daytona-sandbox/*"]}}],
    ]
    hosts, api = prod.one("TargetGroup", "sandyard-hosts"), prod.one("TargetGroup", "sandyard-api")
    assert [rule["actions"][0]["targetGroupArn"] for rule in rules] == [api.arn, hosts.arn, hosts.arn, hosts.arn]
    assert prod.one("Group")["targetGroupArns"] == [hosts.arn]
    assert prod.one("Listener")["defaultActions"][0]["targetGroupArn"] == api.arn
    assert api["lambdaMultiValueHeadersEnabled"] is True


def test_the_function_is_attached_only_once_it_may_be_invoked(prod):
    attachment = prod.one("TargetGroupAttachment")
    assert attachment["targetId"] == prod.one("Function", "sandyard-api").arn
    assert attachment.waits_for(prod.one("Permission"))


def test_the_load_balancer_keeps_streams_and_headers_whole(prod):
    balancer = prod.one("LoadBalancer")
    assert (balancer["enableHttp2"], balancer["dropInvalidHeaderFields"], balancer["preserveHostHeader"]) == (
        False,
        False,
        True,
    )
    assert prod.one("Function", "sandyard-api")["timeout"] < balancer["idleTimeout"] == 3600


def test_a_leaving_host_outlasts_a_held_request_and_not_the_providers_ten_minutes_for_destroy(prod):
    assert MAX_WAIT_SECONDS < prod.one("TargetGroup", "sandyard-hosts")["deregistrationDelay"] <= 120


def test_visibility_and_tls(prod, public):
    assert (prod.one("LoadBalancer")["internal"], public.one("LoadBalancer")["internal"]) == (True, False)
    assert public.one("Listener")["protocol"] == "HTTPS"
    assert "TLS13" in public.one("Listener")["sslPolicy"]


def test_nothing_but_its_listener_waits_for_the_slow_load_balancer(prod):
    slow = [prod.one("LoadBalancer"), prod.one("Listener"), *prod.all("BucketLifecycleConfiguration")]
    waiting = {each.type.rpartition(":")[2] for each in prod.resources if any(map(each.waits_for, slow))}
    assert waiting == {"Listener", "ListenerRule", "WebAclAssociation", "BucketLogging"}


def test_alone_and_without_a_domain_it_serves_plain_http_by_header():
    config = IngressConfig(allow_from=["10.0.0.0/8", "192.0.2.7"])
    made = run_program(lambda: Ingress("own", IngressArgs(config=config, vpc_id="vpc-1", subnets={})))
    assert sources(made, "own-entrance") == {("10.0.0.0/8", 80, 80), ("192.0.2.7/32", 80, 80)}
    assert made.one("Listener")["protocol"] == "HTTP"
    assert {rule.name for rule in made.all("ListenerRule")} == {"own-by-header", "own-by-path"}


def test_the_outputs_have_what_peering_needs():
    seen = {}

    def program():
        outputs = Platform("sandyard", PlatformArgs(stack=read_stack())).outputs
        pulumi.Output.from_input(outputs).apply(seen.update)

    made = run_program(program, stack_values("prod"), stack="prod")
    tables = [each.id for each in made.all("RouteTable") if "-entrance-" in each.name]
    assert (seen["vpcId"], seen["vpcCidr"]) == (made.one("Vpc").id, "10.40.0.0/16")
    assert sorted(seen["entranceRouteTables"]) == sorted(tables)
    assert len(tables) == 2
