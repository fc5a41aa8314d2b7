"""Looks back over a process: who asked for a library or symbol, and what won."""

import os

from torchdoctor.core.values import frozen
from torchdoctor.elf import constants as c
from torchdoctor.elf.image import ElfError
from torchdoctor.elf.relocations import Use
from torchdoctor.elf.symbols import Symbol
from torchdoctor.loader.binding import definition, resolve, scope_of
from torchdoctor.loader.defects import Kind
from torchdoctor.loader.objects import Attempt, LoadedObject, Lookup, dependencies_first
from torchdoctor.loader.process import Load, Process


@frozen
class Binding:
    requester: LoadedObject
    reference: Symbol
    provider: LoadedObject | None
    tried: tuple[LoadedObject, ...]  # in order, before the provider
    losers: tuple[tuple[LoadedObject, str], ...]  # other definitions, and why each lost


def passed_over(process: Process, lookup: Lookup) -> list[Attempt]:
    """The copies further along the search path, which the lookup never reached."""
    view = process.settings.system.store.view
    seen = {file.identity for attempt in lookup.attempts if (file := view.find(attempt.path))}
    seen |= {lookup.found.file.identity} if lookup.found else set()
    copies = []
    for attempt in process.search.attempts(lookup.requester, lookup.name):
        is_there = attempt.defect is None or attempt.defect.kind is not Kind.ABSENT
        file = view.find(attempt.path) if is_there else None
        if file and file.identity not in seen:
            seen.add(file.identity)
            copies.append(attempt)
    return copies


def bindings(process: Process, loads: list[Load], name: str) -> list[Binding]:
    """Every use of a symbol, in the order in which the loader binds them."""
    wanted = os.fsencode(name)
    everything = [loaded for load in loads for loaded in load.objects]
    definers = [loaded for loaded in everything if definitions(loaded, wanted)]
    unique: LoadedObject | None = None
    result = []
    for requester in (r for load in loads for r in dependencies_first(list(load.objects))):
        for reference in _entries(requester, wanted):
            uses = _uses(requester, reference)
            if not uses:
                continue
            scope = [m for m in scope_of(requester) if m is not requester or Use.COPY not in uses]
            provider = _provider(process, requester, reference, scope)
            first = definitions(provider, wanted)[:1] if provider else []
            if any(symbol.binding == c.STB_GNU_UNIQUE for symbol in first):
                provider = unique = unique or provider
            others = [loaded for loaded in definers if loaded is not provider]
            losers = tuple((other, _why_lost(other, reference, scope)) for other in others)
            tried = scope[: scope.index(provider)] if provider in scope else scope
            result.append(Binding(requester, reference, provider, tuple(tried), losers))
    return result


def definitions(loaded: LoadedObject, name: bytes) -> list[Symbol]:
    return [symbol for symbol in _entries(loaded, name) if symbol.section != c.SHN_UNDEF]


def _entries(loaded: LoadedObject, name: bytes) -> list[Symbol]:
    try:
        return loaded.elf.symbols.named(name)
    except ElfError:
        return []


def _uses(requester: LoadedObject, reference: Symbol) -> set[Use]:
    try:
        return requester.elf.relocations.uses(reference.number)
    except ElfError:
        return set()


def _provider(
    process: Process, requester: LoadedObject, reference: Symbol, scope: list[LoadedObject]
) -> LoadedObject | None:
    is_own = reference.section != c.SHN_UNDEF
    if is_own and reference.visibility and requester in scope:
        return requester
    # What was there when it was relocated comes first. Only a lazy reference sees more.
    is_looked_up = not is_own or requester not in scope
    earlier = [member for member in scope if is_looked_up and member in requester.bound_among]
    for members in (earlier, scope):
        (outcome,) = resolve([reference], members, process.settings.build)
        if outcome.provider:
            return outcome.provider
    return None


def _why_lost(other: LoadedObject, reference: Symbol, scope: list[LoadedObject]) -> str:
    if other not in scope:
        return "is not in this library's scope"
    if definition(other.elf.symbols, reference.name, reference.version):
        return "comes later in the lookup order"
    versions = [s.version.name for s in definitions(other, reference.name) if s.version]
    return f"has only version {', '.join(versions)}" if versions else "does not export it"
