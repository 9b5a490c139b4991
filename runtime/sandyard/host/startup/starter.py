"""Starts a workspace from a snapshot, and waits until its services are ready."""

import logging
import uuid
from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from pathlib import Path

from sandyard.base_files.errors import BuildError
from sandyard.guest.protocol import AgentError
from sandyard.host.drivers.base import ROOT_DRIVE, Driver
from sandyard.host.on_demand.source import Source
from sandyard.host.snapshot_cache import SnapshotCache
from sandyard.host.startup import apt_mirror, checks, services
from sandyard.host.startup.compose import UP_SECONDS, Containers
from sandyard.host.startup.guest import BASH, Guest, login_shell
from sandyard.spec.image.model import ImageSpec
from sandyard.spec.runtime.host import Machine
from sandyard.spec.runtime.snapshots import is_checkpoint
from sandyard.spec.units import MIB

log = logging.getLogger(__name__)

# How long a resume waits for each service. A user may have broken one for good, and must still get in.
CHECKPOINT_READY_SECONDS = 60
_SHELL_SECONDS = 10

# Begins the id of a workspace that has no record, such as one that is booted to take a memory snapshot.
TEMPORARY_PREFIX = "trial-"


def temporary_id() -> str:
    return TEMPORARY_PREFIX + uuid.uuid4().hex[:8]


class WorkspaceStarter:
    """Starts machines through the driver, and then their services. Blocking, and safe to share between threads."""

    def __init__(
        self,
        machine: Machine,
        driver: Driver,
        cache: SnapshotCache,
        trusted_ca: Callable[[], str],
        debian_mirror: Callable[[], str | None],
    ) -> None:
        self._machine = machine
        self._driver = driver
        self._cache = cache
        self._trusted_ca = trusted_ca
        self._debian_mirror = debian_mirror

    def start(
        self,
        workspace_id: str,
        spec: ImageSpec,
        snapshot_id: str,
        memory: bool = True,
        rescued: str | None = None,
        *,
        record: bool = False,
    ) -> bool:
        """Start a workspace and wait until its services answer. Return True if its memory was restored.

        A failed start leaves nothing behind. From a checkpoint, a service that stays down does not fail the start.
        `rescued` is another snapshot, whose disk is mounted in the workspace for rescuing files.

        It does not wait for the snapshot's download. With `record`, what it reads becomes the snapshot's working set,
        as it does anyway on the first start from a snapshot that is still downloading.
        """
        with ExitStack() as stack:
            source = stack.enter_context(self._cache.on_demand(snapshot_id, record=record))
            if isinstance(source, Source) and not _has_full_drive(source, spec):
                source = stack.enter_context(self._cache.using(snapshot_id))
            disk = stack.enter_context(self._cache.using(rescued)) if rescued else None
            is_restored = self._driver.start(workspace_id, spec, self._trusted_ca(), source, memory, disk)
            try:
                self._finish_start(workspace_id, spec, snapshot_id, source, is_restored)
                if record:
                    Guest(self._machine.agent_socket(workspace_id)).run("Starting a shell", login_shell("true"))
            except BaseException as error:
                if not (isinstance(error, BuildError) and is_checkpoint(snapshot_id)):
                    self._driver.stop(workspace_id)
                    raise
                log.warning("Workspace %s starts without all of its services: %s", workspace_id, error)
        return is_restored

    def reboot(self, workspace_id: str, spec: ImageSpec) -> None:
        """Boot a stopped workspace from its own disk. A service that stays down is logged, and is not an error."""
        self._driver.reboot(workspace_id, spec, self._trusted_ca())
        guest = Guest(self._machine.agent_socket(workspace_id))
        try:
            if spec.mcp:
                services.give_mcp_token(guest, workspace_id)
            _start_services(guest, spec, CHECKPOINT_READY_SECONDS)
        except (AgentError, BuildError) as error:
            log.warning("Workspace %s restarts without all of its services: %s", workspace_id, error)

    def load_shell(self, workspace_id: str) -> None:
        """Run a shell that does nothing, so that a user's first command finds its code in memory.

        It reads no profile, which might do something. A failure is left for that first command to report.
        """
        with suppress(AgentError):
            Guest(self._machine.agent_socket(workspace_id)).attempt([BASH, "-c", "id"], timeout=_SHELL_SECONDS)

    def on_claim(self, workspace_id: str, spec: ImageSpec, env: Mapping[str, str]) -> None:
        """Run the image's `on_claim` steps in a workspace that a user has just been given."""
        Guest(self._machine.agent_socket(workspace_id), env=env).run_steps("on_claim", spec.on_claim)

    def _finish_start(
        self, workspace_id: str, spec: ImageSpec, snapshot_id: str, source: Path | Source, is_restored: bool
    ) -> None:
        guest = Guest(self._machine.agent_socket(workspace_id))
        if spec.mcp:
            services.give_mcp_token(guest, workspace_id)
        if not is_restored:
            apt_mirror.change_mirror(guest, apt_mirror.mirror_of(source), self._debian_mirror())
            _start_services(guest, spec, CHECKPOINT_READY_SECONDS if is_checkpoint(snapshot_id) else UP_SECONDS)


def _has_full_drive(source: Source, spec: ImageSpec) -> bool:
    """Return whether a snapshot's drive has the workspace's size already. Only a whole one can be grown."""
    return ROOT_DRIVE in source.files and source.files[ROOT_DRIVE].size == spec.resources.disk // MIB * MIB


def _start_services(guest: Guest, spec: ImageSpec, longest: float) -> None:
    services.start(guest, services.definitions(spec))
    if spec.has_docker:
        checks.wait_for_docker(guest)
    if spec.compose:
        Containers(guest, spec.compose).start(longest)
    checks.wait_until_ready(guest, spec, longest)
