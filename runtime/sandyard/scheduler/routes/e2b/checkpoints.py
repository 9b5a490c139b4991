"""E2B's routes for pausing, forking and snapshots."""

import time
from itertools import islice

from aws_lambda_powertools.event_handler import ALBResolver

from sandyard.scheduler.lifecycle.checkpoints import check_snapshot_name, pause, take_snapshot
from sandyard.scheduler.lifecycle.fork import fork
from sandyard.scheduler.routes.context import Reply, Routes, reply
from sandyard.scheduler.routes.e2b import replies
from sandyard.scheduler.routes.e2b.listing import SnapshotQuery
from sandyard.scheduler.routes.e2b.requests import Fork, Pause, SetRetention, TakeSnapshot


class CheckpointRoutes(Routes):
    """The routes that take and list checkpoints. `TemplateRoutes` deletes snapshots, as E2B has one route for both."""

    def register(self, app: ALBResolver) -> None:
        app.post("/sandboxes/<workspace_id>/pause")(self._pause)
        app.put("/sandboxes/<workspace_id>/paused-retention")(self._set_retention)
        app.post("/sandboxes/<workspace_id>/fork")(self._fork)
        app.post("/sandboxes/<workspace_id>/snapshots")(self._take_snapshot)
        app.get("/snapshots")(self._list_snapshots)

    def _pause(self, workspace_id: str) -> Reply:
        pause(self.store, workspace_id, self.caller().team, memory=self.body(Pause).memory is not False)
        return reply(204)

    def _set_retention(self, workspace_id: str) -> Reply:
        team, request = self.caller().team, self.body(SetRetention)
        seconds = request.keep_paused_within(self.store.settings.current().keep_paused_seconds)
        return self.notify_host(workspace_id, self.store.pauses.set_retention(workspace_id, team, time.time(), seconds))

    def _fork(self, workspace_id: str) -> Reply:
        caller, request = self.caller(), self.body(Fork)
        metadata = request.metadata_of_each(self.workspace(workspace_id, caller.team).metadata)
        forks = fork(self.store, self.placement, workspace_id, caller, metadata, request.timeout)
        domain = self.store.settings.current().domain
        return reply(201, [replies.fork_result(each, domain) for each in forks])

    def _take_snapshot(self, workspace_id: str) -> Reply:
        team, request = self.caller().team, self.body(TakeSnapshot)
        if name := request.name:
            check_snapshot_name(self.store, team, name)
        snapshot = take_snapshot(self.store, workspace_id, team, name, memory=request.memory is not False)
        return reply(201, replies.snapshot(snapshot))

    def _list_snapshots(self) -> Reply:
        team, query = self.caller().team, self.query(SnapshotQuery)
        snapshots = self.store.checkpoints.of_team(team, snapshots=True, beyond=query.next_token)
        page = list(islice(filter(query.matches, snapshots), query.limit + 1))
        more = {"x-next-token": page[query.limit - 1].position} if len(page) > query.limit else None
        return reply(200, [replies.snapshot(snapshot) for snapshot in page[: query.limit]], more)
