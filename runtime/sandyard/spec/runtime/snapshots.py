"""The S3 prefixes of snapshots, and the form of a snapshot id."""

import re

SNAPSHOTS_PREFIX = "snapshots/"
# Hosts create objects below these three, and can neither replace nor delete them.
MANIFESTS_PREFIX = SNAPSHOTS_PREFIX + "manifests/"
PACKS_PREFIX = SNAPSHOTS_PREFIX + "packs/"
SECRETS_PREFIX = SNAPSHOTS_PREFIX + "secrets/"  # the values that a trace masks, for each checkpoint
# Only the tick writes below this one.
COLLECTOR_PREFIX = SNAPSHOTS_PREFIX + "collector/"
TOMBSTONES_PREFIX = COLLECTOR_PREFIX + "deleted/"
# But hosts create these: tombstones of snapshots that they are still downloading.
HOLDS_PREFIX = TOMBSTONES_PREFIX + "held/"
COLLECTION_KEY = COLLECTOR_PREFIX + "progress.json"

MAX_ID_LENGTH = 300
_ID = re.compile(r"(images|steps|checkpoints)(/[A-Za-z0-9_][A-Za-z0-9_.+-]*){1,3}")


def checked_id(snapshot_id: str) -> str:
    if len(snapshot_id) > MAX_ID_LENGTH or not _ID.fullmatch(snapshot_id):
        raise ValueError(
            f"{snapshot_id[:MAX_ID_LENGTH]!r} is not a snapshot id: it must be images/, steps/ or checkpoints/ and"
            f" one to three names of letters, digits and _.+-, in at most {MAX_ID_LENGTH} characters"
        )
    return snapshot_id


def is_checkpoint(snapshot_id: str) -> bool:
    """Return whether a snapshot is one workspace's private state. Every other kind is shared between teams."""
    return snapshot_id.startswith("checkpoints/")


def join_fingerprint(*, line: str, exact: str) -> str:
    """Return a host's fingerprint, from a hash that has only its kernel's line and one that has the exact release."""
    return f"{line}-{exact}"


def share_memory(fingerprint: str | None, other: str | None) -> bool:
    """Return whether hosts with these fingerprints can restore each other's memory.

    Earlier releases stored the exact hash alone, so either part may match.
    """
    return fingerprint == other or bool(fingerprint and other and set(fingerprint.split("-")) & set(other.split("-")))
