"""The S3 prefixes, size limits and settings of traces."""

import math

from sandyard.spec.base import StoredRecord
from sandyard.spec.units import DAY, KIB, MIB

TRACES_PREFIX = "traces/"
# Hosts create objects below this prefix, and can neither replace nor delete them.
INCOMING_PREFIX = TRACES_PREFIX + "incoming/"
SEGMENTS_PREFIX = INCOMING_PREFIX + "segments/"
OPEN_PREFIX = INCOMING_PREFIX + "open/"
DENIALS_PREFIX = INCOMING_PREFIX + "denials/"
# Only the tick writes here.
ARCHIVE_PREFIX = TRACES_PREFIX + "workspaces/"

# Hosts upload every five seconds, so a trace that has just begun or ended is worth waiting this long for.
UPLOAD_SECONDS = 20

MAX_KEPT_OUTPUT = 64 * KIB  # from its start
MAX_KEPT_TAIL = 32 * KIB
MAX_KEPT_FILE = 256 * KIB
MAX_DIGESTED_FILE = 16 * MIB  # masking and hashing cost about as much as all the rest of a transfer


class TraceSettings(StoredRecord):
    """How long traces are kept, and whether they include commands' output.

    Add no field here: older hosts refuse all the settings if this block has a key that they do not know.
    """

    keep: int = 90 * DAY
    command_output: bool = True

    @property
    def keep_days(self) -> int:
        """`keep` rounded up to whole days, as S3's lifecycle rules need."""
        return math.ceil(self.keep / DAY)
