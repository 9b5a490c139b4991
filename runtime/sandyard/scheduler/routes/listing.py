"""Filters and pages the lists of a team's workspaces and snapshots."""

import json
from typing import Any, Literal
from urllib.parse import parse_qsl, unquote

from pydantic import AwareDatetime, BaseModel, ConfigDict, Field, field_validator

from sandyard.scheduler.routes import replies
from sandyard.spec.runtime.settings import PlatformSettings
from sandyard.spec.runtime.templates import display_name
from sandyard.spec.units import KIB
from sandyard.store.workspaces.checkpoints import Checkpoint
from sandyard.store.workspaces.model import Workspace
from sandyard.store.workspaces.records import Workspaces

# The load balancer takes 1 MB from a function, in which this page is JSON inside JSON.
MAX_PAGE_BYTES = 400 * KIB
# A filter that matches little must not read a whole team's records in one request.
MAX_EXAMINED = 2000


def decode_metadata(text: str) -> dict[str, str]:
    """Decode a metadata filter. Clients quote each key and value, then form-encode the whole."""
    pairs = parse_qsl(text, keep_blank_values=True, strict_parsing=True)
    return {unquote(name): unquote(value) for name, value in pairs}


class PageQuery(BaseModel):
    """The query parameters that select one page of a list."""

    model_config = ConfigDict(extra="forbid")

    limit: int = Field(default=100, ge=1, le=100)
    next_token: str | None = Field(default=None, alias="nextToken", pattern=r"^[0-9.]{17}-[a-z0-9-]{1,40}$")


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
            and (self.started_after is None or replies.as_datetime(workspace.started_at) >= self.started_after)
            and self.metadata.items() <= workspace.metadata.items()
        )


def list_page(
    workspaces: Workspaces, settings: PlatformSettings, team: str, query: ListQuery, now: float
) -> tuple[list[dict[str, Any]], str | None]:
    """Return one page of a team's workspaces, and the token for the next page if there may be one."""
    page: list[dict[str, Any]] = []
    size, position = 0, None
    records = workspaces.of_team(team, oldest_first=query.order == "asc", beyond=query.next_token)
    for examined, workspace in enumerate(records):
        if examined == MAX_EXAMINED:
            return page, position
        if workspace.exists(now) and query.matches(workspace):
            entry = replies.listed(workspace, settings)
            size += len(json.dumps(entry))
            if len(page) == query.limit or size > MAX_PAGE_BYTES:
                return page, position
            page.append(entry)
        position = workspace.position
    return page, None
