"""The jailer's arguments, its folder, its cgroups and its namespaces. It neither changes root nor drops privileges."""

import argparse
import ctypes
import json
import os
import re
import subprocess
import sys
from pathlib import Path

from tests.support.firecracker_stand_in import DEBUG_BUILD, EARLY_BUILD
from tests.support.firecracker_stand_in.guest import Guest
from tests.support.firecracker_stand_in.seccomp import install_filter
from tests.support.firecracker_stand_in.vmm import Vmm, run_config_file, serve

_NEW_MOUNTS, _NEW_PIDS = 0x20000, 0x20000000
_SLAVE_RECURSIVELY = 0x84000
_libc = ctypes.CDLL(None)


def parse(arguments):
    jailer = argparse.ArgumentParser(prog="jailer", allow_abbrev=False)
    jailer.add_argument("--id", required=True, type=lambda text: re.fullmatch(r"[A-Za-z0-9-]{1,64}", text)[0])
    jailer.add_argument("--exec-file", required=True, type=lambda text: Path(text).resolve(strict=True))
    jailer.add_argument("--chroot-base-dir", required=True, type=lambda text: Path(text).resolve(strict=True))
    jailer.add_argument("--uid", required=True, type=int)
    jailer.add_argument("--gid", required=True, type=int)
    jailer.add_argument("--netns", required=True, type=open)
    jailer.add_argument("--new-pid-ns", action="store_true")
    jailer.add_argument("--cgroup-version", choices=["1", "2"], default="1")
    jailer.add_argument("--parent-cgroup", required=True, type=lambda text: re.fullmatch(r"[^/.][^.]*", text)[0])
    jailer.add_argument("--cgroup", action="append", default=[])
    vmm = argparse.ArgumentParser(prog="firecracker", allow_abbrev=False)
    vmm.add_argument("--level", choices=["Error", "Warning", "Info", "Debug", "Trace", "Off"])
    vmm.add_argument("--no-api", action="store_true")
    vmm.add_argument("--config-file")
    split = arguments.index("--")
    return jailer.parse_args(arguments[:split]), vmm.parse_args(arguments[split + 1 :])


def join_cgroups(options):
    root = Path("/sys/fs/cgroup")
    if (root / "cgroup.controllers").exists() != (options.cgroup_version == "2"):
        sys.exit("Hierarchy not found")
    for file, value in (setting.split("=") for setting in options.cgroup):
        controller = file.partition(".")[0]
        parent = root / (controller if options.cgroup_version == "1" else "") / options.parent_cgroup
        (parent / options.id).mkdir(parents=True, exist_ok=True)
        if options.cgroup_version == "2":
            (parent / "cgroup.subtree_control").write_text(f"+{controller}")
        (parent / options.id / file).write_text(value)
        (parent / options.id / "cgroup.procs").write_text(str(os.getpid()))


def main(agent_command, *arguments):
    options, vmm_options = parse(list(arguments))
    root = options.chroot_base_dir / options.exec_file.name / options.id / "root"
    (root / "run").mkdir(parents=True)
    os.chown(root, options.uid, options.gid)
    root.chmod(0o700)
    os.chdir(root)
    assert _libc.setns(options.netns.fileno(), 0) == 0
    join_cgroups(options)
    vmm = Vmm(options.uid, Guest(json.loads(agent_command)), (options.exec_file.parent / EARLY_BUILD).exists())
    if vmm_options.no_api:
        return run_config_file(vmm, vmm_options.config_file)
    assert options.new_pid_ns, "the stand-in's guest needs the VMM's end to be its own"
    assert _libc.unshare(_NEW_PIDS) == 0
    if os.fork():
        os._exit(0)
    assert _libc.unshare(_NEW_MOUNTS) == 0
    assert _libc.mount(None, b"/", None, ctypes.c_ulong(_SLAVE_RECURSIVELY), None) == 0
    subprocess.run(["mount", "-t", "proc", "proc", "/proc"], check=True)
    install_filter(allows_everything=(options.exec_file.parent / DEBUG_BUILD).exists())
    return serve(vmm)


if __name__ == "__main__":
    main(*sys.argv[1:])
