"""The gateway's errors: their codes, their HTTP statuses, and the messages that clients recognise."""

from sandyard.guest.protocol import AgentError

_STATUSES = {
    "invalid_argument": 400,
    "failed_precondition": 400,
    "unauthenticated": 401,
    "permission_denied": 403,
    "not_found": 404,
    "already_exists": 409,
    "resource_exhausted": 429,
    "internal": 500,
    "unimplemented": 501,
    "unavailable": 503,
    "deadline_exceeded": 504,
}


class RefusalError(Exception):
    """An error to answer a request with. Its `code` is one of Connect RPC's, and decides the default HTTP status."""

    def __init__(self, code: str, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.code = code if code in _STATUSES else "internal"
        self.status = status or _STATUSES[self.code]

    @classmethod
    def of(cls, error: "RefusalError | AgentError") -> "RefusalError":
        """Return an agent's error as a refusal with the same code, or a refusal unchanged."""
        return error if isinstance(error, RefusalError) else cls(error.code, str(error))

    def as_json(self) -> dict[str, str]:
        return {"code": self.code, "message": str(self)}


class WorkspaceNotFoundError(RefusalError):
    """The workspace cannot take a request: it does not exist, has ended, or `is_paused`."""

    is_paused = False


def invalid(message: str) -> RefusalError:
    return RefusalError("invalid_argument", message)


def unsupported(what: str, instead: str) -> RefusalError:
    return RefusalError("unimplemented", f"{what} is not supported by sandyard; {instead}")


# The SDK recognises the next two by their status and text. It takes any other 502 for a dead workspace as well.
def workspace_not_found(workspace_id: str, reason: str | None = None, *, is_paused: bool = False) -> RefusalError:
    message = f"workspace {workspace_id} was not found" + (f": {reason}" if reason else "")
    error = WorkspaceNotFoundError("unavailable", message, 502)
    error.is_paused = is_paused
    return error


def port_not_open(port: int) -> RefusalError:
    return RefusalError("unavailable", f"the workspace is running, but its port is not open: {port}", 502)
