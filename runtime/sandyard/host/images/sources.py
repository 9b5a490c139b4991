"""Copies the image's folder, its seed files and a template's uploads from S3 into a build's workspace."""

import hashlib
import os
import re
import stat
import tarfile
import tempfile
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property, partial
from io import BufferedReader
from pathlib import Path
from typing import IO, cast

from botocore.exceptions import ClientError
from s3transfer.exceptions import RetriesExceededError

from sandyard.base_files.errors import BuildError
from sandyard.guest.build import archives
from sandyard.guest.build.archives import Archive, ArchiveError
from sandyard.guest.build.copying import path_below
from sandyard.host.startup.guest import ROOT, Guest
from sandyard.host.startup.services import BUSYBOX
from sandyard.spec.image.recipe import Copy
from sandyard.spec.image.source_folder import MAX_BYTES, MAX_ENTRIES
from sandyard.spec.runtime.settings import ImageSettings
from sandyard.spec.units import GIB, KIB, MIB
from sandyard.store.connect import Store
from sandyard.store.objects import error_code

FOLDER = "/opt/image"
MAX_UPLOAD_BYTES = 5 * GIB  # the most that S3 takes in one request

_MAX_FOLDER_BYTES = MAX_BYTES + 64 * MIB  # with its headers
_IGNORE_FILE, _MAX_IGNORE_BYTES = ".dockerignore", 16 * KIB
_LEADING_STARS = re.compile(r"(?<![^/])\*\*(?=[^/])")  # `**.log` means `**/*.log`


class Sources:
    """The files that a build takes from the image's folder, and their hashes.

    They stay in a tar archive in `scratch`, which must outlive this object. Nothing is unpacked on the host.
    """

    def __init__(self, store: Store, image: ImageSettings, scratch: Path) -> None:
        self._store = store
        self._image = image
        self._scratch = scratch
        # The API checked this limit too, but an upload's URL may be used again afterwards.
        team = store.settings.current().teams.get(image.team) if image.team else None
        self._max_upload = team.templates.max_upload if team and team.templates else MAX_UPLOAD_BYTES
        self._archive = scratch / "source.tar"
        self.seeds: dict[str, str] = {}  # the hashes of those that were read
        self._hashes: dict[str, str] = {}  # of every entry; a folder's is empty
        self._versions: dict[str, str] = {}  # the ETag of each upload
        if image.source_key:
            self._head(image.source_key, "the image's folder", min(_MAX_FOLDER_BYTES, self._max_upload))
            with self._archive.open("wb") as file:
                self._download(store.bucket, image.source_key, "the image's folder", file)
            self._hash_entries()
        else:
            self._join(image.context_keys)
            self._hash_entries()
        seeds = image.spec.seed_files
        in_folder = self._hashes if image.source_key else {}  # a context is for COPY alone
        self.files = {name: checksum for name, checksum in in_folder.items() if checksum and name not in seeds}

    def version_of(self, step: Copy) -> object:
        """Return a value that changes whenever a COPY step's files do, for the step's cache key."""
        if step.upload:
            self._versions[step.upload] = self._head(step.upload, f"COPY {step.source}", self._max_upload)
            return self._versions[step.upload]
        # A source with a variable, a quote or an escape is known only when its step runs.
        source = "." if re.search(r"""[$"'\\]""", step.source) else step.source
        return sorted((name, self._hashes[name]) for name in self._matching(source))

    @contextmanager
    def archive_for(self, upload: str | None, source: str) -> Iterator[tuple[int, Iterator[bytes]]]:
        """Yield the size and the content of a COPY's archive: its upload, or the folder's files that match."""
        with tempfile.TemporaryFile(dir=self._scratch) as file:
            if upload:
                self._head(upload, "its files", self._max_upload)
                self._download(self._store.bucket, upload, "its files", file)
                if self._head(upload, "its files", self._max_upload) != self._versions[upload]:
                    raise BuildError("its files were uploaded again during the build; build again")
            else:
                self._repack(self._matching(source), file)
            yield os.fstat(file.fileno()).st_size, _chunks(file)

    def copy_folder(self, guest: Guest) -> None:
        """Copy the image's folder, without its seed files, to `FOLDER` in the workspace."""
        if not self.files:
            return
        with tempfile.TemporaryFile(dir=self._scratch) as file:
            self._repack(self._hashes.keys() - self._image.spec.seed_files, file)
            argv = [BUSYBOX, "sh", "-ec", 'mkdir -p "$0"; tar -x -m -C "$0"', FOLDER]
            guest.run(f"Copying the image's folder to {FOLDER}", argv, user=ROOT, stdin=_chunks(file))

    def seed(self, step: str, path: str) -> Iterator[bytes]:
        """Yield a seed file's content, from the image's folder or else from `seeds_from`, and record its hash."""
        checksum = hashlib.sha256()
        with tarfile.open(self._archive, "r:") as archive, tempfile.TemporaryFile(dir=self._scratch) as spare:
            for chunk in _chunks(self._open_seed(archive, step, path, spare)):
                checksum.update(chunk)
                yield chunk
        self.seeds[path] = checksum.hexdigest()

    def _join(self, keys: Sequence[str]) -> None:
        """Make the archive from those of a context. Where two have the same file, the first counts."""
        room, names = min(_MAX_FOLDER_BYTES, self._max_upload), set[str]()
        with tarfile.open(self._archive, "w") as joined:
            for key in keys:
                self._head(key, "the local files", room)
                with tempfile.TemporaryFile(dir=self._scratch) as file:
                    self._download(self._store.bucket, key, "the local files", file)
                    room -= _add_new_entries(file, joined, names)

    def _hash_entries(self) -> None:
        """Hash the entries in the archive of the image's folder.

        Anyone with an API key may have sent it, so it is checked as a template's upload is.
        """
        size = self._archive.stat().st_size
        try:
            with self._archive.open("rb") as file, archives.opened(file, size, may_be_gzip=False) as archive:
                for count, member in enumerate(archive, 1):
                    if count > MAX_ENTRIES:
                        raise ArchiveError(f"it has more than the limit of {MAX_ENTRIES} files and folders")
                    self._hashes[member.name] = _hash(archive, member)
        except ArchiveError as error:
            raise BuildError(f"the image's folder cannot be used: {error}") from None

    def _matching(self, source: str) -> set[str]:
        """Return the names in the folder that a COPY's source matches and .dockerignore does not."""
        matches = (name for name in self._hashes if path_below(source, name) is not None)
        return {name for name in matches if not self._is_ignored(name)}

    def _is_ignored(self, name: str) -> bool:
        verdicts = (ignores for pattern, ignores in self._ignore_rules if path_below(pattern, name) is not None)
        return next(verdicts, False)

    @cached_property
    def _ignore_rules(self) -> list[tuple[str, bool]]:
        """Return the patterns of .dockerignore, last first, each with whether it leaves files out.

        They are matched as a COPY's source is. The libraries make regular expressions, which a crafted line can stall.
        """
        with tarfile.open(self._archive, "r:") as archive:
            file = archive.extractfile(_IGNORE_FILE) if _IGNORE_FILE in archive.getnames() else None
            text = file.read(_MAX_IGNORE_BYTES + 1) if file else b""
        if len(text) > _MAX_IGNORE_BYTES:
            raise BuildError(f"{_IGNORE_FILE} has more than the limit of {_MAX_IGNORE_BYTES // KIB} KiB")
        lines = [line.strip() for line in text.decode("utf-8-sig", "replace").splitlines() if not line.startswith("#")]
        rules = [(line.removeprefix("!").strip(), not line.startswith("!")) for line in reversed(lines)]
        return [(_LEADING_STARS.sub("**/*", pattern), ignores) for pattern, ignores in rules if pattern.strip("./")]

    def _repack(self, names: Collection[str], file: IO[bytes]) -> None:
        with tarfile.open(self._archive, "r:") as archive, tarfile.open(fileobj=file, mode="w") as chosen:
            for member in archive:
                if archives.checked_name(member.name) in names:
                    chosen.addfile(member, archive.extractfile(member) if member.isfile() else None)
        file.seek(0)

    def _head(self, key: str, what: str, most: int) -> str:
        """Return the ETag of an object in the stack's bucket. Raises BuildError if it is missing or too large."""
        try:
            head = self._store.s3.head_object(Bucket=self._store.bucket, Key=key)
        except ClientError as error:
            if error_code(error) not in ("403", "404"):
                raise
            raise BuildError(f"{what}: no files were uploaded, or they have expired; build again") from None
        if head["ContentLength"] > most:
            raise BuildError(f"{what}: the upload has more than the limit of {most // MIB} MiB")
        return str(head["ETag"])

    def _open_seed(self, archive: tarfile.TarFile, step: str, path: str, spare: IO[bytes]) -> IO[bytes]:
        try:
            file = archive.extractfile(path)
        except KeyError:
            file = None
        if file:
            return file
        if not self._image.seeds_from:
            raise BuildError(f"{step}.from: the image's folder has no file {path}, and the stack sets no seeds_from")
        bucket, _, prefix = self._image.seeds_from.removeprefix("s3://").partition("/")
        return self._download(bucket, prefix + path, f"{step}.from", spare)

    def _download(self, bucket: str, key: str, what: str, file: IO[bytes]) -> IO[bytes]:
        """Download a whole object into `file`.

        It is not streamed, as S3 would hang up while a database pauses in reading.
        """
        try:
            self._store.s3.download_fileobj(bucket, key, file)
        except (ClientError, RetriesExceededError) as error:
            raise BuildError(f"{what}: cannot read s3://{bucket}/{key}: {error}") from error
        file.seek(0)
        return file


def _add_new_entries(file: IO[bytes], joined: tarfile.TarFile, names: set[str]) -> int:
    """Copy the entries of an uploaded archive that are not in `names` yet, and return the archive's size."""
    size = os.fstat(file.fileno()).st_size
    try:
        with archives.opened(cast(BufferedReader, file), size, may_be_gzip=False) as archive:
            for _ in archive:  # this checks it all, so that tarfile is then given nothing harmful
                pass
        file.seek(0)
        with tarfile.open(fileobj=file, mode="r:") as checked:
            for member in checked:
                member.name = archives.checked_name(member.name)
                if member.name and member.name not in names:
                    names.add(member.name)
                    if len(names) > MAX_ENTRIES:
                        raise ArchiveError(f"they are more than the limit of {MAX_ENTRIES} files and folders")
                    joined.addfile(member, checked.extractfile(member) if member.isfile() else None)
    except ArchiveError as error:
        raise BuildError(f"the local files cannot be used: {error}") from None
    return size


def _chunks(file: IO[bytes]) -> Iterator[bytes]:
    return iter(partial(file.read, MIB), b"")


def _hash(archive: Archive, member: tarfile.TarInfo) -> str:
    if member.isdir():
        return ""
    checksum = hashlib.sha256(member.linkname.encode(errors="surrogateescape"))
    if not member.isfile():
        return checksum.hexdigest()
    for chunk in archive.chunks(member):
        checksum.update(chunk)
    return checksum.hexdigest() + ("+x" if member.mode & stat.S_IXUSR else "")
