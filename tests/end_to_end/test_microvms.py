"""The unmodified E2B SDK against the real API handler and host processes, on real microVMs."""

import os
import subprocess
import sys
import time
from contextlib import ExitStack
from pathlib import Path

import pytest
from e2b import CommandExitException, Sandbox

from sandyard.base_files.filesystem import build_filesystem
from sandyard.host.drivers.base import ROOT_DRIVE
from sandyard.host.images.fetcher import version_id
from sandyard.host.snapshot_cache import SnapshotCache
from sandyard.spec.egress.policy import EgressConfig, compile_policy
from sandyard.spec.runtime.host import (
    CONFIG_DIR_VARIABLE,
    GATEWAY_PORT,
    HOST_FILE,
    HOST_PROCESSES,
    MACHINE_FILE,
    HostConfig,
)
from sandyard.spec.runtime.settings import ImageSettings, TeamSettings
from sandyard.spec.units import MIB
from tests.support.control_plane.platform import make_settings, publish, serve_api
from tests.support.control_plane.records import released
from tests.support.egress.egress_lab import PUBLIC, egress_lab
from tests.support.host.driver_rig import IMAGE
from tests.support.host.machine import debian_mirror
from tests.support.host.releases import serve_folder
from tests.support.waiting import LONG_TIMEOUT, eventually

pytestmark = pytest.mark.firecracker


def policy_for(trusted_ca=None):
    return compile_policy(EgressConfig(groups={"web": ["www.test"]}), {}, teams={"red": ["web"]})


def start_processes(lab):
    host = lab.host
    config = HostConfig.model_validate_json((host.folder / HOST_FILE).read_text())
    machine = host.machine.model_copy(update={"firecracker_dir": Path(os.environ["FIRECRACKER_DIR"])})
    (host.folder / HOST_FILE).write_text(config.model_copy(update={"driver": "firecracker"}).model_dump_json())
    (host.folder / MACHINE_FILE).write_text(machine.model_dump_json())
    environment = os.environ | {
        CONFIG_DIR_VARIABLE: str(host.folder),
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{lab._store_port}",
    }
    for process in HOST_PROCESSES:
        # A checkout or a Python below /root is out of other users' reach.
        uid = process.uid if host.popen([sys.executable, "-c", "import sandyard"], uid=process.uid).wait() == 0 else 0
        machine.state_dir(process).mkdir(exist_ok=True)
        os.chown(machine.state_dir(process), uid, uid)
        argv = [sys.executable, "-m", "tests.support.stack.slow_host_process", process.name]
        host.popen(argv, uid=uid, env=environment | {"HOME": "/"})


def release_image(lab):
    """As if the host had just built its disk. The host then boots it, and saves and uploads its memory."""
    store, machine = lab.store, lab.host.machine
    images = {"base": ImageSettings(spec=IMAGE)}
    publish(store, make_settings(images, egress=policy_for(), debian_mirror=debian_mirror()))
    store.releases.forget("base")
    version = released(store)
    cache = SnapshotCache(machine.model_copy(update={"data_dir": lab.host.path(machine.data_dir)}), store)
    with cache.draft(version_id("base", version.id)) as folder:
        drive = build_filesystem(IMAGE, machine.cache_dir, debian_mirror())
        subprocess.run(["cp", drive, folder / ROOT_DRIVE], check=True)
    store.hosts.register(machine.instance_id, time.time())
    store.hosts.set_pool_targets(machine.instance_id, {version.name: 0})


def holds_the_image(store):
    (host,) = store.hosts.all()
    assert host.versions, host
    return host.state(time.time()) == "ready"


@pytest.fixture(scope="module")
def lab():
    with egress_lab(policy_for) as lab, lab.host.network(), ExitStack() as stack:
        patch = stack.enter_context(pytest.MonkeyPatch.context())
        patch.setattr("sandyard.store.hosts.model.SILENT_AFTER_SECONDS", LONG_TIMEOUT)
        patch.setattr("sandyard.scheduler.lifecycle.deadline.WAIT_SECONDS", LONG_TIMEOUT)
        store = lab.store
        for made_up in store.hosts.all():
            store.hosts.forget(made_up.id, time.time())
        release_image(lab)
        start_processes(lab)
        eventually(lambda: holds_the_image(store), 3 * LONG_TIMEOUT, 5)

        patch.setenv("E2B_API_URL", stack.enter_context(serve_api(store)))
        patch.setenv("E2B_SANDBOX_URL", f"http://{lab.host.machine.address}:{GATEWAY_PORT}")
        patch.setenv("E2B_API_KEY", store.api_keys.create("red", "tests", time.time()))
        yield lab


@pytest.fixture
def box(lab):
    with Sandbox.create("base", timeout=3600, envs={"FROM_CREATE": "yes"}, request_timeout=LONG_TIMEOUT) as box:
        yield box


def run(box, command):
    return box.commands.run(command, timeout=LONG_TIMEOUT).stdout


def test_create_command_files_and_kill(lab, box):
    box.files.write("hello.py", "print(6 * 7)")
    assert run(box, "python3 hello.py | tee answer") == "42\n"
    assert box.files.read("answer") == "42\n"
    content = os.urandom(300_000)
    box.files.write("/tmp/random", content)
    assert box.files.read("/tmp/random", format="bytes") == content
    assert run(box, "echo $USER $FROM_CREATE $GREETING") == "user yes hello 'there'\n"
    assert "FIRECK" in run(box, "sudo grep -ao FIRECK /sys/firmware/acpi/tables/DSDT")
    with pytest.raises(CommandExitException) as failure:
        run(box, "echo no >&2; exit 3")
    assert (failure.value.exit_code, failure.value.stderr) == (3, "no\n")

    socket = lab.host.agent_socket(box.sandbox_id)
    assert box.kill()
    assert not box.is_running()
    eventually(lambda: not socket.exists(), LONG_TIMEOUT, 1)


def test_the_guest_reaches_an_allowed_name_and_no_other(lab, box, tmp_path):
    (tmp_path / "greeting").write_text("hello from outside")
    with serve_folder(tmp_path, (PUBLIC, 80)):
        lab.lookups.clear()  # the server has just asked for its own name
        assert run(box, "curl -fsS http://www.test/greeting") == "hello from outside"
        assert run(box, "curl -s http://evil.test/greeting || echo $?") == "6\n"
        assert "hello from outside" not in run(box, f"curl -s -H 'Host: evil.test' http://{PUBLIC}/greeting || true")
    assert set(lab.lookups) == {"www.test"}


def test_a_background_process_survives_a_pause_and_a_fork(box):
    run(box, "setsid sleep 99999 </dev/null >/dev/null 2>&1 & echo $! >pid")
    its_name = "cat /proc/$(cat pid)/comm"
    assert box.pause()
    box.connect(timeout=3600)
    assert run(box, its_name) == "sleep\n"

    (fork,) = box.fork(count=1, timeout=3600)
    with fork:
        assert run(fork, f"{its_name}; touch only-here") == "sleep\n"
        assert run(box, f"{its_name}; test ! -e only-here") == "sleep\n"


def test_another_size_boots_the_disk_and_then_keeps_its_memory_through_a_pause(lab):
    memory_mb = IMAGE.resources.memory // MIB + 128
    limits = {"red": TeamSettings(images=["base"], max_cpus=2, max_memory_mib=memory_mb)}
    publish(lab.store, lab.store.settings.current().model_copy(update={"teams": limits}))
    with Sandbox.create("base", timeout=3600, cpu_count=2, memory_mb=memory_mb, request_timeout=LONG_TIMEOUT) as box:
        box.files.write("/workspace/file", "text")
        assert run(box, "nproc; stat -c %U /workspace/file") == "2\nuser\n"
        assert memory_mb - 128 < int(run(box, "awk '/MemTotal/ {print int($2 / 1024)}' /proc/meminfo")) <= memory_mb
        run(box, "echo kept >/dev/shm/only-in-memory")
        assert box.pause()
        box.connect(timeout=3600)
        assert run(box, "nproc; cat /dev/shm/only-in-memory") == "2\nkept\n"
