"""The settings that `pulumi up` passes to the functions and the hosts.

They are one S3 object, so changing them replaces nothing.
"""

from typing import Annotated, Literal

from sandyard.spec.base import IgnoreUnknownKeys, StoredRecord, digest
from sandyard.spec.egress.policy import EgressPolicy
from sandyard.spec.image.model import ImageSpec
from sandyard.spec.image.recipe import Recipe
from sandyard.spec.runtime.host import DEFAULT_FLEET
from sandyard.spec.runtime.templates import TemplateSettings, owner_of
from sandyard.spec.runtime.trace import TraceSettings
from sandyard.spec.units import DAY, MIB

SETTINGS_KEY = "settings/platform.json"

# The environment of both Lambda functions.
TABLE_VARIABLE = "SANDYARD_TABLE"
BUCKET_VARIABLE = "SANDYARD_BUCKET"
# The API function's alone, with CloudFront. In the settings, it would make every host wait for the distribution.
SANDBOX_URL_VARIABLE = "SANDYARD_SANDBOX_URL"

BUILD_LOGS_PREFIX = "builds/"
GUEST_FILES_PREFIX = "guest/"

# The retention that means no expiry. It is a number, and is always written, because older hosts and functions need one.
FOREVER = 100 * 365 * DAY


class ImageSettings(StoredRecord):
    """One image's spec, build inputs and pool size."""

    spec: Annotated[ImageSpec, IgnoreUnknownKeys]
    warm: int = 0
    source_key: str | None = None  # a tar of the image's folder, without image.yaml
    context_keys: list[str] = []  # in place of that: tars that together have the files for its COPY steps
    seeds_from: str | None = None  # s3://bucket/prefix/
    warm_max: int = 0  # above `warm`, the pool follows demand
    keep: int = 14
    pin: str | None = None
    promoted_only: bool = False  # it is never built here, only verified
    mirror_env: dict[str, str] = {}  # the stack's variables for its mirrors, over which `spec.env` was laid
    stale_after: int | None = None  # seconds
    fleet: str | None = None
    recipe: Recipe | None = None
    team: str | None = None  # the owner of a template, whose builds share their cached steps
    no_cache: bool = False
    stop_before: str | None = None  # a step at which a build failed: build only what precedes it, and start nothing
    reuses_private_base: bool = False  # it reopens a build whose login has been erased, so the base must be cached

    @property
    def inputs(self) -> str:
        """A hash of the build's inputs, which changes when the image must be rebuilt."""
        files = ("source_key", "context_keys", "seeds_from")
        names = ("spec", *files, "recipe", "team", "stop_before", "reuses_private_base")
        return digest(ImageSettings(**{name: getattr(self, name) for name in names}))

    @property
    def is_from_sdk(self) -> bool:
        """Whether the steps came through E2B's template API, and not from an image.yaml."""
        return self.recipe is not None and self.recipe.dialect == "e2b"

    @property
    def memory_mib(self) -> int:
        return self.spec.resources.memory // MIB


class TeamSettings(StoredRecord):
    """One team's allowed images and quota."""

    images: list[str]
    max_running: int | None = None
    max_paused: int | None = None
    max_lifetime: int | None = None
    # The largest size that a create may ask for. Without one, it is the size of what the workspace starts from.
    max_cpus: int | None = None
    max_memory_mib: int | None = None
    fleet: str | None = None
    idle_pause_seconds: int | None = None  # in place of the fleet's
    templates: TemplateSettings | None = None  # None if it may not build any


class FleetSettings(StoredRecord):
    """One fleet's Auto Scaling groups, size limits and timeouts."""

    group: str  # of On-Demand hosts
    spot_group: str | None = None
    on_demand_fallback: bool = True
    team: str | None = None  # the only team that it serves
    ami_parameter: str | None = None
    min_hosts: int
    max_hosts: int
    workspaces_per_host: int = 100
    overcommit: float = 1
    idle_pause_seconds: int = 0  # never
    surge: int = 1
    idle_seconds: int = 900
    drain_seconds: int = 4 * 3600
    lost_after_seconds: int = 120  # without a heartbeat; after half of it, the proxy stops adding credentials


class PlatformSettings(StoredRecord):
    """The whole settings object. During an upgrade older hosts read it too, so a new field needs a default."""

    format: Literal[1] = 1
    tick_function: str
    changes_function: str = ""
    domain: str | None = None
    kms_key: str | None = None  # the ARN of the customer-managed key, for the secrets that the CLI creates
    upload_role: str | None = None  # the ARN of the role whose sessions clients get, to upload their files
    debian_mirror: str | None = None
    registry: str | None = None  # where OCI images with short names are
    ecr_repositories: list[str] = []  # those that builds pull from with the hosts' role
    mirror_env: dict[str, str] = {}  # the variables that point a template's pip and npm at the mirrors
    fleet: FleetSettings
    fleets: dict[str, FleetSettings] = {}  # the others, by name
    images: dict[str, ImageSettings]
    teams: dict[str, TeamSettings]
    egress: EgressPolicy = EgressPolicy()
    traces: Annotated[TraceSettings, IgnoreUnknownKeys] = TraceSettings()
    plain_env: list[str] = []  # variables whose values traces do not mask
    keep_paused_seconds: int = FOREVER
    keep_checkpoints_seconds: int = FOREVER

    @property
    def all_fleets(self) -> dict[str, FleetSettings]:
        return {DEFAULT_FLEET: self.fleet} | self.fleets

    def fleet_named(self, name: str) -> FleetSettings:
        """Return a fleet's settings. The hosts of a removed fleet go by the default one's until they are gone."""
        return self.fleets.get(name, self.fleet)

    def fleet_for(self, team: str | None, image: str) -> str:
        """Return the fleet on which a team runs an image: the team's, else the image's, else the default.

        With no team, it is the fleet that builds the image.
        """
        of_team = self.teams[team].fleet if team in self.teams else None
        return of_team or (self.images[image].fleet if image in self.images else None) or DEFAULT_FLEET

    def fleets_with(self, image: str) -> list[str]:
        """Return the fleets on which some team runs an image. Each has a warm pool of it."""
        fleets = {self.fleet_for(name, image) for name, team in self.teams.items() if image in team.images}
        return sorted(fleets or {self.fleet_for(None, image)})

    def idle_pause_for(self, team: str, fleet: str) -> int:
        """Return for how many seconds a team's workspace on a fleet is idle before it is put to sleep, or 0."""
        of_team = self.teams[team].idle_pause_seconds if team in self.teams else None
        return self.fleet_named(fleet).idle_pause_seconds if of_team is None else of_team

    def may_run(self, team: str, fleet: str) -> bool:
        """Return whether a team's workspace may stay on a fleet.

        A team that owns a fleet runs only there, and that fleet runs no other team.
        """
        own = next((name for name, each in self.fleets.items() if each.team == team), None)
        return own == fleet or (own is None and self.fleet_named(fleet).team is None)

    def why_stranded(self, team: str, image: str) -> str | None:
        """Return why the team's paused workspaces and snapshots of that image cannot be started, or None."""
        if team not in self.teams:
            return "team removed"
        return None if image in self.teams[team].images or owner_of(image) == team else "image removed"
