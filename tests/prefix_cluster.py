"""A cluster like the Alliance's: a prefix glibc on /cvmfs, real R on it, and real Lmod."""

import json
from pathlib import Path

from fixtures import real_installs
from fixtures.builder import run
from tests.shell import Result
from tests.support import TORCHDOCTOR, bed

STACK = "/cvmfs/soft.computecanada.ca"
PREFIX = f"{STACK}/gentoo/2023/x86-64-v3"
CORE = f"{STACK}/easybuild/software/2023/x86-64-v3/Core"
ENTER = Path(__file__).parents[1] / "fixtures/with_cvmfs.sh"
MODULES = {
    "gentoo/2023": f'setenv("EPREFIX", "{PREFIX}")\nsetenv("EBVERSIONGENTOO", "2023")',
    "r/4.2.3": f'prepend_path("PATH", "{CORE}/r/4.2.3/lib64/R/bin")\nsetenv("EBVERSIONR", "4.2.3")',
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
        for name in ("etc", "lib", "modules", "share"):
            build.link(target / name, source / name)
        for package in set((source / "library").iterdir()) - {source / "library/torch"}:
            build.link(target / "library" / package.name, package)
        script = (
            (source / "bin/R").read_text().replace(f"R_HOME_DIR={source}", f"R_HOME_DIR={home}")
        )
        build.file(target / "bin/R", script).chmod(0o755)
        script = f'#!/bin/sh\nRHOME={home} exec {source}/bin/Rscript "$@"\n'
        build.file(target / "bin/Rscript", script).chmod(0o755)
        program = build.file(target / "bin/exec/R", (source / "bin/exec/R").read_bytes())
        program.chmod(0o755)
        run("patchelf", "--set-interpreter", f"{PREFIX}/lib64/ld-linux-x86-64.so.2", program)
        run("patchelf", "--force-rpath", "--set-rpath", f"{source}/lib:{conda}/lib", program)

    def install_real_package(self, build, folder):
        """torch as CRAN has it, with a stand-in liblantern that it can start."""
        package = bed("conda-r") / "lib/R/library/torch"
        code = real_installs.lantern_interface(package)
        real_installs.r_torch(build, bed("cpu-torch"), bed("cuda-12"), folder, code)
        (folder / "DESCRIPTION").unlink()
        for entry in package.iterdir():
            real_installs.share(entry, folder / entry.name)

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
