"""The checks on a workspace's tokens that every service makes."""

import hmac
import time

from aiohttp import hdrs, web

from sandyard.gateway.errors import RefusalError
from sandyard.spec.runtime.settings import PlatformSettings
from sandyard.store.workspaces.model import Workspace

ACCESS_TOKEN = "X-Access-Token"  # the header that carries the workspace's own token
# A workspace this young may belong to a team that is in the API's settings, and not yet in the gateway's.
_NEW_TEAM_SECONDS = 15


def token_matches(offered: str | None, token: str | None) -> bool:
    """Compare two tokens in constant time. A missing or empty one matches nothing."""
    return bool(offered and token and hmac.compare_digest(offered.encode(errors="replace"), token.encode()))


def bearer_token(request: web.Request) -> str | None:
    scheme, _, token = request.headers.get(hdrs.AUTHORIZATION, "").partition(" ")
    return token.strip() if scheme.lower() == "bearer" else None


def check_team(workspace: Workspace, settings: PlatformSettings) -> None:
    """Refuse a request for a workspace whose team was removed from the stack file. Its tokens stop, as its keys do."""
    if workspace.team not in settings.teams and time.time() - workspace.running_since > _NEW_TEAM_SECONDS:
        raise RefusalError("unauthenticated", "this workspace's team was removed from the stack file")
