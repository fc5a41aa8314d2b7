"""Finds the host and the torch of a live process, and makes the model start from what it holds.

/proc says which files are mapped, but not who opened them, in which order or with which flags. So
the model opens those that nothing else needs, and its own search should find the rest. A file
that the search misses is opened by its path, since the process is right.
"""

import os
from collections.abc import Iterable, Sequence
from dataclasses import replace

from torchdoctor.core import memory
from torchdoctor.core.errors import TorchDoctorError
from torchdoctor.core.findings import Skipped
from torchdoctor.core.names import is_torch_library
from torchdoctor.core.text import count, listing
from torchdoctor.installs.build_info import needs_first
from torchdoctor.installs.discovery import at_path
from torchdoctor.installs.job import Job
from torchdoctor.installs.launch.python import heeded_variables
from torchdoctor.installs.model import Host, Install, LiveStart, Simulation
from torchdoctor.installs.plain import single_file
from torchdoctor.installs.python.interpreter import is_python, named_python
from torchdoctor.installs.python.jobs import installs_for
from torchdoctor.installs.python.package import PYTORCH
from torchdoctor.installs.r.host import named_r
from torchdoctor.installs.r.jobs.naming import torch_of
from torchdoctor.installs.r.jobs.run import follow
from torchdoctor.installs.r.package import R_TORCH
from torchdoctor.installs.sequence import LoadSequence, Open
from torchdoctor.installs.simulate import HostChoice, named_host, simulate
from torchdoctor.installs.world import World, on_path
from torchdoctor.loader.process import DlopenMode
from torchdoctor.machine.facts import LiveProcess
from torchdoctor.machine.session import is_kernel

_CHECK = "live process"


def live_host(world: World, process: LiveProcess) -> Host:
    """Describes the program of a process, under the variables that it really has."""
    world = world.in_folder(process.cwd)
    if not world.view.is_file(process.program):
        raise TorchDoctorError(
            f"the program of process {process.pid}, {process.program}, has been deleted"
        )
    python = is_python(process.program) and _python(world, process)
    host = python or _r(world, process) or named_host(world, process.program)
    # R's launcher has run already, so no line of it is in doubt.
    return replace(host, env=world.env, skipped=())


def live_installs(world: World, process: LiveProcess, host: Host) -> list[Install]:
    """Finds the torch that a process has loaded, or else the one that it would load."""
    world = world.in_folder(process.cwd)
    loaded = _loaded_torches(world, process)
    if host.kind == "python":
        own = next((install for install in loaded if install.kind is PYTORCH), None)
        (found,) = installs_for(world, host, Job(""), own)
        if not found.is_torch and found.job:
            found = replace(found, job=replace(found.job, title="`import torch`"))
        return [found]
    if host.kind != "r":
        linked = [install for install in at_path(world, process.program) if install.is_program]
        return linked or loaded[:1] or [single_file(process.program)]
    own = next((install for install in loaded if install.kind is R_TORCH), None)
    if torch := own or torch_of(world, host, None) or next(iter(loaded), None):
        return [torch]
    raise TorchDoctorError(
        f"nothing to scan: {host.label}, process {process.pid}, has no torch in its libraries",
        f"Looked in {listing(follow(world, host).session.libraries) or 'no folder'}.",
        "A call of .libPaths() in the console is seen only once library(torch) has been tried.",
        "Or name the install: torchdoctor scan PATH",
    )


def in_process(world: World, install: Install, process: LiveProcess, host: Host) -> Install:
    """Gives an install whose simulations start with what the process has loaded."""
    mapped = _Mapped(world, process, install)

    def tried(first: Sequence[str], mode: DlopenMode) -> tuple[Install, list[Simulation]]:
        start = LiveStart(process, host, *mapped.steps(first, mode))
        placed = replace(install, live=start)
        return placed, list(simulate(world, placed, HostChoice()))

    placed, simulations = tried((), DlopenMode.LAZY)
    if missed := mapped.absent_from(simulations):
        placed, simulations = tried(missed, DlopenMode.LAZY)
    if refused := mapped.refused_in(simulations):
        # What did load must have found its symbols in a library that was opened as global.
        wider = tried(missed, DlopenMode.LAZY | DlopenMode.GLOBAL)
        if len(mapped.refused_in(wider[1])) < len(refused):
            placed, simulations = wider
    assert placed.live is not None
    doubts = tuple(_doubts(process, mapped.refused_in(simulations)))
    return replace(placed, live=replace(placed.live, after=(*placed.live.after, *doubts)))


class _Mapped:
    """The libraries of a process, with those that each of them needs."""

    def __init__(self, world: World, process: LiveProcess, install: Install) -> None:
        self._view = view = world.view
        self._store = world.store
        files = {path: elf for path in process.libraries if (elf := world.store.find(path))}
        by_name = {os.path.basename(path): path for path in files}
        by_name |= {elf.linkage.soname: path for path, elf in files.items() if elf.linkage.soname}
        self._needs = {
            path: [by_name[name] for name in elf.linkage.needed if name in by_name]
            for path, elf in files.items()
        }
        torch = {path for path in files if is_torch_library(os.path.basename(path))}
        own = {p for p in torch if view.same(f"{install.lib_folder}/{os.path.basename(p)}", p)}
        self._on_this_torch = self._with_dependents(own)
        self._on_another_torch = self._with_dependents(torch - own)

    def steps(self, first: Sequence[str], mode: DlopenMode) -> tuple[LoadSequence, LoadSequence]:
        """Gives the calls to make before the install's own, and those to make after them."""
        needed = {need for needs in self._needs.values() for need in needs}
        opened = [path for path in self._needs if path not in needed]
        paths = dict.fromkeys([*needs_first(self._store, first), *opened])
        # The checks look for a second torch among the earlier calls. The rest are not on trial.
        before = (
            Open(path, mode, "earlier" if path in self._on_another_torch else "optional")
            for path in paths
            if path not in self._on_this_torch
        )
        after = (Open(path, mode, "optional") for path in paths if path in self._on_this_torch)
        return tuple(before), tuple(after)

    def absent_from(self, simulations: Sequence[Simulation]) -> list[str]:
        """Lists the libraries that the process has, and the model of it lacks."""
        started = [each for each in simulations if each.process]
        modelled = {loaded.file.real_path for each in started for loaded in each.all_objects}
        return [path for path in self._needs if self._view.real(path) not in modelled and started]

    def refused_in(self, simulations: Sequence[Simulation]) -> list[str]:
        """Lists the libraries that the process has, and that fail to load in the model."""
        failed = (c.load for each in simulations for c in each.calls if not c.load.ok)
        targets = (r.found.file.real_path for load in failed for r in load.requests if r.found)
        refused = [path for path in targets if path in self._needs]
        return list(dict.fromkeys([*refused, *self.absent_from(simulations)]))

    def _with_dependents(self, paths: set[str]) -> set[str]:
        while more := {p for p, needs in self._needs.items() if paths.intersection(needs)} - paths:
            memory.check()
            paths = paths | more
        return paths


def _doubts(process: LiveProcess, refused: Sequence[str]) -> Iterable[Skipped]:
    if process.has_lost_variables:
        reason = "it has written over the variables that it started with, so some may be missing"
        yield Skipped(_CHECK, f"{reason}; give them with --env")
    if refused:
        names = listing([os.path.basename(path) for path in refused])
        libraries = count(len(refused), "library", "libraries")
        yield Skipped(_CHECK, f"it holds {libraries} that the model cannot load again: {names}")


def _python(world: World, process: LiveProcess) -> Host | None:
    """/proc resolves the link that makes a virtual environment, so Python's own name is used."""
    view, env, name = world.view, world.env, process.arguments[0]
    folders = (env.get("PWD", process.cwd), process.cwd)
    paths = [os.path.join(f, name) for f in folders] if "/" in name else [*on_path(world, name)]
    paths += [f"{root}/bin/python" for root in filter(None, [env.get("VIRTUAL_ENV")])]
    path = next((path for path in paths if view.same(path, process.program)), process.program)
    env = heeded_variables(env, process.arguments[1:])
    host = named_python(replace(world, env=env), view.absolute(path))
    if not (host and host.imports and is_kernel(process.arguments)):
        return host
    # IPython puts the working folder before the first folder of installed packages.
    entries = host.imports.path
    place = next((n for n, entry in enumerate(entries) if entry.endswith("-packages")), 0)
    with_cwd = (*entries[:place], process.cwd, *entries[place:])
    return replace(host, imports=replace(host.imports, path=with_cwd))


def _r(world: World, process: LiveProcess) -> Host | None:
    """RStudio's program is not in R's folder, but the libR.so that it has loaded is."""
    ending = "/lib/libR.so"
    homes = (path.removesuffix(ending) for path in process.libraries if path.endswith(ending))
    r = next(filter(None, (named_r(world, f"{home}/bin/exec/R") for home in homes)), None)
    if r is None or world.view.same(r.path, process.program):
        return r
    label = f"{os.path.basename(process.program)} with {r.label}"
    return replace(r, path=process.program, label=label)


def _loaded_torches(world: World, process: LiveProcess) -> list[Install]:
    """Finds the installs of which a process holds a part, even after a failed import."""
    found = []
    lantern = next((p for p in process.libraries if p.endswith("/liblantern.so")), None)
    for path in process.libraries:
        folder, name = os.path.split(path)
        if name == "torchpkg.so":
            packages = at_path(world, os.path.dirname(folder))
            found += [p for p in packages if lantern is None or world.view.same(p.main, lantern)]
        elif path == lantern or is_torch_library(name) or _is_core_module(path):
            found += at_path(world, folder)
    # R's package says more of an install than its libraries do.
    return sorted((each for each in found if each.is_torch), key=lambda each: not each.package)


def _is_core_module(path: str) -> bool:
    return os.path.dirname(path).endswith("/torch") and os.path.basename(path).startswith("_C.")
