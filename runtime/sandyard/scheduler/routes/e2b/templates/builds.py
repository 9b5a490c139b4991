"""E2B's routes for building a template: request a build, upload its files, start it, and follow it."""

import re
import time
from functools import cached_property

from aws_lambda_powertools.event_handler import ALBResolver
from cachetools import TTLCache

from sandyard.scheduler.errors import ApiError
from sandyard.scheduler.routes.context import Reply, reply
from sandyard.scheduler.routes.e2b.templates import replies
from sandyard.scheduler.routes.e2b.templates.context import TemplateContext
from sandyard.scheduler.routes.e2b.templates.definition import Definition
from sandyard.scheduler.routes.e2b.templates.logs import log_page
from sandyard.scheduler.routes.e2b.templates.requests import FILES_HASH_PATTERN, RequestBuild, StartBuild, StatusQuery
from sandyard.scheduler.templates.attempts import attempts_from
from sandyard.scheduler.templates.lookup import DEFAULT_TAG, TemplateBuilds, split_reference
from sandyard.scheduler.templates.submit import admit_upload, checked_tags, limits_of, request_build, start_build
from sandyard.spec.image.model import Resources
from sandyard.spec.image.recipe import BASE_STEP
from sandyard.spec.runtime.templates import KEEP_UPLOADS_DAYS, display_name
from sandyard.spec.units import DAY, MIB
from sandyard.store.templates.files import upload_key
from sandyard.store.templates.records import BuildRequest, Template

DEBUG_TAG = "debug"
# An older upload is asked for again, since it might expire before the build reads it.
_FRESH_UPLOAD_SECONDS = (KEEP_UPLOADS_DAYS - 2) * DAY
_POLL_CACHE_SECONDS, _MAX_POLLED = 5, 4096


class BuildRoutes(TemplateContext):
    """The routes that `Template.build` calls, in their order."""

    def register(self, app: ALBResolver) -> None:
        app.post("/v3/templates")(self._request)
        app.get("/templates/<id_or_name>/files/<files_hash>")(self._upload_link)
        app.post("/v2/templates/<id_or_name>/builds/<request_id>")(self._start)
        app.get("/templates/<id_or_name>/builds/<request_id>/status")(self._status)
        app.post("/templates/<id_or_name>/builds/<request_id>/debug")(self._debug)

    @cached_property
    def _polled(self) -> TTLCache[tuple[str, str, str], BuildRequest]:
        """A cache of the build requests whose status clients are polling.

        A request never changes once it has started.
        """
        return TTLCache(_MAX_POLLED, _POLL_CACHE_SECONDS, time.time)

    def _request(self) -> Reply:
        team, body = self.caller().team, self.body(RequestBuild)
        limits, default = limits_of(self.store.settings.current(), team), Resources()
        name, tag = split_reference(team, body.name or body.alias or "")
        tags = checked_tags([*([] if tag is None else [tag]), *(body.tags or [])]) or [DEFAULT_TAG]
        resources = Resources(
            cpus=body.cpus or min(default.cpus, limits.max_cpus),
            memory=(body.memory_mib or 0) * MIB or min(default.memory, limits.max_memory),
            disk=min(default.disk, limits.max_disk) + (body.free_disk_mib or 0) * MIB,
        )
        return reply(202, replies.requested(request_build(self.store, team, name, tags, resources, time.time())))

    def _upload_link(self, id_or_name: str, files_hash: str) -> Reply:
        team = self.caller().team
        self.template(team, id_or_name)
        limits_of(self.store.settings.current(), team)
        if not re.fullmatch(FILES_HASH_PATTERN, files_hash):
            raise ApiError(400, "the files' hash: expected 64 lower-case hexadecimal digits")
        upload = self.store.uploads.find(key := upload_key(team, files_hash))
        is_present = upload is not None and time.time() - upload.written_at < _FRESH_UPLOAD_SECONDS
        if not is_present:
            admit_upload(self.store, team, time.time())
        return reply(201, {"present": is_present, "url": self.store.uploads.url(key)})

    def _start(self, id_or_name: str, request_id: str) -> Reply:
        team, now = self.caller().team, time.time()
        template, request = self._find(team, id_or_name, request_id)
        if request.version is None:  # else this is the client's retry
            body = self.body(StartBuild)
            image = Definition(self.store, self.catalog, team, now).settings_for(request, body)
            start_build(self.store, template, request, image, body.login, now)
        return reply(202)

    def _status(self, id_or_name: str, request_id: str) -> Reply:
        polled, query = (self.caller(is_poll=True).team, id_or_name, request_id), self.query(StatusQuery)
        request = self._polled.get(polled) or self._find(*polled)[1]
        if request.version is None:
            return reply(200, replies.build_status(request, None, []))
        self._polled.setdefault(polled, request)
        # The build is read before its log, so that the log is whole if the build has ended.
        attempts = attempts_from(self.store, request.template, request.version)
        has_level = query.level in ("debug", "info")  # every line is "info"
        entries = log_page(self.store.build_logs, attempts, query.offset, query.limit) if has_level else []
        return reply(200, replies.build_status(request, attempts[-1] if attempts else None, entries))

    def _debug(self, id_or_name: str, request_id: str) -> Reply:
        """Build a failed template again up to its failing step, so that the user can open a workspace at that point."""
        team, now = self.caller().team, time.time()
        template, request = self._find(team, id_or_name, request_id)
        failed = TemplateBuilds(self.store, template).outcome(request.version)
        if failed is None or failed.failed_step in (None, BASE_STEP):
            raise ApiError(409, f"build {request_id} did not fail in one of its steps, so there is nothing to open")
        recipe = failed.settings.recipe
        if recipe:
            steps = [step.model_copy(update={"force": False}) for step in recipe.steps]
            recipe = recipe.model_copy(update={"steps": steps})
        changes = {"recipe": recipe, "no_cache": False, "stop_before": failed.failed_step}
        changes["reuses_private_base"] = failed.login_key is not None or failed.settings.reuses_private_base
        image = failed.settings.model_copy(update=changes)
        debug = request_build(self.store, team, display_name(template.id), [DEBUG_TAG], image.spec.resources, now)
        start_build(self.store, template, debug, image, None, now)
        return reply(202, replies.requested(debug))

    def _find(self, team: str, id_or_name: str, request_id: str) -> tuple[Template, BuildRequest]:
        template = self.template(team, id_or_name)
        if (request := TemplateBuilds(self.store, template).request(request_id)) is None:
            raise ApiError(404, f"build {request_id[:64]!r} was not found")
        return template, request
