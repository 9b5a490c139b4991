"""Makes a template's settings from a Dockerfile's text, and from the archives of its context that a client uploaded."""

from collections.abc import Callable, Sequence

from pydantic import ValidationError

from sandyard.scheduler.errors import ApiError
from sandyard.scheduler.templates.submit import limits_of, over_limit
from sandyard.spec.errors import ConfigError
from sandyard.spec.image.dockerfile import parse_dockerfile
from sandyard.spec.image.model import ImageSpec, Resources, Service
from sandyard.spec.image.recipe import Parent
from sandyard.spec.image.registries import full_reference
from sandyard.spec.image.values import DEBIAN
from sandyard.spec.runtime.settings import ImageSettings
from sandyard.spec.units import MIB
from sandyard.store.connect import Store
from sandyard.store.images.builds import Version
from sandyard.store.templates.upload_sessions import context_key


def settings_from_dockerfile(
    store: Store,
    team: str,
    text: str,
    context_hashes: Sequence[str],
    resources: Resources,
    find_own: Callable[[str], Version | None],
) -> ImageSettings:
    """Return what a host builds from, or raise a 400. `find_own` finds a FROM that is the team's own."""
    settings = store.settings.current()
    try:
        dockerfile = parse_dockerfile(text, "Dockerfile")
        own = find_own(dockerfile.base)
        spec = ImageSpec(
            base=DEBIAN if own else full_reference(dockerfile.base, settings.registry),
            resources=resources.model_copy(update={"disk": max(resources.disk, own.disk_mib * MIB if own else 0)}),
            env=settings.mirror_env,
            start=Service(run=dockerfile.command) if dockerfile.command else None,
        )
    except ValidationError as error:
        raise ApiError(400, f"Dockerfile: {error.errors()[0]['msg']}") from None
    except (ConfigError, ValueError) as error:
        raise ApiError(400, str(error)) from None
    recipe = dockerfile.recipe.model_copy(update={"parent": own and Parent(image=own.image, version=own.id)})
    keys = [context_key(team, each) for each in dict.fromkeys(context_hashes)]
    return ImageSettings(spec=spec, recipe=recipe, context_keys=keys, team=team)


def check_context(store: Store, team: str, image: ImageSettings) -> None:
    """Refuse a context that is not all there, or is too large. The credentials that wrote it cannot limit its size."""
    size, limit = 0, limits_of(store.settings.current(), team).max_upload
    for key in image.context_keys:
        if (upload := store.uploads.find(key)) is None:
            raise ApiError(400, f"the files with the hash {key.split('/')[-2]} have not been uploaded")
        if (size := size + upload.size) > limit:
            raise over_limit(413, team, "max_upload", f"the local files come to more than {limit // MIB} MiB")
