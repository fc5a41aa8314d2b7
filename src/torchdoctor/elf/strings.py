"""The dynamic string table. Names can overlap in it, so a small one can hold endless text."""

import os

from torchdoctor.core import limits
from torchdoctor.elf.image import ElfError, ElfImage, past_limit


class LinkageNames:
    """Reads the names of a file's dependencies or versions, up to a limit on their sum."""

    def __init__(self, image: ElfImage) -> None:
        self._image = image
        self._bytes_left = limits.LINKAGE_BYTES

    def __call__(self, index: int, limit: int = limits.PATH_BYTES) -> str:
        name = self._image.string(index, limit)
        self._bytes_left -= len(name)
        if self._bytes_left < 0:
            raise past_limit(limits.LINKAGE_BYTES, "bytes for the names that it links by")
        return os.fsdecode(name)


class StringsOnDisk:
    """Stands in for the bytes of a table that there is no room for."""

    def __init__(self, image: ElfImage) -> None:
        self._image = image

    def startswith(self, prefix: bytes, at: int, /) -> bool:
        try:
            return (self._image.string(at) + b"\0").startswith(prefix)
        except ElfError:
            return False
