"""Writes times as every protocol's replies have them."""

from datetime import UTC, datetime


def as_datetime(seconds: float) -> datetime:
    """Return a time as clients see it, rounded to the microsecond. Compare a client's times with this."""
    return datetime.fromtimestamp(seconds, UTC)


def timestamp(seconds: float) -> str:
    return as_datetime(seconds).isoformat().replace("+00:00", "Z")
