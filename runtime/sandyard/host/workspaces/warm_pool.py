"""Starts workspaces ahead of time, so that a create only has to claim one."""

import logging
import time

from sandyard.host.drivers.base import Driver
from sandyard.host.readiness import Readiness
from sandyard.host.startup.starter import WorkspaceStarter
from sandyard.store.connect import Store
from sandyard.store.dynamo.table import RefusedError
from sandyard.store.hosts.model import Host
from sandyard.store.workspaces.model import Workspace

log = logging.getLogger(__name__)


class WarmPoolFiller:
    """Adds workspaces to this host's warm pools."""

    def __init__(self, store: Store, driver: Driver, starter: WorkspaceStarter, readiness: Readiness) -> None:
        self._store = store
        self._driver = driver
        self._starter = starter
        self._readiness = readiness
        self.refill_seconds: dict[str, float] = {}  # how long the last warm start took, by image

    def warm_up(self, record: Workspace, host: Host, slots: int) -> None:
        """Reserve capacity, start a workspace, and write its record.

        The record comes last, so that only a workspace that answers can be claimed.
        """
        if not self._store.hosts.reserve(host, record.reservation, slots):
            return
        began = time.monotonic()
        try:
            version = self._readiness.fetch(record.version_name)
            self._starter.start(record.id, version.build.spec, version.snapshot)
            self._starter.load_shell(record.id)
        except Exception as error:
            self._readiness.note_start(record.version_name, error)
            self._store.hosts.cancel_reservation(host.id, record.reservation)
            raise
        self._readiness.note_start(record.version_name, None)
        fence = self._store.hosts.require_reservation(host.id, record.reservation)
        try:
            self._store.workspaces.add(record.model_copy(update={"origin": version.snapshot}), along=[fence])
        except RefusedError:  # the lease was lost meanwhile
            self._driver.stop(record.id)
        self.refill_seconds[record.image] = round(time.monotonic() - began, 1)
