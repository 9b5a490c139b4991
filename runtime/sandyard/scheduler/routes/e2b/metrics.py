"""Serves workspaces' CPU, memory and disk use, for `GET /sandboxes/{id}/metrics` and `GET /sandboxes/metrics`."""

import re
import time
from collections.abc import Mapping, Sequence
from datetime import UTC, datetime
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, StringConstraints

from sandyard.scheduler.errors import ApiError
from sandyard.spec.units import MIB
from sandyard.store.hosts.inbox import HostInboxes
from sandyard.store.workspaces.metrics import Metrics, Sample
from sandyard.store.workspaces.model import Workspace

MAX_WORKSPACES = 100  # in one request
WAIT_SECONDS = 5.0
FRESH_SECONDS = 2  # so that a tight loop of calls makes few writes
_POLL_SECONDS = 0.1
_POLLS_PER_REQUEST = 5


class MetricsQuery(BaseModel):
    """The query parameters of a request for several workspaces' metrics."""

    model_config = ConfigDict(extra="forbid")

    sandbox_ids: Annotated[
        list[Annotated[str, StringConstraints(pattern=r"^[a-z0-9]{1,40}$")]],
        BeforeValidator(lambda text: text.split(",")),
        Field(max_length=MAX_WORKSPACES),
    ]


def metrics_reply(
    metrics: Metrics, inboxes: HostInboxes, workspace: Workspace, query: Mapping[str, Sequence[str]]
) -> list[dict[str, Any]]:
    """Return a running workspace's samples between the query's `start` and `end`, asking its host for fresh ones."""
    start, end = _seconds(query, "start", 0), _seconds(query, "end", 10**12)
    if workspace.sleeps(time.time()):  # its host wrote them as it fell asleep
        samples: list[Sample] | None = report.samples if (report := metrics.read(workspace.id)) else []
    elif workspace.state == "running":
        samples = _fresh_samples(metrics, inboxes, [workspace]).get(workspace.id)
    else:
        return []
    if samples is None:
        raise ApiError(503, f"the host of sandbox {workspace.id} has not sent its metrics", retry_after=1)
    return [_for_sdk(sample, workspace) for sample in samples if start <= sample.time <= end]


def latest_metrics(metrics: Metrics, inboxes: HostInboxes, workspaces: Sequence[Workspace]) -> dict[str, Any]:
    """Return the last sample of each running workspace, by id. One whose host does not answer is left out."""
    running = {each.id: each for each in workspaces if each.state == "running" and each.is_live(time.time())}
    found = _fresh_samples(metrics, inboxes, list(running.values()))
    asleep = {each.id: each for each in workspaces if each.sleeps(time.time())}
    found |= {name: report.samples for name, report in metrics.read_many(asleep).items()}
    return {name: _for_sdk(samples[-1], (running | asleep)[name]) for name, samples in found.items() if samples}


def _fresh_samples(metrics: Metrics, inboxes: HostInboxes, workspaces: Sequence[Workspace]) -> dict[str, list[Sample]]:
    """Return workspaces' samples by id. If a report is stale, ask its host and wait up to `WAIT_SECONDS`."""
    before = metrics.read_many(workspace.id for workspace in workspaces)
    fresh = {name: report for name, report in before.items() if time.time() - report.written_at < FRESH_SECONDS}
    deadline, polls = time.monotonic() + WAIT_SECONDS, 0
    while (waiting := [each for each in workspaces if each.id not in fresh]) and time.monotonic() < deadline:
        # Ask repeatedly: a notification may be lost, or come before the host has seen the claim.
        if polls % _POLLS_PER_REQUEST == 0:
            for workspace in waiting:
                inboxes.request_metrics(workspace.host, workspace.id)
        polls += 1
        time.sleep(_POLL_SECONDS)
        latest = metrics.read_many(workspace.id for workspace in waiting)
        fresh |= {name: report for name, report in latest.items() if report != before.get(name)}
    return {name: report.samples for name, report in fresh.items()}


def _seconds(query: Mapping[str, Sequence[str]], name: str, default: int) -> int:
    if not (values := query.get(name)):
        return default
    if not re.fullmatch(r"[0-9]{1,12}", values[-1]):
        raise ApiError(400, f"{name} must be a Unix time in whole seconds")
    return int(values[-1])


def _for_sdk(sample: Sample, workspace: Workspace) -> dict[str, Any]:
    return {
        "timestamp": f"{datetime.fromtimestamp(sample.time, UTC):%Y-%m-%dT%H:%M:%SZ}",
        "timestampUnix": sample.time,
        "cpuCount": workspace.cpus,
        "cpuUsedPct": round(sample.cpu_percent, 2),
        "memUsed": sample.memory_used,
        "memCache": sample.memory_cache,
        "memTotal": workspace.memory_mib * MIB,
        "diskUsed": sample.disk_used,
        "diskTotal": sample.disk_total,
    }
