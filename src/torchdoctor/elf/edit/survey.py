"""Which bytes of a file are in use, and by what."""

from functools import cached_property

from torchdoctor.core import limits
from torchdoctor.elf import constants as c
from torchdoctor.elf.edit.patch import UnsupportedLayout
from torchdoctor.elf.edit.sections import SECTION_SIZE, read_sections
from torchdoctor.elf.edit.tables import Kind, Table, find_tables
from torchdoctor.elf.image import ElfImage
from torchdoctor.elf.layout import Segment

MAX_PADDING = 15  # between two tables that count as neighbours
_CHUNK = 1 << 20
_MAX_SIZES = {Kind.INTERPRETER: 4096, Kind.DYNAMIC: 16 << 20}


def page_size(image: ElfImage) -> int:
    """The largest that the file was linked for, whatever this machine's is."""
    return max(c.SMALLEST_PAGE, *(load.p_align for load in image.loads))


class Survey:
    def __init__(self, image: ElfImage) -> None:
        self.image = image
        self.page = page_size(image)
        self.sections = read_sections(image)
        self.tables = find_tables(image, self.sections)
        for table in self.tables:
            if table.end > image.size or table.size > _MAX_SIZES.get(
                table.kind, limits.TABLE_BYTES
            ):
                raise UnsupportedLayout(
                    f"gives an impossible size for its {table.kind.name.lower()} table"
                )

    def table(self, kind: Kind) -> Table:
        for table in self.tables:
            if table.kind is kind:
                return table
        raise UnsupportedLayout(f"has no {kind.name.lower()} table")

    @cached_property
    def base(self) -> int:
        """The first segment's address minus its offset."""
        return self.image.loads[0].p_vaddr - self.image.loads[0].p_offset

    @cached_property
    def used(self) -> list[range]:
        """Every range that a header refers to."""
        header = self.image.header
        spans = [
            (0, header.e_ehsize),
            (header.e_shoff, len(self.sections) * SECTION_SIZE),
            *((table.offset, table.size) for table in self.tables),
            *((s.p_offset, s.p_filesz) for s in self.image.segments if s.p_type != c.PT_NULL),
            *((section.sh_offset, section.file_size) for section in self.sections),
        ]
        return [range(start, start + size) for start, size in spans if size]

    @cached_property
    def trailer(self) -> range:
        """Data after everything that the headers describe, such as an installer's payload."""
        end = max(span.stop for span in self.used)
        # patchelf leaves a NUL there.
        return range(0) if self.is_blank(end, self.image.size) else range(end, self.image.size)

    def is_blank(self, start: int, end: int) -> bool:
        end = min(end, self.image.size)
        return not any(
            self.image.read(at, min(_CHUNK, end - at), "padding").strip(b"\0")
            for at in range(start, end, _CHUNK)
        )

    def is_free(self, start: int, end: int) -> bool:
        """Padding, or past the end of the file."""
        spans = (*self.used, self.trailer)
        is_used = any(span.start < end and start < span.stop for span in spans)
        return not is_used and self.is_blank(start, end)

    def tables_in(self, load: Segment) -> list[Table]:
        end = load.p_offset + load.p_filesz
        return [table for table in self.tables if load.p_offset <= table.offset < end]

    @cached_property
    def added_segment(self) -> Segment | None:
        """The last segment, if this editor or patchelf added it: it holds nothing but tables."""
        load = self.image.loads[-1]
        start, end, tables = load.p_offset, load.p_offset + load.p_filesz, self.tables_in(load)
        if not start or not tables or load.p_filesz != load.p_memsz or load.p_flags & c.PF_X:
            return None
        if [(table.kind, table.offset) for table in tables] == [(Kind.DYNAMIC, start)]:
            return None  # a linker's, in a file with no data; code may refer to it as _DYNAMIC
        if inside := [s for s in self.sections if s.is_mapped and start <= s.sh_offset < end]:
            is_tables = all(any(table.has_section(s) for table in tables) for s in inside)
        else:
            gaps = zip(
                [start, *(t.end for t in tables)], [*(t.offset for t in tables), end], strict=True
            )
            is_tables = all(b - a <= MAX_PADDING and self.is_blank(a, b) for a, b in gaps)
        return load if is_tables else None
