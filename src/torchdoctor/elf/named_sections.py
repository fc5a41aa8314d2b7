"""Sections by name, for what only tools read: GPU code and debugging information."""

from torchdoctor.core import limits
from torchdoctor.elf.edit.patch import UnsupportedLayout
from torchdoctor.elf.edit.sections import Section, read_sections
from torchdoctor.elf.image import ElfError, ElfImage

_SHN_XINDEX = 0xFFFF
_LONGEST_NAME = 64


def named_sections(image: ElfImage) -> dict[str, Section]:
    """Those with bytes in the file. Raises ElfError if there is no usable table."""
    try:
        sections = read_sections(image)
    except UnsupportedLayout as error:
        raise ElfError("has damaged section headers") from error
    index = image.header.e_shstrndx
    if sections and index == _SHN_XINDEX:  # too large for the ELF header
        index = sections[0].sh_link
    if index >= len(sections):
        raise ElfError("has no section headers")
    length = min(sections[index].sh_size, limits.LINKAGE_BYTES)
    names = image.read(sections[index].sh_offset, length, "section names")
    return {
        names[s.sh_name : s.sh_name + _LONGEST_NAME].partition(b"\0")[0].decode("latin-1"): s
        for s in sections
        if s.file_size
    }
