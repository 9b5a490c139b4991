"""Calculates what a stack costs while nobody uses it, and what a workspace adds. It makes no AWS call."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from sandyard.client.errors import CliError
from sandyard.cost import prices
from sandyard.cost.prices import HOURS_A_MONTH, Price
from sandyard.cost.use import ASSUMED_USE, Use, how_many_fit
from sandyard.project.stack_files import granted_secrets
from sandyard.spec.image.model import Resources
from sandyard.spec.runtime import metrics
from sandyard.spec.runtime.host import DEFAULT_FLEET, USABLE_DISK, usable_memory
from sandyard.spec.schedules import longest_gap
from sandyard.spec.stack.config import FleetConfig
from sandyard.spec.stack.fleets import all_fleets, fleet_that_builds, fleets_that_run
from sandyard.spec.stack.loading import Stack
from sandyard.spec.stack_values import NEVER
from sandyard.spec.units import GIB

# These repeat values in the components. A test checks that they agree.
ROOT_GIB, DATA_IOPS, DATA_MIB_PER_SECOND = 30, 6000, 500
PLATFORM_ALARMS, ALARMS_A_FLEET = 9, 3
_DEFAULT_ZONES = 2
_GP3_FREE_IOPS, _GP3_FREE_MIB_PER_SECOND = 3000, 125

# Assumed, since nothing has been measured on AWS.
_IMAGE_BUILD_HOURS, _AMI_BUILD_HOURS = 0.25, 0.5
_AMI_SNAPSHOT_GIB = 4
_TICK_GB_SECONDS, _TICK_LISTINGS = 1, 5
_IDLE_LOG_GIB = 2  # a month's flow logs, or access logs


TYPICAL_AGENT = "a typical agent"
_TYPICAL_SIZE = Resources(cpus=2, memory=4 * GIB, disk=20 * GIB)


@dataclass(frozen=True)
class Line:
    """One item of the monthly bill."""

    item: str
    quantity: float
    unit: str
    monthly: float
    is_checked: bool  # false where the quantity is assumed


@dataclass(frozen=True)
class WorkspaceHour:
    """What an hour of one workspace costs, for one image on one fleet."""

    image: str
    fleet: str
    per_host: int
    dollars: float  # on a full host, where each uses its whole size


@dataclass(frozen=True)
class UsedHour:
    """What an hour of one workspace costs on a full host, where each uses only part of its size."""

    image: str  # or `TYPICAL_AGENT`
    fleet: str
    cpus: int
    memory: int
    per_host: int
    limited_by: str
    on_demand: float
    spot: float


@dataclass(frozen=True)
class FleetHost:
    """One host of a fleet, of one instance type. A Spot host is priced as On-Demand, which is its most."""

    fleet: str
    instance_type: str
    is_spot: bool
    dollars: float  # an hour, with its volumes
    instance_dollars: float  # without them
    cores: int
    memory: int  # the bytes that workspaces may use
    disk: int


class Estimate:
    """A stack's estimated cost. `floor` is the sum of `lines`, in dollars a month.

    `hosts` has each fleet's first instance type, on which the rest is based. `fallbacks` has the hourly price of a host
    of each of its other types, which is None if the price table lacks that type.

    `host_price` takes the place of the list price of the default fleet's instance type, in whichever fleet.
    `used_hours` follow from `use`, and their Spot prices from `spot_discount`.
    """

    def __init__(
        self, stack: Stack, host_price: float | None = None, use: Use = ASSUMED_USE, spot_discount: float = 0
    ) -> None:
        self.use, self.spot_discount = use, spot_discount
        self._stack, self._config, self._fleets = stack, stack.config, all_fleets(stack)
        own_prices = {} if host_price is None else {stack.config.fleet.types[0]: host_price}
        self.hosts = {name: _host(name, fleet, fleet.types[0], own_prices) for name, fleet in self._fleets.items()}
        self.fallbacks = {
            name: {
                each: _host(name, fleet, each, own_prices).dollars if prices.look_up(each) else None
                for each in fleet.types[1:]
            }
            for name, fleet in self._fleets.items()
        }
        self.workspace_hours = [
            self._workspace_hour(image, fleet)
            for image in stack.images
            for fleet in self._fleets
            if fleet in fleets_that_run(stack, image)
        ]
        sizes = [(each.image, each.fleet, stack.images[each.image].resources) for each in self.workspace_hours]
        sizes += [(TYPICAL_AGENT, fleet, _TYPICAL_SIZE) for fleet in self._fleets]
        self.used_hours = [hour for each in sizes if (hour := self._used_hour(*each))]
        hosts = [line for fleet in self._fleets for line in self._hosts(fleet)]
        lines = (*self._network(), *hosts, *self._fixed_services(), *self._compliance())
        self.lines = [line for line in lines if line.quantity]
        self.floor = sum(line.monthly for line in self.lines)

    def hourly_range(self, fleet: str) -> tuple[float, float]:
        """Return the least and the most that one host of a fleet costs an hour On-Demand, over its priced types."""
        known = [self.hosts[fleet].dollars, *filter(None, self.fallbacks[fleet].values())]
        return min(known), max(known)

    def _workspace_hour(self, image: str, fleet: str) -> WorkspaceHour:
        host, asked = self.hosts[fleet], self._stack.images[image].resources
        per_host = min(self._fleets[fleet].workspaces_per_host, host.memory // asked.memory, host.disk // asked.disk)
        if not per_host:
            raise CliError(f"image {image} needs more memory or disk than a {host.instance_type} host can give")
        return WorkspaceHour(image, fleet, per_host, host.dollars / per_host)

    def _used_hour(self, image: str, fleet: str, size: Resources) -> UsedHour | None:
        """Return the price by use, or None if the fleet's hosts are too small for that size."""
        host, config, use = self.hosts[fleet], self._fleets[fleet], self.use
        limits = {
            "memory": how_many_fit(size.memory, use.memory_share, host.memory, config.overcommit_limit),
            "disk": how_many_fit(size.disk, use.disk_share, host.disk, config.overcommit_limit),
            "workspaces_per_host": config.workspaces_per_host,
        }
        if use.cpus:  # a host does not admit by CPU, but more than this would wait for it
            limits["CPU"] = max(1, int(host.cores / use.cpus))
        limit = min(limits, key=limits.__getitem__)
        if not (count := limits[limit]):
            return None
        on_spot = host.dollars - self.spot_discount * host.instance_dollars
        return UsedHour(image, fleet, size.cpus, size.memory, count, limit, host.dollars / count, on_spot / count)

    def _network(self) -> Iterator[Line]:
        network = self._config.network
        zones = len(network.existing.subnets if network.existing else network.zones or ()) or _DEFAULT_ZONES
        gateways = 0 if network.existing else zones if network.nat == "per-zone" else 1
        addresses = gateways + zones * (self._config.ingress.visibility == "public")
        firewalls = zones * self._config.egress.network_firewall
        yield _line("Load balancer", HOURS_A_MONTH, prices.LOAD_BALANCER)
        # Network Firewall's price covers the NAT gateways behind it.
        yield _line("NAT gateways", 0 if firewalls else gateways * HOURS_A_MONTH, prices.NAT_GATEWAY)
        yield _line("Public IPv4 addresses", addresses * HOURS_A_MONTH, prices.PUBLIC_ADDRESS)
        yield _line("Network Firewall endpoints", firewalls * HOURS_A_MONTH, prices.FIREWALL_ENDPOINT)

    def _hosts(self, name: str) -> Iterator[Line]:
        fleet, images, price = self._fleets[name], self._config.images, Price(self.hosts[name].dollars, "hour")
        label = "" if name == DEFAULT_FLEET else f" ({name})"
        pooled = [each for each in self.workspace_hours if each.fleet == name]
        for_pools = sum(images[each.image].warm.min / each.per_host for each in pooled)
        always = min(fleet.hosts.max, max(fleet.hosts.min, math.ceil(round(for_pools, 6))))
        yield _line(f"Hosts that always run{label}", always * HOURS_A_MONTH, price)
        if not always:
            # Images on one schedule wake one host together.
            built = [each for image, each in images.items() if fleet_that_builds(self._stack, image) == name]
            wakings = sum(map(_runs_a_month, {image.schedule for image in built if image.schedule}))
            hours = wakings * (_IMAGE_BUILD_HOURS + fleet.idle_timeout / 3600)
            yield _assumed(f"Hosts woken to rebuild images{label}", min(hours, HOURS_A_MONTH), price)

    def _fixed_services(self) -> Iterator[Line]:
        amis, ticks = _runs_a_month(self._config.fleet.ami.rebuild), 60 * HOURS_A_MONTH
        images = self._config.images.values()
        alarms = PLATFORM_ALARMS + sum(1 + bool(i.warm.min or i.warm.max) + bool(i.stale_seconds) for i in images)
        alarms -= self._config.fleet.ami.rebuild == NEVER  # the one on the AMI's age
        series = sum(len(images) if metrics.IMAGE_DIMENSION in each.dimensions else 1 for each in metrics.ALL)
        alarms += ALARMS_A_FLEET * len(self._config.fleets)
        series += len(metrics.BY_FLEET) * len(self._config.fleets)
        yield _assumed("AMI builds", amis * _AMI_BUILD_HOURS, prices.AMI_BUILDER)
        yield _assumed("AMI snapshots", max(2, amis) * _AMI_SNAPSHOT_GIB, prices.SNAPSHOT_GIB)
        yield _assumed("The tick", ticks * _TICK_GB_SECONDS, prices.LAMBDA_ARM)
        yield _assumed("The tick's S3 listings", ticks * _TICK_LISTINGS, prices.S3_LIST)
        yield _line("Alarms", alarms, prices.ALARM)
        yield _line("Metrics", series, prices.METRIC)
        yield _line("Dashboard", 1, prices.DASHBOARD)
        yield _line("Secrets", len(granted_secrets(self._stack)), prices.SECRET)

    def _compliance(self) -> Iterator[Line]:
        compliance = self._config.compliance
        yield _line("KMS key", int(bool(compliance.kms_key)), prices.KMS_KEY)
        yield _line("Web ACL", int(compliance.waf), prices.WEB_ACL)
        yield _line("WAF rules", int(compliance.waf), prices.WAF_RULE)
        yield _assumed("Flow logs", compliance.flow_logs * _IDLE_LOG_GIB, prices.VENDED_LOGS)
        kept = _IDLE_LOG_GIB * compliance.log_days / 30
        yield _assumed("Access logs kept", compliance.access_logs * kept, prices.S3_GIB)


def _host(name: str, fleet: FleetConfig, instance_type: str, own_prices: dict[str, float]) -> FleetHost:
    if (known := prices.look_up(instance_type)) is None:
        raise CliError(f"the price table lacks {instance_type}; it has: {', '.join(prices.FAMILIES)}")
    family, vcpus = known
    own_disks = vcpus * family.disk_gb_per_vcpu * 10**9
    memory = vcpus * family.gib_per_vcpu * GIB
    data_volume = 0 if own_disks else fleet.data_volume(memory)
    instance = (prices.PRICE_OVERRIDES | own_prices).get(instance_type, family.per_vcpu_hour * vcpus)
    dollars = instance + _volumes_a_month(data_volume) / HOURS_A_MONTH
    disk = int(USABLE_DISK * (own_disks or data_volume))
    return FleetHost(
        name, instance_type, fleet.spot, dollars, instance, vcpus // family.threads, usable_memory(memory), disk
    )


def _volumes_a_month(data_size: int) -> float:
    speed = (DATA_IOPS - _GP3_FREE_IOPS) * prices.GP3_IOPS.dollars
    speed += (DATA_MIB_PER_SECOND - _GP3_FREE_MIB_PER_SECOND) * prices.GP3_MIB_PER_SECOND.dollars
    return (ROOT_GIB + data_size / GIB) * prices.GP3_GIB.dollars + (speed if data_size else 0)


def _line(item: str, quantity: float, price: Price) -> Line:
    return Line(item, quantity, price.unit, quantity * price.dollars, is_checked=True)


def _assumed(item: str, quantity: float, price: Price) -> Line:
    return Line(item, quantity, price.unit, quantity * price.dollars, is_checked=False)


def _runs_a_month(schedule: str) -> float:
    """Return the least number of times that a schedule runs in a month, from the longest time between two runs."""
    return 0 if schedule == NEVER else HOURS_A_MONTH * 3600 / longest_gap(schedule)
