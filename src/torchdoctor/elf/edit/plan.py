"""From an edit to the byte ranges that make it, in the least invasive way that the file allows."""

import os
from collections.abc import Iterator

from torchdoctor.core import text
from torchdoctor.core.changes import ElfEdit
from torchdoctor.elf import constants as c
from torchdoctor.elf.edit.caveats import caveats_of
from torchdoctor.elf.edit.dynamic import Dynamic, edited_dynamic
from torchdoctor.elf.edit.headers import edited_sections, edited_segments
from torchdoctor.elf.edit.patch import Patch, UnsupportedLayout
from torchdoctor.elf.edit.request import check_request
from torchdoctor.elf.edit.sections import SECTION_SIZE, section_record
from torchdoctor.elf.edit.slots import Slots, find_slots
from torchdoctor.elf.edit.space import Room, existing_room, new_room
from torchdoctor.elf.edit.survey import Survey
from torchdoctor.elf.edit.tables import Kind, Table
from torchdoctor.elf.file import ElfFile
from torchdoctor.elf.image import ElfImage
from torchdoctor.elf.layout import Segment

_SPARE_ENTRIES = 4  # in a moved dynamic section, for the next edit
_MAX_TRAILER = 16 << 20
_MAX_ADDRESS = 1 << 47
_MAX_HEADERS = 1170  # Linux reads at most 64 kB of them


def plan_patch(image: ElfImage, edit: ElfEdit) -> Patch:
    """Raises SenselessEdit, UnsupportedLayout, or ElfError for a damaged file."""
    check_request(image, edit)
    elf = ElfFile(image)
    if elf.linkage.after(edit) == elf.linkage:
        return Patch((), image.size)
    _check_supported(elf)

    survey = Survey(image)
    dynamic = edited_dynamic(elf, survey.sections, edit)
    contents = _new_contents(survey, dynamic, edit)
    clears_stack = edit.clear_executable_stack and elf.linkage.wants_executable_stack
    adds_stack = clears_stack and not image.segment(c.PT_GNU_STACK)
    slots, room = _arrange(survey, contents, int(adds_stack))
    segments = edited_segments(survey, slots.given_up, room, clears_stack)

    writes = list(_writes(survey, contents, dynamic, room, segments))
    size = max(image.size, room.load.p_offset + room.load.p_filesz if room else 0)
    if size > image.size and survey.trailer:
        writes.append((size, _trailer(survey)))
        size += len(survey.trailer)
    return Patch(tuple(writes), size, (*slots.caveats, *caveats_of(survey, room, segments, size)))


def _check_supported(elf: ElfFile) -> None:
    image = elf.image
    if image.layout.bits != 64 or image.header.e_machine not in (c.EM_X86_64, c.EM_AARCH64):
        raise UnsupportedLayout(
            f"is for {image.layout.bits}-bit {elf.machine}, not for x86_64 or aarch64"
        )
    addresses = [load.p_vaddr for load in image.loads]
    if addresses != sorted(addresses) or len(image.segments) + 2 > _MAX_HEADERS:
        raise UnsupportedLayout("has segments out of order, or too many of them")
    for load in image.loads:
        is_huge = load.p_vaddr + load.p_memsz + load.p_align >= _MAX_ADDRESS
        if is_huge or load.p_align & (load.p_align - 1) or load.p_filesz > load.p_memsz:
            raise UnsupportedLayout("has a segment with an impossible size or alignment")
    for p_type in (c.PT_DYNAMIC, c.PT_INTERP):
        if sum(segment.p_type == p_type for segment in image.segments) > 1:
            raise UnsupportedLayout("has more than one dynamic section or interpreter")


def _new_contents(survey: Survey, dynamic: Dynamic, edit: ElfEdit) -> dict[Table, bytes]:
    """The tables that change, none shorter than it was."""
    image, contents = survey.image, {}
    if dynamic.strings is not None:
        contents[survey.table(Kind.STRINGS)] = dynamic.strings
    if edit.interpreter:
        table = survey.table(Kind.INTERPRETER)
        contents[table] = (os.fsencode(edit.interpreter) + b"\0").ljust(table.size, b"\0")
    if dynamic.entries != image.dynamic:
        table, entry_size = survey.table(Kind.DYNAMIC), image.layout.dynamic_entry.size
        size = (len(dynamic.entries) + 1) * entry_size
        # Only its size is known yet: the entries hold the addresses of tables that may move.
        contents[table] = bytes(
            table.size if size <= table.size else size + _SPARE_ENTRIES * entry_size
        )
    return contents


def _arrange(survey: Survey, contents: dict[Table, bytes], added: int) -> tuple[Slots, Room | None]:
    """Places what has outgrown its room, given that `added` program headers are wanted anyway."""
    outgrown = {table: len(data) for table, data in contents.items() if len(data) > table.size}

    def sizes(slots: Slots, count: int) -> dict[Table, int]:
        growth = (count - len(slots.given_up)) * survey.image.header.e_phentsize
        moved = {t: t.size + (growth if t.kind is Kind.HEADERS else 0) for t in slots.to_move}
        return moved | outgrown

    slots = find_slots(survey, added)
    if not outgrown and not slots.to_move:
        return slots, None
    room = existing_room(survey, sizes(slots, added))
    if room and not _blocks_headers(survey, room, added - len(slots.given_up)):
        return slots, room
    slots = find_slots(survey, added + 1)
    return slots, new_room(survey, sizes(slots, added + 1))


def _blocks_headers(survey: Survey, room: Room, extra: int) -> bool:
    """Whether a table would be put where `extra` more program headers are to go."""
    headers = survey.table(Kind.HEADERS)
    end = headers.end + extra * survey.image.header.e_phentsize
    return headers not in room.places and any(
        headers.end <= place.offset < end for place in room.places.values()
    )


def _writes(
    survey: Survey,
    contents: dict[Table, bytes],
    dynamic: Dynamic,
    room: Room | None,
    segments: list[Segment],
) -> Iterator[tuple[int, bytes]]:
    image, layout = survey.image, survey.image.layout
    places = room.places if room else {}
    headers = survey.table(Kind.HEADERS)

    def offset_of(table: Table) -> int:
        return places[table].offset if table in places else table.offset

    contents = {headers: b"".join(layout.segment.pack(*s) for s in segments), **contents}
    addresses = {table.tag: place.address for table, place in places.items() if table.tag}
    entries = tuple((tag, addresses.get(tag, value)) for tag, value in dynamic.entries)
    if entries != image.dynamic:
        table = survey.table(Kind.DYNAMIC)
        size = len(contents[table]) if table in contents else table.size
        packed = b"".join(layout.dynamic_entry.pack(*entry) for entry in entries)
        contents[table] = packed.ljust(size, b"\0")

    if room:
        yield room.load.p_offset + room.kept, bytes(room.load.p_filesz - room.kept)
    for number, section in enumerate(edited_sections(survey, room)):
        if section != survey.sections[number]:
            yield image.header.e_shoff + number * SECTION_SIZE, section_record(image).pack(*section)
    for table in places.keys() - contents.keys():
        yield offset_of(table), image.read(table.offset, table.size, "tables")
    for table, data in contents.items():
        yield offset_of(table), data

    header = image.header._replace(e_phoff=offset_of(headers), e_phnum=len(segments))
    if not survey.sections:  # a table that was cut off must not seem to be back in a longer file
        header = header._replace(e_shoff=0, e_shnum=0, e_shstrndx=0)
    yield 0, layout.header.pack(*header)


def _trailer(survey: Survey) -> bytes:
    """Data that a program may find from the end of its file is repeated at the new end."""
    trailer = survey.trailer
    if len(trailer) > _MAX_TRAILER:
        raise UnsupportedLayout(
            f"ends in {text.size(len(trailer))} of data that its headers do not describe"
        )
    return survey.image.read(trailer.start, len(trailer), "trailing data")
