"""The routes under `/console`. Its files need no key, since they hold nothing of the stack's."""

import os
import time

from aws_lambda_powertools.event_handler import ALBResolver
from pydantic import Field

from sandyard.scheduler.errors import ApiError
from sandyard.scheduler.routes.console.files import ConsoleFiles
from sandyard.scheduler.routes.context import Reply, Routes, reply
from sandyard.scheduler.routes.e2b.replies import connection
from sandyard.scheduler.routes.requests import Body
from sandyard.spec.runtime.settings import SANDBOX_URL_VARIABLE
from sandyard.store.teams.tickets import TICKET_SECONDS

_NO_STORE = {"Cache-Control": "no-store"}


class Redeem(Body):
    """The body of a request to exchange a ticket for its API key."""

    ticket: str = Field(pattern=r"^[0-9a-f]{64}$")


class ConsoleRoutes(Routes):
    """Serves the console's files, signs a browser in, and tells it how to reach workspaces."""

    def register(self, app: ALBResolver) -> None:
        self._files = ConsoleFiles()
        app.get("/console")(self._page)
        app.get("/console/")(self._page)
        app.get("/console/session")(self._session)
        app.post("/console/tickets")(self._issue_ticket)
        app.post("/console/tickets/redeem")(self._redeem_ticket)
        app.get("/console/sandboxes/<workspace_id>")(self._tokens)
        app.get("/console/<version>/<name>")(self._file)
        app.get("/console/<version>/<folder>/<name>")(self._file)

    def _page(self) -> Reply:
        return self._files.page(self.header("host") or "", self._workspace_origin())

    def _file(self, version: str, name: str, folder: str | None = None) -> Reply:
        return self._files.file(self.header("host") or "", version, f"{folder}/{name}" if folder else name)

    def _workspace_origin(self) -> str | None:
        """Return where a browser sends workspaces' commands, with `*` for `<port>-<id>`. None is the API's origin."""
        domain = self.store.settings.current().domain
        has_own_names = domain and self.header("x-forwarded-proto") == "https"
        return f"https://*.{domain}" if has_own_names else os.environ.get(SANDBOX_URL_VARIABLE)

    def _session(self) -> Reply:
        caller, settings = self.caller(), self.store.settings.current()
        session = {
            "team": caller.team,
            "keyName": caller.name,
            "domain": settings.domain,
            "workspaceOrigin": self._workspace_origin(),
            "ports": {name: sorted(settings.images[name].spec.ports) for name in settings.teams[caller.team].images},
        }
        return reply(200, session, _NO_STORE)

    def _tokens(self, workspace_id: str) -> Reply:
        """Answer as E2B's connect does, but without resuming the workspace or changing its timeout."""
        workspace = self.workspace(workspace_id, self.caller().team)
        return reply(200, connection(workspace, self.store.settings.current().domain), _NO_STORE)

    def _issue_ticket(self) -> Reply:
        self.caller()
        ticket = self.store.tickets.issue(self.header("x-api-key") or "", time.time())
        return reply(201, {"ticket": ticket, "expiresInSeconds": TICKET_SECONDS}, _NO_STORE)

    def _redeem_ticket(self) -> Reply:
        api_key = self.store.tickets.redeem(self.body(Redeem).ticket, time.time())
        if api_key is None:
            raise ApiError(401, "this link has been used or has expired: run `sandyard console` again")
        return reply(200, {"apiKey": api_key}, _NO_STORE)
