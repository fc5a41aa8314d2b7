"""Shows who asks for one library or symbol in a process, where it is sought, and what wins."""

import os
import re
from collections.abc import Iterator, Sequence

from torchdoctor.core.errors import ERRORS_FOUND
from torchdoctor.core.names import stem
from torchdoctor.core.options import Options, Paths
from torchdoctor.core.text import command, listing
from torchdoctor.core.values import frozen
from torchdoctor.diagnose.selection import select_installs
from torchdoctor.diagnose.wording import place_name
from torchdoctor.elf.constants import STB_WEAK
from torchdoctor.elf.image import ElfError
from torchdoctor.elf.mangling import demangle
from torchdoctor.features.inspect.tree import how_found, occasion, print_doubts
from torchdoctor.installs.model import Call, Simulation
from torchdoctor.installs.world import make_world
from torchdoctor.loader import provenance
from torchdoctor.loader.candidates import Effect
from torchdoctor.loader.objects import Attempt, LoadedObject, Lookup
from torchdoctor.loader.provenance import Binding
from torchdoctor.output.terminal import show
from torchdoctor.report.lines import Line

_MAX_OVERLOADS = 20

_EFFECTS = {
    Effect.END_LIST: "; the rest of this list is abandoned",
    Effect.FATAL: "; the loader gives up here",
}


@frozen
class _Request:
    call: Call
    lookup: Lookup
    losers: tuple[Attempt, ...]


@frozen
class _NameHistory:
    """Holds all that one process did with a name. It is false where nothing did."""

    simulation: Simulation
    requests: tuple[_Request, ...] = ()
    bindings: tuple[Binding, ...] = ()
    definers: tuple[LoadedObject, ...] = ()  # The files that define a symbol that nothing uses.

    def __bool__(self) -> bool:
        return bool(self.requests or self.bindings or self.definers)

    @property
    def is_resolved(self) -> bool:
        """Whether every request found a file, and every strong reference a definition."""
        strong = [b for b in self.bindings if b.reference.binding != STB_WEAK]
        return all(r.lookup.found for r in self.requests) and all(b.provider for b in strong)


def print_why(name: str, paths: Paths, options: Options) -> int:
    """Prints what each process makes of a library or symbol, and gives the exit status."""
    simulations = select_installs(
        make_world(options), paths, options, command("why", name)
    ).simulations()
    histories = list(filter(None, (history_of(simulation, name) for simulation in simulations)))
    for number, history in enumerate(histories):
        if number:
            show([""])
        show(history_lines(history))
    if not histories:
        hint = "`torchdoctor tree` lists what is loaded."
        show([f"Nothing asks for {name}, as a library or as a symbol.", hint])
    print_doubts(simulations)
    return 0 if histories and all(history.is_resolved for history in histories) else ERRORS_FOUND


def history_of(simulation: Simulation, name: str) -> _NameHistory:
    """Looks a name up as a library, then as a symbol, and then as a library's short name."""
    process = simulation.process
    if process is None:
        return _NameHistory(simulation)
    lookups = list(simulation.lookups())
    matching = [pair for pair in lookups if name in _names(pair[1])]
    if not matching:
        loads = [call.load for call in simulation.calls if call.role != "optional" or call.load.ok]
        symbols = _symbols(simulation, name.partition("@")[0])
        bindings = tuple(
            b for symbol in symbols for b in provenance.bindings(process, loads, symbol)
        )
        definers = [
            o
            for o in simulation.all_objects
            for s in symbols
            if provenance.definitions(o, os.fsencode(s))
        ]
        if bindings or definers:
            return _NameHistory(
                simulation, bindings=bindings, definers=() if bindings else tuple(definers)
            )
        short = {stem(name), f"lib{stem(name)}"}
        matching = [pair for pair in lookups if stem(os.path.basename(pair[1].name)) in short]
    requests = (
        _Request(s, lookup, tuple(provenance.passed_over(process, lookup)))
        for s, lookup in matching
    )
    return _NameHistory(simulation, tuple(requests))


def history_lines(history: _NameHistory) -> Iterator[Line]:
    """Yields the text of `why` for one process."""
    simulation = history.simulation
    host = (
        f"{simulation.host.label} ({simulation.host.path})"
        if simulation.host
        else "a process of its own"
    )
    yield [(f"{simulation.target} in {host}", "bold")]
    yield from _all_request_lines(history.requests)
    for binding in history.bindings:
        yield ""
        yield from _binding_lines(binding)
    for definer in history.definers:
        yield f"{definer.path} defines it, and nothing in the process uses it."


def _names(lookup: Lookup) -> set[str | None]:
    names: set[str | None] = {lookup.name, os.path.basename(lookup.name)}
    if found := lookup.found:
        names |= {found.path, found.file_name, found.elf.linkage.soname}
    return names


def _symbols(simulation: Simulation, name: str) -> list[str]:
    """Gives the name itself, or the mangled names behind a C++ one."""
    if "::" not in name and "(" not in name:
        return [name]
    qualified = re.split("[(<]", name)[0].rpartition(" ")[2]
    words = [os.fsencode(word) for word in re.findall(r"\w+", qualified) if word != "std"]
    found: dict[str, None] = {}
    for loaded in simulation.all_objects:
        try:
            wanted = [symbol.name for symbol in loaded.elf.symbols.undefined]
        except ElfError:
            continue
        for mangled in (os.fsdecode(n) for n in wanted if all(word in n for word in words)):
            if _is_called(name, demangle(mangled)):
                found[mangled] = None
    return list(found)[:_MAX_OVERLOADS]


def _is_called(name: str, readable: str) -> bool:
    """A user may leave out a function's parameters and ABI tags, and a template's other parts."""
    head = readable.partition("(")[0]
    bare = re.search(rf"(^| ){re.escape(name)}(<.*>)?$", re.sub(r"\[abi:\w+\]", "", head))
    return name in (readable, head) or bare is not None


def _all_request_lines(requests: Sequence[_Request]) -> Iterator[Line]:
    """Yields each request. Those that only reuse a file and show no new copy come last, grouped."""
    repeats: dict[tuple[str, str], list[str]] = {}
    told: set[object] = set()
    for request in requests:
        lookup = request.lookup
        copies = {lookup.found, *(os.path.normpath(loser.path) for loser in request.losers)}
        if lookup.found and not lookup.attempts and copies <= told:
            requesters = repeats.setdefault((lookup.name, lookup.found.path), [])
            requesters.append(lookup.requester.file_name)
        else:
            yield ""
            yield from _request_lines(request)
        told |= copies
    for (name, path), requesters in repeats.items():
        yield ""
        yield f"{name} is also asked for by {listing(requesters, len(requesters))}"
        yield _row("reused", path, "green")


def _request_lines(request: _Request) -> Iterator[Line]:
    lookup = request.lookup
    why = occasion(request.call, lookup)
    asker = f"{lookup.requester.path} ({why})" if why else lookup.requester.path
    yield [(lookup.name, "bold"), f" is asked for by {asker}"]
    for attempt in lookup.attempts:
        if attempt.defect and attempt.defect.effect is not Effect.RISK:
            reason = attempt.defect.reason + _EFFECTS.get(attempt.defect.effect, "")
            yield _row("tried", f"{_where(request, attempt)}: {reason}", "dim")
    if lookup.found:
        label = "reused" if lookup.reused else "loaded"
        yield _row(label, f"{lookup.found.path} ({how_found(lookup)})", "green")
    else:
        yield _row("result", "not found", "red")
    for loser in request.losers:
        reason = loser.defect.reason if loser.defect else "is never reached"
        yield _row("lost", f"{_where(request, loser)}: {reason}", "yellow")


def _where(request: _Request, attempt: Attempt) -> str:
    return f"{attempt.path} ({place_name(attempt.place, request.lookup.requester)})"


def _binding_lines(binding: Binding) -> Iterator[Line]:
    reference, name = binding.reference, os.fsdecode(binding.reference.name)
    version = f"@{reference.version.name}" if reference.version else ""
    readable = demangle(name)
    yield [(readable + version, "bold"), f" is used by {binding.requester.path}"]
    if readable != name:
        yield _row("symbol", name, "dim")
    if binding.tried:
        yield _row("tried", listing([loaded.file_name for loaded in binding.tried], 12), "dim")
    if binding.provider:
        yield _row("bound to", binding.provider.path, "green")
    elif reference.binding == STB_WEAK:
        yield _row("result", "not found, which a weak reference allows", "green")
    else:
        yield _row("result", "not found", "red")
    for loser, reason in binding.losers:
        yield _row("lost", f"{loser.path}: {reason}", "yellow")


def _row(label: str, text: str, style: str) -> Line:
    return [(f"  {label:<10}", style), text]
