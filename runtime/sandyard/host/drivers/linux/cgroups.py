"""Limits, freezes and kills a workspace's processes, under cgroup v1 or v2."""

import os
import signal
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from sandyard.host.drivers.base import DriverError
from sandyard.host.drivers.linux.disks import IoLimit

ROOT = Path("/sys/fs/cgroup")
CONTROLLERS = ("cpu", "memory", "pids")
CPU_PERIOD = 100_000  # microseconds
WAIT_SECONDS = 60


class _Freezer(NamedTuple):
    file: str
    freeze: str
    thaw: str
    report: str
    done: str


_FREEZERS = {
    1: _Freezer("freezer.state", "FROZEN", "THAWED", "freezer.state", "FROZEN"),
    2: _Freezer("cgroup.freeze", "1", "0", "cgroup.events", "frozen 1"),
}


def version() -> int:
    return 2 if (ROOT / "cgroup.controllers").exists() else 1


def _disk_of(volume: Path) -> str:
    """Return the `major:minor` of the disk that a volume is on. The kernel throttles whole disks, not partitions."""
    number = volume.stat().st_dev
    name = f"{os.major(number)}:{os.minor(number)}"
    device = Path("/sys/dev/block", name)
    return (device / "../dev").read_text().strip() if (device / "partition").exists() else name


class Cgroup:
    """One cgroup.

    A workspace's limits are set here, and its processes run in a child so that they cannot raise them.
    """

    def __init__(self, path: str) -> None:
        self.path = path.strip("/")
        self.is_unified = version() == 2
        # Where both are mounted, v2's is the better: what it has frozen can still be killed.
        is_hybrid = (ROOT / "unified/cgroup.controllers").exists()
        self._freezer = _FREEZERS[2 if self.is_unified or is_hybrid else 1]
        self._freezer_folder = ROOT / "unified" / self.path if is_hybrid else self.folder("freezer")

    def create(self) -> None:
        for controller in CONTROLLERS:
            self.folder(controller).mkdir(parents=True, exist_ok=True)
        if self.is_unified:
            has_io = "io" in (ROOT / "cgroup.controllers").read_text().split()
            wanted = " ".join(f"+{name}" for name in (*CONTROLLERS, *["io"] * has_io))
            for ancestor in reversed(Path(self.path).parents):
                (ROOT / ancestor / "cgroup.subtree_control").write_text(wanted)

    def limit(self, *, cpus: float, memory: int, pids: int) -> None:
        quota = int(cpus * CPU_PERIOD)
        if self.is_unified:
            (self.folder("cpu") / "cpu.max").write_text(f"{quota} {CPU_PERIOD}")
        else:
            (self.folder("cpu") / "cpu.cfs_quota_us").write_text(str(quota))
        (self.folder("pids") / "pids.max").write_text(str(pids))
        self.limit_memory(memory)

    def limit_memory(self, memory: int) -> None:
        """Set the memory limit, in bytes, and allow no swap. A kernel that does not count swap has no file for it."""
        folder = self.folder("memory")
        if self.is_unified:
            limit, swap = folder / "memory.max", folder / "memory.swap.max"
        else:
            limit, swap = folder / "memory.limit_in_bytes", folder / "memory.memsw.limit_in_bytes"
        if swap.exists() and not self.is_unified:
            swap.write_text("-1")  # it counts memory too, and may at no moment be the lower of the two
        limit.write_text(str(memory))
        if swap.exists():
            swap.write_text("0" if self.is_unified else str(memory))

    def limit_io(self, volume: Path, limit: IoLimit | None) -> None:
        """Throttle reads and writes on the disk that holds `volume`, where the kernel can. None lifts the limit."""
        disk = _disk_of(volume)
        size, operations = limit or (["max"] * 2 if self.is_unified else [0] * 2)
        if self.is_unified:
            limits = {"io.max": f"rbps={size} wbps={size} riops={operations} wiops={operations}"}
            folders = [self.folder("io")]
        else:
            rates = {"read_bps": size, "write_bps": size, "read_iops": operations, "write_iops": operations}
            limits = {f"blkio.throttle.{name}_device": str(rate) for name, rate in rates.items()}
            # Under v1 a child does not inherit these.
            folders = [Path(folder) for folder, _, _ in os.walk(self.folder("blkio"))]
        for folder in folders:
            for name, value in limits.items():
                if (folder / name).exists():
                    (folder / name).write_text(f"{disk} {value}")

    def delegate(self, owner: int) -> None:
        """Let the user `owner` make cgroups below this one, as Docker does."""
        if self.is_unified:
            # A cgroup that has processes cannot hand its controllers down.
            leaf = ROOT / self.path / "init"
            leaf.mkdir()
            for pid in self.processes():
                (leaf / "cgroup.procs").write_text(str(pid))
        for top in self._tops():
            for name in (".", "tasks", "cgroup.procs", "cgroup.threads", "cgroup.subtree_control"):
                with suppress(FileNotFoundError):
                    os.chown(top / name, owner, owner)

    def freeze(self) -> None:
        folder = self._freezer_folder
        deadline = time.monotonic() + WAIT_SECONDS
        while time.monotonic() < deadline:
            (folder / self._freezer.file).write_text(self._freezer.freeze)
            if self._freezer.done in (folder / self._freezer.report).read_text():
                return
            time.sleep(0.002)
        raise DriverError(f"the processes of cgroup {self.path} did not freeze within {WAIT_SECONDS} s")

    def begin_freezing(self) -> None:
        """Freeze the processes without waiting for those that are in a system call."""
        if not self.is_unified and not self._freezer_folder.exists():  # the jailer does not join this hierarchy
            self._freezer_folder.mkdir(parents=True)
            for pid in self.processes():
                with suppress(ProcessLookupError):
                    (self._freezer_folder / "cgroup.procs").write_text(str(pid))
        (self._freezer_folder / self._freezer.file).write_text(self._freezer.freeze)

    def thaw(self) -> None:
        (self._freezer_folder / self._freezer.file).write_text(self._freezer.thaw)

    def children(self) -> list[str]:
        return [entry.name for entry in self.folder("pids").iterdir() if entry.is_dir()]

    def processes(self) -> set[int]:
        pids: set[int] = set()
        for folder, _, _ in os.walk(self.folder("pids")):
            with suppress(OSError):
                pids.update(map(int, Path(folder, "cgroup.procs").read_text().split()))
        return pids

    def is_populated(self) -> bool:
        if self.is_unified:
            with suppress(FileNotFoundError):
                return "populated 1" in (self.folder("pids") / "cgroup.events").read_text()
        return bool(self.processes())

    def remove(self) -> None:
        """Kill every process in the cgroup, and remove it with its children."""
        deadline = time.monotonic() + WAIT_SECONDS
        while True:
            self._kill()
            if self._remove_folders():
                return
            if time.monotonic() > deadline:
                raise DriverError(f"the processes of cgroup {self.path} are still there {WAIT_SECONDS} s after SIGKILL")
            time.sleep(0.01)

    def _kill(self) -> None:
        if self.is_unified:
            with suppress(FileNotFoundError):
                (self.folder("pids") / "cgroup.kill").write_text("1")
            return
        for pid in self.processes():
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        # Under v1 a frozen process does not even die, and a guest can freeze cgroups of its own.
        for folder, _, _ in os.walk(self.folder("freezer")):
            with suppress(OSError):
                Path(folder, _FREEZERS[1].file).write_text(_FREEZERS[1].thaw)

    def _remove_folders(self) -> bool:
        tops = self._tops()
        for top in tops:
            for folder, _, _ in os.walk(top, topdown=False):
                with suppress(OSError):
                    os.rmdir(folder)
        return not any(top.exists() for top in tops)

    def _tops(self) -> list[Path]:
        """Return this cgroup's folder in each hierarchy.

        Under v1, runc joins them all, not only those with our limits.
        """
        return [ROOT / self.path] if self.is_unified else [hierarchy / self.path for hierarchy in ROOT.iterdir()]

    def folder(self, controller: str) -> Path:
        return ROOT / self.path if self.is_unified else ROOT / controller / self.path
