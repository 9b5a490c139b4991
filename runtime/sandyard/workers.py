"""Runs the gateway or the egress process as several worker processes, so that it can use several of a host's cores."""

import ctypes
import os
import signal
import threading

_CORES_PER_WORKER = 4
_MIN_WORKERS, _MAX_WORKERS = 2, 8
_PR_SET_PDEATHSIG = 1


def worker_count() -> int:
    return min(max(len(os.sched_getaffinity(0)) // _CORES_PER_WORKER, _MIN_WORKERS), _MAX_WORKERS)


def fork_workers(count: int) -> int:
    """Turn this process into `count` workers, and return each one's number. The caller itself becomes number 0.

    When one ends they all do, so the service manager restarts them together. Call this before starting a thread or
    opening a connection.
    """
    first = os.getpid()
    for number in range(1, count):
        if os.fork() == 0:
            ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
            if os.getppid() != first:  # it ended before that took effect
                os._exit(1)
            return number
    threading.Thread(target=_stop_after_any_worker, daemon=True).start()
    return 0


def _stop_after_any_worker() -> None:
    os.wait()
    os.kill(os.getpid(), signal.SIGTERM)
