"""Builds images and starts workspaces in a process inside an isolated host, in the host agent's place. Needs root.

images = RemoteWorks(host, "container")
built = images.build("app", "v1", spec, files={"seed.sql": b"..."})
images.start("one", "app", "v1", spec)
"""

import io
import os
import subprocess
import sys
import tarfile
import threading
import time
import uuid
from contextlib import contextmanager, nullcontext
from multiprocessing.connection import Listener
from typing import NamedTuple

from moto import mock_aws

from sandyard.base_files.agent_drive import build_agent_drive
from sandyard.base_files.errors import BuildError
from sandyard.base_files.filesystem import BOOTSTRAP, build_filesystem
from sandyard.base_files.kernel import build_kernel
from sandyard.host.drivers.select import make_driver
from sandyard.host.images import step_cache
from sandyard.host.images.bases import base_layer, updates
from sandyard.host.images.builder import ImageBuilder
from sandyard.host.images.fetcher import ImageFetcher
from sandyard.host.images.recipes import recipe_build
from sandyard.host.snapshot_cache import SnapshotCache
from sandyard.host.startup import checks
from sandyard.host.startup.starter import WorkspaceStarter
from sandyard.host.startup.trust import authorities_to_trust
from sandyard.spec.egress.policy import Grantee
from sandyard.spec.image.values import DEBIAN
from sandyard.spec.runtime.host import Machine
from sandyard.spec.runtime.settings import ImageSettings
from sandyard.spec.runtime.version_manifest import VersionManifest, manifest_key
from sandyard.store.connect import Store
from sandyard.store.workspaces.model import Workspace, new_workspace_id
from tests.support.control_plane.platform import BUCKET, TABLE, create_store
from tests.support.host.driver_server import answer, ask
from tests.support.host.machine import CACHE_DIR, debian_mirror
from tests.support.waiting import LONG_TIMEOUT


class Built(NamedTuple):
    error: str | None
    log: list[str]
    manifest: VersionManifest | None
    step: str | None


class RemoteImages:
    """With no `store_url` it has a store to itself, and its workspaces no proxy."""

    def __init__(self, host, driver, store_url=""):
        build_agent_drive(CACHE_DIR, debian_mirror())
        build_filesystem(BOOTSTRAP, CACHE_DIR, debian_mirror())
        if driver == "firecracker":
            build_kernel(CACHE_DIR, debian_mirror())
        self._address = str(host.folder / f"images-{uuid.uuid4().hex[:8]}")
        arguments = [driver, host.machine.model_dump_json(), self._address, debian_mirror()]
        environment = os.environ | ({"AWS_ENDPOINT_URL": store_url} if store_url else {})
        process = host.popen([sys.executable, "-m", __name__, *arguments], stdout=subprocess.PIPE, env=environment)
        with process.stdout as ready:
            assert ready.readline(), "the builder's process did not start"

    def build(self, name, version, spec, prebuilt=True, **options):
        """The host reaches no mirror, so its cache is filled from out here."""
        if spec.base == DEBIAN and prebuilt:
            build_filesystem(spec, CACHE_DIR, debian_mirror())
        return Built(*self.call("build", name, version, spec, **options))

    def start(self, workspace_id, name, version, spec):
        return self.call("starter.start", workspace_id, spec, self.call("fetcher.fetch", name, version, spec))

    def call(self, name, *arguments, **options):
        return ask(self._address, name, arguments, options)


class _Agent:
    def __init__(self, driver, machine, store, mirror):
        self._machine, self._store, self._mirror = machine, store, mirror
        self.driver = make_driver(driver, machine)
        self.driver.open()
        self.driver.prepare_guest(mirror)
        self.cache = SnapshotCache(machine, store)
        self.starter = WorkspaceStarter(machine, self.driver, self.cache, self._trusted_ca, lambda: self._mirror)
        self.fetcher = ImageFetcher(machine, store, self.driver, self.cache, self.starter)
        self.builder = ImageBuilder(
            machine, store, self.driver, self.cache, self.fetcher, self.starter, self._trusted_ca
        )
        self.set_packages_stale(False)

    def set_packages_stale(self, are_stale):
        """Whatever the age of this machine's cache."""
        base_layer.REFRESH_SECONDS = 1 if are_stale else 2**40
        updates.CHECK_SECONDS = recipe_build.DOCKERFILE_SECONDS = 2**40

    def make_updates_due(self):
        """Until the next `set_packages_stale`."""
        updates.CHECK_SECONDS = 0

    def build(self, name, version, spec, files=None, previous=None, login=None, access=None, settings=None, **fields):
        """`fields` are those of ImageSettings. `access` names the image whose build access it has."""
        source_key = self._upload(files) if files else None
        image = ImageSettings(spec=spec, source_key=source_key, **fields)
        settings = self._store.settings.current().model_copy(update={"debian_mirror": self._mirror, **(settings or {})})
        lines, started = [], time.monotonic()

        def log(line):
            lines.append(line)
            print(f"{time.monotonic() - started:6.2f} {line}", file=sys.stderr)

        options = {"previous": previous, "log": log, "login": login, "access": Grantee("build", access or name)}
        try:
            self.builder.build(
                name, version, image, settings, workspace=lambda: self._workspace(access or name), **options
            )
        except BuildError as error:
            return str(error), lines, None, error.step
        stored = self._store.s3.get_object(Bucket=BUCKET, Key=manifest_key(name, version))["Body"].read()
        return None, lines, VersionManifest.model_validate_json(stored), None

    def put(self, key, content):
        self._store.s3.put_object(Bucket=BUCKET, Key=key, Body=content)

    def set_mirror(self, mirror):
        self._mirror = mirror

    def checkpoint(self, workspace_id, snapshot_id):
        with self.cache.draft(snapshot_id) as folder:
            self.driver.capture(workspace_id, folder, memory=True, resume=True)
            self.driver.seal(folder)

    def _trusted_ca(self):
        return authorities_to_trust(self._machine, self._store) if self._machine.proxy_ca_file.exists() else ""

    def _upload(self, files):
        """Those that begin with #! are executable."""
        buffer, key = io.BytesIO(), f"sources/{uuid.uuid4().hex}.tar"
        with tarfile.open(fileobj=buffer, mode="w") as archive:
            for path, content in files.items():
                member = tarfile.TarInfo(path)
                member.size, member.mode = len(content), 0o755 if content.startswith(b"#!") else 0o644
                archive.addfile(member, io.BytesIO(content))
        self._store.s3.put_object(Bucket=BUCKET, Key=key, Body=buffer.getvalue())
        return key

    @contextmanager
    def _workspace(self, name):
        place = {"host": "i-1", "address": "127.0.0.1", "cpus": 1, "memory_mib": 1, "disk_mib": 1}
        record = Workspace(
            id=new_workspace_id(), state="running", image=name, version="", build=name, ends_at=2**32, **place
        )
        self._store.workspaces.add(record)
        try:
            yield record.id
        finally:
            self.driver.stop(record.id)


def main(driver, machine, address, mirror):
    checks.BUILT_IN_SERVICE_SECONDS = 3 * LONG_TIMEOUT  # in an emulated host, Docker takes minutes to start
    step_cache.UPLOAD_DELAY_SECONDS = 0
    is_shared = "AWS_ENDPOINT_URL" in os.environ
    with nullcontext() if is_shared else mock_aws(), Listener(address, backlog=64) as listener:
        store = Store.connect(TABLE, BUCKET, "us-east-1") if is_shared else create_store()
        agent = _Agent(driver, Machine.model_validate_json(machine), store, mirror)
        print(flush=True)
        while True:
            threading.Thread(target=answer, args=(agent, listener.accept())).start()


if __name__ == "__main__":
    main(*sys.argv[1:])
