"""Failures and repairs on a cluster like the Alliance's."""

import os

import pytest

from fixtures.builder import run
from tests.prefix_cluster import PREFIX, STACK, Cluster

pytestmark = pytest.mark.real


@pytest.fixture
def cluster(shell, build):
    return Cluster(shell, build)


def test_founding_case_from_failure_to_fix(cluster):
    assert "libcudart.so.12: cannot open shared object file" in cluster.load().stderr
    report = cluster.scan("module load cuda/12.6")
    assert report.problems == ["error missing-library"]
    assert report["loads"][0]["loader"].startswith(PREFIX)
    assert "Alliance" in report["node"]["site"]
    assert "module cudacore/12.6.2" in report.text("missing-library")

    forgotten = cluster.run("torchdoctor fix --add-path $EBROOTCUDACORE/lib")
    assert forgotten.returncode == 2 and "module is not loaded" in forgotten.stderr
    fixed = cluster.run("module load cuda/12.6; torchdoctor fix --add-path $EBROOTCUDACORE/lib")
    assert fixed.returncode == 0, fixed.stderr

    real, report = cluster.load(), cluster.scan()
    assert real.returncode == 0 and f"{PREFIX}/lib64/libc.so.6" in real.stdout
    assert report.problems == []
    assert not [path for path in report.mapped if path.startswith(("/lib", "/usr"))]


def test_module_that_is_not_loaded_is_found_and_its_line_works(cluster, build):
    cluster.drop_twin(build)
    assert cluster.load().returncode
    remedies = cluster.scan().finding("missing-library")["remedies"]
    (line,) = (r["command"] for r in remedies if r["command"].startswith("module load"))
    assert line.startswith("module load cuda/12.6 && ")
    assert cluster.run(line).returncode == 0
    assert cluster.load().returncode == 0


def test_library_of_the_machine_is_missing_for_the_prefix(cluster):
    cluster.run("torchdoctor fix")
    run("patchelf", "--add-needed", "libselinux.so.1", cluster.torch / "lib/liblantern.so")
    assert cluster.shell.load_error("libselinux.so.1") == ""
    assert "libselinux.so.1: cannot open shared object file" in cluster.load().stderr
    report = cluster.scan()
    assert report.problems == ["error missing-library"]
    assert "never searches this machine's folders" in report.text("missing-library")
    assert not any(r["automatic"] for r in report.finding("missing-library")["remedies"])


@pytest.mark.parametrize("tool", ["patchelf", "torchdoctor"])
def test_install_patched_as_setrpaths_does_is_healthy(cluster, tool):
    lantern = "$R_LIBS/torch/lib/liblantern.so"
    lines = {
        "patchelf": f"patchelf --force-rpath --set-rpath $EBROOTCUDACORE/lib:'$ORIGIN' {lantern}",
        "torchdoctor": f"torchdoctor setrpaths --path {lantern} "
        "--add_path $EBROOTCUDACORE/lib --any_interpreter",
    }
    assert cluster.run(f"module load cuda/12.6; {lines[tool]}").returncode == 0
    assert cluster.load().returncode == 0
    assert cluster.scan().problems == []


def test_unmounted_repository_is_explained(cluster, build):
    cluster.drop_twin(build)
    assert cluster.run("torchdoctor fix").returncode == 0
    assert not os.path.exists(STACK)
    lantern = cluster.torch / "lib/liblantern.so"
    assert "libcudart.so.12" in cluster.shell.load_error(lantern)
    report = cluster.shell.scan(cluster.torch, host=cluster.shell.host)
    assert f"{STACK} is not mounted" in report.text("missing-library")


def test_program_of_the_machine_that_uses_the_prefix_gets_its_loader(cluster, build):
    build.lib(cluster.on_disk(f"{PREFIX}/usr/lib64/libsite.so"))
    app = build.program("app", needs=["libsite.so"])
    assert "libsite.so: cannot open" in cluster.run(str(app)).stderr
    fixed = cluster.run(f"torchdoctor fix {app}")
    assert fixed.returncode == 0, fixed.stdout
    assert cluster.run(str(app)).returncode == 0
