"""Builds Daytona's `Image` as one of the team's templates, and answers with a build's log."""

import time
from collections import deque
from contextlib import suppress

from aws_lambda_powertools.event_handler import Response
from pydantic import BaseModel, ConfigDict, Field, ValidationError

from sandyard.scheduler.errors import ApiError
from sandyard.scheduler.images.release_plan import has_given_up
from sandyard.scheduler.lifecycle.deadline import Deadline
from sandyard.scheduler.routes.context import Reply
from sandyard.scheduler.routes.daytona.context import DaytonaRoutes
from sandyard.scheduler.routes.daytona.requests import BuildInfo, Sized
from sandyard.scheduler.routes.paging import MAX_PAGE_BYTES
from sandyard.scheduler.routes.requests import bad_request
from sandyard.scheduler.templates.attempts import attempts_from
from sandyard.scheduler.templates.dockerfiles import check_context, settings_from_dockerfile
from sandyard.scheduler.templates.lookup import (
    DEFAULT_TAG,
    TAG_PATTERN,
    TemplateBuilds,
    find_template,
    no_such_template,
    split_reference,
)
from sandyard.scheduler.templates.submit import limits_of, request_build, start_build
from sandyard.spec.image.model import Resources
from sandyard.spec.runtime.settings import ImageSettings
from sandyard.spec.units import GIB
from sandyard.store.images.builds import Build, Version

# A function cannot stream, so a request for a log waits for the build, and is sent round again when its time is up.
MAX_LOG_REDIRECTS = 9  # the Python SDK gives up at the tenth


class _LogQuery(BaseModel):
    model_config = ConfigDict(extra="forbid")

    follow: bool = False
    redirects: int = Field(default=0, ge=0)


class ImageBuilding(DaytonaRoutes):
    """A group of routes that build images."""

    def settings_for(self, team: str, image: BuildInfo, size: Sized) -> ImageSettings:
        limits, default = limits_of(self.store.settings.current(), team), Resources()
        try:
            resources = Resources(
                cpus=size.cpu or min(default.cpus, limits.max_cpus),
                memory=(size.memory or 0) * GIB or min(default.memory, limits.max_memory),
                disk=(size.disk or 0) * GIB or min(default.disk, limits.max_disk),
            )
        except ValidationError as error:
            raise bad_request(error) from None
        text, hashes = image.dockerfile_content, image.context_hashes or []
        return settings_from_dockerfile(self.store, team, text, hashes, resources, lambda name: self._own(team, name))

    def newest_build(self, team: str, name: str, tag: str) -> Build | None:
        """Return the build that a template's tag stands for, or else the last attempt to make one."""
        if not TAG_PATTERN.fullmatch(tag) or (template := find_template(self.store, team, name)) is None:
            return None
        builds = TemplateBuilds(self.store, template)
        assignment = builds.tagged(tag) or next(self.store.templates.assignments(template, tag), None)
        return builds.outcome(assignment.version) if assignment else None

    def build(self, team: str, name: str, tag: str, image: ImageSettings) -> Build:
        """Start a build, or join an equal one, and return it."""
        now = time.time()
        check_context(self.store, team, image)
        request = request_build(self.store, team, name, [tag], image.spec.resources, now)
        if template := find_template(self.store, team, name):
            start_build(self.store, template, request, image, None, now)
        if (build := self.newest_build(team, name, tag)) is None:
            raise no_such_template(name)
        return build

    def log_reply(self, template_id: str, version: str) -> Reply:
        """Answer with the end of a build's log. To a client that follows it, answer once the build has ended."""
        query, deadline = self.query(_LogQuery), Deadline()
        attempts = attempts_from(self.store, template_id, version)
        with suppress(ApiError):
            while query.follow and _goes_on(attempts):
                deadline.sleep_or_raise(504, "the build goes on")
                attempts = attempts_from(self.store, template_id, version)
        if query.follow and _goes_on(attempts) and query.redirects < MAX_LOG_REDIRECTS:
            again = f"{self.app.current_event.path}?follow=true&redirects={query.redirects + 1}"
            return Response(307, "text/plain", "", {"Location": again})
        note = "==> The build goes on, and the console has the rest of its log\n" if _goes_on(attempts) else ""
        return Response(200, "text/plain; charset=utf-8", "".join(self._last_lines(attempts[-1:])) + note)

    def _last_lines(self, builds: list[Build]) -> deque[str]:
        lines, size, logs = deque[str](), 0, self.store.build_logs
        for build in (each for each in builds if each.host):
            seen, length = 0, logs.length(build)
            while seen < length and (piece := logs.lines_from(build, seen).lines):
                seen += len(piece)
                lines.extend(f"{line}\n" for line in piece)
                size += sum(len(ascii(line)) for line in piece)
                while size > MAX_PAGE_BYTES // 2:
                    size -= len(ascii(lines.popleft()[:-1]))
        return lines

    def _own(self, team: str, name: str) -> Version | None:
        """Return the team's image or template that a FROM names. As in Docker, it comes before a registry's."""
        template, tag = split_reference(team, name)
        if name in self.store.settings.current().teams[team].images:
            return self.catalog.resolve(name, team, time.time()).version
        build = self.newest_build(team, template, DEFAULT_TAG if tag is None else tag)
        return build.version if build and build.state == "good" else None


def _goes_on(attempts: list[Build]) -> bool:
    return bool(attempts) and attempts[-1].state != "good" and not has_given_up(attempts[-1])
