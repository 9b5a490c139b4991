"""Decompresses a snapshot's chunks. It is apart from `format` so that the API and the tick load no zstd."""

import zstandard


def unpack(decompressor: zstandard.ZstdDecompressor, frame: bytes, lengths: set[int]) -> bytes | None:
    """Decompress a chunk, or return None if it is damaged. `lengths` are those of the extents that it fills.

    zstd allocates the size that a frame declares, so that size is checked first.
    """
    try:
        return decompressor.decompress(frame) if {zstandard.frame_content_size(frame)} == lengths else None
    except zstandard.ZstdError:
        return None
