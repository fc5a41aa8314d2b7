"""Decides what may be run to ask about the GPUs, when none of the user's code is to be run.

Staff check other people's installs as root, and an install can bring a libcuda.so.1 of its own.
"""

import os
import re
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property

from torchdoctor.core.actions import entries_of
from torchdoctor.core.names import DRIVER, looks_like_library
from torchdoctor.core.paths import is_inside
from torchdoctor.fs.ownership import Ownership
from torchdoctor.installs.driver import FoundDriver, driver_files, find_driver, shell_process
from torchdoctor.installs.world import World
from torchdoctor.loader.process import Process, start_process

# Too many variables name code to list those: LD_AUDIT, GCONV_PATH, CUDA_INJECTION64_PATH...
_PASSED_ON = ("CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER")
_PASSED_ON_FROM_SHELL = ("CUDA_MPS_PIPE_DIRECTORY", "LANG", "LC_ALL")
_OPENED_BY_NVIDIA_SMI = ("libnvidia-ml.so.1", DRIVER)
_ONLY_BY_OPTION = "only --env points to it"


class Trust:
    """Gives its objection to running a file, or None. `shell_env` is untouched by --env."""

    def __init__(self, world: World, shell_env: Mapping[str, str]) -> None:
        self._world = world
        self._shell = World(world.system, shell_env, world.rules)
        self._ownership = Ownership(world.view)
        self._folders: dict[str, str | None] = {}
        self._given = {  # The paths that --env has added to any variable.
            entry
            for name, value in world.env.items()
            for entry in set(_entries(value)) - set(_entries(shell_env.get(name)))
        }

    def child_env(self, env: Mapping[str, str]) -> dict[str, str]:
        """Gives a child the job's choice of GPUs, and no way to reach anyone else's code."""
        own = self._shell.env
        kept = {name: env[name] for name in _PASSED_ON if name in env}
        kept |= {name: own[name] for name in _PASSED_ON_FROM_SHELL if name in own}
        # A module's Python, as torchdoctor's own may be, does not start without the shell's.
        wanted = [entry for entry in _library_path(env) if not self._is_given(entry)]
        folders = (
            entry
            for entry in dict.fromkeys([*wanted, *_library_path(own)])
            if entry.startswith("/") and "$" not in entry and not self._of_folder(entry)
        )
        return kept | {"PATH": os.defpath, "LD_LIBRARY_PATH": ":".join(folders)}

    def of_driver(self, found: FoundDriver, env: Mapping[str, str]) -> str | None:
        """Judges a driver library, with all that it would load under the job's variables."""
        if objection := self._ownership.of_path(found.path):
            return objection
        if any(map(self._is_given, found.route)) and not self._is_shells_driver(found.path):
            return _ONLY_BY_OPTION
        # It opens its companions as it needs them, so they are not among its dependencies.
        companions = [file.path for file in driver_files(self._world, found.path)]
        child_env = self.child_env(env)
        return (
            self._of_paths(companions)
            or self._of_process(sys.executable, child_env, [found.path], is_running=True)
            or self._of_what_is_left_out(found.path, env, child_env)
        )

    def of_nvidia_smi(self, path: str) -> str | None:
        """Judges a program, or a script and its interpreter, with all that it would load."""
        view = self._world.view
        if objection := self._ownership.of_path(path):
            return objection
        own_path = _entries(self._shell.env.get("PATH"))
        if not any(view.same(os.path.join(e, os.path.basename(path)), path) for e in own_path):
            return _ONLY_BY_OPTION
        script = re.match(r"#![ \t]*(\S+)", view.raw_text(path, 256))
        program, env = script[1] if script else path, self.child_env(self._world.env)
        return self._ownership.of_path(program) or self._of_process(
            program, env, _OPENED_BY_NVIDIA_SMI
        )

    @cached_property
    def _shell_process(self) -> Process | None:
        return shell_process(self._shell)

    def _is_given(self, entry: str) -> bool:
        return any(entry == e or (e.startswith("/") and is_inside(entry, e)) for e in self._given)

    def _is_shells_driver(self, path: str) -> bool:
        process = self._shell_process
        own = find_driver(self._shell, process, None) if process else None
        return own is not None and self._world.view.same(own.path, path)

    def _of_process(
        self, program: str, env: Mapping[str, str], opens: Sequence[str], is_running: bool = False
    ) -> str | None:
        """Judges the files that a process maps, and the folders in which they look for others.

        Of a program that `is_running` already, only what `opens` adds is new.
        """
        process = start_process(self._world.system, program, env, binds=False)
        if not isinstance(process, Process):
            return f"it is not known what {program} would load"
        added = [o for name in opens for o in process.dlopen(name, keep_failed=True).objects]
        objects = added if is_running else process.objects
        folders = (p.folder or "." for o in objects for p in process.search.own_places(o))
        return self._of_paths(o.path for o in objects) or next(
            filter(None, map(self._of_folder, folders)), None
        )

    def _of_what_is_left_out(
        self, driver: str, env: Mapping[str, str], child_env: Mapping[str, str]
    ) -> str | None:
        """Objects where the job's driver needs a folder that the child is not to be given."""
        if _library_path(env) == _library_path(child_env):
            return None
        process = start_process(self._world.system, sys.executable, child_env, binds=False)
        if not isinstance(process, Process):
            return None
        missed = [lookup.name for lookup in process.dlopen(driver).lookups if not lookup.found]
        for folder in _library_path(env):
            for path in (os.path.join(folder, name) for name in missed):
                if self._world.view.is_file(path):
                    return f"it needs {path}, and {self._of_folder(folder) or _ONLY_BY_OPTION}"
        return None

    def _of_folder(self, folder: str) -> str | None:
        """Judges a folder of a search path, from which any library could be asked for by name."""
        if folder not in self._folders:
            objection = self._ownership.of_path(folder)
            self._folders[folder] = objection or self._of_paths(self._candidates(folder))
        return self._folders[folder]

    def _candidates(self, folder: str) -> Iterator[str]:
        """Yields a folder's libraries, and those of the subfolders that the loader tries first."""
        view, process = self._world.view, self._shell_process
        for subfolder in process.settings.cpu.subfolders if process else [""]:
            below = os.path.join(folder, subfolder)
            yield below
            yield from (os.path.join(below, n) for n in view.names(below) if looks_like_library(n))

    def _of_paths(self, paths: Iterable[str]) -> str | None:
        return next(filter(None, map(self._ownership.of_path, paths)), None)


def _library_path(env: Mapping[str, str]) -> list[str]:
    return entries_of(env, "LD_LIBRARY_PATH")


def _entries(value: str | None) -> list[str]:
    """Splits a variable in each way that PATH, LD_LIBRARY_PATH or LD_PRELOAD is split."""
    if not value:
        return []
    return [*value.split(":"), *re.split("[:;]", value), *re.split("[: ]", value)]
