"""Temporary AWS credentials with which a client uploads the files of a build, and can reach nothing else."""

from collections.abc import Callable
from typing import Any, NamedTuple

from sandyard.spec.runtime.templates import TEAM_TAG, contexts_prefix

SESSION_SECONDS = 3600  # the most that one role may give of another


class UploadSession(NamedTuple):
    """Credentials, and the prefix below which they may read and write."""

    access_key: str
    secret: str
    token: str
    prefix: str


def context_key(team: str, context_hash: str) -> str:
    """Return the key of one archive of a build's context. The client chooses the hash."""
    return f"{contexts_prefix(team)}{context_hash}/context.tar"


class UploadSessions:
    """Starts sessions of the upload role, whose policy confines each to the folder that its tag names."""

    def __init__(self, sts: Callable[[], Any]) -> None:
        self._sts = sts

    def start(self, role_arn: str, team: str) -> UploadSession:
        credentials = self._sts().assume_role(
            RoleArn=role_arn,
            RoleSessionName=f"team-{team}",
            DurationSeconds=SESSION_SECONDS,
            Tags=[{"Key": TEAM_TAG, "Value": team}],
        )["Credentials"]
        return UploadSession(
            credentials["AccessKeyId"],
            credentials["SecretAccessKey"],
            credentials["SessionToken"],
            contexts_prefix(team),
        )
