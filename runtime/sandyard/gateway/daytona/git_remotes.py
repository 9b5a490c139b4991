"""Handlers for the git calls that reach other repositories, and for git's settings."""

from typing import Any, Literal

from pydantic import Field

from sandyard.gateway.daytona.call import Call, Path, Text
from sandyard.gateway.daytona.files import AtPath
from sandyard.gateway.daytona.git import Name, flags
from sandyard.gateway.daytona.git_command import git
from sandyard.gateway.errors import invalid
from sandyard.spec.base import UserInput

_DEFAULT_REMOTE = "origin"


class _WithLogin(AtPath):
    username: Text | None = None
    password: Text | None = None

    @property
    def login(self) -> dict[str, str]:
        is_given = self.username or self.password
        return {"GIT_USERNAME": self.username or "git", "GIT_PASSWORD": self.password or ""} if is_given else {}


class _Clone(_WithLogin):
    url: Name
    branch: Name | None = None
    commit_id: Name | None = None
    depth: int | None = Field(default=None, ge=0)
    insecure_skip_tls: bool | None = None


class _Pull(_WithLogin):
    branch: Name | None = None
    remote: Name | None = None


class _Push(_Pull):
    set_upstream: bool | None = None


class _AddRemote(AtPath):
    name: Name
    url: Name
    fetch: bool | None = None
    overwrite: bool | None = None


class _Scoped(UserInput):
    scope: Literal["global", "local", "system"] | None = None
    path: Path | None = None


class _Key(_Scoped):
    key: Name


class _Setting(_Key):
    value: Text


class _Person(_Scoped):
    name: Text
    email: Text


async def clone(call: Call) -> None:
    body = await call.body(_Clone)
    env = body.login | ({"GIT_SSL_NO_VERIFY": "1"} if body.insecure_skip_tls else {})
    options = flags(branch=body.branch, depth=body.depth)
    await git(call, None, "clone", "--quiet", *options, body.url, await call.as_argument(body.path), env=env)
    if body.commit_id:
        if body.depth:  # it may lie deeper
            await git(call, body.path, "fetch", *flags(depth=body.depth), _DEFAULT_REMOTE, body.commit_id, env=env)
        await git(call, body.path, "checkout", "--detach", body.commit_id, "--")


async def pull(call: Call) -> None:
    body = await call.body(_Pull)
    source = [body.remote or _DEFAULT_REMOTE, *filter(None, [body.branch])] if body.remote or body.branch else []
    await git(call, body.path, "pull", "--ff-only", *source, env=body.login)


async def push(call: Call) -> None:
    body = await call.body(_Push)
    options = flags(set_upstream=body.set_upstream)
    await git(call, body.path, "push", *options, body.remote or _DEFAULT_REMOTE, body.branch or "HEAD", env=body.login)


async def list_remotes(call: Call) -> dict[str, Any]:
    return {"remotes": [{"name": n, "url": u} for n, u in (await _remotes(call, call.query(AtPath).path)).items()]}


async def add_remote(call: Call) -> None:
    body = await call.body(_AddRemote)
    replaces = body.overwrite and body.name in await _remotes(call, body.path)
    await git(call, body.path, "remote", "set-url" if replaces else "add", body.name, body.url)
    if body.fetch:
        await git(call, body.path, "fetch", body.name)


async def get_setting(call: Call) -> dict[str, str | None]:
    query = call.query(_Key)
    printed = await _config(call, query, "--null", "--get", query.key, accept=(0, 1))
    return {"value": printed.removesuffix("\0") if printed else None}


async def set_setting(call: Call) -> None:
    body = await call.body(_Setting)
    await _config(call, body, body.key, body.value)


async def set_person(call: Call) -> None:
    body = await call.body(_Person)
    await _config(call, body, "user.name", body.name)
    await _config(call, body, "user.email", body.email)


async def _remotes(call: Call, path: str) -> dict[str, str]:
    lines = (line.partition("\t") for line in (await git(call, path, "remote", "--verbose")).splitlines())
    return {name: url.removesuffix(" (fetch)") for name, _, url in lines if url.endswith(" (fetch)")}


async def _config(call: Call, where: _Scoped, *arguments: str, accept: tuple[int, ...] = (0,)) -> str:
    if where.scope == "local" and not where.path:
        raise invalid("path: the local scope needs a repository")
    return await git(call, where.path, "config", f"--{where.scope or 'global'}", *arguments, accept=accept)
