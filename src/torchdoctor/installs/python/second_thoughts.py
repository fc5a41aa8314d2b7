"""Looks again at an import that fails in the model, since a walk does not see all that runs.

It costs further replays, so it is done only once a compiled module has failed.
"""

import os
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from itertools import islice

from torchdoctor.core.findings import IMPORTS_CHECK, Skipped
from torchdoctor.core.names import stem
from torchdoctor.core.text import listing
from torchdoctor.installs.model import Call, Simulation
from torchdoctor.installs.python.imports.program import follow
from torchdoctor.installs.sequence import LoadSequence, Occasion, Open, Step, is_undecided
from torchdoctor.loader.faults import NotFound, UnboundSymbol
from torchdoctor.loader.process import DlopenMode

_ROUNDS = 8
# What torch opens is modelled, and the other two only open what their callers name.
_NOT_SEARCHED = ("torch", "ctypes", "numpy")
_OPENS = re.compile(rb"CDLL\(|LoadLibrary\(|dlopen|load_library\(|load_nvidia_dynamic_lib")
_SEARCHES = re.compile(rb"CDLL\(|LoadLibrary\(|load_nvidia_dynamic_lib")

TryOut = Callable[[LoadSequence], Simulation]


def reconsidered(simulation: Simulation, sequence: LoadSequence, try_out: TryOut) -> Simulation:
    """Gives the process in which packages preload their libraries, and doubts are allowed for."""
    if not _failed(simulation):
        return simulation
    code = _PackageCode(simulation)
    for _ in range(_ROUNDS):
        revised = _with_preloads(simulation, sequence, code)
        if revised == sequence:
            break
        sequence, simulation = revised, try_out(revised)
    doubts = dict(_own_searches(simulation, code)) | _cured_by_order(simulation, sequence, try_out)
    if not doubts:
        return simulation
    unknown = (each for each in doubts.values() if each.certainty == "unknown")
    skipped = (Skipped(IMPORTS_CHECK, each.trigger) for each in unknown)
    return try_out((*(_doubted(step, doubts) for step in sequence), *skipped))


class _PackageCode:
    """Searches the modules of a package that the job imports."""

    def __init__(self, simulation: Simulation) -> None:
        assert simulation.host is not None
        install, self._view = simulation.install, simulation.world.view
        reached = follow(simulation.world, simulation.host, install.job, install.root)
        self._modules = reached.modules
        self._openers: dict[str, list[bytes]] = {}

    def openers(self, package: str) -> list[bytes]:
        """Gives the text of those of its modules that open libraries."""
        if package not in self._openers:
            own = (m for name, m in self._modules.items() if name.partition(".")[0] == package)
            texts = (self._view.raw_text(m.path).encode(errors="ignore") for m in own if m.path)
            is_exempt = package in _NOT_SEARCHED
            self._openers[package] = [] if is_exempt else list(filter(_OPENS.search, texts))
        return self._openers[package]


def _failed(simulation: Simulation) -> dict[str, Call]:
    """Finds the compiled modules whose failure would be an error or a warning, by their paths."""
    calls = (c for c in simulation.calls if c.role == "module" and not c.load.ok)
    return {c.load.requests[0].name: c for c in calls if c.occasion.certainty != "possible"}


def _missing(call: Call) -> list[str]:
    return [fault.lookup.name for fault in call.faults if isinstance(fault, NotFound)]


def _with_preloads(
    simulation: Simulation, sequence: LoadSequence, code: _PackageCode
) -> LoadSequence:
    """Opens what a module lacks, where a wheel has it and a package on the way opens libraries."""
    failed, steps = _failed(simulation), list[Step]()
    opened = {step.path for step in sequence if isinstance(step, Open)}
    preloads = (c for c in simulation.calls if c.role == "optional" and c.label and not c.load.ok)
    failed |= {call.load.requests[0].name: call for call in preloads}
    for step in sequence:
        call = failed.get(step.path) if isinstance(step, Open) else None
        packages = {name.partition(".")[0] for name in call.occasion.chain} if call else ()
        if call and any(map(code.openers, packages)):
            for path in (p for p in _suppliers(simulation, call) if p not in opened):
                opened.add(path)
                steps.append(Open(path, DlopenMode.GLOBAL, "optional", call.label, call.occasion))
        steps.append(step)
    return tuple(steps)


def _suppliers(simulation: Simulation, call: Call) -> Iterator[str]:
    """Yields the wheels' copies of the missing libraries, or the package's own for a symbol."""
    wheels, missing = simulation.packages.all, _missing(call)
    for name in missing:
        copies = (p for each in wheels for p in each.libraries if os.path.basename(p) == name)
        yield from islice(filter(simulation.world.view.exists, copies), 1)
    if not missing and any(isinstance(fault, UnboundSymbol) for fault in call.faults):
        owner = simulation.packages.owner(call.load.requests[0].name)
        own = owner.libraries if owner else ()
        yield from (path for path in own if os.path.basename(path).startswith("lib"))


def _own_searches(simulation: Simulation, code: _PackageCode) -> Iterator[tuple[str, Occasion]]:
    """Finds the modules whose package looks for the missing library in places of its own."""
    for path, call in _failed(simulation).items():
        texts = [text for text in code.openers(call.label) if _SEARCHES.search(text)]
        stems = [os.fsencode(stem(name).removeprefix("lib")) for name in _missing(call)]
        if stems and all(any(each in text for text in texts) for each in stems):
            trigger = f"{call.label} looks for {listing(_missing(call))} by its own code"
            yield path, replace(call.occasion, certainty="unknown", trigger=trigger)


def _cured_by_order(
    simulation: Simulation, sequence: LoadSequence, try_out: TryOut
) -> dict[str, Occasion]:
    """Finds the modules that load if the job takes the conditional imports before them."""
    failed, undecided = _failed(simulation), list(filter(is_undecided, sequence))
    if not (failed and undecided):
        return {}
    in_place = (
        replace(step, occasion=replace(step.occasion, is_undecided=False))
        if not isinstance(step, Skipped)
        else step
        for step in sequence
    )
    still_failed = _failed(try_out(tuple(in_place)))
    trigger = "the job does not first take one of its conditional imports, which would cure it"
    return {
        path: replace(call.occasion, certainty="likely", trigger=trigger)
        for path, call in failed.items()
        if path not in still_failed
    }


def _doubted(step: Step, doubts: Mapping[str, Occasion]) -> Step:
    if isinstance(step, Open) and step.path in doubts and step.occasion.certainty == "certain":
        return replace(step, occasion=doubts[step.path])
    return step
