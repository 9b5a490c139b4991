"""Refusals, in the shape that E2B's clients read."""

# The reason itself is for operators: it may name the account's mirrors, quotas and addresses.
HOSTS_FAILING = "new hosts are failing to start; `sandyard status` says why"


class ApiError(Exception):
    """Without `retry_after`, clients are told not to try again."""

    def __init__(self, status: int, message: str, retry_after: int | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.retry_after = retry_after


class NotYetBuiltError(ApiError):
    """No fault, so it raises no alarm: a new stack answers this until its first build ends."""

    def __init__(self, image: str, why: str = "is being built for the first time") -> None:
        super().__init__(503, f"image {image!r} {why}", retry_after=10)


def no_such_workspace(workspace_id: str, why: str | None = None) -> ApiError:
    """The same for one that never was and for another team's, so that neither can be told from the other."""
    return ApiError(404, f"sandbox {workspace_id[:64]!r} was not found" + (f": {why}" if why else ""))
