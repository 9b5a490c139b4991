"""Translates the egress policy into rules for DNS Firewall and Network Firewall, and predicts their verdicts."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal, Self

from sandyard.spec.base import StoredRecord
from sandyard.spec.egress.decision import Verdict, decide
from sandyard.spec.egress.names import HTTP_PORT, HTTPS_PORT, INTERNET, WEB_PORTS, Rule, matches, parse_rule
from sandyard.spec.egress.policy import EgressPolicy, Grantee, Mode

MAX_DOMAINS = 1000  # in one request to DNS Firewall
RULE_CAPACITY = 3000  # fixed when the group is made, so it is larger than needed


@dataclass(frozen=True)
class DnsFirewallRules:
    """The rules for Route 53 DNS Firewall: allow `domains` and their CNAME chains, and do `otherwise` for the rest."""

    domains: list[str]  # with the trailing dot that Route 53 stores
    otherwise: Literal["BLOCK", "ALERT"]

    @classmethod
    def compile(cls, rules: Iterable[str], mode: Mode = "enforce") -> Self:
        domains = sorted({f"{parse_rule(rule).pattern}." for rule in rules})
        return cls(domains, "BLOCK" if mode == "enforce" else "ALERT")

    def verdict(self, name: str) -> Verdict:
        for domain in self.domains:
            if matches(domain, f"{name}."):
                return Verdict(True, "granted", f"its allow list has {domain}", domain)
        reason = f"its allow list does not cover {name}, and its last rule is {self.otherwise}"
        return Verdict(self.otherwise == "ALERT", "unlisted", reason, "*.")


@dataclass(frozen=True)
class NetworkFirewallRules:
    """The rules for a STRICT_ORDER rule group of Network Firewall, and the default actions of its policy.

    It sees a name only in TLS on 443 and in HTTP on 80. Any other granted port is open to every destination.
    """

    named: list[Rule]
    open_ports: list[int]
    mode: Mode

    @classmethod
    def compile(cls, rules: Iterable[str], mode: Mode = "enforce") -> Self:
        pairs = sorted({(rule.pattern, port) for rule in map(parse_rule, rules) for port in rule.ports})
        named = [Rule(pattern, port) for pattern, port in pairs if port in WEB_PORTS]
        return cls(named, sorted({port for _, port in pairs if port not in WEB_PORTS}), mode)

    @property
    def default_actions(self) -> list[str]:
        """The actions for traffic that no rule matches.

        These wait for the whole ClientHello; `aws:drop_established` would drop the first part of a split one.
        """
        actions = ["drop", "alert"] if self.mode == "enforce" else ["alert"]
        return [f"aws:{action}_established_app_layer_to_server" for action in actions]

    @property
    def suricata(self) -> list[str]:
        """The rules in Suricata's syntax. Each takes one unit of the group's capacity."""
        refuse = "drop" if self.mode == "enforce" else "alert"
        rules = [
            *map(_pass_name, self.named),
            *(f"pass tcp $HOME_NET any -> any {port} (flow:to_server;" for port in self.open_ports),
            f'{refuse} tcp $HOME_NET any -> any ![{HTTP_PORT},{HTTPS_PORT}] (msg:"port not granted"; flow:to_server;',
            'drop ip $HOME_NET any -> any any (msg:"not TCP"; ip_proto:!TCP; flow:to_server;',
        ]
        return [f"{rule} sid:{number}; rev:1;)" for number, rule in enumerate(rules, 1)]

    def verdict(self, name: str, port: int) -> Verdict:
        if port in self.open_ports:
            return Verdict(True, "granted", f"it passes TCP port {port}, where it cannot see names", f"tcp {port}")
        for rule in self.named:
            if rule.covers(name, port):
                return Verdict(True, "granted", f"it passes {rule}", str(rule))
        outcome = "is dropped" if self.mode == "enforce" else "raises an alert"
        return Verdict(self.mode == "report", "unlisted", f"no rule passes {name}:{port}, so it {outcome}")


def layer_verdicts(policy: EgressPolicy, grantee: Grantee, name: str, port: int) -> dict[str, Verdict | None]:
    """Return each layer's verdict, from the proxy outwards. A layer that is turned off has None."""
    dns = DnsFirewallRules.compile(policy.vpc_rules, policy.mode)
    network = NetworkFirewallRules.compile(policy.vpc_rules, policy.mode)
    return {
        "proxy": decide(policy, grantee, name, port),
        "dns-firewall": dns.verdict(name) if policy.dns_firewall else None,
        "network-firewall": network.verdict(name, port) if policy.network_firewall else None,
    }


class Explanation(StoredRecord):
    """Whether a team's workspaces may reach a destination, with each layer's verdict. One that is off has none."""

    host: str
    port: int
    team: str
    mode: Mode
    policy: str  # its hash
    allowed: bool
    layers: dict[str, Verdict | None]


def explain(policy: EgressPolicy, team: str, host: str, port: int) -> Explanation:
    layers = layer_verdicts(policy, Grantee("team", team), host, port)
    allowed = all(verdict.allowed for verdict in layers.values() if verdict)
    return Explanation(
        host=host, port=port, team=team, mode=policy.mode, policy=policy.hash, allowed=allowed, layers=layers
    )


def internet_notice(policy: EgressPolicy) -> str | None:
    """Return a warning that granting `public-internet` opens the VPC's firewalls, or None if nobody is granted it."""
    if not (grantees := policy.internet_grantees):
        return None
    rules = [rule for rule in map(parse_rule, policy.vpc_rules) if rule.is_internet]
    ports = ", ".join(map(str, sorted({port for rule in rules for port in rule.ports})))
    dns = "DNS Firewall lets every name through, and still logs it" if policy.dns_firewall else "DNS Firewall is off"
    network = f"passes every destination on TCP {ports}" if policy.network_firewall else "is off"
    if policy.dns_firewall:
        vpc = "The gateway endpoints still refuse other S3 buckets and DynamoDB tables in this region."
    else:
        vpc = "The VPC's own routes and firewalls must let this traffic out."
    return (
        f"{INTERNET} is granted to {', '.join(map(str, grantees))}. The VPC's layers cannot tell workspaces apart, so "
        f"they open for every host: {dns}; Network Firewall {network}; the security groups already allow all outbound "
        f"TCP, and do not change. {vpc} The proxy on each host is then the only layer that keeps other teams to their "
        "grants, and a compromised host could send data anywhere."
    )


def _pass_name(rule: Rule) -> str:
    if rule.is_internet:
        return f"pass {'tls' if rule.port == HTTPS_PORT else 'http'} $HOME_NET any -> any {rule.port} (flow:to_server;"
    anchors = "endswith;" if rule.is_wildcard else "startswith; endswith;"
    content = f'content:"{rule.pattern.removeprefix("*")}"; {anchors}'
    if rule.port == HTTPS_PORT:
        return f"pass tls $HOME_NET any -> any {rule.port} (tls.sni; {content} nocase; flow:to_server;"
    # Suricata lowers the case of http.host itself, and refuses `nocase` there.
    return f"pass http $HOME_NET any -> any {rule.port} (http.host; {content} flow:to_server;"
