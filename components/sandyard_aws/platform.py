"""The `Platform` component, which creates all the others and connects them. Start reading here."""

from dataclasses import dataclass, replace
from typing import Any

import pulumi
import pulumi_aws as aws

from sandyard.spec.egress.policy import EgressPolicy
from sandyard.spec.runtime.host import DEFAULT_FLEET
from sandyard.spec.stack.egress_policy import policy_of
from sandyard.spec.stack.fleets import all_fleets, may_serve
from sandyard.spec.stack.loading import Stack
from sandyard.spec.stack.recipe import recipe_of
from sandyard_aws.access_logs import AccessLogs, AccessLogsArgs
from sandyard_aws.account import following
from sandyard_aws.bundling.bundle import LAMBDA_TARGET, Target
from sandyard_aws.checks.pins import checked_pins
from sandyard_aws.checks.removed_key import removed_key_hook
from sandyard_aws.checks.stranded_work import stranded_work_hook
from sandyard_aws.egress_allowlist import EgressAllowlist, EgressAllowlistArgs
from sandyard_aws.exclusive_lists import ExclusiveLists, ExclusiveListsArgs
from sandyard_aws.host_fleet import HostFleet, HostFleetArgs
from sandyard_aws.host_image import HostImage, HostImageArgs
from sandyard_aws.ingress import Ingress, IngressArgs
from sandyard_aws.monitoring import Monitoring, MonitoringArgs
from sandyard_aws.network import Network, NetworkArgs, Site
from sandyard_aws.resources.component import Component, ComponentArgs
from sandyard_aws.resources.instance_type import kvm_instance_type
from sandyard_aws.scheduler import Scheduler, SchedulerArgs
from sandyard_aws.settings.next_steps import next_steps
from sandyard_aws.settings.own_addresses import with_own_addresses
from sandyard_aws.settings.platform_settings import platform_settings
from sandyard_aws.snapshot_pipeline import SnapshotPipeline, SnapshotPipelineArgs, seed_addresses
from sandyard_aws.stack_config import require_provider_region
from sandyard_aws.storage import Storage, StorageArgs


@dataclass(frozen=True, kw_only=True)
class PlatformArgs(ComponentArgs):
    """The arguments of `Platform`. To customize a component, pass a subclass of it in its place."""

    stack: Stack
    """The validated stack configuration, from `read_stack()`."""
    network: type[Network] = Network
    """The class that creates the VPC. It is not used when the stack names an existing VPC."""
    storage: type[Storage] = Storage
    """The class that creates the bucket."""
    ingress: type[Ingress] = Ingress
    """The class that creates the load balancer."""
    scheduler: type[Scheduler] = Scheduler
    """The class that creates the table, the API function and the tick function."""
    egress_allowlist: type[EgressAllowlist] = EgressAllowlist
    """The class that creates the VPC's firewalls and gateway endpoints."""
    snapshot_pipeline: type[SnapshotPipeline] = SnapshotPipeline
    """The class that uploads the images' folders and schedules their rebuilds."""
    host_image: type[HostImage] = HostImage
    """The class that builds the hosts' AMI."""
    host_fleet: type[HostFleet] = HostFleet
    """The class that runs each fleet of hosts."""
    monitoring: type[Monitoring] = Monitoring
    """The class that creates the alarms and the dashboard."""
    access_logs: type[AccessLogs] = AccessLogs
    """The class that creates the bucket for access logs, with `compliance.access_logs`."""
    exclusive_lists: type[ExclusiveLists] = ExclusiveLists
    """The class that removes the policies and rules that were added by hand."""


class Platform(Component):
    """Creates a whole sandyard deployment from a stack's configuration.

    It has no AWS resources of its own. It creates the other components and grants each the access that it needs.
    """

    outputs: dict[str, Any]
    """The stack outputs, by name. Export all of them, because the `sandyard` command reads them."""
    stack: Stack
    """The stack configuration that it was given."""
    policy: EgressPolicy
    """The egress policy compiled from that configuration."""
    site: Site
    """The ids of the VPC and subnets in use, new or existing."""
    network: Network | None
    """The new VPC, or None when the stack names an existing one."""
    ingress: Ingress
    """The load balancer."""
    storage: Storage
    """The bucket."""
    scheduler: Scheduler
    """The table, the API function and the tick function."""
    egress_allowlist: EgressAllowlist
    """The VPC's firewalls and gateway endpoints."""
    snapshot_pipeline: SnapshotPipeline
    """The images' uploaded folders and rebuild schedules."""
    host_image: HostImage
    """The pipeline that builds the hosts' AMI."""
    host_fleet: HostFleet
    """The default fleet of hosts."""
    fleets: dict[str, HostFleet]
    """The other fleets, by their names in the stack file."""
    monitoring: Monitoring
    """The alarms and the dashboard."""
    access_logs: AccessLogs | None = None
    """The bucket for access logs, with `compliance.access_logs`."""
    exclusive_lists: ExclusiveLists | None = None
    """The lists of the roles' policies and of the firewalls' rules, unless `compliance.exclusive_lists` is off."""

    def __init__(self, name: str, args: PlatformArgs, opts: pulumi.ResourceOptions | None = None) -> None:
        args = replace(args, compliance=args.compliance or args.stack.config.compliance)
        super().__init__("Platform", name, args, following(args.stack.config.account, opts))
        require_provider_region(args.stack, self.lookup())
        self.stack = args.stack
        self.policy = policy_of(args.stack)
        config = args.stack.config
        self._retain = config.data.on_destroy == "retain"
        self._own_target = Target.this_machine() if config.bundles.target == "this-machine" else None

        self.network = None
        if existing := config.network.existing:
            self.site = Site(vpc_id=existing.vpc, host_subnets=existing.subnets, ingress_subnets=existing.subnets)
        else:
            self.network = args.network(name, self._network_args(), self.child())
            self.site = self.network.site
        if self.compliance.access_logs:
            logs = AccessLogsArgs(retain=self._retain, for_cloudfront=config.ingress.visibility == "cloudfront")
            self.access_logs = args.access_logs(name, logs, self.child())
        self.ingress = args.ingress(name, self._ingress_args(), self.child())
        self.storage = args.storage(name, self._storage_args(), self.child())
        self.scheduler = args.scheduler(name, self._scheduler_args(), self.child())
        self.egress_allowlist = args.egress_allowlist(name, self._allowlist_args(), self.child())
        if self.network and self.policy.network_firewall:
            self.network.route_through(self.egress_allowlist.firewall_endpoints)
        self.snapshot_pipeline = args.snapshot_pipeline(name, self._pipeline_args(), self.child())
        self.host_image = args.host_image(name, self._image_args(), self.child())
        self.host_fleet = args.host_fleet(name, self._fleet_args(DEFAULT_FLEET), self.child())
        self.fleets = {
            fleet: args.host_fleet(f"{name}-{fleet}", self._fleet_args(fleet), self.child()) for fleet in config.fleets
        }
        self._connect()
        self.monitoring = args.monitoring(name, self._monitoring_args(), self.child())
        if self.compliance.exclusive_lists:
            lists = ExclusiveListsArgs(components=[self], scope=[opts.parent] if opts and opts.parent else [])
            self.exclusive_lists = args.exclusive_lists(name, lists, self.child())

        self.outputs = self._outputs()
        self.register_outputs(self.outputs)

    def _network_args(self) -> NetworkArgs:
        config = self.stack.config
        return NetworkArgs(
            cidr=str(config.network.cidr),
            zones=config.network.zones,
            nat_per_zone=config.network.nat == "per-zone",
            public_ingress=config.ingress.visibility == "public",
            cloudfront_ingress=config.ingress.visibility == "cloudfront",
            inspected=self.policy.network_firewall,
        )

    def _ingress_args(self) -> IngressArgs:
        config = self.stack.config.ingress
        return IngressArgs(
            config=config,
            vpc_id=self.site.vpc_id,
            subnets=self.site.ingress_subnets,
            log_bucket=self.access_logs.destination if self.access_logs else None,
            after=[self.network.internet_gateway] if self.network and config.visibility != "private" else [],
        )

    def _storage_args(self) -> StorageArgs:
        data = self.stack.config.data
        return StorageArgs(
            retain=self._retain,
            keep_traces_days=data.traces.settings.keep_days,
            undo_days=data.undo_days,
            adopt=data.adopt.bucket if data.adopt else None,
            log_bucket=self.access_logs.destination if self.access_logs else None,
        )

    def _scheduler_args(self) -> SchedulerArgs:
        adopt = self.stack.config.data.adopt
        return SchedulerArgs(
            bucket=self.storage.bucket,
            retain=self._retain,
            adopt=adopt.table if adopt else None,
            target=self._own_target or LAMBDA_TARGET,
            before_settings_change=[removed_key_hook(self), stranded_work_hook(self, self.stack)],
            sandbox_url=self.ingress.sandbox_url if self.ingress.cloudfront else None,
        )

    def _allowlist_args(self) -> EgressAllowlistArgs:
        return EgressAllowlistArgs(
            policy=self.policy,
            vpc_id=self.site.vpc_id,
            bucket_arn=self.storage.bucket.arn,
            table_arn=self.scheduler.table.arn,
            route_tables=self.network.host_route_tables if self.network else (),
            readable=[*seed_addresses(self.stack.config.images), *self.stack.config.registry.layer_buckets],
            firewall_subnets=self.network.firewall_subnets if self.network else {},
        )

    def _pipeline_args(self) -> SnapshotPipelineArgs:
        return SnapshotPipelineArgs(
            images=self.stack.config.images,
            root=self.stack.root,
            ecr_arns=self.stack.config.registry.ecr_arns,
            bucket=self.storage.bucket,
            tick_arn=self.scheduler.tick.arn,
        )

    def _image_args(self) -> HostImageArgs:
        fleet = self.stack.config.fleet
        return HostImageArgs(
            recipe=recipe_of(self.stack),
            vpc_id=self.site.vpc_id,
            subnet_id=next(iter(self.site.host_subnets.values())),
            architecture=kvm_instance_type(fleet.types[0], self.lookup()).architecture,
            parent=fleet.ami.parent,
            rebuild=fleet.ami.rebuild,
            build_after=self.network.outbound_routing if self.network else (),
        )

    def _fleet_args(self, fleet: str) -> HostFleetArgs:
        return HostFleetArgs(
            config=all_fleets(self.stack)[fleet],
            fleet=fleet,
            security_group=None if fleet == DEFAULT_FLEET else self.host_fleet.security_group,
            recipe=recipe_of(self.stack),
            vpc_id=self.site.vpc_id,
            subnets=self.site.host_subnets,
            bucket=self.storage.bucket,
            table=self.scheduler.table.name,
            ami_parameter=self.host_image.pointer.name,
            root_device=self.host_image.root_device,
            root_gib=self.host_image.root_gib,
            target_group_arns=[self.ingress.host_targets.arn],
            target=self._own_target,
            launch_after=self.network.outbound_routing if self.network else (),
        )

    def _monitoring_args(self) -> MonitoringArgs:
        return MonitoringArgs(
            table=self.scheduler.table.name,
            api_function=self.scheduler.api.name,
            images=self.stack.config.images,
            fleets=list(self.fleets),
            config=self.stack.config.alarms,
            ami_rebuild=self.stack.config.fleet.ami.rebuild,
            after=[self.scheduler.schedule],
        )

    def _connect(self) -> None:
        """Route traffic between the components, grant each role its access, and start the scheduler."""
        scheduler, fleets = self.scheduler, {DEFAULT_FLEET: self.host_fleet} | self.fleets
        self.ingress.connect_api(scheduler.api)
        self.ingress.connect_hosts(self.host_fleet.security_group)
        for role in (scheduler.api_role, scheduler.tick_role):
            self.storage.grant_read_settings(role)
        self.storage.grant_read_traces(scheduler.api_role)
        self.storage.grant_compact_traces(scheduler.tick_role)
        self.storage.grant_collect_snapshots(scheduler.tick_role)
        self.storage.grant_submit_templates(scheduler.api_role)
        self.storage.grant_upload_sessions(scheduler.api_role)
        self.storage.grant_read_changes(scheduler.api_role)
        self.storage.grant_compare_disks(scheduler.changes_role)
        self.storage.grant_erase_logins(scheduler.tick_role)
        may_resize = self.host_fleet.grant_resize(scheduler.tick_role, list(self.fleets.values()))
        self.host_image.grant_read_pointer(scheduler.tick_role)
        for name, fleet in fleets.items():
            self._grant_host_access(name, fleet.role)

        sources = {image: source.key for image, source in self.snapshot_pipeline.sources.items()}
        groups = {name: [group.name for group in fleet.groups] for name, fleet in fleets.items()}
        policy = with_own_addresses(self.policy, self.stack.config, self.ingress, self.lookup())
        names = pulumi.Output.all(policy, scheduler.tick.name, groups, self.host_image.pointer.name, sources)
        settings = pulumi.Output.all(names, self.storage.upload_role.arn).apply(
            lambda known: platform_settings(self.stack, *known[0]).model_copy(update={"upload_role": known[1]})
        )
        scheduler.start(checked_pins(self.stack, scheduler.table.name, self.lookup()).apply(lambda _: settings))
        needs = [scheduler, self.storage, self.egress_allowlist, self.snapshot_pipeline, self.host_image, may_resize]
        for fleet in fleets.values():
            fleet.evacuate_before_delete(scheduler.tick, needs)

    def _grant_host_access(self, fleet: str, role: aws.iam.Role) -> None:
        self.storage.grant_read_settings(role)
        self.storage.grant_add_to_traces(role)
        self.storage.grant_add_snapshots(role)
        owners = {name: config.team for name, config in self.stack.config.fleets.items() if config.team}
        self.storage.grant_build_templates(role, owners.get(fleet), () if fleet in owners else list(owners.values()))
        self.snapshot_pipeline.grant_read_inputs(role)
        served = [grantee for grantee in self.policy.grantees if may_serve(self.stack, fleet, grantee)]
        self.egress_allowlist.grant_read_secrets(role, served)
        self.scheduler.grant_host_records(role)
        self.scheduler.grant_wake_tick(role)

    def _outputs(self) -> dict[str, Any]:
        data = {"bucket": self.storage.bucket.bucket, "table": self.scheduler.table.name}
        if self.access_logs:
            data["accessLogs"] = self.access_logs.bucket.bucket
        return {
            # The URL of the API.
            "apiUrl": self.ingress.api_url,
            # The URL for commands and files in workspaces.
            "sandboxUrl": self.ingress.sandbox_url,
            # The domain of port URLs, if the stack has one.
            "domain": self.stack.config.ingress.domain,
            # The load balancer's DNS name.
            "loadBalancer": self.ingress.dns_name,
            # The AWS region.
            "region": self.stack.region,
            # The name of the DynamoDB table.
            "table": self.scheduler.table.name,
            # The name of the S3 bucket.
            "bucket": self.storage.bucket.bucket,
            # The name of the hosts' Auto Scaling group.
            "hostGroup": self.host_fleet.group.name,
            # The name of the tick's Lambda function.
            "tickFunction": self.scheduler.tick.name,
            # The log group of the VPC's DNS queries, in a new VPC.
            "dnsLogGroup": self.egress_allowlist.dns_log_group and self.egress_allowlist.dns_log_group.name,
            # The ARN of the Image Builder pipeline.
            "amiPipeline": self.host_image.pipeline.arn,
            # The name of the CloudWatch dashboard.
            "dashboard": self.monitoring.dashboard.dashboard_name,
            # The buckets and table that `pulumi destroy` keeps. `pulumi destroy --diff` prints them.
            "keptOnDestroy": data if self._retain else None,
            # The VPC's id.
            "vpcId": self.site.vpc_id,
            # The address range of a new VPC.
            "vpcCidr": self.network.vpc.cidr_block if self.network else None,
            # The route tables of the load balancer's subnets in a new VPC, for a peered network's routes.
            "entranceRouteTables": [table.id for table in self.network.ingress_route_tables] if self.network else None,
            # What to do after the deployment. Pulumi sorts outputs by name, so this one is printed last.
            "whatNext": next_steps(self.stack.config.ingress, pulumi.get_stack()),
        }
