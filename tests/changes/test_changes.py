"""Comparisons of real ext4 disks, which debugfs edits."""

import json
import os
import random
from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sandyard.changes import entries, report, trees, unified_diff
from sandyard.changes.errors import ComparisonError
from sandyard.changes.ext4 import Filesystem
from sandyard.changes.unified_diff import Version
from sandyard.store.changes import Reports
from sandyard.store.snapshots.format import BLOCK
from sandyard.store.traces.secrets import CheckpointSecrets, TraceSecrets
from tests.support.disks import Disks, comparison_of, run, write_tree

FILES = {"app/main.py": "print('the original')\n", "app/.git/HEAD": "main\n", "etc/motd": "hello\n"}


@pytest.fixture
def disks(store, tmp_path):
    return Disks(store, tmp_path, write_tree(tmp_path / "tree", FILES), size="8M")


def summary(changes):
    return [(each.status, each.path, each.omitted) for each in changes]


def test_a_file_is_found_though_nothing_but_its_data_block_was_written(disks):
    with disks.disk.open("r+b") as disk:
        os.pwrite(disk.fileno(), b"tampered", disk.read().index(b"original"))
    [change] = disks.changes(disks.checkpoint(), path="/app")
    assert (change.status, change.path) == ("changed", "/app/main.py")
    assert change.diff == (
        "diff --git a/main.py b/main.py\n--- a/main.py\n+++ b/main.py\n"
        "@@ -1 +1 @@\n-print('the original')\n+print('the tampered')\n"
    )


def test_new_times_or_the_same_content_written_again_are_no_change(disks):
    assert disks.changes(disks.checkpoint("sif /etc/motd mtime 20010101", ("/app/main.py", FILES["app/main.py"]))) == []


def test_folders_that_were_not_touched_are_not_read(disks, monkeypatch):
    checkpoint, read, original = disks.checkpoint(("/etc/motd", "bye\n")), [], Filesystem.entries
    monkeypatch.setattr(Filesystem, "entries", lambda *both: read.append(found := original(*both)) or found)
    for is_indexed in (False, True):
        read.clear()
        assert summary(disks.changes(checkpoint)) == [("changed", "/etc/motd", None)]
        assert any(b"main.py" in each for each in read) is not is_indexed


def test_a_checkpoint_that_was_stored_without_its_image_is_compared_all_the_same(disks):
    assert summary(disks.changes(disks.checkpoint("rm /etc/motd", parent=None))) == [("removed", "/etc/motd", None)]


def test_each_file_without_a_diff_says_why(disks, monkeypatch):
    monkeypatch.setattr(entries, "MAX_TOTAL_BYTES", 500_000)
    files = {".env": "A=b\n", ".git/HEAD": "other\n", "huge": "", "latin": b"\xe9\n", "long": "x\n" * 200_000}
    files |= {"nul": b"a\0", "over": "y" * 200_000}
    checkpoint = disks.checkpoint(
        *((f"/app/{name}", each) for name, each in files.items()), "sif /app/huge size 0x10000000000"
    )
    reasons = ["secret", "git", "too_large", "binary", "too_large", "binary", "total_size"]
    assert [(each.omitted, each.diff) for each in disks.changes(checkpoint)] == [(each, None) for each in reasons]
    listed = disks.changes(checkpoint, with_diffs=False, exclude=[".*", "l?ng", "[hno]*"])
    assert summary(listed) == [("added", "/app/latin", "not_requested")]


def test_secrets_are_masked_in_diffs_names_and_links(disks, store):
    secret, shaped = "s3cr3t-value-1", "ghp_" + "a" * 36
    edits = [("/etc/motd", f"{secret} {shaped}\n"), (f"/etc/{secret}", ""), f"symlink /etc/link /{secret}"]
    checkpoint = disks.checkpoint(*edits, ("/etc/plain", "plain\n"))
    TraceSecrets(store).create(checkpoint, CheckpointSecrets(values=[(secret, "KEY")]))
    changes = disks.changes(checkpoint)
    assert [each.masked for each in changes] == [True, True, False, True]
    assert "+[masked:KEY] [masked:token]\n" in changes[1].diff
    assert not any(each in repr(changes) for each in (secret, shaped))

    later = disks.checkpoint(("/etc/motd", "clean\n"))
    assert secret not in repr(disks.changes(later, since=checkpoint))
    TraceSecrets(store).create(later, CheckpointSecrets(is_complete=False))
    assert summary(disks.changes(later, since=checkpoint)) == [("changed", "/etc/motd", "secret")]


@pytest.mark.parametrize(
    ("commands", "options", "message"),
    [
        (["ln /app /app/loop"], {}, "has two names"),
        (["zap_block -o 1080 -l 2 0"], {}, "its superblock"),
        (["sif /etc/motd block[5] 0x7fffffff"], {}, "it uses block"),
        (["sif /etc/motd block[0] 0"], {}, "extent tree is impossible"),
        ([], {"path": "/nowhere"}, "a folder on neither disk"),
        ([f"mkdir /{number}" for number in range(4)], {}, "more than 3 files differ"),
    ],
)
def test_what_cannot_be_compared_is_reported_with_its_cause(disks, store, monkeypatch, commands, options, message):
    monkeypatch.setattr(trees, "MAX_CHANGES", 3 if "files" in message else 100)
    report.write_report(store, comparison := comparison_of(disks.checkpoint(*commands), **options))
    assert message in Reports(store).page(comparison, 0).error


class DiskInMemory:
    def __init__(self, content):
        self._content = content

    def read(self, block, count=1):
        return bytes(self._content[block * BLOCK : (block + count) * BLOCK]).ljust(count * BLOCK, b"\0")

    def differences(self, _other):
        return [(0, 2**48)]


class InThisThread:
    map = map


def test_random_damage_never_raises_another_error(disks):
    sound, chance, refused = disks.disk.read_bytes(), random.Random(0), 0
    used = [at for at in range(0, len(sound), 32) if any(sound[at : at + 32]) and sound[at : at + 32] != b"\xff" * 32]
    for _ in range(300):
        damaged = bytearray(sound)
        for at in chance.sample(used, 20):
            damaged[at + chance.randrange(32)] = chance.choice([0, 1, 0xFF, chance.randrange(256)])
        refused += 1
        with suppress(ComparisonError):
            pair = Filesystem(DiskInMemory(sound)), Filesystem(DiskInMemory(damaged))
            trees.Trees(*pair).differences(b"/", InThisThread)
            refused -= 1
    assert 0 < refused < 300


def test_pages_fit_the_load_balancer_whatever_their_text(disks, store):
    checkpoint = disks.checkpoint(*((f"/etc/{number}", '"\\' * 70_000) for number in range(3)))
    report.write_report(store, comparison := comparison_of(checkpoint))
    pages = [Reports(store).page(comparison, number) for number in range(3)]
    assert [(page.total, page.is_last, bool(page.changes[0].diff)) for page in pages] == [
        (3, is_last, True) for is_last in (False, False, True)
    ]
    assert all(len(json.dumps(json.dumps(page.model_dump()))) < 900_000 for page in pages)


TEXT = st.lists(st.sampled_from(["a\n", "b\n", "c\n", "\n", "d", "\r\n"]), max_size=25).map("".join)


@given(old=TEXT, new=TEXT, steps=st.sampled_from([0, 30, 10_000]))
def test_git_applies_a_diff_however_early_the_search_gave_up(tmp_path_factory, old, new, steps):
    folder = write_tree(tmp_path_factory.mktemp("diff"), {"file": old})
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(unified_diff, "_MAX_STEPS", steps)
        diff = unified_diff.unified_diff(Version(b"file", 0o100644, old), Version(b"file", 0o100644, new))
    run("git", "apply", "--allow-empty", cwd=folder, input=(diff or "").encode())
    assert (folder / "file").read_bytes() == new.encode()
