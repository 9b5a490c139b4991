"""Points a workspace's apt at this stack's Debian mirror, if its image was built with another, as in another stack."""

from pathlib import Path

from sandyard.host.on_demand.snapshot_file import read_file
from sandyard.host.on_demand.source import Source
from sandyard.host.startup.guest import ROOT, Guest, script
from sandyard.spec.runtime.version_manifest import MANIFEST_FILE, VersionManifest

_REPLACE = """
file=/etc/apt/sources.list
[ -f "$file" ] || exit 0
text=$(<"$file")
text=${text//" $1 "/" $2 "}
printf '%s\\n' "${text//" $1-security "/" $2-security "}" >"$file"
"""


def mirror_of(snapshot: Path | Source) -> str | None:
    """Return the Debian mirror that the image version in this snapshot was built with.

    For a checkpoint it is None, since its user may have changed apt's sources.
    """
    manifest = read_file(snapshot, MANIFEST_FILE)
    return VersionManifest.model_validate_json(manifest).debian_mirror if manifest else None


def change_mirror(guest: Guest, old: str | None, new: str | None) -> None:
    if old and new and old != new:
        guest.run("Changing apt's mirror", script(_REPLACE, old.rstrip("/"), new.rstrip("/")), user=ROOT, quiet=True)
