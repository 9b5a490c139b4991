"""Writes and verifies the manifest of a memory snapshot.

Firecracker itself checks no memory file, and only warns when the CPU differs.
"""

import hashlib
import os
import platform
import re
import subprocess
from collections.abc import Mapping
from pathlib import Path
from typing import Literal

from pydantic import ValidationError

from sandyard.base_files.kernel import MODULES_DRIVE
from sandyard.host.atomic_write import write_atomically
from sandyard.host.drivers.base import DriverError
from sandyard.host.drivers.lifecycle import AGENT_DRIVE
from sandyard.host.keyed_lock import KeyedLock
from sandyard.host.snapshot_cache.files import opened, unshared
from sandyard.spec.base import StoredRecord
from sandyard.spec.image.model import Resources
from sandyard.spec.units import MIB

MANIFEST, STATE, MEMORY = "memory.json", "state", "memory"
# The memory caches parts of these drives, so it restores only beside the very same bytes.
SHARED_DRIVES = (AGENT_DRIVE, MODULES_DRIVE)
HASHED_FILES = (STATE, MEMORY, *SHARED_DRIVES)

_CPU_FIELDS = {"vendor_id", "cpu family", "model", "stepping", "CPU implementer", "CPU variant", "CPU part"}
_ZEROS = bytes(MIB)
_REMEMBERED = 1000


class SnapshotRefusedError(DriverError):
    """A snapshot's memory cannot be restored on this host, so its disk must be booted instead."""


class Fingerprint(StoredRecord):
    """The facts about a host that decide whether a memory snapshot restores there. Their `line()`s must be equal."""

    architecture: str
    cpu: str
    nested: bool
    kernel: str
    firecracker: str

    def line(self) -> "Fingerprint":
        """Return a copy without the kernel's patch level: 6.8.0-1067-aws becomes 6.8-aws.

        KVM's saved state changes between kernel versions, and not with their fixes. If it ever does, Firecracker
        refuses the snapshot and the disk is booted.
        """
        return self.model_copy(update={"kernel": re.sub(r"^(\d+\.\d+)(\.\d+)*(-[\d.]*\d)?", r"\1", self.kernel)})


class Hashes(StoredRecord):
    """A file's hashes: one for each MiB that is not all zeros, so that a small change needs little hashing."""

    size: int = 0
    blocks: dict[int, str] = {}
    pending: list[int] = []  # the blocks that are yet to be hashed, which they are before the snapshot leaves its host


class Manifest(StoredRecord):
    """What a memory snapshot needs in order to restore: the kind of host, the resources and its files' hashes."""

    format: Literal[1] = 1
    fingerprint: Fingerprint
    resources: dict[str, int]
    files: dict[str, Hashes] = {}


def host_fingerprint(firecracker: Path) -> Fingerprint:
    first_cpu = Path("/proc/cpuinfo").read_text().partition("\n\n")[0]
    cpu = {name.strip(): value.strip() for name, _, value in (line.partition(":") for line in first_cpu.splitlines())}
    version = subprocess.run([firecracker, "--version"], capture_output=True, text=True).stdout
    return Fingerprint(
        architecture=platform.machine(),
        cpu=" ".join(value for name, value in cpu.items() if name in _CPU_FIELDS),
        nested="hypervisor" in cpu.get("flags", "").split(),
        kernel=platform.release(),
        firecracker=version.partition("\n")[0],
    )


def read_manifest(folder: Path) -> Manifest:
    try:
        return Manifest.model_validate_json((folder / MANIFEST).read_bytes())
    except ValidationError:
        raise SnapshotRefusedError("its manifest is corrupt, or of another format") from None


def write_manifest(folder: Path, earlier: Manifest, earlier_folder: Path) -> None:
    """Write the manifest of the snapshot in `folder`, reading none of its data.

    What differs from the earlier snapshot is listed as pending, for `Verifier.hash_pending`.
    """
    files = {name: list_changes(folder / name, earlier_folder / name, earlier.files.get(name)) for name in HASHED_FILES}
    (folder / MANIFEST).write_text(earlier.model_copy(update={"files": files}).model_dump_json())


def list_changes(file: Path, earlier: Path | None = None, earlier_hashes: Hashes | None = None) -> Hashes:
    """Return the hashes that `file` keeps from an earlier file, with the rest of its blocks pending."""
    size = file.stat().st_size
    if not (earlier and earlier_hashes and earlier_hashes.size == size and earlier.exists()):
        earlier, earlier_hashes = None, Hashes()
    changed = {number for start, end in unshared(file, earlier) for number in range(start // MIB, (end - 1) // MIB + 1)}
    kept = {number: block for number, block in earlier_hashes.blocks.items() if number not in changed}
    return Hashes(size=size, blocks=kept, pending=sorted(changed.union(earlier_hashes.pending)))


def hash_file(file: Path, known: Hashes | None = None) -> Hashes:
    """Return a file's hashes. Given `known`, only its pending blocks are read."""
    known = known or list_changes(file)
    blocks = dict(known.blocks)
    with opened(file) as descriptor:
        for number in known.pending:
            if not _ZEROS.startswith(block := os.pread(descriptor, MIB, number * MIB)):
                blocks[number] = hashlib.sha256(block).hexdigest()[:32]
    return Hashes(size=known.size, blocks=blocks)


def _is_intact(file: Path, expected: Hashes) -> bool:
    found = list_changes(file)
    found = hash_file(file, found.model_copy(update={"pending": sorted(set(found.pending) - set(expected.pending))}))
    return (found.size, found.blocks) == (expected.size, expected.blocks)


class Verifier:
    """Checks memory snapshots before they are restored, and caches the results.

    Hashing is too slow to do before each restore, so it is done again only when a file was written or replaced.
    """

    def __init__(self, fingerprint: Fingerprint) -> None:
        self._fingerprint = fingerprint
        self._locks = KeyedLock()
        # By stamp: the resources that the memory was saved with, or why it is refused.
        self._verdicts: dict[object, Mapping[str, int] | str] = {}

    def check(self, folder: Path, resources: Resources) -> None:
        """Raise SnapshotRefusedError unless the snapshot is intact, and fits this host and these resources."""
        stamp = _stamp(folder)
        with self._locks.lock(stamp):
            if (verdict := self._verdicts.get(stamp)) is None:
                try:
                    verdict = self._verify(folder)
                except SnapshotRefusedError as error:
                    verdict = str(error)
                self._remember(stamp, verdict)
        if isinstance(verdict, str):
            raise SnapshotRefusedError(verdict)
        if verdict != dict(resources):
            raise SnapshotRefusedError(f"it was made with the resources {verdict}")

    def check_fit(self, folder: Path, resources: Resources) -> None:
        """As `check`, but read no data. It is for a snapshot whose chunks are checked one by one, as they arrive."""
        if (saved_with := self._fitting_manifest(folder).resources) != dict(resources):
            raise SnapshotRefusedError(f"it was made with the resources {saved_with}")

    def trust(self, folder: Path, resources: Mapping[str, int]) -> None:
        """Mark as valid, without hashing it, a snapshot that this host has just made."""
        self._remember(_stamp(folder), resources)

    def hash_pending(self, folder: Path) -> None:
        """Hash the blocks that a snapshot's manifest lists as pending. The snapshot may be restored meanwhile."""
        with self._locks.lock(folder):
            manifest = read_manifest(folder)
            if any(hashes.pending for hashes in manifest.files.values()):
                files = {name: hash_file(folder / name, hashes) for name, hashes in manifest.files.items()}
                verdict = self._verdicts.get(_stamp(folder))
                write_atomically(
                    folder / MANIFEST, manifest.model_copy(update={"files": files}).model_dump_json().encode()
                )
                if verdict is not None:
                    self._remember(_stamp(folder), verdict)

    def _fitting_manifest(self, folder: Path) -> Manifest:
        manifest = read_manifest(folder)
        for name, ours in self._fingerprint.line():
            if (theirs := getattr(manifest.fingerprint.line(), name)) != ours:
                raise SnapshotRefusedError(f"it was made with {name} {theirs!r}, and this host has {ours!r}")
        return manifest

    def _verify(self, folder: Path) -> Mapping[str, int]:
        manifest = self._fitting_manifest(folder)
        for name in HASHED_FILES:
            if not _is_intact(folder / name, manifest.files.get(name) or Hashes()):
                raise SnapshotRefusedError(f"its file {name} is corrupt")
        return manifest.resources

    def _remember(self, stamp: object, verdict: Mapping[str, int] | str) -> None:
        for oldest in list(self._verdicts)[:-_REMEMBERED]:
            self._verdicts.pop(oldest, None)
        self._verdicts[stamp] = verdict


def _stamp(folder: Path) -> tuple[tuple[int, int, int], ...]:
    try:
        files = [os.stat(f"{folder}/{name}") for name in (MANIFEST, *HASHED_FILES)]
    except FileNotFoundError as error:
        raise SnapshotRefusedError(f"it has no file {Path(error.filename).name}") from None
    return tuple((file.st_ino, file.st_size, file.st_mtime_ns) for file in files)
