"""Clearing away paused workspaces, checkpoints and versions. Each is hidden first, and deleted on a later pass."""

import time
from collections.abc import Iterator
from itertools import chain

from sandyard.spec.settings import PlatformSettings
from sandyard.spec.units import DAY
from sandyard.store.builds import Build, version_name
from sandyard.store.checkpoints import Checkpoint, snapshot_of
from sandyard.store.connect import Store
from sandyard.store.guest_archives import GuestArchives
from sandyard.store.releases import Release
from sandyard.store.snapshots import Snapshots
from sandyard.store.workspaces import Workspace

# Longer than a request that has just looked one up can take to start a workspace, and the index to show that.
GRACE_SECONDS = 600
KEEP_STEPS_SECONDS = 8 * DAY
KEEP_FAILED_BUILDS = 10


def expires_at(paused: Workspace, settings: PlatformSettings) -> float:
    keep = settings.keep_paused_seconds
    return (paused.paused_at or 0) + (keep if paused.keep_paused is None else min(paused.keep_paused, keep))


class Retention:
    """One pass. It may be stopped at any point, and the next pass starts again."""

    def __init__(self, store: Store, now: float) -> None:
        self._store = store
        self._now = now
        self._settings = store.settings.current()
        self._snapshots = Snapshots(store)
        self._versions_in_use: set[str] = set()

    def run(self, deadline: float) -> None:
        """`deadline` is by time.monotonic()."""
        GuestArchives(self._store).collect_garbage(self._now)
        # Versions come last: only when every team has been looked at is it known which are unused.
        for _ in chain(*map(self._sweep_team, self._store.teams.ever(self._settings)), self._sweep_images()):
            if time.monotonic() > deadline:
                return
        self._snapshots.collect_garbage(deadline)

    def _sweep_team(self, team: str) -> Iterator[None]:
        sources = set()
        for workspace in self._store.workspaces.of_team(team):
            if workspace.state == "paused" and expires_at(workspace, self._settings) <= self._now:
                self._store.pauses.expire(workspace, self._now)
            sources.add(workspace.source)
            self._versions_in_use.add(workspace.version_name)
            yield
        checkpoints = self._store.checkpoints
        for checkpoint in chain(checkpoints.of_team(team, snapshots=True), checkpoints.of_team(team, snapshots=False)):
            self._versions_in_use.add(version_name(checkpoint.image, checkpoint.version))
            if checkpoint.id not in sources:
                self._sweep_checkpoint(checkpoint)
            yield

    def _sweep_checkpoint(self, checkpoint: Checkpoint) -> None:
        is_kept_snapshot = checkpoint.kind == "snapshot" and checkpoint.is_saved
        keep = self._settings.keep_checkpoints_seconds if is_kept_snapshot else GRACE_SECONDS
        if checkpoint.deleted_at is None:
            if checkpoint.created_at + keep <= self._now and not self._is_needed_by_its_workspace(checkpoint):
                self._store.checkpoints.mark_deleted(checkpoint, self._now)
        elif checkpoint.deleted_at + GRACE_SECONDS <= self._now and not self._is_needed_by_its_workspace(checkpoint):
            self._snapshots.delete(snapshot_of(checkpoint.id))
            self._store.checkpoints.forget(checkpoint.id)

    def _is_needed_by_its_workspace(self, checkpoint: Checkpoint) -> bool:
        """Read afresh: nothing is deleted because an index left something out."""
        workspace = self._store.workspaces.get(checkpoint.workspace)
        if workspace is None:
            return False
        is_pending = checkpoint.id in workspace.unsaved or bool(
            workspace.capture and workspace.capture.id == checkpoint.id
        )
        return is_pending or (workspace.state != "ended" and workspace.source == checkpoint.id)

    def _sweep_images(self) -> Iterator[None]:
        for name, release in self._store.releases.all().items():
            builds = self._store.builds.of_image(name)
            spared = self._spared(release, builds)
            for build in builds:
                self._sweep_build(build, build.name in spared)
                yield
            for step in self._snapshots.ids(f"steps/{name}/", before=self._now - (KEEP_STEPS_SECONDS if builds else 0)):
                self._snapshots.delete(step)
                yield
            if not builds and name not in self._settings.images:
                self._store.releases.forget(name)

    def _spared(self, release: Release, builds: list[Build]) -> set[str]:
        image = self._settings.images.get(release.image)
        if image is None:
            return self._versions_in_use
        good = [build.name for build in builds if build.state == "good"][: image.keep]
        others = [build.name for build in builds if build.state != "good"][:KEEP_FAILED_BUILDS]
        chosen = [version_name(release.image, version) for version in (image.pin, release.held) if version]
        return {*good, *others, *chosen, *(version.name for version in release.versions), *self._versions_in_use}

    def _sweep_build(self, build: Build, is_spared: bool) -> None:
        is_over = not is_spared and build.retired_at is not None and build.retired_at + GRACE_SECONDS <= self._now
        # A build that failed keeps its log, but nothing that it uploaded.
        if is_over or build.state in ("failed", "interrupted"):
            for snapshot in self._snapshots.ids(build.snapshot):
                self._snapshots.delete(snapshot)
        if is_over:
            self._store.build_logs.delete(build)
            self._store.builds.forget(build)
        elif is_spared != (build.retired_at is None):
            self._store.builds.set_retired(build, None if is_spared else self._now)
