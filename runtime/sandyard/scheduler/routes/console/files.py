"""The console's files, and the headers that tell a browser what each may do."""

import hashlib
import re
from functools import cached_property
from pathlib import Path, PurePosixPath

from aws_lambda_powertools.event_handler import Response

from sandyard.scheduler.errors import ApiError
from sandyard.scheduler.routes.context import Reply

STATIC = Path(__file__).with_name("static")
_TYPES = {".css": "text/css", ".html": "text/html", ".js": "text/javascript", ".svg": "image/svg+xml"}

# `{own}` is the console's folder. 'self' would be too wide: a workspace's files may be served under this name too.
# With no Trusted Types policy allowed, a browser refuses to turn any string into markup or script.
_PAGE_POLICY = (
    "default-src 'none'; script-src {own}; style-src {own}; img-src {own}; frame-src {own}; base-uri 'none'; "
    "form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'; trusted-types 'none'"
)
# xterm.js parses a guest's output and needs inline styles, so it runs in a frame with no origin, key or network.
_TERMINAL_POLICY = (
    "sandbox allow-scripts; default-src 'none'; script-src {own}; style-src {own} 'unsafe-inline'; base-uri 'none'; "
    "form-action 'none'; frame-ancestors 'self'"
)
_ALWAYS = {"X-Content-Type-Options": "nosniff", "Referrer-Policy": "no-referrer"}
# With a domain, workspaces' pages are on the same site. These keep them out of the console's window and process.
_ISOLATED = {"Cross-Origin-Opener-Policy": "same-origin", "Origin-Agent-Cluster": "?1"}


class ConsoleFiles:
    """Serves `static/`. Each file's path has a hash of them all, so that a browser may cache it for good."""

    @cached_property
    def _texts(self) -> dict[str, str]:
        paths = sorted(path for path in STATIC.rglob("*") if path.suffix in _TYPES)
        return {path.relative_to(STATIC).as_posix(): path.read_text(encoding="utf-8") for path in paths}

    @cached_property
    def _version(self) -> str:
        return hashlib.sha256(repr((self._texts, _TERMINAL_POLICY)).encode()).hexdigest()[:12]

    def page(self, host: str, workspace_origin: str | None) -> Reply:
        """Return the console's one page. It may call its own origin, and `workspace_origin` for a terminal."""
        policy = f"{_PAGE_POLICY.format(own=_own_folder(host))}; connect-src 'self' {workspace_origin or ''}".strip()
        headers = _ALWAYS | _ISOLATED | {"Content-Security-Policy": policy, "Cache-Control": "no-store"}
        html = self._texts["index.html"].replace("{files}", f"/console/{self._version}")
        return Response(200, "text/html; charset=utf-8", html, headers)

    def file(self, host: str, version: str, name: str) -> Reply:
        """Return one of the files that the page loads. A page that was opened before an upgrade gets the new one."""
        if name not in self._texts or name == "index.html":
            raise ApiError(404, f"the console has no file {name[:100]!r}")
        headers = _ALWAYS | {
            "Content-Security-Policy": _TERMINAL_POLICY.format(own=_own_folder(host)),
            "Cache-Control": "max-age=31536000, immutable" if version == self._version else "no-store",
            "Access-Control-Allow-Origin": "*",  # without which the terminal's frame could load no module
        }
        return Response(200, f"{_TYPES[PurePosixPath(name).suffix]}; charset=utf-8", self._texts[name], headers)


def _own_folder(host: str) -> str:
    if not re.fullmatch(r"[A-Za-z0-9.-]+(:[0-9]+)?", host):
        raise ApiError(400, "the Host header is not a host name")
    return f"{host}/console/"
