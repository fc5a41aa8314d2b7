"""The compiler options that a library's debugging information records."""

import io
import itertools
import re
import zlib
from collections.abc import Callable

from torchdoctor.elf.edit.sections import Section
from torchdoctor.elf.image import ElfError, ElfImage
from torchdoctor.elf.named_sections import named_sections

_SHF_COMPRESSED, _ELFCOMPRESS_ZLIB = 0x800, 1
_MAX_STRING_BYTES = 32 << 20
_MAX_DWARF_BYTES = 128 << 20  # pyelftools holds all of it in memory
_MAX_UNITS = 400
_MACHINE_OPTIONS = re.compile(rb" -m[^\0]*")


def producers(image: ElfImage, is_suspect: Callable[[str], object]) -> list[str]:
    """The producer string of each compilation unit, unless none of them can be suspect.

    Raises ElfError if there is something to read, and it cannot be read.
    """
    try:
        sections = named_sections(image)
    except ElfError:
        return []
    if ".debug_info" not in sections or ".debug_str" not in sections:
        return []
    # A search of the strings clears nearly every file, at a fraction of the cost of parsing it.
    options = set(_MACHINE_OPTIONS.findall(_content(image, sections[".debug_str"])))
    if not any(is_suspect(text.decode("latin-1")) for text in options):
        return []
    debugging = [section for name, section in sections.items() if name.startswith(".debug_")]
    if sum(_full_size(image, section) for section in debugging) > _MAX_DWARF_BYTES:
        raise _too_large()
    return _parsed(image)


def _compression(image: ElfImage, section: Section) -> tuple[int, int, int]:
    """The method, the size when unpacked, and where the packed bytes start."""
    record = image.layout.record("I4xQQ" if image.layout.bits == 64 else "III")
    method, size, _ = record.unpack(image.read(section.sh_offset, record.size, "debugging data"))
    return method, size, record.size


def _full_size(image: ElfImage, section: Section) -> int:
    return (
        _compression(image, section)[1] if section.sh_flags & _SHF_COMPRESSED else section.sh_size
    )


def _content(image: ElfImage, section: Section) -> bytes:
    if max(section.sh_size, _full_size(image, section)) > _MAX_STRING_BYTES:
        raise _too_large()
    data = image.read(section.sh_offset, section.sh_size, "debugging data")
    if not section.sh_flags & _SHF_COMPRESSED:
        return data
    method, _, start = _compression(image, section)
    if method != _ELFCOMPRESS_ZLIB:
        raise ElfError("has debugging information that is not compressed with zlib")
    try:
        return zlib.decompressobj().decompress(data[start:], _MAX_STRING_BYTES)
    except zlib.error as error:
        raise ElfError("has damaged debugging information") from error


def _parsed(image: ElfImage) -> list[str]:
    from elftools.elf.elffile import ELFFile

    try:
        file = ELFFile(io.BufferedReader(_Stream(image)))
        dwarf = file.get_dwarf_info(relocate_dwarf_sections=False, follow_links=False)
        units = itertools.islice(dwarf.iter_CUs(), _MAX_UNITS)
        found = [unit.get_top_DIE().attributes.get("DW_AT_producer") for unit in units]
        return [attribute.value.decode("latin-1") for attribute in found if attribute]
    except Exception as error:  # on damaged input, pyelftools raises anything at all
        raise ElfError("has damaged debugging information") from error


def _too_large() -> ElfError:
    return ElfError("has too much debugging information to read before a job")


class _Stream(io.RawIOBase):
    """Lets pyelftools read through the file view."""

    def __init__(self, image: ElfImage) -> None:
        self._image = image
        self._at = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._at = offset + (0, self._at, self._image.size)[whence]
        return self._at

    def readinto(self, buffer: "memoryview") -> int:  # type: ignore[override]
        length = max(0, min(len(buffer), self._image.size - self._at))
        buffer[:length] = self._image.read(self._at, length, "debugging data") if length else b""
        self._at += length
        return length
