"""The entry point of the function that compares disks. It can read every snapshot, but none of the table's records."""

from typing import Any

from sandyard.changes.report import write_report
from sandyard.scheduler.environment import store_from_environment
from sandyard.store.changes import Job
from sandyard.store.connect import Store


def run(store: Store, job: Job) -> None:
    try:
        write_report(store, job.comparison)
    finally:
        store.leases.release(job.comparison.lease, job.holder)


def handler(event: dict[str, Any], context: Any) -> None:
    """Carry out one comparison for the API, which watches S3 for its pages."""
    run(store_from_environment(), Job.model_validate(event))
