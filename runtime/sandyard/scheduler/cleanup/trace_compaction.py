"""Compacts traces: merges the events of each finished generation of a workspace into one S3 object.

A generation runs from a create or resume to a pause or end. Segments that no trace needs any more are deleted.
"""

import logging
import random
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import islice

from sandyard.store.connect import Store
from sandyard.store.traces import events, segments
from sandyard.store.traces.archives import DamagedTraceError, unpack
from sandyard.store.traces.bucket import Progress, Traces, keys_naming
from sandyard.store.traces.open_chain import OpenChain
from sandyard.store.workspaces.model import Workspace

log = logging.getLogger(__name__)

# How long a host has to upload the end of a trace, before the trace is archived without one.
GRACE_SECONDS = 3600
SEGMENTS_A_STEP = 200
_HOSTS_AT_ONCE = 8


def compact_traces(store: Store, deadline: float) -> None:
    """Compact every host's finished traces until `deadline`, a `time.monotonic()` value.

    The rest waits for a later call.
    """
    hosts = list(Traces(store).hosts())
    random.shuffle(hosts)  # so that the same hosts are not always the ones left over
    with ThreadPoolExecutor(_HOSTS_AT_ONCE) as pool:
        list(pool.map(lambda host: _compact_host(store, host, deadline), hosts))


def _compact_host(store: Store, host: str, deadline: float) -> None:
    if time.monotonic() >= deadline:
        return
    traces = Traces(store)
    open_chains = traces.open_chains(host)
    owners = {chain: segments.split_chain_name(chain) for chain in open_chains}
    records = store.workspaces.get_many({workspace_id for workspace_id, _ in owners.values()})
    over_since = {chain: _over_since(records.get(owner), generation) for chain, (owner, generation) in owners.items()}
    ended = {chain: since for chain, since in over_since.items() if since is not None}
    if open_chains and not ended:
        return
    segment_keys = traces.segment_keys(host)
    for chain, since in ended.items():
        if time.monotonic() >= deadline:
            break
        try:
            keys = keys_naming(chain, segment_keys)
            if time.time() - since >= GRACE_SECONDS or _has_ended(store, host, chain, keys):
                _compact(traces, host, chain, keys, deadline)
        except DamagedTraceError as error:
            log.error("the trace of %s stays as it is: %s", chain, error)
    # Listed again, after the segments: a host uploads a trace's marker before its first segment.
    needed = {segments.tag(chain) for chain in traces.open_chains(host)}
    traces.delete_segments([key for key in segment_keys if needed.isdisjoint(segments.tags_in(key))])


def _compact(traces: Traces, host: str, chain: str, keys: list[str], deadline: float) -> None:
    """Archive one generation's trace, or save the progress on a long one if time runs out."""
    is_long = len(keys) > SEGMENTS_A_STEP
    done = traces.progress(chain) if is_long else Progress()
    members, keys = [done.members], [key for key in keys if key > done.through]
    while keys:
        step, keys = keys[:SEGMENTS_A_STEP], keys[SEGMENTS_A_STEP:]
        members += traces.parts(chain, step)
        if keys and time.monotonic() >= deadline:
            traces.save_progress(chain, Progress(b"".join(members), step[-1]))
            return
    traces.archive(host, chain, b"".join(members))
    if is_long:
        traces.forget_progress(chain)


def _has_ended(store: Store, host: str, chain: str, keys: list[str]) -> bool:
    last_lines = list(unpack(b"".join(Traces(store).parts(chain, keys[-1:]))))
    if keys and not last_lines:  # that segment is a later generation's
        first, last_stamp = segments.stamp_of(keys[0]), segments.stamp_of(keys[-1])
        backwards = OpenChain(store, host, chain, first, last_stamp).before(sys.maxsize)
        last_lines = [line.data for line in islice(backwards, 1)]
    last = events.parse(last_lines[-1]) if last_lines else None
    return last is not None and last.kind in events.CLOSING


def _over_since(record: Workspace | None, generation: int) -> float | None:
    """Return when one run of a workspace, from a start or resume to a pause or end, was over at the latest.

    `generation` is the run's number. Return None while it is still running.
    """
    if record is None:
        return 0
    if record.state == "ended":
        return record.ended_at or 0
    if record.state == "paused" or generation < record.generation:
        return record.paused_at or time.time()
    return None
