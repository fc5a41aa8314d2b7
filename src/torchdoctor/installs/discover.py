"""Finds the installs at a path, or those that this shell would load."""

import os
from collections.abc import Iterable, Iterator
from dataclasses import replace

from torchdoctor.core.names import looks_like_library
from torchdoctor.core.paths import ancestors
from torchdoctor.elf import constants as c
from torchdoctor.elf.image import ElfError
from torchdoctor.installs import libtorch, plain
from torchdoctor.installs.model import Install, World
from torchdoctor.installs.programs import expand_home
from torchdoctor.installs.python import package as python_package
from torchdoctor.installs.python.interpreter import is_python, named_python
from torchdoctor.installs.r import package as r_package


def without_paths(world: World) -> list[Install]:
    here = world.view.cwd
    if install := around(world, here):
        return [install]
    return _held_by(world, here) or _from_environment(world)


def at_path(world: World, path: str) -> list[Install]:
    view = world.view
    if view.is_folder(path):
        install = around(world, path)
        found = [install] if install else _held_by(world, path)
        return found or list(filter(None, [plain.folder_of_files(world, path)]))
    elf = world.store.find(path)
    if elf and is_python(path):
        install = python_package.on_search_path(world, named_python(world, path))
        return [install or plain.single_file(path)]
    install = around(world, path)
    is_packaged = install is not None and install.kind != "libtorch"
    if elf and elf.is_program and not is_packaged:
        return [libtorch.program(world, path) or plain.single_file(path)]
    if install is None:
        return [plain.single_file(path)] if _may_be_code(world, path) else []
    if not looks_like_library(os.path.basename(path)):
        return [install]
    if install.kind == "python-torch" and not view.contains(install.root, os.path.dirname(path)):
        return [replace(install, files=(path,))]
    return [replace(install, named=(path,))]


def around(world: World, path: str) -> Install | None:
    """The install that a path is, or lies in."""
    view = world.view
    for folder in ancestors(path):
        if python_package.is_package(view, folder):
            return python_package.describe(world, folder)
        is_site = os.path.basename(folder) in ("site-packages", "dist-packages")
        if is_site and python_package.is_package(view, f"{folder}/torch"):
            return python_package.describe(world, f"{folder}/torch")
        if install := r_package.recognise(world, folder, path):
            return install
        if tree := libtorch.recognise(world, folder, path):
            return python_package.in_environment(world, folder) or tree
    return None


def _held_by(world: World, folder: str) -> list[Install]:
    view = world.view
    children = [*view.glob(folder, "torch"), *view.glob(folder, "libtorch*")]
    children += view.glob(folder, "lib*/R/library/torch")
    found = [around(world, child) for child in children if view.is_folder(child)]
    is_part = os.path.basename(folder) in ("bin", "lib", "lib64") or "/lib/python" in folder
    prefixes = list(ancestors(folder))[: 3 if is_part else 1]
    environments = (p for p in prefixes if p == folder or view.is_file(f"{p}/pyvenv.cfg"))
    found += (python_package.in_environment(world, prefix) for prefix in environments)
    return _merged(filter(None, found))


def _from_environment(world: World) -> list[Install]:
    found = [r_package.from_environment(world), python_package.from_environment(world)]
    return list(filter(None, found))


def _may_be_code(world: World, path: str) -> bool:
    try:
        is_elf = world.store.open(path).image.head.startswith(c.ELF_MAGIC)
    except (OSError, ElfError):
        is_elf = False
    name = os.path.basename(path)
    return is_elf or looks_like_library(name) or name.endswith((".dylib", ".dll", ".pyd"))


def together(world: World, installs: list[Install]) -> list[Install]:
    """The installs of several paths, each once."""
    return _merged(_with_extensions(world, installs))


def _with_extensions(world: World, installs: list[Install]) -> Iterator[Install]:
    """A library that links to torch is checked inside PyTorch, where there is one to use."""
    named = next((i for i in installs if i.kind == "python-torch"), None)
    for install in installs:
        is_one_file = install.kind == "plain" and install.editable == install.files
        elf = world.store.find(install.main) if is_one_file else None
        torch = None
        if elf and libtorch.links_to_torch(elf):
            is_module = ".cpython-" in install.main or "libtorch_python.so" in elf.linkage.needed
            torch = named or (python_package.from_environment(world) if is_module else None)
        if torch:
            yield replace(torch, files=install.files, editable=torch.editable + install.files)
        else:
            yield install


def _merged(installs: Iterable[Install]) -> list[Install]:
    merged: dict[tuple[str, ...], Install] = {}
    for install in installs:
        key = (install.kind, install.root, "" if install.kind == "plain" else install.main)
        earlier = merged.get(key, install)
        files = tuple(dict.fromkeys(earlier.files + install.files))
        editable = tuple(dict.fromkeys(earlier.editable + install.editable))
        named = tuple(dict.fromkeys(earlier.named + install.named))
        merged[key] = replace(earlier, files=files, named=named, editable=editable)
    return list(merged.values())


def in_customary_libraries(world: World) -> list[Install]:
    """Where the Alliance's recipe has users point R_LIBS, and R's own default."""
    home = expand_home(world, "~")
    folders = (
        f for below in (".local/R/*", "R/*/*") for f in world.view.glob(home, f"{below}/torch")
    )
    return list(filter(None, (around(world, folder) for folder in folders)))
