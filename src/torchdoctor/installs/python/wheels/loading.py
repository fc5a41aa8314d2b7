"""Adds the compiled code of wheels to a load sequence, and allows for what would come with them."""

import os
import sys
from collections.abc import Iterator, Sequence
from dataclasses import replace

from torchdoctor.core.findings import Skipped
from torchdoctor.core.names import is_torch_library, stem
from torchdoctor.core.text import listing
from torchdoctor.installs.build_info import links_to_torch
from torchdoctor.installs.model import Call, Host, Install, Simulation
from torchdoctor.installs.python.extensions import extension_steps, unimported_modules
from torchdoctor.installs.python.interpreter import built_for
from torchdoctor.installs.replay import lacks_only
from torchdoctor.installs.sequence import (
    FailedImport,
    LoadSequence,
    Occasion,
    Open,
    OpenFirstThatLoads,
    OpenInAnyOrder,
    Step,
)
from torchdoctor.installs.world import Arrival, World
from torchdoctor.loader.faults import Fault, NotFound
from torchdoctor.loader.objects import Place
from torchdoctor.packages.wheels import Distribution, canonical, is_vendored
from torchdoctor.rulebook.formats import Library

# The check that is skipped where something is lacking that a requirement may bring.
REQUIREMENTS_CHECK = "requirements"


def with_wheels(
    world: World, install: Install, host: Host, folders: Sequence[str], steps: Sequence[Step]
) -> LoadSequence:
    """Follows a job's steps with the wheels' extensions, and then their other compiled modules.

    A new torch is followed by every extension that is installed, since it may break them.
    """
    assert world.arrival
    wheels = [Distribution(world.view, folder) for folder in world.arrival.records]
    owners = {path: wheel.name for wheel in wheels for path in wheel.libraries}
    names = {wheel.name for wheel in wheels}
    sequence = [_as_extension(world, step, owners) for step in steps]
    if install.is_torch:
        extensions = extension_steps(world, install, host, folders)
        sequence += (s for s in extensions if "torch" in names or _concerns(s, names, owners))
    opened = {step.path for step in sequence if isinstance(step, Open)}
    opened.update(p for step in sequence if isinstance(step, OpenInAnyOrder) for p in step.paths)
    choices = (step.builds for step in sequence if isinstance(step, OpenFirstThatLoads))
    opened.update(path for builds in choices for build in builds.candidates for path in build)
    for wheel in wheels:
        # The model of `import torch` says which of torch's and NVIDIA's libraries matter.
        if wheel.name != "torch" and not (install.is_torch and wheel.name.startswith("nvidia-")):
            sequence += _unopened(host, wheel, opened)
    return tuple(sequence)


def _concerns(step: Step, names: set[str], owners: dict[str, str]) -> bool:
    if isinstance(step, Skipped | FailedImport):
        return False
    return getattr(step, "label", "") in names or (isinstance(step, Open) and step.path in owners)


def _as_extension(world: World, step: Step, owners: dict[str, str]) -> Step:
    """Marks a module that links to torch as its wheel's, whichever import leads to it."""
    if isinstance(step, Open) and step.role == "module" and step.path in owners:
        elf = world.store.find(step.path)
        if elf and links_to_torch(elf) and owners[step.path] != "torch":
            return replace(step, role="extension", label=owners[step.path])
    return step


def _unopened(host: Host, wheel: Distribution, opened: set[str]) -> Iterator[Step]:
    """Yields a wheel's other compiled modules, or its libraries if nothing would open any."""
    libraries = [path for path in wheel.libraries if not is_vendored(path)]
    modules = list(unimported_modules(host, wheel.site, (p for p in libraries if p not in opened)))
    yield from modules
    plain = tuple(path for path in libraries if not built_for(path))
    if plain and not modules and opened.isdisjoint(libraries):
        occasion = Occasion("possible", (wheel.name,), "a job opens its libraries", True)
        yield OpenInAnyOrder(plain, wheel.name, "module", occasion)


def with_allowances(simulation: Simulation, arrival: Arrival) -> Simulation:
    """Turns what an awaited requirement may supply from a failure into something not checked."""
    lacking: dict[str, None] = {}
    calls, failed_imports = [], []
    for call in _weighed(simulation, arrival):
        excused = [f for f in call.faults if _may_come(simulation, arrival, f)]
        if excused and call.role != "optional":
            lacking.update((f.lookup.name, None) for f in excused if isinstance(f, NotFound))
            faults = tuple(fault for fault in call.faults if fault not in excused)
            occasion = call.occasion
            if not any(fault.fatal for fault in faults):
                occasion = replace(occasion, certainty="possible", trigger="its requirements fail")
            calls.append(replace(call, faults=faults, occasion=occasion))
        else:
            calls.append(call)
    for failure in simulation.failed_imports:
        if _may_be_installed(simulation, arrival, failure):
            lacking[failure.module] = None
        else:
            failed_imports.append(failure)
    skipped = simulation.skipped
    if arrival.awaited:
        reason = f"an installer would add or replace {listing(arrival.awaited, 8)}"
        if lacking:
            reason += f", and {listing(list(lacking))} may come from there"
        skipped += (Skipped(REQUIREMENTS_CHECK, reason),)
    return replace(
        simulation, calls=tuple(calls), failed_imports=tuple(failed_imports), skipped=skipped
    )


def _weighed(simulation: Simulation, arrival: Arrival) -> Iterator[Call]:
    """Makes a warning of a bystander that a new torch breaks, and rates wheels that wholly fail."""
    names = {Distribution(simulation.world.view, folder).name for folder in arrival.records}
    raised = dict(_wholly_failing(simulation, arrival))
    for call in simulation.calls:
        occasion = call.occasion
        is_bystander = call.role == "extension" and call.label not in names and not occasion.chain
        if is_bystander and occasion.certainty == "certain":
            occasion = Occasion("likely", (call.label,), f"a job imports {call.label}")
        occasion = raised.get(call, occasion)
        yield call if occasion is call.occasion else replace(call, occasion=occasion)


def _wholly_failing(simulation: Simulation, arrival: Arrival) -> Iterator[tuple[Call, Occasion]]:
    """A wheel none of whose compiled modules loads is of no use, unless it has a way round them."""
    world = simulation.world

    def is_driver(name: str) -> bool:
        return world.rules.library(name).driver

    needed = [call for call in simulation.calls if call.role not in ("optional", "late")]
    for folder in arrival.records:
        libraries = set(Distribution(world.view, folder).libraries)
        own = [c for c in needed if any(each.name in libraries for each in c.load.requests)]
        if any(lacks_only(call.load, is_driver) for call in own):
            continue
        may_be_supplied = arrival.awaited and any(lacks_only(c.load, bool) for c in own)
        is_sure = not may_be_supplied and all(map(_is_a_lone_module, own))
        for call in (call for call in own if call.occasion.certainty == "possible"):
            likely = replace(call.occasion, certainty="likely")
            yield call, Occasion(chain=call.occasion.chain) if is_sure else likely


def _is_a_lone_module(call: Call) -> bool:
    """Tells whether a call is for a module that no import, guarded or not, was seen to reach."""
    path = call.load.requests[0].name
    return call.occasion.is_undecided and bool(built_for(path) or ".abi3" in path)


def _may_be_installed(simulation: Simulation, arrival: Arrival, failure: FailedImport) -> bool:
    """A module's name need not be its package's, and a requirement has requirements of its own."""
    top = failure.module.partition(".")[0]
    if failure.cause != "absent" or top in sys.stdlib_module_names or not arrival.awaited:
        return False
    if top == "torch":
        is_imported_first = not failure.importer  # That is done for code that links to it.
        return failure.module == top and (_awaits_torch(arrival) or not is_imported_first)
    # A part of a package that is there comes with another only if that package is a namespace.
    is_whole = any(simulation.world.view.is_file(f"{f}/__init__.py") for f in failure.folders)
    return failure.module == top or not is_whole


def _awaits_torch(arrival: Arrival) -> bool:
    return any("torch" in name for name in arrival.awaited)


def _may_come(simulation: Simulation, arrival: Arrival, fault: Fault) -> bool:
    """Tells whether a missing library is one that an awaited package is likely to hold."""
    if not (isinstance(fault, NotFound) and arrival.awaited):
        return False
    world, name = simulation.world, os.path.basename(fault.lookup.name)
    known = world.rules.library(name.replace("*", "").replace("[0-9]", ""))
    is_torchs = is_torch_library(name)
    if known.driver:
        return False
    if _awaits_torch(arrival) and not simulation.install.is_torch and (is_torchs or known.vendor):
        return True
    if is_torchs or known.vendor:
        return known.vendor and _awaits_toolkit(world, arrival)
    word = canonical(stem(name).removeprefix("lib"))
    if any(word in each or word.partition("-")[0] in each.split("-") for each in arrival.awaited):
        return True
    return any(_is_for_a_requirement(world, arrival, each.place) for each in fault.lookup.attempts)


def _is_for_a_requirement(world: World, arrival: Arrival, place: Place) -> bool:
    """Tells whether a search path leads to an absent package, or to an awaited one's namesake."""
    view, folder = world.view, world.view.real(place.folder or ".")
    if "ORIGIN" not in place.entry or view.exists(folder):
        return False
    words = {word for name in arrival.awaited for word in name.split("-")}
    for site in {view.real(os.path.dirname(record)) for record in arrival.records}:
        top, *below = folder.removeprefix(f"{site}/").split("/")
        is_named = not words.isdisjoint(part.lower() for part in below)
        if top and (is_named or not view.exists(f"{site}/{top}")):
            return True
    return False


def _awaits_toolkit(world: World, arrival: Arrival) -> bool:
    """NVIDIA's wheels require each other, so any of them may lead to any of its libraries."""
    listed = (entry.wheel for entry in world.rules.entries(Library) if entry.vendor)
    starts = ("cuda-toolkit", *(wheel.partition("-cu{")[0] for wheel in listed if wheel))
    return any(name.startswith(starts) for name in arrival.awaited)
