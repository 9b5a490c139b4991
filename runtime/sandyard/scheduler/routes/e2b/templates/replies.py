"""Builds the JSON bodies of E2B's replies about templates and their builds."""

from itertools import islice
from typing import Any

from sandyard.scheduler.images.release_plan import has_given_up
from sandyard.scheduler.routes.e2b.templates.requests import Status
from sandyard.scheduler.routes.timestamps import timestamp
from sandyard.scheduler.templates.lookup import DEFAULT_TAG, TemplateBuilds
from sandyard.spec.runtime.envd import ENVD_VERSION
from sandyard.spec.runtime.templates import display_name
from sandyard.store.connect import Store
from sandyard.store.images.builds import Build
from sandyard.store.templates.records import BuildRequest, TagAssignment, Template

_NO_BUILD = "00000000-0000-0000-0000-000000000000"
_RECENT_BUILDS = 10  # how far back a list looks for a template's last good build


def _status(outcome: Build | None) -> Status:
    """Return E2B's status for a request's last attempt. "waiting" means that the client has not sent the steps."""
    if outcome is None:
        return "waiting"
    return "ready" if outcome.state == "good" else "error" if has_given_up(outcome) else "building"


def _names(template_id: str) -> dict[str, Any]:
    name = display_name(template_id)
    return {"templateID": template_id, "names": [name], "aliases": [name], "public": False}


def requested(request: BuildRequest) -> dict[str, Any]:
    return _names(request.template) | {"buildID": request.id, "tags": request.tags}


def build_status(request: BuildRequest, outcome: Build | None, entries: list[dict[str, Any]]) -> dict[str, Any]:
    status = _status(outcome)
    body = {"templateID": request.template, "buildID": request.id, "status": status, "logs": [], "logEntries": entries}
    if outcome and status == "error":
        step = {"step": outcome.failed_step} if outcome.failed_step else {}
        return body | {"reason": {"message": outcome.error or "the build failed"} | step}
    return body


def _size(request: BuildRequest | None) -> dict[str, Any]:
    cpus, memory_mib, disk_mib = (request.cpus, request.memory_mib, request.disk_mib) if request else (0, 0, 0)
    return {"cpuCount": cpus, "memoryMB": memory_mib, "diskSizeMB": disk_mib, "envdVersion": ENVD_VERSION}


def build(request: BuildRequest, outcome: Build | None) -> dict[str, Any]:
    status, changed_at = _status(outcome), (outcome.ended_at or outcome.started_at) if outcome else None
    # A request that shares an earlier build is finished as soon as it is made.
    updated_at = timestamp(max(request.created_at, changed_at or 0))
    times = {"createdAt": timestamp(request.created_at), "updatedAt": updated_at}
    finished = {"finishedAt": updated_at} if status in ("ready", "error") else {}
    return {"buildID": request.id, "status": status} | _size(request) | times | finished


def tag(assignment: TagAssignment) -> dict[str, Any]:
    return {"tag": assignment.tag, "buildID": assignment.request, "createdAt": timestamp(assignment.assigned_at)}


def _template(template: Template) -> dict[str, Any]:
    times = {"createdAt": timestamp(template.created_at or 0), "updatedAt": timestamp(template.updated_at)}
    # Counting creates would cost each of them a write to one partition.
    use = {"createdBy": None, "lastSpawnedAt": None, "spawnCount": 0, "buildCount": template.build_count}
    return _names(template.id) | times | use | {"isDefault": False}


def listed(store: Store, template: Template) -> dict[str, Any]:
    """Return a template's entry in a list, which has its last good build and the status of its newest."""
    builds, recent = TemplateBuilds(store, template), list(islice(store.templates.requests(template), _RECENT_BUILDS))
    newest = next(iter(recent), None)
    good = next((request for request in recent if builds.good(request.version)), None)
    status = _status(builds.outcome(newest.version if newest else None))
    return (
        _template(template) | _size(good or newest) | {"buildID": good.id if good else _NO_BUILD, "buildStatus": status}
    )


def detail(store: Store, template: Template) -> dict[str, Any]:
    """Return a template with the build that a create gets if it names no tag."""
    builds, newest = TemplateBuilds(store, template), next(store.templates.assignments(template, DEFAULT_TAG), None)
    body = _template(template) | {"buildStatus": _status(builds.outcome(newest.version if newest else None))}
    if (default := builds.tagged(DEFAULT_TAG)) and (request := builds.request(default.request)):
        body["defaultBuild"] = build(request, builds.outcome(request.version))
    return body
