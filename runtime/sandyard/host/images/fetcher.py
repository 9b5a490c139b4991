"""Brings an image version onto this host, with a memory snapshot that this host can restore."""

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager

from sandyard.base_files.errors import BuildError
from sandyard.host.drivers.base import Driver, DriverError
from sandyard.host.images.fleet_lock import fleet_lock
from sandyard.host.snapshot_cache import SnapshotCache, SnapshotCorruptError, SnapshotExistsError
from sandyard.host.startup.guest import Guest, login_shell
from sandyard.host.startup.starter import WorkspaceStarter, temporary_id
from sandyard.spec.image.model import ImageSpec
from sandyard.spec.runtime.host import Machine
from sandyard.store.connect import Store
from sandyard.store.snapshots.bucket import Snapshots

log = logging.getLogger(__name__)

# Raise it when a microVM gets a device or a feature that is chosen at boot, so that images' memory is saved again.
MEMORY_VERSION = "2"

NewWorkspace = Callable[[], AbstractContextManager[str]]


def version_id(name: str, version: str) -> str:
    """Return the id of the snapshot that has a version's disk."""
    return f"images/{name}/{version}"


def memory_id(disk: str, fingerprint: str) -> str:
    """Return the id of the snapshot that has a version's memory, for the hosts with this fingerprint."""
    return f"{disk}/{fingerprint}-{MEMORY_VERSION}"


class ImageFetcher:
    """Gets image versions ready to start on this host. Blocking, and safe to share between threads."""

    def __init__(
        self, machine: Machine, store: Store, driver: Driver, cache: SnapshotCache, starter: WorkspaceStarter
    ) -> None:
        self._machine = machine
        self._store = store
        self._driver = driver
        self._cache = cache
        self._starter = starter
        self._snapshots = Snapshots(store)

    def fetch(self, name: str, version: str, spec: ImageSpec, workspace: NewWorkspace | None = None) -> str:
        """Return the id of the snapshot that a version's workspaces should start from, once they can.

        That is a memory snapshot if the driver can restore one, and otherwise the disk alone. Among hosts with the same
        fingerprint, one makes the memory snapshot while the others wait for it. It does so in a `workspace` if it is
        given one, and otherwise in a temporary one, which has no network.
        """
        disk = version_id(name, version)
        wanted = memory_id(disk, self._driver.fingerprint) if self._driver.fingerprint else disk
        while wanted != disk and not (self._cache.has(wanted) or self._snapshots.exists(wanted)):
            with fleet_lock(self._store, wanted) as is_ours:
                if is_ours and not self._snapshots.exists(wanted):
                    self._make_memory_snapshot(spec, disk, wanted, workspace or self._temporary_workspace)
            if not is_ours:
                time.sleep(1)
        if wanted in self._cache.pending():
            self._upload(wanted)
        return self._unless_damaged(wanted, self._cache.prepare)

    def download(self, snapshot_id: str) -> str:
        """Wait until all of a snapshot from `fetch` is on this host. Return the id to start from after that."""

        def wait_for(snapshot_id: str) -> None:
            with self._cache.using(snapshot_id):
                pass

        return self._unless_damaged(snapshot_id, wait_for)

    def _unless_damaged(self, snapshot_id: str, get: Callable[[str], None]) -> str:
        """Call `get` for a version's snapshot, or if its memory is damaged, for its disk's. Return that one's id."""
        disk = version_id(*snapshot_id.split("/")[1:3])
        if snapshot_id != disk:
            try:
                get(snapshot_id)
                return snapshot_id
            except SnapshotCorruptError as error:
                log.warning("Workspaces of %s will boot, which is slower: %s", disk, error)
        get(disk)
        return disk

    @contextmanager
    def _temporary_workspace(self) -> Iterator[str]:
        workspace_id = temporary_id()
        try:
            yield workspace_id
        finally:
            self._driver.stop(workspace_id)

    def _make_memory_snapshot(self, spec: ImageSpec, disk: str, snapshot_id: str, workspace: NewWorkspace) -> None:
        """Boot the disk, capture it with its services running, and upload that."""
        with workspace() as workspace_id:
            self._starter.start(workspace_id, spec, disk)
            # So that a workspace's first command finds its shell in memory.
            Guest(self._machine.agent_socket(workspace_id)).run("Starting a shell", login_shell("true"))
            with self._cache.draft(snapshot_id, parent=disk) as folder:
                self._driver.capture(workspace_id, folder, memory=True, resume=False)
                self._driver.seal(folder)
        self._upload(snapshot_id)
        try:
            with self._temporary_workspace() as workspace_id:
                self._starter.start(workspace_id, spec, snapshot_id, record=True)
        except (BuildError, DriverError) as error:
            log.warning("%s has no working set until its first start on another host: %s", snapshot_id, error)

    def _upload(self, snapshot_id: str) -> None:
        try:
            self._cache.upload(snapshot_id)
        except SnapshotExistsError:
            self._cache.discard(snapshot_id)
