"""Reads what a cgroup's processes use, and throttles their use of memory, under cgroup v1 or v2."""

from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from sandyard.host.drivers.linux.cgroups import Cgroup

_NO_LIMIT = 2**62  # v1 writes "no limit" as a number above this


class MemoryUse(NamedTuple):
    """A cgroup's memory in bytes, with that of its children."""

    held: int  # all but the caches that the kernel can reclaim
    dirty: int  # cached, and not yet written


def memory_use(cgroup: Cgroup) -> MemoryUse:
    folder = cgroup.folder("memory")
    stat = _numbers(folder / "memory.stat")
    if cgroup.is_unified:
        cached = stat["active_file"] + stat["inactive_file"] + stat["slab_reclaimable"]
        held = int((folder / "memory.current").read_text()) - cached
        return MemoryUse(max(held, 0), stat["file_dirty"] + stat["file_writeback"])
    held = stat["total_rss"] + stat["total_shmem"] + int((folder / "memory.kmem.usage_in_bytes").read_text())
    return MemoryUse(held, stat["total_dirty"] + stat["total_writeback"])


def memory_limit(cgroup: Cgroup) -> int | None:
    """Return a cgroup's memory limit in bytes, or None if it has none or does not exist yet."""
    with suppress(FileNotFoundError):
        text = (cgroup.folder("memory") / ("memory.max" if cgroup.is_unified else "memory.limit_in_bytes")).read_text()
        return int(text) if text.strip().isdigit() and int(text) < _NO_LIMIT else None
    return None


def throttle_memory(cgroup: Cgroup, above: int | None) -> None:
    """Slow a cgroup's allocations to a crawl above so many bytes, which kills nothing. Only v2 can."""
    if cgroup.is_unified:
        (cgroup.folder("memory") / "memory.high").write_text(str(above or "max"))


def cpu_seconds(cgroup: Cgroup) -> float:
    if cgroup.is_unified:
        return _numbers(cgroup.folder("cpu") / "cpu.stat")["usage_usec"] / 1e6
    with suppress(FileNotFoundError):  # the jailer joins this hierarchy only where it is mounted with `cpu`
        return int((cgroup.folder("cpuacct") / "cpuacct.usage").read_text()) / 1e9
    return 0


def _numbers(file: Path) -> dict[str, int]:
    return {name: int(value) for name, value in map(str.split, file.read_text().splitlines())}
