"""The commands that are measured on a real CUDA build of PyTorch."""

import sys
from functools import cached_property
from pathlib import Path

from benchmarks.timing import Command
from fixtures import gpu
from fixtures.builder import Builder

TORCHDOCTOR = Path(sys.executable).with_name("torchdoctor")


class Subjects:
    """Writes only below `scratch`."""

    def __init__(self, environment: Path, scratch: Path) -> None:
        self.environment = environment
        self._scratch = scratch
        self.torch_lib = next(environment.glob("lib/python3*/site-packages/torch/lib"))

    @cached_property
    def all_libraries(self) -> list[Path]:
        found = (path for name in ("*.so", "*.so.*") for path in self.environment.rglob(name))
        return sorted(path for path in found if path.is_file() and not path.is_symlink())

    def scan(self, path: Path) -> Command:
        return Command([TORCHDOCTOR, "scan", path])

    def preflight(self) -> Command:
        return Command([TORCHDOCTOR, "preflight", self.environment])

    def preflight_with_gpu(self) -> Command:
        """A stand-in driver answers at once, so this adds the checks but not a real cuInit."""
        driver = gpu.driver(Builder(self._scratch, self._scratch), [gpu.A100])
        words = [TORCHDOCTOR, "preflight", self.environment, "--gpus", "1"]
        return Command(words, {"LD_LIBRARY_PATH": str(driver)})

    def ldd_of_torch_lib(self) -> Command:
        return Command(["ldd", "-r", *sorted(self.torch_lib.glob("*.so*"))])

    def ldd_of_all(self) -> Command:
        return Command(["ldd", "-r", *self.all_libraries])

    def import_torch(self) -> Command:
        # The peer gets its bytecode too, without a write to the environment.
        env = {"PYTHONPYCACHEPREFIX": str(self._scratch / "bytecode")}
        return Command([self.environment / "bin/python", "-c", "import torch"], env)
