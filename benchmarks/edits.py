"""A fresh copy of libtorch_cuda.so for each run of `fix` or patchelf."""

import os
import shutil
from pathlib import Path

from benchmarks.subjects import TORCHDOCTOR, Subjects
from benchmarks.timing import Command

_NAME = "libtorch_cuda.so"


class Edit:
    """The copy lies by itself, or in an environment whose other files are links to the real one."""

    def __init__(self, subjects: Subjects, folder: Path, *, is_installed: bool) -> None:
        self._environment, self._lib = subjects.environment, subjects.torch_lib
        self._folder = folder
        self._is_installed = is_installed
        below = self._lib.relative_to(self._environment) if is_installed else Path()
        self._copy = folder / below / _NAME
        self._inode = 0

    def fix(self) -> Command:
        words = [TORCHDOCTOR, "fix", self._copy, "--add-path", self._lib]
        # By itself, the library lacks its neighbours' symbols, and fix says so with status 1.
        return Command(words, statuses=(0,) if self._is_installed else (0, 1), prepare=self._renew)

    def patchelf(self) -> Command:
        script = 'patchelf --force-rpath --add-rpath "$1" "$2" && sync "$2"'
        return Command(["sh", "-c", script, "sh", self._lib, self._copy], prepare=self._renew)

    def finish(self) -> None:
        if self._copy.stat().st_ino == self._inode:
            raise SystemExit("bench: fix did not edit the file")
        shutil.rmtree(self._folder)

    def _renew(self) -> None:
        shutil.rmtree(self._folder, ignore_errors=True)
        self._copy.parent.mkdir(parents=True)
        shutil.copy(self._lib / _NAME, self._copy)
        if self._is_installed:
            self._link_the_rest()
        self._inode = self._copy.stat().st_ino
        os.sync()

    def _link_the_rest(self) -> None:
        (metadata,) = self._lib.parents[1].glob("torch-*.dist-info")
        shutil.copytree(metadata, self._folder / metadata.relative_to(self._environment))
        for below in self._copy.relative_to(self._folder).parents:
            for path in (self._environment / below).iterdir():
                link = self._folder / below / path.name
                if not link.exists():
                    link.symlink_to(os.readlink(path) if path.is_symlink() else path)
