"""Looks for other copies of a library, nearest to the install first."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

from torchdoctor.core.filesystem import is_inside
from torchdoctor.core.names import major, stem, without_hash
from torchdoctor.evidence.cmake import build_tree
from torchdoctor.evidence.modulefiles import available_modules
from torchdoctor.evidence.surroundings import Surroundings
from torchdoctor.installs.model import Session
from torchdoctor.installs.sessions import package_folders
from torchdoctor.loader.start import system_loader
from torchdoctor.node.modules import Module
from torchdoctor.node.sites import is_below_any

Source = Literal["twin", "install", "build", "module", "variable", "unloaded", "host"]
_BELOW_A_PREFIX = ("lib", "lib64", "targets/*/lib", "extras/CUPTI/lib64", "nvvm/lib64")
_PREFIX_VARIABLES = ("CUDA_HOME", "CUDA_PATH", "CUDA_ROOT", "ROCM_PATH", "CONDA_PREFIX")
_WHEEL_FOLDERS = ("nvidia/*/lib", "cusparselt/lib", "torch/lib", "../..")


@dataclass(frozen=True)
class Copy:
    path: str
    source: Source
    where: str  # such as "module cudacore/12.6.2"
    module: Module | None = None
    unfit: str | None = None  # why no search path should point at it


class CopyFinder:
    def __init__(self, around: Surroundings, session: Session) -> None:
        self._around = around
        self._session = session
        self._world = around.world
        self._view = around.world.view
        self._copies: dict[tuple[str, tuple[str, ...]], list[Copy]] = {}

    def copies(self, name: str, near: Sequence[str] = ()) -> list[Copy]:
        """Loadable files that could answer to `name`. `near` are folders that were searched."""
        key = name, tuple(near)
        if key not in self._copies:
            found: dict[object, Copy] = {}
            for copy in self._search(os.path.basename(name), near):
                if self._fits(copy.path):
                    found.setdefault(self._view.stat(copy.path).identity, copy)
            self._copies[key] = list(found.values())
        return self._copies[key]

    def other_majors(self, name: str, near: Sequence[str] = ()) -> list[str]:
        folders = dict.fromkeys([*near, *(folder for folder, *_ in self._folders)])
        paths = (p for folder in folders for p in self._view.glob(folder, f"{stem(name)}[-.]*"))
        by_major = {
            major(path): path for path in paths if stem(os.path.basename(path)) == stem(name)
        }
        return [path for number, path in by_major.items() if number not in ("", major(name))]

    def _search(self, name: str, near: Sequence[str]) -> Iterator[Copy]:
        yield from self._twins(name, near)
        for folder, source, where, module in self._folders:
            yield self._copy(f"{folder}/{name}", source, where, module)
        known = self._world.rules.library(name).modules or (stem(name).removeprefix("lib"),)
        module_path = self._world.env.get("MODULEPATH", "")
        for module in available_modules(self._view, known, module_path, self._around.sites):
            for folder in (*self._below(module.root), module.root):
                where = f"module {module.full_name}, which is not loaded"
                yield self._copy(f"{folder}/{name}", "unloaded", where, module)
        yield from self._on_the_host(name)

    def _twins(self, name: str, near: Sequence[str]) -> Iterator[Copy]:
        """The same library under a hashed or a longer name. One that is in use comes first."""
        users = {lookup.name: lookup.requester for _, lookup in self._session.lookups()}
        twins = []
        for folder in dict.fromkeys([*near, self._session.install.lib_folder]):
            for other in self._view.names(folder):
                if other != name and (without_hash(other) + ".").startswith(name + "."):
                    twins.append(os.path.join(self._view.absolute(folder), other))
        preferred = self._world.store.find(f"{self._session.install.lib_folder}/libtorch_cuda.so")
        favourites = preferred.linkage.needed if preferred else ()

        def rank(path: str) -> tuple[bool, bool]:
            return os.path.basename(path) not in favourites, os.path.basename(path) not in users

        for path in sorted(twins, key=rank):
            user = "libtorch_cuda.so" if not rank(path)[0] else None
            user = user or (None if rank(path)[1] else users[os.path.basename(path)].file_name)
            yield self._copy(path, "twin", f"which {user} already uses" if user else "its twin")

    @cached_property
    def _folders(self) -> list[tuple[str, Source, str, Module | None]]:
        install, view, env = self._session.install, self._view, self._world.env
        own = [install.lib_folder, f"{install.root}/lib", f"{install.root}/lib64"]
        if install.kind == "python-torch":
            for site in package_folders(install, self._session.host):
                # Some systems split one environment over lib and lib64.
                halves = {site.replace("/lib64/", "/lib/"), site.replace("/lib/", "/lib64/")}
                own += (f for s in [site, *sorted(halves)] for f in self._wheels(s))
        if install.package:
            own += view.glob(os.path.dirname(install.package), "cuda[0-9]*/lib")
        folders: list[tuple[str, Source, str, Module | None]]
        folders = [(folder, "install", "part of this install", None) for folder in own]
        tree = build_tree(view, install.main) if install.kind in ("libtorch", "plain") else None
        for prefix in tree.prefixes if tree else ():
            folders += ((f, "build", "which the build used", None) for f in self._below(prefix))
        for module in self._around.modules:
            where = f"module {module.full_name}, ${module.variable}"
            folders += ((f, "module", where, module) for f in self._below(module.root))
        for variable in _PREFIX_VARIABLES:
            below = self._below(env[variable]) if env.get(variable) else []
            folders += ((folder, "variable", f"${variable}", None) for folder in below)
        for variable in ("VIRTUAL_ENV", "CONDA_PREFIX"):
            sites = (
                view.glob(env[variable], "lib*/python3*/site-packages") if env.get(variable) else ()
            )
            where = f"a wheel in ${variable}"
            folders += ((f, "variable", where, None) for site in sites for f in self._wheels(site))
        for folder in filter(None, env.get("LIBRARY_PATH", "").split(":")):
            folders.append((folder, "variable", "$LIBRARY_PATH", None))
        return folders

    def _on_the_host(self, name: str) -> Iterator[Copy]:
        """Where the machine's own loader would look, which a prefix's loader never does."""
        process, system = self._session.process, self._world.system
        path = system_loader(system, {}, process.settings.build.machine) if process else None
        if process and path and not self._view.same(path, process.settings.build.path):
            build = system.build(path)
            cached = system.cache(build).lookup(
                name, process.settings.cpu, system.node.kernel_version
            )
            unfit = (
                f"the loader {process.settings.build.path} never searches this machine's folders"
            )
            for found in filter(None, [cached, *(f + name for f in build.default_folders)]):
                yield Copy(found, "host", "on this machine", unfit=unfit)
        for folder in self._view.glob("/usr/local", "cuda*/lib64"):
            yield self._copy(f"{folder}/{name}", "variable", "a CUDA toolkit on this machine")

    def _copy(self, path: str, source: Source, where: str, module: Module | None = None) -> Copy:
        if not self._view.find(path):
            return Copy(path, source, where)
        if source == "build" and (module := self._around.module_of(path)):
            where += f", from module {module.full_name}"
        path = self._view.absolute(path)
        return Copy(path, source, where, module, self._unfit(path))

    def _unfit(self, path: str) -> str | None:
        """A search path is written once, and must then hold on every node."""
        root, real = self._session.install.root, self._view.real(path)
        if "stubs" in real.split("/") or "stubs" in path.split("/"):
            return "it is a stub, for linking only"
        if is_inside(path, root):
            return None
        if self._world.rules.library(path).driver:
            return "the driver differs from node to node"
        sites = self._world.rules.sites.values()
        scratch = [self._world.env.get("SLURM_TMPDIR", "")]
        for pattern in filter(None, [*scratch, *(p for site in sites for p in site.node_local)]):
            if is_below_any(real, [pattern]) and not is_below_any(self._view.real(root), [pattern]):
                return "that folder exists on this node only"
        if is_below_any(real, (pattern for site in sites for pattern in site.cpu_specific)):
            return "that folder is for one kind of CPU"
        return None

    def _wheels(self, site: str) -> list[str]:
        return [folder for pattern in _WHEEL_FOLDERS for folder in self._view.glob(site, pattern)]

    def _below(self, prefix: str) -> list[str]:
        return [
            folder for pattern in _BELOW_A_PREFIX for folder in self._view.glob(prefix, pattern)
        ]

    def _fits(self, path: str) -> bool:
        elf, process = self._world.store.find(path), self._session.process
        return bool(elf and process and elf.machine == process.settings.build.machine)
