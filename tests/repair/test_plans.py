"""What a bare `fix` chooses, and when it declines."""

import pytest

from fixtures import founding, glibc, mutate
from fixtures.founding import CUDART, HASHED_CUDART
from tests.loader.lab import Lab
from tests.support import TORCHDOCTOR, UNPRIVILEGED, bed, needs_file_modes, snapshot
from torchdoctor import TorchDoctorError


@pytest.fixture
def torch(shell, build):
    shell.use_r()
    return founding.r_torch(build)


def test_twin_beats_a_module_and_a_second_run_changes_nothing(shell, build, torch):
    shell.env["EBROOTCUDACORE"] = founding.cuda_module(build)
    before = snapshot(torch)
    assert shell.load_error(torch / "lib/liblantern.so")
    assert shell.fix(torch).changed == [f"link {CUDART}"]
    assert shell.load_error(torch / "lib/liblantern.so") == ""
    after = snapshot(torch)
    assert shell.fix(torch).changed == [] and snapshot(torch) == after
    assert shell.cli("undo", torch).returncode == 0 and snapshot(torch) == before


def test_dry_run_shows_the_plan_and_its_outcome_and_writes_nothing(shell, torch):
    before = snapshot(torch)
    report = shell.fix(torch, dry_run=True)
    assert (report.changed, report["ok"], report["dry_run"]) == ([f"link {CUDART}"], True, True)
    assert snapshot(torch) == before


@pytest.mark.parametrize("flaw", ["architecture", "version", "symbol", "dependency"])
def test_unsuitable_candidate_is_passed_over_for_a_good_one(shell, build, flaw):
    torch = founding.r_torch(build, twin=False)
    options = {
        "version": {"defines": ["cudaGetDeviceCount@@OTHER"]},
        "symbol": {"versions": [CUDART]},
        "dependency": {"defines": [f"cudaGetDeviceCount@@{CUDART}"], "needs": ["libgone.so"]},
    }
    bad = build.lib(f"a/lib/{CUDART}", **options.get(flaw, {}))
    if flaw == "architecture":
        mutate.poke(bad, 18, b"\x15")
    shell.env["EBROOTA"] = bad.parents[1]
    report = shell.fix(torch, host=shell.host)
    assert (report.changed, report.problems) == ([], ["error missing-library"])
    assert ("tried" in report.text("missing-library")) == (flaw != "architecture")

    shell.env["EBROOTB"] = founding.cuda_module(build, "b")
    assert shell.fix(torch, host=shell.host).problems == []
    assert shell.load_error(torch / "lib/liblantern.so") == ""


def test_chain_over_two_modules_is_repaired_from_the_install(shell, build):
    top = build.lib("install/libtop.so", needs=["libfirst.so"], runpath="$ORIGIN")
    build.lib("one/lib/libfirst.so", needs=["libsecond.so"], runpath="$ORIGIN")
    build.lib("two/lib/libsecond.so")
    shell.env |= {"EBROOTONE": build.folder / "one", "EBROOTTWO": build.folder / "two"}
    assert shell.load_error(top)
    assert shell.fix(top.parent).changed == ["edit libtop.so"]
    assert shell.load_error(top) == ""


def test_entries_inside_an_install_are_relative_so_it_can_move(shell, build, torch):
    (torch / "lib64").mkdir()
    (torch / "lib" / HASHED_CUDART).rename(torch / "lib64" / HASHED_CUDART)
    (torch / "lib64" / CUDART).symlink_to(HASHED_CUDART)
    assert shell.fix(torch).problems == []
    moved = torch.rename(build.folder / "moved")
    assert shell.load_error(moved / "lib/liblantern.so") == ""


@pytest.mark.parametrize(
    ("entry", "rule"),
    [
        ("", "unsafe-search-path"),
        ("build/lib", "unsafe-search-path"),
        ("{folder}/open", "unsafe-search-path"),
        ("{folder}/cuda/stubs", "driver-stub"),
    ],
)
def test_bad_entry_is_removed(shell, build, entry, rule):
    entry = entry.format(folder=build.folder)
    intruder = build.file(build.folder / entry / "libx.so", "not the library" * 9)
    build.file("open/keep").parent.chmod(0o777)
    build.lib("lib/libx.so")
    top = build.lib("lib/libtop.so", needs=["libx.so"], runpath=f"{entry}:$ORIGIN")
    shell.cd(build.folder)
    assert "invalid ELF header" in shell.load_error(top)
    intruder.rename(build.folder / "aside")
    assert shell.scan(top).problems == [f"warning {rule}"]
    assert shell.fix(top).problems == []
    (build.folder / "aside").rename(intruder)
    assert shell.load_error(top) == ""


def test_entry_that_the_load_depends_on_is_not_removed(shell, build):
    build.lib("deps/libx.so")
    top = build.lib("lib/libtop.so", needs=["libx.so"], runpath="deps")
    shell.cd(build.folder)
    assert shell.fix(top).changed == [] and shell.load_error(top) == ""


def test_absent_interpreter_is_set(shell, build):
    app = build.program("app", flags=["-Wl,--dynamic-linker=/absent/ld.so"])
    with pytest.raises(FileNotFoundError):
        shell.run(app)
    assert shell.scan(app).problems == ["error foreign-interpreter"]
    assert shell.fix(app).problems == [] and shell.run(app).returncode == 0


def test_naming_one_file_never_edits_its_neighbours(shell, build):
    top = build.lib("lib/libtop.so", needs=["libmid.so"], runpath="$ORIGIN")
    build.lib("lib/libmid.so", needs=["libx.so"])
    shell.env["EBROOTX"] = build.lib("x/lib/libx.so").parents[1]
    assert shell.fix(top).changed == ["edit libtop.so"] and shell.load_error(top) == ""


def test_link_into_a_cache_is_replaced_and_the_cache_is_untouched(shell, build):
    cached = build.lib("cache/libtop.so", needs=["libx.so"])
    top, before = build.link("install/libtop.so", cached), cached.read_bytes()
    shell.env["EBROOTX"] = build.lib("x/lib/libx.so").parents[1]
    assert shell.fix(top.parent).problems == [] and shell.load_error(top) == ""
    assert cached.read_bytes() == before


def test_several_broken_installs_are_listed_and_left(shell, build, torch):
    env = founding.python_torch(build, cuda_needs=["libgone.so"])
    shell.env |= {"R_LIBS": torch.parent, "VIRTUAL_ENV": env.root}
    before = snapshot(torch)
    with pytest.raises(TorchDoctorError) as error:
        shell.fix()
    assert error.value.hints[:2] == (f"torchdoctor fix {torch}", f"torchdoctor fix {env.torch}")
    assert snapshot(torch) == before
    build.lib(env.torch / "lib/libgone.so")
    assert shell.fix().changed == [f"link {CUDART}"]


@pytest.mark.parametrize(
    ("r", "doubt"), [(None, "R was not found"), ("4.2.1", "built for R 4.5.0")]
)
def test_doubtful_host_writes_nothing(shell, build, r, doubt):
    torch = founding.r_torch(build)
    shell.env["PATH"] = "/absent"
    if r:
        shell.use_r(version=r)
    before = snapshot(torch)
    with pytest.raises(TorchDoctorError, match=doubt):
        shell.fix(torch)
    assert snapshot(torch) == before
    assert shell.fix(torch, force=True).problems == []


@needs_file_modes
@pytest.mark.parametrize("fault", ["twin", "module", "glibc"])
def test_read_only_install_gets_environment_lines_that_work(shell, build, fault):
    shell.use_r()
    torch = founding.r_torch(
        build, twin=fault != "module", healthy=fault == "glibc", lantern_needs=["librt.so.1"]
    )
    arguments = ["--add-path", founding.cuda_module(build) / "lib"] * (fault == "module")
    if fault == "glibc":
        founding.bundle_glibc(build, torch / "lib")
    (torch / "lib").chmod(0o555)
    before = snapshot(torch)
    result = shell.run(*UNPRIVILEGED, TORCHDOCTOR, "fix", torch, *arguments)
    assert result.returncode == 2 and "read-only" in result.stderr and snapshot(torch) == before
    (torch / "lib").chmod(0o755)
    lines = [line for line in result.stderr.splitlines() if line.strip().startswith("export")]
    load = f"R {torch}/lib/liblantern.so"
    assert shell.paste(load).returncode and not shell.paste(";".join([*lines, load])).returncode


def test_concurrent_runs_make_one_repair(shell, torch):
    line = f"for n in 1 2 3; do torchdoctor fix {torch} || echo failed & done; wait"
    result = shell.paste(line)
    assert (result.stdout.count("Made 1 change"), result.stdout.count("failed")) == (1, 0), (
        result.stderr
    )
    assert shell.load_error(torch / "lib/liblantern.so") == ""


@pytest.mark.real
def test_executable_stack_is_cleared_on_request_only(shell, tmp_path, build_cache):
    lab = Lab(tmp_path, build_cache, glibc.from_bed(bed("glibc-2.41")), isolated=True)
    top = lab.lib("lib/libtop.so", flags=["-z", "execstack"])
    assert lab.check(top).fails_with("cannot enable executable stack")
    options = {"host": lab / "bin/host", "sysroot": lab.root}
    report = shell.fix(top.parent, **options)
    assert (report.changed, report.problems) == ([], ["error executable-stack"])
    assert shell.paste(report.command("executable-stack")).returncode == 0
    assert lab.check(top).ok


def test_ignoring_a_rule_does_not_let_a_repair_break_the_load(shell, build):
    build.lib("deps/libx.so")
    top = build.lib("lib/libtop.so", needs=["libx.so"], runpath="deps")
    shell.cd(build.folder)
    assert shell.fix(top, ignore=["missing-library"]).changed == []
    assert shell.load_error(top) == ""


def test_error_of_one_file_does_not_hide_the_same_damage_to_another(shell, build):
    build.lib("deps/libx.so")
    working = build.lib("lib/libworking.so", needs=["libx.so"], runpath="deps")
    build.lib("lib/libbroken.so", needs=["libx.so"])
    shell.cd(build.folder)
    assert shell.fix(working.parent).changed == [] and shell.load_error(working) == ""


def test_a_bad_entry_is_removed_in_every_spelling(shell, build):
    build.file("lib/stubs/libx.so", "not the library" * 9)
    build.lib("lib/real/libx.so")
    spellings = f"$ORIGIN/stubs:${{ORIGIN}}/stubs/:{build.folder}/lib/stubs"
    top = build.lib("lib/libtop.so", needs=["libx.so"], runpath=f"{spellings}:$ORIGIN/real")
    assert "invalid ELF header" in shell.load_error(top)
    (top.parent / "stubs/libx.so").rename(build.folder / "aside")
    report = shell.fix(top)
    assert (report.changed, report.problems) == (["edit libtop.so"], [])
    (build.folder / "aside").rename(top.parent / "stubs/libx.so")
    assert shell.load_error(top) == ""
