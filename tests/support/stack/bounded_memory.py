"""Bounds the memory of one host of a local stack, so that it can run short while its machine does not."""

from contextlib import contextmanager

from sandyard.host.drivers.linux.cgroups import Cgroup
from sandyard.spec.runtime.host import usable_memory
from sandyard.spec.units import MIB
from tests.support.waiting import eventually


@contextmanager
def bounded_memory(stack, host, size):
    """The kernel kills a process if the host's workspaces together pass `size` bytes. Yields their cgroup."""
    cgroup = Cgroup(stack.cloud.state.cgroup_prefix + host.id)
    cgroup.limit_memory(size)
    try:
        eventually(lambda: host.record.capacity_mib == usable_memory(size) // MIB)
        yield cgroup
    finally:
        cgroup.limit_memory(2**63 - 1)
