"""The filters of Daytona's list of sandboxes."""

from datetime import datetime
from typing import Annotated, Any, Literal

from pydantic import AwareDatetime, BaseModel, BeforeValidator, ConfigDict, Field, Json
from pydantic.alias_generators import to_camel

from sandyard.scheduler.routes.paging import POSITION_PATTERN
from sandyard.scheduler.routes.requests import unsupported

Several = Annotated[list[str], BeforeValidator(lambda text: text.split(","))]
_NOT_RECORDED = unsupported(lambda _: True, "filter by labels, state or the time of creation")


class ListQuery(BaseModel):
    """The query of a request to list sandboxes."""

    model_config = ConfigDict(extra="forbid", alias_generator=to_camel)

    limit: int = Field(default=100, ge=1, le=200)
    cursor: str | None = Field(default=None, pattern=POSITION_PATTERN)
    order: Literal["asc", "desc"] = "desc"
    sort: Annotated[str, unsupported(lambda field: field != "createdAt", "sort by createdAt")] = "createdAt"
    id: str = ""
    name: str = ""
    labels: Json[dict[str, str]] | None = None
    states: Several | None = None
    snapshots: Several | None = None
    region_ids: Several | None = None
    is_public: bool | None = None
    min_cpu: float | None = None
    max_cpu: float | None = None
    min_memory: float | None = Field(default=None, alias="minMemoryGiB")
    max_memory: float | None = Field(default=None, alias="maxMemoryGiB")
    min_disk: float | None = Field(default=None, alias="minDiskGiB")
    max_disk: float | None = Field(default=None, alias="maxDiskGiB")
    created_at_after: AwareDatetime | None = None
    created_at_before: AwareDatetime | None = None
    auto_destroy_at_after: AwareDatetime | None = None
    auto_destroy_at_before: AwareDatetime | None = None
    is_recoverable: Annotated[str | None, _NOT_RECORDED] = None
    last_event_after: Annotated[str | None, _NOT_RECORDED] = None
    last_event_before: Annotated[str | None, _NOT_RECORDED] = None

    def matches(self, entry: dict[str, Any]) -> bool:
        """Return whether a sandbox's entry is wanted. `id` and `name` are prefixes, in either case."""
        return (
            entry["id"].startswith(self.id.lower())
            and entry["name"].lower().startswith(self.name.lower())
            and (self.labels or {}).items() <= entry["labels"].items()
            and (self.states is None or entry["state"] in self.states)
            and (self.snapshots is None or entry["snapshot"] in self.snapshots)
            and any(f"{entry['target']}-".startswith(f"{each}-") for each in self.region_ids or [entry["target"]])
            and self.is_public in (None, entry["public"])
            and _is_between(self.min_cpu, entry["cpu"], self.max_cpu)
            and _is_between(self.min_memory, entry["memory"], self.max_memory)
            and _is_between(self.min_disk, entry["disk"], self.max_disk)
            and _is_between(self.created_at_after, _time(entry["createdAt"]), self.created_at_before)
            and _is_between(self.auto_destroy_at_after, _time(entry["autoDestroyAt"]), self.auto_destroy_at_before)
        )


def _time(text: str | None) -> datetime | None:
    return datetime.fromisoformat(text) if text else None


def _is_between(least: Any, value: Any, most: Any) -> bool:
    if value is None:
        return least is None and most is None
    return (least is None or least <= value) and (most is None or value <= most)
