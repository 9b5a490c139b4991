"""Reads workspaces' records and the platform's settings for the gateway, in threads and through a short cache."""

import asyncio
import logging
import math
import time
from collections.abc import Callable
from typing import TypeVar

from cachetools import TTLCache
from pydantic import ValidationError

from sandyard.gateway.errors import RefusalError, workspace_not_found
from sandyard.spec.runtime.settings import PlatformSettings
from sandyard.store.connect import STORE_ERRORS, Store
from sandyard.store.workspaces.model import Workspace, new_workspace_id

log = logging.getLogger(__name__)

T = TypeVar("T")

RECORD_SECONDS = 2.0
_WAKE_SPACING_SECONDS = 2
_REFRESH_SECONDS = 1


def is_running(workspace: Workspace) -> bool:
    """Return whether a request may go in now.

    None may during a snapshot or a fork, whose caller may already have been told that it was taken.
    """
    is_being_copied = workspace.capture is not None and not workspace.capture.is_for_changes
    return workspace.state == "running" and not is_being_copied and workspace.is_live(time.time())


def is_served(workspace: Workspace) -> bool:
    """Return whether the gateway takes requests for a workspace: it belongs to a team, and is live or paused.

    A warm workspace, or one that builds an image, has no team.
    """
    is_about_to_pause = workspace.state == "running" and workspace.auto_resume
    return bool(workspace.team) and (workspace.exists(time.time()) or is_about_to_pause)


class StoreCache:
    """The gateway's view of the store. A failure of the store is raised as a refusal that can be retried."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._recently_woken: TTLCache[str, bool] = TTLCache(math.inf, _WAKE_SPACING_SECONDS)
        # Each record is kept with the time at which its read began.
        self._records: TTLCache[str, tuple[float, Workspace]] = TTLCache(math.inf, RECORD_SECONDS)
        self._settings: PlatformSettings | None = None

    async def find(self, workspace_id: str, max_age: float = RECORD_SECONDS) -> Workspace | None:
        """Return a workspace's record, read at most `max_age` seconds ago, or None if there is none."""
        read_at, workspace = self._records.get(workspace_id, (0.0, None))
        return workspace if workspace and time.monotonic() - read_at < max_age else await self._read(workspace_id)

    async def require_served(self, workspace_id: str, max_age: float = RECORD_SECONDS) -> Workspace:
        """Return the record of a workspace that takes requests, or raise "not found".

        Only a running workspace is taken from the cache, so that a claim, a resume or an extension counts at once.
        """
        _, cached = self._records.get(workspace_id, (0.0, None))
        workspace = await self.find(workspace_id, max_age if cached and is_running(cached) else 0)
        if not workspace or not is_served(workspace):
            raise workspace_not_found(workspace_id)
        return workspace

    async def check_store(self) -> None:
        """Raise if the store cannot be read, in which case the load balancer should skip this gateway.

        It reads a random id, so that health checks make no hot key.
        """
        await self._read(new_workspace_id())

    async def wake(self, workspace_id: str) -> None:
        """Ask the tick to resume a paused workspace, unless this gateway has just done so."""
        if workspace_id not in self._recently_woken:
            self._recently_woken[workspace_id] = True
            function = (await self.settings()).tick_function
            await _call_store(lambda: self._store.ticks.ask_to_resume(function, workspace_id))

    async def settings(self) -> PlatformSettings:
        return self._settings or await _call_store(self._store.settings.current)

    async def refresh_settings_forever(self) -> None:
        """Reload the settings in the background, so that no request waits for S3."""
        while True:
            try:
                self._settings = await asyncio.to_thread(self._store.settings.current)
            except (*STORE_ERRORS, ValueError) as error:
                log.warning("%s", error)
            await asyncio.sleep(_REFRESH_SECONDS)

    async def _read(self, workspace_id: str) -> Workspace | None:
        read_at = time.monotonic()
        workspace = await _call_store(lambda: self._store.workspaces.get(workspace_id))
        if workspace and read_at > self._records.get(workspace_id, (0.0, None))[0]:
            self._records[workspace_id] = (read_at, workspace)
        return workspace


async def _call_store(call: Callable[[], T]) -> T:
    try:
        return await asyncio.to_thread(call)
    except STORE_ERRORS as error:
        log.warning("the store did not answer: %s", error)
        raise RefusalError("unavailable", "the gateway cannot reach the platform's records; try again") from error
    except ValidationError as error:
        log.warning("cannot read a %s: ValidationError", error.title)  # its text would quote tokens
        raise RefusalError("unavailable", "the gateway cannot make sense of the platform's records") from None
