"""The ways in which other ELF patchers have broken files, one test for each."""

from itertools import pairwise

import pytest

from fixtures import mutate
from fixtures.builder import run
from fixtures.editor_subjects import KINDS, Subject, remove_sections
from tests.elf.edit.bench import (
    LONG_FOLDER,
    STRIPS,
    cure,
    long_interpreter,
    parsed,
    patch,
    paths,
    search,
    segments,
    warns_of_strip,
)
from tests.support import needs_tool
from torchdoctor.core.changes import ElfEdit

DT_RPATH = 15
TOO_LONG_FOR_PADDING = [LONG_FOLDER + str(number) for number in range(15)]


def with_page(size, **options):
    return Subject(flags=(f"-Wl,-z,max-page-size={size},-z,noseparate-code",), **options)


def contents(path):
    """Each mapped section's address and bytes."""
    sections = (s for s in parsed(path).iter_sections() if s["sh_flags"] & 2)
    return {section.name: (section["sh_addr"], section.data()) for section in sections}


@pytest.mark.parametrize("kind", KINDS)
def test_address_and_offset_agree_modulo_p_align(build, load, kind):
    path = with_page(2 << 20, kind=kind, spare_entries=False).build(build)
    count = len(segments(path))
    load.cures(path)
    added = segments(path)[count]
    assert added.p_align == 2 << 20
    assert (added.p_vaddr - added.p_offset) % added.p_align == 0


def test_page_size_comes_from_the_file(build, load):
    path = with_page(64 << 10).build(build)
    count = len(segments(path))
    load.cures(path, cure(*TOO_LONG_FOR_PADDING))
    assert [segment.p_align for segment in segments(path)] == [64 << 10] * (count + 1)


@pytest.mark.parametrize("page", [4 << 10, 64 << 10])
def test_no_two_segments_share_a_page(build, load, page):
    path = with_page(page, bss=100_001).build(build)
    load.cures(path, cure(*TOO_LONG_FOR_PADDING))
    for lower, upper in pairwise(segments(path)):
        assert (lower.p_vaddr + lower.p_memsz - 1) // page < upper.p_vaddr // page


@pytest.mark.parametrize("notes", [True, False], ids=["notes", "no-notes"])
def test_program_headers_stay_in_place(build, load, notes):
    path = Subject("fixed", notes=notes).build(build)
    load.cures(path, cure(LONG_FOLDER))
    assert parsed(path)["e_phoff"] == 64


@pytest.mark.parametrize("kind", KINDS)
def test_moved_program_headers_keep_the_first_address_minus_offset(build, load, kind):
    path = Subject(kind, notes=False, bss=100_000).build(build)
    remove_sections(path)
    load.cures(path, cure(LONG_FOLDER))
    first, *_, added = segments(path)
    assert added.p_offset <= parsed(path)["e_phoff"] < added.p_offset + added.p_filesz
    assert added.p_vaddr - added.p_offset == first.p_vaddr - first.p_offset


def code_after_the_headers(build):
    """A library whose first section is code, with no note to give up."""
    script = build.file(
        "code-first.ld",
        "SECTIONS { . = SIZEOF_HEADERS; .text : { *(.text*) } .dynsym : { *(.dynsym) }"
        " .dynstr : { *(.dynstr) } .gnu.hash : { *(.gnu.hash) } .rela.plt : { *(.rela.plt) }"
        " .plt : { *(.plt) } . = ALIGN(4096); .dynamic : { *(.dynamic) }"
        " /DISCARD/ : { *(.note*) *(.eh_frame) } }",
    )
    build.lib("deps/libdep.so", defines=["dep"])
    code = "char zeros[9]; int check(void) { return run() != 1 || zeros[8]; }"
    flags = ["-T", script, "-z", "noseparate-code"]
    return build.lib("subject", needs=["libdep.so"], calls=["dep"], code=code, flags=flags)


def test_program_headers_never_grow_over_code(build, load):
    path = code_after_the_headers(build)
    text = contents(path)[".text"]
    assert text[0] < 64 + 56 * (parsed(path)["e_phnum"] + 1)
    load.cures(path, cure(LONG_FOLDER))
    assert contents(path)[".text"] == text


def test_a_layout_that_strip_breaks_is_reported(build, load):
    path = code_after_the_headers(build)
    caveats = load.cures(path, cure(LONG_FOLDER))
    assert "strip" in load.is_honest_about_strip(path, caveats)


@needs_tool("llvm-strip-14")
def test_llvm_strip_keeps_a_moved_interpreter_in_its_segment(build, load):
    path = Subject("pie").build(build)
    load.cures(path, cure(LONG_FOLDER, interpreter=long_interpreter(path)))
    assert load.survives(path, "llvm-strip-14")


@pytest.mark.parametrize("kind", KINDS)
def test_code_and_data_keep_their_addresses_with_packed_relocations(build, load, kind):
    path = Subject(kind, flags=("-Wl,-z,pack-relative-relocs",)).build(build)
    before = contents(path)
    load.cures(path, cure(LONG_FOLDER))
    changed = {name for name, content in contents(path).items() if content != before[name]}
    assert changed == {".dynstr", ".dynamic"}


def test_a_moved_table_takes_its_tag_along(build, load):
    path = Subject(notes=False).build(build)
    address, data = contents(path)[".gnu.hash"]
    load.cures(path, cure(LONG_FOLDER))
    assert mutate.dynamic_entry(path, 0x6FFFFEF5)[1] != address
    assert contents(path)[".gnu.hash"] == (mutate.dynamic_entry(path, 0x6FFFFEF5)[1], data)


@pytest.mark.parametrize("kind", KINDS)
def test_section_headers_stay_true_through_one_strip_after_another(build, load, kind):
    path = Subject(kind, spare_entries=False, flags=("-g",)).build(build)
    assert not warns_of_strip(load.cures(path))
    for tool in STRIPS * 2:
        run(tool, path)
        load.works(path)


@pytest.mark.parametrize("sections", [True, False], ids=["sections", "no-sections"])
def test_a_symbol_that_shares_the_tail_of_the_path_keeps_its_name(build, load, sections):
    path = Subject(path="/some/longer/folder/check").build(build)
    assert contents(path)[".dynstr"][1].count(b"check\0") == 1
    if not sections:
        remove_sections(path)
    load.cures(path)  # the host finds the function `check` by its name


def test_a_library_name_that_ends_in_the_path_is_kept(build, load):
    path = Subject(path="dep.so").build(build)
    assert contents(path)[".dynstr"][1].count(b"dep.so\0") == 1
    patch(path, search("deps"))
    load.fails(path, "libdep.so: cannot open")
    load.cures(path)


def test_a_version_that_shares_the_tail_of_the_path_keeps_its_name(build, load):
    build.lib("deps/libdep.so", defines=["dep@@DEP_1"])
    path = Subject(path="/some/longer/folder/DEP_1").build(build)
    assert contents(path)[".dynstr"][1].count(b"DEP_1\0") == 1
    load.cures(path)


def test_a_path_that_nothing_shares_is_overwritten(build, load):
    path = Subject(path="/some/longer/folder").build(build)
    before, size = segments(path), path.stat().st_size
    assert load.cures(path) == ()
    assert (segments(path), path.stat().st_size) == (before, size)
    assert b"/folder" not in contents(path)[".dynstr"][1]


def test_a_spare_dynamic_entry_is_used(build, load):
    path = Subject().build(build)
    before = segments(path, "PT_DYNAMIC")
    load.cures(path)
    assert segments(path, "PT_DYNAMIC") == before


@pytest.mark.parametrize("kind", KINDS)
def test_a_full_dynamic_section_is_copied_to_writable_memory(build, load, kind):
    path = Subject(kind, spare_entries=False).build(build)
    (old,) = segments(path, "PT_DYNAMIC")
    old_bytes = slice(old.p_offset, old.p_offset + old.p_filesz)
    before = path.read_bytes()[old_bytes]

    load.cures(path)

    (new,), added = segments(path, "PT_DYNAMIC"), segments(path)[-1]
    assert added.p_vaddr <= new.p_vaddr and added.p_flags == 6
    assert path.read_bytes()[old_bytes] == before


@pytest.mark.parametrize("kind", KINDS)
def test_the_same_edit_twice_changes_nothing(build, load, kind):
    path = Subject(kind).build(build)
    edit = cure(LONG_FOLDER, add_needed=("libm.so.6",))
    load.cures(path, edit)
    once = path.read_bytes()
    assert patch(path, edit) == ()
    assert path.read_bytes() == once


@pytest.mark.parametrize("tool", [None, *STRIPS])
def test_repeated_edits_pile_up_no_segments_or_strings(build, load, tool):
    path = Subject().build(build)
    load.cures(path, cure(LONG_FOLDER))
    count, size = parsed(path)["e_phnum"], len(contents(path)[".dynstr"][1])
    for number in range(1, 4):
        if tool:
            run(tool, path)
        assert patch(path, cure(LONG_FOLDER + "x" * number)) == ()
        load.works(path)
        assert parsed(path)["e_phnum"] == count
        assert len(contents(path)[".dynstr"][1]) == size + number
        assert len(paths(path)) == 1


@pytest.mark.parametrize("tag", ["rpath", "runpath"])
def test_the_tag_is_kept_unless_the_edit_names_the_other(build, load, tag):
    path = Subject(path="/old", tag=tag).build(build)
    patch(path, ElfEdit(add_needed=("libm.so.6",)))
    assert paths(path) == [(f"DT_{tag.upper()}", "/old")]
    load.cures(path, cure(tag=tag))
    assert paths(path) == [(f"DT_{tag.upper()}", "$ORIGIN/deps")]


def test_an_empty_rpath_that_is_the_tables_first_byte(build, load):
    path = Subject(path="/old").build(build)
    mutate.poke(path, mutate.dynamic_entry(path, DT_RPATH)[0] + 8, bytes(8))
    load.cures(path)
    assert contents(path)[".dynstr"][1][0] == 0


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("spare_entries", [True, False])
def test_no_section_headers(build, load, kind, spare_entries):
    path = Subject(kind, spare_entries=spare_entries).build(build)
    remove_sections(path)
    caveats = load.cures(path)
    assert "strip" in load.is_honest_about_strip(path, caveats)
