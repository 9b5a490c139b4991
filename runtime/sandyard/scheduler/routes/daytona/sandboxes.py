"""Daytona's routes for finding, starting, stopping and deleting sandboxes, and for their addresses."""

import time
from typing import Any

from aws_lambda_powertools.event_handler import ALBResolver
from pydantic import BaseModel, ConfigDict

from sandyard.scheduler.errors import ApiError, no_such_workspace
from sandyard.scheduler.lifecycle.checkpoints import pause
from sandyard.scheduler.lifecycle.connect import connect
from sandyard.scheduler.lifecycle.kill import kill
from sandyard.scheduler.lifecycle.names import is_past_retention
from sandyard.scheduler.lifecycle.pending import build_of, cancel_pending, start_pending
from sandyard.scheduler.routes.context import Reply, reply
from sandyard.scheduler.routes.daytona import replies
from sandyard.scheduler.routes.daytona.images import ImageBuilding
from sandyard.scheduler.routes.daytona.listing import ListQuery
from sandyard.scheduler.routes.paging import page_of
from sandyard.spec.runtime.daytona import API_PATH, PREVIEW_PATH
from sandyard.spec.runtime.envd import ENVD_PORT
from sandyard.spec.runtime.templates import is_template
from sandyard.store.teams.api_keys import ApiKey
from sandyard.store.workspaces.model import Workspace
from sandyard.store.workspaces.pending import PendingCreate

_GONE = {"state": "destroyed"}


class _StopQuery(BaseModel):
    model_config = ConfigDict(extra="forbid")

    force: bool = False


class SandboxRoutes(ImageBuilding):
    """The routes for a sandbox that exists, or waits for its image."""

    def register(self, app: ALBResolver) -> None:
        self.bind(
            {
                "GET /sandbox": self._list,
                "GET /sandbox/<sandbox>": self._get,
                "DELETE /sandbox/<sandbox>": self._delete,
                "POST /sandbox/<sandbox>/start": self._start,
                "POST /sandbox/<sandbox>/stop": self._stop,
                "POST /sandbox/<sandbox>/pause": self._stop,
                "POST /sandbox/<sandbox>/archive": self._archive,
                "GET /sandbox/<sandbox>/toolbox-proxy-url": self._toolbox_url,
                "GET /sandbox/<sandbox>/ports/<port>/preview-url": self._preview_url,
                "GET /sandbox/<sandbox>/build-logs-url": self._build_logs_url,
                "GET /sandbox/<sandbox>/build-logs": self._build_logs,
            }
        )

    def _list(self) -> Reply:
        caller, query, now = self.caller(), self.query(ListQuery), time.time()

        def entry_for(workspace: Workspace) -> dict[str, Any] | None:
            if not workspace.exists(now) or is_past_retention(self.store, workspace, now):
                return None
            return entry if query.matches(entry := self.describe(caller, workspace)) else None

        records = self.store.workspaces.of_team(caller.team, oldest_first=query.order == "asc", beyond=query.cursor)
        page, cursor = page_of(records, entry_for, query.limit)
        return reply(200, {"items": page, "nextCursor": cursor})

    def _get(self, sandbox: str) -> Reply:
        caller = self.caller(is_poll=True)
        found = self.find(caller, sandbox)
        if isinstance(found, PendingCreate):
            if (build := build_of(self.store, found)).state != "good":
                return reply(200, self.pending_detail(caller, found) | replies.waiting_for(build))
            found = start_pending(self.store, self.placement, found, build)
        return reply(200, self.detail(caller, found))

    def _delete(self, sandbox: str) -> Reply:
        caller = self.caller()
        found = self.find(caller, sandbox)
        if isinstance(found, PendingCreate):
            if cancel_pending(self.store, found):
                return reply(200, self.pending_detail(caller, found) | _GONE)
            found = self.workspace(found.id, caller.team)
        return self._kill(caller, found)

    def _kill(self, caller: ApiKey, workspace: Workspace) -> Reply:
        self.notify_host(workspace.id, kill(self.store, workspace.id, caller.team))
        return reply(200, self.detail(caller, workspace) | _GONE)

    def _start(self, sandbox: str) -> Reply:
        caller = self.caller()
        workspace = self.find_created(caller, sandbox)
        if replies.state(workspace, time.time()) != "started":
            workspace, _ = connect(self.store, self.host_index, workspace, workspace.timeout, memory=True)
        return reply(200, self.detail(caller, workspace) | {"state": "started"})

    def _stop(self, sandbox: str) -> Reply:
        """Pause a sandbox, or delete it if it is ephemeral. With `force`, its processes are not kept."""
        caller, query = self.caller(), self.query(_StopQuery)
        workspace = self.find_created(caller, sandbox)
        if workspace.keep_paused == 0:
            return self._kill(caller, workspace)
        if not workspace.looks_paused(time.time()) or workspace.needs_its_host or workspace.is_moving:
            pause(self.store, workspace.id, caller.team, memory=not query.force)
        return reply(200, self.detail(caller, self.workspace(workspace.id, caller.team)))

    def _archive(self, sandbox: str) -> Reply:
        """Mark a stopped sandbox as archived. It is in S3 already, where Daytona would only now put it."""
        caller, now = self.caller(), time.time()
        workspace = self.find_created(caller, sandbox)
        if replies.state(workspace, now) not in ("stopped", "archived"):
            raise ApiError(409, f"sandbox {workspace.id} is not stopped")
        if not (archived := self.store.pauses.set_options(workspace.id, caller.team, now, archived_at=now)):
            raise no_such_workspace(workspace.id)
        return reply(200, self.detail(caller, archived))

    def _toolbox_url(self, sandbox: str) -> Reply:
        caller = self.caller()
        found = self.find(caller, sandbox)
        return reply(200, {"url": self.toolbox_url(caller, found.claim if isinstance(found, PendingCreate) else found)})

    def _preview_url(self, sandbox: str, port: str) -> Reply:
        workspace = self.find_created(self.caller(), sandbox)
        if not (port.isdecimal() and len(port) <= 5 and 1 <= int(port) <= 65535) or int(port) == ENVD_PORT:
            raise ApiError(400, f"port: expected a number from 1 to 65535, other than {ENVD_PORT}")
        if domain := self.store.settings.current().domain:
            _, colon, own_port = (self.header("host") or "").partition(":")
            url = f"{self.scheme}://{int(port)}-{workspace.id}.{domain}{colon}{own_port}"
        else:
            url = f"{self.gateway_url}{PREVIEW_PATH}/{workspace.id}/{int(port)}"
        return reply(200, {"sandboxId": workspace.id, "url": url, "token": workspace.traffic_token})

    def _build_logs_url(self, sandbox: str) -> Reply:
        found = self.find(self.caller(), sandbox)
        return reply(200, {"url": f"{self.api_url}{API_PATH}/sandbox/{found.id}/build-logs"})

    def _build_logs(self, sandbox: str) -> Reply:
        found = self.find(self.caller(), sandbox)
        if isinstance(found, PendingCreate):
            return self.log_reply(found.version.image, found.version.id)
        if not is_template(found.image):
            raise ApiError(400, f"this sandbox has an image of the stack: see `sandyard image logs {found.image}`")
        return self.log_reply(found.image, found.version)
