"""Parses and validates the bodies and queries of E2B's template requests."""

from typing import Annotated, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, field_validator, model_validator

from sandyard.scheduler.routes.requests import Body
from sandyard.spec.image.model import ImageSpec
from sandyard.spec.image.recipe import MAX_STEPS, Recipe
from sandyard.spec.image.registries import RegistryLogin

FILES_HASH_PATTERN = r"^[0-9a-f]{64}$"
FilesHash = Annotated[str, Field(pattern=FILES_HASH_PATTERN)]
Status = Literal["waiting", "building", "ready", "error"]


class RequestBuild(Body):
    """The body of a request for a new build, which names the template and its size."""

    name: str | None = None
    alias: str | None = None  # older clients' word for the name
    tags: list[str] | None = None
    team: str | None = Field(default=None, alias="teamID")  # the API key decides the team
    cpus: int | None = Field(default=None, alias="cpuCount", ge=1, le=32)
    memory_mib: int | None = Field(default=None, alias="memoryMB", ge=128, le=2**20)
    free_disk_mib: int | None = Field(default=None, alias="minFreeDiskMb", ge=0, le=2**21)
    max_cpus: int | None = Field(default=None, alias="maxCpuCount")
    max_memory_mib: int | None = Field(default=None, alias="maxMemoryMB")

    @field_validator("max_cpus", "max_memory_mib")
    @classmethod
    def _refuse_ceilings(cls, value: int | None) -> None:
        if value is not None:
            raise ValueError("is not supported by sandyard: the team's limits decide how large a create may ask for")


class Step(Body):
    """One step of a build, with its arguments by position."""

    type: Literal["RUN", "COPY", "ENV", "WORKDIR", "USER"]
    args: list[str] = []
    force: bool | None = None
    files_hash: FilesHash | None = Field(default=None, alias="filesHash")
    # These say how the client made its archive.
    force_upload: bool | None = Field(default=None, alias="forceUpload")
    resolve_symlinks: bool | None = Field(default=None, alias="resolveSymlinks")
    gzip: bool | None = None


class ImageFolder(BaseModel):
    """An image's folder, which `sandyard image build --from` sends in place of E2B's steps."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    spec: ImageSpec
    recipe: Recipe | None = None
    files_hash: FilesHash = Field(alias="filesHash")
    stop_before: str | None = Field(default=None, alias="stopBefore", pattern=r"^(base|finalize|[0-9]{1,4})$")


class StartBuild(Body):
    """The body of a request to start a build, which has its base and its steps."""

    from_image: str | None = Field(default=None, alias="fromImage", max_length=512)
    from_template: str | None = Field(default=None, alias="fromTemplate", max_length=255)
    login: RegistryLogin | None = Field(default=None, alias="fromImageRegistry")
    folder: ImageFolder | None = Field(default=None, alias="sandyard")
    force: bool | None = None
    steps: list[Step] = Field(default=[], max_length=MAX_STEPS)
    start_command: str | None = Field(default=None, alias="startCmd")
    ready_command: str | None = Field(default=None, alias="readyCmd")

    @model_validator(mode="after")
    def _has_one_base(self) -> Self:
        if sum(map(bool, (self.from_image, self.from_template, self.folder))) != 1:
            raise ValueError("expected exactly one of fromImage and fromTemplate")
        if self.folder and (self.steps or self.start_command or self.ready_command):
            raise ValueError("expected no steps or commands beside an image's folder")
        return self


class AssignTags(Body):
    """The body of a request to point tags at the build that `NAME[:TAG]` stands for."""

    target: str = Field(max_length=255)
    tags: list[str] = Field(min_length=1)


class RemoveTags(Body):
    """The body of a request to remove tags from a template."""

    name: str = Field(max_length=255)
    tags: list[str] = Field(min_length=1)


class UpdateTemplate(Body):
    """The body of a request to publish a template, or to make it private."""

    public: bool | None = None


class Query(BaseModel):
    """The base of every query. An unknown parameter is refused."""

    model_config = ConfigDict(extra="forbid")


class StatusQuery(Query):
    """The query parameters of a request for a build's status and the new lines of its log."""

    offset: int = Field(default=0, alias="logsOffset", ge=0)
    limit: int | None = Field(default=None, ge=0, le=100)
    level: Literal["debug", "info", "warn", "error"] = "info"


class TemplatesQuery(Query):
    """The query parameters of a request to list templates."""

    team: str | None = Field(default=None, alias="teamID")  # the API key decides the team
    limit: int | None = Field(default=None, ge=1, le=100)
    next_token: str | None = Field(default=None, alias="nextToken", pattern=r"^[a-z0-9_-]{1,100}$")


class BuildsQuery(Query):
    """The query parameters of a request to list a template's builds."""

    limit: int = Field(default=100, ge=1, le=100)
    next_token: str | None = Field(default=None, alias="nextToken", pattern=r"^[0-9a-f-]{36}$")
    statuses: list[Status] = []
    tags: list[str] = []

    @field_validator("statuses", "tags", mode="before")
    @classmethod
    def _split(cls, text: str) -> list[str]:
        return text.lower().split(",")
