"""The format of a stored snapshot: a small manifest, an index of its files' extents, and packs of compressed chunks."""

import hashlib
from bisect import bisect_right
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, islice, takewhile
from typing import Annotated, Literal, NamedTuple, Self

from pydantic import AfterValidator, Field, StringConstraints, ValidationError, model_validator

from sandyard.spec.base import StoredRecord
from sandyard.spec.runtime.snapshots import checked_id, is_checkpoint
from sandyard.spec.units import GIB, KIB, MIB
from sandyard.store.snapshots.index import BLOCK as BLOCK
from sandyard.store.snapshots.index import NO_PACK, RECORD

MAX_CHUNK = 256 * KIB
MAX_PACK = 8 * MIB
MAX_FILES = 64
MAX_FILE_SIZE = 2048 * GIB
MAX_EXTENTS = 4_000_000
MAX_MANIFEST = 16 * MIB

# An upload that takes longer is given up. The collector leaves it twice as long.
MAX_UPLOAD_SECONDS = 3 * 3600
# The greatest age at which an interrupted upload's packs are reused. That leaves time for one more attempt.
MAX_RESUME_SECONDS = MAX_UPLOAD_SECONDS / 2
# A pack is kept whole for the sake of any chunk in it, so one that is mostly dead is not borrowed from.
_MIN_LIVE_SHARE = 0.25

SnapshotId = Annotated[str, AfterValidator(checked_id)]
Token = Annotated[str, StringConstraints(pattern=r"^[0-9a-f]{32}$")]
# Below PACKS_PREFIX, and there below the random name of the upload that wrote it.
PackName = Annotated[str, StringConstraints(pattern=r"^[0-9a-f]{32}/([0-9]{1,9}|index)$")]


class SnapshotError(Exception):
    """A snapshot cannot be read or written."""


class SnapshotMissingError(SnapshotError):
    """There is no snapshot with that id."""


class SnapshotCorruptError(SnapshotError):
    """A part of a snapshot is missing, malformed or fails its checksum."""


class SnapshotExistsError(SnapshotError):
    """Another snapshot already has that id."""


class Chunk(NamedTuple):
    """A compressed piece of a file: its SHA-256, and its position and stored length in a pack."""

    digest: bytes
    pack: str
    position: int
    stored: int


class Extent(NamedTuple):
    """A range of bytes in a file, and the chunk that has its content."""

    start: int
    end: int
    chunk: Chunk | None  # None: zeros, where the base has data


class WorkingSetNames(NamedTuple):
    """The names of a snapshot's working sets among the packs, best first. Either may be missing."""

    recorded: str
    inherited: str


class File(StoredRecord):
    """One file of a snapshot, and how many extents it has in the index."""

    name: Annotated[str, StringConstraints(pattern=r"^[A-Za-z0-9_][A-Za-z0-9_.-]{0,99}$")]
    size: int = Field(ge=0, le=MAX_FILE_SIZE)
    extents: int = Field(default=0, ge=0)


class Base(StoredRecord):
    """The snapshot that a checkpoint stores its differences from."""

    id: SnapshotId
    draft: Token


class Manifest(StoredRecord):
    """The description of a snapshot: its files, its base, and the packs that have its data."""

    format: Literal[1] = 1
    id: SnapshotId
    draft: Token  # tells apart different snapshots that were given one id
    base: Base | None  # what no extent covers is as in the base's file of the same name, or else zero
    files: list[File] = Field(max_length=MAX_FILES)
    packs: dict[PackName, Annotated[int, Field(gt=0, le=MAX_PACK)]]  # with their sizes
    index: PackName
    index_sha256: str
    stored_bytes: int = Field(ge=0)

    @model_validator(mode="after")
    def _is_possible(self) -> Self:
        if len({file.name for file in self.files}) < len(self.files):
            raise ValueError("two files have one name")
        if self.index_size > MAX_EXTENTS * RECORD.size:
            raise ValueError(f"it has more than {MAX_EXTENTS} extents")
        if self.base and (is_checkpoint(self.base.id) or not is_checkpoint(self.id)):
            raise ValueError("only a checkpoint has a base, and no checkpoint is one")
        return self

    @property
    def index_size(self) -> int:
        return sum(file.extents for file in self.files) * RECORD.size

    @property
    def working_sets(self) -> WorkingSetNames:
        upload = self.index.partition("/")[0]
        return WorkingSetNames(f"{upload}/working-set", f"{upload}/inherited-working-set")


def explain(error: ValidationError) -> str:
    first = error.errors()[0]
    return f"{'.'.join(map(str, first['loc']))[:100]!r}: {first['msg']}" if first["loc"] else first["msg"]


def parse_manifest(body: bytes, what: str) -> Manifest:
    if len(body) > MAX_MANIFEST:
        raise SnapshotCorruptError(f"the manifest of {what} is larger than {MAX_MANIFEST // MIB} MiB")
    try:
        return Manifest.model_validate_json(body)
    except ValidationError as error:
        raise SnapshotCorruptError(f"the manifest of {what} cannot be read: {explain(error)}") from None


def borrowable_chunks(manifest: Manifest, extents: Mapping[str, list[Extent]]) -> list[Chunk]:
    """Return the chunks of a stored snapshot that a new one may refer to, instead of storing them again."""
    chunks = {extent.chunk for of_file in extents.values() for extent in of_file if extent.chunk}
    live: Counter[str] = Counter()
    for chunk in chunks:
        live[chunk.pack] += chunk.stored
    return [chunk for chunk in chunks if live[chunk.pack] >= _MIN_LIVE_SHARE * manifest.packs[chunk.pack]]


def pack_index(extents: Mapping[str, list[Extent]], packs: Mapping[str, int]) -> bytes:
    """Serialize every file's extents as a snapshot's binary index."""
    numbers = {name: number for number, name in enumerate(packs)}
    return b"".join(
        RECORD.pack(start, end - start, numbers[chunk.pack], chunk.position, chunk.stored, chunk.digest)
        if chunk
        else RECORD.pack(start, end - start, NO_PACK, 0, 0, b"")
        for of_file in extents.values()
        for start, end, chunk in of_file
    )


@dataclass(frozen=True)
class Contents:
    """A snapshot's manifest together with its binary index."""

    manifest: Manifest
    index: bytes | memoryview

    def extents(self) -> dict[str, list[Extent]]:
        """Return each file's extents, validated to be in order, disjoint, block-aligned and within their files and
        packs.
        """
        self.verify()
        records = RECORD.iter_unpack(self.index)
        return {file.name: list(self._checked(file, islice(records, file.extents))) for file in self.manifest.files}

    def extents_of(self, name: str) -> Iterator[Extent]:
        """Yield one file's extents, validated as by `extents`. The caller has verified the index."""
        first, file = next((first, file) for first, file in self._files if file.name == name)
        records = memoryview(self.index)[first * RECORD.size : (first + file.extents) * RECORD.size]
        return self._checked(file, RECORD.iter_unpack(records))

    def extent(self, number: int) -> tuple[str, Extent]:
        """Return the extent with this place in the verified index, and its file's name."""
        file = next(file for first, file in self._files if first <= number < first + file.extents)
        return file.name, next(self._checked(file, iter([RECORD.unpack_from(self.index, number * RECORD.size)])))

    @cached_property
    def _files(self) -> list[tuple[int, File]]:
        """The files, each after the number of its first extent."""
        files = self.manifest.files
        return list(zip(accumulate((file.extents for file in files), initial=0), files, strict=False))

    @cached_property
    def _packs(self) -> list[tuple[str, int]]:
        return list(self.manifest.packs.items())

    def verify(self) -> None:
        """Raise SnapshotCorruptError unless the index is the one that the manifest names."""
        manifest = self.manifest
        if len(self.index) != manifest.index_size or hashlib.sha256(self.index).hexdigest() != manifest.index_sha256:
            raise SnapshotCorruptError(f"the index of {manifest.id} does not match its checksum")

    def _checked(self, file: File, records: Iterator[tuple[int, int, int, int, int, bytes]]) -> Iterator[Extent]:
        packs, reached = self._packs, 0
        for start, length, number, position, stored, digest in records:
            end = start + length
            in_file = (
                reached <= start < end <= file.size and not start % BLOCK and (end == file.size or not end % BLOCK)
            )
            in_pack = 0 <= number < len(packs) and length <= MAX_CHUNK and 0 < stored <= packs[number][1] - position
            if not in_file or not (in_pack or number == NO_PACK):
                raise SnapshotCorruptError(f"{self.manifest.id} has an impossible extent at {start} of {file.name}")
            yield Extent(start, end, Chunk(digest, packs[number][0], position, stored) if in_pack else None)
            reached = end


class FileExtents:
    """One file's extents, for a reader that needs few of them. They are looked up in the index, and checked then."""

    def __init__(self, contents: Contents, name: str) -> None:
        contents.verify()
        files = contents.manifest.files
        if (place := next((place for place, file in enumerate(files) if file.name == name), None)) is None:
            raise SnapshotCorruptError(f"{contents.manifest.id} has no {name}")
        self._contents, self._file = contents, files[place]
        self._records = memoryview(contents.index)[sum(file.extents for file in files[:place]) * RECORD.size :]
        self.size = self._file.size

    def within(self, start: int, end: int) -> Iterator[Extent]:
        """Yield the extents that overlap a range of bytes, in order."""
        numbers = range(self._file.extents)
        first = bisect_right(numbers, start, key=lambda number: sum(self._record(number)[:2]))
        overlapping = takewhile(lambda record: record[0] < end, map(self._record, numbers[first:]))
        return self._contents._checked(self._file, overlapping)

    def _record(self, number: int) -> tuple[int, int, int, int, int, bytes]:
        return RECORD.unpack_from(self._records, number * RECORD.size)
