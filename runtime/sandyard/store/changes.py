"""Requests to compare two disks, and their reports in S3."""

import hashlib
import zlib
from collections.abc import Callable
from typing import TYPE_CHECKING, Literal

from pydantic import ConfigDict, Field
from pydantic.alias_generators import to_camel

from sandyard.spec.base import StoredRecord
from sandyard.spec.runtime.changes import IMAGE_INDEXES_PREFIX, LEASE_PREFIX, REPORTS_PREFIX
from sandyard.spec.units import GIB, MIB
from sandyard.store.objects import Bucket, Objects

if TYPE_CHECKING:
    from types_boto3_lambda import LambdaClient

MAX_PAGE_ENTRIES = 1000
MAX_AT_ONCE = 16  # comparisons for one team, so that none can use up the account's Lambda concurrency

FileType = Literal["file", "directory", "symlink", "fifo", "socket", "device"]
Omission = Literal["binary", "too_large", "total_size", "secret", "git", "not_requested"]

_AS_IN_REPLIES = ConfigDict(alias_generator=to_camel, validate_by_name=True, serialize_by_alias=True)


class Comparison(StoredRecord):
    """What to compare. Snapshots never change, so equal comparisons share one report."""

    team: str
    checkpoint: str
    since: str | None = None  # another checkpoint, in place of the image
    image: str  # the snapshot of the checkpoint's version
    path: str = "/"
    exclude: list[str] = []
    with_diffs: bool = True

    @property
    def name(self) -> str:
        return f"{self.team}/{hashlib.sha256(self.model_dump_json().encode()).hexdigest()}"

    @property
    def lease(self) -> str:
        """The lease that is held while it runs. Each team has `MAX_AT_ONCE` of them."""
        return f"{LEASE_PREFIX}{self.team}#{zlib.crc32(self.name.encode()) % MAX_AT_ONCE}"


class Job(StoredRecord):
    """The event of the function that compares disks."""

    comparison: Comparison
    holder: str  # of the comparison's lease


class FileState(StoredRecord):
    """A file as it is on one of the two disks."""

    type: FileType
    mode: str = Field(description="Its permissions, as four octal digits.")
    uid: int
    gid: int
    size: int
    target: str | None = Field(default=None, description="Where a symbolic link points.")


class Change(StoredRecord):
    """A file or folder that differs between two disks."""

    model_config = _AS_IN_REPLIES

    path: str = Field(description="Absolute. A byte that is not UTF-8 shows as `\\xNN`.")
    path_base64: str | None = Field(default=None, description="The path's bytes, if they are not UTF-8.")
    status: Literal["added", "changed", "removed", "renamed"]
    old_path: str | None = None
    old_path_base64: str | None = None
    before: FileState | None
    after: FileState | None
    diff: str | None = Field(description="In git's format, with paths relative to the request's `path`.")
    omitted: Omission | None = Field(description="Why a file or a link has no diff.")
    masked: bool = Field(description="Whether a secret in the path or the diff was replaced.")


class Page(StoredRecord):
    """One page of a report, or the reason why the comparison ended before it."""

    changes: list[Change] = []
    total: int = 0
    is_last: bool = True
    error: str | None = None


class Reports:
    """Reads and writes comparisons' pages, and the indexes of images that speed comparisons up."""

    def __init__(self, store: Bucket) -> None:
        self._objects = Objects(store)

    def page(self, comparison: Comparison, number: int) -> Page | None:
        body = self._objects.read(_page_key(comparison, number), MIB)
        return None if body is None else Page.model_validate_json(body)

    def put_page(self, comparison: Comparison, number: int, page: Page) -> None:
        self._objects.replace(_page_key(comparison, number), page.model_dump_json().encode())

    def image_index(self, draft: str) -> bytes | None:
        """Return the index of the snapshot with this `Manifest.draft`, or None if it has not been built."""
        return self._objects.read(IMAGE_INDEXES_PREFIX + draft, GIB)

    def put_image_index(self, draft: str, index: bytes) -> None:
        self._objects.replace(IMAGE_INDEXES_PREFIX + draft, index)


class ChangesFunction:
    """Invokes the function that compares disks."""

    def __init__(self, lambda_client: Callable[[], "LambdaClient"]) -> None:
        self._lambda_client = lambda_client

    def start(self, function: str, job: Job) -> None:
        self._lambda_client().invoke(FunctionName=function, InvocationType="Event", Payload=job.model_dump_json())


def _page_key(comparison: Comparison, number: int) -> str:
    return f"{REPORTS_PREFIX}{comparison.name}/{number}.json"
