"""Sparse files whose tables claim gigabytes, and small ones that multiply their own content."""

import struct

import pytest

from fixtures import founding, mutate
from tests.bad_input import user
from tests.bad_input.forgery import GIGABYTE, Forgery
from torchdoctor.core import limits
from torchdoctor.elf import constants as c


def symbols(file):
    file.set_symbols([], count=20_000_000)


def buckets(file):
    file.add_entries([(c.DT_GNU_HASH, 2 << 20)])
    mutate.poke(file.path, 2 << 20, struct.pack("<4I", 100_000_000, 1, 1, 0))


def endless_chain(file):
    file.add_entries([(c.DT_GNU_HASH, 2 << 20)])
    mutate.poke(file.path, 2 << 20, struct.pack("<4IQI", 1, 1, 1, 0, 0, 1))


def overlapping_names(file):
    file.set_symbols(file.add_overlapping_names(60_000, longest=60_000))


def relocations(file):
    file.set_tag(c.DT_JMPREL, file.add(b""))
    file.set_tag(c.DT_PLTRELSZ, 480_000_000)


def needed_libraries(file):
    file.add_needed(file.add_numbered_names(200_000))


def long_needed_names(file):
    file.add_needed(file.add_overlapping_names(1000, longest=900_000))


def search_folders(file):
    names = file.add_numbered_names(900)
    folders = file.add_string(b":".join(b"/%d" % number for number in range(9000)))
    file.add_entries([(c.DT_RUNPATH, folders), *((c.DT_NEEDED, name) for name in names)])


def versions(file):
    names = file.add_overlapping_names(30_000, longest=60_000)
    file.add_version_needs(names[0], names)


@pytest.fixture
def forged(build):
    build.lib("libtop.so", needs=["libx.so", "libgone.so"], rpath="$ORIGIN")
    return Forgery(build.lib("libx.so", calls=["absent"], flags=["--hash-style=sysv"]))


@pytest.mark.parametrize(
    "forge",
    [
        *(symbols, buckets, endless_chain, overlapping_names, relocations, versions),
        *(needed_libraries, long_needed_names),
        pytest.param(search_folders, marks=pytest.mark.real),
    ],
)
def test_a_table_past_its_limit_is_refused_and_the_scan_goes_on(shell, build, forged, forge):
    forge(forged)
    forged.finish()
    report = user.scan(shell, build.folder / "libtop.so")
    assert report.finding("invalid-object")["subject"] == "libx.so"
    assert "libgone.so" in [finding["subject"] for finding in report["findings"]]


@pytest.mark.real
def test_more_unbound_symbols_than_are_listed(shell, build, forged):
    forged.set_called_symbols(forged.add_numbered_names(250_000))
    forged.finish()
    assert user.scan(shell, forged.path).problems == ["error undefined-symbol"]


@pytest.mark.real
def test_forty_thousand_relative_folders(shell, forged):
    folders = forged.add_string(b":".join(b"%d" % number for number in range(40_000)))
    forged.add_entries([(c.DT_RUNPATH, folders), (c.DT_NEEDED, forged.add_string(b"libgone.so"))])
    forged.finish()
    problems = user.scan(shell, forged.path).problems
    assert problems == ["error missing-library", "warning unsafe-search-path"]


@pytest.mark.real
def test_four_thousand_missing_libraries(shell, forged):
    forged.add_needed(forged.add_numbered_names(4000))
    forged.finish()
    assert user.scan(shell, forged.path).problems == ["error missing-library"] * 4000


def test_a_name_half_a_gigabyte_into_the_strings(shell, build):
    forged = Forgery(build.lib("libx.so", defines=["f", "unused"], flags=["--hash-style=sysv"]))
    top = build.lib("libtop.so", needs=["libx.so"], calls=["f"], rpath="$ORIGIN")
    data = forged.path.read_bytes()
    name = struct.pack("<I", data.index(b"unused") - forged.tag(c.DT_STRTAB))
    mutate.poke(forged.path, data.index(name, forged.tag(c.DT_SYMTAB)), struct.pack("<I", 1 << 29))
    forged.finish()
    assert shell.load_error(top) == "" and user.scan(shell, top, "--host", shell.host)["ok"]


def test_a_scan_with_no_room_to_keep_tables_says_the_same(shell, build, monkeypatch):
    env = founding.python_torch(build, cuda_calls=["absent"])
    roomy = shell.scan(env.root)
    assert roomy.problems == ["error undefined-symbol"]
    for name, value in {"KEPT_SYMBOLS": 0, "KEPT_STRING_BYTES": 0, "OPEN_FILES": 1}.items():
        monkeypatch.setattr(limits, name, value)
    assert shell.scan(env.root) == roomy


def test_a_size_that_the_loader_never_reads_does_no_harm(shell, build):
    forged = Forgery(build.lib("libx.so", defines=["f"]))
    top = build.lib("libtop.so", needs=["libx.so"], calls=["f"], rpath="$ORIGIN")
    forged.set_tag(c.DT_STRSZ, 500_000_000)
    forged.finish()
    assert shell.load_error(top) == "" and user.scan(shell, top, "--host", shell.host)["ok"]


def test_a_loader_and_a_cache_of_a_gigabyte(shell, build):
    loader = founding.borrow_glibc(build)
    program = build.program("program", needs=["libgone.so"])
    header = struct.pack("<20sII", b"glibc-ld.so.cache1.1", 2_000_000, 0).ljust(48, b"\0")
    entries = b"".join(struct.pack("<iIIIQ", 0x303, n, n, 0, 0) for n in range(200_000))
    mutate.cut(build.file("etc/ld.so.cache", header + entries), GIGABYTE)
    arguments = (program, "--sysroot", build.folder)
    assert user.scan(shell, *arguments).problems == ["error missing-library"]
    Forgery(build.folder / loader[1:]).finish()
    assert user.scan(shell, *arguments).problems == ["error foreign-interpreter"]
