"""The stand-in's seccomp filter. Its guest inherits it, so it refuses one call only."""

import ctypes
import errno
import platform
import struct

_KEXEC_LOAD = {"x86_64": 246, "aarch64": 104}[platform.machine()]
_SET_SECCOMP, _MODE_FILTER = 22, 2
_ALLOW, _REFUSE = 0x7FFF0000, 0x50000 | errno.EPERM


def install_filter(*, allows_everything=False):
    """Load the call's number; if it is kexec_load, give the verdict; otherwise allow it."""
    verdict = _ALLOW if allows_everything else _REFUSE
    instructions = [(0x20, 0, 0, 0), (0x15, 0, 1, _KEXEC_LOAD), (0x06, 0, 0, verdict), (0x06, 0, 0, _ALLOW)]
    program = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *each) for each in instructions))
    header = struct.pack("HP", len(instructions), ctypes.addressof(program))
    assert ctypes.CDLL(None).prctl(_SET_SECCOMP, ctypes.c_ulong(_MODE_FILTER), header, 0, 0) == 0
