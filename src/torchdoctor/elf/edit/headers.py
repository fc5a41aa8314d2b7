"""The program and section headers after tables have been given new places."""

from torchdoctor.elf import constants as c
from torchdoctor.elf.edit.sections import Section
from torchdoctor.elf.edit.space import Room
from torchdoctor.elf.edit.survey import Survey
from torchdoctor.elf.edit.tables import Kind, Place, Table
from torchdoctor.elf.layout import Segment

_STACK = Segment(c.PT_GNU_STACK, c.PF_R | c.PF_W, 0, 0, 0, 0, 0, 16)


def edited_segments(
    survey: Survey, given_up: tuple[int, ...], room: Room | None, clears_stack: bool
) -> list[Segment]:
    segments = [s for number, s in enumerate(survey.image.segments) if number not in given_up]
    if room:
        segments = [_placed_segment(segment, room) for segment in segments]
        if room.replaces is None:  # loads must be in order of address
            last = max(n for n, segment in enumerate(segments) if segment.p_type == c.PT_LOAD)
            segments.insert(last + 1, room.load)
    if clears_stack and not survey.image.segment(c.PT_GNU_STACK):
        segments.append(_STACK)

    size = len(segments) * survey.image.header.e_phentsize
    for number, segment in enumerate(segments):
        if segment.p_type == c.PT_PHDR and len(segments) != len(survey.image.segments):
            segments[number] = segment._replace(p_filesz=size, p_memsz=size)
        elif segment.p_type == c.PT_GNU_STACK and clears_stack:
            segments[number] = segment._replace(p_flags=segment.p_flags & ~c.PF_X)
    return segments


def edited_sections(survey: Survey, room: Room | None) -> list[Section]:
    return [_placed_section(section, room) if room else section for section in survey.sections]


def _placed_segment(segment: Segment, room: Room) -> Segment:
    if segment == room.replaces:
        return room.load
    for table, place in room.places.items():
        if table.has_segment(segment):
            offset, address, size = _part(table, place, segment.p_offset, segment.p_filesz)
            return segment._replace(
                p_offset=offset, p_vaddr=address, p_paddr=address, p_filesz=size, p_memsz=size
            )
    return segment


def _placed_section(section: Section, room: Room) -> Section:
    for table, place in room.places.items():
        if table.has_section(section):
            offset, address, size = _part(table, place, section.sh_offset, section.sh_size)
            return section._replace(sh_offset=offset, sh_addr=address, sh_size=size)
    return section


def _part(table: Table, place: Place, offset: int, size: int) -> tuple[int, int, int]:
    inside = offset - table.offset
    size = size if table.kind is Kind.NOTES else place.size
    return place.offset + inside, place.address + inside, size
