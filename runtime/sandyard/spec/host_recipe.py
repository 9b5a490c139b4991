"""`HostRecipe`: the script that turns an Ubuntu machine into a host. Its templates are in images/host."""

import base64
import hashlib
import re
import shlex
import ssl
from functools import cache
from pathlib import Path, PurePath
from typing import Annotated, Any, Literal, Self
from urllib.parse import urlsplit

import deflate
import jinja2
import yaml
from pydantic import AfterValidator, BeforeValidator, StringConstraints, field_validator, model_validator

from sandyard.spec.base import UserInput
from sandyard.spec.egress.http_proxy import HttpProxy
from sandyard.spec.mirrors.detection import certificates_in
from sandyard.spec.runtime.host import CONFIG_DIR, HOST_FILE, HOST_PROCESSES, MACHINE_FILE, HostConfig, Machine

HOST_PYTHON = "3.12"  # Ubuntu 24.04's
DATA_DEVICE = "/dev/sdf"
PACKAGES = (
    *("ca-certificates", "conntrack", "curl", "debian-archive-keyring", "e2fsprogs", "fuse3", "iproute2", "kmod"),
    *("mdadm", "mmdebstrap", "nftables", "python3-boto3", "xfsprogs"),
)
COMPONENT_LIMIT = 16_000
USER_DATA_LIMIT = 16_384

Architecture = Literal["x86_64", "aarch64"]

_PINNED_VERSION = "1.18.0"
_PINNED_SHA256: dict[Architecture, str] = {
    "x86_64": "1ac8eec866dd5eea14efecf6323e22b23eea24054545338a5b34bc5bca6623cd",
    "aarch64": "2a6130ff0338901ff9d7fbd73ce046c6b1c6123889dc84a34d678aa53bd0c0c2",
}
_RELEASE_URL = (
    "https://github.com/firecracker-microvm/firecracker/releases/download/v{version}/firecracker-v{version}-{arch}.tgz"
)
_REDIRECTS = {"github.com": ("objects.githubusercontent.com", "release-assets.githubusercontent.com")}

_PROGRAM_DIR = "/usr/local/lib/sandyard"
_UNIT_DIR = "/etc/systemd/system"
_SCRIPT_FILE = "/var/lib/sandyard-setup.sh"
_REPORT_FAILURE = f"{_PROGRAM_DIR}/report-failure"
_SETUP_UNIT = "sandyard-setup.service"
_STACK_ENVIRONMENT_FILE = CONFIG_DIR / "stack.env"


class RecipeTooLargeError(ValueError):
    """The compressed script exceeds AWS's size limit for user data or for an Image Builder component."""


def _check_url(url: str) -> str:
    url = url.strip()
    parts = urlsplit(url)
    if parts.scheme not in ("http", "https") or not parts.hostname or not re.fullmatch(r"[!-~]+", url):
        raise ValueError("must be an http:// or https:// address, in ASCII and without spaces")
    if "@" in parts.netloc:
        raise ValueError("must contain no user name or password, since user data is no place for a secret")
    return url


def _as_unix_text(text: str) -> str:
    """Return the text with Unix line endings and no byte order mark, so that it runs as a script."""
    if "\0" in text:
        raise ValueError("must be text, but contains a NUL byte")
    text = text.removeprefix("\ufeff").replace("\r\n", "\n").strip()
    return text and text + "\n"


Url = Annotated[str, AfterValidator(_check_url)]
UnixText = Annotated[str, AfterValidator(_as_unix_text)]
Sha256 = Annotated[str, StringConstraints(strip_whitespace=True, to_lower=True, pattern=r"^[0-9a-fA-F]{64}$")]
Version = Annotated[
    str,
    StringConstraints(pattern=r"^[0-9]+\.[0-9]+\.[0-9]+(-[a-z0-9.]+)?$"),
    BeforeValidator(lambda version: str(version).strip().removeprefix("v")),
]


class FirecrackerRelease(UserInput):
    """The Firecracker tarball that hosts install. It must have the layout of an official release."""

    version: Version = _PINNED_VERSION
    """The Firecracker version. Any but the default needs its own `sha256`."""
    url: Url = _RELEASE_URL
    """Where to download the tarball. `{version}` and `{arch}` are filled in."""
    sha256: dict[Architecture, Sha256] = _PINNED_SHA256
    """The tarball's checksum, by architecture."""

    @model_validator(mode="after")
    def _is_pinned(self) -> Self:
        if not self.sha256 or (self.version != _PINNED_VERSION and self.sha256 == _PINNED_SHA256):
            raise ValueError(f"Firecracker {self.version} needs the sha256 of its tarball, by x86_64 or aarch64")
        return self

    def url_for(self, architecture: str) -> str:
        return self.url.replace("{version}", self.version).replace("{arch}", architecture)


class HostRecipe(UserInput):
    """The script that sets up a host: packages, Firecracker, kernel settings and systemd units.

    `HostImage` bakes it into the AMI, and `HostFleet` puts it in the user data for hosts whose AMI lacks it.
    """

    firecracker: FirecrackerRelease = FirecrackerRelease()
    """The Firecracker release to install."""
    kernel: Literal["lts", "parent"] = "lts"
    """The AMI's kernel: Ubuntu's long-term line, on which saved memory survives patches, or the parent AMI's."""
    apt_mirror: Url | None = None
    """The Ubuntu mirror to install packages from. By default the parent AMI's own."""
    extra_setup: UnixText = ""
    """The text of a script of your own, which runs as root at the end."""
    trusted_ca: UnixText | None = None
    """Extra certificate authorities for the host to trust, as PEM text."""
    http_proxy: HttpProxy | None = None
    """The HTTP proxy that the script, the AMI build and the host's services use."""

    @field_validator("extra_setup")
    @classmethod
    def _has_interpreter(cls, script: str) -> str:
        return script if not script or script.startswith("#!") else f"#!/bin/bash\nset -e\n{script}"

    @field_validator("trusted_ca")
    @classmethod
    def _only_certificates(cls, text: str | None) -> str | None:
        if text is None:
            return None
        if "PRIVATE KEY" in text:
            raise ValueError("contains a private key: give the certificate alone")
        certificates = certificates_in(text)
        try:
            ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_verify_locations(cadata=certificates)
        except (ssl.SSLError, TypeError, ValueError):
            raise ValueError("must be one or more certificates in PEM form (-----BEGIN CERTIFICATE-----)") from None
        return certificates

    @property
    def digest(self) -> str:
        """A short hash of the script, which changes whenever the script does."""
        return hashlib.sha256(self._script(digest="").encode()).hexdigest()[:12]

    @property
    def proxy_variables(self) -> dict[str, str]:
        """The environment variables for the HTTP proxy. Their values are host names, which need no quoting."""
        return self.http_proxy.environment() if self.http_proxy else {}

    def setup_script(self) -> str:
        """Return the script. It does nothing on a machine where the same script has already completed."""
        return self._script(self.digest)

    def component_document(self) -> str:
        """Return an Image Builder component that runs the script.

        The script is compressed, which also hides its braces from Image Builder's variable expansion.
        """
        packed = base64.b64encode(_gzip(self.setup_script())).decode()
        commands = [
            "set -euo pipefail",
            *(f"export {name}={value}" for name, value in self.proxy_variables.items()),
            f"echo {packed} | base64 -d | gunzip >{_SCRIPT_FILE}",
            f"bash {_SCRIPT_FILE}",
            "apt-get -q update",
            "apt_get() { DEBIAN_FRONTEND=noninteractive NEEDRESTART_SUSPEND=1 apt-get -qy"
            ' -o DPkg::Lock::Timeout=300 -o DPkg::Options::=--force-confold "$@"; }',
            *([_render("pin-kernel.sh")] if self.kernel == "lts" else []),
            # Hosts never upgrade themselves, so an AMI is where they get their fixes.
            "apt_get dist-upgrade",
        ]
        step = {"name": "SetUp", "action": "ExecuteBash", "inputs": {"commands": commands}}
        document = _yaml(
            {"name": "sandyard-host", "schemaVersion": 1.0, "phases": [{"name": "build", "steps": [step]}]}
        )
        _check_size("Image Builder component", len(document), COMPONENT_LIMIT)
        return document

    def build_user_data(self) -> str | None:
        """Return the AMI build instance's user data in base64, or None if it needs none.

        Image Builder runs the component through the Systems Manager agent, which must first know of the HTTP proxy.
        """
        if not self.http_proxy:
            return None
        return base64.b64encode(_render("build-proxy.sh", recipe=self).encode()).decode()

    def user_data(self, host_config: HostConfig, log_group: str) -> str:
        """Return a launch template's user data: a gzipped cloud-config, in base64."""
        environment = {"AWS_DEFAULT_REGION": host_config.region, "SANDYARD_LOG_GROUP": log_group}
        for value in environment.values():
            if not re.fullmatch(r"[\w./#-]{1,512}", value, re.ASCII):
                raise ValueError(f"{value!r} is no region or log group: those have only letters, digits and _ . / # -")
        environment |= self.proxy_variables
        files = {
            CONFIG_DIR / HOST_FILE: host_config.model_dump_json(),
            _STACK_ENVIRONMENT_FILE: "".join(f'{name}="{value}"\n' for name, value in environment.items()),
            _SCRIPT_FILE: self.setup_script(),
            # cloud-init would run the script once. A unit runs it until it succeeds, and reports each failure.
            f"{_UNIT_DIR}/{_SETUP_UNIT}": _render("units/setup.service"),
            _REPORT_FAILURE: _render("bin/report-failure"),
        }
        config: dict[str, Any] = {
            "allow_public_ssh_keys": False,
            "mounts": [["ephemeral0"]],  # or cloud-init would take the instance storage for /mnt
            "write_files": [{"path": _as_posix(path), "content": content} for path, content in files.items()],
            "runcmd": [f"systemctl enable --now --no-block {_SETUP_UNIT}"],
        }
        if self.apt_mirror:
            config["apt"] = {"preserve_sources_list": True}
        packed = _gzip("#cloud-config\n" + _yaml(config))
        _check_size("user data", len(packed), USER_DATA_LIMIT)
        return base64.b64encode(packed).decode()

    def hosts_contacted(self) -> list[str]:
        """Return the host names that the script downloads from.

        The parent AMI's own mirror, and whatever `extra_setup` downloads, are not known here.
        """
        urls = [*map(self.firecracker.url_for, self.firecracker.sha256), self.apt_mirror or ""]
        names = {name for url in urls if (name := urlsplit(url).hostname)}
        return sorted(names.union(*(_REDIRECTS.get(name, ()) for name in names)))

    def _script(self, digest: str) -> str:
        return _render("setup.sh", recipe=self, digest=digest, packages=PACKAGES, files=installed_files())


def installed_files() -> dict[str, str]:
    """Return the programs and systemd units that the script installs, by path."""
    programs = ("tune", "mount-volume", "prepare", "ship-logs")
    return {
        **{f"{_PROGRAM_DIR}/{name}": _render(f"bin/{name}") for name in programs},
        **{f"{_UNIT_DIR}/sandyard-{name}.service": _render(f"units/{name}.service") for name in ("prepare", "logs")},
        **{
            f"{_UNIT_DIR}/sandyard-{process.name}.service": _render("units/process.service", process=process)
            for process in HOST_PROCESSES
        },
        f"{_UNIT_DIR}/sandyard.target": _render("units/sandyard.target"),
    }


def _render(template: str, **values: object) -> str:
    return _templates().get_template(f"{template}.j2").render(values)


@cache
def _templates() -> jinja2.Environment:
    package = Path(__file__).parent
    # A wheel carries the templates inside the package. In a checkout they are in images/host.
    folders = [package / "host_templates", package.parents[2] / "images/host"]
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(folders),
        undefined=jinja2.StrictUndefined,
        finalize=_as_posix,
        trim_blocks=True,
        keep_trailing_newline=True,
        comment_start_string="{##",  # bash has ${#array[@]}
    )
    environment.filters["quote"] = shlex.quote
    machine = Machine(instance_id="", address="", ami="")
    environment.globals.update(
        processes=HOST_PROCESSES,
        host_file=CONFIG_DIR / HOST_FILE,
        machine_file=CONFIG_DIR / MACHINE_FILE,
        stack_environment_file=_STACK_ENVIRONMENT_FILE,
        program_dir=_PROGRAM_DIR,
        script_file=_SCRIPT_FILE,
        report_failure=f"/bin/bash {_REPORT_FAILURE}",
        bundle_dir="/opt/sandyard/current",
        data_dir=machine.data_dir,
        firecracker_dir=machine.firecracker_dir,
        runtime_dir=machine.run_dir.relative_to("/run"),
    )
    return environment


def _as_posix(value: object) -> object:
    """Return a path with forward slashes, even when the deploying machine runs Windows."""
    return value.as_posix() if isinstance(value, PurePath) else value


def _yaml(document: dict[str, Any]) -> str:
    # PyYAML, not ruamel.yaml: other quoting would change the user data, which replaces every host.
    return yaml.safe_dump(document, sort_keys=False, width=2**31 - 1)


def _gzip(text: str) -> bytes:
    # Python's gzip gives other bytes with zlib-ng than with zlib, and other user data would roll the fleet.
    return bytes(deflate.gzip_compress(text.encode(), 12))


def _check_size(what: str, size: int, limit: int) -> None:
    if size > limit:
        raise RecipeTooLargeError(
            f"The host recipe makes {size:,} bytes of {what}, and AWS takes {limit:,}. "
            "Shorten extra_setup (it can download the rest) or trust fewer certificates."
        )
