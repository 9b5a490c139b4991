"""Keeps a request waiting while its workspace starts, pauses, wakes or moves."""

import asyncio
import time

from sandyard.gateway.agent import Agent, AgentCall
from sandyard.gateway.errors import RefusalError, workspace_not_found
from sandyard.gateway.service import Authorization
from sandyard.gateway.start_watch import watch_start
from sandyard.gateway.store_cache import StoreCache, is_running, is_served
from sandyard.guest.protocol import AgentError
from sandyard.spec.runtime.host import Machine
from sandyard.store.workspaces.model import Workspace
from sandyard.store.workspaces.notices import describe_restart, why_paused

MAX_WAIT_SECONDS = 50.0  # below the SDK's own timeout, so that its caller learns the reason
_FIRST_POLL_SECONDS = 0.02
_LAST_POLL_SECONDS = 0.25
_HANDSHAKE_SECONDS = 0.25


class ReadyWaiter:
    """Waits, for one request, until its workspace is running and its agent answers.

    `workspace` is the latest record that it has read. After `MAX_WAIT_SECONDS` in all, it refuses the request.
    """

    def __init__(self, machine: Machine, cache: StoreCache, authorization: Authorization) -> None:
        self.workspace = workspace = authorization.workspace
        self._machine = machine
        self._socket_path = machine.agent_socket(workspace.id)
        self._cache = cache
        self._may_wake = authorization.may_wake
        self._may_give_reasons = authorization.may_give_reasons
        self._first_seen = workspace
        self._began = time.monotonic()

    async def until_running(self) -> Workspace:
        """Return the record once it says that the workspace is running. Resume a paused one, if that is allowed.

        It also returns during a first start on another host, whose own gateway can hurry that start.
        """
        while not is_running(self.workspace):
            if self.workspace.state == "paused":
                if not self._should_wake():
                    why = why_paused(self.workspace) if self._may_give_reasons else None
                    reason = "it is paused; connect to it to resume it" + (f": {why}" if why else "")
                    raise workspace_not_found(self.workspace.id, reason, is_paused=True)
                await self._cache.wake(self.workspace.id)
            elif self.workspace.state == "starting" and self.workspace.host == self._machine.instance_id:
                if await self._has_start_ended():
                    continue
            elif self.workspace.state == "starting" and not self.workspace.generation:
                break
            await self._wait("has not started")
        return self.workspace

    async def reach_agent(self) -> Agent | None:
        """Connect to the workspace's agent on this host. Return None if the caller should check the record again.

        The handshake has a timeout, because a frozen workspace accepts connections and then says nothing.
        """
        timeout_seconds = _HANDSHAKE_SECONDS + time.monotonic() - self._began  # so that a busy one is given ever longer
        try:
            async with asyncio.timeout(min(timeout_seconds, MAX_WAIT_SECONDS / 5)):
                return Agent(self._socket_path, await AgentCall.connect(self._socket_path))
        except TimeoutError:
            pass
        except AgentError as error:
            # A running workspace's socket is there, unless the record has yet to say what became of it.
            if not isinstance(error.__cause__, OSError):
                raise
        await self._wait("has not answered")
        return None

    async def wait_for_pause(self) -> None:
        """Wait a moment for the record to say what came of a pause that this host is about to begin."""
        await self._wait("has not finished pausing")

    async def has_changed(self) -> bool:
        """Read the record again, and return whether the workspace's state or host has changed."""
        before = self.workspace
        await self._read(max_age=0)
        return (before.state, before.host) != (self.workspace.state, self.workspace.host)

    async def raise_if_interrupted(self, detail: str = "") -> None:
        """Raise if the workspace has ended, paused or restarted during the request. `detail` ends the message."""
        generation, restart = self.workspace.generation, self.workspace.restart
        await self._read(max_age=0)
        if self.workspace.state in ("pausing", "paused") or self.workspace.generation != generation:
            raise workspace_not_found(self.workspace.id, f"it was paused during this request{detail}", is_paused=True)
        if self.workspace.restart and self.workspace.restart != restart:
            why = f": {describe_restart(self.workspace.restart)}" if self._may_give_reasons else ""
            raise RefusalError(
                "unavailable", f"workspace {self.workspace.id} restarted during this request{why}{detail}"
            )

    def _should_wake(self) -> bool:
        """Return whether to ask for a resume. A request waits for one at most, so failed resumes cannot loop."""
        first, paused = self._first_seen, self.workspace
        has_failed = paused.problem is not None and (first.is_resuming or paused.generation > first.generation)
        return self._may_wake and paused.wakes_on_traffic(time.time()) and not has_failed

    async def _has_start_ended(self) -> bool:
        """Wait for a start on this host, but not for long."""
        if await watch_start(self._machine, self.workspace.id):
            await self._read(max_age=0)
        return self.workspace.state != "starting"

    async def _wait(self, problem: str) -> None:
        """Sleep for one polling interval and read the record again, or refuse the request if its time is up."""
        if time.monotonic() - self._began >= MAX_WAIT_SECONDS:
            raise RefusalError("unavailable", f"workspace {self.workspace.id} {problem} in {MAX_WAIT_SECONDS:.0f} s")
        waited = time.monotonic() - self._began
        interval = min(_FIRST_POLL_SECONDS + waited / 20, _LAST_POLL_SECONDS)
        await asyncio.sleep(interval)
        await self._read(max_age=interval)

    async def _read(self, max_age: float) -> None:
        """Read the record again, and raise if the workspace has ended."""
        record = await self._cache.find(self.workspace.id, max_age)
        if not record or not is_served(record):
            reason = (record.end_detail or record.end_reason) if record and self._may_give_reasons else None
            raise workspace_not_found(self.workspace.id, reason)
        self.workspace = record
