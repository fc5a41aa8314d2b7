"""Preloads and filters: libraries that are put ahead of others."""

import pytest

from tests.loader.lab import address_of


def test_variable_splits_on_spaces_and_colons_and_searches_from_the_program(lab):
    names = ["liba.so", "libb.so", "libd.so"]
    for name in names:
        lab.lib(f"own/{name}")
    host = lab.host(runpath=lab / "own")
    assert lab.check(env={"LD_PRELOAD": "liba.so  libb.so:libd.so:"}, host=host).names == names


def test_file_splits_on_whitespace_and_has_comments(root_lab):
    lab = root_lab
    a, b, d, hidden = (lab.lib(f"lib{name}.so") for name in ("a", "b", "d", "hidden"))
    lab.file(lab.root / "etc/ld.so.preload", f"{a}\t{b} # {hidden}\n:{d}")
    assert lab.check().names == ["liba.so", "libb.so", "libd.so"]


def test_missing_or_invalid_preload_is_only_a_warning(lab):
    text = lab.file("libtext.so", "text" * 40)
    result = lab.check(env={"LD_PRELOAD": f"libgone.so {text}"})
    assert result.ok and result.errors.count("cannot be preloaded") == 2
    assert len(result.loads[0].faults) == 2


def test_missing_dependency_of_a_preload_stops_the_program(lab):
    preload = lab.lib("libpre.so", needs=["libgone.so"])
    assert lab.check(env={"LD_PRELOAD": preload}).fails_with("libgone.so")


def test_preload_is_global_and_answers_to_its_soname(lab):
    preload = lab.lib("far/libpre.so", soname="libx.so", defines=["f"])
    tops = lab.lib("libneeds.so", needs=["libx.so"]), lab.lib("libcalls.so", calls=["f"])
    assert lab.check(*tops, env={"LD_PRELOAD": preload}).ok


@pytest.mark.parametrize("option", ["--filter", "--auxiliary"])
def test_filtee_is_placed_before_its_filter_and_wins(lab, option):
    filtee = lab.lib("libfiltee.so", variables=["v"], needs=["libleaf.so"])
    lab.lib("libleaf.so")
    lab.lib("libfilter.so", variables=["v"], flags=[option, "libfiltee.so"])
    lab.lib("liblast.so", needs=["libother.so"])
    lab.lib("libother.so")
    needs = ["libfilter.so", "liblast.so"]
    top = lab.lib("libtop.so", needs=needs, rpath="$ORIGIN", code=address_of("v"))
    result = lab.check(top, "where", symbol="v")
    assert result.names[1:3] == ["libfiltee.so", "libfilter.so"]
    assert result.where == [str(filtee)]


@pytest.mark.parametrize(("option", "ok"), [("--filter", False), ("--auxiliary", True)])
def test_missing_filtee_is_fatal_and_missing_auxiliary_is_not(lab, option, ok):
    lab.lib("libfilter.so", flags=[option, "libgone.so"])
    assert lab.check(lab.lib("libtop.so", needs=["libfilter.so"], rpath="$ORIGIN")).ok == ok
