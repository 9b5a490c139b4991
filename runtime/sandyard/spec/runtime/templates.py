"""Templates, which are images that a team builds through the API: their ids, their limits and their S3 prefixes."""

from sandyard.spec.base import StoredRecord
from sandyard.spec.units import GIB

UPLOADS_PREFIX = "uploads/"
LOGINS_PREFIX = "logins/"
KEEP_UPLOADS_DAYS = 7
TEAM_TAG = "team"  # of a session of the upload role


class TemplateSettings(StoredRecord):
    """One team's limits on its templates. Sizes are in bytes."""

    max_count: int = 1000
    max_queued: int = 1000
    max_concurrent: int = 20
    max_cpus: int = 8
    max_memory: int = 16 * GIB
    max_disk: int = 32 * GIB
    max_upload: int = GIB


def contexts_prefix(team: str) -> str:
    """Return the folder to which a team's clients may write the local files of a Dockerfile's build."""
    return f"{UPLOADS_PREFIX}{team}/contexts/"


def template_id(team: str, name: str) -> str:
    """Return a template's id, `TEAM.NAME`, which records use in place of an image's name.

    No team, image or template has a dot in its name, so the id says whose it is and is never an image's.
    """
    return f"{team}.{name}"


def is_template(image: str) -> bool:
    return "." in image


def owner_of(image: str) -> str | None:
    """Return the team that owns a template, or None for an image of the stack file."""
    return image.partition(".")[0] if is_template(image) else None


def display_name(image: str) -> str:
    """Return the name by which a team knows an image or one of its templates."""
    return image.rpartition(".")[2]
