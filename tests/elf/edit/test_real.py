"""Edited files under loaders that are stricter than this machine's, or not of its kind."""

import shutil

import pytest

from fixtures import mutate
from fixtures.builder import AARCH64, Builder, Toolchain, run
from fixtures.editor_subjects import (
    KINDS,
    LINKERS,
    Subject,
    build_host,
    remove_sections,
    remove_stack_header,
)
from tests.elf.edit.bench import LONG_FOLDER, Runner, cure, patch, segments, warns_of_strip
from tests.support import bed, execute
from torchdoctor.core.changes import ElfEdit

pytestmark = pytest.mark.real

PAST_64K = [LONG_FOLDER + str(number) for number in range(15)]
LAYOUTS = {
    "small": {"names": 0},
    "notes": {},
    "no-notes": {"notes": False, "spare_entries": False},
    "no-sections": {"notes": False, "spare_entries": False, "bss": 200_000},
}


def old_glibc(version="2.28"):
    return bed(f"glibc-{version}") / "x86_64-conda-linux-gnu/sysroot"


def subject(build, kind, linker, layout, *flags):
    path = Subject(kind, linker, flags=flags, **LAYOUTS[layout]).build(build)
    if layout == "no-sections":
        remove_sections(path)
    return path


@pytest.fixture
def old_build(tmp_path, build_cache):
    root = old_glibc()  # this machine's shared libgcc needs a newer glibc, hence -static-libgcc
    cc = (
        "cc",
        "-static-libgcc",
        f"--sysroot={root}",
        f"-B{root}/usr/lib64",
        f"-L{root}/usr/lib64",
        f"-L{root}/lib64",
    )
    return Builder(tmp_path, build_cache, Toolchain(cc))


@pytest.fixture
def old_load(old_build):
    libraries = old_glibc() / "lib64"
    loader = libraries / "ld-linux-x86-64.so.2"
    return Runner(build_host(old_build), loader, "--inhibit-cache", "--library-path", libraries)


@pytest.mark.parametrize("page", [4 << 10, 2 << 20])
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("linker", LINKERS)
def test_glibc_2_28_loads_the_result(old_build, old_load, linker, kind, layout, page):
    path = subject(old_build, kind, linker, layout, f"-Wl,-z,max-page-size={page}")
    old_load.cures(path)
    caveats = patch(path, cure(LONG_FOLDER))
    old_load.works(path)
    old_load.is_honest_about_strip(path, caveats, ["strip", "llvm-strip-14"])


def test_glibc_2_28_would_notice_a_wrong_alignment(old_build, old_load):
    path = subject(old_build, "library", "bfd", "no-notes")
    old_load.cures(path)
    at, _ = list(mutate.segments(path, mutate.PT_LOAD))[-1]
    mutate.poke(path, at + 48, (1 << 30).to_bytes(8, "little"))
    mutate.poke(path, at + 8, (segments(path)[-1].p_offset + 4096).to_bytes(8, "little"))
    old_load.fails(path, "not properly aligned")


@pytest.mark.parametrize("kind", ["pie", "fixed"])
def test_a_program_starts_under_glibc_2_28_once_that_is_its_interpreter(old_build, kind):
    code = "#include <gnu/libc-version.h>\n#include <stdio.h>\n__attribute__((destructor))\n"
    code += "static void say(void) { puts(gnu_get_libc_version()); }\n"
    path = Subject(kind, code=code, path="$ORIGIN/deps").build(old_build)
    assert execute(path).stdout != "2.28\n"
    libraries = old_glibc() / "lib64"
    patch(path, cure(libraries, interpreter=str(libraries / "ld-linux-x86-64.so.2")))
    assert execute(path).stdout == "2.28\n"


@pytest.mark.parametrize("layout", LAYOUTS)
def test_ldconfig_2_17_reads_the_result(old_build, layout):
    path = subject(old_build, "library", "bfd", layout, "-Wl,-soname,libsubject.so.1")
    patch(path, cure(LONG_FOLDER))
    folder = old_build.folder / "lib"
    folder.mkdir()
    shutil.copy(path, folder / "libsubject.so.1.0")
    # With -n it makes the links in that folder, and writes no cache.
    result = execute(old_glibc("2.17") / "sbin/ldconfig", "-n", folder)
    assert result.stderr == ""
    assert (folder / "libsubject.so.1").is_symlink()


@pytest.mark.parametrize("has_header", [True, False])
def test_glibc_2_41_opens_a_library_once_its_stack_is_cleared(build, load, has_header):
    libraries = bed("glibc-2.41") / "usr/lib/x86_64-linux-gnu"
    new_load = Runner(load.host, libraries / "ld-linux-x86-64.so.2", "--library-path", libraries)
    path = Subject(path="$ORIGIN/deps", flags=("-Wl,-z,execstack",)).build(build)
    if not has_header:
        remove_stack_header(path)
    new_load.fails(path, "cannot enable executable stack")
    patch(path, ElfEdit(clear_executable_stack=True))
    new_load.works(path)


@pytest.fixture
def arm_build(tmp_path, build_cache):
    return Builder(tmp_path, build_cache, AARCH64)


@pytest.fixture
def arm_load(arm_build):
    qemu = ("qemu-aarch64-static", "-p", "65536", "-L", "/usr/aarch64-linux-gnu")
    return Runner(build_host(arm_build), *qemu)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("linker", LINKERS)
def test_aarch64_with_64k_pages_loads_the_result(arm_build, arm_load, linker, kind, layout):
    path = subject(arm_build, kind, linker, layout)
    arm_load.cures(path)
    interpreter = None if kind == "library" else "/lib/../lib/../lib/ld-linux-aarch64.so.1"

    caveats = patch(path, cure(*PAST_64K, interpreter=interpreter))

    arm_load.works(path)
    assert {segment.p_align for segment in segments(path)} == {64 << 10}
    assert warns_of_strip(caveats) == (layout == "no-sections")
    arm_load.is_honest_about_strip(path, caveats, ["aarch64-linux-gnu-strip", "llvm-strip-14"])


def test_the_emulated_loader_has_64k_pages(arm_build, arm_load):
    code = "int getpagesize(void); int main(void) { return getpagesize() >> 10; }"
    assert arm_load(arm_build.program("pages", code=code)).returncode == 64


def test_aarch64_keeps_its_branch_protection_note(arm_build):
    flags = {"cflags": ["-mbranch-protection=standard"], "flags": ["-z", "force-bti"]}
    path = arm_build.lib("libbti.so", defines=["f"], **flags)
    patch(path, cure(*PAST_64K))
    assert "AArch64 feature: BTI" in run("readelf", "--notes", path)
    assert len(segments(path, "PT_NOTE")) == len(segments(path, "PT_GNU_PROPERTY")) == 1
