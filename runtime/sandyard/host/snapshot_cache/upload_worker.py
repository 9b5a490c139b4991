"""Runs a large upload in a process of its own, so that cutting and hashing its chunks does not slow the host agent.

The agent and the worker exchange one pickle each way. A worker that dies loses little: see `sent_packs.py`.
"""

import pickle
import subprocess
import sys
import threading

from sandyard.host.errors import describe
from sandyard.host.snapshot_cache.transfers import Transfers
from sandyard.host.snapshot_cache.upload import Sent, UploadJob
from sandyard.spec.runtime.host import HostConfig
from sandyard.spec.units import MIB
from sandyard.store.connect import Store
from sandyard.store.snapshots.bucket import Snapshots
from sandyard.store.snapshots.format import SnapshotError

# A smaller upload is over in about the time that a worker takes to start.
MIN_BYTES = 128 * MIB
MAX_WORKERS = 4

# It ends with the agent, and like the agent, it may have to be kept from the system's Python packages.
_COMMAND = [
    *("setpriv", "--pdeathsig=KILL", "nice", sys.executable, "-SP" if sys.flags.no_site else "-P"),
    *("-c", f"from {__name__} import main; main()"),
]


class UploadWorkers:
    """Starts a worker for each upload, and at most `MAX_WORKERS` at a time. Safe to share between threads."""

    def __init__(self, config: HostConfig) -> None:
        self._config = config
        self._slots = threading.Semaphore(MAX_WORKERS)

    def run(self, job: UploadJob) -> Sent:
        """Do as `UploadJob.run`, but raise SnapshotError for every failure."""
        with self._slots:
            worker = subprocess.run(_COMMAND, input=pickle.dumps((self._config, job)), stdout=subprocess.PIPE)
        outcome = (
            f"its process ended with status {worker.returncode}" if worker.returncode else pickle.loads(worker.stdout)
        )
        if not isinstance(outcome, Sent):
            raise SnapshotError(f"the upload of {job.entry.record.id} failed: {outcome}")
        return outcome


def main() -> None:
    config, job = pickle.load(sys.stdin.buffer)
    try:
        outcome = job.run(Snapshots(Store.connect(config.table, config.bucket, config.region)), Transfers())
    except Exception as error:
        outcome = describe(error)
    pickle.dump(outcome, sys.stdout.buffer)
