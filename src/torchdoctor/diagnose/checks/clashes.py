"""Checks for a library whose calls to its own code go to another library (symbol-clash).

That is common and mostly harmless. So it is reported only for a pair that the table knows to be
harmful, or after a crash.
"""

import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import takewhile

from torchdoctor.core import memory
from torchdoctor.core.actions import Drop
from torchdoctor.core.findings import Evidence, Finding, Remedy
from torchdoctor.core.names import matches_any, stem, without_hash
from torchdoctor.core.text import command, count
from torchdoctor.diagnose import wording
from torchdoctor.diagnose.bundled_glibc import is_glibc_part
from torchdoctor.diagnose.case import Case
from torchdoctor.elf import constants as c
from torchdoctor.elf.image import ElfError
from torchdoctor.elf.symbols import Symbol
from torchdoctor.loader.binding import definition, lookup_scope, resolve_symbols
from torchdoctor.loader.objects import LoadedObject
from torchdoctor.rulebook.formats import Clash, Library

_MOST_CLASHES = 3
# These are meant to be replaced: C++'s new and delete, and what every linker defines.
_REPLACEABLE = (b"_Zn", b"_Zd", b"_init", b"_fini", b"_end", b"_edata", b"__bss_start")


def known_clashes(case: Case, entry: Clash) -> Iterator[Finding]:
    """Reports each library that loses the table's symbols to one of the table's takers."""
    for loaded in case.simulation.all_objects:
        if matches_any(without_hash(loaded.file_name), [entry.library]):
            with suppress(ElfError):
                own = (definition(loaded.elf.symbols, os.fsencode(n), None) for n in entry.symbols)
                for taker, symbols in _taken(case, loaded, filter(None, own)).items():
                    if matches_any(os.path.basename(taker.file.real_path), entry.takers):
                        yield _finding(case, loaded, taker, symbols, entry.outcome)


def any_clashes(case: Case) -> Iterator[Finding]:
    """Reports the largest takeovers between unrelated libraries. It reads every relocation."""
    # An extension may carry a stand-in for a function that only some releases of its host have.
    hosts = [p for e in case.rules.entries(Library) if e.host_supplied for p in e.symbols]
    found = []
    for loaded in case.simulation.all_objects:
        memory.check()
        if not is_glibc_part(loaded.elf) and not case.rules.library(loaded.path).interchangeable:
            with suppress(ElfError):
                for taker, own in _taken(case, loaded, _strong_definitions(loaded)).items():
                    is_hosts = all(matches_any(wording.symbol_name(each), hosts) for each in own)
                    if _are_rivals(loaded, taker) and not is_hosts:
                        found.append((loaded, taker, own))
    for loaded, taker, symbols in sorted(found, key=lambda each: -len(each[2]))[:_MOST_CLASHES]:
        yield _finding(case, loaded, taker, symbols, "")


def _strong_definitions(loaded: LoadedObject) -> Iterator[Symbol]:
    """Leaves out weak symbols: of an inline function or a template, any copy is meant to do."""
    table, relocations = loaded.elf.symbols, loaded.elf.relocations
    for symbol in (table[number] for number in range(len(table)) if relocations.uses(number)):
        is_strong = symbol.section != c.SHN_UNDEF and symbol.binding == c.STB_GLOBAL
        if is_strong and not symbol.visibility and not symbol.name.startswith(_REPLACEABLE):
            yield symbol


def _taken(
    case: Case, loaded: LoadedObject, own: Iterable[Symbol]
) -> dict[LoadedObject, list[Symbol]]:
    """Finds who supplies those of a library's own symbols that it reaches through the loader."""
    assert case.simulation.process
    ahead = takewhile(lambda member: member is not loaded, lookup_scope(loaded))
    scope = [member for member in ahead if member in loaded.bound_among]
    taken: dict[LoadedObject, list[Symbol]] = {}
    for symbol, taker, _ in resolve_symbols(own, scope, case.simulation.process.settings.build):
        if taker and loaded.elf.relocations.uses(symbol.number):
            taken.setdefault(taker, []).append(symbol)
    return taken


def _are_rivals(loaded: LoadedObject, taker: LoadedObject) -> bool:
    """Libraries that were linked together, or shipped together, are meant to share symbols."""
    is_linked = taker in loaded.closure() or loaded in taker.closure()
    is_one_package = _package(loaded) is not None and _package(loaded) == _package(taker)
    return not (is_linked or is_one_package or is_glibc_part(taker.elf))


def _package(loaded: LoadedObject) -> str | None:
    _, is_installed, below = loaded.path.rpartition("-packages/")
    return stem(below.partition("/")[0]).removesuffix(".libs") if is_installed else None


def _finding(
    case: Case, loaded: LoadedObject, taker: LoadedObject, symbols: list[Symbol], outcome: str
) -> Finding:
    evidence = [
        Evidence("taken", f"{count(len(symbols), 'symbol')}: {wording.symbol_list(symbols)}"),
        Evidence("first", wording.origin_of(case, taker)),
        Evidence("second", wording.origin_of(case, loaded)),
        *([Evidence("outcome", outcome)] if outcome else []),
    ]
    return Finding(
        "symbol-clash",
        "warning",
        loaded.path,
        taker.file_name,
        f"{taker.file_name} takes over the calls that {loaded.file_name} makes to its own code",
        tuple(evidence),
        tuple(_remedies(case, loaded, taker)),
    )


def _remedies(case: Case, loaded: LoadedObject, taker: LoadedObject) -> Iterator[Remedy]:
    process = case.simulation.process
    assert process
    preloads = [lookup.name for lookup in process.startup.requests if lookup.found is taker]
    order = f"{loaded.file_name} before {taker.file_name}"
    preloading = ("env", f"LD_PRELOAD={case.view.absolute(loaded.path)}")
    if preloads:
        yield Remedy("stop preloading it", action=Drop("LD_PRELOAD", tuple(preloads)))
    elif loaded in process.startup.objects:
        yield Remedy(f"link {order}; in that order, each keeps to its own code")
        start = command(*preloading, process.program.path)
        yield Remedy("get that order without linking again", start)
    elif taker in process.startup.objects:
        host = case.simulation.host
        program = host.launcher if host else process.program.path
        text = f"{process.program.file_name} has {taker.file_name} from its start, so start it with"
        yield Remedy(f"{text} {order}", command(*preloading, program))
    else:
        yield Remedy(f"load {order}: import its package first")
