"""Authorizes the toolbox's requests, and hands each to its handler."""

import asyncio

from aiohttp import web

from sandyard.gateway.agent import Agent
from sandyard.gateway.daytona import call
from sandyard.gateway.daytona.errors import about_file
from sandyard.gateway.daytona.git import PERSON_VARIABLES
from sandyard.gateway.daytona.routes import find_handler
from sandyard.gateway.daytona.session_scripts import AFTER_VARIABLE, SESSION_VARIABLE
from sandyard.gateway.errors import RefusalError, workspace_not_found
from sandyard.gateway.operations.admitted_request import AdmittedRequest
from sandyard.gateway.operations.collecting import Collector
from sandyard.gateway.operations.tracing import TraceRecorder
from sandyard.gateway.routing import Target, toolbox_path
from sandyard.gateway.service import Authorization
from sandyard.gateway.store_cache import StoreCache
from sandyard.gateway.tokens import bearer_token, check_team, token_matches
from sandyard.guest.protocol import AgentError
from sandyard.spec.runtime.daytona import toolbox_signature
from sandyard.store.teams.api_keys import hash_key
from sandyard.store.traces.feed import TraceFeed

_ARRIVED_AT = web.RequestKey("toolbox_arrived_at", float)
# The toolbox sets these itself, and they hold no secret. A trace can mask only so many values, and sessions are many.
_PLAIN_ENV = (SESSION_VARIABLE, AFTER_VARIABLE, *PERSON_VARIABLES)


class ToolboxService:
    """The `Service` through which Daytona's SDKs run commands and use files."""

    def __init__(self, cache: StoreCache, feed: TraceFeed) -> None:
        self._cache = cache
        self._feed = feed

    async def authorize(self, request: web.Request, target: Target) -> Authorization | web.Response:
        """Admit the API key that the address was signed for. To any other, the workspace does not exist."""
        request[_ARRIVED_AT] = asyncio.get_running_loop().time()
        if not (api_key := bearer_token(request)):
            raise RefusalError("unauthenticated", "no API key: send one as `Authorization: Bearer KEY`")
        signature, path = toolbox_path(request)
        workspace = await self._cache.require_served(target.workspace_id)
        if not token_matches(signature, workspace.token and toolbox_signature(workspace.token, hash_key(api_key))):
            raise workspace_not_found(workspace.id)
        check_team(workspace, await self._cache.settings())
        find_handler(request.method, path)  # so that a call that is not supported wakes nothing
        return Authorization(workspace, target.port, may_wake=True, may_give_reasons=True)

    async def serve(self, request: web.Request, authorization: Authorization, agent: Agent) -> web.StreamResponse:
        workspace, settings, (_, path) = authorization.workspace, await self._cache.settings(), toolbox_path(request)
        trace = TraceRecorder(self._feed, workspace, [*settings.plain_env, *_PLAIN_ENV])
        admitted = AdmittedRequest(request, request[_ARRIVED_AT], workspace, settings, agent, trace)
        collector = Collector(admitted)
        try:
            return await find_handler(request.method, path)(call.Call(admitted, collector))
        except (AgentError, RefusalError) as error:
            if path.startswith("/files"):
                raise about_file(error) from None
            raise
        finally:
            collector.release()

    async def refuse(self, request: web.Request, error: RefusalError) -> web.StreamResponse:
        return await call.refuse(request, error)
