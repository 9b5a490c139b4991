"""Parses and validates the bodies of Daytona's requests. Sizes are in GiB, and intervals in minutes."""

from typing import Annotated, Any, Self

from pydantic import ConfigDict, Field, model_validator
from pydantic.alias_generators import to_camel

from sandyard.scheduler.errors import ApiError
from sandyard.scheduler.lifecycle.names import MAX_NAME
from sandyard.scheduler.routes.daytona.unsupported import CREDENTIALS, VOLUMES
from sandyard.scheduler.routes.requests import Body, Metadata, Variables, unsupported
from sandyard.spec.egress.restriction import NetworkRestriction, parse_entries
from sandyard.spec.image.recipe import MAX_STEPS
from sandyard.spec.runtime.settings import FOREVER

MAX_MINUTES = FOREVER // 60

Minutes = Annotated[int, Field(ge=0, le=MAX_MINUTES)]
Name = Annotated[str, Field(min_length=1, max_length=MAX_NAME, pattern=r"^[^\x00-\x1f\x7f]*$")]
_NO_GPU = unsupported(bool, "workspaces have no GPU")
_ONE_NODE = unsupported(bool, "create several sandboxes")


class DaytonaBody(Body):
    """The base of Daytona's bodies, whose fields are in camelCase."""

    model_config = ConfigDict(alias_generator=to_camel)


class BuildInfo(DaytonaBody):
    """An `Image`: its Dockerfile, and the hashes under which its local files were uploaded."""

    dockerfile_content: str
    context_hashes: list[Annotated[str, Field(pattern=r"^[0-9a-f]{32}$")]] | None = Field(None, max_length=MAX_STEPS)


class Sized(DaytonaBody):
    """A body that may name a size. Zero is the default size."""

    cpu: int | None = Field(default=None, ge=0, le=1024)
    memory: int | None = Field(default=None, ge=0, le=2**14)
    disk: int | None = Field(default=None, ge=0, le=2**14)
    gpu: Annotated[int | None, _NO_GPU] = None
    gpu_type: Annotated[Any, _NO_GPU] = None


class NetworkSettings(DaytonaBody):
    """A sandbox's network options, which are also the body of a request to change them."""

    network_block_all: bool | None = None
    network_allow_list: str | None = None
    domain_allow_list: str | None = None
    outbound_proxy_url: Annotated[str | None, unsupported(bool, "a workspace uses its host's proxy only")] = None

    def applied_to(self, before: NetworkRestriction) -> NetworkRestriction:
        """Return a restriction with these options. One that is left out stays as it was, and "" clears a list."""
        if self.network_block_all:
            if self.network_allow_list or self.domain_allow_list:
                raise ApiError(400, "networkBlockAll: it cannot be combined with an allow list")
            return before.model_copy(update={"allow_internet_access": False, "allow_out": None})
        ranges, names = allow_lists(before)
        ranges = ranges if self.network_allow_list is None else self.network_allow_list
        names = names if self.domain_allow_list is None else self.domain_allow_list
        allowed = [entry.strip() for entry in f"{ranges},{names}".split(",") if entry.strip()]
        is_open = self.network_block_all is False or bool(allowed) or not blocks_all(before)
        try:
            entries = parse_entries("allow list", allowed, names=True)
        except ValueError as error:
            raise ApiError(400, str(error)) from None
        return before.model_copy(update={"allow_out": entries or None, "allow_internet_access": is_open})


def allow_lists(network: NetworkRestriction) -> tuple[str, str]:
    """Return a restriction's `networkAllowList` and `domainAllowList`."""
    allowed = network.allow_out or []
    return ",".join(each for each in allowed if "/" in each), ",".join(each for each in allowed if "/" not in each)


def blocks_all(network: NetworkRestriction) -> bool:
    return not network.allow_internet_access if network.allow_out is None else not network.allow_out


class CreateSandbox(Sized, NetworkSettings):
    """The body of a request to create a sandbox."""

    name: Name | None = None
    snapshot: str | None = Field(default=None, max_length=255)
    build_info: BuildInfo | None = None
    user: str | None = Field(default=None, pattern=r"^[A-Za-z0-9_][A-Za-z0-9_.-]{0,31}$")
    env: Variables | None = None
    labels: Metadata | None = None
    public: bool | None = None
    target: str | None = Field(default=None, max_length=100)
    auto_stop_interval: Minutes | None = None
    auto_pause_interval: Minutes | None = None
    auto_archive_interval: Minutes | None = None
    auto_delete_interval: int | None = Field(default=None, le=MAX_MINUTES)
    ttl_minutes: Minutes | None = None

    volumes: Annotated[list[Any] | None, unsupported(bool, VOLUMES)] = None
    secrets: Annotated[list[Any] | None, unsupported(bool, CREDENTIALS)] = None
    kvm: Annotated[bool | None, unsupported(bool, "run containers instead, with `docker: true` in image.yaml")] = None
    spot: Annotated[bool | None, unsupported(bool, "the stack file says which fleets are Spot")] = None
    linked_sandbox: Annotated[str | None, unsupported(bool, "run both services in one sandbox")] = None
    queue_timeout: Annotated[int | None, unsupported(bool, "pass `timeout` to create")] = None
    otel_endpoint_override: Annotated[str | None, unsupported(bool, "use `sandyard trace`")] = None
    cpu_per_node: Annotated[list[int] | None, _ONE_NODE] = None
    memory_per_node: Annotated[list[int] | None, _ONE_NODE] = None
    disk_per_node: Annotated[list[int] | None, _ONE_NODE] = None

    @model_validator(mode="after")
    def _has_no_contradiction(self) -> Self:
        if self.snapshot and self.build_info:
            raise ValueError("expected a snapshot or an image, and not both")
        if self.auto_stop_interval and self.auto_pause_interval:
            raise ValueError("expected autoStopInterval or autoPauseInterval, and not both")
        return self


class CreateSnapshot(Sized):
    """The body of a request to build a snapshot."""

    name: str = Field(max_length=255)
    image_name: str | None = Field(default=None, pattern=r"^\S{1,512}$")
    entrypoint: list[str] | None = None
    build_info: BuildInfo | None = None
    region_id: str | None = Field(default=None, max_length=100)
    sandbox_class: Annotated[
        str | None, unsupported(lambda kind: kind not in (None, "container", "linux-vm"), "workspaces run Linux")
    ] = None

    @model_validator(mode="after")
    def _has_one_image(self) -> Self:
        if bool(self.image_name) == bool(self.build_info):
            raise ValueError("expected exactly one of imageName and buildInfo")
        return self


class Labels(DaytonaBody):
    """The body of a request to replace a sandbox's labels."""

    labels: Metadata


class Fork(DaytonaBody):
    """The body of a request to fork a sandbox."""

    name: Name | None = None


class TakeSnapshot(DaytonaBody):
    """The body of a request to snapshot a sandbox."""

    name: str = Field(pattern=r"^[A-Za-z0-9][A-Za-z0-9_.:-]{0,127}$")
    include_memory: bool | None = None
