"""Tracks whether this host can run workspaces, and which image versions it has ready."""

import logging
from collections.abc import Callable, Collection
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial

from sandyard.host.drivers.base import Driver, DriverError
from sandyard.host.errors import describe
from sandyard.host.images.fetcher import ImageFetcher
from sandyard.host.jobs import Jobs
from sandyard.host.startup.starter import TEMPORARY_PREFIX
from sandyard.store.connect import Store
from sandyard.store.hosts.model import Health
from sandyard.store.images.builds import Build

log = logging.getLogger(__name__)

RETRY_SECONDS = 30

_OPENING = "opening the driver"


@dataclass(frozen=True)
class ReadyVersion:
    """An image version that this host can start: its build, and the snapshot that its workspaces start from."""

    build: Build
    snapshot: str
    is_whole: bool = False  # its download is known to have ended, which a warm pool waits for


class Readiness:
    """Opens the driver and fetches image versions in the background, and keeps the results for the heartbeat.

    Only the agent's loop may call `update`. The rest is safe from any thread.
    """

    def __init__(
        self,
        store: Store,
        driver: Driver,
        fetcher: ImageFetcher,
        build_workspace: Callable[[Build], AbstractContextManager[str]],
        on_change: Callable[[], None],
    ) -> None:
        """`build_workspace` yields the id of a new workspace that has a build's network access."""
        self._build_workspace = build_workspace
        self._store = store
        self._driver = driver
        self._fetcher = fetcher
        self._jobs = Jobs(on_change, retry_after=RETRY_SECONDS)
        self._threads = ThreadPoolExecutor(16, "prepare")
        self.is_open = False  # the driver knows its workspaces
        self.health: Health = "preparing"
        self.problem: str | None = None
        self.versions: dict[str, ReadyVersion] = {}
        self.version_problems: dict[str, str] = {}

    def update(self, wanted: Collection[str], debian_mirror: str | None) -> None:
        """Start opening the driver or, once it is open, start fetching the `wanted` versions and forget others."""
        self._jobs.collect()
        if self.health != "ready":
            if _OPENING not in self._jobs:
                self._jobs.start(_OPENING, self._threads, partial(self._open, debian_mirror))
            return
        for known in (self.versions, self.version_problems):
            for name in set(known) - set(wanted):
                known.pop(name, None)  # a start on another thread may have just cleared its problem
        for name in wanted:
            if name not in self.versions and name not in self._jobs:
                self._jobs.start(name, self._threads, partial(self._add_version, name))

    def fetch(self, version_name: str) -> ReadyVersion:
        """Return a version once workspaces can start from it, which is before its download has ended."""
        if ready := self.versions.get(version_name):
            return ready
        build = self.build_of(version_name)
        # Another kind of host runs a template's start command again, which may need the network that it had at first.
        workspace = partial(self._build_workspace, build) if build.settings.is_from_sdk else None
        return ReadyVersion(build, self._fetcher.fetch(build.image, build.id, build.spec, workspace))

    def build_of(self, version_name: str) -> Build:
        ready = self.versions.get(version_name)
        if (build := ready.build if ready else self._store.builds.get(version_name)) is None:
            raise DriverError(f"there is no version {version_name}")
        return build

    def note_start(self, version_name: str, error: Exception | None) -> None:
        """Record why a workspace of this version failed to start, or with None, that one started."""
        if error:
            self.version_problems[version_name] = describe(error)
        else:
            self.version_problems.pop(version_name, None)

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)

    def _open(self, debian_mirror: str | None) -> None:
        try:
            if not self.is_open:
                self._driver.open()
                for workspace_id in self._driver.workspaces():
                    if workspace_id.startswith(TEMPORARY_PREFIX):
                        self._driver.stop(workspace_id)
                self.is_open = True
            self._driver.prepare_guest(debian_mirror)
        except Exception as error:
            self.health, self.problem = "unfit", describe(error)
            raise
        self.health, self.problem = "ready", None

    def _add_version(self, version_name: str) -> None:
        try:
            self.versions[version_name] = ready = self.fetch(version_name)
            self.versions[version_name] = ReadyVersion(ready.build, self._fetcher.download(ready.snapshot), True)
        except Exception as error:
            self.versions.pop(version_name, None)
            self.note_start(version_name, error)
            raise
        self.note_start(version_name, None)
