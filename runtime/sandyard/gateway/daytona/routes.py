"""The table of the toolbox's routes, and what to use instead of those that are not supported."""

import re
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any
from urllib.parse import unquote

from aiohttp import web

from sandyard.gateway.daytona import commands, files, git, git_remotes, sessions, terminals, transfers
from sandyard.gateway.daytona.call import Call
from sandyard.gateway.errors import unsupported

Handler = Callable[[Call], Awaitable[web.StreamResponse]]

# Each `*` is passed to the handler. These make their own responses.
_STREAMING: dict[str, Callable[..., Awaitable[web.StreamResponse]]] = {
    "GET /process/session/*/command/*/logs": sessions.logs,
    "POST /process/pty": terminals.create,
    "GET /process/pty/create-connect": terminals.create_and_connect,
    "GET /process/pty/*/connect": terminals.connect,
    "POST /files/bulk-upload": transfers.upload,
    "POST /files/bulk-download": transfers.download,
    "GET /files/download": transfers.download_one,
}
# These return what is to be sent as JSON.
_PLAIN: dict[str, Callable[..., Coroutine[Any, Any, object]]] = {
    "POST /process/execute": commands.execute,
    "POST /process/code-run": commands.code_run,
    "POST /process/session": sessions.create,
    "GET /process/session": sessions.list_all,
    "GET /process/session/*": sessions.describe,
    "DELETE /process/session/*": sessions.delete,
    "POST /process/session/*/exec": sessions.execute,
    "GET /process/session/*/command/*": sessions.describe_command,
    "POST /process/session/*/command/*/input": sessions.send_input,
    "GET /process/pty": terminals.list_all,
    "GET /process/pty/*": terminals.describe,
    "DELETE /process/pty/*": terminals.kill,
    "POST /process/pty/*/resize": terminals.resize,
    "GET /user-home-dir": files.home_dir,
    "GET /work-dir": files.work_dir,
    "GET /files": files.list_folder,
    "DELETE /files": files.delete,
    "GET /files/info": files.describe,
    "POST /files/folder": files.make_folder,
    "POST /files/move": files.move,
    "POST /files/permissions": files.set_permissions,
    "GET /files/search": files.search_names,
    "GET /files/find": files.search_content,
    "POST /files/replace": files.replace,
    "POST /git/init": git.init,
    "POST /git/add": git.add,
    "POST /git/commit": git.commit,
    "POST /git/reset": git.reset,
    "POST /git/restore": git.restore,
    "GET /git/status": git.status,
    "GET /git/branches": git.list_branches,
    "POST /git/branches": git.create_branch,
    "DELETE /git/branches": git.delete_branch,
    "POST /git/checkout": git.checkout,
    "POST /git/clone": git_remotes.clone,
    "POST /git/pull": git_remotes.pull,
    "POST /git/push": git_remotes.push,
    "GET /git/remotes": git_remotes.list_remotes,
    "POST /git/remotes": git_remotes.add_remote,
    "GET /git/config": git_remotes.get_setting,
    "POST /git/config": git_remotes.set_setting,
    "POST /git/config/user": git_remotes.set_person,
}
ROUTES = [*_STREAMING, *_PLAIN]
_PATTERNS = {route: re.compile(route.replace("*", "([^/]+)")) for route in ROUTES}

# By the start of the path.
_INSTEAD = {
    "/process/session/entrypoint": "its log is /var/log/sandyard/start.command.log",
    "/process/interpreter": "use process.code_run, or E2B's code interpreter SDK for state that lasts",
    "/git/credentials": "pass username and password to each call, or use sandyard:credentials in the stack file",
    "/computeruse": "run a desktop as a service of the image, and reach it by a preview link",
    "/lsp": "run the language server in a session",
    "/system/metrics": "use get_metrics of E2B's SDK on the same id",
    "/env": "pass env to each command, or export the variables in a session",
}


def find_handler(method: str, raw_path: str) -> Handler:
    """Return the handler for a path below the toolbox's address, or raise that it is not supported."""
    instead = next((what for start, what in _INSTEAD.items() if f"{raw_path}/".startswith(f"{start}/")), None)
    matches = ((route, pattern.fullmatch(f"{method} {raw_path.rstrip('/')}")) for route, pattern in _PATTERNS.items())
    route, match = next(((route, match) for route, match in matches if match), ("", None))
    if instead or not match:
        raise unsupported(f"{method} {raw_path[:100]}", instead or "run a command that does it, with process.exec")
    arguments = [unquote(part) for part in match.groups()]
    if route in _STREAMING:
        return lambda call: _STREAMING[route](call, *arguments)
    return lambda call: call.answer(_PLAIN[route](call, *arguments))
