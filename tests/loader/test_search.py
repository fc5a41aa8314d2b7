"""Which lists of folders are searched, and in what order."""

import os

from tests.loader.lab import OPEN_FROM, opening

NODEFLIB = ["-z", "nodefaultlib"]


def test_order_is_rpaths_then_library_path_then_cache_then_defaults(root_lab):
    lab = root_lab
    folders = ["own", "parent", "program", "variable", "cached"]
    copies = [lab.lib(f"{folder}/libx.so") for folder in folders]
    lab.ldconfig(lab / "cached")
    default = f"{lab.glibc.system_folder}/libx.so"
    lab.lib(lab.on_disk(default))
    lab.lib("libmid.so", needs=["libx.so"], rpath=lab / "own")
    top = lab.lib("libtop.so", needs=["libmid.so"], rpath=f"{lab.folder}:{lab / 'parent'}")
    lab.host(rpath=lab / "program")
    for copy in copies:
        assert lab.check(top, env={"LD_LIBRARY_PATH": lab / "variable"}).chose(copy)
        copy.unlink()
    assert lab.check(top).chose(default)


def test_runpath_comes_after_library_path_and_before_the_cache(root_lab):
    lab = root_lab
    copies = [lab.lib(f"{folder}/libx.so") for folder in ("variable", "own", "cached")]
    lab.ldconfig(lab / "cached")
    top = lab.lib("libtop.so", needs=["libx.so"], runpath=lab / "own")
    for copy in copies:
        assert lab.check(top, env={"LD_LIBRARY_PATH": lab / "variable"}).chose(copy)
        copy.unlink()


def test_runpath_is_not_inherited(lab):
    lab.lib("libleaf.so")
    lab.lib("libmid.so", needs=["libleaf.so"])
    top = lab.lib("libtop.so", needs=["libmid.so"], runpath="$ORIGIN")
    assert lab.check(top, host=lab.host(runpath=lab.folder)).fails_with("libleaf.so")


def test_even_an_empty_runpath_turns_off_every_rpath(lab):
    lab.lib("libx.so")
    top = lab.lib("libtop.so", needs=["libx.so"], runpath="")
    assert lab.check(top, host=lab.host(rpath=lab.folder)).fails_with("libx.so")


def test_object_with_both_tags_has_no_rpath_to_hand_down(lab):
    lab.lib("old/libleaf.so")
    lab.lib("libmid.so", needs=["libleaf.so"])
    top = lab.lib("libtop.so", needs=["libmid.so"], rpath=lab / "old", runpath="$ORIGIN")
    assert lab.check(top).fails_with("libleaf.so")


def test_an_ancestors_runpath_does_not_stop_the_climb(lab):
    leaf = lab.lib("high/libleaf.so")
    lab.lib("liblow.so", needs=["libleaf.so"])
    lab.lib("libmid.so", needs=["liblow.so"], runpath="$ORIGIN")
    top = lab.lib("libtop.so", needs=["libmid.so"], rpath="$ORIGIN:$ORIGIN/high")
    assert lab.check(top).chose(leaf)


def test_dlopen_of_a_bare_name_searches_from_the_caller(lab):
    plugin = lab.lib("plugins/libplugin.so")
    caller = lab.lib("libcaller.so", runpath="$ORIGIN/plugins", code=OPEN_FROM)
    result = lab.check(caller, opening("libplugin.so"), opening("libplugin.so", "c"))
    assert (result.verdicts[2:], result.objects[-1]) == ([False, True], str(plugin))


def test_dlopened_object_inherits_from_the_program_and_not_the_caller(lab):
    lab.lib("plugins/libplugin.so", needs=["libleaf.so"])
    lab.lib("plugins/libleaf.so")
    caller = lab.lib("libcaller.so", rpath="$ORIGIN/plugins", code=OPEN_FROM)
    steps = caller, opening("libplugin.so", "c")
    assert lab.check(*steps).fails_with("libleaf.so")
    assert lab.check(*steps, host=lab.host(rpath=lab / "plugins")).ok


def test_name_with_a_slash_is_not_searched_for(lab):
    lab.lib("here/sub/libx.so")
    top = lab.lib("libtop.so", needs=["sub/libx.so"], rpath=lab / "here")
    assert lab.check(top).fails_with("sub/libx.so")
    assert lab.check(top, cwd=lab / "here").chose("sub/libx.so")


def test_nodeflib_drops_default_folders_and_cache_answers_below_them(root_lab):
    lab = root_lab
    below = f"{lab.glibc.system_folder}/sub"
    lab.lib(lab.on_disk(f"{lab.glibc.system_folder}/libdefault.so"))
    lab.lib(lab.on_disk(f"{below}/libbelow.so"))
    lab.lib("cached/libcached.so", needs=["libdefault.so"])
    lab.ldconfig(below, lab / "cached")
    names = ["libdefault.so", "libbelow.so", "libcached.so"]
    tops = [lab.lib(f"top-{name}", needs=[name], flags=NODEFLIB) for name in names]
    assert lab.check(*tops).verdicts == [True, False, False, True]


def test_folder_once_found_missing_stays_missing(lab):
    lab.lib("staged/libx.so")
    top = lab.lib("libtop.so", needs=["libx.so"], rpath=lab / "late")
    result = lab.check(top, f"rename:{lab / 'staged'}:{lab / 'late'}", top)
    assert result.verdicts == [True, False, False]
    assert os.path.exists(lab / "late/libx.so")


def test_ld_so_conf_is_not_read(root_lab):
    lab = root_lab
    lab.lib("listed/libx.so")
    lab.file(lab.root / "etc/ld.so.conf", lab / "listed\n")
    assert lab.check(lab.lib("libtop.so", needs=["libx.so"])).fails_with("libx.so")


def test_folder_that_has_been_missed_many_times_still_gives_what_it_has(lab):
    names = [lab.lib(f"second/lib{number}.so").name for number in range(6)]
    wanted = lab.lib("first/libwanted.so")
    lab.lib("second/libwanted.so")
    lab.lib("first/LIBCASE.SO")
    lab.link("first/libdangling.so", "nowhere")
    names += [lab.lib(f"second/{name}").name for name in ("libcase.so", "libdangling.so")]
    top = lab.lib("libtop.so", needs=[*names, wanted.name])
    assert lab.check(top, env={"LD_LIBRARY_PATH": f"{lab / 'first'}:{lab / 'second'}"}).chose(
        wanted
    )
