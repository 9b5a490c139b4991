"""The toolbox's errors, in the shape from which Daytona's SDKs choose an exception."""

from typing import Any

from sandyard.gateway.errors import RefusalError, WorkspaceNotFoundError
from sandyard.guest.protocol import AgentError

_FILE_CODES = {"not_found": "FILE_NOT_FOUND", "permission_denied": "FILE_ACCESS_DENIED"}


class ToolboxError(RefusalError):
    """An error with one of Daytona's own codes, such as `PROCESS_NOT_FOUND`, for which its SDKs have a class."""

    def __init__(self, status: int, daytona_code: str | None, message: str) -> None:
        super().__init__("failed_precondition", message, status)
        self.daytona_code = daytona_code


def about_file(error: AgentError | RefusalError) -> AgentError | RefusalError:
    """Return the error of an operation on a file, with Daytona's code if there is one for it."""
    if error.code not in _FILE_CODES:
        return error
    return ToolboxError(RefusalError.of(error).status, _FILE_CODES[error.code], str(error))


def error_body(error: RefusalError) -> dict[str, Any]:
    status, message = error.status, str(error)
    if isinstance(error, WorkspaceNotFoundError):
        status = 409 if error.is_paused else 404
        message = message.replace("connect to it to resume it", "start() resumes it")
    code = error.daytona_code if isinstance(error, ToolboxError) else None
    # After an upload, the Python SDK shows only `errors`.
    return {"statusCode": status, "message": message, "errors": [message], "code": code, "source": "DAYTONA_DAEMON"}
