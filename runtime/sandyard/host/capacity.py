"""Measures how much of this machine's memory and disk workspaces may use."""

import os
from pathlib import Path
from shutil import disk_usage

from sandyard.spec.runtime.host import USABLE_DISK, usable_memory
from sandyard.spec.units import MIB

DISK_FULL = f"its disk is over {USABLE_DISK:.0%} full"


def memory_mib() -> int:
    return usable_memory(os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")) // MIB


def build_slots() -> int:
    """Return how many template builds this host may run at once."""
    return max(2, (os.cpu_count() or 1) // 2)


def disk_mib(volume: Path) -> int:
    """Return the disk space that workspaces may reserve, counting each disk at its full size.

    Snapshots get the rest of the volume, and whatever workspaces leave unwritten.
    """
    return int(USABLE_DISK * disk_usage(volume).total) // MIB


def excess_bytes(volume: Path) -> float:
    """Return how far the volume's use is above its limit. The result is negative below the limit."""
    usage = disk_usage(volume)
    return usage.used - USABLE_DISK * usage.total


def volume_bytes(volume: Path) -> int:
    return disk_usage(volume).total


def free_bytes(volume: Path) -> int:
    usage = disk_usage(volume)
    return usage.total - usage.used
