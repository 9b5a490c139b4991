"""The base class of the routes that read a trace."""

import time
from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

from sandyard.scheduler.errors import ApiError
from sandyard.scheduler.lifecycle.lookup import find_run
from sandyard.scheduler.routes.context import Routes
from sandyard.store.runs.trace_reader import Placed, TraceReader
from sandyard.store.traces.archives import DamagedTraceError

T = TypeVar("T")

# A request reads for at most this long, and then answers with what it has found.
SEARCH_SECONDS = 10
POSITION = r"[0-9]{1,9}\.[0-9]{1,12}"
TOKEN = rf"{POSITION}(\.[0-9]{{1,13}})?"


class TraceReadingRoutes(Routes):
    """A group of routes that read the trace of one of the caller's runs."""

    def read_trace(self, workspace_id: str, team: str, read: Callable[[TraceReader], T]) -> T:
        """Return what `read` makes of a run's trace. It may be called twice. Raise a 404 for another team's run."""
        reader = TraceReader(self.store, find_run(self.store, workspace_id, team), time.time())
        try:
            return reader.consistently(lambda: read(reader))
        except DamagedTraceError as error:
            raise ApiError(422, str(error)) from None


def with_time_left(events: Iterable[Placed]) -> Iterator[tuple[Placed, bool]]:
    """Yield each event, with whether the search may go on after it."""
    deadline = time.monotonic() + SEARCH_SECONDS
    return ((event, time.monotonic() < deadline) for event in events)
