"""A cluster like the Alliance's: a prefix glibc on /cvmfs, real R on it, and real Lmod."""

import json
import os
from pathlib import Path

import pytest

from fixtures import real_installs
from fixtures.builder import run
from tests.shell import Result
from tests.support import TORCHDOCTOR, bed

pytestmark = pytest.mark.real
STACK = "/cvmfs/soft.computecanada.ca"
PREFIX = f"{STACK}/gentoo/2023/x86-64-v3"
CORE = f"{STACK}/easybuild/software/2023/x86-64-v3/Core"
ENTER = Path(__file__).parents[2] / "fixtures/with_cvmfs.sh"
MODULES = {
    "gentoo/2023": f'setenv("EPREFIX", "{PREFIX}")\nsetenv("EBVERSIONGENTOO", "2023")',
    "r/4.2.3": f'prepend_path("PATH", "{CORE}/r/4.2.3/lib64/R/bin")',
    "cudacore/12.6.2": f'local root = "{CORE}/cudacore/12.6.2"\nsetenv("EBROOTCUDACORE", root)',
    "cuda/12.6": 'depends_on("cudacore/12.6.2")',
}


class Cluster:
    def __init__(self, shell, build):
        self.shell = shell
        self.tree = real_installs.share(bed("prefix-glibc") / "cvmfs", build.folder / "cvmfs")
        for name, text in MODULES.items():
            build.file(self.on_disk(f"{STACK}/modules/{name}.lua"), text + "\n")
        real_installs.cuda_module(bed("cuda-12"), self.on_disk(f"{CORE}/cudacore/12.6.2"))
        self._install_r(build, bed("conda-r"), f"{CORE}/r/4.2.3/lib64/R")
        self.torch = real_installs.r_torch(build, bed("cpu-torch"), bed("cuda-12"))
        shell.env |= {"R_LIBS": self.torch.parent, "MODULEPATH": f"{STACK}/modules"}
        shell.env |= {"R_LOAD": real_installs.R_LOAD, "HOME": build.folder}

    def _install_r(self, build, conda, home):
        """conda's R needs nothing of the machine but glibc, so it runs on the prefix's."""
        source, target = conda / "lib/R", self.on_disk(home)
        for name in ("etc", "lib", "library", "modules", "share"):
            build.link(target / name, source / name)
        script = (
            (source / "bin/R").read_text().replace(f"R_HOME_DIR={source}", f"R_HOME_DIR={home}")
        )
        build.file(target / "bin/R", script).chmod(0o755)
        program = build.file(target / "bin/exec/R", (source / "bin/exec/R").read_bytes())
        program.chmod(0o755)
        run("patchelf", "--set-interpreter", f"{PREFIX}/lib64/ld-linux-x86-64.so.2", program)
        run("patchelf", "--force-rpath", "--set-rpath", f"{source}/lib:{conda}/lib", program)

    def on_disk(self, path):
        return self.tree / path.removeprefix("/cvmfs/")

    def run(self, line):
        start = f'PATH="$PATH:{TORCHDOCTOR.parent}"; . /usr/share/lmod/lmod/init/bash'
        return self.shell.run(
            ENTER, self.tree, "bash", "-c", f"{start}; module load gentoo r; {line}"
        )

    def load(self):
        return self.run('R --no-echo -e "$R_LOAD" --args $R_LIBS/torch/lib/liblantern.so')

    def scan(self, first=":"):
        return Result(json.loads(self.run(f"{first}; torchdoctor scan --format json").stdout))

    def drop_twin(self, build):
        next(self.torch.glob("lib/libcudart-*")).unlink()
        build.lib(self.torch / "lib/libtorch_cuda.so")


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
