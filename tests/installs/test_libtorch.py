"""LibTorch trees and the programs built against them."""

import pytest

from fixtures import founding


@pytest.fixture
def tree(build):
    tree = founding.r_torch(build, "libtorch")
    for name in ("DESCRIPTION", "lib/liblantern.so"):
        (tree / name).unlink()
    return tree


def test_tree_from_any_path_in_it(shell, build, tree):
    for path in (
        tree,
        tree / "lib",
        tree / "lib/libc10.so",
        build.file(tree / "include/a.h").parent,
        tree.parent,
    ):
        (install,) = shell.scan(path)["installs"]
        assert (install["kind"], install["root"], install["version"]) == (
            "libtorch",
            str(tree),
            "2.7.1",
        )


def test_other_files_of_a_shared_prefix_are_not_libtorch(shell, build):
    build.lib("prefix/lib/libtorch.so")
    assert shell.scan(build.lib("prefix/lib/libother.so"))["installs"][0]["kind"] == "plain"


def test_program_built_under_modules_and_run_without_them(shell, build, tree):
    compiler = build.folder / "apps/software/GCCcore/13.3.0"
    build.lib(compiler / "lib64/libgfortran.so.99")
    app = build.program(
        "build/app", needs=["libtorch.so", "libgfortran.so.99"], runpath=tree / "lib"
    )
    build.file("build/CMakeCache.txt", f"CMAKE_CXX_COMPILER:FILEPATH={compiler}/bin/g++\n")
    shell.env["LD_LIBRARY_PATH"] = compiler / "lib64"
    assert shell.run(app).returncode == 0 and shell.scan(app).problems == []

    shell.env = {}
    assert "libgfortran.so.99" in shell.run(app).stderr
    text = shell.scan(app).text("missing-library")
    assert "module load GCCcore/13.3.0" in text and f"-DCMAKE_BUILD_RPATH={compiler}/lib64" in text
    assert shell.fix(app).changed == ["edit app"]
    assert shell.run(app).returncode == 0


def test_dropped_gpu_backend(shell, build, tree):
    app = build.program("app", needs=["libtorch_cpu.so"], runpath=tree / "lib")
    shell.env["LD_DEBUG"] = "files"
    assert "libtorch_cuda" not in shell.run(app).stderr
    report = shell.scan(app)
    assert report.problems == ["warning unlinked-backend"]
    assert "--no-as-needed" in report.command("unlinked-backend")
