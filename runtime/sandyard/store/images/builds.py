"""The records of image builds. Each build that succeeds is a version, and never changes again."""

import re
import secrets
from collections.abc import Collection, Iterator
from datetime import UTC, datetime
from typing import Annotated, Literal

from boto3.dynamodb.conditions import Attr, ConditionBase, Key

from sandyard.spec.base import IgnoreUnknownKeys, StoredRecord
from sandyard.spec.image.model import ImageSpec
from sandyard.spec.runtime.settings import ImageSettings
from sandyard.spec.runtime.table import PARTITION_KEY, SORT_KEY
from sandyard.spec.units import MIB
from sandyard.store.dynamo.table import Item, Table, key, to_item, to_record

BuildState = Literal["queued", "building", "good", "failed", "interrupted"]
Trigger = Literal["change", "schedule", "manual"]

# An image's version is a date and a random number. A template's is a hash of its definition and a serial number.
_VERSION_PATTERN = re.compile(r"[0-9]{8}-[0-9a-f]{6}|[0-9a-f]{12}-[0-9]{10}")


def version_name(image: str, version: str) -> str:
    return f"{image}:{version}"


def version_snapshot(image: str, version: str) -> str:
    """Return the id of the snapshot that has a version's disk."""
    return f"images/{image}/{version}"


class Version(StoredRecord):
    """A successful build of an image, with the facts that are needed to place its workspaces."""

    image: str
    id: str
    cpus: int
    memory_mib: int
    disk_mib: int
    has_on_claim: bool = False
    mcp: list[str] = []
    has_new_keys: bool = False  # see `Build.has_new_keys`

    @property
    def name(self) -> str:
        return version_name(self.image, self.id)


class Promotion(StoredRecord):
    """Where a version that was built in another stack came from."""

    stack: str
    at: float  # when it was last promoted
    was_released: bool = False


class Build(StoredRecord):
    """The record of one attempt to build an image."""

    format: Literal[1] = 1
    image: str
    id: str
    state: BuildState = "queued"
    settings: ImageSettings  # as they were when it was queued
    trigger: Trigger
    attempt: int = 1
    login_key: str | None = None  # in S3, until the build ends: the login for its base's registry
    host: str | None = None
    queued_at: float
    started_at: float | None = None
    ended_at: float | None = None
    error: str | None = None
    failed_step: str | None = None
    built_spec: Annotated[ImageSpec, IgnoreUnknownKeys] | None = None  # only if the build changed the spec
    promoted: Promotion | None = None  # if so, a host only verifies it, and only a pin or a hold releases it
    retired_at: float | None = None  # hidden from then on, and removed unless something turns out to use it

    @property
    def name(self) -> str:
        return version_name(self.image, self.id)

    @property
    def is_pending(self) -> bool:
        return self.state in ("queued", "building")

    @property
    def is_usable(self) -> bool:
        return self.state == "good" and self.retired_at is None

    @property
    def awaits_release(self) -> bool:
        """Whether this version was promoted from another stack, and no pin or rollback has released it yet."""
        return self.promoted is not None and not self.promoted.was_released

    @property
    def snapshot(self) -> str:
        return version_snapshot(self.image, self.id)

    @property
    def spec(self) -> ImageSpec:
        """The spec that workspaces start with. It has the user, workdir and variables that the build's steps set."""
        return self.built_spec or self.settings.spec

    @property
    def has_new_keys(self) -> bool:
        """Whether the image uses keys that a host of an older release would ignore, and so build or start wrongly."""
        spec = self.spec
        return bool(self.settings.recipe or self.built_spec or spec.dockerfile or spec.start or spec.docker)

    @property
    def version(self) -> Version:
        spec = self.spec
        return Version(
            image=self.image,
            id=self.id,
            cpus=spec.resources.cpus,
            memory_mib=spec.resources.memory // MIB,
            disk_mib=spec.resources.disk // MIB,
            has_on_claim=bool(spec.on_claim),
            mcp=list(spec.mcp),
            has_new_keys=self.has_new_keys,
        )


def _key(image: str, version: str) -> Item:
    return key(f"builds#{image}", version)


class Builds:
    """Reads and writes the records of builds."""

    def __init__(self, table: Table) -> None:
        self._table = table

    def queue(
        self,
        image: str,
        settings: ImageSettings,
        trigger: Trigger,
        now: float,
        attempt: int = 1,
        *,
        version: str | None = None,
        login_key: str | None = None,
    ) -> Build:
        """Write a new build's record, unless there is one of that version."""
        version = version or f"{datetime.fromtimestamp(now, UTC):%Y%m%d}-{secrets.token_hex(3)}"
        build = Build(
            image=image,
            id=version,
            settings=settings,
            trigger=trigger,
            attempt=attempt,
            queued_at=now,
            login_key=login_key,
        )
        self._table.put(_key(image, version) | to_item(build), only_if=Attr(PARTITION_KEY).not_exists())
        return build

    def replace(self, build: Build) -> None:
        """Write a promoted version's whole record. It keeps the id that it was built with, through every attempt."""
        self._table.put(_key(build.image, build.id) | to_item(build))

    def get(self, name: str) -> Build | None:
        """Return the build named `image:version`, if there is one."""
        image, _, version = name.partition(":")
        return to_record(Build, self._table.get(_key(image, version))) if _VERSION_PATTERN.fullmatch(version) else None

    def get_many(self, names: Collection[str]) -> dict[str, Build]:
        """Return those of the builds that exist, by name."""
        items = self._table.get_many([_key(*name.split(":")) for name in sorted(names)])
        return {build.name: build for build in map(Build.model_validate, items)}

    def between(self, image: str, first: str, last: str, *, ascending: bool = True) -> Iterator[Build]:
        """Yield the builds whose ids are in a range, reading each only when it is reached."""
        where = Key(PARTITION_KEY).eq(f"builds#{image}") & Key(SORT_KEY).between(first, last)
        return map(Build.model_validate, self._table.query(where, ascending=ascending, page_size=1))

    def of_image(self, image: str) -> list[Build]:
        """Return an image's builds, newest first."""
        builds = map(Build.model_validate, self._table.query(Key(PARTITION_KEY).eq(f"builds#{image}")))
        return sorted(builds, key=lambda build: build.queued_at, reverse=True)

    def start(self, build: Build, host: str, now: float) -> Build | None:
        """Mark a queued build as running on `host`.

        Only that host writes this, so a build that is `building` on a host that is not running it was interrupted.
        """
        mine = Attr("host").eq(host) & Attr("started_at").eq(now)
        return self._change(
            build, {"state": "building", "host": host, "started_at": now}, Attr("state").eq("queued") | mine
        )

    def finish(
        self,
        build: Build,
        state: BuildState,
        now: float,
        error: str | None = None,
        *,
        step: str | None = None,
        spec: ImageSpec | None = None,
    ) -> Build | None:
        """Record a build's result. Return None if its state has changed since it was read."""
        changes: Item = {"state": state, "ended_at": now, "error": error and error[-8000:], "failed_step": step}
        if spec and spec != build.settings.spec:
            changes["built_spec"] = to_item(spec)
        return self._change(build, changes, Attr("state").eq(build.state) & Attr("ended_at").not_exists())

    def set_retired(self, build: Build, retired_at: float | None) -> None:
        self._change(build, {"retired_at": retired_at}, Attr(PARTITION_KEY).exists())

    def forget(self, build: Build) -> None:
        self._table.delete(_key(build.image, build.id))

    def _change(self, build: Build, changes: Item, only_if: ConditionBase) -> Build | None:
        return to_record(Build, self._table.update(_key(build.image, build.id), changes, only_if=only_if))
