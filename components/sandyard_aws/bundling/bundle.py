"""Builds the zip that Lambda runs and the one that hosts run. The same inputs give the same bytes."""

import hashlib
import io
import os
import platform
import subprocess
import sys
import tempfile
import zipfile
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

import pulumi
from uv import find_uv_bin

from sandyard.spec.mirrors.detection import configured_pip_index
from sandyard.spec.runtime.host import HOST_PROCESSES
from sandyard_aws.bundling.file_cache import cached
from sandyard_aws.bundling.sources import bundle_sources

_PINS = Path(__file__).with_name("bundles")
_EPOCH = (1980, 1, 1, 0, 0, 0)
# What the installer writes about itself and about this machine.
_INSTALLER_FILES = ("RECORD", "INSTALLER", "REQUESTED", "direct_url.json", "uv_cache.json")
# The console's terminal. xterm.js is published only to npm, but NiceGUI's wheel has it as one ES module, so deploying
# needs no Node. Only these files are taken, and none of the wheel's Python is run.
_XTERM_PINS = _PINS / "xterm.txt"
_XTERM_FILES = {
    "sandyard/scheduler/routes/console/static/terminal/xterm.js": "nicegui/elements/xterm/dist/index.js",
    "sandyard/scheduler/routes/console/static/terminal/xterm.css": "nicegui/elements/xterm/dist/xterm.css",
}


@dataclass(frozen=True)
class Target:
    """The Python version, processor and C library that a bundle is built for."""

    python: str  # as in "3.13"
    architecture: str  # as uname says it
    glibc: str = "2_34"  # Amazon Linux 2023's, which is older than any host's

    @classmethod
    def this_machine(cls) -> "Target":
        architecture = platform.machine().replace("arm64", "aarch64")
        return cls(f"{sys.version_info.major}.{sys.version_info.minor}", architecture, glibc="2_28")


@dataclass(frozen=True)
class Contents:
    """What goes into a bundle: its entry points and the AWS services that it calls."""

    name: str
    entry_points: tuple[str, ...]  # modules; the bundle holds what they import
    services: tuple[str, ...]  # botocore's models of all others are left out
    copied: tuple[str, ...] = ()  # packages whose source is copied elsewhere, and so needed whole
    has_xterm: bool = False


LAMBDA_TARGET = Target("3.13", "aarch64")
LAMBDA = Contents(
    "lambda",
    ("sandyard.scheduler.api", "sandyard.scheduler.tick", "sandyard.scheduler.changes"),
    ("autoscaling", "dynamodb", "ec2", "lambda", "s3", "ssm", "sts"),
    has_xterm=True,
)
HOST = Contents(
    "host",
    (
        *(f"sandyard.{process.name}.__main__" for process in HOST_PROCESSES),
        *("sandyard.host.on_demand.server", "sandyard.host.snapshot_cache.__main__"),  # which the agent starts
    ),
    ("dynamodb", "lambda", "logs", "s3", "secretsmanager"),
    copied=("sandyard.guest",),
)


@dataclass(frozen=True)
class Bundle:
    """A built zip: its local path, its checksum and its key in the bucket."""

    path: Path
    sha256: str
    key: str
    target: Target


def build_bundle(contents: Contents, target: Target) -> Bundle:
    """Build a bundle, or return it from the cache.

    The libraries are zipped once for each set of pinned versions, so a change to sandyard's own code is quick.
    """
    pins = _PINS / f"{contents.name}.txt"
    inputs = [Path(__file__), pins, *([_XTERM_PINS] if contents.has_xterm else [])]
    libraries_id = _hash(*map(Path.read_bytes, inputs), repr((contents, target)).encode())
    libraries = cached(f"libraries-{libraries_id}.zip", lambda file: file.write(_libraries(pins, contents, target)))
    sources = bundle_sources(contents.entry_points, contents.copied)
    bundle_id = _hash(libraries_id.encode(), *(name.encode() + b"\0" + sources[name] for name in sorted(sources)))
    path = cached(f"{contents.name}-{bundle_id}.zip", lambda file: file.write(_zipped(sources, libraries.read_bytes())))
    sha256 = hashlib.sha256(path.read_bytes()).hexdigest()
    return Bundle(path, sha256, f"bundles/{contents.name}/{sha256}.zip", target)


def _hash(*parts: bytes) -> str:
    return hashlib.sha256(b"".join(hashlib.sha256(part).digest() for part in parts)).hexdigest()[:24]


def _libraries(pins: Path, contents: Contents, target: Target) -> bytes:
    with tempfile.TemporaryDirectory(prefix="sandyard-bundle-") as folder:
        _install(pins, target, Path(folder))
        names = {file.relative_to(folder).as_posix(): file for file in Path(folder).rglob("*") if file.is_file()}
        files = {name: file.read_bytes() for name, file in names.items() if _is_needed(name, contents)}
    return _zipped(files | (_xterm(target) if contents.has_xterm else {}))


def _xterm(target: Target) -> dict[str, bytes]:
    with tempfile.TemporaryDirectory(prefix="sandyard-xterm-") as folder:
        _install(_XTERM_PINS, target, Path(folder))
        return {name: Path(folder, source).read_bytes() for name, source in _XTERM_FILES.items()}


def _install(pins: Path, target: Target, folder: Path) -> None:
    command = [
        *(find_uv_bin(), "pip", "install", "--quiet", "--no-deps", "--require-hashes", "--only-binary", ":all:"),
        *("--python", sys.executable, "--python-version", target.python),
        *("--python-platform", f"{target.architecture}-manylinux_{target.glibc}"),
        *("--target", str(folder), "--requirement", str(pins)),
    ]
    # uv reads neither pip's settings nor the system's certificates unless told to.
    index = configured_pip_index()
    environment = {"UV_SYSTEM_CERTS": "true", **({"UV_DEFAULT_INDEX": index} if index else {}), **os.environ}
    done = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    if done.returncode:
        raise pulumi.RunError(
            f"Cannot get the libraries in {pins} for Python {target.python} on {target.architecture}:\n{done.stderr}"
        )


def _is_needed(name: str, contents: Contents) -> bool:
    path = PurePosixPath(name)
    top, *below = path.parts
    if (
        top in ("bin", "Scripts", ".lock")
        or "__pycache__" in below
        or path.suffix in (".pyi", ".pyx", ".pxd", ".c", ".h")
    ):
        return False
    if name.startswith("zstandard/_cffi."):  # 11 MB that only PyPy loads
        return False
    if top.endswith(".dist-info"):
        return path.name not in _INSTALLER_FILES
    if top in ("boto3", "botocore") and below[0] == "data" and len(below) > 2:
        return below[1] in contents.services and not path.name.startswith("examples-")
    return True


def _zipped(files: dict[str, bytes], onto: bytes = b"") -> bytes:
    """Return the zip `onto` with `files` appended, uncompressed.

    zlib and zlib-ng compress the same file differently, and a different hash would replace every host.
    """
    content = io.BytesIO(onto)
    with zipfile.ZipFile(content, "a") as archive:
        for name in sorted(files):
            entry = zipfile.ZipInfo(name, _EPOCH)
            entry.create_system = 3
            entry.external_attr = 0o100644 << 16
            archive.writestr(entry, files[name], zipfile.ZIP_STORED)
    return content.getvalue()
