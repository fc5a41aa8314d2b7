"""Whether every kernel, loader and tool will agree on where things are in the copy."""

from collections.abc import Iterator
from itertools import pairwise

from elftools.elf.constants import P_FLAGS, SH_FLAGS

from torchdoctor.elf.edit.patch import WrongResult
from torchdoctor.elf.edit.verify.reading import Reading

Fault = tuple[str, int]  # a sentence, and the address that it is about


def check_layout(old: Reading, new: Reading) -> None:
    """A fault that the original already had is not the edit's."""
    page = max([4096, *(load.p_align for load in old.loads)])
    inherited = set(_faults(old, page))
    for fault in _faults(new, page):
        if fault not in inherited:
            raise WrongResult(fault[0])


def _faults(file: Reading, page: int) -> Iterator[Fault]:
    yield from _load_faults(file, page)
    yield from _header_faults(file)
    yield from _section_faults(file)


def _load_faults(file: Reading, page: int) -> Iterator[Fault]:
    for load in file.loads:
        if load.p_align < page:
            yield "a segment is aligned for smaller pages than the file's", load.p_vaddr
        if (load.p_vaddr - load.p_offset) % max(load.p_align, 4096):
            yield "a segment's address and offset differ modulo its alignment", load.p_vaddr
        if load.p_filesz > load.p_memsz or load.p_offset + load.p_filesz > file.size:
            yield "a segment is larger than its memory or its file", load.p_vaddr
        if load.p_flags & P_FLAGS.PF_W and load.p_flags & P_FLAGS.PF_X:
            yield "a segment is both writable and executable", load.p_vaddr
    for lower, upper in pairwise(file.loads):
        if lower.p_vaddr + lower.p_memsz > upper.p_vaddr // page * page:
            yield "two segments are out of order or share a page", upper.p_vaddr


def _header_faults(file: Reading) -> Iterator[Fault]:
    header = file.header
    size = header.e_phnum * header.e_phentsize
    holders = [
        load
        for load in file.loads
        if load.p_offset <= header.e_phoff <= load.p_offset + load.p_filesz - size
    ]
    if not holders:
        yield "its program headers are not mapped", 0
    elif file.of_type("PT_INTERP") or header.e_type == "ET_EXEC":
        first, holder = file.loads[0], holders[0]
        if holder.p_vaddr - holder.p_offset != first.p_vaddr - first.p_offset:
            yield "older kernels would look for its program headers at the wrong address", 0
    for segment in file.of_type("PT_PHDR"):
        if segment.p_offset != header.e_phoff or segment.p_filesz < size:
            yield "PT_PHDR does not describe its program headers", 0

    for segment in file.of_type("PT_PHDR", "PT_INTERP", "PT_DYNAMIC", "PT_NOTE", "PT_GNU_PROPERTY"):
        load = file.load_at(segment.p_vaddr, segment.p_filesz)
        if not load or load.p_vaddr - load.p_offset != segment.p_vaddr - segment.p_offset:
            yield f"{segment.p_type} is not mapped at its address", segment.p_vaddr
        elif segment.p_type == "PT_DYNAMIC" and not load.p_flags & P_FLAGS.PF_W:
            yield "its dynamic section is read-only", segment.p_vaddr


def _section_faults(file: Reading) -> Iterator[Fault]:
    filled = [s for s in file.sections if s.sh_size and s.sh_type not in ("SHT_NULL", "SHT_NOBITS")]
    for lower, upper in pairwise(sorted(filled, key=lambda section: section.sh_offset)):
        if lower.sh_offset + lower.sh_size > upper.sh_offset:
            yield "two sections overlap", upper.sh_addr
    mapped = [section for section in filled if section.sh_flags & SH_FLAGS.SHF_ALLOC]
    for section in mapped:
        load = file.load_at(section.sh_addr, section.sh_size)
        if not load or load.p_vaddr - load.p_offset != section.sh_addr - section.sh_offset:
            yield "a section is not mapped at its address", section.sh_addr
    if not mapped:
        return
    described = {(section.sh_addr, section.sh_size) for section in mapped}
    if "DT_STRTAB" in file.tags and (file.tags["DT_STRTAB"], len(file.strings)) not in described:
        yield "no section header describes its string table", 0
    for segment in file.of_type("PT_INTERP", "PT_DYNAMIC"):
        if (segment.p_vaddr, segment.p_filesz) not in described:
            yield f"no section header describes {segment.p_type}", 0
