"""A run's record, and the filters that select runs."""

import math
import time
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Literal, Self

from sandyard.spec.base import StoredRecord
from sandyard.spec.runtime.templates import display_name
from sandyard.store.workspaces.model import EndReason, Workspace, position_of

RunState = Literal["running", "paused", "ended"]
ALL_STATES: tuple[RunState, ...] = ("running", "paused", "ended")


class Run(StoredRecord):
    """The part of a workspace's record that outlives it. It has no tokens or variables."""

    format: Literal[1] = 1
    id: str
    team: str
    key_name: str | None = None
    state: RunState
    image: str
    version: str
    metadata: dict[str, str] = {}
    parent: str | None = None
    started_from: str | None = None
    cpus: int | None = None
    memory_mib: int | None = None
    host: str
    generation: int = 0
    started_at: float
    running_since: float = 0
    paused_at: float | None = None
    ended_at: float | None = None
    end_reason: EndReason | None = None
    end_detail: str | None = None
    is_rolled_back: bool = False
    has_record: bool = True  # false if all this was read from its trace

    @classmethod
    def of(cls, workspace: Workspace) -> Self:
        """Describe a workspace that a team has claimed."""
        fields = {name: value for name, value in workspace if name in cls.model_fields}
        state = workspace.state if workspace.state == "ended" or workspace.looks_paused(time.time()) else "running"
        return cls.model_validate(fields | {"state": state, "is_rolled_back": workspace.rollback is not None})

    @property
    def position(self) -> str:
        return position_of(self.started_at, self.id)

    @property
    def changed_at(self) -> float:
        """When it last started, paused, resumed or ended."""
        return max(self.started_at, self.running_since, self.paused_at or 0, self.ended_at or 0)


@dataclass(frozen=True)
class RunFilter:
    """The conditions that a listed run must all meet."""

    states: Collection[RunState] = ALL_STATES
    metadata: Mapping[str, str] = field(default_factory=dict)
    image: str | None = None  # as its team names it
    version: str | None = None
    parent: str | None = None
    end_reasons: Collection[str] = ()
    started_after: float = 0
    started_before: float = math.inf

    def matches(self, run: Run) -> bool:
        return (
            run.state in self.states
            and self.metadata.items() <= run.metadata.items()
            and self.image in (None, display_name(run.image))
            and self.version in (None, run.version)
            and self.parent in (None, run.parent)
            and (not self.end_reasons or run.end_reason in self.end_reasons)
            and self.started_after <= round(run.started_at, 6) < self.started_before
        )
