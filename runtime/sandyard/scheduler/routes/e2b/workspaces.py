"""E2B's routes for creating, finding, changing and killing workspaces."""

import time
from collections.abc import Callable
from functools import partial
from typing import Any

from aws_lambda_powertools.event_handler import ALBResolver
from pydantic import RootModel

from sandyard.scheduler.errors import ApiError
from sandyard.scheduler.lifecycle.connect import connect
from sandyard.scheduler.lifecycle.kill import kill
from sandyard.scheduler.lifecycle.timeouts import refresh_timeout, set_timeout
from sandyard.scheduler.monitoring import emit
from sandyard.scheduler.placement.admission import Admission, RepeatedRequestError, new_claim
from sandyard.scheduler.placement.catalog import Source
from sandyard.scheduler.placement.limits import check_narrows, check_size
from sandyard.scheduler.placement.resume import source_for_rescue
from sandyard.scheduler.routes.context import Reply, Routes, reply
from sandyard.scheduler.routes.e2b import network, replies
from sandyard.scheduler.routes.e2b.listing import ListQuery, list_page
from sandyard.scheduler.routes.e2b.metrics import MetricsQuery, latest_metrics, metrics_reply
from sandyard.scheduler.routes.e2b.requests import Connect, Create, Refresh, SetTimeout, check_idempotency_key
from sandyard.spec.egress.policy import EgressPolicy
from sandyard.spec.egress.restriction import NetworkRestriction
from sandyard.spec.runtime.metrics import COLD_CREATES, CREATE_LATENCY
from sandyard.spec.runtime.settings import PlatformSettings
from sandyard.store.teams.api_keys import ApiKey
from sandyard.store.workspaces.idempotency import Request
from sandyard.store.workspaces.model import Claim, Workspace
from sandyard.store.workspaces.notices import RESCUE_PREFIX

# The `templateID` that the SDK sends when it is given `mcp=` and no template.
_ANY_IMAGE_WITH_MCP = "mcp-gateway"


class WorkspaceRoutes(Routes):
    """The routes under `/sandboxes` that take no checkpoint."""

    def register(self, app: ALBResolver) -> None:
        for version in ("", "/v2"):  # older SDKs use the first
            app.post(f"{version}/sandboxes")(self._create)
            app.post(f"{version}/sandboxes/<workspace_id>/connect")(self._connect)
        app.get("/sandboxes")(lambda: self._list(running_only=True))
        app.get("/v2/sandboxes")(self._list)
        app.get("/sandboxes/metrics")(self._latest_metrics)
        app.get("/sandboxes/<workspace_id>")(self._info)
        app.get("/sandboxes/<workspace_id>/metrics")(self._metrics)
        app.delete("/sandboxes/<workspace_id>")(self._kill)
        app.post("/sandboxes/<workspace_id>/resume")(self._resume)
        app.post("/sandboxes/<workspace_id>/timeout")(self._set_timeout)
        app.post("/sandboxes/<workspace_id>/refreshes")(self._refresh)
        app.put("/sandboxes/<workspace_id>/network")(self._update_network)

    def _create(self) -> Reply:
        began, caller, request = time.monotonic(), self.caller(), self.body(Create)
        key = check_idempotency_key(self.header("idempotency-key"))
        if key and (earlier := self.store.requests.find(caller.team, key, time.time())):
            workspace = self._created_by(earlier, request)
        else:
            settings, now = self.store.settings.current(), time.time()
            source = self._source_for(request, caller.team, now)
            limits = settings.teams[caller.team]
            check_size(limits, source.version, request.cpus, request.memory_mib, ("cpuCount", "memoryMB"))
            source = source.resized(request.cpus, request.memory_mib)
            claim = _claim_for(request, source, caller, settings, now)
            admission = Admission.to_start(self.store, settings, claim, now)
            if key:
                admission.only_once(key, request.sha256)
            try:
                workspace = self.placement.create(settings, source, claim, admission)
            except RepeatedRequestError as repeated:
                workspace = self._created_by(repeated.request, request)
        took_ms = 1000 * (time.monotonic() - began)
        emit(self.store, {CREATE_LATENCY: took_ms, COLD_CREATES: not workspace.was_warm})
        return reply(201, replies.connection(workspace, self.store.settings.current().domain))

    def _source_for(self, request: Create, team: str, now: float) -> Source:
        """Return what the request's `templateID` and `mcp` ask the workspace to start from."""
        name, servers = request.image, request.mcp or {}
        if name.startswith(RESCUE_PREFIX):
            return source_for_rescue(self.store, self.workspace(name.removeprefix(RESCUE_PREFIX), team))
        images = self.store.settings.current().teams[team].images
        if name == _ANY_IMAGE_WITH_MCP and name not in images:
            name = self.catalog.image_with_servers(images, set(servers), now)
        source = self.catalog.resolve(name, team, now)
        request.check_mcp(source.version.image, source.version.mcp)
        return source

    def _created_by(self, earlier: Request, request: Create) -> Workspace:
        """Return the workspace that an earlier request with the same idempotency key created."""
        if earlier.body_sha256 != request.sha256:
            raise ApiError(409, "this idempotency key was used for a different request")
        workspace = self.store.workspaces.get(earlier.workspace)
        if workspace is None or not workspace.exists(time.time()):
            raise ApiError(409, f"this idempotency key made sandbox {earlier.workspace}, which has ended")
        return workspace

    def _list(self, running_only: bool = False) -> Reply:
        team, query = self.caller().team, self.query(ListQuery)
        if running_only:
            query.state = ["running"]
        page, next_token = list_page(self.store.workspaces, self.store.settings.current(), team, query, time.time())
        return reply(200, page, {"x-next-token": next_token} if next_token else None)

    def _info(self, workspace_id: str) -> Reply:
        workspace = self.workspace(workspace_id, self.caller().team)
        return reply(200, replies.detail(workspace, self.store.settings.current()))

    def _metrics(self, workspace_id: str) -> Reply:
        workspace = self.workspace(workspace_id, self.caller().team)
        query = self.app.current_event.resolved_query_string_parameters
        return reply(200, metrics_reply(self.store.metrics, self.store.inboxes, workspace, query))

    def _latest_metrics(self) -> Reply:
        team, ids = self.caller().team, set(self.query(MetricsQuery).sandbox_ids)
        own = [workspace for workspace in self.store.workspaces.get_many(ids).values() if workspace.team == team]
        return reply(200, {"sandboxes": latest_metrics(self.store.metrics, self.store.inboxes, own)})

    def _connect(self, workspace_id: str) -> Reply:
        return self._connect_for(self.caller().team, workspace_id)

    def _connect_for(self, team: str, workspace_id: str) -> Reply:
        request, workspace = self.body(Connect), self.workspace(workspace_id, team)
        request.check_size_is(workspace.cpus, workspace.memory_mib)
        workspace, was_resumed = connect(
            self.store, self.host_index, workspace, request.timeout, memory=request.memory is not False
        )
        return reply(201 if was_resumed else 200, replies.connection(workspace, self.store.settings.current().domain))

    def _resume(self, workspace_id: str) -> Reply:
        team = self.caller().team
        workspace = self.workspace(workspace_id, team)
        if workspace.state not in ("pausing", "paused") or workspace.sleeps(time.time()):
            raise ApiError(409, f"sandbox {workspace_id} is already running")
        return self._connect_for(team, workspace_id)

    def _refresh(self, workspace_id: str) -> Reply:
        refresh_timeout(self.store, workspace_id, self.caller().team, self.body(Refresh).duration)
        return reply(204)

    def _set_timeout(self, workspace_id: str) -> Reply:
        team, request = self.caller().team, self.body(SetTimeout)
        return self.notify_host(workspace_id, set_timeout(self.store, workspace_id, team, request.timeout))

    def _update_network(self, workspace_id: str) -> Reply:
        team, options = self.caller().team, self.body(RootModel[dict[str, Any]]).root
        before, policy = self.workspace(workspace_id, team).network, self.store.settings.current().egress
        restriction = _parse_restriction(partial(network.updated, before), options, policy, team)
        return self.notify_host(
            workspace_id, self.store.workspaces.set_network(workspace_id, team, time.time(), restriction)
        )

    def _kill(self, workspace_id: str) -> Reply:
        return self.notify_host(workspace_id, kill(self.store, workspace_id, self.caller().team))


def _claim_for(request: Create, source: Source, caller: ApiKey, settings: PlatformSettings, now: float) -> Claim:
    """Translate the body of E2B's create into the fields of a workspace's record."""
    return new_claim(
        caller,
        settings,
        request.timeout,
        now,
        env=(source.checkpoint.env if source.checkpoint else {}) | (request.env or {}),
        metadata=request.metadata or {},
        network=_parse_restriction(network.from_create, dict(request), settings.egress, caller.team),
        auto_pause=bool(request.auto_pause),
        auto_pause_memory=request.auto_pause_memory is not False,
        auto_resume=bool(request.auto_resume and request.auto_resume.enabled),
        keep_paused=request.keep_paused_within(settings.keep_paused_seconds),
        is_rescue=request.image.startswith(RESCUE_PREFIX),
    )


def _parse_restriction(
    parse: Callable[[dict[str, Any]], NetworkRestriction], options: dict[str, Any], policy: EgressPolicy, team: str
) -> NetworkRestriction:
    """Parse a request's network options. Refuse a name in `allowOut` that the team could not reach anyway."""
    try:
        restriction = parse(options)
    except ValueError as error:
        raise ApiError(400, str(error)) from None
    check_narrows(restriction, policy, team, "network.allowOut")
    return restriction
