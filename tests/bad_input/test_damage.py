"""One damaged field at a time, with the real loader's verdict."""

import struct

import pytest

from fixtures import founding, mutate
from tests.bad_input import user
from torchdoctor.elf import constants as c

DT_DEBUG = 21


def without(tag):
    return lambda path: mutate.retag(path, tag, DT_DEBUG)


def adding(tag, amount):
    return lambda path: mutate.retag(path, tag, tag, skip=amount)


def at_start_of(tag, data):
    return lambda path: mutate.poke(path, mutate.dynamic_entry(path, tag)[1], data)


def in_header(p_type, offset, value):
    def spoil(path):
        at, _ = list(mutate.segments(path, p_type))[-1]
        mutate.poke(path, at + offset, struct.pack("<Q", value))

    return spoil


CASES = {
    "no DT_RELASZ": (without(c.DT_RELASZ), False),
    "no DT_RELAENT": (without(c.DT_RELAENT), False),
    "no DT_JMPREL": (without(c.DT_JMPREL), False),
    "relocations elsewhere": (adding(c.DT_RELA, 1 << 40), False),
    "endless relocations": (adding(c.DT_PLTRELSZ, 24 << 30), False),
    "needed versions": (at_start_of(c.DT_VERNEED, b"\2"), False),
    "defined versions": (at_start_of(c.DT_VERDEF, b"\2"), False),
    "segment larger than memory": (in_header(c.PT_LOAD, 40, 1 << 60), False),
    "dynamic segment too long": (in_header(c.PT_DYNAMIC, 32, 1 << 40), True),
    "dynamic segment too short": (in_header(c.PT_DYNAMIC, 32, 16), True),
}


@pytest.mark.parametrize(("spoil", "loads"), CASES.values(), ids=CASES)
def test_the_verdict_is_the_loaders(shell, build, spoil, loads):
    build.lib("libbase.so", defines=["base@@B1"], variables=["data"])
    uses = {"needs": ["libbase.so"], "calls": ["libbase.so:base@B1"], "reads": ["data"]}
    spoil(build.lib("libx.so", defines=["f@@V1"], rpath="$ORIGIN", **uses))
    top = build.lib("libtop.so", needs=["libx.so"], calls=["libx.so:f@V1"], rpath="$ORIGIN")
    assert (shell.load_error(top) == "") == loads
    assert shell.scan(top, host=shell.host).problems == ["error invalid-object"] * (not loads)


def test_why_passes_over_relocations_that_it_cannot_read(shell, build):
    library = build.lib("libx.so", defines=["f"], reads=["data"])
    top = build.lib("libtop.so", needs=["libx.so"], calls=["f"], rpath="$ORIGIN")
    adding(c.DT_RELA, 1 << 40)(library)
    assert "f is used by" in user.run(shell, "why", "f", top).stdout


@pytest.mark.parametrize("damaged", ["program", "loader"])
def test_a_program_or_loader_whose_names_are_out_of_reach(shell, build, damaged):
    loader = build.folder / founding.borrow_glibc(build)[1:]
    program = build.program("program", flags=["-no-pie"])
    if damaged == "program":
        adding(c.DT_NEEDED, 1 << 40)(program)
    else:
        adding(c.DT_SONAME, 1 << 40)(loader)
    report = shell.scan(program, sysroot=build.folder)
    assert "outside every segment" in str(report["findings"]) and not report["ok"]
