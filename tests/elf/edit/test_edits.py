"""Each part of an ElfEdit, with both engines, as the real loader sees it."""

import os
from importlib.util import find_spec

import pytest

from fixtures import mutate
from fixtures.builder import run
from fixtures.editor_subjects import KINDS, Subject, remove_stack_header
from tests.elf.edit.bench import (
    STRIPS,
    cure,
    interpreter_of,
    long_interpreter,
    names,
    patch,
    paths,
    search,
    segments,
)
from tests.support import execute
from torchdoctor.core.changes import ElfEdit
from torchdoctor.core.errors import TorchDoctorError

needs_lief = pytest.mark.skipif(not find_spec("lief"), reason="LIEF is not installed")
each_engine = pytest.mark.parametrize("engine", ["builtin", pytest.param("lief", marks=needs_lief)])

STACK_IS_EXECUTABLE = """
#include <stdio.h>
#include <string.h>
int stack_is_executable(void) {
    char line[4096];
    FILE *maps = fopen("/proc/self/maps", "r");
    while (fgets(line, sizeof line, maps))
        if (strstr(line, "[stack]")) return strstr(line, " rwx") != 0;
    return 2;
}
"""


def user_of_dep(build, **options):
    build.lib("deps/libdep.so", defines=["dep"])
    code = "int check(void) { return run() != 1; }"
    return build.lib("subject", calls=["dep"], code=code, **{"needs": ["libdep.so"], **options})


@each_engine
@pytest.mark.parametrize("kind", KINDS)
def test_add_a_path(build, load, engine, kind):
    path = Subject(kind).build(build)
    caveats = load.cures(path, cure("/more", tag="runpath"), engine)
    assert paths(path) == [("DT_RUNPATH", "$ORIGIN/deps:/more")]
    load.is_honest_about_strip(path, caveats)


@each_engine
@pytest.mark.parametrize(
    "old",
    [{"rpath": ""}, {"runpath": "/b"}, {"rpath": "/a", "runpath": "/b"}],
    ids=["empty", "other-tag", "both-tags"],
)
def test_a_new_path_replaces_both_tags(build, load, engine, old):
    path = user_of_dep(build, **old)
    load.cures(path, cure(), engine)
    assert paths(path) == [("DT_RPATH", "$ORIGIN/deps")]


@each_engine
def test_remove_the_path(build, load, engine):
    path = user_of_dep(build, rpath="$ORIGIN/deps", runpath="$ORIGIN/deps")
    load.works(path)
    patch(path, search(), engine)
    load.fails(path)
    assert paths(path) == []


@each_engine
def test_changing_only_the_tag_lets_the_path_beat_the_environment(build, load, engine):
    path = user_of_dep(build, runpath="$ORIGIN/deps")
    shadow = {"LD_LIBRARY_PATH": build.lib("shadow/libdep.so").parent}
    assert "undefined symbol: dep" in execute(load.host, path, env=shadow).stderr
    patch(path, cure(), engine)
    assert execute(load.host, path, env=shadow).returncode == 0


@each_engine
def test_added_libraries_come_after_the_others(build, load, engine):
    path = user_of_dep(build, needs=["libfirst.so"], rpath="$ORIGIN/deps")
    build.lib("deps/libfirst.so")
    build.lib("deps/liblast.so", code="int dep(void) { return 2; }")
    load.fails(path, "undefined symbol: dep")

    patch(path, ElfEdit(add_needed=("libdep.so", "libfirst.so", "liblast.so", "libdep.so")), engine)

    load.works(path)
    needed = [name for _, name in names(path, "DT_NEEDED")]
    assert needed == ["libfirst.so", "libdep.so", "liblast.so"]


@each_engine
def test_an_edit_that_changes_nothing_gives_the_same_bytes(build, engine):
    path = Subject(path="/old").build(build)
    before = path.read_bytes()
    assert patch(path, search("/old", clear_executable_stack=True), engine) == ()
    assert path.read_bytes() == before


@needs_lief
def test_lief_takes_the_page_size_from_the_file(build, load):
    path = Subject(flags=("-Wl,-z,max-page-size=65536",)).build(build)
    load.cures(path, cure(), "lief")
    assert {segment.p_align for segment in segments(path)} == {65536}


@needs_lief
def test_lief_repairs_a_file_that_the_built_in_editor_refuses(build, load):
    path = mutate.poke(Subject().build(build), 17 << 20, b"the end of a long payload")
    with pytest.raises(TorchDoctorError):
        patch(path, cure())
    load.cures(path, cure(), "lief")
    assert path.read_bytes().endswith(b"the end of a long payload")


def test_a_folder_whose_name_is_not_utf8(build, load):
    path = Subject().build(build)
    folder = (build.folder / "deps").rename(build.folder / os.fsdecode(b"d\xe9p\xf4t"))
    load.cures(path, search(folder))


@each_engine
@pytest.mark.parametrize("kind", ["pie", "fixed"])
@pytest.mark.parametrize("old", ["/no", "/no" * 99], ids=["longer", "shorter"])
def test_set_the_interpreter(build, load, engine, kind, old):
    loader = long_interpreter(Subject(kind).build(build))
    path = Subject(kind, path="$ORIGIN/deps", flags=(f"-Wl,-I,{old}",)).build(build)
    with pytest.raises(FileNotFoundError):
        load(path)

    patch(path, ElfEdit(interpreter=loader), engine)

    load.works(path)
    assert interpreter_of(path) == loader


def stack_after_loading(load, path):
    result = load(path, "stack_is_executable")
    return 1 if "cannot enable executable stack" in result.stderr else result.returncode


@each_engine
def test_clear_an_executable_stack(build, load, engine):
    flags = ("-Wl,-z,execstack",)
    path = Subject(path="$ORIGIN/deps", code=STACK_IS_EXECUTABLE, flags=flags).build(build)
    assert stack_after_loading(load, path) == 1
    patch(path, ElfEdit(clear_executable_stack=True), engine)
    assert stack_after_loading(load, path) == 0


@pytest.mark.skipif(os.uname().machine != "x86_64", reason="the default differs elsewhere")
@pytest.mark.parametrize("notes", [True, False], ids=["notes", "no-notes"])
def test_clear_the_stack_of_a_file_with_no_stack_header(build, load, notes):
    path = Subject(path="$ORIGIN/deps", code=STACK_IS_EXECUTABLE, notes=notes).build(build)
    remove_stack_header(path)
    if not notes:
        run("strip", path)  # closes the gap that the header left
    assert not segments(path, "PT_GNU_STACK")
    assert stack_after_loading(load, path) == 1

    patch(path, ElfEdit(clear_executable_stack=True))

    assert stack_after_loading(load, path) == 0
    assert all(load.survives(path, tool) for tool in STRIPS)
