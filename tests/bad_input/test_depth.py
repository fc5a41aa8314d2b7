"""Cycles, and chains 1,000 deep."""

import os

import pytest

from tests.bad_input import user

DEPTH = 1000


def chain(build, last_needs, rpath="$ORIGIN"):
    """lib0000.so needs lib0001.so, and so on."""
    first = build.lib("lib/lib0000.so", needs=["lib0001.so"], rpath=rpath)
    for number in range(1, DEPTH):
        needed = b"lib%04d" % (number + 1 if number + 1 < DEPTH else last_needs)
        data = first.read_bytes().replace(b"lib0000", b"library").replace(b"lib0001", needed)
        build.file(f"lib/lib{number:04}.so", data.replace(b"library", b"lib%04d" % number))
    return first


def test_a_cycle_of_a_thousand_libraries(shell, build):
    first = chain(build, last_needs=0)
    assert shell.load_error(first) == ""
    report = user.scan(shell, first, "--host", shell.host)
    assert report["ok"] and report.mapped[-DEPTH:] == sorted(map(str, first.parent.iterdir()))
    assert user.run(shell, "tree", first).stdout.count("=>") == DEPTH - 1


def test_a_chain_of_a_thousand_libraries_with_its_end_missing(shell, build):
    first = chain(build, last_needs=9999)
    assert "lib9999.so" in shell.load_error(first)
    assert user.scan(shell, first).finding("missing-library")["subject"] == "lib9999.so"
    assert user.run(shell, "why", "lib9999.so", first).returncode == 1


@pytest.mark.parametrize("length", [40, 41, DEPTH])
def test_a_chain_of_symlinks(shell, build, length):
    top = build.lib("libtop.so", needs=["link0"], rpath="$ORIGIN")
    build.lib(f"link{length}")
    for number in range(length):
        build.link(f"link{number}", f"link{number + 1}")
    assert shell.scan(top, host=shell.host)["ok"] == (not shell.load_error(top)) == (length <= 40)


@pytest.fixture
def deep(shell, build):
    """Made and removed step by step: Python's own functions for trees would recurse too far."""
    path = str(build.folder)
    for _ in range(DEPTH):
        os.mkdir(path := f"{path}/d")
    yield path
    shell.run("rm", "-rf", build.folder / "d")


def test_a_thousand_folders_deep(shell, build, deep):
    top = build.lib("libtop.so", needs=["libx.so"], rpath="$ORIGIN:$ORIGIN/" + "absent/" * 250)
    top = top.rename(f"{deep}/libtop.so")
    shell.cd(deep)
    assert shell.load_error(top) and user.scan(shell, ".").problems == ["error missing-library"]
    build.lib("libx.so").rename(f"{deep}/libx.so")
    assert not shell.load_error(top) and user.scan(shell, top)["ok"]


@pytest.mark.parametrize(
    "folder", ["/a" * DEPTH, "/a" * 30_000, "/" + "a" * 300, "/." * 2100], ids=len
)
def test_a_search_folder_that_is_deep_or_too_long(shell, build, folder):
    top, spare = build.lib("libtop.so", needs=["libx.so"]), build.lib("lib/libx.so")
    for path in (f"{folder}{spare.parent}", f"{folder}:{spare.parent}"):
        shell.env["LD_LIBRARY_PATH"] = path
        assert user.scan(shell, top, "--host", shell.host)["ok"] == (not shell.load_error(top))


def test_a_pattern_that_goes_round_in_symlinks(shell, build):
    for name in "abcdefgh":
        build.link(f"maze/{name}", ".")
    shell.use_r()
    shell.env["R_LIBS"] = f"{build.folder}/maze{'/*' * 30}/none:{build.folder}/maze{'/.' * DEPTH}/*"
    assert "no torch install was found" in user.run(shell, "scan").stderr


@pytest.mark.real
def test_a_chain_in_which_each_library_tries_the_folders_of_all_before_it(shell, build):
    first = chain(build, last_needs=0, rpath="$ORIGIN/absent")
    shell.env["LD_LIBRARY_PATH"] = first.parent
    assert shell.load_error(first) == "" and user.scan(shell, first)["ok"]


@pytest.mark.real
def test_a_folder_in_which_each_file_loads_a_thousand_others(shell, build):
    first = chain(build, last_needs=0)
    result = user.run(shell, "scan", first.parent)
    assert (result.returncode, result.stdout) == (2, "") and "Name fewer files" in result.stderr
