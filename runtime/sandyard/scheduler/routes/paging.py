"""Cuts a team's list of workspaces into pages that the load balancer takes."""

import json
from collections.abc import Callable, Iterable
from typing import Any

from sandyard.spec.units import KIB
from sandyard.store.workspaces.model import Workspace

# The load balancer takes 1 MB from a function, in which this page is JSON inside JSON.
MAX_PAGE_BYTES = 400 * KIB
# A filter that matches little must not read a whole team's records in one request.
MAX_EXAMINED = 2000
POSITION_PATTERN = r"^[0-9.]{17}-[a-z0-9-]{1,40}$"


def page_of(
    records: Iterable[Workspace], entry_for: Callable[[Workspace], dict[str, Any] | None], limit: int
) -> tuple[list[dict[str, Any]], str | None]:
    """Return the entries of one page, and the position to go on from if there may be more. None is no entry."""
    page: list[dict[str, Any]] = []
    size, position = 0, None
    for examined, workspace in enumerate(records):
        if examined == MAX_EXAMINED:
            return page, position
        if (entry := entry_for(workspace)) is not None:
            size += len(json.dumps(entry))
            if len(page) == limit or size > MAX_PAGE_BYTES:
                return page, position
            page.append(entry)
        position = workspace.position
    return page, None
