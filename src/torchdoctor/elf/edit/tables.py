"""The loader's own tables: the only parts of a file that the editor changes or moves.

Each is reached through one program header or dynamic entry, and holds no pointer to itself.
"""

import enum
from dataclasses import dataclass

from torchdoctor.core.values import frozen
from torchdoctor.elf import constants as c
from torchdoctor.elf.edit import sections as sh
from torchdoctor.elf.edit.sections import Section
from torchdoctor.elf.image import ElfImage
from torchdoctor.elf.layout import Segment


class Kind(enum.IntEnum):
    """In the order in which tables are laid out: those most likely to grow again come last."""

    HEADERS = enum.auto()
    NOTES = enum.auto()
    LOOKUP = enum.auto()  # symbols, their hashes and their versions
    DYNAMIC = enum.auto()
    INTERPRETER = enum.auto()
    STRINGS = enum.auto()


_LOOKUP_TAGS = {
    sh.SHT_HASH: c.DT_HASH,
    sh.SHT_GNU_HASH: c.DT_GNU_HASH,
    sh.SHT_DYNSYM: c.DT_SYMTAB,
    sh.SHT_GNU_VERSYM: c.DT_VERSYM,
    sh.SHT_GNU_VERDEF: c.DT_VERDEF,
    sh.SHT_GNU_VERNEED: c.DT_VERNEED,
}
_SECTION_TYPES = {
    Kind.HEADERS: (),
    Kind.NOTES: (sh.SHT_NOTE,),
    Kind.LOOKUP: tuple(_LOOKUP_TAGS),
    Kind.DYNAMIC: (sh.SHT_DYNAMIC,),
    Kind.INTERPRETER: (sh.SHT_PROGBITS,),
    Kind.STRINGS: (sh.SHT_STRTAB,),
}
_SEGMENT_TYPES = {
    Kind.HEADERS: (c.PT_PHDR,),
    Kind.NOTES: (c.PT_NOTE, c.PT_GNU_PROPERTY),
    Kind.DYNAMIC: (c.PT_DYNAMIC,),
    Kind.INTERPRETER: (c.PT_INTERP,),
}


@dataclass(frozen=True, order=True)
class Table:
    """Where a table is in the original file. `tag` is the dynamic entry that points to it."""

    kind: Kind
    offset: int
    size: int
    tag: int | None = None

    @property
    def end(self) -> int:
        return self.offset + self.size

    @property
    def alignment(self) -> int:
        return 1 if self.kind in (Kind.INTERPRETER, Kind.STRINGS) else 8

    def has_section(self, section: Section) -> bool:
        is_kind = section.is_mapped and section.sh_type in _SECTION_TYPES[self.kind]
        return is_kind and self._holds(section.sh_offset)

    def has_segment(self, segment: Segment) -> bool:
        return segment.p_type in _SEGMENT_TYPES.get(self.kind, ()) and self._holds(segment.p_offset)

    def _holds(self, offset: int) -> bool:
        # One header may cover several notes.
        return (
            self.offset <= offset < self.end if self.kind is Kind.NOTES else offset == self.offset
        )


@frozen
class Place:
    """Where a table is after the edit."""

    offset: int
    address: int
    size: int


def find_tables(image: ElfImage, sections: tuple[Section, ...]) -> tuple[Table, ...]:
    """In file order. Lookup tables are found only through sections, which give their sizes."""
    header, tags = image.header, image.tags
    tables = {Table(Kind.HEADERS, header.e_phoff, header.e_phnum * header.e_phentsize)}
    for segment in image.segments:
        if segment.p_type == c.PT_NOTE:
            tables.add(Table(Kind.NOTES, segment.p_offset, segment.p_filesz))
        elif segment.p_type == c.PT_INTERP:
            tables.add(Table(Kind.INTERPRETER, segment.p_offset, segment.p_filesz))
        elif segment.p_type == c.PT_DYNAMIC and segment.p_filesz:
            offset = image.offset_of(segment.p_vaddr, "dynamic section")
            tables.add(Table(Kind.DYNAMIC, offset, segment.p_filesz))
    if c.DT_STRTAB in tags:
        offset = image.offset_of(tags[c.DT_STRTAB], "strings")
        tables.add(Table(Kind.STRINGS, offset, tags.get(c.DT_STRSZ, 0), c.DT_STRTAB))
    for section in sections:
        tag = _LOOKUP_TAGS.get(section.sh_type)
        if tag in tags and tags[tag] == section.sh_addr:
            tables.add(Table(Kind.LOOKUP, section.sh_offset, section.sh_size, tag))
    return tuple(
        sorted((table for table in tables if table.size), key=lambda t: (t.offset, t.kind))
    )
