"""Linux edits a mounted disk. The changes must be those of the tree that it sees, and git must apply them."""

import base64
import random
import shutil
import stat

import pytest

from sandyard.changes.ext4 import Filesystem
from sandyard.changes.stored_disk import StoredDisks
from sandyard.store.snapshots.bucket import Snapshots
from sandyard.store.workspaces.checkpoints import snapshot_of
from tests.support.disks import Disks, listing, run, write_tree

pytestmark = pytest.mark.slow

LINES = "".join(f"line {number}\n" for number in range(2000))
FILES = {
    **{f"{folder}/{name}": f"{folder} {name}\n{LINES}" for folder in ("app", "app/lib", "etc") for name in "abcdef"},
    **{f"many/{number}": f"{number}\n" for number in range(400)},
}
EDITS = r"""
sed -i 's/line 7$/seven/' app/a; printf 'no newline' >>app/b; : >app/c; chmod +x app/d; rm app/e; chown 7:70000 app/f
mv app/lib app/renamed; echo more >>app/renamed/a
rm etc/a; mkdir etc/a; echo inside >etc/a/file; rm etc/b; ln -s a/file etc/b
ln -s "$(printf 'x%.0s' {1..200})" long-link
ln etc/c etc/hard; echo both >>etc/hard; mkfifo fifo; mkdir empty; : >empty-file; printf 'dos\r\nlines\r' >crlf
for name in 'a b' $'tab\there' $'new\nline' 'quo"te' 'back\slash' é $'\xff' $'\e[2J' -dash; do echo odd >"./$name"; done
: >'empty with space'; printf '\f\v\x1c\n--- a/x\n' >separators
chattr -e etc/d; echo mapped >>etc/d; rm many/1*; seq 1000 1400 | sed 's,^,many/,' | xargs touch
cp etc/e same; mv same etc/e; touch etc/f
"""


def path_of(text, encoded):
    return base64.b64decode(encoded) if encoded else text.encode()


def as_git_sees(tree):
    kept = {path: each for path, each in listing(tree).items() if stat.S_ISREG(each[0]) or stat.S_ISLNK(each[0])}
    return {path: (stat.S_IFMT(mode), mode & stat.S_IXUSR, content) for path, (mode, _, _, content) in kept.items()}


def check(changes, before, after):
    old, new = listing(before), listing(after)
    named = {path_of(each.path, each.path_base64) for each in changes}
    named |= {path_of(each.old_path, each.old_path_base64) for each in changes if each.old_path}
    assert named == {path for path in old.keys() | new.keys() if old.get(path) != new.get(path)}

    patched = before.with_name("patched")
    shutil.rmtree(patched, ignore_errors=True)
    run("cp", "-a", before, patched)
    run("git", "apply", "--allow-empty", cwd=patched, input="".join(each.diff or "" for each in changes).encode())
    assert as_git_sees(patched) == as_git_sees(after)


@pytest.fixture
def tree(tmp_path):
    (write_tree(tmp_path / "tree", FILES) / "lost+found").mkdir(0o700)
    return tmp_path / "tree"


@pytest.mark.parametrize("features", ["64bit", "^64bit,^metadata_csum,^resize_inode,meta_bg"])
def test_every_kind_of_edit_is_found_and_applies(store, tmp_path, tree, features):
    disks = Disks(store, tmp_path, tree, options=["-O", features, "-g", "2048"])
    checkpoint, edited = disks.checkpoint_mounted(EDITS)
    assert list(Filesystem(StoredDisks(Snapshots(store), 60).open(snapshot_of(checkpoint))).journaled)
    check(changes := disks.changes(checkpoint), tree, edited)
    moved = {each.path: (each.status, each.old_path) for each in changes}
    assert moved["/app/renamed/b"] == ("renamed", "/app/lib/b")

    later, edited_again = disks.checkpoint_mounted("mv etc/b link; ln -sfn other long-link; rm -r etc/a; echo >etc/a")
    check(disks.changes(later, since=checkpoint), edited, edited_again)
    check(disks.changes(checkpoint, since=later), edited_again, edited)


def test_random_edits_are_found_from_the_image_and_from_each_checkpoint(store, tmp_path, tree):
    chance, disks, earlier = random.Random(0), Disks(store, tmp_path, tree), [(None, tree)]
    paths = [*list(FILES)[:24], "app", "app/lib", "etc", "new", "app/new", "etc/new"]
    edits = [
        *("echo $RANDOM >>{0}", "seq 9000 >{0}", "rm -r {0}", "mv -T {0} {1}", "mkdir {0}", "ln {0} {1}", "cp {0} {1}"),
        *("chmod u+x {0}", "sync -f .", "[ -s {0} ] && printf X | dd of={0} conv=notrunc", "touch -d 2001-01-01 {0}"),
    ]
    for round_number in range(4):
        steps = [chance.choice(edits).format(*chance.sample(paths, 2)) + " || true" for _ in range(30)]
        checkpoint, edited = disks.checkpoint_mounted("\n".join([f"RANDOM={round_number}", *steps]))
        for since, before in dict([earlier[0], earlier[-1]]).items():
            check(disks.changes(checkpoint, since=since), before, edited)
        earlier.append((checkpoint, edited))


def test_sparse_and_scattered_files_are_compared_by_their_content(store, tmp_path, tree):
    disks = Disks(store, tmp_path, tree)
    scatter = "for n in $(seq 0 2 800); do printf x | dd of={} bs=4096 seek=$n conv=notrunc status=none; done"
    first, _ = disks.checkpoint_mounted(f"{scatter.format('one')}; cp one two; truncate -s 1M zeros")
    rewrite = "cp --sparse=never one copy; mv copy one; fallocate -l 1M zeros"
    second, _ = disks.checkpoint_mounted(f"{rewrite}; printf y | dd of=two bs=4096 seek=701 conv=notrunc")
    assert [(each.path, each.omitted) for each in disks.changes(second, since=first)] == [("/two", "binary")]
