"""Builds a version of an image: makes its snapshot, publishes its manifest, and verifies it."""

import shutil
import tempfile
from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path

from sandyard.base_files.errors import BuildError
from sandyard.host.drivers.base import Driver
from sandyard.host.images.build_context import BuildContext, failing_as
from sandyard.host.images.disk import DiskTools
from sandyard.host.images.fetcher import ImageFetcher, version_id
from sandyard.host.images.snapshot_build import SnapshotBuild
from sandyard.host.images.step_cache import StepCache
from sandyard.host.snapshot_cache import SnapshotCache
from sandyard.host.startup import services
from sandyard.host.startup.guest import Log
from sandyard.host.startup.starter import WorkspaceStarter
from sandyard.spec.egress.policy import Grantee
from sandyard.spec.image.model import ImageSpec
from sandyard.spec.image.recipe import FINAL_STEP
from sandyard.spec.image.registries import RegistryLogin
from sandyard.spec.runtime.host import Machine
from sandyard.spec.runtime.settings import ImageSettings, PlatformSettings
from sandyard.spec.runtime.version_manifest import MANIFEST_FILE, VersionManifest, manifest_key
from sandyard.store.connect import Store
from sandyard.store.objects import Objects


class ImageBuilder:
    """Builds image versions. Blocking, and safe to share between threads.

    A host has only one, because creating it deletes the scratch files of unfinished builds.
    """

    def __init__(
        self,
        machine: Machine,
        store: Store,
        driver: Driver,
        cache: SnapshotCache,
        fetcher: ImageFetcher,
        starter: WorkspaceStarter,
        trusted_ca: Callable[[], str],
    ) -> None:
        self._machine = machine
        self._store = store
        self._driver = driver
        self._cache = cache
        self._fetcher = fetcher
        self._starter = starter
        self._trusted_ca = trusted_ca
        self._scratch = machine.data_dir / "builds"
        shutil.rmtree(self._scratch, ignore_errors=True)
        self._tools = DiskTools(machine, driver, self._scratch / "helpers")
        self.steps = StepCache(store, cache, self._tools, self._scratch / "steps")

    def build(
        self,
        name: str,
        version: str,
        image: ImageSettings,
        settings: PlatformSettings,
        *,
        previous: str | None,
        workspace: Callable[[], AbstractContextManager[str]],
        log: Log,
        access: Grantee | None = None,
        login: RegistryLogin | None = None,
    ) -> ImageSpec:
        """Build a version, and return the spec to start it with. After a crash, it continues from the saved steps.

        `previous` is an earlier version, whose data need not be uploaded again. `workspace` gives a context manager
        that yields the id of a new workspace with the build's network access, and removes that workspace afterwards.
        `access` says whose access that is, if not the image's own. `login` is for the registry of the base.
        """
        self._scratch.mkdir(mode=0o700, exist_ok=True)
        self._tools.mirror = settings.debian_mirror
        with failing_as(FINAL_STEP), tempfile.TemporaryDirectory(dir=self._scratch) as scratch:
            context = BuildContext(
                name=name,
                image=image,
                settings=settings,
                access=access or Grantee("build", name),
                login=login,
                machine=self._machine,
                store=self._store,
                driver=self._driver,
                steps=self.steps,
                tools=self._tools,
                trusted_ca=self._trusted_ca,
                new_workspace=workspace,
                log=log,
                scratch=Path(scratch),
                like=[version_id(name, previous)] if previous else [],
            )
            snapshot_id = version_id(name, version)
            try:
                if not self.steps.is_stored(snapshot_id):
                    if image.promoted_only:
                        raise BuildError(f"The bucket has no copy of {name}:{version}. Promote it again.")
                    SnapshotBuild(context).make(version, snapshot_id)
                manifest = self._publish_manifest(name, version)
                spec = manifest.spec if image.recipe or image.stop_before else image.spec
                self._verify(context, version, spec)
            finally:
                self.steps.upload_later(context.captured, [snapshot_id, *context.like])
        return spec

    def _publish_manifest(self, name: str, version: str) -> VersionManifest:
        with self._cache.using(version_id(name, version)) as folder:
            body = (folder / MANIFEST_FILE).read_bytes()
        Objects(self._store).create(manifest_key(name, version), body)
        return VersionManifest.model_validate_json(body)

    def _verify(self, context: BuildContext, version: str, spec: ImageSpec) -> None:
        """Start a workspace from the new version, as a user would, and run the image's `verify` steps in it."""
        if context.image.is_from_sdk:
            # Its start command has not run yet, and may need the network. It must run only once, as on E2B.
            context.log("==> Starting the template")
            snapshot_id = self._fetcher.fetch(context.name, version, spec, context.new_workspace)
            if self._driver.fingerprint or not (services.definitions(spec) or spec.ready):
                return
        else:
            context.log("==> Starting a clone")
            snapshot_id = self._fetcher.fetch(context.name, version, spec)
        with context.new_workspace() as workspace_id:
            # A memory snapshot got its working set when it was made.
            self._starter.start(workspace_id, spec, snapshot_id, record=not self._driver.fingerprint)
            context.guest(workspace_id).run_steps("verify", spec.verify)
