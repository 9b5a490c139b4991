"""The interface through which the host agent measures workspaces' machines, and freezes them to stop their growth."""

from typing import NamedTuple, Protocol


class Usage(NamedTuple):
    """What one machine uses now. The host's kernel counts it, so a guest cannot misreport it."""

    memory: int  # the bytes that the kernel cannot reclaim
    disk: int  # the bytes of its drive, shared with a snapshot or not, and those on their way to it
    cpu_seconds: float


class TotalMemory(NamedTuple):
    """The bytes of memory that all of a host's machines use now."""

    held: int  # the kernel cannot reclaim these
    dirty: int  # these have yet to be written to the volume


class NetworkUse(NamedTuple):
    """One machine's outbound traffic."""

    total_bytes: int
    is_connected: bool  # it has a connection open, as when it waits for a model's answer


class Control(Protocol):
    """Measures and freezes a driver's machines. Safe to share between threads. It leaves out any that has just gone."""

    def memory_limit(self) -> int | None:
        """Return the limit in bytes on all machines together, if the host's cgroup for them has one."""

    def total_memory(self) -> TotalMemory: ...

    def usage(self) -> dict[str, Usage]:
        """Return what each machine uses, by workspace id. It is quick enough to call ten times a second."""

    def network_use(self) -> dict[str, NetworkUse]: ...

    def own_disk(self, workspace_id: str) -> int | None:
        """Return the bytes of a workspace's drive that it shares with no snapshot. This is slow for a large one."""

    def has_commands(self, workspace_id: str) -> bool:
        """Return whether a command is running in a workspace. A guest that does not answer counts as having one."""

    def is_bare(self, workspace_id: str) -> bool:
        """Return whether a container has nothing in its memory that a boot from its disk would not bring back."""

    def throttle_above(self, memory: int | None) -> None:
        """Have the kernel slow down whichever machine allocates while all together use more than `memory` bytes."""

    def hold(self, workspace_id: str) -> None:
        """Freeze a machine until `release` or a capture, without waiting. One that is being captured is left alone."""

    def release(self, workspace_id: str) -> None: ...

    def held(self) -> set[str]: ...
