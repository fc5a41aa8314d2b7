"""Writes the steps for the libraries of other packages, which are loaded after torch."""

import os
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from torchdoctor.core.names import looks_like_library
from torchdoctor.core.versions import natural_order
from torchdoctor.installs.model import Host, Install
from torchdoctor.installs.python.builds import Family, has_variants, varying_needs
from torchdoctor.installs.python.compiled import CompiledPackage
from torchdoctor.installs.sequence import (
    CERTAIN,
    Builds,
    Occasion,
    Open,
    OpenFirstThatLoads,
    OpenInAnyOrder,
    Step,
)
from torchdoctor.installs.world import World
from torchdoctor.loader.process import DlopenMode
from torchdoctor.packages.wheels import above_torch, canonical, distributions, is_vendored, owner_of


def extension_steps(
    world: World, install: Install, host: Host, folders: Iterable[str], within: str = ""
) -> Iterator[Step]:
    """Yields the steps that open the extensions in these folders, and those that were named.

    With `within`, it takes only the packages that have libraries below that folder.
    """
    everything = distributions(world.view, folders)
    named = dict.fromkeys(install.files)
    for each in above_torch(everything):
        if not any(path.startswith(f"{within}/") for path in each.libraries):
            continue
        package = CompiledPackage(
            world, install, host, each.name, each.site, each.libraries, each, everything
        )
        own = [path for path in named if path in package.libraries]
        named = {path: None for path in named if path not in own}
        yield from _whole_package(package, own)
    loose: dict[str, list[str]] = {}
    for path in named:
        loose.setdefault(_package_of(path, install), []).append(path)
    for label, paths in loose.items():
        package = CompiledPackage(world, install, host, label, os.path.dirname(install.root), ())
        yield from _whole_package(package, paths)


def package_steps(world: World, install: Install, host: Host, folder: str) -> Iterator[Step]:
    """Yields the libraries that the top-level package in `folder` opens by its own code."""
    package = None if folder == install.root else _imported_package(world, install, host, folder)
    if package is None:
        return
    from torchdoctor.installs.python.own_code import Reach

    def occasion(path: str) -> Occasion | None:
        entry, reach = package.entry(path), package.opens(path)
        if (entry and entry.needed) or reach is Reach.CERTAIN:
            return CERTAIN
        if entry and entry.wanted:
            return replace(package.remote(path), certainty="likely")
        return package.remote(path) if reach else None

    builds = {path for family in package.families for path in family.files}
    groups: dict[Occasion, list[str]] = {}
    for path in (p for p in package.libraries if p not in builds and not package.is_optional(p)):
        if not (when := occasion(path)):
            continue
        if package.opens_globally(path):
            yield Open(path, DlopenMode.GLOBAL, "extension", package.label, when)
        else:
            groups.setdefault(when, []).append(path)
    for when in sorted(groups, key=lambda when: when != CERTAIN):
        yield OpenInAnyOrder(tuple(groups[when]), package.label, occasion=when)
    for family in package.families:
        # The builds of a module are opened when that module is imported: see `module_steps`.
        if not has_variants(family.files) and (when := occasion(family.files[0])):
            for step in _family_steps(package, family):
                yield replace(step, occasion=when)


def module_steps(world: World, install: Install, host: Host, module: str) -> Iterator[Step]:
    """Yields the steps for a module that has several builds, and so no file of its own name.

    `module` is its path without a suffix, such as mpi4py/MPI for MPI.mpich and MPI.openmpi.
    """
    folder, name = os.path.split(module)
    paths = [f"{folder}/{file}" for file in world.view.names_starting(folder, f"{name}.")]
    paths = [path for path in paths if path.endswith(".so")]
    if has_variants(paths):
        site, top = os.path.split(folder)
        package = CompiledPackage(world, install, host, canonical(top), site, paths)
        files = tuple(package.libraries)
        yield from _family_steps(package, Family("library", files, (), tuple(zip(files))))


def unimported_modules(
    host: Host, folder: str, paths: Iterable[str], prefix: str = ""
) -> Iterator[Step]:
    """Yields a step for each compiled module below a folder, which a job may yet import."""
    assert host.imports is not None
    for path in paths:
        below, dot, ending = path.removeprefix(f"{folder}/").partition(".")
        if dot + ending in host.imports.suffixes[:-1] and not below.startswith("/"):
            name = prefix + below.replace("/", ".")
            occasion = Occasion("possible", (name,), f"a job imports {name}", is_undecided=True)
            yield Open(path, role="module", label=name.partition(".")[0], occasion=occasion)


def _whole_package(package: CompiledPackage, named: Sequence[str]) -> Iterator[Step]:
    """Yields steps for all of a package. What its import needs is asked only of files that fail."""
    paths = [*package.plain_extensions, *(p for p in named if not package.is_optional(p))]
    choices: list[Open | OpenFirstThatLoads] = []
    for family in package.families:
        if family.axis != "library" and family.candidates:
            paths += family.candidates[0]
        else:
            choices += _family_steps(package, family)
    if paths:
        yield OpenInAnyOrder(tuple(dict.fromkeys(paths)), package.label, package=package)
    for step in (*choices, *_listed_builds(package)):
        yield replace(step, package=package) if isinstance(step, OpenFirstThatLoads) else step


def _family_steps(package: CompiledPackage, family: Family) -> Iterator[Open | OpenFirstThatLoads]:
    entry = next(map(package.entry, family.files), None)
    if entry and entry.prefix_libraries:
        prefixes = (f"{package.site}/../../..", package.host.home)
        view = package.world.view
        places = (f"{p}/lib/{name}" for p in prefixes if p for name in entry.prefix_libraries)
        if found := next(filter(package.world.store.find, places), None):
            yield Open(view.absolute(found), DlopenMode.LAZY, "optional")
    if family.absent:
        builds = Builds(((family.absent,),), family.axis, family.releases)
        yield OpenFirstThatLoads(builds, package.label)
    elif family.candidates:
        yield _first_of(package, family.candidates, entry.one_of if entry else "")


def _first_of(
    package: CompiledPackage, candidates: tuple[tuple[str, ...], ...], feature: str
) -> OpenFirstThatLoads:
    needs = tuple(map(tuple, varying_needs(package.world, candidates)))
    return OpenFirstThatLoads(Builds(candidates, feature, needs=needs), package.label)


def _listed_builds(package: CompiledPackage) -> Iterator[OpenFirstThatLoads]:
    """Yields the builds that only a table's `one_of` shows to belong together."""
    shaped = {path for family in package.families for path in family.files}
    features: dict[str, list[str]] = {}
    for path in package.extensions:
        if path not in shaped and (entry := package.entry(path)) and entry.one_of:
            features.setdefault(entry.one_of, []).append(path)
    for feature, paths in features.items():
        newest_first = tuple((path,) for path in sorted(paths, key=natural_order, reverse=True))
        yield _first_of(package, newest_first, feature)


def _imported_package(
    world: World, install: Install, host: Host, folder: str
) -> CompiledPackage | None:
    """Describes a package by the libraries that an import statement may not account for."""
    view, site = world.view, os.path.dirname(folder)
    if host.imports and site in host.imports.standard:
        return None
    owner = owner_of(view, folder)
    paths = [path for path in owner.libraries if path.startswith(f"{folder}/")] if owner else []
    if owner is None:  # An editable install, or the job's own package, has no list of files.
        paths = [path for below in ("*.so", "lib/*.so") for path in view.glob(folder, below)]
    paths = [p for p in paths if not is_vendored(p) and looks_like_library(os.path.basename(p))]
    if not paths:
        return None
    label = owner.name if owner else canonical(os.path.basename(folder))
    is_for_torch = "torch" in label or bool(owner and owner.requires("torch"))
    if not is_for_torch:
        # A file with Python's tag is a module, unless a package hands it to torch.
        source = view.text(f"{folder}/__init__.py") or ""
        if "load_library" not in source:
            paths = [path for path in paths if not re.search(r"\.(cpython-[\w-]+|abi3)\.so$", path)]
    paths = list(filter(view.exists, paths))
    return CompiledPackage(world, install, host, label, site, paths, owner) if paths else None


def _package_of(path: str, install: Install) -> str:
    below = os.path.relpath(path, os.path.dirname(install.root))
    top = os.path.basename(path) if below.startswith("..") else below.partition("/")[0]
    return top.partition(".")[0]
