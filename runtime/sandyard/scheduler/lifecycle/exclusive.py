"""Lets one request at a time do something that takes several writes."""

import secrets
from collections.abc import Iterator
from contextlib import contextmanager

from sandyard.scheduler.lifecycle.deadline import Deadline
from sandyard.store.connect import Store

_LEASE_SECONDS = 65  # longer than a function can run


@contextmanager
def exclusively(store: Store, name: str) -> Iterator[None]:
    """Hold a lease for the length of the block, waiting for it if need be."""
    holder, deadline = secrets.token_hex(8), Deadline()
    while not store.leases.acquire(name, holder, _LEASE_SECONDS):
        deadline.sleep_or_raise(503, "another request is changing this sandbox", retry_after=1)
    try:
        yield
    finally:
        store.leases.release(name, holder)
