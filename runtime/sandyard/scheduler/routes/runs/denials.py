"""The route that lists the outbound requests that a run was denied."""

import json
from datetime import datetime

from aws_lambda_powertools.event_handler import ALBResolver
from pydantic import BaseModel, ConfigDict, Field

from sandyard.scheduler.routes.context import Reply, reply
from sandyard.scheduler.routes.openapi import NEXT_PAGE, ReplyModel
from sandyard.scheduler.routes.paging import MAX_PAGE_BYTES
from sandyard.scheduler.routes.runs.context import TOKEN, TraceReadingRoutes, with_time_left
from sandyard.scheduler.routes.timestamps import as_datetime
from sandyard.store.runs.trace_reader import START, Placed, Position, TraceReader
from sandyard.store.traces import events


class DenialQuery(BaseModel):
    """The query parameters that select a page of denials."""

    model_config = ConfigDict(extra="forbid")

    limit: int = Field(default=1000, ge=1, le=1000)
    next_token: str | None = Field(default=None, alias="nextToken", pattern=f"^{TOKEN}$")


class DenialReply(ReplyModel):
    """An outbound lookup, connection or request that the policy, or a limit, did not allow."""

    position: str = Field(description="Its place in the trace.")
    time: datetime
    host: str = ""
    port: int | None = None
    protocol: str = ""
    cause: str = Field(
        default="", description="`unlisted`, `narrowed`, `address`, `request`, `protocol`, `limit` or `workspace`."
    )
    reason: str = ""
    enforced: bool = Field(default=True, description="False if report mode let it through.")
    method: str | None = None
    path: str | None = None


class DenialRoutes(TraceReadingRoutes):
    """The route `/sandboxes/{id}/denials`."""

    def register(self, app: ALBResolver) -> None:
        headers = NEXT_PAGE | {"x-trace-state": "On the last page, `complete` says that no denial can follow."}
        path = "/sandboxes/<workspace_id>/denials"
        self.publish(path, self._list_denials, query=DenialQuery, reply=list[DenialReply], headers=headers)

    def _list_denials(self, workspace_id: str) -> Reply:
        """List a run's egress denials with their reasons, oldest first.

        A page may be short, or empty, and still have a next one.
        """
        team, query = self.caller(is_poll=True).team, self.query(DenialQuery)
        return self.read_trace(workspace_id, team, lambda reader: _denials_reply(reader, query))


def _denials_reply(reader: TraceReader, query: DenialQuery) -> Reply:
    start = Position.parse(query.next_token) if query.next_token else START
    page, size, last = [], 0, None
    for last, has_time in with_time_left(reader.after(start)):
        if denial := _denial(last):
            page.append(denial.as_json())
            size += len(json.dumps(page[-1]))
        if len(page) == query.limit or size > MAX_PAGE_BYTES or not has_time:
            return reply(200, page, {"x-next-token": last.position.token, "x-trace-state": "more"})
    return reply(200, page, {"x-trace-state": reader.continuation(start, last, is_cut=False)[1]})


def _denial(placed: Placed) -> DenialReply | None:
    event = events.parse(placed.data) if b'"allowed":false' in placed.data else None
    if event is None or event.kind != events.EGRESS or event.fields.get("allowed") is not False:
        return None
    return DenialReply.model_validate(
        {**event.fields, "position": str(placed.position), "time": as_datetime(event.time)}
    )
