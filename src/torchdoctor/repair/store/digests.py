"""Digests of a file's content."""

import hashlib
import os
import zlib
from collections.abc import Sequence
from typing import Literal

Method = Literal["sha256", "crc32s"]
BlockSums = dict[int, int]  # offset to CRC-32

# SHA-256 takes longer than a copy does, and three times that on a CPU with no SHA instructions.
LARGE_FILE = 32 << 20
_BLOCK = 4 << 20  # part of the journal's format


def method_for(size: int) -> Method:
    return "crc32s" if size >= LARGE_FILE else "sha256"


def digest_of(path: str, method: Method = "sha256", sums: BlockSums | None = None) -> str:
    """`crc32s` is the SHA-256 of the big-endian CRC-32 of each block.

    A block that is in `sums` is not read, and the others are added to it.
    """
    digest, sums = hashlib.sha256(), {} if sums is None else sums
    # Buffered, so that only the last block is short. A FIFO put there meanwhile must not block.
    with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb") as file:
        size = os.fstat(file.fileno()).st_size
        buffer = memoryview(bytearray(min(_BLOCK, size)))

        def block_at(offset: int) -> memoryview:
            file.seek(offset)
            return buffer[: file.readinto(buffer)]

        for offset in range(0, size, _BLOCK):
            if method == "sha256":
                digest.update(block_at(offset))
                continue
            if offset not in sums:
                sums[offset] = zlib.crc32(block_at(offset))
            digest.update(sums[offset].to_bytes(4, "big"))
    return digest.hexdigest()


def untouched(sums: BlockSums, written: Sequence[range]) -> BlockSums:
    """The sums that also hold for a copy in which only `written` differs, or is new."""
    return {
        offset: crc
        for offset, crc in sums.items()
        if not any(span.start < offset + _BLOCK and offset < span.stop for span in written)
    }
