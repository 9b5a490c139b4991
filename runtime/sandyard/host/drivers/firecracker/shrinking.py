"""Has a guest give up what its checkpoint need not store: its disk's free blocks and its cache of files.

A guest may ignore all of this, at the cost of a larger checkpoint. No step waits for long.
"""

import re
import time
from contextlib import suppress
from pathlib import Path

from sandyard.guest import client
from sandyard.host.drivers.firecracker.jail import Jail
from sandyard.host.drivers.firecracker.microvm import BUSYBOX
from sandyard.spec.units import KIB, MIB

STEP_SECONDS = 10
# A smaller cache is kept, since it is uploaded sooner than it would be given back. A small guest's limit is an eighth.
MIN_CACHE = 256 * MIB
# The guest reports about a sixteenth of its free memory every 2 s, and only in blocks of 2 MiB.
_QUIET_SECONDS = 3
_EXPECTED_SHARE = 0.75
_POLL_SECONDS = 0.1

# Blocks count as free only once the journal says so. On a drive without discard, fstrim fails at once.
_TRIM = '"$0" sync -f / && "$0" fstrim /'
# Prints the cache's size in KiB, and drops it. Without a balloon, freed pages would be saved all the same.
_DROP_CACHE = """
set -e
[ -e /sys/bus/virtio/drivers/virtio_balloon/virtio* ]
"$0" awk -v least="$1" '/ctive.file/ {size += $2} END {print size; exit size < least}' /proc/meminfo
echo 1 >/proc/sys/vm/drop_caches
"""


def trim(jail: Jail) -> None:
    """Turn the blocks of deleted files into holes in the drive, if this Firecracker can discard."""
    _run(jail, _TRIM)


def drop_cache(jail: Jail, guest_memory: int) -> None:
    """Drop a large cache of files, and wait while the balloon gives its pages back. They are then saved as zeros."""
    least, held = min(MIN_CACHE, guest_memory // 8), private_memory(jail)
    if held < least:  # its cache is the snapshot's, which a checkpoint does not store again
        return
    dropped = _run(jail, _DROP_CACHE, str(least // KIB))
    if dropped.exit_code or not (size := re.fullmatch(rb"(\d{1,12})\n", dropped.stdout)):
        return
    goal = held - int(size[1]) * KIB * _EXPECTED_SHARE
    began = shrank_at = time.monotonic()
    while held > goal and time.monotonic() < min(began + STEP_SECONDS, shrank_at + _QUIET_SECONDS):
        time.sleep(_POLL_SECONDS)
        if (latest := private_memory(jail)) <= held - MIB:
            held, shrank_at = latest, time.monotonic()


def private_memory(jail: Jail) -> int:
    """Return how many bytes of memory the VMM holds that are not a file's: what its guest has written, mostly."""
    total = 0
    for pid in jail.slot.cgroup.processes():
        with suppress(OSError):
            total += sum(map(int, re.findall(r"^RssAnon:\s+(\d+)", Path(f"/proc/{pid}/status").read_text(), re.M)))
    return total * KIB


def _run(jail: Jail, script: str, *arguments: str) -> client.Completed:
    argv = [BUSYBOX, "sh", "-c", script, BUSYBOX, *arguments]
    return client.run(jail.slot.agent_socket, argv, user="root", cwd="/", timeout=STEP_SECONDS)
