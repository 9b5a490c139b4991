"""The manifest of a memory snapshot, and its verification."""

import json
import os
from contextlib import nullcontext

import pytest

from sandyard.host.drivers.firecracker import snapshots
from sandyard.host.drivers.firecracker.snapshots import (
    HASHED_FILES,
    MANIFEST,
    Fingerprint,
    Manifest,
    SnapshotRefusedError,
    Verifier,
)
from sandyard.spec.base import digest
from sandyard.spec.image.model import Resources
from sandyard.spec.runtime.snapshots import join_fingerprint, share_memory
from sandyard.spec.units import MIB, TIB

HERE = Fingerprint(architecture="x86_64", cpu="GenuineIntel 6 173 1", nested=True, kernel="6.8.0", firecracker="v1.18")


@pytest.fixture
def snapshot(tmp_path):
    for name in HASHED_FILES:
        (tmp_path / name).write_text(name)
    snapshots.write_manifest(tmp_path, Manifest(fingerprint=HERE, resources=dict(Resources())), tmp_path)
    Verifier(HERE).hash_pending(tmp_path)
    Verifier(HERE).check(tmp_path, Resources())
    return tmp_path


def assert_refused(snapshot, reason, fingerprint=HERE, **resources):
    with pytest.raises(SnapshotRefusedError, match=reason):
        Verifier(fingerprint).check(snapshot, Resources(**resources))


@pytest.mark.parametrize("name", HASHED_FILES)
@pytest.mark.parametrize(
    "damage", [lambda file: file.write_text(file.name.upper()), lambda file: os.truncate(file, 99)]
)
def test_a_changed_file_is_named(snapshot, name, damage):
    damage(snapshot / name)
    assert_refused(snapshot, f"its file {name} is corrupt")


def test_a_missing_file_is_named(snapshot):
    (snapshot / "memory").unlink()
    assert_refused(snapshot, "no file memory")


@pytest.mark.parametrize("field", Fingerprint.model_fields)
def test_every_part_of_the_fingerprint_must_match(snapshot, field):
    elsewhere = HERE.model_copy(update={field: False if field == "nested" else "other"})
    assert_refused(snapshot, f"made with {field}", elsewhere)


def test_the_resources_must_match(snapshot):
    assert_refused(snapshot, "made with the resources", cpus=3)


@pytest.mark.parametrize("rewrite", [lambda text: text[:40], lambda text: json.dumps(json.loads(text) | {"format": 2})])
def test_a_manifest_that_is_cut_short_or_newer_is_refused(snapshot, rewrite):
    (snapshot / MANIFEST).write_text(rewrite((snapshot / MANIFEST).read_text()))
    assert_refused(snapshot, "manifest")


def test_hashes_depend_on_the_content_and_not_on_the_holes_or_on_an_earlier_file(tmp_path):
    def write(name, offset, data):
        with (tmp_path / name).open("wb") as file:
            file.seek(offset)
            file.write(data)
            file.truncate(TIB)
        return tmp_path / name

    sparse, moved = write("sparse", 2 * MIB + 5000, b"x"), write("moved", 3 * MIB + 5000, b"x")
    dense = write("dense", 0, bytes(2 * MIB + 5000) + b"x" + bytes(2 * MIB))

    assert snapshots.hash_file(sparse) == snapshots.hash_file(dense) != snapshots.hash_file(moved)
    changes = snapshots.list_changes(sparse, moved, snapshots.hash_file(moved))
    assert snapshots.hash_file(sparse, changes) == snapshots.hash_file(sparse)


@pytest.mark.parametrize(
    ("saved_on", "here", "restores"),
    [
        ("6.8.0-1067-aws", "6.8.0-1070-aws", True),
        ("6.8.0-1070-aws", "6.8.0-1067-aws", True),
        ("6.12.48+deb13-cloud-amd64", "6.12.57+deb13-cloud-amd64", True),
        ("6.1.128-3.201.amzn2023.x86_64", "6.1.140-154.222.amzn2023.x86_64", True),
        ("6.8.0-1067-aws", "6.14.0-1067-aws", False),
        ("6.1.0-1067-aws", "6.14.0-1067-aws", False),
        ("6.8.0-1067-aws", "6.8.0-1067-aws-64k", False),
    ],
)
def test_memory_restores_on_any_kernel_of_the_same_line(snapshot, saved_on, here, restores):
    manifest = json.loads((snapshot / MANIFEST).read_text())
    manifest["fingerprint"]["kernel"] = saved_on
    for hashes in manifest["files"].values():
        del hashes["pending"]  # as earlier releases wrote it
    (snapshot / MANIFEST).write_text(json.dumps(manifest))

    with nullcontext() if restores else pytest.raises(SnapshotRefusedError, match="made with kernel"):
        Verifier(HERE.model_copy(update={"kernel": here})).check(snapshot, Resources())


def test_a_fingerprint_of_an_earlier_release_still_matches_its_own_kind_of_host():
    def of(kernel):
        host = HERE.model_copy(update={"kernel": kernel})
        return join_fingerprint(line=digest(host.line()), exact=digest(host))

    stored = digest(HERE)
    assert share_memory(stored, of("6.8.0"))
    assert share_memory(of("6.8.0"), of("6.8.1"))
    assert not share_memory(of("6.8.0"), of("6.9.0"))
    assert not share_memory(stored, of("6.9.0"))
    assert not share_memory(None, of("6.8.0"))
