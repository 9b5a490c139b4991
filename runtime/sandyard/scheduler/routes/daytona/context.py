"""The base class of the groups of Daytona's routes."""

import os
import time
from collections.abc import Callable
from functools import cached_property
from typing import Any
from urllib.parse import unquote

from cachetools import LRUCache

from sandyard.scheduler.errors import ApiError
from sandyard.scheduler.lifecycle.names import find_by_id_or_name
from sandyard.scheduler.routes.context import Reply, Routes
from sandyard.scheduler.routes.daytona import replies
from sandyard.spec.runtime.daytona import API_PATH, TOOLBOX_PATH, toolbox_signature
from sandyard.spec.runtime.settings import SANDBOX_URL_VARIABLE
from sandyard.store.hosts.model import Host
from sandyard.store.teams.api_keys import ApiKey
from sandyard.store.workspaces.model import Claim, Workspace, new_workspace
from sandyard.store.workspaces.pending import PendingCreate

_MAX_CACHED_VERSIONS = 1024


class DaytonaRoutes(Routes):
    """A group of Daytona's routes."""

    def bind(self, routes: dict[str, Callable[..., Reply]]) -> None:
        """Bind each "METHOD PATH" below Daytona's prefix."""
        for route, handler in routes.items():
            method, path = route.split()
            self.app.route(API_PATH + path, method)(handler)

    def caller(self, *, is_poll: bool = False) -> ApiKey:
        scheme, _, secret = (self.header("authorization") or "").partition(" ")
        if scheme.lower() != "bearer":
            raise ApiError(401, "no API key: send one as `Authorization: Bearer KEY`")
        return self._callers.identify(secret.strip(), time.time(), is_poll=is_poll)

    def find(self, caller: ApiKey, id_or_name: str) -> Workspace | PendingCreate:
        return find_by_id_or_name(self.store, caller.team, unquote(id_or_name))

    def find_created(self, caller: ApiKey, id_or_name: str) -> Workspace:
        if isinstance(found := self.find(caller, id_or_name), PendingCreate):
            raise ApiError(409, f"sandbox {found.id} is waiting for its image to be built")
        return found

    @property
    def region(self) -> str:
        return str(self.store.s3.meta.region_name)

    def check_region(self, field: str, wanted: str | None) -> None:
        """Refuse a region other than the stack's. Daytona's `us` and `eu` stand for any of AWS's regions there."""
        if wanted and not f"{self.region}-".startswith(f"{wanted}-"):
            raise ApiError(400, f"{field}: this stack is in {self.region}, and not in {wanted!r}; name that, or none")

    @property
    def scheme(self) -> str:
        is_secure = self.header("x-forwarded-proto") == "https" or SANDBOX_URL_VARIABLE in os.environ
        return "https" if is_secure else "http"

    @property
    def api_url(self) -> str:
        """The API's address, as this caller reached it."""
        return f"{self.scheme}://{self.header('host')}"

    @property
    def gateway_url(self) -> str:
        """The address at which the load balancer passes requests to the hosts."""
        domain = self.store.settings.current().domain
        has_own_name = domain and self.scheme == "https"
        return os.environ.get(SANDBOX_URL_VARIABLE) or (f"https://sandbox.{domain}" if has_own_name else self.api_url)

    def toolbox_url(self, caller: ApiKey, claim: Claim) -> str:
        return f"{self.gateway_url}{TOOLBOX_PATH}/{toolbox_signature(claim.token or '', caller.sha256)}"

    def describe(self, caller: ApiKey, workspace: Workspace) -> dict[str, Any]:
        """Return a sandbox as it is listed."""
        user, toolbox = workspace.user or self._default_user(workspace), self.toolbox_url(caller, workspace)
        return replies.sandbox(workspace, time.time()) | {
            "user": user,
            "target": self.region,
            "toolboxProxyUrl": toolbox,
        }

    def detail(self, caller: ApiKey, workspace: Workspace) -> dict[str, Any]:
        return self.describe(caller, workspace) | {"env": workspace.env}

    def pending_detail(self, caller: ApiKey, pending: PendingCreate) -> dict[str, Any]:
        nowhere = Host(id="", address="", first_seen_at=0)
        return self.detail(caller, new_workspace(pending.id, pending.version, nowhere, pending.claim))

    @cached_property
    def _users(self) -> LRUCache[str, str]:
        return LRUCache(_MAX_CACHED_VERSIONS)

    def _default_user(self, workspace: Workspace) -> str:
        """Return the user of a workspace's version, or "" while that is being built. It never changes afterwards."""
        name = workspace.version_name
        if name not in self._users and (build := self.store.builds.get(name)) and build.state == "good":
            self._users[name] = build.spec.user
        return self._users.get(name, "")
