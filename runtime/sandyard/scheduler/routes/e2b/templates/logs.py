"""Reads a page of a build's log as E2B's entries."""

import json
from collections.abc import Iterator, Sequence
from typing import Any

from sandyard.scheduler.routes.paging import MAX_PAGE_BYTES
from sandyard.scheduler.routes.timestamps import timestamp
from sandyard.spec.units import KIB
from sandyard.store.images.build_logs import BuildLogs, LogLines
from sandyard.store.images.builds import Build

MAX_MESSAGE_CHARACTERS = 16 * KIB
# Without a limit, a page ends with the piece that brings it to this many, so that the next starts with a whole piece.
_ENOUGH_ENTRIES = 100


def log_page(logs: BuildLogs, attempts: Sequence[Build], offset: int, limit: int | None) -> list[dict[str, Any]]:
    """Return the entries that follow the first `offset`."""
    page: list[dict[str, Any]] = []
    size = 0
    for lines, written_at in _pieces(logs, attempts, offset):
        at = timestamp(written_at)
        for line in lines:
            entry = {"timestamp": at, "level": "info", "message": line[:MAX_MESSAGE_CHARACTERS]}
            size += len(json.dumps(entry))
            if len(page) == limit or size > MAX_PAGE_BYTES:
                return page
            page.append(entry)
        if len(page) >= _ENOUGH_ENTRIES:
            break
    return page


def _pieces(logs: BuildLogs, attempts: Sequence[Build], offset: int) -> Iterator[LogLines]:
    """Yield the lines that follow the first `offset`. Each attempt has one line of heading, and then its own log."""
    for build in attempts:
        if offset == 0:
            heading = "Waiting for a host" if build is attempts[0] else "The build was interrupted, and starts again"
            yield LogLines([f"==> {heading}"], build.queued_at)
        line, length = max(offset - 1, 0), logs.length(build) if build.host else 0
        offset = max(line - length, 0)
        while line < length and (piece := logs.lines_from(build, line)).lines:
            yield piece._replace(lines=piece.lines[: length - line])
            line += len(piece.lines)
