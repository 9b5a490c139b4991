"""The gateway's HTTP server. `Gateway.handle` is the path that every request takes."""

import asyncio
from collections import Counter
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, closing, contextmanager
from ctypes import c_double

from aiohttp import hdrs, web

from sandyard.gateway import forwarding
from sandyard.gateway.agent import Agent
from sandyard.gateway.daytona.service import ToolboxService
from sandyard.gateway.envd import connect_rpc
from sandyard.gateway.envd.service import EnvdService, allow_any_origin
from sandyard.gateway.errors import RefusalError, invalid
from sandyard.gateway.ports.origins import isolate_foreign_reply, refuse_foreign_service_worker
from sandyard.gateway.ports.preflight import answer_unnamed_preflight
from sandyard.gateway.ports.service import PortService
from sandyard.gateway.ready_waiter import ReadyWaiter
from sandyard.gateway.relay import Relay
from sandyard.gateway.relay_tracker import RelayTracker
from sandyard.gateway.routing import ID_HEADER, TOOLBOX, find_target
from sandyard.gateway.service import Authorization, Service
from sandyard.gateway.store_cache import StoreCache
from sandyard.guest.protocol import CHUNK, AgentError
from sandyard.spec.runtime.envd import ENVD_PORT
from sandyard.spec.runtime.host import GATEWAY, GATEWAY_HEALTH_PATH, GATEWAY_PORT, Machine
from sandyard.store.connect import Store
from sandyard.store.traces.feed import TraceFeed
from sandyard.store.workspaces.requests import RequestFiles

MAX_REQUESTS = 256  # at once, in each worker, for each workspace and service
IDLE_SECONDS = 4100  # above an ALB's longest idle timeout: it answers 502 if its target closes a connection first
_SHUTDOWN_SECONDS = 1


class Gateway:
    """Takes each request to its workspace: routes it, authorizes it, waits until ready, then relays or serves it."""

    def __init__(self, machine: Machine, cache: StoreCache, relay: Relay, tracker: RelayTracker) -> None:
        self._machine = machine
        self._cache = cache
        self._relay = relay
        self._tracker = tracker
        feed = TraceFeed(machine, GATEWAY)
        self._toolbox = ToolboxService(cache, feed)
        self._protocols: dict[int, Service] = {ENVD_PORT: EnvdService(cache, feed), TOOLBOX: self._toolbox}
        self._ports = PortService(cache, feed, machine.state_dir(GATEWAY))
        self._requests = RequestFiles(machine)
        self._in_flight: Counter[tuple[str, Service]] = Counter()

    async def handle(self, request: web.Request) -> web.StreamResponse:
        """Answer one request, or refuse it in the form that its client understands."""
        target = None
        try:
            refuse_foreign_service_worker(request)
            target = find_target(request)
            if target is None:
                return await self._answer_unnamed(request)
            service = self._protocols.get(target.port, self._ports)

            authorization = await service.authorize(request, target)
            if isinstance(authorization, web.Response):
                return authorization

            # The record may be out of date, so the body is not read until a host or an agent has answered.
            waiter = ReadyWaiter(self._machine, self._cache, authorization)
            while True:
                with self._limited(target.workspace_id, service):
                    workspace = await waiter.until_running()
                if workspace.host != self._machine.instance_id:
                    if (response := await self._relay.send(request, waiter)) is not None:
                        return response
                    continue
                with self._limited(target.workspace_id, service), self._requests.serving(workspace.id) as may_enter:
                    if not may_enter:
                        await waiter.wait_for_pause()
                    elif agent := await waiter.reach_agent():
                        return await _serve(service, request, authorization, agent, waiter)
        except (RefusalError, AgentError) as error:
            refuse = self._toolbox.refuse if target and target.port == TOOLBOX else connect_rpc.refuse
            return await refuse(request, RefusalError.of(error))

    async def _answer_unnamed(self, request: web.Request) -> web.Response:
        """Answer a request that names no workspace: the load balancer's health check, or a browser's preflight."""
        if request.method == hdrs.METH_OPTIONS:
            return answer_unnamed_preflight()
        if request.path != GATEWAY_HEALTH_PATH:
            raise invalid(f"name a workspace, as the host <port>-<id>.<domain> or in the {ID_HEADER} header")
        if self._tracker.is_leaving:
            raise RefusalError("unavailable", "this host is leaving the fleet")
        await self._cache.check_store()
        return web.Response(text="ok\n")

    @contextmanager
    def _limited(self, workspace_id: str, service: Service) -> Iterator[None]:
        """Count a request against `MAX_REQUESTS` for the length of the block, or refuse it."""
        key = workspace_id, service
        if self._in_flight[key] >= MAX_REQUESTS:
            raise RefusalError("resource_exhausted", f"a workspace takes at most {MAX_REQUESTS} requests at once")
        self._in_flight[key] += 1
        try:
            yield
        finally:
            self._in_flight[key] -= 1
            if not self._in_flight[key]:
                del self._in_flight[key]


async def _serve(
    service: Service, request: web.Request, authorization: Authorization, agent: Agent, waiter: ReadyWaiter
) -> web.StreamResponse:
    """Serve a request on this host. If the agent stops answering, report the pause, restart or end that caused it."""
    try:
        with closing(agent):
            return await service.serve(request, authorization._replace(workspace=waiter.workspace), agent)
    except AgentError as error:
        if error.code == "unavailable":
            await waiter.raise_if_interrupted("".join(getattr(error, "__notes__", [])))
        raise


@asynccontextmanager
async def serving(
    machine: Machine, store: Store, port: int = GATEWAY_PORT, drained_at: c_double | None = None
) -> AsyncIterator[None]:
    """Run one of the gateway's workers for the length of the block. `drained_at` is for its `RelayTracker`.

    It listens only on the host's own address, and expects every other host's gateway on the same port. The kernel
    shares connections out among the workers, so any of them may get a workspace's next request.
    """
    cache = StoreCache(store)
    tracker = RelayTracker(store, machine.instance_id, drained_at)
    async with forwarding.transparent_session(forwarding.peer_connector()) as peers:
        gateway = Gateway(machine, cache, Relay(peers, port, tracker), tracker)
        app = web.Application()
        app.router.add_route("*", r"/{path:[\s\S]*}", gateway.handle)
        app.on_response_prepare.extend([allow_any_origin, isolate_foreign_reply])
        runner = web.AppRunner(
            app,
            access_log=None,  # URLs can contain tokens
            auto_decompress=False,
            handler_cancellation=True,
            keepalive_timeout=IDLE_SECONDS,
            max_line_size=forwarding.MAX_HEADER_LINE,
            max_field_size=forwarding.MAX_HEADER_LINE,
            read_bufsize=CHUNK,
            shutdown_timeout=_SHUTDOWN_SECONDS,
        )
        await runner.setup()
        refresher = asyncio.create_task(cache.refresh_settings_forever())
        reporter = asyncio.create_task(tracker.report_forever())
        try:
            await web.TCPSite(runner, machine.address, port, backlog=1024, reuse_port=True).start()
            yield
        finally:
            refresher.cancel()
            reporter.cancel()
            await runner.cleanup()
