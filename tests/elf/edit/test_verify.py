"""The check must reject wrong results. Each test spoils a good one in one way."""

import struct

import pytest

from fixtures import mutate
from fixtures.builder import Builder
from fixtures.editor_subjects import Subject, remove_notes, remove_sections
from tests.elf.edit.bench import LONG_FOLDER, cure, long_interpreter, parsed, patch, search
from torchdoctor.core.changes import ElfEdit
from torchdoctor.elf.edit.patch import WrongResult
from torchdoctor.elf.edit.verify import verify

FIELDS = ("p_type", "p_flags", "p_offset", "p_vaddr", "p_paddr", "p_filesz", "p_memsz", "p_align")
DT_STRSZ = 10
PT_INTERP, PT_PHDR, PT_GNU_RELRO = 3, 6, 0x6474E552


def check(original, copy, edit, **options):
    with original.open("rb") as old, copy.open("rb") as new:
        verify(old, new, edit, **options)


def edited(build, original, edit):
    copy = build.file("copy", original.read_bytes())
    patch(copy, edit)
    check(original, copy, edit)
    return copy


@pytest.fixture(scope="module")
def good(tmp_path_factory, build_cache):
    build = Builder(tmp_path_factory.mktemp("good"), build_cache)
    original = Subject("pie", spare_entries=False, flags=("-Wl,-z,ibt",)).build(build)
    edit = cure(LONG_FOLDER, add_needed=("libm.so.6",), interpreter=long_interpreter(original))
    return original, edited(build, original, edit), edit


def header(p_type, which, **changes):
    """Adds to fields of a program header."""

    def spoil(path):
        at, fields = list(mutate.segments(path, p_type))[which]
        values = [v + changes.get(name, 0) for name, v in zip(FIELDS, fields, strict=True)]
        mutate.poke(path, at, struct.pack("<II6Q", *values))

    return spoil


def flip(name, at=0):
    def spoil(path):
        offset = parsed(path).get_section_by_name(name)["sh_offset"] + at
        mutate.poke(path, offset, bytes([path.read_bytes()[offset] ^ 1]))

    return spoil


def section(name, field_offset, value):
    def spoil(path):
        elf = parsed(path)
        at = elf["e_shoff"] + 64 * elf.get_section_index(name) + field_offset
        mutate.poke(path, at, struct.pack("<Q", value))

    return spoil


def rename(old, new):
    return lambda path: mutate.rename_string(path, old, new)


SPOILERS = {
    "incongruent": (header(1, -1, p_align=(1 << 30) - 4096), "modulo its alignment"),
    "small pages": (header(1, -1, p_align=-2048), "smaller pages"),
    "shared page": (header(1, -2, p_memsz=8192), "share a page"),
    "shrunk bss": (header(1, -2, p_memsz=-8), "shrunk"),
    "read-only dynamic": (header(1, -1, p_flags=-2), "read-only"),
    "executable tables": (header(1, -1, p_flags=1), "writable and executable"),
    "writable constants": (header(1, 0, p_flags=2), "permissions"),
    "stale PT_PHDR": (header(PT_PHDR, 0, p_filesz=-56), "PT_PHDR"),
    "unmapped interpreter": (header(PT_INTERP, 0, p_vaddr=1 << 20), "PT_INTERP is not mapped"),
    "executable stack": (header(mutate.PT_GNU_STACK, 0, p_flags=1), "stack permission"),
    "less RELRO": (header(PT_GNU_RELRO, 0, p_memsz=-8), "program header has changed"),
    "no RELRO": (lambda path: mutate.drop_segment(path, PT_GNU_RELRO), "set of program headers"),
    "no property note": (remove_notes, "property note"),
    "wrong path": (rename("$ORIGIN", "$ORIGAN"), "search path"),
    "wrong tag": (lambda path: mutate.retag(path, 15, 29), "search path"),
    "wrong library": (rename("libm.so.6", "libn.so.6"), "list of libraries"),
    "wrong interpreter": (flip(".interp", 3), "interpreter"),
    "renamed symbol": (rename("table_17\0", "fable_17\0"), "symbols have changed"),
    "renamed version": (rename("GLIBC_2.", "GLIBC_3."), "symbol versions"),
    "lost entry": (lambda path: mutate.retag(path, 12, 21), "dynamic entries"),
    "wrong pointer": (lambda path: mutate.retag(path, 12, 12, skip=4), "does not point"),
    "stale section": (section(".dynstr", 32, 9), "no section header describes"),
    "changed code": (flip(".text"), "bytes differ"),
    "changed debug data": (flip(".comment"), "bytes differ"),
    "changed entry point": (lambda path: mutate.poke(path, 24, b"\1\1"), "ELF header"),
    "cut short": (lambda path: mutate.cut(path, path.stat().st_size - 1), "larger than"),
    "cut in its header": (lambda path: mutate.cut(path, 20), "pyelftools cannot read"),
    "empty": (lambda path: mutate.cut(path, 0), "ends too soon"),
}


@pytest.mark.parametrize("name", SPOILERS)
def test_a_spoiled_result_is_rejected(build, good, name):
    original, copy, edit = good
    spoil, complaint = SPOILERS[name]
    spoiled = build.file("spoiled", copy.read_bytes())
    spoil(spoiled)
    with pytest.raises(WrongResult, match=complaint):
        check(original, spoiled, edit)


@pytest.mark.parametrize("name", ["changed code", "renamed symbol", "incongruent", "wrong path"])
def test_a_spoiled_result_is_rejected_when_relinked_too(build, good, name):
    original, copy, edit = good
    spoil, complaint = SPOILERS[name]
    spoiled = build.file("spoiled", copy.read_bytes())
    check(original, spoiled, edit, relinked=True)
    spoil(spoiled)
    with pytest.raises(WrongResult, match=complaint):
        check(original, spoiled, edit, relinked=True)


def test_an_edit_that_was_not_made_is_rejected(good):
    original, _, edit = good
    with pytest.raises(WrongResult, match="search path"):
        check(original, original, edit)


@pytest.mark.parametrize("sections", [True, False], ids=["sections", "no-sections"])
def test_overwriting_a_shared_path_is_rejected(build, sections):
    original = Subject(path="/a/check").build(build)
    if not sections:
        remove_sections(original)
    copy = mutate.rename_string(build.file("copy", original.read_bytes()), "/a/check", "/a/other")
    with pytest.raises(WrongResult, match="symbols have changed"):
        check(original, copy, search("/a/other"))


def test_a_table_grown_over_its_neighbour_is_rejected(build):
    original = Subject().build(build)
    remove_sections(original)
    copy = mutate.retag(build.file("copy", original.read_bytes()), DT_STRSZ, DT_STRSZ, skip=64)
    with pytest.raises(WrongResult, match="written over code or data"):
        check(original, copy, ElfEdit())
