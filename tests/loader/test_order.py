"""The order of loading, and when a loaded object is used again."""

import os

from fixtures.builder import NO_SONAME
from tests.loader.lab import opening


def test_start_up_queue_is_program_then_preloads(root_lab):
    lab = root_lab
    lab.lib("libneeded.so")
    first, second = lab.lib("libenv.so"), lab.lib("libfile.so")
    lab.file(lab.root / "etc/ld.so.preload", f"{second}\n")
    host = lab.host(needs=["libneeded.so"], rpath=lab.folder)
    result = lab.check(env={"LD_PRELOAD": first}, host=host)
    assert result.names == ["libenv.so", "libfile.so", "libneeded.so"]


def test_walk_is_breadth_first(lab):
    top = lab.lib("libtop.so", needs=["liba.so", "libb.so"], rpath="$ORIGIN")
    lab.lib("liba.so", needs=["libdeep.so"])
    lab.lib("libb.so")
    lab.lib("libdeep.so")
    assert lab.check(top).names == ["libtop.so", "liba.so", "libb.so", "libdeep.so"]


def test_dependencies_of_a_preload_follow_the_programs_own(lab):
    preload = lab.lib("libpre.so", needs=["libprechild.so"])
    lab.lib("libprechild.so")
    lab.lib("libdirect.so")
    host = lab.host(needs=["libdirect.so"], rpath=lab.folder)
    result = lab.check(env={"LD_PRELOAD": preload}, host=host)
    assert result.names == ["libpre.so", "libdirect.so", "libprechild.so"]


def test_soname_of_a_local_object_satisfies_a_request(lab):
    earlier = lab.lib("elsewhere/libother-name.so", soname="libx.so")
    lab.lib("libx.so")
    top = lab.lib("libtop.so", needs=["libx.so"], rpath="$ORIGIN")
    assert lab.check(earlier, top).names == ["libother-name.so", "libtop.so"]


def test_earlier_requested_name_satisfies_a_request(lab):
    lab.lib("a/libx.so", soname=NO_SONAME)
    first = lab.lib("a/libfirst.so", needs=["libx.so"], runpath="$ORIGIN")
    assert lab.check(first, lab.lib("b/libsecond.so", needs=["libx.so"])).ok


def test_base_name_does_not_satisfy_a_request(lab):
    nameless = lab.lib("a/libx.so", soname=NO_SONAME)
    assert lab.check(nameless, lab.lib("libtop.so", needs=["libx.so"])).fails_with("libx.so")


def test_soname_of_a_found_file_is_not_checked(lab):
    found = lab.lib("libx.so", soname="libunrelated.so.9")
    assert lab.check(lab.lib("libtop.so", needs=["libx.so"], rpath="$ORIGIN")).chose(found)


def test_same_inode_is_the_same_object_and_gains_the_name(lab):
    os.link(lab.lib("liba.so", soname=NO_SONAME), lab / "libb.so")
    top = lab.lib("libtop.so", needs=["liba.so", "libb.so"], runpath="$ORIGIN")
    later = lab.lib("far/liblater.so", needs=["libb.so"])
    assert lab.check(top, later).names == ["libtop.so", "liba.so", "liblater.so"]


def test_two_files_with_one_soname_both_load_by_path(lab):
    assert lab.check(lab.lib("a/libx.so"), lab.lib("b/libx.so")).names == ["libx.so"] * 2


def test_parent_is_the_first_requester(lab):
    top = lab.lib("libtop.so", needs=["libfirst.so", "libsecond.so"], runpath="$ORIGIN")
    lab.lib("libfirst.so", needs=["libshared.so"], rpath="$ORIGIN")
    lab.lib("libsecond.so", needs=["libshared.so"], rpath="$ORIGIN:$ORIGIN/private")
    lab.lib("libshared.so", needs=["libleaf.so"])
    lab.lib("private/libleaf.so")
    assert lab.check(top).fails_with("libleaf.so")


def test_first_failure_ends_the_load_though_a_later_requester_could_find_it(lab):
    top = lab.lib("libtop.so", needs=["libblind.so", "libsighted.so"], runpath="$ORIGIN")
    lab.lib("libblind.so", needs=["libx.so"])
    lab.lib("libsighted.so", needs=["libx.so"], runpath="$ORIGIN/private")
    lab.lib("private/libx.so")
    assert lab.check(top).fails_with("libx.so")


def test_failed_dlopen_unloads_what_it_added(lab):
    lab.lib("a/libx.so")
    broken = lab.lib("a/libbroken.so", needs=["libx.so", "libgone.so"], runpath="$ORIGIN")
    result = lab.check(broken, lab.lib("libuser.so", needs=["libx.so"]))
    assert (result.verdicts, result.names) == ([True, False, False], [])


def test_failure_at_start_up_exits_with_127(lab):
    assert lab.check(host=lab.host(needs=["libgone.so"])).fails_with("exit status 127")


def test_loader_is_already_loaded_under_its_soname(lab):
    name = os.path.basename(lab.glibc.loader)
    lab.file(name, "not the loader" * 9)
    assert lab.check(lab.lib("libtop.so", needs=[name], rpath="$ORIGIN")).ok


def test_cycles_load(lab):
    lab.lib("libb.so", needs=["liba.so"], calls=["a"], defines=["b"])
    top = lab.lib("liba.so", needs=["libb.so"], rpath="$ORIGIN", calls=["b"], defines=["a"])
    assert lab.check(opening(top)).names == ["liba.so", "libb.so"]


def test_every_independent_cause_is_found_in_one_pass(lab):
    names = ["libgone.so", "libtext.so", "libold.so", "libunbound.so"]
    top = lab.lib("libtop.so", needs=names, rpath="$ORIGIN", calls=["gone", "libold.so:f@V2"])
    lab.file("libtext.so", "text" * 40)
    lab.lib("libold.so", defines=["f@@V1"])
    lab.lib("libunbound.so", calls=["nowhere"])
    faults = [type(fault).__name__ for fault in lab.check(top).loads[1].faults]
    assert faults == ["NotFound", "BadFile", "MissingVersion", "UnboundSymbol"]
