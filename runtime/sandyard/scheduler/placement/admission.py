"""Enforces a team's quotas, lifetime limit and idempotency keys when a workspace starts, resumes or pauses."""

import secrets
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple, TypeVar

from sandyard.scheduler.errors import AT_CAPACITY, ApiError
from sandyard.scheduler.placement.permits import OverQuotaError, find_free_shard, quotas_of
from sandyard.spec.runtime.settings import PlatformSettings, TeamSettings
from sandyard.store.connect import Store
from sandyard.store.dynamo.table import RefusedError, Update
from sandyard.store.hosts.model import Host
from sandyard.store.hosts.reservations import Reservation
from sandyard.store.images.builds import Version
from sandyard.store.teams.api_keys import ApiKey
from sandyard.store.teams.quotas import PermitHolder, Quota, QuotaShard
from sandyard.store.workspaces.final_disks import seconds_to_keep
from sandyard.store.workspaces.idempotency import Request
from sandyard.store.workspaces.model import Capture, Claim, Workspace

DEFAULT_TIMEOUT_SECONDS = 300
_ATTEMPTS = 20

T = TypeVar("T")


class RepeatedRequestError(Exception):
    """Another request with the same idempotency key got there first."""

    def __init__(self, request: Request) -> None:
        self.request = request


class _Idempotency(NamedTuple):
    idempotency_key: str
    body_sha256: str


def deadline_for(team: TeamSettings, since: float, now: float, timeout: int | None, *, is_exact: bool) -> float:
    """Return when a workspace that has run since `since` times out.

    A timeout past the team's maximum lifetime is refused if `is_exact`, and otherwise shortened.
    """
    wanted = now + (DEFAULT_TIMEOUT_SECONDS if timeout is None else timeout)
    latest = since + team.max_lifetime if team.max_lifetime else wanted
    if wanted > latest and is_exact and timeout is not None:
        left = max(0, int(latest - now))
        raise ApiError(400, f"timeout: this team's workspaces run for {team.max_lifetime} s at most, so {left} s more")
    return min(wanted, latest)


def new_claim(caller: ApiKey, settings: PlatformSettings, timeout: int | None, now: float, **options: Any) -> Claim:
    """Return a claim for the caller's team, with fresh tokens. `options` are further fields of `Claim`."""
    try:
        keep_disk = seconds_to_keep(options.get("metadata", {}))
    except ValueError as error:
        raise ApiError(400, f"metadata: {error}") from None
    ends_at = deadline_for(settings.teams[caller.team], now, now, timeout, is_exact=True)
    return Claim(
        claim_id=secrets.token_hex(8),
        team=caller.team,
        key_name=caller.name,
        token=secrets.token_hex(32),
        traffic_token=secrets.token_hex(32),
        started_at=now,
        running_since=now,
        ends_at=min(ends_at, options.get("delete_at") or ends_at),
        timeout=timeout or DEFAULT_TIMEOUT_SECONDS,
        keep_disk=keep_disk and min(keep_disk, settings.keep_paused_seconds),
        **options,
    )


class Admission:
    """Writes one request's change to a workspace, in one transaction with the quota permits that it needs.

    Make one with `to_start`, `to_resume` or `to_capture`. Its writes raise `OverQuotaError` if no permit is free.
    """

    def __init__(self, store: Store, team: str, quotas: Sequence[Quota], now: float) -> None:
        self._store = store
        self._team = team
        self._now = now
        self._shards: dict[Quota, QuotaShard | None] = dict.fromkeys(quotas)  # where a free permit was last seen
        self._idempotency: _Idempotency | None = None

    @classmethod
    def to_start(cls, store: Store, settings: PlatformSettings, claim: Claim, now: float) -> "Admission":
        team = claim.team or ""
        paused = quotas_of(settings, team, "paused") if claim.auto_pause or claim.keep_disk else []
        return cls(store, team, quotas_of(settings, team, "running") + paused, now)

    @classmethod
    def to_resume(cls, store: Store, settings: PlatformSettings, workspace: Workspace, now: float) -> "Admission":
        team = workspace.team or ""
        return cls(store, team, [] if workspace.is_asleep else quotas_of(settings, team, "running"), now)

    @classmethod
    def to_capture(
        cls, store: Store, settings: PlatformSettings, workspace: Workspace, capture: Capture, now: float
    ) -> "Admission":
        team, has_permit = workspace.team or "", workspace.auto_pause or workspace.keep_disk
        needs_permit = capture.kind == "pause" and not has_permit
        return cls(store, team, quotas_of(settings, team, "paused") if needs_permit else [], now)

    def only_once(self, idempotency_key: str, body_sha256: str) -> None:
        """Store an idempotency key with the write, which raises `RepeatedRequestError` if the key is taken."""
        self._idempotency = _Idempotency(idempotency_key, body_sha256)

    def check(self) -> None:
        """Raise `OverQuotaError` if the team has no free quota permit for this request. It takes none."""
        self._find_permits(list(self._shards))

    def claim_warm(self, workspace_id: str, version: Version, claim: Claim) -> bool:
        """Claim a warm workspace. Return False if another request got it first."""
        return self._write(
            PermitHolder(workspace_id), partial(self._store.workspaces.claim, workspace_id, version, claim)
        )

    def add(self, workspace: Workspace) -> None:
        """Write the record of a workspace that its host is to start."""
        self._write(PermitHolder(workspace.id), partial(self._store.workspaces.add, workspace))

    def resume(
        self, paused: Workspace, place: tuple[Host, Reservation] | None, ends_at: float, memory: bool
    ) -> Workspace | None:
        """Move a paused workspace to `starting`. Return None if it has changed since it was read."""
        holder = PermitHolder(paused.id, paused.generation + 1)
        return self._write(holder, partial(self._store.pauses.resume, paused, place, self._now, ends_at, memory))

    def request_capture(self, workspace: Workspace, capture: Capture) -> Workspace | None:
        """Ask a workspace's host for a checkpoint. Return None if the workspace has changed since it was read."""
        holder = PermitHolder(workspace.id, workspace.generation, capture.id)
        return self._write(holder, partial(self._store.pauses.ask, workspace, capture, self._now))

    def keep_paused(self, asleep: Workspace) -> Workspace | None:
        """Turn a workspace's sleep into an ordinary pause. Return None if it has changed since it was read."""
        holder = PermitHolder(asleep.id, asleep.generation, asleep.pause_checkpoint)
        return self._write(holder, partial(self._store.pauses.keep_paused, asleep, self._now))

    def _write(self, holder: PermitHolder, change: Callable[[Sequence[Update]], T]) -> T:
        """Run `change` in one transaction with the permits and the idempotency key.

        If a quota shard is full, try another.
        """
        for _ in range(_ATTEMPTS):
            permits = {quota: self._shard(quota, holder).take(holder) for quota in self._shards}
            try:
                return change([*self._request(holder.workspace), *permits.values()])
            except RefusedError as refused:
                self._find_permits([quota for quota, permit in permits.items() if permit is refused.update])
        why = f"team {self._team} is at its {AT_CAPACITY}, and its other requests keep taking the free permits"
        raise ApiError(429, f"over quota: {why}", retry_after=1)

    def _shard(self, quota: Quota, holder: PermitHolder) -> QuotaShard:
        if quota.limit == 0:
            raise OverQuotaError(quota)
        return self._shards[quota] or quota.home_shard(holder.workspace)

    def _find_permits(self, quotas: Sequence[Quota]) -> None:
        if self._idempotency and (
            earlier := self._store.requests.find(self._team, self._idempotency.idempotency_key, self._now)
        ):
            raise RepeatedRequestError(earlier)
        self._shards |= {quota: find_free_shard(self._store, quota, self._now) for quota in quotas}

    def _request(self, workspace_id: str) -> list[Update]:
        if self._idempotency is None:
            return []
        request = Request(workspace=workspace_id, body_sha256=self._idempotency.body_sha256, made_at=self._now)
        return [self._store.requests.take(self._team, self._idempotency.idempotency_key, request)]
