"""The notes that the loader acts on."""

from collections.abc import Iterator

from torchdoctor.core import limits
from torchdoctor.elf import constants as c
from torchdoctor.elf.image import ElfError, ElfImage


def minimum_kernel(image: ElfImage) -> tuple[int, ...] | None:
    """The ABI tag as (system, major, minor, patch), where system 0 is Linux."""
    for description in _gnu_notes(image, c.NT_GNU_ABI_TAG):
        if len(description) == 16:
            return tuple(image.layout.integers("I", description))
    return None


def x86_level(image: ElfImage) -> int:
    """N where the file says that it needs x86-64-vN; 0 where it does not say."""
    if image.header.e_machine != c.EM_X86_64:
        return 0
    for description in _gnu_notes(image, c.NT_GNU_PROPERTY_TYPE_0):
        words, at = image.layout.integers("I", description), 0
        while at + 2 < len(words):
            if words[at] == c.GNU_PROPERTY_X86_ISA_1_NEEDED:
                return words[at + 2].bit_length()
            at += 2 + align_up(words[at + 1], 8) // 4
    return 0


def align_up(value: int, alignment: int) -> int:
    return -(-value // alignment) * alignment


def _gnu_notes(image: ElfImage, wanted_type: int) -> Iterator[bytes]:
    record, room = image.layout.record("III"), limits.NOTE_BYTES
    for segment in image.segments:
        is_note = segment.p_type in (c.PT_NOTE, c.PT_GNU_PROPERTY)
        if not is_note or segment.p_offset + segment.p_filesz > image.size:
            continue
        length = min(segment.p_filesz, room // 2)  # a large one leaves room for those after it
        try:
            data = image.read(segment.p_offset, length, "notes")
        except ElfError:  # it was cut meanwhile, which whatever reads it next will say
            return
        room -= length
        alignment, at = 8 if segment.p_align == 8 else 4, 0
        while at + record.size <= len(data):
            name_size, size, note_type = record.unpack_from(data, at)
            start = align_up(at + record.size + name_size, alignment)
            if note_type == wanted_type and data[at + record.size : start].startswith(b"GNU\0"):
                yield data[start : start + size]
            at = align_up(start + size, alignment)
