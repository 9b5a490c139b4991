"""The option that keeps a workspace's disk after its end, which any SDK can pass in `metadata`."""

from collections.abc import Mapping

from sandyard.spec.units import DAY, parse_duration_with_unit

KEEP_DISK = "sandyard.keep_disk"
MAX_KEEP_SECONDS = 7 * DAY  # as long as an ended workspace's record stays


def seconds_to_keep(metadata: Mapping[str, str]) -> int | None:
    """Return how long the metadata asks to keep the final disk, or None. Raise ValueError if it makes no sense."""
    text = metadata.get(KEEP_DISK, "false").lower()
    if text in ("true", "false"):
        return MAX_KEEP_SECONDS if text == "true" else None
    try:
        seconds = parse_duration_with_unit(metadata[KEEP_DISK])
    except ValueError:
        raise ValueError(f"{KEEP_DISK} must be true, false or a duration such as 2h") from None
    if seconds > MAX_KEEP_SECONDS:
        raise ValueError(f"{KEEP_DISK} may be {MAX_KEEP_SECONDS // DAY}d at most; take a snapshot to keep more")
    return seconds or None
