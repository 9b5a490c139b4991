"""Real ext4 disks, edited by e2fsprogs or by Linux itself, and stored as an image and its checkpoints."""

import os
import shutil
import stat
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from sandyard.changes.report import find_changes
from sandyard.store.changes import Comparison
from sandyard.store.workspaces.checkpoints import snapshot_of
from tests.support.host.snapshots import cache_in

IMAGE = "images/base/1"
DISK = "root.ext4"

# The disk is copied while it is mounted, as for a checkpoint. So is its tree, as Linux sees it.
_WHILE_MOUNTED = """
mount -o loop,noinit_itable "$1" "$2"
cd "$2"
bash -ec "$5"
sync -f .
cp --sparse=always "$1" "$3"
cp -a . "$4"
"""


def run(*argv, **options):
    done = subprocess.run([os.fspath(each) for each in argv], capture_output=True, **options)
    assert done.returncode == 0, done.stderr.decode(errors="replace")


def write_tree(folder, files):
    folder.mkdir(exist_ok=True)
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return folder


def make_disk(tree, disk, size="32M", options=()):
    run("mkfs.ext4", "-q", "-b", "4096", "-I", "256", *options, "-d", tree, disk, size)
    return disk


def edit_disk(disk, *commands):
    """Run debugfs's commands. A pair of a path and its content writes a file."""
    lines = []
    for number, command in enumerate(commands):
        if isinstance(command, tuple):
            path, content = Path(command[0]), command[1]
            source = write_tree(disk.parent, {f"content-{number}": content}) / f"content-{number}"
            command = f"cd {path.parent}\nrm {path.name}\nwrite {source} {path.name}\ncd /"
        lines.append(command)
    run("debugfs", "-w", "-f", "-", disk, input="\n".join(lines).encode())


def listing(tree):
    """Return the type, mode, owner and content of everything in a tree, by its absolute path there."""
    found = {}
    for folder, folders, files in os.walk(tree):
        for path in (Path(folder, name) for name in folders + files):
            status = path.lstat()
            content = os.readlink(path) if path.is_symlink() else stat.S_ISREG(status.st_mode) and path.read_bytes()
            found[os.fsencode(f"/{path.relative_to(tree)}")] = (status.st_mode, status.st_uid, status.st_gid, content)
    return found


class Disks:
    """An image made of `tree`, a disk that starts as its copy, and checkpoints of that."""

    def __init__(self, store, folder, tree, **options):
        self._store, self._folder = store, folder
        self._cache = cache_in(folder / "cache", store)
        self.disk = make_disk(tree, folder / DISK, **options)
        self._count = 0
        store_disk(self._cache, IMAGE, self.disk)

    def checkpoint(self, *commands, parent=IMAGE):
        """Edit the disk with debugfs, and return the id of a checkpoint of it."""
        edit_disk(self.disk, *commands)
        return self._checkpoint_of(self.disk, parent)

    def checkpoint_mounted(self, script):
        """Run a script in the mounted disk. Return the id of a checkpoint, and a copy of the tree that Linux saw."""
        mount, copy, tree = self._folder / "mount", self._folder / "copy", self._folder / f"tree-{self._count}"
        mount.mkdir(exist_ok=True)
        run("unshare", "--mount", "sh", "-ec", _WHILE_MOUNTED, "sh", self.disk, mount, copy, tree, script)
        self.disk.unlink()  # Linux may still be unmounting it
        shutil.move(copy, self.disk)
        return self._checkpoint_of(self.disk, IMAGE), tree

    def changes(self, checkpoint, **options):
        return changes_of(self._store, checkpoint, **options)

    def _checkpoint_of(self, disk, parent):
        self._count += 1
        store_disk(self._cache, snapshot_of(checkpoint := f"snap-{self._count:020}"), disk, parent)
        return checkpoint


def store_disk(cache, snapshot_id, disk, parent=None):
    with cache.draft(snapshot_id, parent) as draft:
        run("cp", "--reflink=auto", disk, draft / DISK)
    cache.upload(snapshot_id)


def changes_of(store, checkpoint, **options):
    with ThreadPoolExecutor(4) as pool:
        return list(find_changes(store, comparison_of(checkpoint, **options), pool)[1])


def comparison_of(checkpoint, **options):
    return Comparison(team="red", checkpoint=checkpoint, image=IMAGE, **options)
