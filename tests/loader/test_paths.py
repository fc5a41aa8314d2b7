"""How path lists are split, and what their tokens mean."""

import os
import shutil

import pytest

from tests.loader.lab import opening


@pytest.fixture
def top(lab):
    return lab.lib("top/libtop.so", needs=["libx.so"])


def test_library_path_splits_on_colons_and_semicolons(lab, top):
    found = lab.lib("b/libx.so")
    assert lab.check(top, env={"LD_LIBRARY_PATH": f"/none:/nil;{lab / 'b'}"}).chose(found)


def test_rpath_does_not_split_on_semicolons(lab):
    lab.lib("b/libx.so")
    assert not lab.check(lab.lib("libtop.so", needs=["libx.so"], rpath=f"/none;{lab / 'b'}")).ok


def test_origin_may_hold_a_colon(lab):
    found = lab.lib("a:b/libx.so")
    assert lab.check(lab.lib("a:b/libtop.so", needs=["libx.so"], runpath="$ORIGIN")).chose(found)


@pytest.mark.parametrize(("value", "ok"), [(":", 1), ("/none:", 1), (":/none", 1), ("", 0)])
def test_empty_entry_is_the_working_folder(lab, top, value, ok):
    lab.lib("libx.so")
    assert lab.check(top, env={"LD_LIBRARY_PATH": value}).ok == ok
    assert lab.check(lab.lib("top/libown.so", needs=["libx.so"], rpath=value)).ok == ok


def test_trailing_slashes_collapse(lab, top):
    found = lab.lib("a/libx.so")
    assert lab.check(top, env={"LD_LIBRARY_PATH": lab / "a///"}).chose(found)


def test_relative_entry_starts_at_the_working_folder(lab, top):
    lab.lib("a/libx.so")
    assert lab.check(top, env={"LD_LIBRARY_PATH": "a"}).chose("a/libx.so")


@pytest.mark.parametrize("word", ["~", "$HOME"])
def test_home_is_not_expanded(lab, top, word):
    lab.lib("home/libx.so")
    env = {"LD_LIBRARY_PATH": word, "HOME": lab / "home"}
    assert not lab.check(top, env=env).ok
    lab.lib(f"{word}/libx.so")
    assert lab.check(top, env=env).chose(f"{word}/libx.so")


def test_library_path_is_read_once_at_start(lab, top):
    lab.lib("a/libx.so")
    assert not lab.check(f"putenv:LD_LIBRARY_PATH={lab / 'a'}", top).ok


@pytest.mark.parametrize("token", ["$ORIGIN", "${ORIGIN}"])
def test_tokens_work_in_needed_dlopen_and_preload_names(lab, token):
    lab.lib("bin/libpre.so")
    lab.lib("bin/sub/libx.so")
    lab.lib("bin/libtop.so", needs=[f"{token}/sub/libx.so"])
    result = lab.check(opening(f"{token}/libtop.so"), env={"LD_PRELOAD": f"{token}/libpre.so"})
    assert result.names == ["libpre.so", "libtop.so", "libx.so"]


@pytest.mark.parametrize(
    ("entry", "folder", "ok"),
    [("$ORIGIN.libs", "a.libs", True), ("${ORIGIN}x", "ax", True), ("$ORIGIN_x", "a_x", False)],
)
def test_unbraced_token_ends_at_a_non_identifier(lab, entry, folder, ok):
    lab.lib(f"{folder}/libx.so")
    assert lab.check(lab.lib("a/libtop.so", needs=["libx.so"], rpath=entry)).ok == ok


def test_origin_in_an_inherited_rpath_is_its_owners(lab):
    leaf = lab.lib("a/more/libleaf.so")
    lab.lib("a/sub/more/libleaf.so")
    lab.lib("a/sub/libmid.so", needs=["libleaf.so"])
    top = lab.lib("a/libtop.so", needs=["libmid.so"], rpath="$ORIGIN/sub:$ORIGIN/more")
    assert lab.check(top).chose(leaf)


def test_origin_in_library_path_is_the_programs(lab, top):
    lab.lib("top/libx.so")
    assert lab.check(top, env={"LD_LIBRARY_PATH": "$ORIGIN"}).fails_with("libx.so")
    found = lab.lib("bin/libx.so")
    assert lab.check(top, env={"LD_LIBRARY_PATH": "$ORIGIN"}).chose(found)


def test_origin_of_a_library_keeps_its_symlinks(lab):
    real = lab.lib("real/libtop.so", needs=["libx.so"], runpath="$ORIGIN")
    lab.lib("real/libx.so")
    assert lab.check(lab.link("view/libtop.so", real)).fails_with("libx.so")


def test_origin_of_a_relative_library_starts_at_the_working_folder(lab):
    lab.lib("a/libtop.so", needs=["libx.so"], runpath="$ORIGIN")
    lab.lib("a/libx.so")
    assert lab.check(opening("./a/libtop.so")).chose(lab / "./a/libx.so")


def test_origin_of_the_program_resolves_symlinks(lab):
    found = lab.lib("real/libx.so")
    host = lab.host("real/host", needs=["libx.so"], runpath="$ORIGIN")
    assert lab.check(host=lab.link("view/host", host)).chose(found)


def test_dot_dot_after_a_symlink_goes_to_the_parent_of_its_target(lab, top):
    lab.lib("deep/x/libx.so")
    lab.file("x/libx.so", "the file that tidying the path would pick" * 3)
    lab.file("deep/inner/keep")
    lab.link("link", "deep/inner")
    path = lab / "link/../x"
    assert lab.check(top, env={"LD_LIBRARY_PATH": path}).chose(f"{path}/libx.so")


@pytest.mark.parametrize("token", ["$LIB", "${PLATFORM}"])
def test_lib_and_platform_tokens(lab, top, token):
    machine = lab.glibc.machine
    for value in ("lib", "lib64", f"lib/{machine}-linux-gnu", machine, "haswell", "xeon_phi"):
        lab.lib(f"a/{value}/libx.so")
    assert lab.check(top, env={"LD_LIBRARY_PATH": lab / f"a/{token}"}).ok


@pytest.mark.skipif(os.getuid() != 0, reason="only root can make a setgid program for others")
def test_secure_mode_ignores_the_environment_and_the_programs_origin(native_lab):
    lab = native_lab
    preload, top = lab.lib("bin/libx.so"), lab.lib("libtop.so", needs=["libx.so"])
    own = lab.lib("a/libown.so", needs=["liby.so"], rpath="$ORIGIN")
    inner = lab.lib("b/libinner.so", needs=["libw.so"], rpath="/$ORIGIN")
    token = lab.lib("b/libtoken.so", needs=["$ORIGIN/libw.so"])
    lab.lib("a/liby.so")
    lab.lib("b/libw.so")
    host = lab.host(rpath="$ORIGIN")
    env = {"LD_LIBRARY_PATH": lab / "bin", "LD_PRELOAD": preload}
    assert lab.check(top, own, inner, token, env=env).ok
    shutil.chown(host, group=65534)
    host.chmod(0o2755)
    assert lab.check(top, own, inner, token, env=env).verdicts == [True, False, True, False, False]
