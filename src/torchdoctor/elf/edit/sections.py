"""Section headers. The loader ignores them, but strip and linkers trust nothing else."""

import struct
from typing import NamedTuple

from torchdoctor.core import limits
from torchdoctor.elf.edit.patch import UnsupportedLayout
from torchdoctor.elf.image import ElfImage

SHT_NULL, SHT_PROGBITS, SHT_STRTAB, SHT_HASH, SHT_DYNAMIC = 0, 1, 3, 5, 6
SHT_NOTE, SHT_NOBITS, SHT_DYNSYM = 7, 8, 11
SHT_GNU_HASH, SHT_GNU_VERDEF, SHT_GNU_VERNEED = 0x6FFFFFF6, 0x6FFFFFFD, 0x6FFFFFFE
SHT_GNU_VERSYM = 0x6FFFFFFF
SHF_ALLOC = 2

SECTION_SIZE = 64


class Section(NamedTuple):
    sh_name: int
    sh_type: int
    sh_flags: int
    sh_addr: int
    sh_offset: int
    sh_size: int
    sh_link: int
    sh_info: int
    sh_addralign: int
    sh_entsize: int

    @property
    def file_size(self) -> int:
        return 0 if self.sh_type in (SHT_NULL, SHT_NOBITS) else self.sh_size

    @property
    def is_mapped(self) -> bool:
        return bool(self.sh_flags & SHF_ALLOC and self.file_size)


def section_record(image: ElfImage) -> struct.Struct:
    return image.layout.record("IIWWWWIIWW")


def read_sections(image: ElfImage) -> tuple[Section, ...]:
    """Nothing if there is no table, or if it has been cut off the end of the file."""
    header, record = image.header, section_record(image)
    if not header.e_shoff or header.e_shoff + record.size > image.size:
        return ()
    first = Section(*record.unpack(image.read(header.e_shoff, record.size, "section headers")))
    length = (header.e_shnum or first.sh_size) * record.size  # a large count is kept in entry 0
    if not length or header.e_shoff + length > image.size:
        return ()
    if length > limits.SECTIONS * record.size:
        raise UnsupportedLayout(f"has more than {limits.SECTIONS:,} sections")
    data = image.read(header.e_shoff, length, "section headers")
    sections = tuple(Section(*fields) for fields in record.iter_unpack(data))
    if header.e_shentsize != record.size or any(
        section.file_size and section.sh_offset + section.file_size > image.size
        for section in sections
    ):
        raise UnsupportedLayout("has damaged section headers")
    return sections
