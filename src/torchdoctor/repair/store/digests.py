"""Digests of a file's content."""

import hashlib
import os
import zlib
from typing import Literal

Method = Literal["sha256", "crc32s"]

# SHA-256 takes longer than a copy does, and three times that on a CPU with no SHA instructions.
LARGE_FILE = 32 << 20
_BLOCK = 4 << 20  # part of the journal's format


def method_for(size: int) -> Method:
    return "crc32s" if size >= LARGE_FILE else "sha256"


def digest_of(path: str, method: Method = "sha256") -> str:
    """`crc32s` is the SHA-256 of the big-endian CRC-32 of each block."""
    digest = hashlib.sha256()
    # Buffered, so that only the last block is short. A FIFO put there meanwhile must not block.
    with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb") as file:
        buffer = memoryview(bytearray(min(_BLOCK, os.fstat(file.fileno()).st_size + 1)))
        while length := file.readinto(buffer):
            block = buffer[:length]
            digest.update(block if method == "sha256" else zlib.crc32(block).to_bytes(4, "big"))
    return digest.hexdigest()
