"""The routes that say which files a workspace has changed, and delete its final disk."""

import posixpath
import time
from typing import Annotated, NamedTuple

from aws_lambda_powertools.event_handler import ALBResolver
from pydantic import BaseModel, ConfigDict, Field, StringConstraints, field_validator

from sandyard.scheduler.errors import ApiError, no_such_workspace
from sandyard.scheduler.lifecycle.comparisons import NOT_READY, wait_for_page
from sandyard.scheduler.lifecycle.deadline import Deadline
from sandyard.scheduler.lifecycle.disks import current_disk, once_saved, require_kept_disk
from sandyard.scheduler.lifecycle.lookup import find_run
from sandyard.scheduler.routes.context import Reply, Routes, reply
from sandyard.scheduler.routes.openapi import NEXT_PAGE, ReplyModel
from sandyard.store.changes import MAX_PAGE_ENTRIES, Change, Comparison, Reports
from sandyard.store.images.builds import version_snapshot
from sandyard.store.workspaces.checkpoints import Checkpoint, is_checkpoint_id
from sandyard.store.workspaces.model import Workspace

_MAX_PATTERNS = 32


class ChangesQuery(BaseModel):
    """The query parameters of a request for changes."""

    model_config = ConfigDict(extra="forbid")

    since: str = Field(
        default="image",
        min_length=1,
        max_length=128,
        description="`image`; `start`, for the checkpoint that it was created from; a snapshot's id or name; "
        "or the `checkpoint` of an earlier reply.",
    )
    path: str = Field(default="/", pattern=r"^/[^\x00]*$", max_length=1024, description="The folder to compare.")
    exclude: list[Annotated[str, StringConstraints(min_length=1, max_length=100)]] = Field(
        default=[], max_length=_MAX_PATTERNS, description="Globs of the names of files and folders to leave out."
    )
    diff: bool = Field(default=True, description="Whether to write diffs.")
    limit: int = Field(default=MAX_PAGE_ENTRIES, ge=1, le=MAX_PAGE_ENTRIES)
    next_token: str | None = Field(
        default=None, alias="nextToken", pattern=r"^(0\.0\.|[0-9]{1,6}\.[0-9]{1,3}\.snap-[a-z0-9]{20})$"
    )

    @field_validator("path")
    @classmethod
    def _normalize(cls, path: str) -> str:
        return posixpath.normpath("/" + path.lstrip("/"))

    @field_validator("exclude", mode="before")
    @classmethod
    def _split(cls, text: str) -> list[str]:
        if "/" in text:
            raise ValueError("matches names, so it cannot have a slash")
        return sorted(set(filter(None, text.split(","))))


class Changes(ReplyModel):
    """One page of the files that differ, sorted by path."""

    checkpoint: str | None = Field(description="The checkpoint whose disk is compared.")
    total: int | None = Field(default=None, description="How many changes there are on all pages.")
    next_token: str | None
    changes: list[Change] = []


class _Position(NamedTuple):
    """A place in a report. As a token it names the checkpoint, so that all pages show one moment."""

    page: int = 0
    entry: int = 0
    checkpoint: str = ""

    @classmethod
    def of(cls, token: str) -> "_Position":
        page, entry, checkpoint = token.split(".")
        return cls(int(page), int(entry), checkpoint)

    @property
    def token(self) -> str:
        return ".".join(map(str, self))


class ChangesRoutes(Routes):
    """The routes for a workspace's changed files."""

    def register(self, app: ALBResolver) -> None:
        path = "/sandboxes/<workspace_id>"
        self.publish(f"{path}/changes", self._changes, query=ChangesQuery, reply=Changes, headers=NEXT_PAGE)
        self.publish(f"{path}/disk", self._delete_final_disk, method="DELETE")

    def _changes(self, workspace_id: str) -> Reply:
        """List the files that a workspace or a snapshot has added, changed, renamed and removed.

        A 202 has no changes yet, but a `nextToken` with which to ask again.
        """
        team, query, deadline = self.caller().team, self.query(ChangesQuery), Deadline()
        subject = self._subject(workspace_id, team)
        since = self._since(query.since, subject, team)
        position = _Position.of(query.next_token) if query.next_token else _Position()
        try:
            while not position.checkpoint:
                if found := subject.id if isinstance(subject, Checkpoint) else current_disk(self.store, subject):
                    position = _Position(checkpoint=found)
                else:
                    deadline.sleep_or_raise(NOT_READY, "it is starting, ending or taking another checkpoint")
                    subject = self._subject(workspace_id, team)
            checkpoint = self._wait_until_saved(position.checkpoint, subject, team, deadline)
            comparison = Comparison(
                team=team,
                checkpoint=checkpoint.id,
                since=since and self._wait_until_saved(since, subject, team, deadline).id,
                image=version_snapshot(checkpoint.image, checkpoint.version),
                path=query.path,
                exclude=query.exclude,
                with_diffs=query.diff,
            )
            return self._page(comparison, position, query.limit, deadline)
        except ApiError as error:
            if error.status != NOT_READY:
                raise
            return _reply(NOT_READY, Changes(checkpoint=position.checkpoint or None, next_token=position.token))

    def _delete_final_disk(self, workspace_id: str) -> Reply:
        """Delete the disk that an ended workspace has kept, which frees its place in the quota."""
        workspace, now = self._any_workspace(workspace_id, self.caller().team), time.time()
        if workspace.exists(now):
            raise ApiError(409, f"sandbox {workspace_id} has not ended")
        require_kept_disk(workspace, now)
        self.store.workspaces.stop_keeping_disk(workspace_id)
        return reply(204)

    def _subject(self, name: str, team: str) -> Workspace | Checkpoint:
        """Return the snapshot, or the workspace that still has a disk, whose changes are asked for."""
        if is_checkpoint_id(name):
            if snapshot := self.store.checkpoints.find_snapshot(team, name):
                return snapshot
            raise ApiError(404, f"snapshot {name!r} was not found")
        workspace, now = self._any_workspace(name, team), time.time()
        if not workspace.exists(now):
            require_kept_disk(workspace, now)
        return workspace

    def _any_workspace(self, workspace_id: str, team: str) -> Workspace:
        workspace = self.store.workspaces.get(workspace_id)
        if workspace is None:
            find_run(self.store, workspace_id, team)
            raise ApiError(410, f"sandbox {workspace_id} ended too long ago to have a disk")
        if workspace.team != team:
            raise no_such_workspace(workspace_id)
        return workspace

    def _since(self, since: str, subject: Workspace | Checkpoint, team: str) -> str | None:
        """Return the id of the checkpoint to compare with, or None for the image."""
        if since == "image":
            return None
        if since == "start":
            return subject.started_from
        checkpoints = self.store.checkpoints
        found = checkpoints.get(since) if is_checkpoint_id(since) else checkpoints.find_snapshot(team, since)
        if found is None or found.team != team or found.deleted_at:
            raise ApiError(404, f"since: there is no snapshot or checkpoint {since!r}")
        return found.id

    def _wait_until_saved(
        self, checkpoint_id: str, subject: Workspace | Checkpoint, team: str, deadline: Deadline
    ) -> Checkpoint:
        while (checkpoint := once_saved(self.store, checkpoint_id, team, subject.id)) is None:
            deadline.sleep_or_raise(NOT_READY, "its disk is on its way to S3")
        return checkpoint

    def _page(self, comparison: Comparison, position: _Position, limit: int, deadline: Deadline) -> Reply:
        if position.page:  # a made-up token must not start a comparison again and again
            earlier = Reports(self.store).page(comparison, position.page - 1)
            if earlier is None or earlier.is_last:
                raise ApiError(400, "nextToken: it is over a day old, or was given for other parameters")
        page, end = wait_for_page(self.store, comparison, position.page, deadline), position.entry + limit
        token = None
        if end < len(page.changes):
            token = position._replace(entry=end).token
        elif not page.is_last:
            token = position._replace(page=position.page + 1, entry=0).token
        changes = page.changes[position.entry : end]
        return _reply(200, Changes(checkpoint=position.checkpoint, total=page.total, next_token=token, changes=changes))


def _reply(status: int, content: Changes) -> Reply:
    return reply(status, content.as_json(), {"x-next-token": content.next_token} if content.next_token else None)
