"""The routes that list and find runs."""

import json
import math
from datetime import datetime
from typing import Annotated, Literal, Self

from aws_lambda_powertools.event_handler import ALBResolver
from pydantic import AwareDatetime, BeforeValidator, Field, WithJsonSchema

from sandyard.scheduler.lifecycle.lookup import find_run
from sandyard.scheduler.routes.context import Reply, Routes, reply
from sandyard.scheduler.routes.e2b.listing import PageQuery, decode_metadata
from sandyard.scheduler.routes.openapi import NEXT_PAGE, ReplyModel
from sandyard.scheduler.routes.paging import MAX_PAGE_BYTES
from sandyard.scheduler.routes.timestamps import as_datetime
from sandyard.spec.runtime.templates import display_name
from sandyard.store.runs.model import ALL_STATES, Run, RunFilter, RunState
from sandyard.store.workspaces.model import EndReason

_CommaSeparated = BeforeValidator(lambda text: text.split(","))


class RunQuery(PageQuery):
    """The query parameters of a request to list runs."""

    metadata: Annotated[dict[str, str], BeforeValidator(decode_metadata), WithJsonSchema({"type": "string"})] = Field(
        default_factory=dict, description="Pairs that must all be there, form-encoded as in E2B's list: `a=1&b=2`."
    )
    image: str | None = Field(
        default=None, pattern=r"^[^:]{1,255}(:[^:]{1,64})?$", description="`IMAGE` or `IMAGE:VERSION`, or a template."
    )
    parent: str | None = Field(
        default=None, min_length=1, description="The run that these were forked from, or made from a snapshot of."
    )
    state: Annotated[list[RunState], _CommaSeparated] = list(ALL_STATES)
    end_reasons: Annotated[list[Literal["killed", "expired", "failed", "lost"]], _CommaSeparated] = Field(
        default=[], alias="endReason"
    )
    started_after: AwareDatetime | None = Field(default=None, alias="startedAfter", description="At or after this.")
    started_before: AwareDatetime | None = Field(default=None, alias="startedBefore")
    order: Literal["asc", "desc"] = Field(default="desc", description="By start time.")

    @property
    def filter(self) -> RunFilter:
        image, _, version = (self.image or "").partition(":")
        return RunFilter(
            states=self.state,
            metadata=self.metadata,
            image=display_name(image) or image or None,
            version=version or None,
            parent=self.parent,
            end_reasons=self.end_reasons,
            started_after=self.started_after.timestamp() if self.started_after else 0,
            started_before=self.started_before.timestamp() if self.started_before else math.inf,
        )


class RunReply(ReplyModel):
    """A workspace that is running, paused or ended."""

    sandbox_id: str
    state: RunState
    image: str
    version: str
    metadata: dict[str, str]
    key_name: str | None
    parent_id: str | None = Field(description="The run that it was forked from, or made from a snapshot of.")
    checkpoint_id: str | None = Field(description="The checkpoint of the parent that it was made from.")
    started_at: datetime
    resumed_at: datetime | None
    paused_at: datetime | None = Field(description="When it last paused.")
    ended_at: datetime | None
    end_reason: EndReason | None
    end_detail: str | None
    cpu_count: int | None
    memory_mb: int | None = Field(serialization_alias="memoryMB")
    generation: int = Field(description="How often it has been resumed.")
    rolled_back: bool = Field(description="Whether it lost its disk, and went back to a checkpoint.")
    has_record: bool = Field(description="False if all this was read from its trace.")

    @classmethod
    def of(cls, run: Run) -> Self:
        return cls(
            sandbox_id=run.id,
            state=run.state,
            image=display_name(run.image),
            version=run.version,
            metadata=run.metadata,
            key_name=run.key_name,
            parent_id=run.parent,
            checkpoint_id=run.started_from,
            started_at=as_datetime(run.started_at),
            resumed_at=as_datetime(run.running_since) if run.generation and run.running_since else None,
            paused_at=as_datetime(run.paused_at) if run.paused_at else None,
            ended_at=as_datetime(run.ended_at) if run.ended_at else None,
            end_reason=run.end_reason,
            end_detail=run.end_detail,
            cpu_count=run.cpus,
            memory_mb=run.memory_mib,
            generation=run.generation,
            rolled_back=run.is_rolled_back,
            has_record=run.has_record,
        )


class RunRoutes(Routes):
    """The routes under `/runs`."""

    def register(self, app: ALBResolver) -> None:
        self.publish("/runs", self._list_runs, query=RunQuery, reply=list[RunReply], headers=NEXT_PAGE)
        self.publish("/runs/<workspace_id>", self._get_run, reply=RunReply)

    def _list_runs(self) -> Reply:
        """List the team's running, paused and ended workspaces, for as long as their traces are kept.

        A page may be short, or empty, and still have a next one.
        """
        team, query = self.caller().team, self.query(RunQuery)
        runs, next_token = self.store.runs.page(
            team, query.filter, query.limit, oldest_first=query.order == "asc", beyond=query.next_token
        )
        page: list[object] = []
        size = 0
        for run in runs:
            entry = RunReply.of(run).as_json()
            if (size := size + len(json.dumps(entry))) > MAX_PAGE_BYTES:
                next_token = runs[len(page) - 1].position
                break
            page.append(entry)
        return reply(200, page, {"x-next-token": next_token} if next_token else None)

    def _get_run(self, workspace_id: str) -> Reply:
        """Describe one run."""
        return reply(200, RunReply.of(find_run(self.store, workspace_id, self.caller(is_poll=True).team)).as_json())
