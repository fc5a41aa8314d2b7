"""Finding R torch, and loading it as R does."""

import os
import pwd

import pytest

from fixtures import founding
from fixtures.founding import CUDART
from torchdoctor import TorchDoctorError
from torchdoctor.installs.r.shell import evaluate

LDPATHS = """\
: ${JAVA_HOME=/opt/java}  # a comment
if test -n "/site/lib"; then
: ${R_LD_LIBRARY_PATH=${R_HOME}/lib:/site/lib}
else : ${R_LD_LIBRARY_PATH=${R_HOME}/lib}; fi
if [ "$(uname -s)" = "Darwin" ]; then
  return 0
elif test -z "${LD_LIBRARY_PATH}"; then
  LD_LIBRARY_PATH="${R_LD_LIBRARY_PATH}:$JAVA_HOME/lib"
else
  LD_LIBRARY_PATH="${R_LD_LIBRARY_PATH}${EXTRA:+:$EXTRA}:${LD_LIBRARY_PATH}"
fi
export LD_LIBRARY_PATH
"""


@pytest.fixture
def torch(shell, build):
    shell.use_r()
    return founding.r_torch(build, healthy=True)


def root(report):
    (install,) = report["installs"]
    return install["root"]


@pytest.mark.parametrize(
    "env",
    [
        {},
        {"LD_LIBRARY_PATH": "/a b"},
        {"LD_LIBRARY_PATH": "/a", "EXTRA": "/x", "R_LD_LIBRARY_PATH": ""},
    ],
)
@pytest.mark.parametrize("system", ["Darwin", "Linux"])
def test_ldpaths_is_followed_as_the_shell_runs_it(shell, build, env, system):
    script = build.file("ldpaths", LDPATHS.replace("Darwin", system))
    shell.env = env | {"R_HOME": "/r"}
    real = shell.run("sh", "-c", f'. {script}; printf %s "$LD_LIBRARY_PATH"').stdout
    variables, unknown = evaluate(script.read_text(), shell.env, "x86_64")
    assert (variables.get("LD_LIBRARY_PATH", ""), unknown) == (real, [])


def test_launcher_environment_decides_the_verdict(shell, build):
    torch, module = founding.r_torch(build), founding.cuda_module(build)
    home = shell.use_r(ldpaths=f'export LD_LIBRARY_PATH="{module}/lib"\nunused=$(date)\n')
    assert shell.run(home / "bin/R", torch / "lib/liblantern.so").returncode == 0
    for host in (None, home / "bin/R", "R"):
        report = shell.scan(torch, host=host)
        assert report["ok"] and report["loads"][0]["host"] == str(home / "bin/exec/R")
    assert "unused=$(date)" in report["skipped"][0]["reason"]
    assert not shell.scan(torch, host=shell.host)["ok"]


def test_rsession_is_a_host_with_rs_environment(shell, build, torch):
    home = build.folder / "R"
    build.lib(home / "lib/libR.so")
    rsession = founding.dlopen_program(build, "rstudio/rsession", needs=["libR.so"])
    report = shell.scan(torch, host=rsession)
    assert report.problems == [] and str(home / "lib/libR.so") in report.mapped


def test_every_natural_path_leads_to_the_install(shell, torch):
    for path in (
        torch.parent,
        torch,
        torch / "lib",
        torch / "lib/libc10.so",
        torch / "DESCRIPTION",
    ):
        report = shell.scan(path)
        assert root(report) == str(torch) and report["findings"] == []
    assert report["installs"][0] | {"root": ""} == {
        "kind": "r-torch",
        "root": "",
        "version": "0.16.3",
        "libtorch": "2.7.1",
        "cuda": "12.6",
        "rocm": None,
        "cxx11_abi": None,
    }


def test_working_folder_wins_over_the_environment(shell, build, torch):
    shell.env["R_LIBS"] = founding.r_torch(build, "other/torch").parent
    for folder in (torch.parent, torch, torch / "lib"):
        shell.cd(folder)
        assert root(shell.scan()) == str(torch)


def test_first_in_library_order_is_scanned_and_the_rest_are_notes(shell, build, torch):
    later = founding.r_torch(build, "home/R/4.5/torch")
    shell.env |= {"HOME": build.folder / "home", "R_LIBS_USER": "~/R/%v"}
    assert root(shell.scan()) == str(later)
    shell.env["R_LIBS"] = f"/absent:{torch.parent}"
    report = shell.scan()
    assert (root(report), report.notes, report["ok"]) == (str(torch), ["shadowed-install"], True)


def test_renviron_with_a_bom_and_crlf(shell, build, torch):
    build.file("home/.Renviron", f'\ufeffR_LIBS = "{torch.parent}"\r\n')
    shell.env["HOME"] = build.folder / "home"
    assert root(shell.scan()) == str(torch)


def test_renv_project(shell, build, torch):
    shell.env["R_LIBS"] = founding.r_torch(build, "other/torch").parent
    build.link("project/renv/library/linux-debian/R-4.5/x86_64-pc-linux-gnu/torch", torch)
    shell.cd(build.file("project/.Rprofile", 'source("renv/activate.R")\n').parent)
    assert root(shell.scan()) == str(torch)


def test_torch_home(shell, build, torch):
    home = founding.r_torch(build, "elsewhere")
    (home / "DESCRIPTION").unlink()
    shell.env |= {"R_LIBS": torch.parent, "TORCH_HOME": home}
    assert root(shell.scan()) == root(shell.scan(torch)) == str(home)
    assert shell.scan(torch / "lib").notes == ["shadowed-install"]
    shell.env["TORCH_HOME"] = build.folder / "model-cache"
    assert shell.scan().command("incomplete-install") == "unset TORCH_HOME"


def test_a_named_package_that_a_purge_has_left_as_folders(shell, torch):
    (torch / "Meta").mkdir()
    shell.run("find", torch, "-type", "f,l", "-delete")
    for path in (torch, torch.parent):
        report = shell.scan(path)
        assert (root(report), report.problems) == (str(torch), ["error incomplete-install"])
        assert "has lost its files" in report.text("incomplete-install")
        assert 'install.packages("torch"' in report.command("incomplete-install")


def test_old_layout_in_deps(shell, torch):
    (torch / "lib").rename(torch / "deps")
    report = shell.scan(torch)
    assert report.problems == [] and report["loads"][0]["target"].endswith("deps/liblantern.so")


@pytest.mark.parametrize("pattern", ["*", "liblantern.so", "lib[tc]*"])
def test_failed_download_is_one_finding(shell, build, torch, pattern):
    for path in torch.glob(f"lib/{pattern}"):
        path.unlink()
    shell.env["EBROOTCUDA"], shell.env["EBVERSIONCUDA"] = build.folder, "12.6"
    assert shell.load_error(torch / "lib/liblantern.so")
    report = shell.scan(torch)
    assert report.problems == ["error incomplete-install"]
    assert report.command("incomplete-install").startswith("module load cuda/12.6 && Rscript")


@pytest.mark.parametrize(
    ("version", "env", "ok"),
    [
        ("0.17.0", {}, True),
        ("0.17.0", {"TORCH_CUDATOOLKIT": "FALSE"}, False),
        ("0.17.0", {"CUDA": "12.6"}, False),
        ("0.16.3", {}, False),
    ],
)
def test_toolkit_package_is_preloaded_from_0_17(shell, build, version, env, ok):
    shell.use_r()
    torch = founding.r_torch(build, twin=False, version=version)
    runtime = founding.cuda_module(build, "library/cuda12.8") / "lib" / CUDART
    build.lib("library/cuda12.8/lib/libbroken.so", needs=["libgone.so"])
    build.file("library/cuda12.6/lib/keep")
    assert shell.load_error(torch / "lib/liblantern.so")
    assert shell.load_error(runtime, torch / "lib/liblantern.so") == ""
    shell.env |= env
    assert shell.scan(torch)["ok"] == ok


def test_compiled_code_of_imported_packages_is_checked(shell, build):
    shell.use_r()
    torch = founding.r_torch(build, healthy=True, imports="callr (>= 3),\n  absent")
    build.file("library/callr/DESCRIPTION", "Package: callr\nImports: ps\n")
    build.file("library/ps/DESCRIPTION", "Package: ps\n")
    code = build.lib("library/ps/libs/ps.so", needs=["libgone.so"])
    assert shell.load_error(code)
    report = shell.scan(torch)
    assert report.finding("missing-library")["object"] == str(code) and not report["ok"]
    assert "absent" in report["skipped"][0]["reason"]


def test_without_r_the_report_says_so(shell, build):
    shell.env["PATH"] = "/absent"
    report = shell.scan(founding.r_torch(build))
    assert report.problems == ["error missing-library"]
    assert "R was not found" in report.text("wrong-host")


@pytest.mark.parametrize("unset", [[], ["HOME"]])
def test_without_r_a_remedy_names_a_real_folder(shell, build, unset):
    torch = founding.r_torch(build, imports="cli")
    build.file(torch / "R/torch")
    build.file(torch / "NAMESPACE")
    build.file(torch / "Meta/features.rds")
    (torch / "lib/liblantern.so").unlink()
    shell.env |= {"PATH": "/absent", "HOME": build.folder / "home"}
    home = pwd.getpwuid(os.getuid()).pw_dir if unset else shell.env["HOME"]
    line = shell.scan(torch, unset=unset).command("incomplete-install")
    assert line.startswith(f"mkdir -p {home}/R/library && export R_LIBS={home}/R/library")


def test_paths_from_an_unset_or_listed_variable_name_the_install(shell, build, torch):
    with pytest.raises(TorchDoctorError) as error:
        shell.scan(f"{torch.parent}:/usr/lib/R/site-library/torch/lib")
    assert "list of folders" in error.value.hints[0]
    assert error.value.hints[1] == f"Did you mean: torchdoctor scan {torch}"
    shell.env["R_LIBS_USER"] = torch.parent
    with pytest.raises(TorchDoctorError) as error:
        shell.scan("/torch/lib")
    assert "R_LIBS is not set" in error.value.hints[0] and str(torch) in error.value.hints[1]


def test_unset_r_libs_points_to_the_customary_library(shell, build):
    shell.env |= {"HOME": build.folder / "home", "PATH": "/absent"}
    with pytest.raises(TorchDoctorError) as error:
        shell.fix("/torch/lib")
    assert "find.package" in error.value.hints[1]
    torch = founding.r_torch(build, "home/.local/R/4.5.0/torch")
    with pytest.raises(TorchDoctorError) as error:
        shell.fix("/torch/lib")
    assert error.value.hints[1] == f"Did you mean: torchdoctor fix {torch}"


def test_library_listed_twice_keeps_its_first_place(shell, build, torch):
    other = founding.r_torch(build, "other/torch")
    alias = build.link("alias", torch.parent)
    shell.env["R_LIBS"] = f"{torch.parent}:{other.parent}:{alias}"
    assert root(shell.scan()) == str(torch)


def test_library_declared_for_another_system_is_not_missed(shell, build):
    shell.use_r()
    torch = founding.r_torch(build, healthy=True, imports="ps")
    build.file("library/ps/DESCRIPTION", "Package: ps\n")
    build.file(
        "library/ps/NAMESPACE", 'if (windows) useDynLib(pswin)\nuseDynLib("ps", .reg = TRUE)'
    )
    code = build.lib("library/ps/libs/ps.so")
    report = shell.scan(torch)
    assert report.problems == [] and str(code) in report.mapped
