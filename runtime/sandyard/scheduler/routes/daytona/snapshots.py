"""Daytona's routes for snapshots. One is an image of the stack, a team's template, or a snapshot of a workspace."""

import json
import time
from collections.abc import Iterator
from itertools import islice
from math import ceil
from typing import Any
from urllib.parse import quote, unquote

from aws_lambda_powertools.event_handler import ALBResolver
from pydantic import BaseModel, ConfigDict, Field

from sandyard.scheduler.errors import ApiError
from sandyard.scheduler.lifecycle.checkpoints import check_snapshot_name, take_snapshot
from sandyard.scheduler.placement.catalog import source_of_checkpoint
from sandyard.scheduler.routes.context import Reply, reply
from sandyard.scheduler.routes.daytona import replies
from sandyard.scheduler.routes.daytona.images import ImageBuilding
from sandyard.scheduler.routes.daytona.requests import BuildInfo, CreateSnapshot, TakeSnapshot
from sandyard.scheduler.templates.lookup import DEFAULT_TAG, find_template, split_reference
from sandyard.scheduler.templates.submit import admit_upload, checked_tags, delete_template, limits_of, remove_tags
from sandyard.spec.runtime.daytona import API_PATH
from sandyard.spec.runtime.templates import display_name
from sandyard.store.images.builds import Build
from sandyard.store.templates.records import Template
from sandyard.store.workspaces.checkpoints import Checkpoint

MAX_LISTED = 5000  # of each kind, since Daytona's pages are numbered and have a total


class _ListQuery(BaseModel):
    model_config = ConfigDict(extra="forbid")

    page: int = Field(default=1, ge=1)
    limit: int = Field(default=100, ge=1, le=200)
    source: str | None = Field(default=None, alias="sourceSandboxId")


class SnapshotRoutes(ImageBuilding):
    """The routes that build, take, find and delete snapshots."""

    def register(self, app: ALBResolver) -> None:
        self.bind(
            {
                "GET /object-storage/push-access": self._push_access,
                "POST /snapshots": self._create,
                "POST /sandbox/<sandbox>/snapshot": self._take,
                "GET /snapshots": self._list,
                "GET /snapshots/<name>": self._get,
                "POST /snapshots/<name>/activate": self._get,  # none is ever inactive
                "DELETE /snapshots/<name>": self._delete,
                "GET /snapshots/<name>/build-logs-url": self._build_logs_url,
                "GET /snapshots/<name>/build-logs": self._build_logs,
            }
        )

    def _push_access(self) -> Reply:
        """Give credentials for an `Image`'s local files. The SDK uses `organizationId` as the prefix of their keys."""
        team, settings = self.caller().team, self.store.settings.current()
        limits_of(settings, team)
        if settings.upload_role is None:
            raise ApiError(503, "the stack's upload role is not deployed yet", retry_after=10)
        admit_upload(self.store, team, time.time())
        session = self.store.upload_sessions.start(settings.upload_role, team)
        credentials = {"accessKey": session.access_key, "secret": session.secret, "sessionToken": session.token}
        place = {"storageUrl": self.store.uploads.endpoint, "region": self.region, "bucket": self.store.bucket}
        return reply(200, credentials | place | {"organizationId": session.prefix.rstrip("/")})

    def _create(self) -> Reply:
        team, body = self.caller().team, self.body(CreateSnapshot)
        self.check_region("regionId", body.region_id)
        name, tag = split_reference(team, body.name)
        [tag] = checked_tags([DEFAULT_TAG if tag is None else tag])
        self._check_is_free(team, body.name)
        image = body.build_info or BuildInfo.model_validate({"dockerfileContent": f"FROM {body.image_name}"})
        if body.entrypoint:
            text = f"{image.dockerfile_content}\nENTRYPOINT {json.dumps(body.entrypoint)}\n"
            image = image.model_copy(update={"dockerfile_content": text})
        build = self.build(team, name, tag, self.settings_for(team, image, body))
        return reply(200, replies.snapshot_of_build(body.name, build))

    def _take(self, sandbox: str) -> Reply:
        caller, body = self.caller(), self.body(TakeSnapshot)
        workspace = self.find_created(caller, sandbox)
        self._check_is_free(caller.team, body.name)
        check_snapshot_name(self.store, caller.team, body.name)
        take_snapshot(self.store, workspace.id, caller.team, body.name, memory=bool(body.include_memory))
        return reply(200, self.detail(caller, workspace))

    def _get(self, name: str) -> Reply:
        if (found := self._describe(self.caller(is_poll=True).team, unquote(name))) is None:
            raise _no_such_snapshot(name)
        return reply(200, found)

    def _list(self) -> Reply:
        team, query = self.caller().team, self.query(_ListQuery)
        names = list(self._names(team, query.source))
        page = names[(query.page - 1) * query.limit :][: query.limit]
        items = [found for name in page if (found := self._describe(team, name))]
        pages = ceil(len(names) / query.limit)
        return reply(200, {"items": items, "total": len(names), "page": query.page, "totalPages": pages})

    def _delete(self, name: str) -> Reply:
        team, wanted, now = self.caller().team, unquote(name)[:200], time.time()
        if wanted in self.store.settings.current().teams[team].images:
            raise ApiError(403, f"{wanted!r} is an image: to remove it, take it out of the stack file")
        template_name, tag = split_reference(team, wanted)
        if checkpoint := self.store.checkpoints.find_snapshot(team, wanted):
            self.store.checkpoints.mark_deleted(checkpoint, now)
        elif self._template_build(team, wanted) and (template := find_template(self.store, team, template_name)):
            tag = tag or DEFAULT_TAG
            if any(each.tag != tag for each in self.store.templates.assignments(template)):
                remove_tags(self.store, template, [tag], now)
            else:
                delete_template(self.store, template, now)
        else:
            raise _no_such_snapshot(name)
        return reply(200)

    def _build_logs_url(self, name: str) -> Reply:
        self._built(self.caller().team, name)
        return reply(200, {"url": f"{self.api_url}{API_PATH}/snapshots/{quote(unquote(name), safe='')}/build-logs"})

    def _build_logs(self, name: str) -> Reply:
        build = self._built(self.caller().team, name)
        return self.log_reply(build.image, build.id)

    def _built(self, team: str, name: str) -> Build:
        if (build := self._template_build(team, unquote(name))) is None:
            raise _no_such_snapshot(name)
        return build

    def _check_is_free(self, team: str, name: str) -> None:
        if self._describe(team, name):
            raise ApiError(409, f"a snapshot named {name!r} already exists")

    def _names(self, team: str, source: str | None) -> Iterator[str]:
        """Yield the names of the team's snapshots, or of those taken of one workspace."""
        if source is None:
            yield from self.store.settings.current().teams[team].images
            for template in islice(self.store.templates.of_team(team), MAX_LISTED):
                yield from self._tagged_names(template)
        for checkpoint in islice(self.store.checkpoints.of_team(team, snapshots=True), MAX_LISTED):
            if checkpoint.is_usable and source in (None, checkpoint.workspace):
                yield checkpoint.name or checkpoint.id

    def _tagged_names(self, template: Template) -> list[str]:
        name = display_name(template.id)
        tags = sorted({each.tag for each in self.store.templates.assignments(template)})
        return [name if tag == DEFAULT_TAG else f"{name}:{tag}" for tag in tags]

    def _describe(self, team: str, name: str) -> dict[str, Any] | None:
        if name in self.store.settings.current().teams[team].images:
            return self._describe_image(name)
        if checkpoint := self.store.checkpoints.find_snapshot(team, name[:200]):
            return self._describe_checkpoint(checkpoint)
        build = self._template_build(team, name)
        return replies.snapshot_of_build(name, build) if build else None

    def _describe_image(self, name: str) -> dict[str, Any] | None:
        release = self.store.releases.all().get(name)
        serving = release.serving(time.time()) if release else None
        build = self.store.builds.get(serving.name) if serving else next(iter(self.store.builds.of_image(name)), None)
        return replies.snapshot_of_build(name, build) | {"general": True, "errorReason": None} if build else None

    def _describe_checkpoint(self, checkpoint: Checkpoint) -> dict[str, Any]:
        version, name = source_of_checkpoint(self.store, checkpoint).version, checkpoint.name or checkpoint.id
        return replies.snapshot(
            name, version, checkpoint.created_at, id=checkpoint.id, sourceSandboxId=checkpoint.workspace
        )

    def _template_build(self, team: str, reference: str) -> Build | None:
        name, tag = split_reference(team, reference)
        return self.newest_build(team, name, DEFAULT_TAG if tag is None else tag)


def _no_such_snapshot(name: str) -> ApiError:
    return ApiError(404, f"snapshot {unquote(name)[:200]!r} was not found")
