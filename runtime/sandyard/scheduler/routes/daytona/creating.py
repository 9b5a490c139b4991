"""Daytona's routes that make a sandbox: from a snapshot, from an `Image`, or as a fork."""

import time
from typing import Any

from aws_lambda_powertools.event_handler import ALBResolver

from sandyard.scheduler.errors import ApiError
from sandyard.scheduler.images.release_plan import has_given_up
from sandyard.scheduler.lifecycle.fork import fork
from sandyard.scheduler.lifecycle.names import create_named
from sandyard.scheduler.monitoring import emit
from sandyard.scheduler.placement.admission import Admission, new_claim
from sandyard.scheduler.placement.catalog import Source
from sandyard.scheduler.placement.limits import check_narrows, check_size
from sandyard.scheduler.routes.context import Reply, reply
from sandyard.scheduler.routes.daytona.images import ImageBuilding
from sandyard.scheduler.routes.daytona.options import check_public, retention
from sandyard.scheduler.routes.daytona.requests import BuildInfo, CreateSandbox, Fork
from sandyard.scheduler.templates.lookup import DEFAULT_TAG
from sandyard.spec.egress.restriction import NetworkRestriction
from sandyard.spec.runtime.metrics import COLD_CREATES, CREATE_LATENCY
from sandyard.spec.runtime.settings import FOREVER
from sandyard.store.teams.api_keys import ApiKey
from sandyard.store.workspaces.model import Claim, Workspace, new_workspace_id
from sandyard.store.workspaces.pending import PendingCreate

DEFAULT_AUTO_STOP_MINUTES = 15
_DEFAULT_IMAGE = "base"


class CreateRoutes(ImageBuilding):
    """The routes that make sandboxes."""

    def register(self, app: ALBResolver) -> None:
        self.bind({"POST /sandbox": self._create, "POST /sandbox/<sandbox>/fork": self._fork})

    def _create(self) -> Reply:
        began, caller, body = time.monotonic(), self.caller(), self.body(CreateSandbox)
        self.check_region("target", body.target)
        options = self._options(caller.team, body)

        def create() -> Workspace | PendingCreate:
            if body.build_info:
                return self._from_image(caller, body, body.build_info, options)
            return self._start(caller, self._source(caller.team, body), options)

        created = create_named(self.store, caller.team, body.name, create)
        if isinstance(created, PendingCreate):
            return reply(200, self.pending_detail(caller, created) | {"state": "pending_build"})
        emit(self.store, {CREATE_LATENCY: 1000 * (time.monotonic() - began), COLD_CREATES: not created.was_warm})
        return reply(200, self.detail(caller, created))

    def _options(self, team: str, body: CreateSandbox) -> dict[str, Any]:
        """Translate a create's options into the fields of a workspace's record."""
        settings, ttl = self.store.settings.current(), 60 * (body.ttl_minutes or 0)
        check_public(settings, bool(body.public))
        network = body.applied_to(NetworkRestriction(public_ports=bool(body.public)))
        check_narrows(network, settings.egress, team, "domainAllowList")
        intervals = [each for each in (body.auto_stop_interval, body.auto_pause_interval) if each is not None]
        return {
            "name": body.name,
            "user": body.user,
            "env": body.env or {},
            "metadata": body.labels or {},
            "network": network,
            # It runs until it is idle, or as long as its team's workspaces may. Then it is stopped, and not killed.
            "timeout": settings.teams[team].max_lifetime or FOREVER,
            "auto_pause": True,
            "auto_stop": 60 * max(intervals, default=DEFAULT_AUTO_STOP_MINUTES) or None,
            "archive_after": 60 * (body.auto_archive_interval or 0) or None,
            "delete_at": time.time() + ttl if ttl else None,
            **retention(settings, body.auto_delete_interval),
        }

    def _source(self, team: str, body: CreateSandbox) -> Source:
        limits = self.store.settings.current().teams[team]
        default = limits.images[0] if len(limits.images) == 1 else _DEFAULT_IMAGE
        source = self.catalog.resolve(body.snapshot or default, team, time.time())
        memory_mib = (body.memory or 0) * 1024
        check_size(limits, source.version, body.cpu, memory_mib, ("cpu", "memory, in MiB"))
        if (body.disk or 0) * 1024 not in (0, source.version.disk_mib):
            raise ApiError(400, "disk: a sandbox has its snapshot's disk; for another size, create it from an Image")
        return source.resized(body.cpu, memory_mib)

    def _from_image(
        self, caller: ApiKey, body: CreateSandbox, image: BuildInfo, options: dict[str, Any]
    ) -> Workspace | PendingCreate:
        """Start from the template that equal images share, or wait for its build."""
        settings = self.settings_for(caller.team, image, body)
        name = f"image-{settings.inputs}"
        build = self.newest_build(caller.team, name, DEFAULT_TAG)
        if build is None or has_given_up(build):
            build = self.build(caller.team, name, DEFAULT_TAG, settings)
        if build.state == "good":
            return self._start(caller, Source(build.version, built_on=build.host), options)
        pending = PendingCreate(id=new_workspace_id(), claim=self._claim(caller, options), version=build.version)
        self.store.pending.add(pending)
        return pending

    def _claim(self, caller: ApiKey, options: dict[str, Any]) -> Claim:
        return new_claim(caller, self.store.settings.current(), now=time.time(), **options)

    def _start(self, caller: ApiKey, source: Source, options: dict[str, Any]) -> Workspace:
        env = (source.checkpoint.env if source.checkpoint else {}) | options["env"]
        settings, claim = self.store.settings.current(), self._claim(caller, options | {"env": env})
        admission = Admission.to_start(self.store, settings, claim, claim.started_at)
        return self.placement.create(settings, source, claim, admission)

    def _fork(self, sandbox: str) -> Reply:
        caller, name = self.caller(), self.body(Fork).name
        parent = self.find_created(caller, sandbox)
        timeout = min(parent.timeout, self.store.settings.current().teams[caller.team].max_lifetime or FOREVER)

        def create() -> Workspace:
            [made] = fork(self.store, self.placement, parent.id, caller, [parent.metadata], timeout, name)
            if isinstance(made, ApiError):
                raise made
            return made

        return reply(200, self.detail(caller, create_named(self.store, caller.team, name, create)))
