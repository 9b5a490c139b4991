"""Serves HTTP and WebSocket requests for a port inside a workspace."""

import socket
from contextlib import closing
from pathlib import Path
from typing import Any

import aiohttp
from aiohttp import web
from aiohttp.client_proto import ResponseHandler
from multidict import MultiMapping

from sandyard.gateway.agent import Agent
from sandyard.gateway.errors import RefusalError, port_not_open
from sandyard.gateway.forwarding import forward, transparent_session
from sandyard.gateway.operations.tracing import TraceRecorder
from sandyard.gateway.ports import access, code_interpreter
from sandyard.gateway.ports.cookies import ParentCookieRemover, restrict_to_host
from sandyard.gateway.ports.preflight import answer_preflight
from sandyard.gateway.ports.recording import RecordedRequest
from sandyard.gateway.ports.sent_cookies import SentCookies
from sandyard.gateway.routing import RELAY_VERSION, RELAYED_HEADER, Target, origin_form
from sandyard.gateway.service import Authorization
from sandyard.gateway.store_cache import StoreCache
from sandyard.gateway.tokens import bearer_token, check_team
from sandyard.guest.protocol import AgentError, Dial
from sandyard.store.traces.feed import TraceFeed


class PortService:
    """The `Service` for every port but envd's. It passes requests on to the server that listens there."""

    def __init__(self, cache: StoreCache, feed: TraceFeed, state_dir: Path) -> None:
        self._cache = cache
        self._feed = feed
        self._parent_cookies = ParentCookieRemover(SentCookies(state_dir / "sent-cookies.sqlite"))

    async def authorize(self, request: web.Request, target: Target) -> Authorization | web.Response:
        if (preflight := answer_preflight(request, target)) is not None:
            return preflight
        workspace = await self._cache.require_served(target.workspace_id)
        settings = await self._cache.settings()
        has_access = access.has_port_access(request, workspace, target.port, settings)
        # Only the workspace knows its MCP token, so `serve` checks that. Until then the request must not wake it.
        may_be_mcp = target.port == access.MCP_PORT and bearer_token(request)
        if not (has_access or may_be_mcp):
            raise access.port_refusal(target.port)
        check_team(workspace, settings)
        if (redirect := access.browser_sign_in(request, workspace)) is not None:
            return redirect
        return Authorization(workspace, target.port, may_wake=has_access, may_give_reasons=False)

    async def serve(self, request: web.Request, authorization: Authorization, agent: Agent) -> web.StreamResponse:
        workspace = authorization.workspace
        if not authorization.may_wake:  # all that it has shown is a bearer token
            await access.check_mcp_access(request, agent)
        # Through an older gateway, the redirect would delete the workspace's own cookies.
        if all(hop == RELAY_VERSION for hop in request.headers.getall(RELAYED_HEADER, [])):
            cookies = access.cookies_to_check(request, workspace)
            if (redirect := self._parent_cookies.redirect(request, origin_form(request), cookies)) is not None:
                await request.release()  # a browser reads no reply until it has sent its body
                return redirect
        port, path = authorization.port, access.path_for_guest(request)
        headers = access.headers_for_guest(request, workspace, port)
        headers.update(code_interpreter.extra_headers(port, path, workspace, await self._cache.settings()))
        recorded = RecordedRequest(request, port)
        with recorded.in_trace(TraceRecorder(self._feed, workspace)):
            response = await _forward_to_port(request, agent, port, path, headers, recorded.observer)
            recorded.note_status(response.status)  # the observer does not see a WebSocket that is declined
            return response


async def _forward_to_port(
    request: web.Request, agent: Agent, port: int, path: str, headers: MultiMapping[str], observer: aiohttp.TraceConfig
) -> web.StreamResponse:
    try:
        call, _ = await agent.open(Dial(port))
    except AgentError as error:
        if error.code == "not_found":
            raise port_not_open(port) from error
        raise
    with closing(call):
        async with transparent_session(_SingleSocketConnector(call.socket), observer) as session:
            try:
                return await forward(request, session, f"http://localhost:{port}{path}", headers, restrict_to_host)
            except aiohttp.ClientError as error:
                raise RefusalError("unavailable", f"port {port} gave no valid HTTP answer", 502) from error


class _SingleSocketConnector(aiohttp.BaseConnector):
    """An aiohttp connector with one connection that was made beforehand, so that it can reach nothing else."""

    def __init__(self, connection: socket.socket) -> None:
        super().__init__(force_close=True)
        self._connection = connection

    async def _create_connection(self, *_: Any, **__: Any) -> ResponseHandler:
        if self._connection.fileno() < 0:
            raise aiohttp.ServerDisconnectedError
        connection = socket.socket(fileno=self._connection.detach())
        return (await self._loop.create_unix_connection(self._factory, sock=connection))[1]
