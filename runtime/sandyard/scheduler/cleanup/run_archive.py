"""Archives ended workspaces as runs, which are indexed and are kept as long as their traces."""

import random
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import islice

from sandyard.store.connect import Store
from sandyard.store.runs.model import Run

_BATCH = 400
_THREADS = 8


def archive_runs(store: Store, deadline: float) -> None:
    """Archive every team's ended workspaces until `deadline`, a `time.monotonic()` value.

    Teams take turns. What is left can still be listed, and waits for a later call.
    """
    settings = store.settings.current()
    waiting = [store.workspaces.ended_of_team(team, oldest_first=True) for team in store.teams.ever(settings)]
    random.shuffle(waiting)

    def archive(runs: list[Run]) -> None:
        store.runs.archive(runs, settings.traces.keep)
        for run in runs:
            store.workspaces.unlist(run.id)

    with ThreadPoolExecutor(_THREADS) as pool:
        while waiting and time.monotonic() < deadline:
            ended = waiting.pop(0)
            if batch := list(map(Run.of, islice(ended, _BATCH))):
                list(pool.map(archive, [batch[start::_THREADS] for start in range(_THREADS)]))
                waiting.append(ended)
