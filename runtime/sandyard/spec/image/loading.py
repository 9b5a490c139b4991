"""Reads and validates an image.yaml.

Checks added here apply only to files, not to stored specs, which must keep loading when the rules get stricter.
"""

import re
from pathlib import Path

from pydantic import field_validator

from sandyard.spec.errors import ConfigError, ConfigProblem, shown
from sandyard.spec.image.dockerfile import parse_dockerfile
from sandyard.spec.image.model import ImageSpec
from sandyard.spec.image.recipe import Recipe, User
from sandyard.spec.image.values import DEFAULT_PATH
from sandyard.spec.validation import validate_as
from sandyard.spec.yaml_file import load_yaml, read_text


class _ImageFile(ImageSpec):
    @field_validator("env")
    @classmethod
    def _expects_no_expansion(cls, env: dict[str, str]) -> dict[str, str]:
        """Refuse values such as `$PATH:/opt/bin` that clearly expect a shell to expand them. Any other `$` is text."""
        for name, value in env.items():
            names = r"[A-Za-z_]\w*" if name.endswith("PATH") else f"{name}|HOME"
            if found := re.search(rf"\$\{{?({names})\b|(?:^|:)~/", value):
                usual = f"; the usual PATH is {DEFAULT_PATH}" if name == "PATH" else ""
                text = f"${found[1]}" if found[1] else "~"
                raise ValueError(
                    f"{name} contains {text}, and no shell expands these values: write it out in full{usual}"
                )
        return env


def load_image(file: Path) -> ImageSpec:
    return load_image_with_recipe(file)[0]


def load_image_with_recipe(file: Path) -> tuple[ImageSpec, Recipe | None]:
    """Return an image's spec, and the steps of its Dockerfile. That also gives the spec its `base` and its `start`."""
    written = load_yaml(file, _ImageFile)
    spec = ImageSpec.model_construct(written.model_fields_set, **dict(written))
    if not spec.dockerfile:
        return spec, None
    path = file.parent / spec.dockerfile
    if "base" in spec.model_fields_set:
        raise ConfigError([ConfigProblem(("base",), "the Dockerfile's FROM is the base: leave this out", str(file))])
    if not path.is_file():
        raise ConfigError([ConfigProblem(("dockerfile",), f"there is no file {shown(spec.dockerfile)}", str(file))])
    dockerfile = parse_dockerfile(read_text(path), str(path))
    steps = dockerfile.recipe.steps
    if "user" in spec.model_fields_set or not any(isinstance(step, User) for step in steps):
        steps = [*steps, User(name=spec.user)]
    taken = {"base": dockerfile.base, "start": spec.start or dockerfile.command}
    spec = validate_as(ImageSpec, dict(spec) | taken, (str(path),))
    return spec, validate_as(Recipe, {"dialect": "docker", "steps": steps}, (str(path),))
