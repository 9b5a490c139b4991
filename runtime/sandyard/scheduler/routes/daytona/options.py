"""Daytona's routes that change a sandbox's labels, intervals and network options."""

import re
import time
from typing import Any

from aws_lambda_powertools.event_handler import ALBResolver

from sandyard.scheduler.errors import ApiError, no_such_workspace
from sandyard.scheduler.lifecycle.timeouts import set_timeout
from sandyard.scheduler.placement.limits import check_narrows
from sandyard.scheduler.routes.context import Reply, reply
from sandyard.scheduler.routes.daytona import replies
from sandyard.scheduler.routes.daytona.context import DaytonaRoutes
from sandyard.scheduler.routes.daytona.requests import MAX_MINUTES, Labels, NetworkSettings
from sandyard.spec.egress.restriction import NetworkRestriction
from sandyard.spec.runtime.settings import FOREVER, PlatformSettings
from sandyard.store.teams.api_keys import ApiKey
from sandyard.store.workspaces.final_disks import KEEP_DISK
from sandyard.store.workspaces.model import Workspace


def retention(settings: PlatformSettings, minutes: int | None) -> dict[str, Any]:
    """Return the record's fields for an auto-delete interval. A negative one is none."""
    seconds = None if minutes is None or minutes < 0 else 60 * minutes
    if seconds and seconds > settings.keep_paused_seconds:
        most = settings.keep_paused_seconds // 60
        raise ApiError(400, f"autoDeleteInterval: the stack's data.paused.keep allows {most} minutes at most")
    return {"keep_paused": seconds, "auto_pause_memory": seconds != 0}


def check_public(settings: PlatformSettings, is_public: bool) -> None:
    if is_public and not settings.domain:
        raise ApiError(
            400, "public: a public preview link needs ingress.domain in the stack file; send the link's token"
        )


class OptionRoutes(DaytonaRoutes):
    """The routes that each change one of a sandbox's settings."""

    def register(self, app: ALBResolver) -> None:
        self.bind(
            {
                "PUT /sandbox/<sandbox>/labels": self._set_labels,
                "POST /sandbox/<sandbox>/autostop/<minutes>": self._set_auto_stop,
                "POST /sandbox/<sandbox>/autopause/<minutes>": self._set_auto_stop,
                "POST /sandbox/<sandbox>/autoarchive/<minutes>": self._set_auto_archive,
                "POST /sandbox/<sandbox>/autodelete/<minutes>": self._set_auto_delete,
                "POST /sandbox/<sandbox>/ttl/<minutes>": self._set_ttl,
                "POST /sandbox/<sandbox>/last-activity": self._note_activity,
                "POST /sandbox/<sandbox>/network-settings": self._set_network,
                "POST /sandbox/<sandbox>/public/<is_public>": self._set_public,
            }
        )

    def _set_labels(self, sandbox: str) -> Reply:
        caller, labels = self.caller(), self.body(Labels).labels
        workspace = self.find_created(caller, sandbox)
        if labels.get(KEEP_DISK) != workspace.metadata.get(KEEP_DISK):
            raise ApiError(400, f"the label {KEEP_DISK} is fixed at create; to keep files later, take a snapshot")
        self._set(caller, workspace, metadata=labels)
        return reply(200, {"labels": labels})

    def _set_auto_stop(self, sandbox: str, minutes: str) -> Reply:
        caller, seconds = self.caller(), 60 * _minutes(minutes)
        workspace = self.find_created(caller, sandbox)
        if seconds and not workspace.auto_pause:  # it has no permit to be paused
            raise ApiError(409, f"sandbox {workspace.id} was created through E2B's SDK, without on_timeout='pause'")
        changed = self.store.pauses.set_auto_stop(workspace.id, caller.team, time.time(), seconds or None)
        return self._changed(caller, workspace, changed)

    def _set_auto_archive(self, sandbox: str, minutes: str) -> Reply:
        caller = self.caller()
        return self._set(caller, self.find_created(caller, sandbox), archive_after=60 * _minutes(minutes) or None)

    def _set_auto_delete(self, sandbox: str, minutes: str) -> Reply:
        caller = self.caller()
        options = retention(self.store.settings.current(), _minutes(minutes, least=-MAX_MINUTES))
        return self._set(caller, self.find_created(caller, sandbox), **options)

    def _set_ttl(self, sandbox: str, minutes: str) -> Reply:
        """Delete the sandbox that long from now, whatever its state is then. Zero is never."""
        caller, seconds, now = self.caller(), 60 * _minutes(minutes), time.time()
        workspace = self.find_created(caller, sandbox)
        lifetime = self.store.settings.current().teams[caller.team].max_lifetime or FOREVER
        if replies.state(workspace, now) == "started":
            left = int(workspace.run.began_at + lifetime - now) - 1  # a second, for the call itself
            set_timeout(self.store, workspace.id, caller.team, max(0, min(seconds or FOREVER, left)))
        return self._set(caller, workspace, delete_at=now + seconds if seconds else None)

    def _note_activity(self, sandbox: str) -> Reply:
        caller = self.caller()
        workspace = self.find_created(caller, sandbox)
        self.notify_host(workspace.id, self.store.pauses.note_activity(workspace.id, caller.team, time.time()))
        return reply(201)

    def _set_network(self, sandbox: str) -> Reply:
        caller, body = self.caller(), self.body(NetworkSettings)
        workspace = self.find_created(caller, sandbox)
        network = body.applied_to(workspace.network)
        check_narrows(network, self.store.settings.current().egress, caller.team, "domainAllowList")
        return self._replace_network(caller, workspace, network)

    def _set_public(self, sandbox: str, is_public: str) -> Reply:
        caller = self.caller()
        workspace = self.find_created(caller, sandbox)
        if is_public.lower() not in ("true", "false"):
            raise ApiError(400, "isPublic: expected true or false")
        check_public(self.store.settings.current(), wanted := is_public.lower() == "true")
        changes = {"public_ports": wanted, "allow_public_traffic": wanted or workspace.network.allow_public_traffic}
        return self._replace_network(caller, workspace, workspace.network.model_copy(update=changes))

    def _replace_network(self, caller: ApiKey, workspace: Workspace, network: NetworkRestriction) -> Reply:
        changed = self.store.workspaces.set_network(workspace.id, caller.team, time.time(), network)
        return self._changed(caller, workspace, changed)

    def _set(self, caller: ApiKey, workspace: Workspace, **options: Any) -> Reply:
        changed = self.store.pauses.set_options(workspace.id, caller.team, time.time(), **options)
        return self._changed(caller, workspace, changed)

    def _changed(self, caller: ApiKey, before: Workspace, changed: Workspace | None) -> Reply:
        if changed is None:
            raise no_such_workspace(before.id)
        self.notify_host(before.id, changed)
        return reply(200, self.detail(caller, changed))


def _minutes(text: str, least: int = 0) -> int:
    if not re.fullmatch(r"-?[0-9]{1,9}", text) or not least <= int(text) <= MAX_MINUTES:
        raise ApiError(400, f"the interval must be a whole number of minutes, up to {MAX_MINUTES}")
    return int(text)
