"""What to use in place of the parts of Daytona's API that sandyard does not have."""

from sandyard.scheduler.errors import ApiError
from sandyard.spec.runtime.daytona import NEWER_API_PATH

CREDENTIALS = "name it under sandyard:credentials in the stack file, and store it with `sandyard secret set`"
VOLUMES = "keep files in a snapshot, or seed them in the image"

# By a part of the path. The first that is there counts.
_INSTEAD = {
    "socket.io": "the SDK polls when this is refused",
    "volumes": VOLUMES,
    "secret": CREDENTIALS,
    "secrets": CREDENTIALS,
    "warm-pools": "set `warm` on an image in the stack file",
    "ssh-access": "use `sandyard shell ID`, or a PTY session",
    "resize": "take a snapshot, and create a sandbox of the new size from it with E2B's SDK",
    "signed-preview-url": "use get_preview_link, and send its token",
    "signing-key": "use fs.upload_file and fs.download_file",
    "telemetry": "use `sandyard trace ID`, or get_metrics of E2B's SDK on the same id",
    "config": "use get_metrics of E2B's SDK on the same id",
    "nodes": "create several sandboxes",
    "recover": "use start(), which boots the last checkpoint",
    "backup": "use create_snapshot",
}


def refuse_route(method: str, path: str) -> ApiError:
    """Return the error for a route that is not served. It is not a 404, which would mean a sandbox that is gone."""
    if path.startswith(NEWER_API_PATH):
        older = "install `daytona<2`, or use Daytona().v0"
        return ApiError(400, f"sandyard speaks the API of Daytona's SDK 0.x, and not this newer one: {older}")
    instead = next((what for part, what in _INSTEAD.items() if part in path.split("/")), None)
    return ApiError(
        501, f"{method} {path!r} is not supported by sandyard; {instead or 'its Daytona guide lists what is'}"
    )
