"""Recognises R torch, and works out which folder holds its libraries."""

import os
from dataclasses import replace

from torchdoctor.core.filesystem import FileView
from torchdoctor.core.paths import is_inside
from torchdoctor.installs.build_info import build_version, cuda_major
from torchdoctor.installs.model import Install, World
from torchdoctor.installs.programs import expand_home
from torchdoctor.installs.r.description import description, version_of
from torchdoctor.installs.r.host import default_r
from torchdoctor.installs.r.libraries import library_folders, r_variables

LANTERN = "liblantern.so"
_OLD_LAYOUTS = ("deps", "")  # before 0.7: in the package, and in TORCH_HOME


def recognise(world: World, folder: str, named: str) -> Install | None:
    """The install whose root or package is `folder`, reached through the path `named`."""
    view = world.view
    if is_package(view, folder):
        own = lantern_folder(view, folder)
        return _install(world, folder, own_libraries=bool(own and is_inside(named, own)))
    lib_folder = lantern_folder(view, folder)
    if lib_folder is None or (lib_folder == folder and os.path.basename(folder) in ("lib", "deps")):
        return None
    is_home = view.same(folder, torch_home(world, None) or "")
    return _describe(world, folder, next(iter(packages(world)), None) if is_home else None)


def from_environment(world: World) -> Install | None:
    """The torch that `library(torch)` would load."""
    if found := packages(world):
        return replace(_install(world, found[0], own_libraries=False), shadowed=tuple(found[1:]))
    home = torch_home(world, None)
    return _describe(world, home, None) if home and lantern_folder(world.view, home) else None


def packages(world: World) -> list[str]:
    view, r = world.view, default_r(world)
    libraries = r.search_path if r else library_folders(world, None, None)
    folders = [os.path.join(library, "torch") for library in libraries]
    return view.distinct(f for f in folders if is_package(view, f) or lantern_folder(view, f))


def is_package(view: FileView, folder: str) -> bool:
    return description(view, folder).get("Package") == "torch"


def lantern_folder(view: FileView, root: str) -> str | None:
    for layout in ("lib", *_OLD_LAYOUTS):
        path = os.path.join(root, layout, LANTERN)
        if view.find(path) or view.is_link(path):
            return os.path.dirname(path)
    return None


def torch_home(world: World, package: str | None) -> str | None:
    r = default_r(world, package)
    value = r_variables(world, r.home if r else None).get("TORCH_HOME")
    return world.view.absolute(expand_home(world, value)) if value else None


def _install(world: World, package: str, own_libraries: bool) -> Install:
    home, view = torch_home(world, package), world.view
    if home is None or view.same(home, package):
        return _describe(world, package, package)
    if lantern_folder(view, home) and not own_libraries:
        return _describe(world, home, package)
    if lantern_folder(view, package):
        return replace(_describe(world, package, package), shadowed_by=home)
    return _describe(world, home, package)


def _describe(world: World, root: str, package: str | None) -> Install:
    view = world.view
    root = view.real(root)  # R resolves symlinks here, and renv makes every package one
    lib_folder = lantern_folder(view, root) or f"{root}/lib"
    libtorch, cuda = build_version(view, root)
    return Install(
        kind="r-torch",
        root=root,
        main=f"{lib_folder}/{LANTERN}",
        lib_folder=lib_folder,
        version=version_of(view, package) if package else None,
        libtorch=libtorch,
        cuda=cuda or cuda_major(world.store, lib_folder),
        homes=(root, lib_folder),  # it may be a link to a roomier disk
        editable=(root, lib_folder),
        package=package,
    )
