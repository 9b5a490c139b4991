"""Describes a snapshot that may still be downloading, for the processes that read it."""

import json
import mmap
import os
from pathlib import Path
from typing import NamedTuple, Self

Span = tuple[int, int]

# In a snapshot's folder in the cache.
FILES, INDEX = "files", "index"
# A byte for each extent of the index, set once it is checked and written. Then one for each file, set once it is whole.
ARRIVED = "arrived"


class LayerFile(NamedTuple):
    """A file of a layer: its size, its extents' numbers in the index, and the place of its own byte in ARRIVED."""

    size: int
    first: int
    end: int
    flag: int


class Layer(NamedTuple):
    """One snapshot in the cache. What none of its extents covers is as in the layer beneath, or else zero."""

    home: str  # its folder in the cache, by which the fetcher knows it
    folder: str  # where to read it: there, or where its files have been linked to
    is_whole: bool
    files: dict[str, LayerFile]

    def path(self, name: str) -> Path:
        return Path(self.folder, FILES, name)


class Source(NamedTuple):
    """A snapshot to start from: an image, or a checkpoint and then its base."""

    layers: list[Layer]
    sockets: str  # the folder of the fetchers' sockets
    read_log: str  # the server notes what is read in this file, for as long as it exists

    @property
    def files(self) -> dict[str, LayerFile]:
        return self.layers[0].files

    def linked_into(self, folder: Path) -> Self:
        """Return this source with hard links to its files, which outlast eviction and keep its download going."""
        layers = []
        for number, layer in enumerate(self.layers):
            (folder / str(number) / FILES).mkdir(parents=True)
            for name in [f"{FILES}/{name}" for name in layer.files] + ([] if layer.is_whole else [INDEX, ARRIVED]):
                os.link(Path(layer.folder, name), folder / str(number) / name)
            layers.append(layer._replace(folder=str(folder / str(number))))
        return self._replace(layers=layers)

    def to_json(self) -> bytes:
        return json.dumps(self).encode()

    @classmethod
    def from_json(cls, text: bytes) -> Self:
        stored, sockets, read_log = json.loads(text)
        layers = [
            Layer(home, folder, is_whole, {name: LayerFile(*file) for name, file in files.items()})
            for home, folder, is_whole, files in stored
        ]
        return cls(layers, sockets, read_log)


def mapped(path: Path) -> mmap.mmap | bytearray:
    """Map a file, so that what one process changes in it the others see at once."""
    with path.open("r+b") as file:
        return mmap.mmap(file.fileno(), 0) if path.stat().st_size else bytearray()


def boot_id() -> bytes:
    """Return the id of the host's present boot. While that is the same, what was written and not flushed is there."""
    return Path("/proc/sys/kernel/random/boot_id").read_bytes()
