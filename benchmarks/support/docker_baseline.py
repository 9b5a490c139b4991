"""Debian 13's Docker engine, to compare with. It has namespaces and a socket of its own, and no network."""

import os
import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from sandyard.base_files.cache import cached
from sandyard.base_files.programs import debian_tree
from sandyard.local import cgroups
from sandyard.local.linux import in_network
from tests.support.host.machine import CACHE_DIR, debian_mirror

IMAGE = "baseline"
_PACKAGES = ["docker.io", "docker-buildx", "docker-cli"]
_START_SECONDS = 120
_BOOT = """
mount --bind "$1" "$1" && cd "$1"
for shared in dev sys; do mount --rbind /$shared $shared; done
mount -t proc proc proc
for scratch in run tmp; do mount -t tmpfs tmpfs $scratch; done
mkdir run/shared run/old "$2/lib" && mount --bind "$2" run/shared && mount --bind "$2/lib" var/lib
pivot_root . run/old && umount --lazy /run/old
exec dockerd --host unix:///run/shared/socket --iptables=false --ip6tables=false --bridge=none --cgroup-parent "/$3"
"""


class Docker:
    """The `docker` command, connected to the benchmark's own engine."""

    def __init__(self, tree: Path, shared: Path, pid: int) -> None:
        self._pid = pid
        (loader,) = tree.glob("usr/lib/*-linux-gnu/ld-linux-*")
        program: list[str | Path] = [loader, "--library-path", loader.parent, tree / "usr/bin/docker"]
        self._command: list[str | Path] = [*program, "--host", f"unix://{shared}/socket", "--config", shared / "config"]
        (shared / "config").mkdir()
        (shared / "config/cli-plugins").symlink_to(tree / "usr/libexec/docker/cli-plugins")

    def __call__(self, *arguments: str | Path) -> str:
        """Run a docker command, such as `docker("run", "--rm", "--network", "none", IMAGE, "true")`."""
        return subprocess.check_output([*self._command, *arguments], env={}, text=True, stderr=subprocess.PIPE).strip()

    @contextmanager
    def network(self) -> Iterator[None]:
        """Enter the engine's network in this thread. It has only a loopback, from which the engine can pull."""
        with open(f"/proc/{self._pid}/ns/net") as namespace, in_network(namespace.fileno()):
            subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
            yield


@contextmanager
def docker_engine(root_filesystem: Path | None = None) -> Iterator[Docker]:
    """Run a Docker engine with any archive loaded as `IMAGE`. Like the local stack's, its data is temporary."""
    tree, cgroup = _install(), f"sandyard-{os.getpid()}-docker"
    confined = ["setpriv", "--pdeathsig=KILL", "unshare", "--mount", "--net", "--pid", "--ipc", "--uts", "--kill-child"]
    with tempfile.TemporaryDirectory() as scratch, open(log := Path(scratch, "log"), "w") as output:
        argv = [*confined, "sh", "-ec", _BOOT, "boot", str(tree), scratch, cgroup]
        engine = subprocess.Popen(argv, stdout=output, stderr=output, env={"PATH": "/usr/sbin:/usr/bin:/sbin:/bin"})
        try:
            docker, deadline = Docker(tree, Path(scratch), engine.pid), time.monotonic() + _START_SECONDS
            while not _answers(docker):
                if engine.poll() is not None or time.monotonic() > deadline:
                    raise RuntimeError(f"Docker did not start:\n{log.read_text()[-2000:]}")
                time.sleep(0.2)
            if root_filesystem:
                docker("import", root_filesystem, IMAGE)
            yield docker
        finally:
            engine.kill()
            engine.wait()
            cgroups.remove(cgroup)


def _install() -> Path:
    def fill(folder: Path) -> None:
        with debian_tree(folder, "minbase", _PACKAGES, debian_mirror()) as tree:
            tree.rename(folder / "tree")

    return cached(CACHE_DIR.parent / "docker-baseline-2", fill) / "tree"


def _answers(docker: Docker) -> bool:
    with suppress(subprocess.CalledProcessError):
        return bool(docker("version"))
    return False
