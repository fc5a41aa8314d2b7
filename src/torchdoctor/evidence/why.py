"""The story of one library or symbol in a process."""

import os
import re

from torchdoctor.core.names import stem
from torchdoctor.core.values import frozen
from torchdoctor.elf.constants import STB_WEAK
from torchdoctor.elf.demangle import demangle
from torchdoctor.elf.image import ElfError
from torchdoctor.installs.model import Session, Step
from torchdoctor.loader import trace
from torchdoctor.loader.objects import Attempt, LoadedObject, Lookup

_MAX_OVERLOADS = 20


@frozen
class Request:
    step: Step
    lookup: Lookup
    losers: tuple[Attempt, ...]


@frozen
class Story:
    session: Session
    requests: tuple[Request, ...] = ()
    bindings: tuple[trace.Binding, ...] = ()
    definers: tuple[LoadedObject, ...] = ()  # of a symbol that nothing uses

    def __bool__(self) -> bool:
        return bool(self.requests or self.bindings or self.definers)

    @property
    def is_resolved(self) -> bool:
        strong = [b for b in self.bindings if b.reference.binding != STB_WEAK]
        return all(r.lookup.found for r in self.requests) and all(b.provider for b in strong)


def tell(session: Session, name: str) -> Story:
    process = session.process
    if process is None:
        return Story(session)
    lookups = list(session.lookups())
    matching = [pair for pair in lookups if name in _names(pair[1])]
    if not matching:
        loads = [step.load for step in session.steps if step.role != "optional" or step.load.ok]
        symbols = _symbols(session, name.partition("@")[0])
        bindings = tuple(b for symbol in symbols for b in trace.bindings(process, loads, symbol))
        definers = [
            o for o in session.all_objects for s in symbols if trace.definitions(o, os.fsencode(s))
        ]
        if bindings or definers:
            return Story(session, bindings=bindings, definers=() if bindings else tuple(definers))
        short = {stem(name), f"lib{stem(name)}"}
        matching = [pair for pair in lookups if stem(os.path.basename(pair[1].name)) in short]
    requests = (
        Request(s, lookup, tuple(trace.passed_over(process, lookup))) for s, lookup in matching
    )
    return Story(session, tuple(requests))


def _names(lookup: Lookup) -> set[str | None]:
    names: set[str | None] = {lookup.name, os.path.basename(lookup.name)}
    if found := lookup.found:
        names |= {found.path, found.file_name, found.elf.linkage.soname}
    return names


def _symbols(session: Session, name: str) -> list[str]:
    """The name itself, or the mangled names behind a C++ one."""
    if "::" not in name and "(" not in name:
        return [name]
    words = [
        os.fsencode(word) for word in re.findall(r"\w+", name.partition("(")[0]) if word != "std"
    ]
    found: dict[str, None] = {}
    for loaded in session.all_objects:
        try:
            wanted = [symbol.name for symbol in loaded.elf.symbols.undefined]
        except ElfError:
            continue
        for mangled in (os.fsdecode(n) for n in wanted if all(word in n for word in words)):
            readable = demangle(mangled)
            if name in (readable, readable.partition("(")[0]):
                found[mangled] = None
    return list(found)[:_MAX_OVERLOADS]
