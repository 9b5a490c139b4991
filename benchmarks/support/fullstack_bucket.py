"""The fullstack image in a folder that `FolderStore` can serve: as snapshots, and as a container image for Docker."""

import hashlib
import json
import os
import subprocess
import tempfile
import uuid
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

from sandyard.base_files.cache import cached, key
from sandyard.host.drivers.base import ROOT_DRIVE
from sandyard.spec.image.model import ImageSpec
from sandyard.spec.runtime.snapshots import MANIFESTS_PREFIX, PACKS_PREFIX
from sandyard.spec.runtime.version_manifest import MANIFEST_FILE, VersionManifest
from sandyard.store.snapshots.bucket import Snapshots
from sandyard.store.snapshots.format import Contents, Extent, File, Manifest, pack_index
from tests.support.host.folder_store import BUCKET
from tests.support.host.machine import CACHE_DIR, REPOSITORY, debian_mirror
from tests.support.host.snapshots import cache_in
from tests.support.stack.fullstack import IMAGE, fullstack_deployment

# Docker downloads three layers at once.
_LAYERS = (["usr"], ["var"], ["--exclude=./usr", "--exclude=./var", "."])
_SNAPSHOT = "snapshot.json"
_MEDIA = "application/vnd.oci.image."


class FullstackBucket:
    """A folder with the image for Docker, as `fullstack:latest`, to which snapshots of it can be added."""

    def __init__(self, folder: Path) -> None:
        """`folder` must be on the filesystem of the hosts' cache."""
        sources = sorted(path for path in (REPOSITORY / "images/workspaces" / IMAGE).rglob("*") if path.is_file())
        inputs = key(debian_mirror(), *(path.read_bytes() for path in sources))
        self._built = cached(CACHE_DIR.parent / f"fullstack-bucket-{inputs}", _build)
        self._bucket = folder / BUCKET
        (folder / "v2").symlink_to(self._built / "v2")
        self.spec: ImageSpec = VersionManifest.model_validate_json((self._built / MANIFEST_FILE).read_bytes()).spec

    def add(self, snapshot_id: str, times: int = 1) -> Manifest:
        """Store the image as a snapshot with no working set.

        Its drive has its data `times` times over, each copy in packs of its own. The first is the filesystem.
        """
        original = Manifest.model_validate_json((self._built / _SNAPSHOT).read_bytes())
        extents = Contents(original, (self._built / "packs" / original.index).read_bytes()).extents()
        sizes, drive = {file.name: file.size for file in original.files}, extents[ROOT_DRIVE]
        packs, extents[ROOT_DRIVE] = {}, []
        for copy in range(times):
            upload, shift = uuid.uuid4().hex, copy * sizes[ROOT_DRIVE]
            names = {pack: f"{upload}/{n}" if copy else pack for n, pack in enumerate(original.packs)}
            for pack, name in names.items():
                packs[name] = original.packs[pack]
                if not (path := self._path(PACKS_PREFIX + name)).exists():
                    path.hardlink_to(self._built / "packs" / pack)
            extents[ROOT_DRIVE] += [
                Extent(start + shift, end + shift, chunk and chunk._replace(pack=names[chunk.pack]))
                for start, end, chunk in drive
            ]
        sizes[ROOT_DRIVE] *= times
        index = pack_index(extents, packs)
        changes = {
            "id": snapshot_id,
            "files": [File(name=name, size=size, extents=len(extents[name])) for name, size in sizes.items()],
            "packs": packs,
            "index": f"{uuid.uuid4().hex}/index",
            "index_sha256": hashlib.sha256(index).hexdigest(),
            "stored_bytes": original.stored_bytes * times,
        }
        manifest = original.model_copy(update=changes)
        self._path(PACKS_PREFIX + manifest.index).write_bytes(index)
        self._path(f"{MANIFESTS_PREFIX}{snapshot_id}.json").write_text(manifest.model_dump_json())
        return manifest

    def _path(self, name: str) -> Path:
        (self._bucket / name).parent.mkdir(parents=True, exist_ok=True)
        return Path(self._bucket, name)


def _build(folder: Path) -> None:
    """Build the image on a local stack, and keep its manifest, its packs, and its files as a registry's layers."""
    with tempfile.TemporaryDirectory() as scratch:
        (Path(scratch) / "stack").mkdir()
        with redirect_stdout(None), fullstack_deployment(Path(scratch, "stack")) as stack:
            snapshots = Snapshots(stack.store)
            (snapshot_id,) = snapshots.ids(f"images/{IMAGE}/")
            manifest = snapshots.manifest(snapshot_id)
            (folder / _SNAPSHOT).write_text(manifest.model_dump_json())
            for name, size in {**manifest.packs, manifest.index: manifest.index_size}.items():
                (folder / "packs" / name).parent.mkdir(parents=True, exist_ok=True)
                (folder / "packs" / name).write_bytes(snapshots.read_pack(name, 0, size))
            with cache_in(Path(scratch), stack.store).using(snapshot_id) as files:
                (folder / MANIFEST_FILE).write_bytes((files / MANIFEST_FILE).read_bytes())
                os.link(files / ROOT_DRIVE, drive := Path(scratch, ROOT_DRIVE))
        _add_container_image(folder / "v2" / IMAGE, drive)


def _add_container_image(repository: Path, drive: Path) -> None:
    def add_blob(kind: str, content: bytes) -> dict[str, Any]:
        (repository / "blobs" / _digest(content)).write_bytes(content)
        return {"mediaType": _MEDIA + kind, "digest": _digest(content), "size": len(content)}

    for name in ("blobs", "manifests"):
        (repository / name).mkdir(parents=True)
    script = 'mount -o loop "$0" /mnt && exec tar -C /mnt --numeric-owner --warning=no-file-ignored -cf - "$@"'
    layers, digests = [], []
    for members in _LAYERS:
        archive = subprocess.check_output(["unshare", "--mount", "sh", "-c", script, drive, *members])
        digests.append(_digest(archive))
        layers.append(add_blob("layer.v1.tar+gzip", subprocess.check_output(["gzip"], input=archive)))
    architecture = subprocess.check_output(["dpkg", "--print-architecture"], text=True).strip()
    config = {"architecture": architecture, "os": "linux", "rootfs": {"type": "layers", "diff_ids": digests}}
    described = add_blob("config.v1+json", json.dumps(config).encode())
    manifest = {"schemaVersion": 2, "mediaType": f"{_MEDIA}manifest.v1+json", "config": described, "layers": layers}
    for name in ("latest", _digest(body := json.dumps(manifest).encode())):
        (repository / "manifests" / name).write_bytes(body)


def _digest(content: bytes) -> str:
    return f"sha256:{hashlib.sha256(content).hexdigest()}"
