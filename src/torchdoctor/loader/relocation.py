"""Binds every reference of a newly loaded object, and keeps the failures that are causes."""

from collections.abc import Callable, Iterator
from itertools import chain, islice

from torchdoctor.core import limits
from torchdoctor.elf import constants as c
from torchdoctor.elf.relocations import Use
from torchdoctor.elf.symbols import Symbol
from torchdoctor.loader.binding import Outcome, is_lazy, resolve, scope_of
from torchdoctor.loader.build import LoaderBuild
from torchdoctor.loader.faults import UnboundSymbol
from torchdoctor.loader.objects import LoadedObject
from torchdoctor.loader.sieve import Visible, in_doubt


class Relocator:
    def __init__(self, build: LoaderBuild, named: Callable[[str], LoadedObject | None]) -> None:
        self._build = build
        self._named = named
        self.checked = 0
        self.undecided = 0

    def relocate(
        self, requester: LoadedObject, visible: Visible, lazy: bool
    ) -> Iterator[UnboundSymbol]:
        symbols = requester.elf.symbols
        requester.bound_among = visible.members
        is_program = requester.place.via == "program"
        copied = requester.elf.relocations.symbols(Use.COPY) if is_program else []
        copies = [symbols[number] for number in copied]
        self.checked += sum(len(imports.names) for imports in symbols.imports) + len(copies)
        told = {True: 0, False: 0}  # by whether they are fatal
        doubtful = in_doubt(requester, visible, self._build)
        while (batch := list(islice(doubtful, limits.UNBOUND_SYMBOLS))) or copies:
            for fault in self._faults(requester, self._failures(requester, batch, copies), lazy):
                told[fault.fatal] += 1
                if told[fault.fatal] <= limits.UNBOUND_SYMBOLS:
                    yield fault
            copies = []

    def still_unbound(self, fault: UnboundSymbol) -> bool:
        """A lazy reference is looked up at its first call, in scopes that may have grown."""
        (outcome,) = resolve([fault.symbol], scope_of(fault.requester), self._build)
        return outcome.provider is None

    def _failures(
        self, requester: LoadedObject, references: list[Symbol], copies: list[Symbol]
    ) -> list[Outcome]:
        scope = scope_of(requester)
        others = (member for member in scope if member is not requester)
        outcomes = chain(
            resolve(references, scope, self._build), resolve(copies, others, self._build)
        )
        return sorted(filter(_is_failure, outcomes), key=lambda failure: failure.reference)

    def _faults(
        self, requester: LoadedObject, failures: list[Outcome], lazy: bool
    ) -> Iterator[UnboundSymbol]:
        has_gap = failures and any(
            not lookup.found and lookup.kind != "auxiliary"
            for member in requester.closure()
            for lookup in member.lookups
        )
        for reference, _, stopped_at in failures:
            if not requester.elf.relocations.uses(reference.number):
                continue
            version = reference.version
            provider = self._named(version.file) if version and version.file else None
            if provider is None and version and version.file:
                continue  # it is from a library that did not load
            if provider is None and has_gap:
                self.undecided += 1
                continue
            if provider and version and not version.flags & c.VER_FLG_WEAK:
                versions = provider.elf.versions
                if versions.defined and not versions.defines(version):
                    continue  # the missing version is the cause, and has been reported
            is_deferred = lazy and is_lazy(requester, reference, self._build)
            yield UnboundSymbol(requester, provider, reference, stopped_at, fatal=not is_deferred)


def _is_failure(outcome: Outcome) -> bool:
    is_required = outcome.reference.binding != c.STB_WEAK
    return outcome.provider is None and (is_required or outcome.stopped_at is not None)
