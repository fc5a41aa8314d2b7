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


# The layouts below are reduced from those on which the random test once disagreed.


def test_filter_opened_later_moves_an_older_filtee_in_the_list(lab):
    older, filtee = lab.lib("libfilter.so", flags=["--auxiliary", "libx.so"]), lab.lib("a/libx.so")
    top = lab.lib("libtop.so", needs=["libfilter.so"], rpath="$ORIGIN")
    assert lab.check(older, filtee, top).names == ["libx.so", "libfilter.so", "libtop.so"]


def test_missing_auxiliary_is_sought_again_on_each_walk(lab):
    first = lab.lib("libfilter.so", flags=["--auxiliary", "libx.so"], rpath="$ORIGIN/a")
    lab.lib("b/libx.so")
    second = lab.lib("b/libtop.so", needs=["libx.so", "libfilter.so"], rpath="$ORIGIN")
    assert "libx.so" in lab.check(first, second).names


def test_move_outlives_a_failed_load_only_if_it_came_first(lab):
    filtee = lab.lib("libx.so")
    lab.lib("libfilter.so", flags=["--filter", "libx.so"])
    lab.lib("liblate.so", needs=["libgone.so"])
    for needs in (["libgone.so", "libfilter.so"], ["libfilter.so", "liblate.so"]):
        top = lab.lib("libtop.so", needs=needs, rpath="$ORIGIN")
        names = lab.check(filtee, lab.lib("libother.so"), top).names
        assert (names[0] == "libx.so") == (needs[0] == "libgone.so")


def test_moved_filtee_changes_which_soname_answers_first(lab):
    old = lab.lib("a/libx.so", defines=["f@@V1"])
    lab.lib("libfiltee.so", soname="libx.so", defines=["f@@V2"])
    early = lab.lib("libfilter.so", flags=["--auxiliary", "libfiltee.so"])
    user = lab.lib("libuser.so", needs=["libx.so"], calls=["libx.so:f@V1"])
    top = lab.lib("libtop.so", needs=["libfiltee.so", "libfilter.so"], rpath="$ORIGIN")
    reorder = lab.lib("libreorder.so", needs=["libfilter.so"])
    assert lab.check(early, old, top, reorder, user).fails_with("version `V1' not found")


def test_cycle_of_filters_crashes_the_loader(lab):
    lab.lib("liba.so", flags=["--filter", "libb.so"])
    lab.lib("libb.so", flags=["--filter", "liba.so"])
    assert lab.check(lab.lib("libtop.so", needs=["liba.so"], rpath="$ORIGIN")).fails_with(
        "status -11"
    )


def test_filtee_of_the_dlopen_target_is_not_relocated_by_old_loaders(lab):
    lab.lib("libfiltee.so", reads=["nowhere"])
    top = lab.lib("libtop.so", flags=["--filter", "libfiltee.so"], rpath="$ORIGIN")
    assert lab.check(top).ok == (lab.glibc.release < (2, 28))
