"""Makes the world in which some wheels are installed, with their files where pip would put them."""

import csv
import io
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

from torchdoctor.core import memory
from torchdoctor.core.errors import TorchDoctorError
from torchdoctor.core.names import looks_like_library
from torchdoctor.core.values import frozen_by_identity
from torchdoctor.elf.file import ElfStore
from torchdoctor.fs.overlay import AddedFile, OverlaidDisk
from torchdoctor.fs.view import FileView
from torchdoctor.fs.zips import MemberReader
from torchdoctor.installs.build_info import links_to_torch
from torchdoctor.installs.job import Job
from torchdoctor.installs.model import Install
from torchdoctor.installs.python.base_python import virtual_environment
from torchdoctor.installs.python.interpreter import named_python
from torchdoctor.installs.python.jobs import installs_for
from torchdoctor.installs.python.package import PYTORCH
from torchdoctor.installs.python.wheels.request import WheelRequest
from torchdoctor.installs.python.wheels.requirements import Needs, needs_of, requires_torch
from torchdoctor.installs.world import Arrival, World
from torchdoctor.loader.settings import System
from torchdoctor.machine.local import python_user_base
from torchdoctor.packages.wheel_files import WheelFile
from torchdoctor.packages.wheels import Distribution, above_torch, canonical, distributions

_MODULE = re.compile(r"((?:\w+/)*?\w+)(?:/__init__)?(?:\.py|(?:\.[\w-]+)?\.so)")
# Wheels often hold these packages by mistake, and nobody imports them.
_STRAYS = (
    *("test", "tests", "testing", "benchmarks", "docs"),
    *("examples", "scripts", "setup", "tools"),
)
_MOST_MODULES = 8


@frozen_by_identity
class PlacedWheel:
    """One wheel, as it would lie in the environment."""

    file: WheelFile
    record: Distribution
    libraries: tuple[str, ...]
    modules: tuple[str, ...]  # Its users import it by these names.


@frozen_by_identity
class Placement:
    """An environment with some wheels in it, and the job that tries them."""

    world: World
    install: Install
    wheels: tuple[PlacedWheel, ...]
    needs: Needs
    shadowing: tuple[Distribution, ...]  # These copies would stay, and would be imported instead.


def as_if_installed(request: WheelRequest, wheels: Sequence[WheelFile]) -> Placement:
    """Reads every member of the wheels, so that a damaged one is refused as by an installer."""
    view, needs = request.world.view, needs_of(request, wheels)
    sites = {wheel: _site_for(request, wheel) for wheel in wheels}
    reader, added = MemberReader([member for wheel in wheels for member in wheel.members]), {}
    for wheel in wheels:
        for member in wheel.members if wheel not in request.verified else ():
            reader.verify(member)
        request.verified.add(wheel)
        added.update(_files_of(request, wheel, sites[wheel], reader))
    names = {wheel.name: wheel for wheel in wheels}
    folders = list(request.packages.folders)
    copies = [d for folder in folders for d in distributions(view, [folder]) if d.name in names]
    removed = {path for old in (*copies, *needs.outdated) for path in _installed_files(view, old)}
    store = ElfStore(FileView(OverlaidDisk(view.disk.sysroot, added, removed), view.cwd))
    records = {wheel: f"{sites[wheel]}/{wheel.info_folder}" for wheel in wheels}
    awaited = tuple(dict.fromkeys(need.name for need in needs.awaited))
    world = replace(
        request.world,
        system=System(store, request.world.system.node),
        arrival=Arrival(tuple(records.values()), frozenset(added), awaited),
    )
    placed = tuple(_placed(world, wheel, records[wheel]) for wheel in wheels)
    shadowing = (d for d in copies if _comes_before(request, d.site, sites[names[d.name]]))
    return Placement(world, _install(request, world, placed), placed, needs, tuple(shadowing))


def links_wheel_to_torch(world: World, wheel: PlacedWheel) -> bool:
    """Tells whether any of a wheel's libraries was built against a torch that it does not hold."""
    files = filter(None, map(world.store.find, wheel.libraries))
    has_its_own = any(path.endswith("/libc10.so") for path in wheel.libraries)
    return not has_its_own and any(map(links_to_torch, files))


def _site_for(request: WheelRequest, wheel: WheelFile) -> str:
    """Finds the site-packages that the installer would write to."""
    world, python = request.world, request.python
    if request.target_folder:
        return request.target_folder
    view, environment = world.view, virtual_environment(world.view, python.path)
    prefix = environment.root if environment else python.home or "/"
    own = (f for f in python.search_path if f.endswith("-packages") and view.contains(prefix, f))
    given = world.env.get("PYTHONPATH", "").split(":")
    usual = f"{prefix}/lib/python{python.version}/site-packages"
    site = usual if environment and view.is_folder(usual) else None
    site = site or next((f for f in own if f not in given), usual)
    action = request.installers.install(wheel.path, beside=request.packages.named(wheel.name))
    is_closed = view.is_folder(site) and not view.disk.is_writable(view.real(site))
    if "--user" in action.installer.destination or (is_closed and not environment):
        return f"{python_user_base(world.env)}/lib/python{python.version}/site-packages"
    return site


def _comes_before(request: WheelRequest, folder: str, site: str) -> bool:
    view, folders = request.world.view, request.packages.folders
    order = [view.real(each) for each in folders]
    if view.real(site) not in order:  # The user's own folder is new, and comes after PYTHONPATH.
        return folder in request.world.env.get("PYTHONPATH", "").split(":")
    return order.index(view.real(folder)) < order.index(view.real(site))


def _files_of(
    request: WheelRequest, wheel: WheelFile, site: str, reader: MemberReader
) -> dict[str, AddedFile]:
    """Maps the real paths of a wheel's files to their content, with the RECORD that pip writes."""
    view = request.world.view
    prefix = request.target_folder or re.sub(r"/lib(64)?/python[^/]*/[^/]+$", "", site)
    folders = {
        "purelib": site,
        "platlib": site,
        "scripts": f"{prefix}/bin",
        "data": prefix,
        "headers": f"{prefix}/include/{wheel.name}",
    }
    files, rows = {}, io.StringIO()
    record = csv.writer(rows, lineterminator="\n")
    for kind, below, member in wheel.by_destination():
        memory.check()
        path = f"{folders[kind]}/{below}"
        content = AddedFile(member.size, partial(reader.read, member), member.is_executable)
        files[_real_place(view, path)] = content
        record.writerow([below if folders[kind] == site else os.path.relpath(path, site), "", ""])
    text = rows.getvalue().encode()
    listed = AddedFile(len(text), lambda offset, length: text[offset : offset + length])
    return files | {_real_place(view, f"{site}/{wheel.info_folder}/RECORD"): listed}


def _real_place(view: FileView, path: str) -> str:
    """Follows the links among a path's folders. An installer replaces a link at its end."""
    folder, name = os.path.split(os.path.normpath(path))
    return os.path.join(view.real(folder), name)


def _installed_files(view: FileView, package: Distribution) -> Iterator[str]:
    """Yields what would go with a package. Without a RECORD, its top-level names go whole."""
    yield _real_place(view, package.folder)
    for name in view.names(package.folder):
        yield _real_place(view, f"{package.folder}/{name}")
    try:
        names = [row[0] for row in csv.reader(io.StringIO(package.record)) if row]
    except csv.Error:
        names = []
    if not names:
        tops = (view.text(f"{package.folder}/top_level.txt") or package.name).split()
        entries = view.names(package.site)
        names = [entry for entry in entries if entry.partition(".")[0] in tops]
        names = [path for name in names for path in _with_contents(view, f"{package.site}/{name}")]
    for name in names:
        memory.check()
        yield _real_place(view, os.path.join(package.site, name))


def _with_contents(view: FileView, top: str) -> list[str]:
    paths = [top]
    for path in paths:  # The list grows as folders are met.
        if not view.is_link(path):
            paths += (f"{path}/{name}" for name in view.names(path))
    return paths


def _placed(world: World, wheel: WheelFile, folder: str) -> PlacedWheel:
    record = Distribution(world.view, folder)
    if not world.view.is_file(f"{folder}/METADATA"):
        raise TorchDoctorError(f"{wheel.path} could not be placed in {record.site}")
    libraries = (path for path in record.libraries if looks_like_library(os.path.basename(path)))
    return PlacedWheel(wheel, record, tuple(libraries), _modules_of(wheel))


def _modules_of(wheel: WheelFile) -> tuple[str, ...]:
    """Names the package that bears a wheel's name, or else its other top-level modules."""
    paths = (below for kind, below, _ in wheel.by_destination() if kind.endswith("lib"))
    # A plain .so is as often a library as a module, unless it bears the wheel's name.
    matches = (_MODULE.fullmatch(path) for path in paths)
    stems = {m[1]: m[0] for m in matches if m}
    packages = {stem for stem, path in stems.items() if path.startswith(f"{stem}/")}
    outermost = []
    for stem, path in sorted(stems.items()):
        parts = stem.split("/")
        is_nested = any("/".join(parts[:n]) in packages for n in range(1, len(parts)))
        is_named = canonical(parts[-1]) == wheel.name
        is_library = path == f"{stem}.so" and not is_named
        if not (is_nested or is_library) and all(map(str.isidentifier, parts)):
            outermost.append(".".join(parts))
    if named := [name for name in outermost if canonical(name) == wheel.name]:
        return tuple(named)
    tops = [name for name in outermost if name.partition(".")[0] not in _STRAYS]
    tops = [n for n in tops if "." not in n] or [n for n in tops if n.replace(".", "/") in packages]
    return tuple([name for name in tops if not name.startswith("_")] or tops)[:_MOST_MODULES]


def _install(request: WheelRequest, world: World, wheels: Sequence[PlacedWheel]) -> Install:
    """Finds the torch that the job would get, by the Python as it would then start."""
    python = named_python(world, request.python.path) or request.python
    python, named = replace(python, doubt=request.python.doubt), request.placed.torch
    torch = PYTORCH.recognise(world, named.root, named.root) if named else None
    return next(installs_for(world, python, _job(request, world, wheels), torch))


def _job(request: WheelRequest, world: World, wheels: Sequence[PlacedWheel]) -> Job:
    """Has the user's job import the wheels last, since it may reach them in ways that are unseen.

    An extension is imported after torch, and a package that torch is built upon, before it.
    """
    has_torch = request.torch is not None or any(wheel.file.name == "torch" for wheel in wheels)
    above = {
        each.name for each in above_torch([*(w.record for w in wheels), *request.packages.all])
    }
    imports: list[str] = []
    for wheel in wheels:
        asks_for_torch = has_torch and requires_torch(request, wheel.file)
        if asks_for_torch or links_wheel_to_torch(world, wheel):
            imports.append("torch")
        imports += wheel.modules
        if has_torch and wheel.file.name not in above:
            imports.append("torch")
    modules, job = tuple(dict.fromkeys(imports)), request.placed.job
    job = replace(job, arguments=(*job.arguments, *(wheel.file.path for wheel in wheels)))
    if job.has_program:
        return replace(job, required=modules)
    if not modules:  # A job with no import at all would stand for `import torch`.
        return replace(job, title="Python's start", folder=None, imports=("sys",))
    return replace(job, title=f"`import {', '.join(modules)}`", folder=None, imports=modules)
