"""Finds entries in the program header table for a new segment or a missing PT_GNU_STACK."""

from collections.abc import Iterator

from torchdoctor.core.values import frozen
from torchdoctor.elf import constants as c
from torchdoctor.elf.edit.survey import Survey
from torchdoctor.elf.edit.tables import Kind, Table
from torchdoctor.elf.image import ElfImage
from torchdoctor.elf.notes import read_notes

_BUILD_ID = (b"GNU", 3)
# Notes that only describe the file. Any other may be read at run time: the loader takes CET, BTI
# and the x86 level from the property note, and on x86 it finds that through PT_NOTE.
_DESCRIPTIVE_NOTES = {
    (b"GNU", c.NT_GNU_ABI_TAG),
    _BUILD_ID,
    (b"GNU", 4),  # gold's version
    (b"Go", 4),  # Go's build ID
    (b"FDO", 0xCAFE1A7E),  # the package that the file came from
}
_MAX_NOTE_BYTES = 1 << 16

NOTE_GIVEN_UP = (
    "The program header of a note (such as the build ID) was reused, so a core dump may not"
    " identify this file; the note itself is still there."
)


@frozen
class Slots:
    given_up: tuple[int, ...] = ()  # indexes of the headers to drop
    to_move: tuple[Table, ...] = ()  # what is in the way of a longer table, or the table itself
    caveats: tuple[str, ...] = ()


def find_slots(survey: Survey, count: int) -> Slots:
    if not count:
        return Slots()
    image = survey.image
    spare = list(_unneeded(image))
    if len(spare) >= count:
        return Slots(tuple(spare[:count]))
    notes = list(_descriptive_notes(survey))
    if len(spare) + len(notes) >= count:
        return Slots(tuple((spare + notes)[:count]), caveats=(NOTE_GIVEN_UP,))
    in_the_way = _in_the_way(survey, (count - len(spare)) * image.header.e_phentsize)
    return Slots(tuple(spare), (survey.table(Kind.HEADERS),) if in_the_way is None else in_the_way)


def _unneeded(image: ElfImage) -> Iterator[int]:
    yield from (n for n, segment in enumerate(image.segments) if segment.p_type == c.PT_NULL)
    # gold, lld and mold give libraries a PT_PHDR, which only a program's start-up needs.
    is_library = image.header.e_type == c.ET_DYN and not image.segment(c.PT_INTERP)
    if is_library and image.header.e_phoff == image.header.e_ehsize:
        yield from (n for n, segment in enumerate(image.segments) if segment.p_type == c.PT_PHDR)


def _descriptive_notes(survey: Survey) -> Iterator[int]:
    image = survey.image
    for number, segment in enumerate(image.segments):
        if segment.p_type != c.PT_NOTE or segment.p_filesz > _MAX_NOTE_BYTES:
            continue
        notes = {(n.owner, n.type) for n in read_notes(image, segment, segment.p_filesz)}
        if notes <= _DESCRIPTIVE_NOTES and not (_BUILD_ID in notes and _reads_headers(survey)):
            yield number


def _reads_headers(survey: Survey) -> bool:
    """Whether the file could look up its own build ID, as Mesa does to name its caches."""
    return any(
        b"dl_iterate_phdr\0" in survey.image.read(table.offset, table.size, "strings")
        for table in survey.tables
        if table.kind is Kind.STRINGS
    )


def _in_the_way(survey: Survey, length: int) -> tuple[Table, ...] | None:
    """The tables in the `length` bytes after the program headers; None if more is there.

    GNU strip puts the headers back after the ELF header, so growing them there is worth a move.
    """
    image, first = survey.image, survey.image.loads[0]
    headers = survey.table(Kind.HEADERS)
    start, end = headers.end, headers.end + length
    is_mapped = not first.p_offset and end <= first.p_filesz
    if not is_mapped or not any(section.is_mapped for section in survey.sections):
        return None

    def overlaps(offset: int, size: int) -> bool:
        return bool(size) and offset < end and start < offset + size

    tables = tuple(table for table in survey.tables if overlaps(table.offset, table.size))
    for section in survey.sections:
        if overlaps(section.sh_offset, section.file_size) and not any(
            table.has_section(section) for table in tables
        ):
            return None
    for segment in image.segments:
        is_other = segment.p_type != c.PT_NULL and segment != first
        if (is_other and overlaps(segment.p_offset, segment.p_filesz)) and not any(
            table.has_segment(segment) for table in tables
        ):
            return None
    return tables
