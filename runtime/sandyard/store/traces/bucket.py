"""Stores traces in S3: as segments while a workspace runs, and as one archive once the tick has compacted them.

A `chain` is the name of the trace of one generation of a workspace: see `segments.chain_name`.
"""

import time
from collections.abc import Collection, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from itertools import islice, takewhile
from typing import NamedTuple

from botocore.exceptions import ClientError

from sandyard.spec.runtime.trace import ARCHIVE_PREFIX, DENIALS_PREFIX, OPEN_PREFIX, SEGMENTS_PREFIX
from sandyard.spec.units import KIB
from sandyard.store.objects import PAGE, Bucket, Objects, error_code
from sandyard.store.traces import archives, denials, segments
from sandyard.store.traces.archives import DamagedTraceError, archive_key, unpack
from sandyard.store.traces.denials import Denial

MAX_TALLIES = 2000
_PARALLEL = 8
_HEAD_BYTES = 64 * KIB  # a segment's index, and usually all the rest of it


class Progress(NamedTuple):
    """The saved progress of compacting a long trace: its gzip data so far, and the last segment that was read."""

    members: bytes = b""
    through: str = ""


class Traces:
    """The traces in the platform's bucket."""

    def __init__(self, store: Bucket) -> None:
        self._s3 = store.s3
        self._bucket = store.bucket
        self._objects = Objects(store)

    def read(self, workspace_id: str, only_host: str | None = None) -> Iterator[bytes]:
        """Yield the stored lines of every generation of a workspace.

        Pass `only_host` if it has never left that host, to save looking on the others.
        """
        markers = self._objects.keys(segments.marker_key(only_host, workspace_id) if only_host else OPEN_PREFIX)
        hosts = {key.split("/")[-1]: key.split("/")[-2] for key in markers if f"/{workspace_id}" in key}
        # Listed second: the tick writes an archive before it deletes the marker.
        archived = [segments.chain_name(workspace_id, each) for each in self.archived_generations(workspace_id)]
        chains = sorted((segments.split_chain_name(name), name) for name in {*hosts, *archived})
        segment_keys = cache(self.segment_keys)
        for name in [name for (owner, _), name in chains if owner == workspace_id]:
            members = self._get(archive_key(name))
            if members is None and name in hosts:
                gathered = b"".join(self.parts(name, keys_naming(name, segment_keys(hosts[name]))))
                # The tick may have compacted it meanwhile, and deleted some of those segments.
                members = self._get(archive_key(name)) or gathered
            yield from unpack(members or b"")

    def archived_generations(self, workspace_id: str) -> list[int]:
        """Return the generations of a workspace that have an archive, in order."""
        keys = [key for mark in ".-" for key in self._objects.keys(ARCHIVE_PREFIX + workspace_id + mark)]
        names = {key.removeprefix(ARCHIVE_PREFIX).partition(".")[0]: key for key in reversed(keys)}
        return sorted(segments.split_chain_name(name)[1] for name, key in names.items() if key == archive_key(name))

    def host_of(self, chain: str, likely: str) -> str:
        """Return the host that has a chain that is not archived, or `likely` if none has."""
        markers = (
            key for prefix in (segments.marker_key(likely, chain), OPEN_PREFIX) for key in self._objects.keys(prefix)
        )
        return next((key.split("/")[-2] for key in markers if key.endswith(f"/{chain}")), likely)

    def recent_denials(self, since_seconds: float) -> list[Denial]:
        """Return recently denied destinations, most frequent first, from at most the newest `MAX_TALLIES` uploads."""
        oldest = denials.tally_key(max(0, int((time.time() - since_seconds) * 1000)))
        keys = islice(takewhile(lambda key: key < oldest, self._objects.keys(DENIALS_PREFIX)), MAX_TALLIES)
        with ThreadPoolExecutor(_PARALLEL) as pool:
            return denials.add_up(filter(None, pool.map(self._get, keys)))

    def create_all(self, objects: Mapping[str, bytes]) -> None:
        """Upload objects in parallel. It is safe to repeat: what exists is left as it is."""
        with ThreadPoolExecutor(_PARALLEL) as pool:
            list(pool.map(self._objects.create, objects, objects.values()))

    def hosts(self) -> set[str]:
        """Return the ids of the hosts that have anything left to compact."""
        paginator = self._s3.get_paginator("list_objects_v2")
        return {
            folder["Prefix"].removeprefix(prefix).rstrip("/")
            for prefix in (OPEN_PREFIX, SEGMENTS_PREFIX)
            for page in paginator.paginate(Bucket=self._bucket, Prefix=prefix, Delimiter="/")
            for folder in page.get("CommonPrefixes", [])
        }

    def open_chains(self, host: str) -> set[str]:
        """Return the chains that a host has begun and the tick has not yet archived."""
        prefix = segments.marker_key(host)
        return {key.removeprefix(prefix) for key in self._objects.keys(prefix)}

    def segment_keys(self, host: str) -> list[str]:
        return list(self._objects.keys(segments.segments_prefix(host)))

    def parts(self, chain: str, segment_keys: Collection[str]) -> list[bytes]:
        """Return a chain's gzip members from these segments, in the same order."""
        with ThreadPoolExecutor(_PARALLEL) as pool:
            return list(filter(None, pool.map(lambda key: self.part(chain, key), segment_keys)))

    def archive(self, host: str, chain: str, members: bytes) -> None:
        """Write a chain's archive and delete its marker, after which its segments may be deleted."""
        if members:
            self._objects.create(archive_key(chain), archives.pack(members))
        self._s3.delete_object(Bucket=self._bucket, Key=segments.marker_key(host, chain))

    def progress(self, chain: str) -> Progress:
        through, _, members = (self._get(_progress_key(chain)) or b"").partition(b"\n")
        return Progress(members, through.decode())

    def save_progress(self, chain: str, progress: Progress) -> None:
        body = progress.through.encode() + b"\n" + progress.members
        self._s3.put_object(Bucket=self._bucket, Key=_progress_key(chain), Body=body)

    def forget_progress(self, chain: str) -> None:
        self._s3.delete_object(Bucket=self._bucket, Key=_progress_key(chain))

    def delete_segments(self, keys: list[str]) -> None:
        """Delete segments. One that S3 fails to delete is found again by a later tick."""
        for first in range(0, len(keys), PAGE):
            batch = keys[first : first + PAGE]
            self._s3.delete_objects(Bucket=self._bucket, Delete={"Objects": [{"Key": k} for k in batch], "Quiet": True})

    def chains_in(self, segment_key: str) -> list[str]:
        return list(self._head(segment_key)[1])

    def part(self, chain: str, segment_key: str) -> bytes | None:
        """Return a chain's gzip member from one segment, if it has one."""
        head, parts = self._head(segment_key)
        if not (where := parts.get(chain)):
            return None
        return head[where.start : where.stop] if where.stop <= len(head) else self._get(segment_key, where)

    def _head(self, key: str) -> tuple[bytes, dict[str, range]]:
        """Return a segment's first bytes, and where each chain's part is. One that is gone has none."""
        head = self._get(key, range(_HEAD_BYTES))
        try:
            return (b"", {}) if head is None else (head, segments.locate(head))
        except ValueError as error:
            raise DamagedTraceError(f"the segment {segments.stamp_of(key)} is damaged") from error

    def _get(self, key: str, only: range | None = None) -> bytes | None:
        try:
            if only is None:
                reply = self._s3.get_object(Bucket=self._bucket, Key=key)
            else:
                reply = self._s3.get_object(Bucket=self._bucket, Key=key, Range=f"bytes={only.start}-{only.stop - 1}")
            return bytes(reply["Body"].read())
        except ClientError as error:
            if error_code(error) == "InvalidRange":
                raise DamagedTraceError(f"the segment {segments.stamp_of(key)} is cut short") from error
            if error_code(error) != "NoSuchKey":
                raise
            return None


def keys_naming(chain: str, segment_keys: list[str]) -> list[str]:
    """Return the keys of the segments that may have a part of this chain."""
    tag = segments.tag(chain)
    return [key for key in segment_keys if tag in key and tag in segments.tags_in(key)]


def _progress_key(chain: str) -> str:
    return f"{ARCHIVE_PREFIX}{chain}.progress-v1"
