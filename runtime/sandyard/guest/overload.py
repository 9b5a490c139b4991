"""Kills the largest process group of a workspace that is thrashing, or that has no process ids left.

The kernel's OOM killer waits for as long as it can drop a page of some program's code, which can be minutes.
"""

import os
import signal
from collections import Counter
from contextlib import suppress

from sandyard.guest import limits, procfs
from sandyard.guest.limits import Memory
from sandyard.guest.shared_state import SharedState

_LOW_MEMORY = 256 * 2**20
_MAJOR_FAULTS = 10
_CHECKS_BEFORE_KILL = 2
_GROUP, _THREADS, _RESIDENT_PAGES = 2, 17, 21  # indexes in `procfs.stat_fields`


def is_thrashing(before: Memory, now: Memory) -> bool:
    """Little is left, programs wait for their own pages, and much of the page cache has just been read again."""
    return (
        now.available < min(now.total // 8, _LOW_MEMORY)
        and now.major_faults - before.major_faults >= _MAJOR_FAULTS
        and now.reread - before.reread > now.available // 2
    )


class OverloadGuard:
    """Only for process 1, to which every process that it can see belongs."""

    def __init__(self, state: SharedState) -> None:
        self._state = state
        self._memory = limits.memory()
        self._thrashing_checks = 0

    def check(self) -> None:
        """Call it about once a second."""
        before, self._memory = self._memory, limits.memory()
        self._thrashing_checks = self._thrashing_checks + 1 if is_thrashing(before, self._memory) else 0
        if self._thrashing_checks >= _CHECKS_BEFORE_KILL:
            self._thrashing_checks = 0
            self._state.memory_kills.increment()
            _kill_largest_group(_RESIDENT_PAGES)
        elif limits.tasks() > limits.max_tasks() - limits.SPARE_TASKS:
            self._state.process_kills.increment()
            _kill_largest_group(_THREADS)


def _kill_largest_group(measure: int) -> None:
    sizes = Counter[int]()
    for pid in filter(str.isdecimal, os.listdir(procfs.FOLDER)):
        with suppress(OSError, IndexError):
            fields = procfs.stat_fields(pid)
            # Groups 0 and 1 hold the kernel's threads, init and the agent.
            if (group := int(fields[_GROUP])) > 1:
                sizes[group] += int(fields[measure])
    for group, _ in sizes.most_common(1):
        with suppress(ProcessLookupError):
            os.killpg(group, signal.SIGKILL)
