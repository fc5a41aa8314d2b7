"""Several checks give the evidence and the remedies here in the same words."""

import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from torchdoctor.core.actions import Drop, InTurn, Prepend
from torchdoctor.core.findings import Evidence, Finding, Provide, Remedy
from torchdoctor.core.names import major, matches_any
from torchdoctor.core.text import command, count, listing
from torchdoctor.diagnose.case import Case, Problem
from torchdoctor.diagnose.copies import LibraryCopy
from torchdoctor.elf.linkage import SymbolVersion
from torchdoctor.elf.mangling import demangle
from torchdoctor.elf.symbols import Symbol
from torchdoctor.loader.faults import Fault, Mismatch, MissingVersion, NotFound, UnboundSymbol
from torchdoctor.loader.objects import VIA_NAMES, LoadedObject, Place
from torchdoctor.packages.wheels import Distribution, distributions
from torchdoctor.rulebook.formats import Library

OFF_PYTHONPATH = "take its folder out of PYTHONPATH, here and in the job script"
_MAX_COPIES = 4


def symbol_name(symbol: Symbol) -> str:
    """Decodes a symbol's name, and leaves it mangled."""
    return os.fsdecode(symbol.name)


def symbol_list(symbols: Iterable[Symbol]) -> str:
    """Lists the first few of some symbols for a message, demangled and each once."""
    names = list(dict.fromkeys(map(symbol_name, symbols)))
    return listing([demangle(name) for name in names[:4]] + names[4:], limit=3)


def place_name(place: Place, requester: LoadedObject | None = None) -> str:
    """Names a place on a search path: "RUNPATH", or "RPATH of libtorch.so" if it is inherited."""
    text = VIA_NAMES.get(place.via, "its path" if place.via == "path" else place.via)
    is_inherited = place.owner and place.owner is not requester
    return f"{text} of {place.owner.file_name}" if place.owner and is_inherited else text


def origin_of(case: Case, loaded: LoadedObject) -> str:
    """Describes a loaded file by its path, how it was found, and whose it is."""
    notes = []
    if loaded.place.via not in ("path", "program", "interpreter"):
        notes.append(f"found through {place_name(loaded.place)}")
    if module := case.world.modules.holding(loaded.path):
        notes.append(f"module {module.full_name}")
    elif (prefix := case.world.env.get("CONDA_PREFIX")) and case.view.contains(prefix, loaded.path):
        notes.append("the active conda environment")
    path = case.view.absolute(loaded.path)
    return f"{path} ({', '.join(notes)})" if notes else path


def known_source(case: Case, fault: UnboundSymbol) -> Library:
    """Finds the table's entry for the library that usually defines an unbound symbol."""
    name = symbol_name(fault.symbol)
    entries = (entry for entry in case.rules.entries(Library) if matches_any(name, entry.symbols))
    return next(entries, case.rules.library(fault.provider.path if fault.provider else ""))


def suspect(case: Case, fault: Mismatch) -> LoadedObject | None:
    """Finds the loaded library that ought to have defined a symbol or a version."""
    if fault.provider or not isinstance(fault, UnboundSymbol):
        return fault.provider
    known = known_source(case, fault)
    members = fault.requester.closure()[1:] if known.names else []
    return next((m for m in members if case.rules.library(m.path) is known), None)


def need_of(fault: Mismatch) -> Symbol | SymbolVersion:
    """Gives the symbol or the version that a mismatch is about."""
    assert isinstance(fault, MissingVersion | UnboundSymbol)
    return fault.version if isinstance(fault, MissingVersion) else fault.symbol


def failure_evidence(problems: Sequence[Problem[Fault]]) -> Iterator[Evidence]:
    """Yields the versions and symbols that are lacking, for a finding that explains why."""
    needs = _unmet_needs(problems)
    if versions := [need.name for need in needs if isinstance(need, SymbolVersion)]:
        yield Evidence("lacks", f"version {listing(list(dict.fromkeys(versions)))}")
    if symbols := [need for need in needs if isinstance(need, Symbol)]:
        yield Evidence("lacks", symbol_list(symbols))


def found_evidence(copies: Sequence[LibraryCopy]) -> Iterator[Evidence]:
    """Yields a line for each of the first few copies, and a count of the rest."""
    for copy in copies[:_MAX_COPIES]:
        text = (
            f"{copy.path}, {copy.where}" if copy.source == "twin" else f"{copy.path} ({copy.where})"
        )
        yield Evidence("found", f"{text}, but {copy.unfit}" if copy.unfit else text)
    if len(copies) > _MAX_COPIES:
        yield Evidence("found", count(len(copies) - _MAX_COPIES, "more copy", "more copies"))


def provisions(name: str, copies: Iterable[LibraryCopy]) -> tuple[Provide, ...]:
    """Makes a cure of each copy that a search path may point at."""
    return tuple(Provide(name, copy.path) for copy in copies if not copy.unfit)


def module_remedies(case: Case, copies: Sequence[LibraryCopy]) -> Iterator[Remedy]:
    """Yields the `module load` line for the best copy that lies in a module not yet loaded."""
    for copy in copies:
        if copy.module and not copy.module.variable and not copy.is_wrong:
            line = command("module", "load", case.world.modules.name_to_load(copy.module))
            site = case.world.site_of(copy.path)
            if site and not site.modules_set_library_path:
                text = "load its module; modules here set no search path, so repair it too"
                yield Remedy(text, f"{line} && {case.command('fix')}")
            else:
                yield Remedy("load its module first, here and in the job script", line)
            return


def unusable_file(path: str, message: str, remedy: Remedy) -> Finding:
    """Makes the error for a file that is given up on before the loader sees it."""
    name, evidence = os.path.basename(path), Evidence("file", path)
    return Finding("invalid-object", "error", path, name, message, (evidence,), (remedy,))


def closed_folder_remedy(path: str) -> Remedy:
    """Says how to find the folder above a file that this user may not enter."""
    return Remedy("see which folder on the way is closed", command("namei", "-l", path))


def unreadable_remedy(case: Case, path: str) -> Remedy:
    """Says what to do about something that has a library's name, and cannot be opened."""
    if case.view.exists(path) and not case.view.is_file(path):
        return Remedy("it is no file, so move it away", command("mv", "-n", path, f"{path}.aside"))
    return Remedy("have its owner make it readable", command("chmod", "a+r", path))


def package_remedies(case: Case, name: str) -> Iterator[Remedy]:
    """Names the package or the module that supplies a library which is nowhere to be found."""
    known, simulation = case.rules.library(name), case.simulation
    what = known.what or name
    if lost := _lost_from_conda(case, name):
        yield lost
    elif known.wheel and simulation.packages.folders and not simulation.installers.conda_of_torch:
        wheel = wheel_of(case, name)
        absent = {p.name: p.wanted for p in simulation.packages.unmet_pins() if not p.installed}
        if wheel in absent and len(absent) > 1:
            yield completion(case)
        elif not simulation.packages.named(wheel):  # To an installer, that would need nothing.
            action = simulation.installers.install(absent.get(wheel, wheel))
            yield Remedy(f"install {what}", action=action)
    elif known.modules:
        where = "" if case.world.modules.are_in_use else "on a cluster, "
        text = f"{where}find a module with {what}, load it, and scan again"
        yield Remedy(text, command("module", "spider", known.modules[0]))


def wheel_of(case: Case, name: str) -> str:
    """Names the wheel that has a library for this install's CUDA. It is empty if none does."""
    known = case.rules.library(name)
    cuda = (case.install.cuda or major(name)).partition(".")[0]
    wheel = known.wheel.replace("{cuda}", cuda)
    # From CUDA 13, the wheels of the toolkit, whose module is cuda, have no suffix.
    is_bare = cuda.isdigit() and int(cuda) >= 13 and "cuda" in known.modules
    return wheel.removesuffix(f"-cu{cuda}") if is_bare else wheel


def _lost_from_conda(case: Case, name: str) -> Remedy | None:
    """Reinstalls the conda package that put a library into the environment, if it is gone."""
    host = case.simulation.host
    for prefix in dict.fromkeys([*case.install.homes, *filter(None, [host and host.home])]):
        path = f"{prefix}/lib/{name}"
        is_lost = case.view.is_folder(f"{prefix}/conda-meta") and not case.view.exists(path)
        if is_lost and (owner := case.simulation.installers.reinstall_file(path)):
            return Remedy(f"reinstall {owner[0]}, which had it", action=owner[1])
    return None


def absent_wheels_that_fail(case: Case) -> set[str]:
    """Names the wheels that torch requires, that are absent, and without which it stops."""
    faults = (problem.fault for problem in case.all_problems if problem.stops_the_load)
    names = (fault.lookup.name for fault in faults if isinstance(fault, NotFound))
    wheels = {wheel_of(case, name) for name in names}
    return wheels & {pin.name for pin in case.simulation.packages.unmet_pins() if not pin.installed}


def completion(case: Case) -> Remedy:
    """Has the installer add whatever torch requires and lacks, and leave torch as it is."""
    return Remedy("install what torch requires", action=case.simulation.installers.complete_torch())


def version_remedies(case: Case, text: str, wanted: str, wrong: Distribution) -> tuple[Remedy, ...]:
    """Says how to get another version of a package, which may lie on PYTHONPATH.

    An installer writes to the environment, so a copy on PYTHONPATH would still come first.
    """
    simulation = case.simulation
    action = simulation.installers.install(wanted)
    imposed = simulation.installers.hiding_entries(wrong.site)
    if not imposed or case.view.contains(wrong.site, case.install.root):
        return (Remedy(text, action=action),)
    later = (folder for folder in simulation.packages.folders if folder != wrong.site)
    own = {each.name for each in distributions(case.view, later)}
    if any(
        p.site == wrong.site and p.name not in {*own, wrong.name} for p in simulation.packages.all
    ):
        # The job may need that folder's other packages, so the new copy goes in front of it.
        folder = f"{wrong.site}-{wrong.name}"
        in_front = replace(simulation.installers.install(wanted, form="binary"), into=folder)
        text += ", in a folder that goes first on PYTHONPATH, here and in the job script"
        return (Remedy(text, action=InTurn((in_front, Prepend("PYTHONPATH", folder)))),)
    drop = Drop("PYTHONPATH", imposed)
    both = Remedy(f"{OFF_PYTHONPATH}, and install it", action=InTurn((drop, action)))
    return (Remedy(OFF_PYTHONPATH, action=drop), both) if wrong.name in own else (both,)


def better_copies(
    case: Case, provider: LoadedObject, problems: Sequence[Problem[Fault]]
) -> list[LibraryCopy]:
    """Lists the other copies of a loaded library that have what it lacks."""
    copies = [
        case.finder.copy_at(attempt.path, f"later, in {place_name(attempt.place)}")
        for attempt in case.passed_over(provider)
    ]
    # A folder that was searched before may hold the library, and have lost its link.
    lookups = (lookup for _, lookup in case.simulation.lookups() if lookup.found is provider)
    searched = (a.place.folder for lookup in lookups for a in lookup.attempts if a.place.owner)
    near = list(dict.fromkeys(map(case.view.absolute, searched)))
    copies += case.finder.copies(os.path.basename(provider.name), near)
    unique: dict[str, LibraryCopy] = {}
    for copy in copies:
        unique.setdefault(case.view.real(copy.path), copy)
    return [copy for copy in unique.values() if case.supplies(copy.path, _unmet_needs(problems))]


def copy_remedies(case: Case, copies: Sequence[LibraryCopy]) -> list[Remedy]:
    """Says how to put a better copy in place of a loaded one, by hand."""
    usable = [copy for copy in copies if not copy.is_wrong]
    changes = [Prepend("LD_PRELOAD", copy.path) for copy in usable[:1]]
    fallback = [Remedy("load the right copy first", action=c, is_last_resort=True) for c in changes]
    return list(module_remedies(case, usable)) or fallback


def _unmet_needs(problems: Sequence[Problem[Fault]]) -> list[Symbol | SymbolVersion]:
    """Lists the symbols and versions that some problems failed to find."""
    return [need_of(p.fault) for p in problems if isinstance(p.fault, Mismatch)]
