"""Real installs give no error and no warning, and the model maps what the process does."""

import os
import re

import pytest

from fixtures.builder import run
from fixtures.real_installs import site_packages
from tests.support import bed

pytestmark = pytest.mark.real
MAPS = "print(open('/proc/self/maps').read())"
OURS = re.compile(r"/(torch\w*|torchvision\.libs|nvidia)/.*\.so|/lib(torch|c10|shm)[^/]*$")
PROGRAM = """
#include <ATen/ops/ones.h>
#include <fstream>
#include <iostream>
int main() {
    std::cout << at::ones({3}).numel() << "\\n" << std::ifstream("/proc/self/maps").rdbuf();
}
"""
CMAKE = """
cmake_minimum_required(VERSION 3.18)
project(app CXX)
find_package(Torch REQUIRED)
add_executable(app app.cpp)
set_property(TARGET app PROPERTY CXX_STANDARD 20)
target_link_libraries(app ${TORCH_LIBRARIES})
"""


def assert_same_libraries(report, real):
    assert real.returncode == 0, real.stderr
    assert report.problems == []
    mapped = {line.split()[-1] for line in real.stdout.splitlines() if OURS.search(line)}
    modelled = {path for path in map(os.path.realpath, report.mapped) if OURS.search(path)}
    assert modelled == mapped and len(mapped) >= 3


@pytest.mark.parametrize(
    ("name", "below", "modules", "version", "cuda", "cxx11"),
    [
        ("cuda-torch", "", "torch, torchvision", "2.14.1+cu130", "13.0", True),
        ("cpu-torch", "", "torch", "2.13.0", None, True),
        ("old-torch", "", "torch", "2.4.1+cu121", "12.1", False),
        ("conda-torch", "", "torch", "2.", None, True),
        ("uv-torch", "hardlink", "torch", "2.13.0", None, True),
        ("uv-torch", "symlink", "torch", "2.13.0", None, True),
    ],
)
def test_python_environment(shell, name, below, modules, version, cuda, cxx11):
    environment = bed(name) / below
    real = shell.run(environment / "bin/python", "-B", "-c", f"import {modules}; {MAPS}")
    report = shell.scan(environment)
    assert_same_libraries(report, real)
    (install,) = report["installs"]
    assert install["root"] == str(site_packages(environment) / "torch")
    assert install["version"].startswith(version) and install["cxx11_abi"] == cxx11
    assert cuda is None or install["cuda"] == cuda
    assert report["skipped"] == []


def test_cuda_torch_lib_has_every_symbol_bound(shell):
    report = shell.scan(site_packages(bed("cuda-torch")) / "torch/lib")
    assert (report.problems, report["skipped"]) == ([], [])
    assert report["loads"][0]["symbols_checked"] > 10000


def test_global_import_mode(shell):
    shell.env["TORCH_USE_RTLD_GLOBAL"] = "1"
    real = shell.run(bed("cuda-torch") / "bin/python", "-B", "-c", f"import torchvision; {MAPS}")
    assert_same_libraries(shell.scan(bed("cuda-torch")), real)


def test_cmake_program_with_and_without_its_module(shell, build, tmp_path):
    tree = site_packages(bed("cpu-torch")) / "torch"
    build.file("app.cpp", PROGRAM)
    build.file("CMakeLists.txt", CMAKE)
    run("cmake", "-S", tmp_path, "-B", tmp_path / "build", f"-DCMAKE_PREFIX_PATH={tree}")
    run("cmake", "--build", tmp_path / "build")
    shell.cd(tmp_path)
    report = shell.scan("build/app")
    assert_same_libraries(report, shell.run("build/app"))
    assert report["installs"][0]["kind"] == "libtorch"

    # Where modules set LD_LIBRARY_PATH, builds often go without an RPATH.
    run("patchelf", "--remove-rpath", "build/app")
    assert "cannot open shared object file" in shell.run("build/app").stderr
    assert set(shell.scan("build/app").problems) == {"error missing-library"}
    fixed = shell.fix("build/app")
    assert fixed.changed == ["edit app"]
    assert f"-DCMAKE_BUILD_RPATH={tree}/lib" in fixed["follow_ups"][0]["command"]
    assert_same_libraries(fixed, shell.run("build/app"))


def test_cmake_is_not_asked_to_drop_the_empty_entry_that_it_pads_with(shell, build, tmp_path):
    tree = site_packages(bed("cpu-torch")) / "torch"
    build.file("app.cpp", PROGRAM)
    build.file("CMakeLists.txt", f"{CMAKE}\ninstall(TARGETS app)\n")
    settings = (f"-DCMAKE_PREFIX_PATH={tree}", f"-DCMAKE_BUILD_RPATH={tree}/lib")
    run("cmake", "-S", tmp_path, "-B", tmp_path / "build", *settings)
    run("cmake", "--build", tmp_path / "build")
    report = shell.scan(tmp_path / "build/app")
    assert report.problems == ["warning unsafe-search-path"]
    assert "CMAKE_BUILD_RPATH" not in report.text("unsafe-search-path")
    assert shell.fix(tmp_path / "build/app").problems == []
