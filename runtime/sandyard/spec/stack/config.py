"""The models of the stack file, one for each `sandyard:<section>` key.

The field descriptions are the users' configuration reference, which is generated from them.
"""

from pathlib import PurePosixPath
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from sandyard.spec.base import Abbreviated, Name, UserInput, as_list, without_repeats
from sandyard.spec.egress.credentials import Credential
from sandyard.spec.egress.policy import EgressConfig
from sandyard.spec.image.source_folder import IMAGE_FILE
from sandyard.spec.mirrors.config import MIRRORS_GROUP, Mirrors
from sandyard.spec.runtime.host import DriverName
from sandyard.spec.runtime.templates import TemplateSettings
from sandyard.spec.schedules import longest_gap
from sandyard.spec.stack.sections.compliance import ComplianceConfig
from sandyard.spec.stack.sections.data import DataConfig
from sandyard.spec.stack.sections.registry import RegistryConfig
from sandyard.spec.stack.sections.templates import Templates
from sandyard.spec.stack_account import AccountConfig, IngressConfig, NetworkConfig
from sandyard.spec.stack_values import (
    NEVER,
    FleetName,
    InstanceTypeName,
    Lowercased,
    ParentImage,
    PythonVersion,
    RelativePath,
    S3Folder,
    ScheduleOrNever,
    TopicArn,
    VersionName,
)
from sandyard.spec.units import DAY, GIB, MIB, TIB, Duration, DurationWithUnit, Size, VolumeSize

NAMESPACE = "sandyard"
DEFAULT_OVERCOMMIT = 8

Names = Annotated[list[Name], BeforeValidator(as_list), AfterValidator(without_repeats)]
# Each type has a launch template, and an Auto Scaling group takes 20.
InstanceTypeNames = Annotated[
    list[InstanceTypeName],
    Field(min_length=1, max_length=20),
    BeforeValidator(as_list),
    AfterValidator(without_repeats),
]


def _never_as_zero(value: object) -> object:
    return 0 if str(value).strip().lower() in (NEVER, "off", "false") else value


IdlePause = Annotated[DurationWithUnit, Field(ge=0, le=30 * DAY), BeforeValidator(_never_as_zero)]


def _require_order(least: int, most: int | None) -> None:
    if most is not None and least > most:
        raise ValueError(f"min is {least} and max is {most}; expected min to be at most max")


class HostRange(Abbreviated):
    """The minimum and maximum number of hosts. One number is both."""

    short_for = ("min", "max")

    min: int = Field(
        default=0, ge=0, le=1000, description="The minimum number of hosts. A warm pool keeps one running even at 0."
    )
    max: int = Field(
        default=2, ge=1, le=1000, description="The maximum number of hosts, except while they are being replaced."
    )

    @model_validator(mode="after")
    def _is_ordered(self) -> Self:
        _require_order(self.min, self.max)
        return self


class RolloutConfig(UserInput):
    """How outdated hosts are replaced with new ones."""

    surge: int = Field(
        default=1, ge=1, le=100, description="How many hosts above `hosts.max` may run while hosts are being replaced."
    )
    drain_timeout: DurationWithUnit = Field(
        default=4 * 3600,
        ge=0,
        le=30 * DAY,
        description="How long a draining host waits for its workspaces to end before it pauses them.",
    )


class AmiConfig(UserInput):
    """How the hosts' AMI is built."""

    parent: ParentImage | None = Field(
        default=None,
        description="The AMI to build on, as an id or `ssm:<parameter>`. The default is Ubuntu 24.04. "
        "It must have apt, cloud-init and the Systems Manager agent.",
    )
    python: PythonVersion | None = Field(
        default=None, description='The version of Python in the parent AMI. The default is `"3.12"`.'
    )
    kernel: Literal["lts", "parent"] = Field(
        default="lts",
        description="`lts` replaces Ubuntu's rolling kernel with its long-term one, so that saved memory survives new "
        "AMIs. `parent` keeps the parent AMI's.",
    )
    extra_setup: RelativePath | None = Field(
        default=None,
        description="A script that runs as root after the host recipe. Both must fit in 16 KB, compressed.",
    )
    rebuild: ScheduleOrNever = Field(
        default="rate(7 days)",
        description="The schedule on which a patched AMI is built, or `never`. A changed recipe is always built.",
    )


class HostsConfig(UserInput):
    """The keys that each fleet has for itself: which instances it launches, and how many."""

    instance_type: InstanceTypeName = Field(
        default="m8i.2xlarge",
        description="The hosts' EC2 instance type: a metal type, or one with nested virtualization. "
        "Each of the fleet's images must fit on it.",
    )
    instance_types: InstanceTypeNames | None = Field(
        default=None,
        description="Up to 20 types in place of `instance_type`, best first. A shortage of one falls to the next.",
    )
    spot: bool = Field(
        default=False,
        description="Whether the hosts are Spot instances. When EC2 takes one back, its workspaces move to another.",
    )
    on_demand_fallback: bool = Field(
        default=True, description="Whether a Spot fleet launches On-Demand hosts while there is no Spot capacity."
    )
    hosts: HostRange = Field(
        default=HostRange(), description="The number of hosts, which follows demand between these bounds."
    )
    workspaces_per_host: int = Field(
        default=100,
        ge=1,
        le=1000,
        description="The maximum number of workspaces on one host. Memory usually fills a host first.",
    )
    overcommit: float | None = Field(
        default=None,
        ge=1,
        le=64,
        description="How many times its memory and disk a host may promise to workspaces that are measured to use "
        "less. 1 reserves each one's full size. The default is 8, and 1 with the `container` driver.",
    )
    idle_pause: IdlePause = Field(
        default=0,
        description="How long a workspace is idle before it is put to sleep, which frees its memory. It still counts "
        "as running, and its next request wakes it. 0 or `never` turns it off.",
    )
    idle_timeout: Duration = Field(
        default=900, ge=0, le=7 * DAY, description="How long a spare host stays empty before it is terminated."
    )
    disk: VolumeSize | None = Field(
        default=None,
        ge=12 * GIB,  # the smallest gp3 volume that may have the IOPS that we provision
        le=16 * TIB,
        description="The size of the gp3 volume for workspaces, on a type without local disks. The default is 200 GiB "
        "for each 32 GiB of memory, and 200 GiB at least.",
    )
    rollout: RolloutConfig = Field(default=RolloutConfig(), description="How outdated hosts are replaced.")

    @model_validator(mode="after")
    def _names_its_types_once(self) -> Self:
        if self.instance_types and "instance_type" in self.model_fields_set:
            raise ValueError("has both instance_type and instance_types; keep one")
        return self

    @property
    def types(self) -> list[str]:
        """Its instance types, best first."""
        return self.instance_types or [self.instance_type]

    def data_volume(self, memory: int) -> int:
        """Return the size in bytes of the EBS volume for workspaces, on a host with that much memory."""
        return self.disk or min(max(200, memory * 200 // (32 * GIB)) * GIB, 16 * TIB)


class NamedFleetConfig(HostsConfig):
    """An entry of the `fleets` section: more hosts, for the teams and images that choose them."""

    team: Name | None = Field(
        default=None,
        description="Makes it this team's own fleet. It runs all of that team's workspaces and no other's, "
        "and its role reads only that team's secrets.",
    )


class FleetConfig(HostsConfig):
    """The `fleet` section: the default fleet, and the driver, AMI and timeout that all fleets have in common."""

    driver: Annotated[DriverName, Lowercased] = Field(
        default="firecracker",
        description="How workspaces are isolated. `container` is for the local stack, and is refused on AWS.",
    )
    lost_after: DurationWithUnit = Field(
        default=120,
        ge=30,
        le=3600,
        description="How long a host may go without a heartbeat before its workspaces count as lost. "
        "After half of that, its proxy stops adding credentials to requests.",
    )
    ami: AmiConfig = Field(default=AmiConfig(), description="The hosts' machine image.")
    firecracker_url: str | None = Field(
        default=None,
        description="The URL of your own copy of the Firecracker release. "
        "`{version}` and `{arch}` are filled in, and the checksum still applies.",
    )
    firecracker_sha256: str | None = Field(
        default=None, description="The SHA-256 of a Firecracker tarball that you built, in place of the official one."
    )

    @property
    def overcommit_limit(self) -> float:
        """`overcommit`, or its default. A container's memory cannot be saved, so it cannot be paused to make room."""
        return self.overcommit or (DEFAULT_OVERCOMMIT if self.driver == "firecracker" else 1)


class WarmPool(Abbreviated):
    """How many workspaces of an image are started ahead of time. One number is `min`."""

    short_for = ("min",)

    min: int = Field(default=0, ge=0, le=10_000, description="How many workspaces are always kept ready.")
    max: int | None = Field(
        default=None,
        ge=0,
        le=10_000,
        description="The size up to which the pool grows with recent demand. The default is `min`.",
    )

    @model_validator(mode="after")
    def _is_ordered(self) -> Self:
        _require_order(self.min, self.max)
        return self


class ImageConfig(Abbreviated):
    """An entry of the `images` section: where an image's folder is, and how it is built and pooled."""

    short_for = ("path",)

    path: RelativePath = Field(
        description="The folder that contains image.yaml. It may have at most 512 MiB and 10,000 files, "
        "and no link that leads out of it."
    )
    warm: WarmPool = Field(default=WarmPool(), description="The warm pool: workspaces that are started ahead of time.")
    build_access: Names = Field(
        default=[MIRRORS_GROUP],
        description="The egress groups and credentials that the image's builds may use. "
        "They must cover its repositories and its registry.",
    )
    seeds_from: S3Folder | None = Field(
        default=None, description="An `s3://` folder for seeds that are not in the image's folder."
    )
    rebuild: ScheduleOrNever = Field(
        default="cron(0 2 * * ? *)",
        description="The rebuild schedule, or `never`. Changing the image always starts a build.",
    )
    fleet: FleetName | None = Field(
        default=None, description="The fleet that builds the image, and runs it for teams that name no fleet."
    )
    keep: int = Field(default=14, ge=1, le=1000, description="How many versions of the image are kept.")
    pin: VersionName | None = Field(
        default=None,
        description="A version to start workspaces from, instead of the newest good one. The stack must have it.",
    )
    promoted_only: bool = Field(
        default=False,
        description="Whether this stack never builds the image, and gets its versions from `sandyard image promote`.",
    )
    stale_after: Annotated[Duration, Field(ge=1)] | None = Field(
        default=None,
        description="The age of the current version's packages at which an alarm is raised. The default is three "
        "missed rebuilds, and at least a day, or at least 30 days for an image that is pinned or `promoted_only`. "
        "With `rebuild: never` and neither of those, there is no default.",
    )

    @model_validator(mode="after")
    def _is_not_both_built_and_promoted(self) -> Self:
        if self.promoted_only and "rebuild" in self.model_fields_set and self.rebuild != NEVER:
            raise ValueError("has both `promoted_only` and a `rebuild` schedule; keep one")
        return self

    @property
    def schedule(self) -> str | None:
        """The schedule on which the image is rebuilt, if it has one."""
        return None if self.promoted_only or self.rebuild == NEVER else self.rebuild

    @property
    def folder(self) -> PurePosixPath:
        """The image's folder. `path` may name either the folder or its image.yaml."""
        path = PurePosixPath(self.path)
        return path.parent if path.name == IMAGE_FILE else path

    @property
    def stale_seconds(self) -> int | None:
        """The age at which the image raises an alarm, or None if it never does."""
        missed_rebuilds = max(3 * longest_gap(self.schedule), DAY) if self.schedule else 0
        missed_releases = 30 * DAY if self.pin or self.promoted_only else 0
        return self.stale_after or max(missed_rebuilds, missed_releases) or None


class Quota(UserInput):
    """A team's limits on its workspaces."""

    running: int | None = Field(default=None, ge=0, le=5000, description="The maximum number of running workspaces.")
    paused: int | None = Field(default=None, ge=0, le=5000, description="The maximum number of paused workspaces.")
    max_lifetime: Annotated[DurationWithUnit, Field(ge=1)] | None = Field(
        default=None, description="The longest that one workspace may run."
    )
    max_cpus: int | None = Field(
        default=None, ge=1, le=32, description="The largest `cpu_count` at create. The default is the image's own."
    )
    max_memory: Size | None = Field(
        default=None,
        ge=128 * MIB,
        le=TIB,
        description="The largest `memory_mb` at create. The default is the image's own.",
    )


class TeamConfig(UserInput):
    """An entry of the `teams` section: what a team's API keys may start and reach."""

    images: Names = Field(description="The images that the team's API keys may start.")
    access: Names = Field(
        default=[],
        description="The egress groups and credentials that the team's workspaces may use. "
        "It must include everything that its images list under `needs`.",
    )
    fleet: FleetName | None = Field(
        default=None, description="The fleet that runs all of the team's workspaces, whichever one their images name."
    )
    idle_pause: IdlePause | None = Field(
        default=None, description="The team's own `idle_pause`, or `never`. By default it has that of the fleet."
    )
    quota: Quota = Field(
        default=Quota(), description="The team's limits. By default, workspaces are limited only in their size."
    )
    templates: Templates = Field(
        default=None,
        description="Lets the team build templates with its API keys: `true`, or the keys below. By default it cannot.",
    )

    @property
    def template_settings(self) -> TemplateSettings | None:
        return self.templates.settings_under(self.quota.max_cpus, self.quota.max_memory) if self.templates else None


class AlarmsConfig(UserInput):
    """The `alarms` section: where alarms are sent, and their thresholds."""

    topic: TopicArn | None = Field(
        default=None, description="The ARN of an SNS topic to notify when an alarm is raised and when it clears."
    )
    slow_create: Duration = Field(
        default=2, ge=1, le=60, description="An alarm is raised when the API's p95 time for a create exceeds this."
    )


class BundlesConfig(UserInput):
    """The `bundles` section: what the code of the functions and the hosts is built for."""

    target: Annotated[Literal["aws", "this-machine"], Lowercased] = Field(
        default="aws",
        description="The Python and processor to build for. `this-machine` is for the local stack, and refused on AWS.",
    )


class StackConfig(UserInput):
    """All the `sandyard:` sections of a stack file."""

    account: AccountConfig = Field(
        default=AccountConfig(), description="The tags and IAM settings that every resource gets."
    )
    network: NetworkConfig = Field(default=NetworkConfig(), description="The VPC to create, or an existing one to use.")
    ingress: IngressConfig = Field(description="How clients reach the API, and workspaces' commands and ports.")
    fleet: FleetConfig = Field(
        default=FleetConfig(),
        description="The default fleet: the hosts that workspaces run on unless their team or image names another.",
    )
    fleets: dict[FleetName, NamedFleetConfig] = Field(
        default={},
        description="Up to ten more fleets, by name. They share `driver`, `lost_after`, `ami` and Firecracker with "
        "`fleet`, and take no other key from it.",
    )
    mirrors: Mirrors | None = Field(
        default=None,
        description="Where packages come from; `sandyard init` writes it. The default, `detect`, reads the deploying "
        "machine's settings at every `pulumi up`, so a shared stack should write them down. All but `ubuntu` form the "
        "egress group `mirrors`; add a host that one redirects to under `egress.groups.mirrors`. "
        "A mirror may resolve to any private address, unless `egress.private_hosts` covers its name.",
    )
    registry: RegistryConfig = Field(default=RegistryConfig(), description="Where builds find OCI images.")
    credentials: dict[Name, Credential] = Field(
        default={},
        description="API keys that the proxy adds to requests, by name. Granting one allows its host, over TLS.",
    )
    egress: EgressConfig = Field(
        default=EgressConfig(),
        description="The destinations that teams and builds can be granted. All others are denied.",
    )
    images: dict[Name, ImageConfig] = Field(
        default={"base": ImageConfig(path="images/workspaces/base")},
        description="The workspace images, by name. The default is `base`, from `images/workspaces/base`.",
    )
    teams: dict[Name, TeamConfig] | None = Field(
        default=None,
        description="The teams that own API keys and workspaces, by name. "
        "The default is one team, `default`, with every image and no access.",
    )
    data: DataConfig = Field(default=DataConfig(), description="Which data is kept, and for how long.")
    compliance: ComplianceConfig = Field(
        default=ComplianceConfig(), description="The encryption key, logs and protections that an auditor asks for."
    )
    alarms: AlarmsConfig = Field(default=AlarmsConfig(), description="Where CloudWatch alarms are sent.")
    bundles: BundlesConfig = Field(
        default=BundlesConfig(), description="How the code of the functions and the hosts is built."
    )
