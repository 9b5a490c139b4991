"""The `sandyard image` commands that build, list and release versions."""

import json
import sys
import time
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from sandyard.cli.image import files
from sandyard.cli.options import JsonOption, StackOption
from sandyard.client.errors import CliError
from sandyard.client.stack import DeployedStack, open_stack
from sandyard.client.terminal import format_time, print_table, printable

if TYPE_CHECKING:
    from sandyard.store.connect import Store
    from sandyard.store.images.builds import Build
    from sandyard.store.images.releases import Release

app = typer.Typer(help="Check, build, compare, promote and roll back workspace images.", no_args_is_help=True)
app.command()(files.check)
app.command()(files.diff)

ImageArgument = Annotated[str, typer.Argument(metavar="IMAGE", help="The image's name in the stack file.")]

_POLL_SECONDS = 0.5
_RELEASE_SECONDS = 1200


@app.command()
def build(
    image: Annotated[
        str | None,
        typer.Argument(metavar="IMAGE", help="The image's name in the stack file. With --from, the template's name."),
    ] = None,
    folder: Annotated[
        Path | None, typer.Option("--from", metavar="DIR", help="Build this image's folder as your team's template.")
    ] = None,
    shell: Annotated[bool, typer.Option("--shell", help="With --from, open a shell at a step that fails.")] = False,
    no_cache: Annotated[
        bool, typer.Option("--no-cache", help="Install the newest packages, and run every step again.")
    ] = False,
    stack: StackOption = None,
) -> None:
    """Build a new version of an image, print the log, and wait until new workspaces get it.

    It uses the image.yaml that `pulumi up` last deployed. With --from it tries an edit instead, which needs only an API
    key and leaves the stack's images alone. The template is then called trial, unless you name it. Exits 1 if the build
    fails.
    """
    if folder:
        from sandyard.cli.image.trial import build_from
        from sandyard.client.sdk import using_sdk

        with using_sdk(stack):
            build_from(folder, image or "trial", no_cache, shell)
    elif image and not shell:
        _build_deployed(image, no_cache, stack)
    else:
        raise CliError("--shell goes with --from DIR" if shell else "name an image, or a folder with --from DIR")


def _build_deployed(image: str, no_cache: bool, stack: str | None) -> None:
    from sandyard.scheduler.images.releases import request_build

    store = open_stack(stack).store
    settings = store.settings.current()
    if settings.images[_checked_image(store, image)].promoted_only:
        raise CliError(f"{image} is promoted_only in this stack: build it in another, and use `sandyard image promote`")
    wanted = settings.images[image].model_copy(update={"no_cache": no_cache})
    queued = request_build(store, image, wanted, "manual", time.time())
    store.ticks.wake(settings.tick_function)
    print(f"Queued {queued.name}. It goes on if you stop this command.", file=sys.stderr)
    finished = _follow(store, queued)
    while finished.state == "interrupted" and (retry := _retry_of(store, finished)):
        print(f"Interrupted: {finished.error}. It runs again as {retry.name}.", file=sys.stderr)
        finished = _follow(store, retry)
    _exit_if_failed(finished)
    release = store.releases.all().get(image)
    if kept := (release and release.held) or settings.images[image].pin:
        print(f"Built {finished.name}. The stack stays on {kept}, to which it is held or pinned.")
    else:
        _wait_for_release(store, finished)


@app.command("list")
def list_builds(
    image: Annotated[str | None, typer.Argument(help="List only this image's builds.")] = None,
    as_json: JsonOption = False,
    stack: StackOption = None,
) -> None:
    """List the images' builds, newest first.

    With E2B_API_KEY and E2B_API_URL, it lists the images that the key's team may use. --stack lists all.
    """
    from sandyard.cli.image import with_key
    from sandyard.client.api import with_key_or_stack

    def with_stack(deployed: DeployedStack) -> list[dict[str, Any]]:
        store = deployed.store
        names = [_checked_image(store, image)] if image else store.settings.current().images
        releases = store.releases.all()
        return [each for name in names for each in _describe_builds(store, name, releases.get(name))]

    described = with_key_or_stack(stack, lambda api: with_key.describe_builds(api, image), with_stack)
    if as_json:
        print(json.dumps(described, indent=2))
        return
    rows = [
        [d["image"], d["version"], d["state"], _origin(d), format_time(d["queued_at"]), _marks(d)] for d in described
    ]
    print_table(["IMAGE", "VERSION", "STATE", "TRIGGER", "QUEUED", ""], rows, if_empty="No builds yet.")


def _describe_builds(store: "Store", image: str, release: "Release | None") -> list[dict[str, Any]]:
    pin = store.settings.current().images[image].pin
    serving = release.serving(time.time()) if release else None
    marked = {"current": serving and serving.id, "held": release and release.held, "pinned": pin}
    builds = [each for each in store.builds.of_image(image) if each.retired_at is None]
    if pin and not any(each.id == pin for each in builds):
        print(f"warning: {image} is pinned to {pin}, which is not one of its versions", file=sys.stderr)
    return [
        each.model_dump(include={"image", "state", "trigger", "host", "queued_at", "ended_at", "error"})
        | {"version": each.id, "promoted_from": each.promoted and each.promoted.stack}
        | {mark: version == each.id for mark, version in marked.items()}
        for each in builds
    ]


@app.command()
def logs(
    version: Annotated[
        str, typer.Argument(metavar="IMAGE[:VERSION]", help="The build to show. By default the image's newest.")
    ],
    stack: StackOption = None,
) -> None:
    """Print a build's log, and follow it while the build runs."""
    from sandyard.cli.image import with_key
    from sandyard.client.api import with_key_or_stack

    error = with_key_or_stack(
        stack,
        lambda api: with_key.follow_log(api, version, lambda text: print(_printable_lines(text), flush=True)),
        lambda deployed: _follow(deployed.store, _find_build(deployed.store, version)).error,
    )
    if error:
        print(_printable_lines(error))


@app.command()
def rollback(
    version: Annotated[
        str,
        typer.Argument(
            metavar="IMAGE[:VERSION]", help="The version to go back to. By default the one before the current one."
        ),
    ],
    release: Annotated[
        bool, typer.Option("--release", help="End the hold, and follow the pin or the newest good build again.")
    ] = False,
    stack: StackOption = None,
) -> None:
    """Make an earlier version of an image the one that new workspaces get.

    The image is held at that version, whatever is built later, until you run this again with --release.
    """
    store = open_stack(stack).store
    image = _checked_image(store, version.partition(":")[0])
    if release:
        _hold(store, image, None)
        print(f"{image} follows its pin, or else its newest good build, again.")
        return
    target = _find_build(store, version) if ":" in version else _before_current(store, image)
    if not target.is_usable:
        state = "being removed" if target.state == "good" else target.state
        raise CliError(f"{target.name} is {state}: it cannot serve")
    _hold(store, image, target.id)
    _wait_for_release(store, target)
    print(f"It stays there until `sandyard image rollback {image} --release`.")


def _hold(store: "Store", image: str, version: str | None) -> None:
    store.releases.hold(image, version)
    store.ticks.wake(store.settings.current().tick_function)


def _checked_image(store: "Store", image: str) -> str:
    if image not in (images := store.settings.current().images):
        raise CliError(f"there is no image {image!r}; the stack has: {', '.join(images)}")
    return image


def _find_build(store: "Store", name: str) -> "Build":
    image, _, version = name.partition(":")
    builds = store.builds.of_image(_checked_image(store, image))
    if found := next((each for each in builds if version in ("", each.id)), None):
        return found
    raise CliError(f"{image} has no build {version!r}; it has: {', '.join(each.id for each in builds) or 'none yet'}")


def _before_current(store: "Store", image: str) -> "Build":
    release = store.releases.all().get(image)
    serving = release and release.serving(time.time())
    good = [each for each in store.builds.of_image(image) if each.is_usable and not each.awaits_release]
    ids = [each.id for each in good]
    if not serving or serving.id not in ids[:-1]:
        raise CliError(f"{image} has no earlier version to go back to")
    return good[ids.index(serving.id) + 1]


def _follow(store: "Store", followed: "Build") -> "Build":
    """Print a build's log until the build ends, and return its final record."""
    after = ""
    while True:
        followed = store.builds.get(followed.name) or followed  # before the log, whose end is written first
        for piece, text in store.build_logs.read(followed, after):
            print(_printable_lines(text), flush=True)
            after = piece
        if not followed.is_pending:
            return followed
        time.sleep(_POLL_SECONDS)


def _retry_of(store: "Store", interrupted: "Build") -> "Build | None":
    """Wait for the build that retries an interrupted one. Return None if no attempt is left."""
    from sandyard.scheduler.images.release_plan import MAX_BUILD_ATTEMPTS, own_builds

    while (newest := own_builds(store.builds.of_image(interrupted.image))[0]).id == interrupted.id:
        if interrupted.attempt >= MAX_BUILD_ATTEMPTS:
            return None
        time.sleep(_POLL_SECONDS)
    return newest


def _exit_if_failed(finished: "Build") -> None:
    if finished.state != "good":
        print(f"{finished.name} {finished.state}: {_printable_lines(finished.error or '')}", file=sys.stderr)
        raise typer.Exit(1)


def _wait_for_release(store: "Store", wanted: "Build") -> None:
    deadline = time.monotonic() + _RELEASE_SECONDS
    while time.monotonic() < deadline:
        release = store.releases.all().get(wanted.image)
        serving = release.serving(time.time()) if release else None
        if serving and serving.id == wanted.id:
            print(f"{wanted.name} is now the version that creates get.")
            return
        builds = store.builds.of_image(wanted.image)
        newest = next((each for each in builds if each.is_usable and not each.promoted), wanted)
        if release and release.held is None and newest.queued_at > wanted.queued_at:
            print(f"Built {wanted.name}; {newest.name} is newer, and is the one released.")
            return
        time.sleep(_POLL_SECONDS)
    raise CliError(f"{wanted.name} is not being served yet; `sandyard hosts` may say why")


def _printable_lines(text: str) -> str:
    return "\n".join(printable(line.expandtabs()) for line in text.splitlines())


def _origin(described: dict[str, Any]) -> str:
    return f"promoted from {described['promoted_from']}" if described["promoted_from"] else str(described["trigger"])


def _marks(described: dict[str, Any]) -> str:
    return ", ".join(mark for mark in ("current", "held", "pinned") if described[mark])
