"""The check of needed versions against defined ones."""

import copy
import struct
from dataclasses import replace

import pytest

from fixtures import mutate
from tests.loader.lab import opening

DT_VERNEED, DT_NEEDED, DT_RELR = 0x6FFFFFFE, 1, 36
POINTERS = "static int a, b; int *table[] = {&a, &b}; int check(void) { return *table[0]; }"
ON_LOAD = "__attribute__((constructor)) static void begin(void) { *table[1] = 1; }"


def user(lab, **options):
    options = {"calls": ["libx.so:f@V2"], "rpath": "$ORIGIN/a:$ORIGIN/b"} | options
    return lab.lib("libtop.so", needs=["libx.so"], **options)


def first_needed_version(path):
    """Where its record is. These tables lie in the first segment, where address is offset."""
    return mutate.dynamic_entry(path, DT_VERNEED)[1] + 16


def test_versions_match_by_name_with_no_ordering(lab):
    lab.lib("a/libx.so", defines=["f@@V3"])
    assert lab.check(user(lab)).fails_with("version `V2' not found")


def test_versions_match_by_hash_too(lab):
    lab.lib("a/libx.so", defines=["f@@V2"])
    top = user(lab)
    assert lab.check(top).ok
    assert not lab.check(mutate.poke(top, first_needed_version(top), b"\x07")).ok


def test_miss_is_fatal_when_lazy_or_weak_and_the_search_does_not_resume(lab):
    lab.lib("a/libx.so", defines=["f@@V1"])
    lab.lib("b/libx.so", defines=["f@@V2"])
    assert lab.check(opening(user(lab), "l")).fails_with("V2")
    assert lab.check(user(lab, calls=[], weak=["libx.so:f@V2"])).fails_with("V2")


def test_weak_version_may_be_missing_but_its_symbols_are_still_sought(lab):
    lab.lib("a/libx.so", defines=["f@@V1"])
    top = user(lab)
    mutate.poke(top, first_needed_version(top) + 4, struct.pack("<H", 2))
    assert lab.check(opening(top, "l")).ok
    assert lab.check(top).fails_with(" f")


def test_provider_that_defines_no_versions_passes(lab):
    lab.lib("a/libx.so", defines=["f"], needs=["liby.so"], calls=["liby.so:g@V1"])
    lab.lib("a/liby.so", defines=["g@@V1"])
    assert lab.check(user(lab)).ok


def test_provider_with_no_version_table_at_all_aborts_most_loaders(lab):
    lab.lib("a/libx.so", defines=["f"])
    aborts = (2, 17) < lab.glibc.release < (2, 41)
    assert lab.check(user(lab)).fails_with("Inconsistency detected") == aborts


def test_version_file_that_names_nothing_loaded_kills_the_process(lab):
    lab.lib("a/ibx.so", defines=["f@@V2"])
    top = mutate.retag(user(lab), DT_NEEDED, DT_NEEDED, skip=1)
    assert lab.check(top).fails_with("exit status")


def packed(lab, **options):
    build, flags = lab, ["-z", "pack-relative-relocs"]
    if lab.glibc.is_emulated:  # GNU ld learnt it later for aarch64
        build = copy.copy(lab)
        build.toolchain = replace(lab.toolchain, ld="ld.lld-14")
        flags = ["--pack-dyn-relocs=relr"]
    path = build.lib("libpacked.so", code=POINTERS + ON_LOAD, flags=flags, **options)
    try:
        mutate.dynamic_entry(path, DT_RELR)
    except StopIteration:
        pytest.skip("this linker cannot pack relocations")
    return path


def test_packed_relocations_need_2_36_and_crash_an_older_loader(lab):
    assert lab.check(packed(lab)).ok == (lab.glibc.release >= (2, 36))


def test_packed_relocations_without_their_version_are_refused(lab):
    top = packed(lab, needs=["libc.so.6", "libx.so"], calls=["libx.so:f@V1"])
    lab.lib("libx.so", defines=["f@@V1"])
    result = lab.check(top, env={"LD_LIBRARY_PATH": lab.folder})
    assert result.fails_with("DT_RELR without" if lab.glibc.release >= (2, 36) else "status -11")


@pytest.mark.parametrize("name", ["DT_RELR", "GNU2_TLS", "DT_X86_64_PLT"])
def test_abi_versions_are_read_from_libc(lab, name):
    version = f"GLIBC_ABI_{name}"
    top = lab.lib("libtop.so", needs=["libc.so.6"], weak=[f"libc.so.6:marker@{version}"])
    is_defined = version.encode() in (lab.glibc.files / "libc.so.6").read_bytes()
    assert lab.check(top).ok == is_defined
