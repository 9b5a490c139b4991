"""Parses and validates the JSON bodies of E2B's requests."""

import hashlib
import json
import re
from typing import Annotated, Any

from pydantic import Field

from sandyard.scheduler.errors import ApiError
from sandyard.scheduler.routes.requests import MAX_METADATA_BYTES, Body, Metadata, Variables, unsupported
from sandyard.spec.units import DAY

MAX_TIMEOUT_SECONDS = DAY
MAX_FORKS = 20
MIN_MEMORY_MIB = 128

Timeout = Annotated[int, Field(ge=0, le=MAX_TIMEOUT_SECONDS)]


class Sized(Body):
    """A body that may name a CPU count and a memory size."""

    cpus: int | None = Field(default=None, alias="cpuCount", ge=1)
    memory_mib: int | None = Field(default=None, alias="memoryMB", ge=MIN_MEMORY_MIB)

    def check_size_is(self, cpus: int, memory_mib: int) -> None:
        if self.cpus not in (None, cpus) or self.memory_mib not in (None, memory_mib):
            fix = "for another size, create a sandbox from a snapshot of it"
            raise ApiError(400, f"this sandbox keeps its {cpus} CPUs and {memory_mib} MiB: {fix}")


class Retained(Body):
    """A body that may say how long the workspace is kept while paused."""

    keep_paused: int | None = Field(default=None, alias="pausedRetentionSeconds", ge=0)

    def keep_paused_within(self, limit: int) -> int | None:
        if self.keep_paused is not None and self.keep_paused > limit:
            raise ApiError(400, f"pausedRetentionSeconds: the stack's data.paused.keep allows {limit} at most")
        return self.keep_paused


class AutoResume(Body):
    """The option that lets traffic resume a paused workspace."""

    enabled: bool


class Create(Sized, Retained):
    """The body of a request to create a workspace."""

    image: str = Field(alias="templateID", max_length=255)
    timeout: Timeout | None = None
    metadata: Metadata | None = None
    env: Variables | None = Field(None, alias="envVars")
    allow_internet_access: bool | None = None
    network: dict[str, Any] | None = None
    auto_pause: bool | None = Field(default=None, alias="autoPause")
    auto_pause_memory: bool | None = Field(default=None, alias="autoPauseMemory")
    auto_resume: AutoResume | None = Field(default=None, alias="autoResume")
    mcp: dict[str, Any] | None = None

    # Clients send these with their usual values even when nobody asked for them.
    secure: Annotated[bool | None, unsupported(lambda on: on is False, "every workspace has an access token")] = None
    iam: Annotated[dict[str, Any] | None, unsupported(bool, "use sandyard:credentials in the stack file")] = None
    volume_mounts: Annotated[list[Any] | None, unsupported(bool, "start from a snapshot, or seed the image")] = Field(
        None, alias="volumeMounts"
    )

    def check_mcp(self, image: str, available: list[str]) -> None:
        """Refuse an MCP server that the image lacks, or one that is given options."""
        servers = self.mcp or {}
        if unknown := sorted(set(servers) - set(available)):
            has = ", ".join(available) or "none"
            raise ApiError(400, f"mcp: image {image!r} has no server {unknown[0][:100]!r}; it has: {has}")
        if configured := [name for name, options in servers.items() if options]:
            raise ApiError(400, f"mcp.{configured[0]}: a server's options belong in image.yaml; pass {{}} to pick it")

    @property
    def sha256(self) -> str:
        return hashlib.sha256(json.dumps(self.model_dump(exclude_none=True), sort_keys=True).encode()).hexdigest()


class SetTimeout(Body):
    """The body of a request to replace a workspace's timeout."""

    timeout: Timeout


class Refresh(Body):
    """The body of a request to extend a workspace's timeout."""

    duration: Timeout = 60


class Connect(Sized):
    """The body of a request to connect to a workspace, or to resume it."""

    timeout: Timeout | None = None
    memory: bool | None = None  # false boots a paused workspace's disk
    auto_pause: Annotated[bool | None, unsupported(bool, "ask for it at create")] = Field(None, alias="autoPause")


class Pause(Body):
    """The body of a request to pause a workspace."""

    memory: bool | None = None
    # Always in effect: a workspace whose agent does not answer fails to pause, and runs on.
    require_healthy_guest: bool | None = Field(default=None, alias="requireHealthyGuest")


class SetRetention(Retained):
    """The body of a request to change how long a paused workspace is kept."""


class Fork(Body):
    """The body of a request to fork a workspace."""

    timeout: Timeout | None = None
    count: int = Field(default=1, ge=1, le=MAX_FORKS)
    metadata: Metadata | list[Metadata] | None = None  # for all the forks, or for each

    def metadata_of_each(self, inherited: dict[str, str]) -> list[dict[str, str]]:
        """Return each fork's metadata: its own, laid over its parent's."""
        given = self.metadata if isinstance(self.metadata, list) else [self.metadata or {}] * self.count
        if len(given) != self.count:
            raise ApiError(400, f"metadata: has {len(given)} entries, and count is {self.count}")
        merged = [inherited | own for own in given]
        if (size := max(len(json.dumps(each)) for each in merged)) > MAX_METADATA_BYTES:
            raise ApiError(400, f"metadata: is {size} bytes with the parent's, and the limit is {MAX_METADATA_BYTES}")
        return merged


class TakeSnapshot(Body):
    """The body of a request to snapshot a workspace."""

    name: str | None = Field(default=None, pattern=r"^[A-Za-z0-9][A-Za-z0-9_.:-]{0,127}$")
    memory: bool | None = None


def check_idempotency_key(key: str | None) -> str | None:
    if key is not None and not re.fullmatch(r"[!-~]{1,255}", key):
        raise ApiError(400, "Idempotency-Key: expected 1 to 255 printable characters, such as a UUID")
    return key
