"""The layout of a snapshot's index. It is apart from `format` so that reading an index needs no other package."""

import struct

BLOCK = 4096  # a page of memory, and a block of ext4 and of XFS

# offset, length, pack (its place in the manifest's list), position in the pack, compressed length, SHA-256
RECORD = struct.Struct("<QQiII32s")
NO_PACK = -1
