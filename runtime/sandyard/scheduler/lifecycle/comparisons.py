"""Has the changes function compare two disks, and waits for a page of its report."""

import secrets

from sandyard.scheduler.errors import ApiError
from sandyard.scheduler.lifecycle.deadline import Deadline
from sandyard.spec.runtime.changes import FUNCTION_SECONDS
from sandyard.store.changes import Comparison, Job, Page, Reports
from sandyard.store.connect import STORE_ERRORS, Store

_MAX_STARTS = 2
NOT_READY = 202


def wait_for_page(store: Store, comparison: Comparison, number: int, deadline: Deadline) -> Page:
    """Return a page of a comparison, which is started unless it has run or is running."""
    reports, starts = Reports(store), 0
    while (page := reports.page(comparison, number)) is None:
        job = Job(comparison=comparison, holder=secrets.token_hex(8))
        if store.leases.acquire(comparison.lease, job.holder, FUNCTION_SECONDS):
            try:
                if page := reports.page(comparison, number):  # the last holder may have finished just now
                    store.leases.release(comparison.lease, job.holder)
                    break
                if (starts := starts + 1) > _MAX_STARTS:
                    raise ApiError(500, "the comparison keeps failing; the changes function's log has the cause")
                store.changes_function.start(store.settings.current().changes_function, job)
            except (ApiError, *STORE_ERRORS):
                store.leases.release(comparison.lease, job.holder)
                raise
        deadline.sleep_or_raise(NOT_READY, "the disks are being compared")
    if page.error:
        raise ApiError(422, page.error)
    return page
