"""The entry point of the API function, which serves the REST routes behind the load balancer."""

from functools import cache
from typing import Any

from aws_lambda_powertools import Logger
from aws_lambda_powertools.event_handler import ALBResolver
from aws_lambda_powertools.event_handler.exceptions import NotFoundError

from sandyard.scheduler.environment import store_from_environment
from sandyard.scheduler.errors import ApiError, NotYetBuiltError
from sandyard.scheduler.monitoring import emit
from sandyard.scheduler.routes.authentication import Callers
from sandyard.scheduler.routes.changes import ChangesRoutes
from sandyard.scheduler.routes.console.routes import ConsoleRoutes
from sandyard.scheduler.routes.context import Reply, refusal, reply
from sandyard.scheduler.routes.daytona.creating import CreateRoutes
from sandyard.scheduler.routes.daytona.options import OptionRoutes
from sandyard.scheduler.routes.daytona.sandboxes import SandboxRoutes
from sandyard.scheduler.routes.daytona.snapshots import SnapshotRoutes
from sandyard.scheduler.routes.daytona.unsupported import refuse_route
from sandyard.scheduler.routes.e2b.checkpoints import CheckpointRoutes
from sandyard.scheduler.routes.e2b.templates.builds import BuildRoutes
from sandyard.scheduler.routes.e2b.templates.templates import TemplateRoutes
from sandyard.scheduler.routes.e2b.workspaces import WorkspaceRoutes
from sandyard.scheduler.routes.openapi import document
from sandyard.scheduler.routes.runs.denials import DenialRoutes
from sandyard.scheduler.routes.runs.images import ImageRoutes
from sandyard.scheduler.routes.runs.logs import LogRoutes
from sandyard.scheduler.routes.runs.runs import RunRoutes
from sandyard.scheduler.routes.runs.team import TeamRoutes
from sandyard.scheduler.routes.runs.traces import TraceRoutes
from sandyard.spec.runtime import daytona
from sandyard.spec.runtime.metrics import API_ERRORS, API_REFUSALS
from sandyard.store.connect import STORE_ERRORS, Store

log = Logger(service="api")

# Add a new group of routes here. See `sandyard.scheduler.routes`.
ROUTE_GROUPS = (
    WorkspaceRoutes,
    CheckpointRoutes,
    ChangesRoutes,
    TemplateRoutes,
    BuildRoutes,
    RunRoutes,
    TraceRoutes,
    DenialRoutes,
    LogRoutes,
    TeamRoutes,
    ImageRoutes,
    ConsoleRoutes,
    CreateRoutes,
    SandboxRoutes,
    OptionRoutes,
    SnapshotRoutes,
)

# What to do instead of calling a route that is not supported, by a part of its path.
_INSTEAD = {
    "volumes": "keep files in a snapshot (create_snapshot), or seed them in the image",
    "secrets": "name it under sandyard:credentials and store it with `sandyard secret set`",
    "logs": "a build's status has its log",
}


class Api:
    """The REST API of one Lambda worker: its routes, and the conversion of errors into replies and metrics."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self.resolver = app = ALBResolver(decode_query_parameters=True)
        callers = Callers(store)
        groups = [group(store, app, callers) for group in ROUTE_GROUPS]
        for group in groups:
            group.register(app)
        openapi = cache(lambda: document([operation for group in groups for operation in group.operations]))
        app.get("/openapi.json")(lambda: reply(200, openapi()))
        app.get("/health")(lambda: reply(200, {"status": "ok"}))
        app.route("/files", ["GET", "POST"])(_signed_url_without_sandbox)
        app.not_found(self._unknown_route)
        app.exception_handler(ApiError)(self._refusal)
        app.exception_handler(Exception)(self._failure)

    def _refusal(self, error: ApiError) -> Reply:
        if error.status == 429:
            emit(self._store, {API_REFUSALS: 1})
        elif error.status >= 500 and not isinstance(error, NotYetBuiltError):
            emit(self._store, {API_ERRORS: 1})
        return refusal(error)

    def _failure(self, error: Exception) -> Reply:
        log.exception("request failed")
        if isinstance(error, STORE_ERRORS):
            return self._refusal(ApiError(503, "the platform's records are out of reach", retry_after=1))
        return self._refusal(ApiError(500, "internal error; the API function's log has the cause"))

    def _unknown_route(self, _: NotFoundError) -> Reply:
        # Not 404, which the SDK would report as a sandbox that is gone.
        method, path = self.resolver.current_event.http_method, self.resolver.current_event.path[:200]
        if path.startswith(daytona.API_PATH):
            return refusal(refuse_route(method, path))
        instead = "".join(f"; instead, {what}" for part, what in _INSTEAD.items() if part in path.split("/"))
        return refusal(ApiError(501, f"{method} {path!r} is not supported by sandyard{instead}"))


def _signed_url_without_sandbox() -> Reply:
    raise ApiError(
        400,
        "this signed URL names no sandbox, because E2B_SANDBOX_URL was set when it was made: "
        "send it with the header E2b-Sandbox-Id, or unset that variable and use the stack's domain",
    )


@cache
def _api() -> Api:
    return Api(store_from_environment())


def handler(event: dict[str, Any], context: Any) -> dict[str, Any]:
    """Serve one request from the load balancer."""
    return _api().resolver.resolve(event, context)
