"""Runs the workspace's own git, and turns its failures into the errors that Daytona's SDKs tell apart."""

import re
from collections.abc import Mapping

from sandyard.gateway.daytona.call import Call
from sandyard.gateway.daytona.errors import ToolboxError

# The first pattern that is in git's output decides.
_FAILURES = [
    (r"Authentication failed|could not read (Username|Password)|returned error: 401", 401, "GIT_AUTH_FAILED"),
    (
        r"not a git repository|cannot change to|repository .* (not found|does not exist)|not appear to be a git repo",
        404,
        "GIT_REPO_NOT_FOUND",
    ),
    (
        r"[bB]ranch .* not found|invalid reference|couldn't find remote ref|src refspec .* does not match",
        404,
        "GIT_BRANCH_NOT_FOUND",
    ),
    (r"branch named .* already exists", 409, "GIT_BRANCH_EXISTS"),
    (r"\[remote rejected\]", 422, "GIT_REMOTE_REJECTED"),
    (r"\[rejected\]", 409, "GIT_PUSH_REJECTED"),
    (r"would be overwritten", 409, "GIT_DIRTY_WORKTREE"),
    (r"CONFLICT|Not possible to fast-forward", 409, "GIT_MERGE_CONFLICT"),
    (r"unable to access|Could not read from remote", 502, "GIT_TRANSPORT_FAILED"),
]
_MAX_SAID = 2000
# The login is in variables, which the trace masks, and so is in no argument, URL or file.
_LOGIN_HELPER = '!f() { printf "username=%s\\npassword=%s\\n" "$GIT_USERNAME" "$GIT_PASSWORD"; }; f'


async def git(
    call: Call,
    repository: str | None,
    *arguments: str,
    env: Mapping[str, str] = {},
    accept: tuple[int, ...] = (0,),
) -> str:
    """Run git, in `repository` if that is given, and return what it prints. Raise unless its status is in `accept`."""
    argv = ["git", *(["-C", await call.as_argument(repository)] if repository else [])]
    if "GIT_PASSWORD" in env:
        argv += ["-c", "credential.helper=", "-c", f"credential.helper={_LOGIN_HELPER}"]
    finished = await call.run([*argv, *arguments], env={"LC_ALL": "C", "GIT_TERMINAL_PROMPT": "0", **env})
    if finished.exit.code in accept:
        return finished.text("stdout")
    said = finished.text().strip()[-_MAX_SAID:]
    status, code = next(((status, code) for words, status, code in _FAILURES if re.search(words, said)), (400, None))
    raise ToolboxError(status, code, said or f"git exited with {finished.exit.code}")
