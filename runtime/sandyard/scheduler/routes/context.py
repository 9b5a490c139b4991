"""The base class of every group of routes, and the functions that build replies."""

import base64
import json
import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any
from urllib.parse import unquote_plus

from aws_lambda_powertools.event_handler import ALBResolver, Response

from sandyard.scheduler.errors import ApiError, no_such_workspace
from sandyard.scheduler.lifecycle.lookup import find_workspace
from sandyard.scheduler.placement.catalog import Catalog
from sandyard.scheduler.placement.create import Placement
from sandyard.scheduler.placement.host_index import HostIndex
from sandyard.scheduler.routes.authentication import Callers
from sandyard.scheduler.routes.openapi import Operation
from sandyard.scheduler.routes.requests import AnyBody, parse_body, parse_query
from sandyard.store.connect import Store
from sandyard.store.teams.api_keys import ApiKey
from sandyard.store.workspaces.model import Workspace

Reply = Response[str]


def reply(status: int, content: object = None, headers: dict[str, str] | None = None) -> Reply:
    """Return a reply with `content` as its JSON body."""
    # The load balancer answers 502 to a null body.
    return Response(status, "application/json", "" if content is None else json.dumps(content), headers)


def refusal(error: ApiError) -> Reply:
    """Return the reply for an error, in the shape that E2B's clients read."""
    headers = {"Retry-After": str(error.retry_after)} if error.retry_after else {"Should-Retry": "false"}
    return reply(error.status, {"code": error.status, "message": str(error)}, headers)


class Routes(ABC):
    """A group of related routes, with access to the current request.

    It serves one request at a time, as a Lambda worker does.
    """

    def __init__(self, store: Store, app: ALBResolver, callers: Callers) -> None:
        self.store = store
        self.host_index = HostIndex(store)
        self.catalog = Catalog(store)
        self.placement = Placement(store, self.host_index)
        self.app = app
        self.operations: list[Operation] = []
        self._callers = callers

    @abstractmethod
    def register(self, app: ALBResolver) -> None:
        """Bind each of the group's paths to the method that serves it."""

    def publish(self, path: str, handler: Callable[..., Reply], **described: Any) -> None:
        """Bind a route that is sandyard's own, and put it in the OpenAPI document. See `Operation` for `described`."""
        self.operations.append(operation := Operation(path, handler, **described))
        self.app.route(path, operation.method)(handler)

    def caller(self, *, is_poll: bool = False) -> ApiKey:
        """Authenticate the request and count it against the rate limit. Call this once in every route."""
        return self._callers.identify(self.header("x-api-key"), time.time(), is_poll=is_poll)

    def header(self, name: str) -> str | None:
        values = self.app.current_event.resolved_headers_field.get(name)
        return values[-1] if values else None

    def body(self, model: type[AnyBody]) -> AnyBody:
        """Parse the request's JSON body, or raise a 400."""
        event = self.app.current_event
        text = event.body or ""
        return parse_body(model, base64.b64decode(text) if event.is_base64_encoded else text.encode(errors="replace"))

    def query(self, model: type[AnyBody]) -> AnyBody:
        """Parse the request's query string, or raise a 400."""
        # The load balancer decodes nothing, and Powertools would keep the + that many clients write for a space.
        written = self.app.current_event.multi_value_query_string_parameters
        return parse_query(model, {unquote_plus(name): [*map(unquote_plus, each)] for name, each in written.items()})

    def workspace(self, workspace_id: str, team: str) -> Workspace:
        """Return one of the team's running or paused workspaces. Raise a 404 for any other id."""
        return find_workspace(self.store, workspace_id, team)

    def notify_host(self, workspace_id: str, changed: Workspace | None) -> Reply:
        """Notify the host of a changed workspace and return a 204. Raise a 404 if the write found no workspace."""
        if changed is None:
            raise no_such_workspace(workspace_id)
        if not changed.is_released:
            self.store.inboxes.notify_workspace_changed(changed.host, workspace_id)
        return reply(204)
