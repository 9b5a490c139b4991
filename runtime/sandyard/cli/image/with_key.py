"""What `sandyard image list` and `sandyard image logs` read through the API, when they have a team's key."""

import sys
import time
from collections.abc import Callable
from datetime import datetime
from typing import Any

from sandyard.client.api import Api, RefusedError
from sandyard.client.errors import CliError

_POLL_SECONDS = 0.5


def describe_builds(api: Api, only_image: str | None) -> list[dict[str, Any]]:
    """Return the builds of the team's images, in the form in which an operator gets them. A team sees no host."""
    described = []
    for image in [_find_image(api, only_image)] if only_image else api.items("/images"):
        name, pin = image["name"], image["pinned"]
        if pin and pin not in (build["version"] for build in image["builds"]):
            print(f"warning: {name} is pinned to {pin}, which is not one of its versions", file=sys.stderr)
        described += [
            {"image": name, "host": None, "promoted_from": build["promotedFrom"]}
            | {field: build[field] for field in ("version", "state", "trigger", "error")}
            | {"queued_at": _seconds(build["queuedAt"]), "ended_at": _seconds(build["endedAt"])}
            | {mark: image[mark] == build["version"] for mark in ("current", "held", "pinned")}
            for build in image["builds"]
        ]
    return described


def follow_log(api: Api, name: str, show: Callable[[str], None]) -> str | None:
    """Show the log of `IMAGE[:VERSION]` until the build ends, and return its error if it failed."""
    image, _, wanted = name.partition(":")
    versions = [build["version"] for build in _find_image(api, image)["builds"]]
    if not (version := next((each for each in versions if wanted in ("", each)), None)):
        raise CliError(f"{image} has no build {wanted!r}; it has: {', '.join(versions) or 'none yet'}")
    offset = 0
    while True:
        page = api.get(f"/images/{image}/builds/{version}/logs", offset=offset).json()
        offset = page["nextOffset"]
        if page["lines"]:
            show("".join(f"{line}\n" for line in page["lines"]))
        elif page["state"] in ("queued", "building"):
            time.sleep(_POLL_SECONDS)
        else:
            error: str | None = page["error"]
            return error


def _find_image(api: Api, name: str) -> dict[str, Any]:
    images: dict[str, dict[str, Any]] = {image["name"]: image for image in api.items("/images")}
    if name not in images:
        raise RefusedError(404, f"there is no image {name!r}; the key's team has: {', '.join(images) or 'none'}")
    return images[name]


def _seconds(timestamp: str | None) -> float | None:
    return datetime.fromisoformat(timestamp).timestamp() if timestamp else None
