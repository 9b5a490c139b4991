"""Set-up. It runs after every restore, so it spawns nothing, can be repeated, and expects a damaged guest."""

import os
import socket
import time
from collections.abc import Callable
from contextlib import suppress

from sandyard.guest import kernel, procfs
from sandyard.guest.accounts import Defaults
from sandyard.guest.protocol import AgentError, Setup
from sandyard.guest.replacement import open_regular, write_all

CA_FILE = "/usr/local/share/ca-certificates/sandyard-proxy.crt"  # where `update-ca-certificates` will find it again
CA_BUNDLE = "/etc/ssl/certs/ca-certificates.crt"
CA_VARIABLES = {
    **dict.fromkeys(["SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "PIP_CERT", "CURL_CA_BUNDLE", "GIT_SSL_CAINFO"], CA_BUNDLE),
    "NODE_EXTRA_CA_CERTS": CA_FILE,
}

# Commands run in a login shell, and Debian's /etc/profile overwrites the PATH that the caller asked for.
PATH_VARIABLE = "SANDYARD_PATH"
_RESTORE_PATH = f'if [ -n "${{{PATH_VARIABLE}-}}" ]; then PATH=${PATH_VARIABLE}; unset {PATH_VARIABLE}; fi\n'

_BOOT_ID = "/proc/sys/kernel/random/boot_id"
_OWN_BOOT_ID = "/run/sandyard/boot_id"
_OWN_ADDRESS = "127.0.1.1"
_MACHINE_ID = "/etc/machine-id"
_MAX_FILE = 8 * 2**20


def set_up(setup: Setup) -> tuple[Defaults, list[str]]:
    """The defaults, and why any step was skipped. A clone that cannot be reseeded is the only failure."""
    if setup.entropy:
        kernel.reseed(setup.entropy)
    defaults = Defaults(setup.user, setup.workdir, {**(CA_VARIABLES if setup.trusted_ca else {}), **setup.env})
    steps: dict[str, Callable[[], object]] = {
        "clock": lambda: _set_clock(setup.clock),
        "host name": lambda: _set_hostname(setup.hostname),
        "hosts file": lambda: _add_to_hosts(setup.hostname),
        "machine id": _replace_machine_id,
        "boot id": lambda: _replace_boot_id(required=bool(setup.entropy)),
        "proxy's certificate": lambda: _trust(setup.trusted_ca.strip() + "\n" if setup.trusted_ca else ""),
        "PATH": lambda: _update("/etc/profile.d/00-sandyard-path.sh", _RESTORE_PATH),
        "working directory": lambda: _make_workdir(defaults),
    }
    skipped = []
    for name, step in steps.items():
        try:
            step()
        except Exception as error:
            skipped.append(f"{name}: {error}")
    return defaults, skipped


def _set_clock(now: float | None) -> None:
    if now is not None:
        time.clock_settime(time.CLOCK_REALTIME, now)


def _make_workdir(defaults: Defaults) -> None:
    if defaults.workdir and not os.path.isdir(defaults.workdir):
        account = defaults.account(None)
        os.makedirs(defaults.workdir)
        os.chown(defaults.workdir, account.uid, account.gid)


def _replace_machine_id() -> None:
    if os.path.lexists(_MACHINE_ID) and not os.path.isfile(_MACHINE_ID):
        os.unlink(_MACHINE_ID)
    _write(_MACHINE_ID, _random_uuid().replace("-", "") + "\n")


def _set_hostname(hostname: str) -> None:
    socket.sethostname(hostname)
    _write("/etc/hostname", hostname + "\n")


def _add_to_hosts(hostname: str) -> None:
    lines = [line for line in _read("/etc/hosts").splitlines() if line.split()[:1] != [_OWN_ADDRESS]]
    if not any("localhost" in line.split() for line in lines):
        lines[:0] = ["127.0.0.1\tlocalhost", "::1\tlocalhost ip6-localhost ip6-loopback"]
    _write("/etc/hosts", "\n".join([*lines, f"{_OWN_ADDRESS}\t{hostname}", ""]))


def _replace_boot_id(*, required: bool) -> None:
    """The kernel draws it once, so a file is mounted over it. A container may not be allowed to."""
    with suppress(OSError):  # unless the file is there already, and then this needs no room on the disk
        return _write(_BOOT_ID, _random_uuid() + "\n")
    _write(_OWN_BOOT_ID, _random_uuid() + "\n")
    try:
        kernel.bind_mount(_OWN_BOOT_ID, _BOOT_ID)
    except PermissionError:
        if required:
            raise


def _trust(certificate: str) -> None:
    """A snapshot may come from another host, whose CA must go."""
    previous = _read(CA_FILE)
    if previous == certificate:
        return
    others = _read(CA_BUNDLE).replace(previous, "").rstrip("\n")
    _write(CA_BUNDLE, (others and others + "\n") + certificate)
    if certificate:
        _write(CA_FILE, certificate)
    else:
        os.unlink(CA_FILE)


def _random_uuid() -> str:
    return procfs.read("sys/kernel/random/uuid").strip()


def _read(path: str) -> str:
    try:
        with open_regular(path, os.O_RDONLY) as file:
            if os.fstat(file.fileno()).st_size > _MAX_FILE:
                raise AgentError("invalid_argument", f"{path} is larger than {_MAX_FILE} bytes")
            return file.readall().decode(errors="surrogateescape")
    except FileNotFoundError:
        return ""


def _update(path: str, text: str) -> None:
    if _read(path) != text:
        _write(path, text)


def _write(path: str, text: str) -> None:
    """In place, as the file may be a mount point. Truncating it to nothing first would make ext4 flush it."""
    os.makedirs(os.path.dirname(path), exist_ok=True)
    with open_regular(path, os.O_WRONLY | os.O_CREAT) as file:
        write_all(file, text.encode(errors="surrogateescape"))
        file.truncate()
