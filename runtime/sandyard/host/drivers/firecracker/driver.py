"""The Firecracker driver."""

import functools
import logging
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from sandyard.guest.protocol import AgentError, Setup
from sandyard.host.drivers.base import DriverError
from sandyard.host.drivers.firecracker import microvm, shrinking, snapshots
from sandyard.host.drivers.firecracker.jail import Jail
from sandyard.host.drivers.firecracker.probe import prove_kvm
from sandyard.host.drivers.firecracker.seccomp import require_filter
from sandyard.host.drivers.firecracker.snapshots import HASHED_FILES, MANIFEST, Fingerprint, Manifest, Verifier
from sandyard.host.drivers.lifecycle import BaseDriver, as_driver_errors
from sandyard.host.drivers.linux import fuse
from sandyard.host.drivers.workspace_slots import WorkspaceSlot
from sandyard.spec.base import digest
from sandyard.spec.image.model import Resources
from sandyard.spec.runtime.snapshots import join_fingerprint

log = logging.getLogger(__name__)


class FirecrackerDriver(BaseDriver):
    """Runs workspaces as microVMs. It restores a snapshot's memory if that is valid here, and else boots its disk."""

    @property
    def fingerprint(self) -> str:
        return join_fingerprint(line=digest(self._host.line()), exact=digest(self._host))

    @as_driver_errors()
    def open(self) -> None:
        fuse.share_mounts(self.machine.data_dir)
        super().open()

    @as_driver_errors()
    def seal(self, snapshot: Path) -> None:
        if (snapshot / MANIFEST).exists():
            self._verifier.hash_pending(snapshot)

    @functools.cached_property
    @as_driver_errors()
    def _host(self) -> Fingerprint:
        return snapshots.host_fingerprint(self.machine.firecracker_dir / "firecracker")

    @functools.cached_property
    def _verifier(self) -> Verifier:
        return Verifier(self._host)

    def _check_machine(self) -> None:
        for name in ("firecracker", "jailer"):
            if not os.access(self.machine.firecracker_dir / name, os.X_OK):
                raise DriverError(f"{self.machine.firecracker_dir} has no program named {name}")
        for check in (prove_kvm, require_filter):
            slot = self.slots.make(lambda slot: slot.network.create())
            try:
                check(self._jail(slot))
            finally:
                self.slots.remove(slot)

    def _prepare_slot(self, slot: WorkspaceSlot) -> None:
        jail = self._jail(slot)
        slot.network.create()
        slot.network.add_tap(jail.uid)
        _last_saved(slot).mkdir(mode=0o700)
        jail.start()

    def _launch(self, slot: WorkspaceSlot, resources: Resources, source: Path, setup: Setup, memory: bool) -> bool:
        jail = self._jail(slot)
        if memory and (source / MANIFEST).exists():
            try:
                self._restore(jail, resources, source, setup)
                return True
            except DriverError as error:
                log.warning("Booting %s, as the memory in %s did not restore: %s", setup.hostname, source, error)
        microvm.boot(jail, resources, source, self._base_files_dir, setup)
        nothing_saved = Manifest(fingerprint=self._host, resources=dict(resources))
        (_last_saved(slot) / MANIFEST).write_text(nothing_saved.model_dump_json())
        return False

    def _restore(self, jail: Jail, resources: Resources, source: Path, setup: Setup) -> None:
        is_on_demand = jail.slot.on_demand.is_used
        (self._verifier.check_fit if is_on_demand else self._verifier.check)(source, resources)
        try:
            microvm.restore(jail, resources, source, setup)
        except (AgentError, DriverError) as error:
            if jail.slot.on_demand.is_stalled():  # booting the disk instead would lose memory that is sound
                raise TimeoutError(f"its snapshot's download has stalled: {error}") from error
            jail.restart()
            raise DriverError(str(error)) from error
        if is_on_demand:
            (_last_saved(jail.slot) / MANIFEST).write_bytes((source / MANIFEST).read_bytes())
        else:
            _keep_as_last_saved(jail.slot, source)

    def _flush(self, slot: WorkspaceSlot, force: bool) -> None:
        try:
            microvm.flush(self._jail(slot))
        except (AgentError, DriverError) as error:
            if not force:
                raise
            log.warning("Capturing slot %s without a flush: %s", slot.index, error)

    def _freeze(self, slot: WorkspaceSlot) -> None:
        microvm.pause(self._jail(slot))

    def _thaw(self, slot: WorkspaceSlot) -> None:
        microvm.resume(self._jail(slot))

    def _shrink(self, slot: WorkspaceSlot, memory: bool) -> None:
        shrinking.trim(self._jail(slot))
        if memory:
            shrinking.drop_cache(self._jail(slot), snapshots.read_manifest(_last_saved(slot)).resources["memory"])

    @contextmanager
    def _saving_memory(self, slot: WorkspaceSlot, into: Path) -> Iterator[Callable[[], None]]:
        jail, earlier = self._jail(slot), snapshots.read_manifest(_last_saved(slot))
        # After a restore on demand, this waits for the files that the new snapshot is compared with.
        for name in earlier.files if slot.on_demand.is_used else ():
            if name in HASHED_FILES and not (_last_saved(slot) / name).exists():
                os.link(slot.on_demand.files.whole(name), _last_saved(slot) / name)
        with microvm.saving(jail, earlier.resources["memory"], _last_saved(slot), into):
            yield functools.partial(microvm.save, jail)
        snapshots.write_manifest(into, earlier.model_copy(update={"fingerprint": self._host}), _last_saved(slot))
        self._verifier.trust(into, earlier.resources)
        _keep_as_last_saved(slot, into)

    def _jail(self, slot: WorkspaceSlot) -> Jail:
        return Jail(slot, self.machine.firecracker_dir)


def _last_saved(slot: WorkspaceSlot) -> Path:
    """Return the folder of the workspace's latest snapshot, with which its next one is compared."""
    return slot.data_dir / "saved"


def _keep_as_last_saved(slot: WorkspaceSlot, snapshot: Path) -> None:
    """Link a snapshot's files into `_last_saved`.

    The manifest goes first: after a crash, older files beside it only make more look changed.
    """
    folder = _last_saved(slot)
    for name in (MANIFEST, *HASHED_FILES):
        (folder / "next").unlink(missing_ok=True)
        os.link(snapshot / name, folder / "next")
        os.replace(folder / "next", folder / name)
