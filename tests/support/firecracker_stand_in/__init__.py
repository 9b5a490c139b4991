"""Stands in for Firecracker and its jailer where there is neither.

It is as strict as they are about arguments, fields and the order of calls. Its "VM" is the real guest agent in
namespaces, on the drives and the tap that it was given. It saves no memory: a restore starts the agent afresh.
"""

import json
import shlex
import sys
from pathlib import Path

VERSION = "Firecracker v1.17.0-stand-in"
# In a jail: each request that the VMM accepted, and each set-up that the guest got, as lines of JSON.
JOURNAL = "journal"
# With a file of this name beside it, its seccomp filter allows everything, as that of a debug build does.
DEBUG_BUILD = "debug-build"
# With a file of this name beside it, it lacks the fields in `schema.LATER_FIELDS`, as builds before 1.17.0 do.
EARLY_BUILD = "early-build"


def install(folder, agent_command):
    """Make `folder` a `Machine.firecracker_dir`."""
    jailer = [sys.executable, "-S", "-m", f"{__name__}.jailer", json.dumps(agent_command)]
    path = shlex.quote(f"{Path(__file__).parents[3]}:{Path(__file__).parents[3] / 'runtime'}")
    for name, script in {
        "firecracker": f'[ "$1" = --version ] && echo "{VERSION}"',
        "jailer": f'PYTHONPATH={path} exec {shlex.join(jailer)} "$@"',
    }.items():
        (folder / name).write_text(f"#!/bin/sh\n{script}\n")
        (folder / name).chmod(0o755)
    return folder


def record(entry):
    with open(JOURNAL, "a") as journal:
        journal.write(json.dumps(entry) + "\n")
