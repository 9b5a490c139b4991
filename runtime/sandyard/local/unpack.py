"""Unpack the zips of functions and host bundles."""

import hashlib
import io
import sysconfig
import tempfile
import zipfile
from contextlib import suppress
from pathlib import Path

import boto3

LIBRARIES = Path(boto3.__file__).parents[1]  # the cloud's own, which need not be in its Python's site-packages


def unpack(archive: bytes, parent: Path) -> Path:
    """Return a folder below `parent` with the zip's files. Each zip is unpacked once, and the folder is shared."""
    directory = parent / hashlib.sha256(archive).hexdigest()[:16]
    if not directory.exists():
        with tempfile.TemporaryDirectory(dir=parent) as work, zipfile.ZipFile(io.BytesIO(archive)) as zipped:
            partial = Path(work, "code")
            partial.mkdir()
            for member in zipped.infolist():
                path = Path(zipped.extract(member, partial))
                if member.external_attr >> 16 & 0o111:
                    path.chmod(0o755)
            with suppress(OSError):  # another thread was first
                partial.rename(directory)
    return directory


def add_native_modules(code: Path, runtime: str, architecture: str) -> None:
    """Lets a function that was built for another Python or processor run on the cloud's own.

    Beside each extension module that Lambda would load with that runtime and architecture, this links the cloud's
    build of the same module. One that Lambda could not load gets no link, and so fails here too.
    """
    version = runtime.removeprefix("python").replace(".", "")
    suffix = f".cpython-{version}-{architecture.replace('arm64', 'aarch64')}-linux-gnu.so"
    for module in code.rglob(f"*{suffix}"):
        ours = module.with_name(module.name.removesuffix(suffix) + sysconfig.get_config_var("EXT_SUFFIX"))
        with suppress(FileExistsError):
            ours.symlink_to(LIBRARIES / ours.relative_to(code))
