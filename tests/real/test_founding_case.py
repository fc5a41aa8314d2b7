"""The founding case in real R, with real libtorch, libcudart and glibc."""

import os
import shutil

import pytest

from fixtures import glibc, real_installs
from fixtures.founding import CUDART
from tests.support import bed, snapshot

pytestmark = pytest.mark.real


@pytest.fixture(params=["debian", "conda", "site"])
def r(request, shell):
    """Debian's launcher puts the system's libraries on LD_LIBRARY_PATH, and conda's sets none.

    A site's own build adds only R's folder, which is what lets a bundled glibc in.
    """
    if request.param == "site":
        shell.env["R_LD_LIBRARY_PATH"] = "/usr/lib/R/lib"
    if request.param == "conda":
        shell.env["PATH"] = f"{bed('conda-r')}/bin:/usr/bin:/bin"
    return request.param


@pytest.fixture
def torch(shell, build, r):
    torch = real_installs.r_torch(build, bed("cpu-torch"), bed("cuda-12"))
    shell.env["R_LIBS"] = torch.parent
    return torch


def load_in_r(shell, torch):
    return shell.run("Rscript", "-e", real_installs.R_LOAD, torch / "lib/liblantern.so")


def cuda_runtimes(result):
    assert result.returncode == 0, result.stderr
    assert "12060" in result.stdout
    return {line.split()[-1] for line in result.stdout.splitlines() if "libcudart" in line}


def with_glibc(torch, renamed):
    real_installs.bundle_glibc(glibc.from_bed(bed("glibc-2.28")).files, torch / "lib")
    if renamed:
        (torch / "lib/librt.so.1").rename(torch / "lib/librt.so.1.bak")


def test_the_commands_as_typed(shell, torch, tmp_path):
    shell.env["EBROOTCUDACORE"] = real_installs.cuda_module(bed("cuda-12"), tmp_path / "cudacore")
    assert f"{CUDART}: cannot open shared object file" in load_in_r(shell, torch).stderr

    scan = shell.paste("torchdoctor scan $R_LIBS/torch/lib")
    assert (scan.returncode, scan.stdout.count("error[")) == (1, 1)
    assert f"error[missing-library]: liblantern.so needs {CUDART}" in scan.stdout

    assert shell.paste("torchdoctor fix --add-path $EBROOTCUDACORE/lib").returncode == 0
    assert len(cuda_runtimes(load_in_r(shell, torch))) == 2
    assert shell.scan(torch / "lib").problems == []


def test_bare_fix_leaves_one_cuda_runtime(shell, torch):
    assert load_in_r(shell, torch).returncode
    assert shell.paste("torchdoctor fix").returncode == 0
    real = load_in_r(shell, torch)
    assert len(cuda_runtimes(real)) == 1
    mapped = {line.split()[-1] for line in real.stdout.splitlines() if ".so" in line}
    modelled = {os.path.realpath(path) for path in shell.scan().mapped if ".so" in path}
    assert modelled <= mapped
    assert {path for path in mapped if str(torch) in path} <= modelled


@pytest.mark.parametrize(
    ("renamed", "rule"), [(False, "glibc-private-conflict"), (True, "glibc-relr-conflict")]
)
def test_bundled_glibc(shell, r, torch, renamed, rule):
    (torch / "lib" / CUDART).symlink_to(next(torch.glob("lib/libcudart-*")).name)
    with_glibc(torch, renamed)
    real = load_in_r(shell, torch)
    assert ("GLIBC_PRIVATE" in real.stderr) == bool(real.returncode)
    if renamed:
        ldd = shell.run("ldd", torch / "lib/liblantern.so")
        assert "GLIBC_ABI_DT_RELR" in ldd.stdout + ldd.stderr
    assert bool(real.returncode) == (r == "site")

    report = shell.scan(torch / "lib")
    assert report.finding(rule)["severity"] == ("error" if real.returncode else "warning")
    assert report["ok"] == (not real.returncode)
    assert all(" glibc-" in problem for problem in report.problems)

    assert shell.paste("torchdoctor fix").returncode == 0
    assert cuda_runtimes(load_in_r(shell, torch))
    assert shell.scan().problems == []


def test_relr_conflict_is_a_warning_for_a_host_that_has_all_of_glibc(shell, torch):
    (torch / "lib" / CUDART).symlink_to(next(torch.glob("lib/libcudart-*")).name)
    with_glibc(torch, renamed=True)
    shell.env["LD_PRELOAD"] = "libdl.so.2 libpthread.so.0"
    assert cuda_runtimes(load_in_r(shell, torch))
    report = shell.scan(torch / "lib")
    assert report.problems == ["warning glibc-relr-conflict"]
    assert "ldd" in report.text("glibc-relr-conflict")


@pytest.mark.parametrize("r", ["site"], indirect=True)
def test_both_failures_are_named_in_one_run_and_cured_in_one(shell, torch):
    with_glibc(torch, renamed=False)
    names = {
        path: content for path, content in snapshot(torch).items() if "torch_cpu" not in path.name
    }
    assert load_in_r(shell, torch).returncode
    assert sorted(shell.scan().problems) == [
        "error glibc-private-conflict",
        "error missing-library",
    ]
    assert shell.fix().problems == []
    assert len(cuda_runtimes(load_in_r(shell, torch))) == 1
    assert shell.cli("undo").returncode == 0
    assert names.items() <= snapshot(torch).items()
    assert len(snapshot(torch)) == len(names) + 1


def test_real_package_with_torch_home(shell, build):
    shell.env["PATH"] = f"{bed('conda-r')}/bin:/usr/bin:/bin"
    is_installed = ["Rscript", "-e", "cat(torch::torch_is_installed())"]
    shell.env["TORCH_LOAD"] = "0"
    assert shell.run(*is_installed).stdout == "FALSE"
    assert shell.scan().problems == ["error incomplete-install"]

    code = real_installs.lantern_interface(bed("conda-r") / "lib/R/library/torch")
    home = real_installs.r_torch(build, bed("cpu-torch"), bed("cuda-12"), "home", code)
    (home / "DESCRIPTION").unlink()
    shell.env["TORCH_HOME"] = home
    assert shell.run(*is_installed).stdout == "TRUE"
    del shell.env["TORCH_LOAD"]
    report = shell.fix()
    assert (report["installs"][0]["root"], report["installs"][0]["version"]) == (
        str(home),
        "0.13.0",
    )
    assert report.problems == ["warning symbol-clash"]  # conda's R has OpenBLAS.
    assert (
        shell.run("Rscript", "-e", "stopifnot(torch::torch_get_num_threads() > 0)").returncode == 0
    )
    assert {"torchpkg.so", "Rcpp.so", "ps.so"} <= set(map(os.path.basename, report.mapped))


def test_a_package_that_has_lost_its_description(shell, build):
    shell.env["PATH"] = f"{bed('conda-r')}/bin:/usr/bin:/bin"
    torch = real_installs.r_torch(build, bed("cpu-torch"), bed("cuda-12"))
    shutil.copytree(bed("conda-r") / "lib/R/library/torch/Meta", torch / "Meta")
    (torch / "DESCRIPTION").unlink()
    real = shell.run("Rscript", "-e", f"library(torch, lib.loc = '{torch.parent}')")
    assert "no package called" in real.stderr
    assert "error broken-package" in shell.scan(torch).problems
