"""A host's driver, snapshot cache and starter, with their worker processes, in an isolated host. Needs root.

with lab_on(FolderStore(folder), "container") as lab:
    lab.call("starter.start", "one", spec, "images/app/1")
"""

import logging
import os
import signal
import subprocess
import sys
import threading
import uuid
from contextlib import contextmanager, suppress
from multiprocessing.connection import Listener
from pathlib import Path
from types import SimpleNamespace

from sandyard.base_files.agent_drive import AGENT_COMMAND, build_agent_drive
from sandyard.base_files.kernel import build_kernel
from sandyard.guest import client
from sandyard.host.drivers.linux.disks import reflink_files
from sandyard.host.drivers.select import make_driver
from sandyard.host.snapshot_cache import SnapshotCache
from sandyard.host.snapshot_cache.fetcher import FetcherProcesses
from sandyard.host.startup.starter import WorkspaceStarter
from sandyard.spec.runtime.host import Machine
from sandyard.store.connect import client_config, session_with_credentials
from tests.support import firecracker_stand_in
from tests.support.host.driver_server import answer, ask
from tests.support.host.folder_store import BUCKET
from tests.support.host.machine import CACHE_DIR, debian_mirror, isolated_host
from tests.support.waiting import LONG_TIMEOUT, wait_with_backoff


class Lab:
    def __init__(self, host, driver, port):
        self.host, self._driver, self._port = host, driver, port
        self._process = None
        self.restart()

    def restart(self):
        """Kill the process that stands for the host agent, and start another."""
        if self._process:
            self.signal("bulk", signal.SIGCONT)
            self._process.kill()
            self._process.wait()
            wait_with_backoff(lambda: not self.pids("urgent") + self.pids("bulk"), "the fetchers' end with the agent")
            (self.host.machine.run_dir / "fetchers/bulk").unlink(missing_ok=True)
        self._address = str(self.host.folder / f"lab-{uuid.uuid4().hex[:8]}")
        arguments = [self._driver, self.host.machine.model_dump_json(), self._address, debian_mirror()]
        environment = os.environ | {"AWS_ENDPOINT_URL": f"http://127.0.0.1:{self._port}"}
        environment |= {
            "AWS_ACCESS_KEY_ID": "test",
            "AWS_SECRET_ACCESS_KEY": "test",
            "AWS_EC2_METADATA_DISABLED": "true",
        }
        argv = [sys.executable, "-m", __name__, *arguments]
        self._process = self.host.popen(argv, stdout=subprocess.PIPE, env=environment)
        with self._process.stdout as ready:
            assert ready.readline(), "the lab's process did not start"

    def call(self, name, *arguments, **options):
        return ask(self._address, name, arguments, options)

    def shell(self, workspace_id, command):
        return client.run(self.host.agent_socket(workspace_id), ["sh", "-c", command], timeout=LONG_TIMEOUT)

    def output(self, workspace_id, command):
        result = self.shell(workspace_id, command)
        assert result.exit_code == 0, result
        return result.stdout.decode().strip()

    def pids(self, role):
        """Those of this host's processes that are its `urgent` or `bulk` fetcher, or a FUSE `server`."""
        machine, found = self.host.machine, []
        mark = f"{machine.data_dir}/disks/" if role == "server" else f"{machine.run_dir}/fetchers/{role}"
        for file in Path("/proc").glob("[0-9]*/cmdline"):
            with suppress(OSError):
                if b"\0-m\0sandyard.host." in (line := file.read_bytes()) and mark.encode() in line:
                    found.append(int(file.parent.name))
        return found

    def signal(self, role, number):
        for pid in self.pids(role):
            with suppress(ProcessLookupError):
                os.kill(pid, number)

    def hold_bulk_download(self):
        """Stop the bulk fetcher, so that only what a workspace asks for arrives. Killing it lets the download go on."""
        self.call("start_bulk_fetcher")
        wait_with_backoff((self.host.machine.run_dir / "fetchers/bulk").exists, "the bulk fetcher's start")
        self.signal("bulk", signal.SIGSTOP)


@contextmanager
def lab_on(store, kind, scratch=None):
    """`kind` is `container`, `firecracker` or, with a `scratch` folder, `stand-in`."""
    build_agent_drive(CACHE_DIR, debian_mirror())
    fields = {}
    if kind != "container":
        build_kernel(CACHE_DIR, debian_mirror())
        is_real = kind == "firecracker"
        programs = (
            Path(os.environ["FIRECRACKER_DIR"]) if is_real else firecracker_stand_in.install(scratch, AGENT_COMMAND)
        )
        fields = {"firecracker_dir": programs}
    with isolated_host(**fields) as host, store.serving(host.network()) as port:
        yield Lab(host, "container" if kind == "container" else "firecracker", port)


class _Agent:
    def __init__(self, driver, machine, mirror):
        s3 = session_with_credentials("us-east-1").client("s3", config=client_config(read_timeout=60))
        store = SimpleNamespace(s3=s3, bucket=BUCKET)
        self._fetchers = FetcherProcesses(store, machine)
        self.cache = SnapshotCache(machine, store, fetchers=self._fetchers)
        self.driver = make_driver(driver, machine)
        self.driver.open()
        self.driver.prepare_guest(mirror)
        self.starter = WorkspaceStarter(machine, self.driver, self.cache, lambda: "", lambda: mirror)
        wait_with_backoff((self._fetchers.sockets / "urgent").exists)

    def start_bulk_fetcher(self):
        self._fetchers.start("bulk")

    def set_watchdog_timeout(self, seconds):
        self.driver.watchdog.timeout = seconds

    def copy(self, source, snapshot_id, image_id):
        with self.cache.draft(snapshot_id, image_id) as folder:
            reflink_files(source, folder)
        self.cache.upload(snapshot_id)

    def download(self, snapshot_id):
        with self.cache.using(snapshot_id) as folder:
            return folder

    def pause(self, workspace_id, snapshot_id, image_id, like=()):
        """Capture a workspace, stop it and upload the snapshot, as the agent does."""
        with self.cache.draft(snapshot_id, image_id) as folder:
            self.driver.capture(workspace_id, folder, memory=True, resume=False, force=True)
            self.driver.seal(folder)
        self.driver.stop(workspace_id)
        return self.cache.upload(snapshot_id, like)


def main(driver, machine, address, mirror):
    logging.basicConfig()
    agent = _Agent(driver, Machine.model_validate_json(machine), mirror)
    with Listener(address, backlog=64) as listener:
        print(flush=True)
        while True:
            threading.Thread(target=answer, args=(agent, listener.accept())).start()


if __name__ == "__main__":
    main(*sys.argv[1:])
