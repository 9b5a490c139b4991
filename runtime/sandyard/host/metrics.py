"""Samples each claimed workspace's CPU, memory and disk use, and keeps the samples until the API asks for them."""

import logging
import threading
import time
from collections import deque
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Annotated

from pydantic import Field, ValidationError

from sandyard.guest import client, protocol
from sandyard.spec.base import StoredRecord
from sandyard.spec.runtime.host import Machine
from sandyard.store.connect import STORE_ERRORS
from sandyard.store.workspaces.metrics import Metrics, Sample
from sandyard.store.workspaces.model import Workspace

log = logging.getLogger(__name__)

SAMPLE_SECONDS = 5
KEPT_SAMPLES = 360
_TIMEOUT_SECONDS = 1
_FIRST_INTERVAL_SECONDS = 0.1
_THREADS = 4

_Bytes = Annotated[int, Field(ge=0, lt=2**63)]


class _Usage(StoredRecord):
    cpu_seconds: float = Field(allow_inf_nan=False)
    memory_used: _Bytes
    memory_cache: _Bytes
    disk_used: _Bytes
    disk_total: _Bytes


class _History:
    """The recent usage samples of one workspace, since it last started or resumed."""

    def __init__(self, record: Workspace, machine: Machine) -> None:
        self.generation = record.generation
        self.due_at = time.monotonic() + SAMPLE_SECONDS  # so that a claim's first moments are its own
        self._cpus = record.cpus
        self._socket = machine.agent_socket(record.id)
        self._samples: deque[Sample] = deque(maxlen=KEPT_SAMPLES)
        self._last: tuple[float, _Usage] | None = None
        self._lock = threading.Lock()

    def sample(self) -> None:
        try:
            with self._lock:
                self._add()
        except (protocol.AgentError, ValidationError) as error:
            log.debug("no sample from %s: %s", self._socket.name, error)
        finally:
            self.due_at = time.monotonic() + SAMPLE_SECONDS

    def samples(self) -> list[Sample]:
        if not self._samples:
            self.sample()
        with self._lock:
            return list(self._samples)

    def _add(self) -> None:
        if self._last is None:
            self._last = self._measure()
            time.sleep(_FIRST_INTERVAL_SECONDS)
        (then, before), (now, usage) = self._last, self._measure()
        self._last = now, usage
        share = (usage.cpu_seconds - before.cpu_seconds) / (now - then) / self._cpus
        sizes = usage.model_dump(exclude={"cpu_seconds"})
        self._samples.append(Sample(int(time.time()), 100 * min(max(share, 0), 1), **sizes))

    def _measure(self) -> tuple[float, _Usage]:
        with client.call(self._socket, protocol.Usage(), _TIMEOUT_SECONDS) as channel:
            return time.monotonic(), _Usage.model_validate(channel.receive_message())


class MetricsSampler:
    """Samples workspaces in the background. Only one thread may call it, and calls never block."""

    def __init__(self, machine: Machine, metrics: Metrics) -> None:
        self._machine = machine
        self._metrics = metrics
        self._histories: dict[str, _History] = {}
        self._sampling = ThreadPoolExecutor(_THREADS, "sample")
        self._answering = ThreadPoolExecutor(_THREADS, "metrics")

    def update(self, records: Mapping[str, Workspace], requested: frozenset[str]) -> None:
        """Sample the workspaces that are due, and write the history of those that the API asked about."""
        # The API answers for a sleeping workspace from what is written now.
        asleep = [name for name in self._histories if name in records and records[name].is_asleep]
        for workspace_id in asleep:
            self._answering.submit(self._answer, workspace_id, self._histories[workspace_id])
        self._histories = {
            record.id: self._history(record) for record in records.values() if record.state == "running" and record.team
        }
        for history in self._histories.values():
            if history.due_at <= time.monotonic():
                history.due_at = float("inf")
                self._sampling.submit(history.sample)
        for workspace_id in requested:
            if workspace_id in self._histories:
                self._answering.submit(self._answer, workspace_id, self._histories[workspace_id])

    def _history(self, record: Workspace) -> _History:
        known = self._histories.get(record.id)
        return known if known and known.generation == record.generation else _History(record, self._machine)

    def _answer(self, workspace_id: str, history: _History) -> None:
        try:
            self._metrics.write(workspace_id, history.samples())
        except STORE_ERRORS as error:
            log.warning("could not write the metrics of %s: %s", workspace_id, error)
