"""The routes that show a team the stack's images that it may use, with their builds and logs."""

import json
import time
from datetime import datetime
from typing import Self

from aws_lambda_powertools.event_handler import ALBResolver
from pydantic import BaseModel, ConfigDict, Field

from sandyard.scheduler.errors import ApiError
from sandyard.scheduler.routes.context import Reply, Routes, reply
from sandyard.scheduler.routes.e2b.templates.logs import MAX_MESSAGE_CHARACTERS
from sandyard.scheduler.routes.openapi import NEXT_PAGE, ReplyModel
from sandyard.scheduler.routes.paging import MAX_PAGE_BYTES
from sandyard.scheduler.routes.timestamps import as_datetime
from sandyard.store.images.builds import Build, BuildState, Trigger, version_name
from sandyard.store.images.releases import Release

MAX_BUILDS = 200
_MAX_ERROR = 200  # characters in a list. The log's route has all of it.
_ENOUGH_PIECES = 20


class ImageQuery(BaseModel):
    """The query parameter that selects a page of images."""

    model_config = ConfigDict(extra="forbid")

    next_token: str = Field(default="", alias="nextToken")


class BuildLogQuery(BaseModel):
    """The query parameter that selects a page of a build's log."""

    model_config = ConfigDict(extra="forbid")

    offset: int = Field(default=0, ge=0, lt=10**8, description="How many lines to skip.")


class BuildReply(ReplyModel):
    """One build of an image."""

    version: str
    state: BuildState
    trigger: Trigger
    queued_at: datetime
    ended_at: datetime | None
    error: str | None = Field(description="Its start. The build's log has all of it.")
    promoted_from: str | None

    @classmethod
    def of(cls, build: Build) -> Self:
        return cls(
            version=build.id,
            state=build.state,
            trigger=build.trigger,
            queued_at=as_datetime(build.queued_at),
            ended_at=as_datetime(build.ended_at) if build.ended_at else None,
            error=build.error and build.error[:_MAX_ERROR],
            promoted_from=build.promoted.stack if build.promoted else None,
        )


class ImageReply(ReplyModel):
    """An image of the stack file."""

    name: str
    current: str | None = Field(description="The version that new workspaces get.")
    held: str | None
    pinned: str | None
    builds: list[BuildReply] = Field(description="Newest first.")


class BuildLogReply(ReplyModel):
    """A page of a build's log."""

    lines: list[str]
    next_offset: int
    state: BuildState
    error: str | None


class ImageRoutes(Routes):
    """The routes under `/images`."""

    def register(self, app: ALBResolver) -> None:
        self.publish("/images", self._list_images, query=ImageQuery, reply=list[ImageReply], headers=NEXT_PAGE)
        path = "/images/<image>/builds/<version>/logs"
        self.publish(path, self._get_build_log, query=BuildLogQuery, reply=BuildLogReply)

    def _list_images(self) -> Reply:
        """List the stack's images that the team may use, each with its builds."""
        team, first = self.caller().team, self.query(ImageQuery).next_token
        settings, releases = self.store.settings.current(), self.store.releases.all()
        page: list[object] = []
        size = 0
        for name in sorted(name for name in settings.teams[team].images if name >= first):
            release = releases.get(name) or Release(image=name)
            serving = release.serving(time.time())
            builds = [BuildReply.of(each) for each in self.store.builds.of_image(name) if each.retired_at is None]
            entry = ImageReply(
                name=name,
                current=serving.id if serving else None,
                held=release.held,
                pinned=settings.images[name].pin,
                builds=builds[:MAX_BUILDS],
            ).as_json()
            if (size := size + len(json.dumps(entry))) > MAX_PAGE_BYTES and page:
                return reply(200, page, {"x-next-token": name})
            page.append(entry)
        return reply(200, page)

    def _get_build_log(self, image: str, version: str) -> Reply:
        """Read a page of a build's log.

        It has ended when `lines` is empty and `state` is neither `queued` nor `building`.
        """
        team, offset = self.caller(is_poll=True).team, self.query(BuildLogQuery).offset
        is_allowed = image in self.store.settings.current().teams[team].images
        # Read before the log, whose end is written first.
        build = self.store.builds.get(version_name(image, version)) if is_allowed else None
        if build is None:
            raise ApiError(404, f"build {version_name(image, version)[:100]!r} was not found")
        lines = self._lines(build, offset)
        page = BuildLogReply(lines=lines, next_offset=offset + len(lines), state=build.state, error=build.error)
        return reply(200, page.as_json())

    def _lines(self, build: Build, offset: int) -> list[str]:
        lines: list[str] = []
        size = 0
        for _ in range(_ENOUGH_PIECES):
            piece = self.store.build_logs.lines_from(build, offset + len(lines)).lines
            for line in (line[:MAX_MESSAGE_CHARACTERS] for line in piece):
                if (size := size + len(json.dumps(line)) + 2) > MAX_PAGE_BYTES:
                    return lines
                lines.append(line)
            if not piece:
                break
        return lines
