"""Finds the GPU driver's libraries that a process would get, without loading them."""

import os
import re
from collections.abc import Iterator, Mapping

from torchdoctor.core.names import DRIVER, names_stubs, stem
from torchdoctor.core.values import frozen
from torchdoctor.installs.model import Simulation
from torchdoctor.installs.world import World
from torchdoctor.loader.objects import LoadedObject, Place
from torchdoctor.loader.process import Process, start_process, system_loader
from torchdoctor.machine.facts import DriverFile, GpuFacts
from torchdoctor.machine.gpu.listings import read_proc

# These libraries get to call dlopen in this order. Some builds link the runtime statically.
_CALLERS = ("libcudart", "libc10_cuda", "libtorch_cuda")
_USUAL_FOLDERS = (
    "usr/lib64",
    "usr/lib/*-linux-gnu",
    "usr/lib",
    "usr/lib/wsl/lib",
    "usr/local/nvidia/lib64",
    "run/opengl-driver/lib",
    ".singularity.d/libs",
)


@frozen
class FoundDriver:
    """A process would load this file as the GPU driver, from this place on its search path."""

    path: str
    place: Place
    preloaded_as: str | None = None
    route: tuple[str, ...] = ()  # The entries and names, as written, that led the loader to it.


def shell_process(world: World) -> Process | None:
    """Models an ordinary program, as this shell would start it."""
    loader = system_loader(world.system, world.env, None)
    for path in (f"{world.env.get('EPREFIX', '')}/bin/sh", "/bin/sh", loader):
        process = start_process(world.system, path, world.env) if path else None
        if isinstance(process, Process):
            return process
    return None


def find_driver(
    world: World, process: Process, simulation: Simulation | None
) -> FoundDriver | None:
    """Finds the driver library that the CUDA runtime's dlopen would get."""
    absolute = world.view.absolute
    objects = (
        simulation.objects if simulation and simulation.process is process else process.objects
    )
    for loaded in objects:
        if DRIVER in (*loaded.names, loaded.elf.linkage.soname):
            preloads = (
                lookup.name for lookup in process.startup.requests if lookup.found is loaded
            )
            route = _route(loaded)
            return FoundDriver(absolute(loaded.path), loaded.place, next(preloads, None), route)
    by_stem = {stem(loaded.file_name): loaded for loaded in reversed(objects)}
    target = next(
        (o for o in objects if simulation and o.path == simulation.target), process.program
    )
    caller = next((by_stem[name] for name in _CALLERS if name in by_stem), target)
    for attempt in process.search.find(caller, DRIVER)[-1:]:
        if attempt.defect is None:
            place = attempt.place
            route = (*_entry(place), *(_route(place.owner) if place.owner else ()))
            return FoundDriver(absolute(attempt.path), place, route=route)
    return None


def _route(loaded: LoadedObject) -> tuple[str, ...]:
    return tuple(word for each in loaded.lineage() for word in (each.name, *_entry(each.place)))


def _entry(place: Place) -> list[str]:
    return [place.entry] if place.via == "ld_library_path" else []


def is_stub(world: World, path: str) -> bool:
    """Tells whether a driver library is a stub, by its folder and its lack of dependencies.

    A stub that was copied elsewhere gives itself away when it is asked.
    """
    elf = world.store.find(path)
    return bool(elf and not elf.linkage.needed) and names_stubs(world.view.real(path))


def driver_files(world: World, found: str | None) -> tuple[DriverFile, ...]:
    """Lists the driver's libraries beside the one found, or else wherever the node has them."""
    view = world.view
    for folder in _folders(world, found):
        if view.is_file(f"{folder}/{DRIVER}") or (found and folder == os.path.dirname(found)):
            names = [n for n in view.names(folder) if n.startswith(("libcuda.", "libnv"))]
            return tuple(
                DriverFile(name, f"{folder}/{name}")
                for name in names
                if world.rules.library(name).driver and view.is_file(f"{folder}/{name}")
            )
    return ()


def driver_on_disk(
    world: World, process: Process | None, simulation: Simulation | None, env: Mapping[str, str]
) -> GpuFacts:
    """Gathers what can be said of the driver without running it."""
    found = find_driver(world, process, simulation) if process else None
    path, proc = found.path if found else None, read_proc(world.view)
    return GpuFacts(
        library=path,
        version=_version_of(world, path) if path else None,
        kernel_module=proc.version,
        stub=bool(path and is_stub(world, path)),
        visible=env.get("CUDA_VISIBLE_DEVICES"),
        installed=proc.gpus,
    )


def _version_of(world: World, path: str) -> str | None:
    """The driver's installer links libcuda.so.1 to a file that is named after its version."""
    match = re.search(r"\.so\.(\d{3,4}\.[\d.]+)$", world.view.real(path))
    return match[1] if match else None


def _folders(world: World, found: str | None) -> Iterator[str]:
    if found:
        yield os.path.dirname(found)
    sites = world.rules.sites.values()
    # Asking after a repository on CVMFS mounts it, so only the one in use is looked into.
    in_use = [
        site
        for site in sites
        if not site.variables or any(world.env.get(name) for name in site.variables)
    ]
    for pattern in (*(f for site in in_use for f in site.driver_folders), *_USUAL_FOLDERS):
        yield from world.view.glob("/", pattern.lstrip("/"))
