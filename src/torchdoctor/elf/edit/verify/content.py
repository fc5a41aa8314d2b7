"""Whether everything that the edit is not about has been kept."""

from collections.abc import Iterator

from elftools.elf.constants import P_FLAGS, SH_FLAGS

from torchdoctor.elf.edit.holes import data_ranges
from torchdoctor.elf.edit.patch import WrongResult
from torchdoctor.elf.edit.verify.meaning import DEPENDENCY_TAGS, PATH_TAGS
from torchdoctor.elf.edit.verify.reading import Reading, Record
from torchdoctor.elf.edit.verify.spans import (
    Span,
    is_clear_of,
    section_span,
    section_spans,
    segment_span,
    without,
)

_CHUNK = 1 << 20
_MOVABLE_TAGS = ("DT_HASH", "DT_GNU_HASH", "DT_SYMTAB", "DT_VERSYM", "DT_VERDEF", "DT_VERNEED")
_EDITED_TAGS = (*PATH_TAGS, *DEPENDENCY_TAGS, "DT_STRTAB", "DT_STRSZ")
_EDITED_FIELDS = ("e_phoff", "e_phnum", "e_shoff", "e_shnum", "e_shstrndx")
_EDITED_SEGMENTS = ("PT_NULL", "PT_LOAD", "PT_PHDR", "PT_INTERP", "PT_DYNAMIC", "PT_GNU_STACK")
_PLACE_AND_SIZE = {"sh_offset", "sh_addr", "sh_size"}
_MOVABLE_SEGMENTS = ("PT_NOTE", "PT_GNU_PROPERTY")


def check_nothing_else_changed(old: Reading, new: Reading) -> None:
    """Every address holds the same bytes as before, apart from the loader's own tables."""
    _check_headers(old, new)
    moved = list(_moved_sections(old, new))
    _check_entries(old, new, {(a.sh_addr, b.sh_addr) for a, b in moved})

    vacated = [*_edited_tables(old), *(section_span(section) for section, _ in moved)]
    written = [*_edited_tables(new), *(section_span(section) for _, section in moved)]
    _check_loads(old, new, vacated)
    for span in without(written, vacated):
        _check_was_unused(old, span, vacated)

    for span in without(_data(old, new), vacated + written):
        _compare(old, new, span)


def check_code_kept(old: Reading, new: Reading) -> None:
    """For a file that was laid out afresh: the same instructions and as many relocations."""
    for tag in ("DT_RELASZ", "DT_RELSZ", "DT_PLTRELSZ", "DT_RELRSZ"):
        if old.tags.get(tag) != new.tags.get(tag):
            raise WrongResult("its relocations have changed")
    before, after = _code(old), _code(new)
    if [a.sh_size for a in before] != [b.sh_size for b in after]:
        raise WrongResult("its code has changed")
    for a, b in zip(before, after, strict=True):
        _compare(old, new, section_span(a), b.sh_offset - a.sh_offset)


def _code(file: Reading) -> list[Record]:
    code = (s for s in file.sections if s.sh_flags & SH_FLAGS.SHF_EXECINSTR)
    return [section for section in code if section.sh_type == "SHT_PROGBITS"]


def _check_headers(old: Reading, new: Reading) -> None:
    fields = [field for field in old.header if field not in _EDITED_FIELDS]
    fields += ["e_shoff", "e_shnum", "e_shstrndx"] if old.sections else []
    if any(old.header[field] != new.header[field] for field in fields):
        raise WrongResult("its ELF header has changed")

    def others(file: Reading) -> list[Record]:
        return [s for s in file.segments if s.p_type not in _EDITED_SEGMENTS + _MOVABLE_SEGMENTS]

    if others(old) != others(new):
        raise WrongResult("a program header has changed")


def _check_loads(old: Reading, new: Reading, vacated: list[Span]) -> None:
    if not len(old.loads) <= len(new.loads) <= len(old.loads) + 1:
        raise WrongResult("it has the wrong number of segments")
    dynamic = [new.load_at(segment.p_vaddr) for segment in new.of_type("PT_DYNAMIC")]
    for before, after in zip(old.loads, new.loads, strict=False):
        is_replaced = before is old.loads[-1] and after.p_vaddr > before.p_vaddr
        if is_replaced and _holds_only(old, before, vacated):
            continue
        growth = after.p_filesz - before.p_filesz
        allowed_flags = before.p_flags | (P_FLAGS.PF_W if after in dynamic else 0)
        if (
            (after.p_vaddr, after.p_offset) != (before.p_vaddr, before.p_offset)
            or after.p_flags not in (before.p_flags, allowed_flags)
            or after.p_memsz - before.p_memsz != growth
            or growth < 0
            or (growth and before.p_memsz != before.p_filesz)
        ):
            raise WrongResult("a segment has moved, shrunk or changed its permissions")


def _holds_only(old: Reading, load: Record, tables: list[Span]) -> bool:
    notes = list(map(segment_span, old.of_type("PT_NOTE")))
    rest = list(without([segment_span(load)], tables + notes))
    if load.p_filesz != load.p_memsz:
        return False
    if old.sections:
        return is_clear_of(rest, section_spans(old))
    return all(end - start < 16 and not any(old.read(start, end - start)) for start, end in rest)


def _moved_sections(old: Reading, new: Reading) -> Iterator[tuple[Record, Record]]:
    """Sections with a new offset and, as this checks, the same bytes. Not the edited tables."""
    if len(old.sections) != len(new.sections):
        raise WrongResult("it has the wrong number of sections")
    movable = [old.tags.get(tag) for tag in _MOVABLE_TAGS]
    edited = {start for start, _ in _edited_tables(old)}
    for before, after in zip(old.sections, new.sections, strict=True):
        changed = {field for field in before if before[field] != after[field]}
        if not changed or (before.sh_offset in edited and changed <= _PLACE_AND_SIZE):
            continue
        is_table = before.sh_type == "SHT_NOTE" or before.sh_addr in movable
        if not is_table or not changed <= _PLACE_AND_SIZE - {"sh_size"}:
            raise WrongResult("a section of code or data has moved")
        _compare(old, new, section_span(before), after.sh_offset - before.sh_offset)
        yield before, after


def _check_entries(old: Reading, new: Reading, moves: set[tuple[int, int]]) -> None:
    before, after = ([e for e in f.dynamic if e[0] not in _EDITED_TAGS] for f in (old, new))
    now_at = dict(moves)
    expected = [(t, now_at.get(v, v) if t in _MOVABLE_TAGS else v) for t, v in before]
    if after != expected:
        raise WrongResult("a dynamic entry does not point to its table")


def _edited_tables(file: Reading) -> list[Span]:
    header = file.header
    spans = [
        (0, header.e_ehsize),
        (header.e_phoff, header.e_phoff + header.e_phnum * header.e_phentsize),
        *map(segment_span, file.of_type("PT_INTERP", "PT_DYNAMIC")),
    ]
    if file.sections:
        spans.append((header.e_shoff, header.e_shoff + len(file.sections) * header.e_shentsize))
    if file.strings:
        start = file.offset_of(file.tags["DT_STRTAB"])
        spans.append((start, start + len(file.strings)))
    return spans


def _check_was_unused(old: Reading, span: Span, tables: list[Span]) -> None:
    loads = [segment_span(load) for load in old.loads]
    if old.sections:
        used = section_spans(old)
    else:
        used = list(without(loads, [(start, -(-end // 8) * 8) for start, end in tables]))
    if not is_clear_of([span], used):
        raise WrongResult("a table was written over code or data")
    for start, end in without([span], [*loads, (old.size, max(old.size, span[1]))]):
        if old.read(start, end - start).strip(b"\0"):
            raise WrongResult("a table was written over data that no header describes")


def _data(old: Reading, new: Reading) -> list[Span]:
    """The original's extent, less what is a hole in both files."""
    whole = [(0, old.size)]
    ranges = [span for file in (old, new) for span in data_ranges(file.stream.fileno(), old.size)]
    return list(without(whole, list(without(whole, ranges))))


def _compare(old: Reading, new: Reading, span: Span, shift: int = 0) -> None:
    for at in range(span[0], span[1], _CHUNK):
        length = min(_CHUNK, span[1] - at)
        if old.read(at, length) != new.read(at + shift, length):
            raise WrongResult(f"its bytes differ from the original's after offset {at:#x}")
