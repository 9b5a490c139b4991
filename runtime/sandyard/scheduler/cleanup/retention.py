"""Deletes expired paused workspaces, and the checkpoints, image versions and template builds that nothing needs.

A checkpoint or a version is hidden first, and deleted by a later pass over the records. A pass may span many ticks.
"""

import time
from collections.abc import Iterator

from sandyard.scheduler.cleanup import removed_teams
from sandyard.scheduler.cleanup.templates import prune_template
from sandyard.spec.runtime.settings import FOREVER, PlatformSettings
from sandyard.spec.runtime.templates import is_template
from sandyard.spec.units import DAY
from sandyard.store.connect import Store
from sandyard.store.images.base_archives import BaseArchives
from sandyard.store.images.builds import Build, version_name
from sandyard.store.images.releases import Release
from sandyard.store.retention_progress import RetentionPass, RetentionProgress, Stage
from sandyard.store.snapshots.bucket import Snapshots
from sandyard.store.traces.secrets import TraceSecrets
from sandyard.store.workspaces.checkpoints import Checkpoint, snapshot_of
from sandyard.store.workspaces.model import Workspace

# Longer than a request that has just looked one up can take to start a workspace, and the index to show that.
GRACE_SECONDS = 600
KEEP_STEPS_SECONDS = 8 * DAY
KEEP_REMOVED_IMAGE_SECONDS = 7 * DAY
KEEP_PROMOTED_SECONDS = 30 * DAY  # while its pin is reviewed and deployed
KEEP_FAILED_BUILDS = 10
# How often to look at a template's build that only workspaces or snapshots keep, and at teams' cached steps.
RECHECK_SECONDS = DAY

_SHARE_FOR_RECORDS = 0.75  # of a tick's time. The rest is for freeing storage.
_TEMPLATE_STEPS = ("steps/team.", "steps/shared.")
_TEAM_STAGES: tuple[Stage, ...] = ("workspaces", "snapshots", "checkpoints")


def expires_at(paused: Workspace, settings: PlatformSettings) -> float | None:
    """Return when a paused workspace will be deleted, or None unless the stack file or its owner set a retention.

    One that is paused only to change hosts is deleted only at its `delete_at`.
    """
    keep = min(settings.keep_paused_seconds, FOREVER if paused.keep_paused is None else paused.keep_paused)
    is_kept = keep >= FOREVER or paused.paused_at is None or paused.is_moving
    return min(filter(None, [None if is_kept else paused.looks_paused_since + keep, paused.delete_at]), default=None)


class Retention:
    """The part of a retention pass that one tick runs. Its progress is saved for the next tick."""

    def __init__(self, store: Store, now: float) -> None:
        self._store = store
        self._now = now
        self._settings = store.settings.current(max_age=0)
        self._snapshots = Snapshots(store)
        self._progress = RetentionProgress(store)
        store.teams.note(self._settings.teams)
        self._teams = store.teams.ever(self._settings)
        self._saved = self._progress.load()
        self._pass = self._saved or self._new_pass()

    def run(self, deadline: float) -> None:
        """Continue the pass until `deadline`, a `time.monotonic()` value. It always advances by at least one record."""
        records_deadline = time.monotonic() + _SHARE_FOR_RECORDS * (deadline - time.monotonic())
        BaseArchives(self._store).collect_garbage(self._now)
        for team in self._teams:
            if team not in self._settings.teams:
                removed_teams.end_keys(self._store, team, self._now)
        try:
            for _ in self._advance():
                if time.monotonic() > records_deadline:
                    break
        finally:
            if self._saved or self._pass.remaining:
                self._progress.save(self._pass)
        self._snapshots.collect_garbage(deadline)

    def _new_pass(self) -> RetentionPass:
        # Removed teams come first, as their workspaces wait to be paused. Versions come last: only when every team has
        # been looked at is it known which are unused.
        stages: list[tuple[Stage, str]] = [(stage, team) for team in reversed(self._teams) for stage in _TEAM_STAGES]
        stages += [("versions", image) for image in self._store.releases.all()]
        parents = {entry.parent for entry in self._store.build_queue.entries() if entry.parent}
        return RetentionPass(started_at=self._now, remaining=[*stages, ("templates", "")], versions_in_use=parents)

    def _advance(self) -> Iterator[None]:
        """Work through the pass, yielding wherever it may be stopped and continued by a later tick."""
        while self._pass.remaining:
            stage, name = self._pass.remaining[0]
            if stage == "workspaces":
                yield from self._sweep_workspaces(name)
            elif stage == "versions":
                yield from self._sweep_image(name)
            elif stage == "templates":
                yield from self._sweep_templates()
            else:
                yield from self._sweep_checkpoints(name, snapshots=stage == "snapshots")
            if stage == _TEAM_STAGES[-1]:
                self._pass.checkpoints_in_use.clear()
            self._pass.remaining, self._pass.position = self._pass.remaining[1:], None
            yield

    def _is_past(self, moment: float) -> bool:
        """Return whether `moment` came before the pass began. What is in use is known only as of then."""
        return moment <= min(self._pass.started_at, self._now)

    def _sweep_workspaces(self, team: str) -> Iterator[None]:
        for workspace in self._store.workspaces.of_team(team, beyond=self._pass.position):
            if workspace.is_asleep and not workspace.sleeps(self._now):
                self._store.pauses.time_out_asleep(workspace, self._now)
            elif self._has_expired(workspace):
                self._expire(workspace.id)
            elif team not in self._settings.teams:
                removed_teams.pause_and_keep(self._store, workspace, self._now)
            self._pass.checkpoints_in_use.update(_checkpoints_needed_by(workspace, self._now))
            self._pass.versions_in_use.add(workspace.version_name)
            self._pass.position = workspace.position
            yield

    def _has_expired(self, workspace: Workspace) -> bool:
        expiry = expires_at(workspace, self._settings)
        return workspace.state == "paused" and not workspace.is_asleep and expiry is not None and expiry <= self._now

    def _expire(self, workspace_id: str) -> None:
        """End an expired workspace. It is read again, as the index may not show that its retention was lifted."""
        workspace = self._store.workspaces.get(workspace_id)
        if workspace and self._has_expired(workspace):
            self._store.pauses.expire(workspace, self._now)

    def _sweep_checkpoints(self, team: str, snapshots: bool) -> Iterator[None]:
        for checkpoint in self._store.checkpoints.of_team(team, snapshots=snapshots, beyond=self._pass.position):
            self._pass.versions_in_use.add(version_name(checkpoint.image, checkpoint.version))
            if checkpoint.kind == "pause" and checkpoint.started_from and checkpoint.deleted_at is None:
                # It may be a final disk, whose workspace is in no list. The older checkpoint comes later in this one.
                self._pass.checkpoints_in_use.add(checkpoint.started_from)
            if checkpoint.id not in self._pass.checkpoints_in_use and self._is_due(checkpoint):
                self._sweep_checkpoint(checkpoint)
            self._pass.position = checkpoint.position
            yield

    def _is_due(self, checkpoint: Checkpoint) -> bool:
        """Return whether it is time to hide the checkpoint or, if it is hidden, to delete it."""
        if checkpoint.deleted_at is not None:
            return self._is_past(checkpoint.deleted_at + GRACE_SECONDS)
        is_kept_snapshot = checkpoint.kind == "snapshot" and checkpoint.is_saved
        keep = self._settings.keep_checkpoints_seconds if is_kept_snapshot else GRACE_SECONDS
        return keep < FOREVER and self._is_past(checkpoint.created_at + keep)

    def _sweep_checkpoint(self, listed: Checkpoint) -> None:
        """Hide or delete a checkpoint, after reading it again so that nothing is deleted because an index lags.

        The workspace is read first: a host marks a snapshot as saved before the workspace stops referring to it.
        """
        workspace = self._store.workspaces.get(listed.workspace)
        if workspace and listed.id in _checkpoints_needed_by(workspace, self._now):
            return
        checkpoint = self._store.checkpoints.get(listed.id)
        if checkpoint is None or not self._is_due(checkpoint):
            return
        if checkpoint.deleted_at is None:
            self._store.checkpoints.mark_deleted(checkpoint, self._now)
        else:
            self._snapshots.delete(snapshot_of(checkpoint.id))
            TraceSecrets(self._store).forget(checkpoint.id)
            self._store.checkpoints.forget(checkpoint.id)

    def _sweep_image(self, name: str) -> Iterator[None]:
        """Delete an image's unused builds and cached steps.

        It yields only after a deletion, so that starting the image again always gets further.
        """
        release = self._store.releases.all().get(name) or Release(image=name)
        builds = self._store.builds.of_image(name)
        kept = self._versions_to_keep(release, builds)
        # Oldest first: an image that is put back half-way through still has its newest version.
        for build in reversed(builds):
            if self._sweep_build(build, build.name in kept):
                yield
        for step in self._snapshots.ids(f"steps/{name}/", before=self._now - (KEEP_STEPS_SECONDS if builds else 0)):
            self._snapshots.delete(step)
            yield
        if not builds and name not in self._settings.images:
            self._store.releases.forget(name)

    def _sweep_templates(self) -> Iterator[None]:
        """Sweep the templates that are due, and once a day the cached steps of all. The others are not even read."""
        sweeps = self._store.template_sweeps
        for sweep in sweeps.due(min(self._pass.started_at, self._now)):
            yield from self._sweep_template(sweep.template)
            sweeps.finish(sweep)
            yield
        if self._now - sweeps.steps_swept_at() > RECHECK_SECONDS:
            for prefix in _TEMPLATE_STEPS:
                for step in self._snapshots.ids(prefix, before=self._now - KEEP_STEPS_SECONDS):
                    self._snapshots.delete(step)
                    yield
            sweeps.note_steps_swept(self._now)

    def _sweep_template(self, template_id: str) -> Iterator[None]:
        """Hide or delete a template's unneeded builds, and schedule another sweep if any of those is left."""
        needed = yield from prune_template(self._store, template_id, self._now)
        waits = []
        for build in self._store.builds.of_image(template_id):
            is_in_use = build.is_pending or build.name in self._pass.versions_in_use
            is_kept = is_in_use or build.name in needed
            is_deleted = self._sweep_build(build, is_kept)
            if not is_deleted and build.name not in needed:
                waits.append(RECHECK_SECONDS if is_in_use else GRACE_SECONDS)
            if is_deleted or is_kept != (build.retired_at is None):  # only after a change, so that a restart advances
                yield
        if waits:
            self._store.template_sweeps.schedule(template_id, self._now + min(waits))

    def _versions_to_keep(self, release: Release, builds: list[Build]) -> set[str]:
        """Return the names of an image's builds that are recent, pinned, held, released or in use."""
        image, in_use = self._settings.images.get(release.image), self._pass.versions_in_use
        if image is None and in_use.isdisjoint(build.name for build in builds):
            return set()
        # A removed image that still has workspaces or snapshots keeps what it would serve if it were put back.
        good = _good_to_keep(builds, image.keep if image else 1, self._now)
        others = [build.name for build in builds if build.state != "good"][:KEEP_FAILED_BUILDS]
        chosen = [version_name(release.image, each) for each in (image.pin if image else None, release.held) if each]
        return {*good, *others, *chosen, *(version.name for version in release.versions), *in_use}

    def _sweep_build(self, build: Build, is_kept: bool) -> bool:
        """Hide, restore or delete one build. Return True if it was deleted."""
        is_removed = build.image not in self._settings.images and not is_template(build.image)
        wait = KEEP_REMOVED_IMAGE_SECONDS if is_removed else GRACE_SECONDS
        is_over = not is_kept and build.retired_at is not None and self._is_past(build.retired_at + wait)
        # A build that failed keeps its log, but nothing that it uploaded. A promoted version may be verified again.
        if is_over or (build.state in ("failed", "interrupted") and not build.promoted):
            for snapshot in self._snapshots.ids(build.snapshot):
                self._snapshots.delete(snapshot)
        if is_over:
            self._store.build_logs.delete(build)
            self._store.builds.forget(build)
        elif is_kept != (build.retired_at is None):
            self._store.builds.set_retired(build, None if is_kept else self._now)
        return is_over


def _good_to_keep(builds: list[Build], keep: int, now: float) -> list[str]:
    """Return the names of the good versions that retention must keep.

    Those are the newest `keep` that were built here, as many promoted ones, and all that were promoted lately. They are
    counted apart, so that neither rebuilds nor unreleased promotions push out a released version.
    """
    good = [build for build in builds if build.state == "good"]
    built = [build for build in good if not build.promoted]
    released = [build for build in good if build.promoted and not build.awaits_release]
    recent = [build for build in good if build.promoted and now - build.promoted.at < KEEP_PROMOTED_SECONDS]
    return [build.name for build in (*built[:keep], *released[:keep], *recent)]


def _checkpoints_needed_by(workspace: Workspace, now: float) -> set[str]:
    """Return the ids of the checkpoints that a workspace is taking or uploading, starts from, or would fall back to.

    Its changes need the one that it was created from, and after its end the one with its final disk.
    """
    needed = {*workspace.unsaved, workspace.capture.id if workspace.capture else None}
    if workspace.state != "ended":
        needed |= {workspace.source, workspace.previous, workspace.started_from}
    elif workspace.keeps_disk(now):
        needed |= {workspace.disk_checkpoint, workspace.started_from}
    return {checkpoint_id for checkpoint_id in needed if checkpoint_id}
