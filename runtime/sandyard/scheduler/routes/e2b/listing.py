"""Filters and pages the lists of a team's workspaces and snapshots."""

from typing import Any, Literal
from urllib.parse import parse_qsl, unquote

from pydantic import AwareDatetime, BaseModel, ConfigDict, Field, field_validator

from sandyard.scheduler.routes.e2b import replies
from sandyard.scheduler.routes.paging import POSITION_PATTERN, page_of
from sandyard.scheduler.routes.timestamps import as_datetime
from sandyard.spec.runtime.settings import PlatformSettings
from sandyard.spec.runtime.templates import display_name
from sandyard.store.workspaces.checkpoints import Checkpoint
from sandyard.store.workspaces.model import Workspace
from sandyard.store.workspaces.records import Workspaces


def decode_metadata(text: str) -> dict[str, str]:
    """Decode a metadata filter. Clients quote each key and value, then form-encode the whole."""
    pairs = parse_qsl(text, keep_blank_values=True, strict_parsing=True)
    return {unquote(name): unquote(value) for name, value in pairs}


class PageQuery(BaseModel):
    """The query parameters that select one page of a list."""

    model_config = ConfigDict(extra="forbid")

    limit: int = Field(default=100, ge=1, le=100)
    next_token: str | None = Field(default=None, alias="nextToken", pattern=POSITION_PATTERN)


class SnapshotQuery(PageQuery):
    """The query parameters of a request to list snapshots."""

    workspace: str | None = Field(default=None, alias="sandboxID")
    name: str | None = None

    def matches(self, snapshot: Checkpoint) -> bool:
        is_wanted = self.workspace in (None, snapshot.workspace) and self.name in (None, snapshot.name, snapshot.id)
        return is_wanted and snapshot.is_usable


class ListQuery(PageQuery):
    """The query parameters of a request to list workspaces."""

    metadata: dict[str, str] = {}
    state: list[Literal["running", "paused"]] = ["running", "paused"]
    template: str | None = None
    started_after: AwareDatetime | None = Field(default=None, alias="startedAfter")
    order: Literal["asc", "desc"] = "desc"

    @field_validator("state", mode="before")
    @classmethod
    def _split(cls, text: str) -> list[str]:
        return text.split(",")

    @field_validator("metadata", mode="before")
    @classmethod
    def _decode(cls, text: str) -> dict[str, str]:
        return decode_metadata(text)

    def matches(self, workspace: Workspace) -> bool:
        return (
            replies.state(workspace) in self.state
            and self.template in (None, workspace.image, display_name(workspace.image), workspace.version_name)
            and (self.started_after is None or as_datetime(workspace.started_at) >= self.started_after)
            and self.metadata.items() <= workspace.metadata.items()
        )


def list_page(
    workspaces: Workspaces, settings: PlatformSettings, team: str, query: ListQuery, now: float
) -> tuple[list[dict[str, Any]], str | None]:
    """Return one page of a team's workspaces, and the token for the next page if there may be one."""

    def entry_for(workspace: Workspace) -> dict[str, Any] | None:
        return replies.listed(workspace, settings) if workspace.exists(now) and query.matches(workspace) else None

    records = workspaces.of_team(team, oldest_first=query.order == "asc", beyond=query.next_token)
    return page_of(records, entry_for, query.limit)
