"""Builds what a microVM boots: Debian 13's cloud kernel, a small initrd, and a read-only drive of kernel modules."""

import lzma
import platform
import shlex
import shutil
import tempfile
from pathlib import Path

from sandyard.base_files.agent_drive import AGENT_COMMAND, MOUNT_POINT, build_interpreter
from sandyard.base_files.cache import cached, key
from sandyard.base_files.errors import BuildError
from sandyard.base_files.programs import debian_tree, make_ext4, run
from sandyard.guest.protocol import VSOCK_PORT

# Raise it when a change here should fetch the kernel again.
RECIPE_VERSION = "1"
KERNEL, INITRD, MODULES_DRIVE = "kernel", "initrd", "modules.ext4"
TAP_ADDRESS, VM_ADDRESS = "198.18.62.1", "198.18.62.2"

_ARCHITECTURES = {"x86_64": "amd64", "aarch64": "arm64"}
_BOOT_MODULES = ["virtio_mmio", "virtio_blk", "virtio_net", "virtio_balloon", "vmw_vsock_virtio_transport"]

# If this fails, the kernel panics and the VMM exits. The drives are in the driver's order.
_INIT = f"""#!/bin/busybox sh
set -e
/bin/busybox --install -s /bin
mount -t devtmpfs devtmpfs /dev
for module in /modules/*; do insmod "$module"; done

mount -t ext4 -o noinit_itable /dev/vda /root
mount -t ext4 -o ro /dev/vdb /root{MOUNT_POINT}
mount -t ext4 -o ro /dev/vdc /root/usr/lib/modules || true  # the guest may have moved the folder
mount -t proc -o nosuid,noexec,nodev proc /root/proc
mount -t sysfs -o nosuid,noexec,nodev sysfs /root/sys
mount -t cgroup2 -o nosuid,noexec,nodev cgroup2 /root/sys/fs/cgroup
mkdir /dev/pts /dev/shm /dev/mqueue
mount -t devpts -o nosuid,noexec,ptmxmode=0666,mode=0620,gid=5 devpts /dev/pts
mount -t tmpfs -o nosuid,nodev,mode=1777 tmpfs /dev/shm
mount -t mqueue -o nosuid,noexec,nodev mqueue /dev/mqueue
ln -s /proc/self/fd /dev/fd
ln -s fd/0 /dev/stdin
ln -s fd/1 /dev/stdout
ln -s fd/2 /dev/stderr

echo {MOUNT_POINT}/bin/modprobe >/root/proc/sys/kernel/modprobe
echo 1 >/root/proc/sys/net/ipv6/conf/eth0/disable_ipv6
ip link set lo up
ip link set eth0 up
ip address add {VM_ADDRESS}/30 dev eth0
ip route add default via {TAP_ADDRESS}

ulimit -H -n 524288
mount --move /dev /root/dev
exec switch_root /root {shlex.join(AGENT_COMMAND)} --vsock {VSOCK_PORT}
"""


def _packages() -> list[str]:
    if platform.machine() not in _ARCHITECTURES:
        raise BuildError(f"microVMs run on {' or '.join(_ARCHITECTURES)}, not on {platform.machine()}")
    # Without liblzma, depmod silently finds that no module needs another.
    return [f"linux-image-cloud-{_ARCHITECTURES[platform.machine()]}", "kmod", "liblzma5"]


def kernel_name() -> str:
    """Return the name of the kernel's folder in a cache. It changes with the recipe, not with Debian's version."""
    return f"kernel-{key(RECIPE_VERSION, _INIT, *_packages(), *_BOOT_MODULES)}"


def build_kernel(cache_dir: Path, mirror: str | None) -> Path:
    """Build `KERNEL`, `INITRD` and `MODULES_DRIVE`, and return their folder in the cache."""

    def fill(folder: Path) -> None:
        with debian_tree(folder, "extract", _packages(), mirror) as tree:
            (modules,) = (tree / "usr/lib/modules").iterdir()
            for merged in ("lib", "lib64"):
                if not (tree / merged).exists():
                    (tree / merged).symlink_to(f"usr/{merged}")
            run("Indexing the kernel's modules", ["chroot", tree, "/usr/sbin/depmod", modules.name])
            shutil.copy(tree / f"boot/vmlinuz-{modules.name}", folder / KERNEL)
            make_ext4(modules.parent, folder / MODULES_DRIVE, writable=False)
            _make_initrd(folder / INITRD, modules, build_interpreter(cache_dir, mirror) / "bin/busybox")

    return cached(cache_dir / kernel_name(), fill)


def _make_initrd(initrd: Path, modules: Path, busybox: Path) -> None:
    with tempfile.TemporaryDirectory(dir=initrd.parent) as scratch:
        tree = Path(scratch)
        for name in ("bin", "dev", "modules", "root"):
            (tree / name).mkdir()
        shutil.copy(busybox, tree / "bin")
        (tree / "init").write_text(_INIT)
        (tree / "init").chmod(0o755)
        for number, module in enumerate(load_order((modules / "modules.dep").read_text(), _BOOT_MODULES)):
            (tree / f"modules/{number:02}.ko").write_bytes(lzma.decompress((modules / module).read_bytes()))
        pack = 'cd "$1" && "$2" find . | "$2" cpio -o -H newc >"$3"'
        run("Packing the initrd", ["sh", "-c", pack, "sh", tree, busybox, initrd])


def load_order(modules_dep: str, wanted: list[str]) -> list[str]:
    """Return the files of the wanted kernel modules, each after those that it needs. A built-in module has none."""
    needs = {}
    for line in modules_dep.splitlines():
        file, _, others = line.partition(":")
        needs[Path(file).name.partition(".")[0]] = [*reversed(others.split()), file]
    return list(dict.fromkeys(file for name in wanted for file in needs.get(name, [])))
