"""Authorizes envd's requests, and hands each to its handler."""

import asyncio
import time

from aiohttp import hdrs, web

from sandyard.gateway.agent import Agent
from sandyard.gateway.envd import access
from sandyard.gateway.envd.routes import ROUTES
from sandyard.gateway.errors import unsupported, workspace_not_found
from sandyard.gateway.operations.admitted_request import AdmittedRequest
from sandyard.gateway.operations.tracing import TraceRecorder
from sandyard.gateway.routing import Target
from sandyard.gateway.service import Authorization
from sandyard.gateway.store_cache import RECORD_SECONDS, StoreCache
from sandyard.gateway.tokens import check_team
from sandyard.store.traces.feed import TraceFeed

_ARRIVED_AT = web.RequestKey("envd_arrived_at", float)  # set on envd's requests, and on no others
# Any page may call envd, since it takes no cookie.
_PREFLIGHT = {
    hdrs.ACCESS_CONTROL_ALLOW_METHODS: "GET, POST",
    hdrs.ACCESS_CONTROL_ALLOW_HEADERS: "*, Authorization",
    hdrs.ACCESS_CONTROL_MAX_AGE: "7200",
}
# A guest's file may be sent under the console's name, so it must never become a page, a script or a service worker.
_DATA_ONLY = {
    hdrs.ACCESS_CONTROL_ALLOW_ORIGIN: "*",
    "Content-Security-Policy": "sandbox",
    "X-Content-Type-Options": "nosniff",
}


class EnvdService:
    """The `Service` for envd's port, through which E2B's SDKs run commands and use files."""

    def __init__(self, cache: StoreCache, feed: TraceFeed) -> None:
        self._cache = cache
        self._feed = feed

    async def authorize(self, request: web.Request, target: Target) -> Authorization | web.Response:
        request[_ARRIVED_AT] = asyncio.get_running_loop().time()
        if request.method == hdrs.METH_OPTIONS:
            return web.Response(status=204, headers=_PREFLIGHT)
        is_health_check = (request.method, request.path) == ("GET", "/health")
        workspace = await self._cache.require_served(target.workspace_id, 0 if is_health_check else RECORD_SECONDS)
        access.check_token(request, workspace)
        check_team(workspace, await self._cache.settings())
        if is_health_check:  # it is answered from the record, so that it wakes nothing
            now = time.time()
            if (workspace.state == "pausing" or not workspace.is_live(now)) and not workspace.sleeps(now):
                raise workspace_not_found(workspace.id, "it is paused")
            return web.Response(status=204)
        if (request.method, request.path) not in ROUTES:
            served = "the gateway serves /health, /files and envd's two RPC services"
            raise unsupported(f"{request.method} {request.path[:100]}", served)
        return Authorization(workspace, target.port, may_wake=True, may_give_reasons=True)

    async def serve(self, request: web.Request, authorization: Authorization, agent: Agent) -> web.StreamResponse:
        workspace, settings = authorization.workspace, await self._cache.settings()
        trace = TraceRecorder(self._feed, workspace, settings.plain_env)
        handler = ROUTES[request.method, request.path]
        return await handler(AdmittedRequest(request, request[_ARRIVED_AT], workspace, settings, agent, trace))


async def allow_any_origin(request: web.Request, response: web.StreamResponse) -> None:
    """Add the headers that let any page read envd's responses, refusals included, and let no browser run them."""
    if _ARRIVED_AT in request:
        response.headers.update(_DATA_ONLY)
