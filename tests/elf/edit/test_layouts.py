"""One repair, on every kind of file that the editor promises to handle."""

import pytest

from fixtures.builder import run
from fixtures.editor_subjects import KINDS, Subject, remove_sections
from tests.elf.edit.bench import (
    EACH_LINKER,
    LONG_FOLDER,
    STRIPS,
    cure,
    interpreter_of,
    long_interpreter,
    parsed,
    patch,
    paths,
    segments,
    warns_of_strip,
)
from tests.support import execute, needs_tool


@pytest.mark.parametrize("notes", [True, False], ids=["notes", "no-notes"])
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("linker", EACH_LINKER)
def test_repair_survives_strip(build, load, linker, kind, notes):
    path = Subject(kind, linker, notes=notes).build(build)
    interpreter = None if kind == "library" else long_interpreter(path)

    caveats = load.cures(path, cure(interpreter=interpreter))

    assert paths(path) == [("DT_RPATH", "$ORIGIN/deps")]
    assert kind == "library" or interpreter_of(path) == interpreter
    assert not warns_of_strip(caveats)
    assert all(load.survives(path, tool) for tool in STRIPS)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("tool", STRIPS)
def test_stripped_file(build, load, tool, kind):
    path = Subject(kind).build(build)
    run(tool, path)
    assert not warns_of_strip(load.cures(path))
    assert all(load.survives(path, tool) for tool in STRIPS)


@needs_tool("patchelf")
@pytest.mark.parametrize("kind", KINDS)
def test_file_patched_by_patchelf(build, load, kind):
    path = Subject(kind).build(build)
    run("patchelf", "--set-rpath", "/old", path)
    count = len(segments(path))

    caveats = load.cures(path, cure(LONG_FOLDER))

    load.is_honest_about_strip(path, caveats)
    assert kind == "fixed" or len(segments(path)) == count  # its last segment simply grows


@needs_tool("patchelf")
@pytest.mark.parametrize("kind", ["library", "pie"])
def test_patchelf_can_edit_the_result(build, load, kind):
    path = Subject(kind).build(build)
    patch(path, cure())
    run("patchelf", "--set-rpath", f"{LONG_FOLDER}:$ORIGIN/deps", path)
    load.works(path)


@pytest.mark.parametrize("linker", EACH_LINKER)
def test_a_program_can_be_linked_against_the_result(build, load, linker):
    library = Subject(notes=False).build(build, "libsubject.so")
    patch(library, cure())
    program = build.folder / "program"
    main = build.compile("int check(void); int main(void) { return check(); }", "-fPIE")
    flags = Subject("pie", linker).linker_flags(build)
    run("cc", *flags, "-o", program, main, library, f"-Wl,-rpath-link,{build.folder}/deps")
    load.works(program)


def test_small_tables_go_in_padding_and_cost_nothing(build, load):
    path = Subject(names=0, flags=("-Wl,-z,separate-code",)).build(build)
    size, notes, count = path.stat().st_size, segments(path, "PT_NOTE"), len(segments(path))

    assert load.cures(path) == ()

    assert (path.stat().st_size, len(segments(path))) == (size, count)
    assert segments(path, "PT_NOTE") == notes
    assert all(load.survives(path, tool) for tool in STRIPS)


def test_giving_up_a_note_is_reported_and_its_section_stays(build, load):
    path = Subject().build(build)
    build_id = parsed(path).get_section_by_name(".note.gnu.build-id").data()
    count = len(segments(path, "PT_NOTE"))

    (caveat,) = load.cures(path, cure(LONG_FOLDER))

    assert "note" in caveat
    assert len(segments(path, "PT_NOTE")) == count - 1
    assert parsed(path).get_section_by_name(".note.gnu.build-id").data() == build_id


@pytest.mark.parametrize("linker", EACH_LINKER[1:])
def test_a_library_gives_up_pt_phdr_before_a_note(build, load, linker):
    path = Subject(linker=linker).build(build)
    notes = segments(path, "PT_NOTE")
    assert load.cures(path, cure(LONG_FOLDER)) == ()
    assert segments(path, "PT_NOTE") == notes


FINDS_BUILD_ID = """
#define _GNU_SOURCE
#include <link.h>
#include <string.h>
static int search(struct dl_phdr_info *info, size_t size, void *unused) {
    if (!strstr(info->dlpi_name, "subject")) return 0;
    for (int n = 0; n < info->dlpi_phnum; n++) {
        ElfW(Nhdr) *note = (void *)(info->dlpi_addr + info->dlpi_phdr[n].p_vaddr);
        if (info->dlpi_phdr[n].p_type == PT_NOTE && note->n_type == NT_GNU_BUILD_ID) return 1;
    }
    return 0;
}
int has_no_build_id(void) { return !dl_iterate_phdr(search, 0); }
"""


def test_a_library_that_reads_its_own_build_id_still_finds_it(build, load):
    path = Subject(code=FINDS_BUILD_ID).build(build)
    assert load.cures(path, cure(LONG_FOLDER)) == ()
    assert load(path, "has_no_build_id").returncode == 0
    assert all(load.survives(path, tool) for tool in STRIPS)


def test_the_loader_still_reads_the_property_note(build, load):
    # An x86 level that no processor has: the loader refuses it only if it finds the note.
    words = "4, 16, 5, 0x554e47, 0xc0008002, 4, 1 << 20, 0"
    note = f'.section .note.gnu.property, \\"a\\", @note; .balign 8; .long {words}; .previous'
    path = Subject(code=f'__asm__("{note}");', flags=("-Wl,--build-id=none",)).build(build)
    before = execute(load.host, path, env={"LD_LIBRARY_PATH": path.parent / "deps"})
    if "ISA level is lower" not in before.stderr:
        pytest.skip("this loader does not check x86 levels")

    assert patch(path, cure(LONG_FOLDER)) == ()

    load.fails(path, "ISA level is lower")


@pytest.mark.parametrize("kind", ["pie", "fixed"])
@pytest.mark.parametrize("notes", [True, False], ids=["notes", "no-notes"])
def test_a_large_bss_adds_nothing_to_a_program(build, load, kind, notes):
    path = Subject(kind, bss=1 << 30, notes=notes).build(build)
    size = path.stat().st_size
    load.cures(path, cure(LONG_FOLDER))
    assert path.stat().st_size < size + 20_000


@pytest.mark.parametrize("sections", [True, False], ids=["sections", "no-sections"])
def test_trailing_data_is_found_from_either_end(build, load, sections):
    path = Subject("pie").build(build)
    if not sections:
        remove_sections(path, cut=False)
    start, payload = path.stat().st_size, b"\0\0a payload, as an installer has\0"
    path.write_bytes(path.read_bytes() + payload)

    caveats = load.cures(path, cure(LONG_FOLDER))

    assert path.read_bytes()[start:].startswith(payload)
    assert path.read_bytes().endswith(payload)
    assert any("repeated at the new end" in caveat for caveat in caveats)


def test_section_headers_that_were_cut_off_do_not_come_back(build, load):
    path = Subject().build(build)
    path.write_bytes(path.read_bytes()[: parsed(path)["e_shoff"]])
    load.cures(path, cure(LONG_FOLDER))
    assert parsed(path).num_sections() == 0
