"""Keeps one workspace's cookies away from another's ports.

All workspaces share a parent domain, and a browser sends that domain's cookies to every one of them. A server cannot
set such a cookie, because `restrict_to_host` edits its replies. A page's script can, so `ParentCookieRemover` has the
browser delete them before a page is loaded, and before a request from another origin is passed on.
"""

import re
from collections.abc import Iterator

from aiohttp import hdrs, web
from multidict import CIMultiDict

from sandyard.gateway.errors import RefusalError
from sandyard.gateway.ports.sent_cookies import SentCookies
from sandyard.spec.units import KIB

# One redirect stays within the header limits of aiohttp, an ALB and CloudFront. A browser follows 20 in a row.
_HEADERS_PER_REDIRECT, _BYTES_PER_REDIRECT = 100, 16 * KIB
MAX_REDIRECTS = 12
_MAX_COOKIE_PATH = 1024  # browsers ignore a longer one
_WORKSPACE_HOST = re.compile(r"[0-9]+-[a-z0-9]+\.([a-z0-9.-]+)(:[0-9]+)?")
_UNSENDABLE = re.compile(r"[\x00-\x08\x0a-\x1f\x7f\ud800-\udfff]")
_CLEAR_SITE_DATA = "Clear-Site-Data"
_CLEARED_FOR_ONE_ORIGIN = ('"cache"', '"storage"', '"executionContexts"')


def split_cookies(request: web.Request) -> list[str]:
    """Return each `name=value` that a request carries. Unlike `request.cookies`, it keeps those that share a name."""
    return [cookie.strip() for line in request.headers.getall(hdrs.COOKIE, []) for cookie in line.split(";")]


def restrict_to_host(headers: CIMultiDict[str]) -> CIMultiDict[str]:
    """Edit a reply's headers so that it can neither set nor clear the parent domain's cookies."""
    for cookie in headers.popall(hdrs.SET_COOKIE, []):
        pair, *attributes = cookie.split(";")
        kept = [each for each in attributes if each.partition("=")[0].strip().lower() != "domain"]
        headers.add(hdrs.SET_COOKIE, ";".join([pair, *kept]))
    asked = {kind.strip() for line in headers.popall(_CLEAR_SITE_DATA, []) for kind in line.split(",")}
    if kinds := [kind for kind in _CLEARED_FOR_ONE_ORIGIN if kind in asked or '"*"' in asked]:
        headers[_CLEAR_SITE_DATA] = ", ".join(kinds)
    return headers


class ParentCookieRemover:
    """Makes a browser delete the parent domain's cookies, by redirecting a request to its own address.

    A request does not say which domain a cookie is for, so the redirect expires every name for the parent domain.
    Cookies of the workspace's own host name survive that. What was expired is remembered here and not in a cookie, so
    a client that ignores Set-Cookie does not loop. Only the workspace's own host sees every request, so use it there.
    """

    def __init__(self, sent: SentCookies) -> None:
        self._sent = sent

    def redirect(self, request: web.Request, path: str, cookies: list[str]) -> web.Response | None:
        """Return the redirect, or None if the request may go on to the guest with these cookies."""
        host = _WORKSPACE_HOST.fullmatch(request.host.lower())
        if not host or not _should_check(request):
            return None
        browser = [request.headers.get(name) for name in (hdrs.USER_AGENT, "Sec-Fetch-Mode", "Sec-Fetch-Dest")]
        key = hash((request.host, request.method, path, *browser))
        sent = self._sent.take(key)
        is_https = request.headers.get(hdrs.X_FORWARDED_PROTO) == "https"
        batch = _next_batch(_expiries(cookies, host[1], path, is_https), sent)
        if not batch:
            return None
        self._sent.put(key, sent | set(map(hash, batch)))
        # "/." keeps a path that starts with two slashes from naming another site.
        headers = CIMultiDict({"Location": "/." + path, "Cache-Control": "no-store"})
        # A script may follow the redirect from any origin. The app's own answer decides what it can read.
        headers["Cross-Origin-Resource-Policy"] = "cross-origin"
        if origin := request.headers.get(hdrs.ORIGIN):
            headers[hdrs.ACCESS_CONTROL_ALLOW_ORIGIN] = origin
            headers[hdrs.ACCESS_CONTROL_ALLOW_CREDENTIALS] = "true"
        headers.extend((hdrs.SET_COOKIE, expiry) for expiry in batch)
        return web.Response(status=307, headers=headers)


def _should_check(request: web.Request) -> bool:
    """Return whether a browser is loading a page, or calling from another origin.

    A page's calls to its own origin are left alone: service workers, streamed uploads and WebSockets fail if they are
    redirected. Over plain HTTP a browser sends no Sec-Fetch headers, and only a page load can be recognised.
    """
    headers = request.headers
    if hdrs.UPGRADE in headers:
        return False
    is_page = headers.get("Sec-Fetch-Mode") == "navigate" or "Upgrade-Insecure-Requests" in headers
    return (is_page and request.method == hdrs.METH_GET) or headers.get("Sec-Fetch-Site") not in (None, "same-origin")


def _expiries(cookies: list[str], domain: str, path: str, is_https: bool) -> Iterator[str]:
    """Yield a Set-Cookie value for each cookie of the parent domain that could be among `cookies`."""
    names = {cookie.partition("=")[0].strip() for cookie in cookies}
    # A browser accepts no Domain on a __Host- cookie.
    names = {name for name in names if not name.startswith("__Host-") and not _UNSENDABLE.search(name)}
    if not names:
        return
    variants = ["; Secure; SameSite=None", "; Secure; SameSite=None; Partitioned"] if is_https else [""]
    for prefix in _cookie_paths(path):
        for name in ["", *sorted(names)]:  # a cookie without a name is sent as its value, which can look like any
            for variant in variants:
                yield f"{name}=x; Domain={domain}; Path={prefix}; Max-Age=0{variant}"


def _cookie_paths(path: str) -> list[str]:
    """Return each Path that matches a request's path: for /a/b, they are /, /a, /a/ and /a/b."""
    path = path.partition("?")[0].partition(";")[0][:_MAX_COOKIE_PATH]
    ends = {end for slash in re.finditer("/", path) for end in slash.span()} | {len(path)}
    return [path[:end] for end in sorted(ends) if end]


def _next_batch(expiries: Iterator[str], sent: set[int]) -> list[str]:
    """Return as many of the unsent expiries as fit in one redirect. Refuse a request that needs too many redirects."""
    batch: list[str] = []
    batch_bytes = total_bytes = 0
    for count, expiry in enumerate(expiries, 1):
        total_bytes += len(expiry)
        if count > MAX_REDIRECTS * _HEADERS_PER_REDIRECT or total_bytes > MAX_REDIRECTS * _BYTES_PER_REDIRECT:
            message = "this request has too many cookies to check at a path this deep; clear this site's cookies"
            raise RefusalError("invalid_argument", message, 431)
        if hash(expiry) not in sent and len(batch) < _HEADERS_PER_REDIRECT and batch_bytes < _BYTES_PER_REDIRECT:
            batch.append(expiry)
            batch_bytes += len(expiry)
    return batch
