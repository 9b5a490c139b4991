"""Translates the body of a request to start a build into the settings that a host builds from."""

from typing import Any

from pydantic import ValidationError

from sandyard.scheduler.errors import ApiError
from sandyard.scheduler.placement.catalog import Catalog
from sandyard.scheduler.routes.e2b.templates.requests import ImageFolder, StartBuild, Step
from sandyard.scheduler.routes.requests import bad_request
from sandyard.scheduler.templates.submit import limits_of, over_limit
from sandyard.spec.image.model import Check, ImageSpec, Resources, Service
from sandyard.spec.image.recipe import Copy, Parent, Recipe
from sandyard.spec.image.registries import full_reference, is_reference
from sandyard.spec.image.values import DEBIAN
from sandyard.spec.runtime.settings import ImageSettings
from sandyard.spec.units import KIB, MIB
from sandyard.store.connect import Store
from sandyard.store.images.builds import Version
from sandyard.store.templates.files import upload_key
from sandyard.store.templates.records import BuildRequest

READY_SECONDS = 300
# A build's record has the spec twice and the steps' text up to twice, and DynamoDB takes 400 KB.
MAX_SPEC_BYTES = 64 * KIB
# What the SDK sends for `from_base_image()`. It stands for the stack's own `base`.
_E2B_BASE_IMAGES = ("e2bdev/base", "e2bdev/base:latest")
_BASE = "base"
# The names of each step's arguments, in order. ENV has pairs instead.
_ARGUMENTS = {
    "RUN": ("command", "user"),
    "COPY": ("source", "destination", "owner", "mode"),
    "WORKDIR": ("path",),
    "USER": ("name",),
}


class Definition:
    """Makes the settings of one team's build, and raises a 400 for whatever is wrong with the request."""

    def __init__(self, store: Store, catalog: Catalog, team: str, now: float) -> None:
        self._store = store
        self._catalog = catalog
        self._team = team
        self._now = now
        self._settings = store.settings.current()
        self._limits = limits_of(self._settings, team)

    def settings_for(self, request: BuildRequest, body: StartBuild) -> ImageSettings:
        try:
            image = self._from_folder(body.folder) if body.folder else self._from_steps(request, body)
        except ValidationError as error:
            raise bad_request(error) from None
        if len(image.spec.model_dump_json().encode()) > MAX_SPEC_BYTES:
            raise ApiError(400, f"the commands and settings come to over {MAX_SPEC_BYTES // KIB} KiB; copy in a script")
        return image.model_copy(update={"team": self._team, "no_cache": bool(body.force)})

    def _from_steps(self, request: BuildRequest, body: StartBuild) -> ImageSettings:
        steps = [self._step(number, step) for number, step in enumerate(body.steps, 1)]
        parent = self._parent(body)
        recipe = Recipe.model_validate(
            {"parent": parent and Parent(image=parent.image, version=parent.id), "steps": steps}
        )
        disk_mib = max(request.disk_mib, parent.disk_mib if parent else 0)
        spec = ImageSpec(
            base=DEBIAN if parent else self._full_name(body.from_image or ""),
            resources=Resources(cpus=request.cpus, memory=request.memory_mib * MIB, disk=disk_mib * MIB),
            env=self._settings.mirror_env,
            start=Service(run=body.start_command) if body.start_command else None,
            ready=[Check(run=body.ready_command, timeout=READY_SECONDS)] if body.ready_command else [],
        )
        for key in {step.upload for step in recipe.steps if isinstance(step, Copy) and step.upload}:
            self._check_upload(key)
        return ImageSettings(spec=spec, recipe=recipe)

    def _from_folder(self, folder: ImageFolder) -> ImageSettings:
        spec, recipe = folder.spec, folder.recipe
        # Both name stored data, which might be another team's.
        if recipe and (recipe.parent or any(isinstance(step, Copy) and step.upload for step in recipe.steps)):
            raise ApiError(400, "sandyard.recipe: expected no parent, and no upload in any step")
        if missing := [need for need in spec.needs if need not in self._settings.egress.teams.get(self._team, [])]:
            raise ApiError(403, f"team {self._team} lacks {', '.join(missing)}, which the image needs")
        self._check_upload(key := upload_key(self._team, folder.files_hash))
        base = spec.base if spec.base == DEBIAN else self._full_name(spec.base)
        spec = spec.model_copy(update={"base": base, "env": self._settings.mirror_env | spec.env})
        return ImageSettings(spec=spec, recipe=recipe, source_key=key, stop_before=folder.stop_before)

    def _parent(self, body: StartBuild) -> Version | None:
        """Return the version of one of the team's images or templates that the build starts from, if any."""
        has_base = _BASE in self._settings.teams[self._team].images
        name = _BASE if body.from_image in _E2B_BASE_IMAGES and has_base else body.from_template
        if not name:
            return None
        source = self._catalog.resolve(name, self._team, self._now)
        if source.checkpoint:
            raise ApiError(400, f"fromTemplate: {name!r} is a snapshot, and a build starts from an image or a template")
        return source.version

    def _full_name(self, reference: str) -> str:
        reference = reference.strip().removeprefix("docker://")
        if not is_reference(reference):
            raise ApiError(400, "fromImage: expected an OCI image, such as ubuntu:24.04 or registry.example.com/dev:1")
        try:
            return full_reference(reference, self._settings.registry)
        except ValueError as error:
            raise ApiError(400, f"fromImage: {error}") from None

    def _step(self, number: int, step: Step) -> dict[str, Any]:
        """Return the fields of a `RecipeStep`. The SDK sends an empty string for an argument that was left out."""
        fields: dict[str, Any] = {"type": step.type, "force": bool(step.force)}
        if step.type == "ENV":
            if len(step.args) % 2:
                raise ApiError(400, f"step {number}: ENV takes pairs of a name and a value")
            return fields | {"values": dict(zip(step.args[::2], step.args[1::2], strict=True))}
        names = _ARGUMENTS[step.type]
        if any(step.args[len(names) :]):
            raise ApiError(400, f"step {number}: {step.type} takes only these arguments: {', '.join(names)}")
        if step.type == "COPY":
            if step.files_hash is None:
                raise ApiError(400, f"step {number}: COPY needs the filesHash of an upload")
            fields["upload"] = upload_key(self._team, step.files_hash)
        return fields | {name: value for name, value in zip(names, step.args, strict=False) if value}

    def _check_upload(self, key: str) -> None:
        """Refuse an archive that is missing or too large. S3 cannot limit a signed PUT of a size not known ahead."""
        upload, files_hash, limit = self._store.uploads.find(key), key.rpartition("/")[2], self._limits.max_upload
        if upload is None:
            raise ApiError(400, f"the files with the hash {files_hash} have not been uploaded")
        if upload.size > limit:
            problem = f"an upload has {upload.size / MIB:.1f} MiB, and the limit is {limit // MIB} MiB"
            raise over_limit(400, self._team, "max_upload", problem)
