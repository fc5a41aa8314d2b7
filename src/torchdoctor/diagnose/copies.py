"""Looks for other copies of a library, nearest to the install first."""

import os
import re
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Literal, NamedTuple

from torchdoctor.core.names import is_torch_library, major, names_stubs, stem, without_hash
from torchdoctor.core.paths import is_inside
from torchdoctor.core.values import frozen
from torchdoctor.core.versions import numbers
from torchdoctor.diagnose.cmake import build_tree
from torchdoctor.elf.constants import STB_WEAK
from torchdoctor.elf.image import ElfError
from torchdoctor.fs.view import FileView
from torchdoctor.installs.build_info import torch_release
from torchdoctor.installs.model import Simulation
from torchdoctor.installs.python.interpreter import site_folders
from torchdoctor.installs.world import World
from torchdoctor.loader.binding import definition
from torchdoctor.loader.process import Process, system_loader
from torchdoctor.machine.modules import Module, available_modules
from torchdoctor.machine.sites import is_below_any
from torchdoctor.packages.wheels import wheel_folders

_CopySource = Literal[
    "twin", "install", "build", "module", "variable", "unloaded", "driver", "host"
]
_BELOW_A_PREFIX = ("lib", "lib64", "targets/*/lib", "extras/CUPTI/lib64", "nvvm/lib64")
_PREFIX_VARIABLES = ("CUDA_HOME", "CUDA_PATH", "CUDA_ROOT", "ROCM_PATH", "CONDA_PREFIX")
# A name in the namespace c10, at or torch, or the virtual table or type of a class there.
_OF_TORCH = re.compile(rb"_Z(T[VIS])?NK?(3c10|2at|5torch)")


class _Folder(NamedTuple):
    path: str
    source: _CopySource
    where: str
    module: Module | None = None


@frozen
class LibraryCopy:
    """A copy is a file that could stand in for a library, with a note of where it was found."""

    path: str
    source: _CopySource
    where: str  # A phrase such as "module cudacore/12.6.2".
    module: Module | None = None
    unfit: str | None = None  # The reason why no search path should point at it.
    is_wrong: bool = False  # That reason holds on this node too, and for a variable.


class CopyFinder:
    """The finder looks for copies of libraries for one process, and remembers its answers."""

    def __init__(self, simulation: Simulation) -> None:
        self._simulation = simulation
        self._world = simulation.world
        self._view = simulation.world.view
        self._copies: dict[tuple[str, tuple[str, ...]], list[LibraryCopy]] = {}

    def copies(self, name: str, near: Sequence[str] = ()) -> list[LibraryCopy]:
        """Lists loadable files that could answer to `name`. `near` are the folders searched."""
        key = name, tuple(near)
        if key not in self._copies:
            found: dict[object, LibraryCopy] = {}
            for copy in self._search(os.path.basename(name), near):
                if self._suits_the_process(copy.path):
                    found.setdefault(self._view.stat(copy.path).identity, copy)
            self._copies[key] = list(found.values())
        return self._copies[key]

    def copy_at(self, path: str, where: str) -> LibraryCopy:
        """Describes a copy whose path is known, and judges whether a search path may name it."""
        return self._copy(path, "install", where)

    def other_majors(self, name: str, near: Sequence[str]) -> list[str]:
        """Lists one file for each other major version of a library in the likely folders."""
        folders = dict.fromkeys([*near, *(folder.path for folder in self._folders)])
        paths = (p for folder in folders for p in self._view.glob(folder, f"{stem(name)}[-.]*"))
        by_major = {
            major(path): path for path in paths if stem(os.path.basename(path)) == stem(name)
        }
        return [path for number, path in by_major.items() if number not in ("", major(name))]

    def _search(self, name: str, near: Sequence[str]) -> Iterator[LibraryCopy]:
        yield from self._twins(name, near)
        for folder, source, where, module in self._folders:
            yield self._copy(f"{folder}/{name}", source, where, module)
        if self._world.rules.library(name).driver:
            yield from self._drivers(name)
        known = self._world.rules.library(name).modules or (stem(name).removeprefix("lib"),)
        module_path = self._world.env.get("MODULEPATH", "")
        for module in available_modules(self._view, known, module_path, self._simulation.sites):
            for folder in (*_prefix_folders(self._view, module.root), module.root):
                where = f"module {module.full_name}, which is not loaded"
                yield self._copy(f"{folder}/{name}", "unloaded", where, module)
        yield from self._on_the_host(name)

    def _twins(self, name: str, near: Sequence[str]) -> Iterator[LibraryCopy]:
        """Yields the same library under hashed or longer names, with those in use first."""
        lib_folder, view = self._simulation.install.lib_folder, self._view
        twins = {
            other: os.path.join(view.absolute(folder), other)
            for folder in [lib_folder, *reversed(near)]
            for other in view.names_starting(folder, name.partition(".so")[0])
            if other != name and (without_hash(other) + ".").startswith(name + ".")
        }
        users = self._first_requesters if twins else {}
        for other in dict.fromkeys([*(used for used in users if used in twins), *twins]):
            where = f"which {users[other]} already uses" if other in users else "its twin"
            yield self._copy(twins[other], "twin", where)

    @cached_property
    def _first_requesters(self) -> dict[str, str]:
        """The first file that asks for each library, by the library's name."""
        backend = self._world.store.find(f"{self._simulation.install.lib_folder}/libtorch_cuda.so")
        users = dict.fromkeys(backend.linkage.needed if backend else (), "libtorch_cuda.so")
        for _, lookup in self._simulation.lookups():
            users.setdefault(lookup.name, lookup.requester.file_name)
        return users

    @cached_property
    def _folders(self) -> list[_Folder]:
        return _likely_folders(self._simulation)

    def _drivers(self, name: str) -> Iterator[LibraryCopy]:
        for site in self._world.rules.sites.values():
            for pattern in site.driver_folders:
                for folder in self._view.glob("/", pattern.lstrip("/")):
                    yield self._copy(f"{folder}/{name}", "driver", f"where {site.label} keeps it")

    def _on_the_host(self, name: str) -> Iterator[LibraryCopy]:
        """Yields copies from this machine's own folders, which a prefix's loader never searches."""
        process, system = self._simulation.process, self._world.system
        path = system_loader(system, {}, process.settings.build.machine) if process else None
        if process and path and not self._view.same(path, process.settings.build.path):
            unfit = "this process's loader never searches this machine's folders"
            for found in _tried_by(path, name, process):
                yield LibraryCopy(found, "host", "on this machine", unfit=unfit)
        for folder in self._view.glob("/usr/local", "cuda*/lib64"):
            yield self._copy(f"{folder}/{name}", "variable", "a CUDA toolkit on this machine")

    def _copy(
        self, path: str, source: _CopySource, where: str, module: Module | None = None
    ) -> LibraryCopy:
        if not self._view.find(path):
            return LibraryCopy(path, source, where)
        if source == "build" and (module := self._world.modules.holding(path)):
            where += f", from module {module.full_name}"
        path = self._view.absolute(path)
        wrong = self._why_wrong(path, source)
        return LibraryCopy(path, source, where, module, wrong or self._why_unfit(path), bool(wrong))

    def _why_wrong(self, path: str, source: _CopySource) -> str | None:
        """Says why a file is no stand-in for the library, although it may load."""
        view, install = self._view, self._simulation.install
        if names_stubs(path, view.real(path)):
            return "it is a stub, for linking only"
        if is_inside(path, install.root) and install.lib_folder == os.path.dirname(path):
            return None
        known, folder = self._world.rules.library(path), os.path.dirname(path)
        if known.family == "torch" and source != "build":
            own, other = self._torch_release, torch_release(view, folder)
            if own and other and numbers(own)[:3] != numbers(other)[:3]:
                return f"it is part of torch {other}, not of {own}"
        if known.family == "torch" and (lacked := self._lacked_in(folder)):
            return f"it is of another torch, which lacks {lacked:,} of the symbols that are needed"
        # Some of the toolkit's libraries keep their names from one major version to the next.
        if known.vendor and not known.driver and (own := install.cuda_major):
            runtimes = {major(name) for name in view.names_starting(folder, "libcudart.so.")}
            if runtimes and own not in runtimes:
                return f"it is part of CUDA {min(runtimes)}, not of CUDA {own}"
        return None

    def _lacked_in(self, folder: str) -> int:
        """Counts torch's symbols that the user's files need, and that a folder's torch lacks.

        The model would see those only once every library is found.
        """
        store, objects = self._world.store, self._simulation.all_objects
        offered = (
            f"{folder}/{name}" for name in self._view.names(folder) if is_torch_library(name)
        )
        files = [*filter(None, map(store.find, offered)), *(loaded.elf for loaded in objects)]
        askers = [
            lookup.requester.elf
            for _, lookup in self._simulation.lookups()
            if is_torch_library(lookup.name) and not lookup.found
        ]
        try:
            needs = {
                symbol.name
                for elf in dict.fromkeys(askers)
                for symbol in elf.symbols.undefined
                if symbol.binding != STB_WEAK and _OF_TORCH.match(symbol.name)
            }
            return sum(not any(definition(f.symbols, n, None) for f in files) for n in needs)
        except ElfError:
            return 0

    @cached_property
    def _torch_release(self) -> str | None:
        """The release of the install's own libraries, or of those that a program was built with."""
        install = self._simulation.install
        built_with = (folder.path for folder in self._folders if folder.source == "build")
        releases = (torch_release(self._view, f) for f in (install.lib_folder, *built_with))
        return install.libtorch or next(filter(None, releases), None)

    def _why_unfit(self, path: str) -> str | None:
        """Says why a search path, which must hold on every node, should not lead to a file."""
        root, real = self._simulation.install.root, self._view.real(path)
        if is_inside(path, root):
            return None
        if self._world.rules.library(path).driver:
            return "the driver differs from node to node"
        sites = self._world.rules.sites.values()
        real_root, scratch = self._view.real(root), self._world.env.get("SLURM_TMPDIR")
        is_in_scratch = scratch and is_inside(real, scratch) and not is_inside(real_root, scratch)
        local = (p for site in sites for p in site.node_local if not is_below_any(real_root, [p]))
        if is_in_scratch or is_below_any(real, local):
            return "that folder exists on this node only"
        if is_below_any(real, (pattern for site in sites for pattern in site.cpu_specific)):
            return "that folder is for one kind of CPU"
        return None

    def _suits_the_process(self, path: str) -> bool:
        elf, process = self._world.store.find(path), self._simulation.process
        return bool(elf and process and elf.machine == process.settings.build.machine)


def _tried_by(loader: str, name: str, process: Process) -> list[str]:
    system = process.settings.system
    try:
        build = system.build(loader)
    except (OSError, ElfError):
        return []
    cached = system.cache(build).lookup(name, process.settings.cpu, system.node.kernel_version)
    return list(filter(None, [cached, *(folder + name for folder in build.default_folders)]))


def _likely_folders(simulation: Simulation) -> list[_Folder]:
    """Lists the folders where a copy may lie, nearest to the install first. None is walked."""
    install, world = simulation.install, simulation.world
    paths = [install.lib_folder, f"{install.root}/lib", f"{install.root}/lib64"]
    paths += install.kind.library_folders(simulation)
    own = [_Folder(path, "install", "part of this install") for path in paths]
    return [*own, *_build_folders(world.view, simulation), *_environment_folders(world)]


def _prefix_folders(view: FileView, prefix: str) -> list[str]:
    return [folder for pattern in _BELOW_A_PREFIX for folder in view.glob(prefix, pattern)]


def _build_folders(view: FileView, simulation: Simulation) -> Iterator[_Folder]:
    is_built_here = simulation.install.kind.is_linked_by_user
    tree = build_tree(view, simulation.target) if is_built_here else None
    for prefix in tree.prefixes if tree else ():
        yield from (
            _Folder(f, "build", "which the build used") for f in _prefix_folders(view, prefix)
        )


def _environment_folders(world: World) -> Iterator[_Folder]:
    view = world.view
    env = {name: value for name, value in world.env.items() if value}
    for module in world.modules.loaded:
        where = f"module {module.full_name}, ${module.variable}"
        yield from (_Folder(f, "module", where, module) for f in _prefix_folders(view, module.root))
    for name in filter(env.__contains__, _PREFIX_VARIABLES):
        yield from (_Folder(f, "variable", f"${name}") for f in _prefix_folders(view, env[name]))
    for name in filter(env.__contains__, ("VIRTUAL_ENV", "CONDA_PREFIX")):
        for site in site_folders(view, env[name]):
            yield from (
                _Folder(f, "variable", f"a wheel in ${name}") for f in wheel_folders(view, site)
            )
    for folder in filter(None, env.get("LIBRARY_PATH", "").split(":")):
        yield _Folder(folder, "variable", "$LIBRARY_PATH")
