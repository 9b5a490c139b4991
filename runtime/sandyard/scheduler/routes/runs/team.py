"""The routes that describe the caller's team: its quota, its usage, and what it may reach."""

import time
from collections.abc import Iterable
from datetime import datetime
from ipaddress import ip_address
from itertools import islice
from typing import TypeVar

from aws_lambda_powertools.event_handler import ALBResolver
from pydantic import BaseModel, ConfigDict, Field, field_validator

from sandyard.scheduler.routes.context import Reply, Routes, reply
from sandyard.scheduler.routes.openapi import ReplyModel
from sandyard.scheduler.routes.timestamps import as_datetime
from sandyard.spec.egress.layers import Explanation, explain
from sandyard.spec.egress.names import HTTPS_PORT, normal_name
from sandyard.spec.units import DAY
from sandyard.store.connect import Store
from sandyard.store.teams.usage import KEEP_SECONDS

T = TypeVar("T")

# How many of each one request counts.
MAX_PERIODS = 100_000
MAX_RECORDS = 10_000


class UsageQuery(BaseModel):
    """The query parameter that says how far back to count."""

    model_config = ConfigDict(extra="forbid")

    days: int = Field(default=30, ge=1, le=KEEP_SECONDS // DAY, description="How far back to count running time.")


class ExplainQuery(BaseModel):
    """The query parameters that name a destination."""

    model_config = ConfigDict(extra="forbid")

    host: str = Field(max_length=255)
    port: int = Field(default=HTTPS_PORT, ge=1, le=65535)

    @field_validator("host")
    @classmethod
    def _normalize(cls, host: str) -> str:
        try:
            return str(ip_address(host))
        except ValueError:
            return normal_name(host)


class TeamQuota(ReplyModel):
    """A team's limits. Null means that the stack file sets none."""

    running: int | None
    paused: int | None
    lifetime_seconds: int | None
    cpu_count: int | None
    memory_mb: int | None = Field(serialization_alias="memoryMB")


class TeamUsage(ReplyModel):
    """How long a team's workspaces have run since a time, and what the team has now."""

    since: datetime
    workspace_hours: float
    running: int
    paused: int
    snapshots: int
    templates: int
    is_complete: bool = Field(description="False if there was too much to count, so these are lower bounds.")


class TeamReply(ReplyModel):
    """The team that an API key belongs to."""

    team: str
    key_name: str
    quota: TeamQuota
    usage: TeamUsage
    trace_retention_seconds: int


class TeamRoutes(Routes):
    """The routes `/team` and `/egress/explain`."""

    def register(self, app: ALBResolver) -> None:
        self.publish("/team", self._get_team, query=UsageQuery, reply=TeamReply)
        self.publish("/egress/explain", self._explain_egress, query=ExplainQuery, reply=Explanation)

    def _get_team(self) -> Reply:
        """Describe the key's team, with its quota and its usage."""
        caller, days, settings = self.caller(), self.query(UsageQuery).days, self.store.settings.current()
        team, now = settings.teams[caller.team], time.time()
        quota = TeamQuota(
            running=team.max_running,
            paused=team.max_paused,
            lifetime_seconds=team.max_lifetime,
            cpu_count=team.max_cpus,
            memory_mb=team.max_memory_mib,
        )
        usage = _usage(self.store, caller.team, now - days * DAY, now)
        described = TeamReply(
            team=caller.team,
            key_name=caller.name,
            quota=quota,
            usage=usage,
            trace_retention_seconds=settings.traces.keep,
        )
        return reply(200, described.as_json())

    def _explain_egress(self) -> Reply:
        """Say whether the team's workspaces may reach a host, with each layer's verdict."""
        team, query = self.caller().team, self.query(ExplainQuery)
        return reply(200, explain(self.store.settings.current().egress, team, query.host, query.port).model_dump())


def _usage(store: Store, team: str, since: float, now: float) -> TeamUsage:
    is_complete = True

    def first(limit: int, records: Iterable[T]) -> list[T]:
        nonlocal is_complete
        taken = list(islice(records, limit + 1))
        is_complete &= len(taken) <= limit
        return taken[:limit]

    workspaces = first(MAX_RECORDS, store.workspaces.of_team(team))
    running = [(each.running_since, now) for each in workspaces if each.is_live(now)]
    periods = [(each.began, each.ended) for each in first(MAX_PERIODS, store.usage.ended_since(team, since))]
    snapshots = first(MAX_RECORDS, store.checkpoints.of_team(team, snapshots=True))
    templates = first(MAX_RECORDS, store.templates.of_team(team))
    return TeamUsage(
        since=as_datetime(since),
        workspace_hours=sum(ended - max(began, since) for began, ended in periods + running) / 3600,
        running=len(running) + sum(each.state == "paused" and each.sleeps(now) for each in workspaces),
        paused=sum(each.looks_paused(now) for each in workspaces),
        snapshots=sum(each.is_usable for each in snapshots),
        templates=len(templates),
        is_complete=is_complete,
    )
