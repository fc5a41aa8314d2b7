"""Finds mapped room for the tables that no longer fit where they are."""

from collections.abc import Iterable, Mapping

from torchdoctor.core import text
from torchdoctor.core.values import frozen
from torchdoctor.elf import constants as c
from torchdoctor.elf.edit.patch import UnsupportedLayout
from torchdoctor.elf.edit.survey import MAX_PADDING, Survey
from torchdoctor.elf.edit.tables import Kind, Place, Table
from torchdoctor.elf.layout import Segment
from torchdoctor.elf.notes import align_up

CHEAP_HOLE = 1 << 20
MAX_HOLE = 256 << 20
_GROWING_KINDS = (Kind.HEADERS, Kind.DYNAMIC, Kind.INTERPRETER, Kind.STRINGS)

Sizes = Mapping[Table, int]


@frozen
class Room:
    """`load` is a new segment, or takes over the program header of `replaces`."""

    load: Segment
    replaces: Segment | None
    kept: int  # how many bytes at the start of `replaces` stay as they are
    places: Mapping[Table, Place]


def existing_room(survey: Survey, sizes: Sizes) -> Room | None:
    """Room that takes no program header: at the end of a segment, in padding or past the file."""
    added = survey.added_segment
    for load in [added] if added else survey.image.loads:
        if _may_grow(survey, load, sizes) and (room := _grown(survey, load, sizes)):
            return room
    if added:  # hemmed in, as when strip has put the section headers after it
        carried = {table: table.size for table in survey.tables_in(added)}
        return new_room(survey, carried | dict(sizes), added)
    return None


def new_room(survey: Survey, sizes: Sizes, replaces: Segment | None = None) -> Room:
    """A segment at the end of the file, on a page above all the others."""
    image, page = survey.image, survey.page
    lowest = align_up(max(load.p_vaddr + load.p_memsz for load in image.loads), page)
    moves_headers = _has(sizes, Kind.HEADERS)
    # glibc looks for the headers in the first segment that maps their page of the file.
    offset = align_up(image.size, page if moves_headers else 16)
    address = lowest + offset % page

    # Older kernels find a program's headers, and glibc 2.17's ldconfig a library's strings,
    # by assuming that every segment has the first one's address minus offset.
    is_program = image.segment(c.PT_INTERP) is not None or image.header.e_type == c.ET_EXEC
    hole = max(0, lowest - survey.base - offset)
    must_match = is_program and moves_headers
    if must_match and (hole > MAX_HOLE or survey.base % page):
        raise UnsupportedLayout(
            f"has no spare program header, and moving them would add {text.size(hole)} to it"
        )
    if must_match or (not is_program and hole <= CHEAP_HOLE and not survey.base % page):
        offset += hole
        address = offset + survey.base
    if offset - image.size > MAX_HOLE + CHEAP_HOLE:
        raise UnsupportedLayout(f"is aligned for pages of {text.size(page)}")

    flags = c.PF_R | (c.PF_W if _has(sizes, Kind.DYNAMIC) else 0)
    empty = Segment(c.PT_LOAD, flags, offset, address, address, 0, 0, page)
    return _filled(empty, replaces, 0, sizes)


def _has(tables: Iterable[Table], kind: Kind) -> bool:
    return any(table.kind is kind for table in tables)


def _may_grow(survey: Survey, load: Segment, sizes: Sizes) -> bool:
    if not load.p_filesz or load.p_filesz != load.p_memsz or not load.p_flags & c.PF_R:
        return False
    for other in survey.image.segments:
        is_inside = load.p_vaddr <= other.p_vaddr <= load.p_vaddr + load.p_memsz
        if is_inside and other.p_type in (c.PT_GNU_RELRO, c.PT_TLS):
            return False
    if _has(sizes, Kind.HEADERS) and load.p_vaddr - load.p_offset != survey.base:
        return False
    if load.p_flags & c.PF_X and load != survey.image.loads[0]:
        return False  # code that the linker kept apart from data stays so
    # The loader writes to the dynamic section. The other tables stay read-only if they can.
    is_writable = bool(load.p_flags & c.PF_W)
    if _has(sizes, Kind.DYNAMIC):
        return is_writable or load == survey.added_segment
    return not is_writable or load == survey.image.loads[-1]


def _grown(survey: Survey, load: Segment, sizes: Sizes) -> Room | None:
    tail = _growing_tail(survey, load, sizes)
    kept = tail[0].offset - load.p_offset if tail else load.p_filesz
    sizes = {table: table.size for table in tail} | dict(sizes)
    flags = load.p_flags | (c.PF_W if _has(sizes, Kind.DYNAMIC) else 0)
    if flags != load.p_flags and load != survey.added_segment:
        return None
    room = _filled(load._replace(p_flags=flags), load, kept, sizes)

    page = survey.page
    above = [other.p_vaddr for other in survey.image.loads if other.p_vaddr > load.p_vaddr]
    if above and load.p_vaddr + room.load.p_memsz > min(above) // page * page:
        return None
    is_free = survey.is_free(load.p_offset + load.p_filesz, load.p_offset + room.load.p_filesz)
    return room if is_free else None


def _growing_tail(survey: Survey, load: Segment, sizes: Sizes) -> list[Table]:
    """The tables that end a segment, from the first one that needs room. Their bytes are reused."""
    tail: list[Table] = []
    end = load.p_offset + load.p_filesz
    for table in reversed(survey.tables_in(load)):
        is_last = 0 <= end - table.end <= MAX_PADDING and survey.is_blank(table.end, end)
        if not is_last or table.kind not in _GROWING_KINDS or not _only_padding(survey, table, end):
            break
        tail.insert(0, table)
        end = table.offset
    while tail and tail[0] not in sizes:
        del tail[0]
    return tail


def _only_padding(survey: Survey, table: Table, end: int) -> bool:
    """Whether the few NULs between a table and `end` can be nobody's variable."""
    if not survey.sections:
        return end in (table.end, align_up(table.end, 8))
    return not any(s.is_mapped and table.end <= s.sh_offset < end for s in survey.sections)


def _filled(load: Segment, replaces: Segment | None, kept: int, sizes: Sizes) -> Room:
    places, length, first = {}, kept, min(sizes)
    # llvm-strip takes a header that starts where a segment does for that segment's parent,
    # and then moves both without regard to pages. A few bytes of padding keep them apart.
    if not kept and first.offset != load.p_offset:
        length = 0 if first.kind in (Kind.STRINGS, Kind.LOOKUP) else 8
    for table in sorted(sizes):
        address = align_up(load.p_vaddr + length, table.alignment)
        places[table] = Place(address - load.p_vaddr + load.p_offset, address, sizes[table])
        length = address - load.p_vaddr + sizes[table]
    length = max(length, load.p_filesz)
    return Room(load._replace(p_filesz=length, p_memsz=length), replaces, kept, places)
