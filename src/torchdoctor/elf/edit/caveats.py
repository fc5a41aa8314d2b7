"""What the user should know about an edit that is otherwise sound."""

from collections.abc import Iterator

from torchdoctor.core import text
from torchdoctor.elf import constants as c
from torchdoctor.elf.edit.headers import edited_sections
from torchdoctor.elf.edit.sections import SHF_ALLOC
from torchdoctor.elf.edit.space import CHEAP_HOLE, Room
from torchdoctor.elf.edit.survey import Survey
from torchdoctor.elf.edit.tables import Kind
from torchdoctor.elf.layout import Segment

DO_NOT_STRIP = "Do not run `strip` on it afterwards; that could damage it."


def caveats_of(
    survey: Survey, room: Room | None, segments: list[Segment], size: int
) -> Iterator[str]:
    image = survey.image
    if _strip_may_break(survey, room, segments):
        yield DO_NOT_STRIP
    if size > image.size and survey.trailer:
        yield (
            f"The file ended in {text.size(len(survey.trailer))} that its headers do not describe;"
            " that data was left in place and repeated at the new end."
        )
    if room and (hole := room.load.p_offset - image.size) > 2 * CHEAP_HOLE:
        yield f"The file grows by {text.size(hole)} of padding, left as a hole where possible."


def _strip_may_break(survey: Survey, room: Room | None, segments: list[Segment]) -> bool:
    header = survey.image.header
    sections = [s for s in edited_sections(survey, room) if s.sh_flags & SHF_ALLOC and s.sh_size]
    moves_headers = room and survey.table(Kind.HEADERS) in room.places
    if not sections or moves_headers or header.e_phoff != header.e_ehsize:
        return True
    for table in survey.tables:
        is_needed = table.kind in (Kind.DYNAMIC, Kind.INTERPRETER, Kind.STRINGS)
        if is_needed and not any(map(table.has_section, survey.sections)):
            return True  # its section headers were already out of date
    for number, load in enumerate(segments):
        if load.p_type != c.PT_LOAD or not load.p_offset:
            continue
        # patchelf leaves both of these. GNU strip breaks on the first, llvm-strip on the second.
        is_bare = not any(load.p_vaddr <= s.sh_addr < load.p_vaddr + load.p_memsz for s in sections)
        shares_start = load.p_filesz and any(
            other.p_offset == load.p_offset and other.p_align < load.p_align
            for other in segments[:number]
        )
        if is_bare or shares_start:
            return True
    return False
