"""Relocation binds every reference of a new object, and keeps the failures that are causes."""

from collections.abc import Callable, Iterable, Iterator
from functools import cached_property
from itertools import chain, islice

from torchdoctor.core import limits, memory
from torchdoctor.elf import constants as c
from torchdoctor.elf.image import ElfError, ElfImage
from torchdoctor.elf.linkage import SymbolVersion
from torchdoctor.elf.relocations import SymbolUse
from torchdoctor.elf.symbols import Symbol, SymbolTable
from torchdoctor.loader.binding import Resolution, is_lazy, lookup_scope, resolve_symbols
from torchdoctor.loader.build import LoaderBuild
from torchdoctor.loader.faults import UnboundSymbol
from torchdoctor.loader.objects import LoadedObject

_BASE_VERSYMS = frozenset({0, 1, 2})  # what an unversioned reference takes at once


class VisibleObjects:
    """An object is visible if one load's symbols can come from it."""

    def __init__(self, scopes: list[list[LoadedObject]]) -> None:
        self.members = dict.fromkeys(member for scope in scopes for member in scope)
        self.named: dict[str | None, list[LoadedObject]] = {}
        for member in self.members:
            for name in member.names:
                self.named.setdefault(name, []).append(member)

    @cached_property
    def images(self) -> set[ElfImage]:
        """The members' files stay the same from one modelled process to the next."""
        return {member.elf.image for member in self.members}

    def dependencies_of(self, loaded: LoadedObject) -> list[LoadedObject]:
        """An object's direct dependencies count only if they are in scope."""
        return [dependency for dependency in loaded.dependencies if dependency in self.members]

    def unnamed_sources(self, requester: LoadedObject) -> Iterator[LoadedObject]:
        """An object may supply a symbol although the requester does not name it.

        The host comes first, as it gives an extension its API, and then the dependencies'
        dependencies.
        """
        host = next(iter(self.members))
        for source in chain([host], host.dependencies[:1], requester.closure_in_turn()):
            if source in self.members:
                yield source


class Relocator:
    """A relocator binds the objects of one process, and counts the references that it checks."""

    def __init__(self, build: LoaderBuild, named: Callable[[str], LoadedObject | None]) -> None:
        self._build = build
        self._named = named
        self.checked = 0
        self.undecided = 0

    def relocate(
        self, requester: LoadedObject, visible: VisibleObjects, lazy: bool
    ) -> Iterator[UnboundSymbol]:
        """An object's unbound symbols are yielded, less those that another fault explains."""
        symbols = requester.elf.symbols
        requester.bound_among = visible.members
        is_program = requester.place.via == "program"
        copied = requester.elf.relocations.symbols(SymbolUse.COPY) if is_program else []
        copies = [symbols[number] for number in copied]
        self.checked += sum(len(imports.names) for imports in symbols.imports) + len(copies)
        reported = {True: 0, False: 0}  # fatal faults and lazy ones are counted apart
        doubtful = _doubtful_references(requester, visible, self._build, self._is_lost)
        while (batch := list(islice(doubtful, limits.UNBOUND_SYMBOLS))) or copies:
            for fault in self._faults(requester, self._failures(requester, batch, copies), lazy):
                reported[fault.fatal] += 1
                if reported[fault.fatal] <= limits.UNBOUND_SYMBOLS:
                    yield fault
            copies = []

    def still_unbound(self, fault: UnboundSymbol) -> bool:
        """A lazy reference is looked up at its first call, in scopes that may have grown."""
        (resolution,) = resolve_symbols([fault.symbol], lookup_scope(fault.requester), self._build)
        return resolution.provider is None

    def _is_lost(self, version: SymbolVersion) -> bool:
        """A version is lost with a library that did not load, which is a fault of its own."""
        return bool(version.file and self._named(version.file) is None)

    def _failures(
        self, requester: LoadedObject, references: list[Symbol], copies: list[Symbol]
    ) -> list[Resolution]:
        scope = lookup_scope(requester)
        others = (member for member in scope if member is not requester)
        resolutions = chain(
            resolve_symbols(references, scope, self._build),
            resolve_symbols(copies, others, self._build),
        )
        return sorted(filter(_is_failure, resolutions), key=lambda failure: failure.reference)

    def _faults(
        self, requester: LoadedObject, failures: list[Resolution], lazy: bool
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
                continue  # the symbol is from a library that did not load
            if provider is None and has_gap:
                self.undecided += 1
                continue
            if provider and version and not version.flags & c.VER_FLG_WEAK:
                versions = provider.elf.versions
                if versions.defined and not versions.defines(version):
                    continue  # the missing version is the cause, and has been reported
            is_deferred = lazy and is_lazy(requester, reference, self._build)
            yield UnboundSymbol(requester, provider, reference, stopped_at, fatal=not is_deferred)


def _is_failure(resolution: Resolution) -> bool:
    is_required = resolution.reference.binding != c.STB_WEAK
    return resolution.provider is None and (is_required or resolution.stopped_at is not None)


def _doubtful_references(
    requester: LoadedObject,
    visible: VisibleObjects,
    build: LoaderBuild,
    is_lost: Callable[[SymbolVersion], bool],
) -> Iterator[Symbol]:
    """The references that are certain to bind are set aside in bulk, and the rest are yielded.

    Nearly all are certain. Whether a reference binds does not depend on which object wins, so the
    likeliest is asked first. Whatever is left needs the loader's own lookup.
    """
    symbols = requester.elf.symbols
    for group, (version, are_weak, numbers, names) in enumerate(symbols.imports):
        if version and is_lost(version):
            continue
        if version:
            left = _lacking_version(set(names), version, visible, build)
        elif are_weak:  # a weak reference can fail only through its version
            continue
        elif group in symbols.suppliers and symbols.suppliers[group] <= visible.images:
            continue  # another process had the same files, as in a trial or an audit
        else:
            likeliest = _largest_first(visible.dependencies_of(requester))
            left, used = _lacking(set(names), chain(likeliest, visible.unnamed_sources(requester)))
            if not left:
                symbols.suppliers[group] = used
        for number, name in zip(numbers, names, strict=True) if left else ():
            if name in left:
                memory.check()
                yield symbols[number]


def _largest_first(providers: list[LoadedObject]) -> list[LoadedObject]:
    return sorted(providers, key=lambda provider: -len(_table(provider) or ()))


def _lacking(
    names: set[bytes], providers: Iterable[LoadedObject]
) -> tuple[set[bytes], set[ElfImage]]:
    """The result is the names that are left, and the files that supply the others."""
    used = set()
    for provider in providers:
        if table := _table(provider):
            wanted, names = len(names), table.without_plain_exports(names, _BASE_VERSYMS)
            if len(names) < wanted:
                used.add(provider.elf.image)
            if not names:
                break
    return names, used


def _lacking_version(
    names: set[bytes], version: SymbolVersion, visible: VisibleObjects, build: LoaderBuild
) -> set[bytes]:
    # A lookup can stop early only at the file that the version names.
    named = visible.named.get(version.file, [])
    table = _table(named[0]) if len(named) == 1 else None
    if table is None or not table.is_versioned:
        return names
    names = _lacking_in(named[0], names, version)
    if names and not build.stops_at_version_file:
        # What was in libpthread and libdl is now in their dependency, libc.
        for provider in visible.dependencies_of(named[0]):
            names = _lacking_in(provider, names, version)
    return names


def _lacking_in(provider: LoadedObject, names: set[bytes], version: SymbolVersion) -> set[bytes]:
    table = _table(provider) if names else None
    if table and table.is_versioned and (versyms := provider.elf.versions.versyms_of(version)):
        return table.without_plain_exports(names, versyms)
    return names


def _table(provider: LoadedObject) -> SymbolTable | None:
    try:
        return provider.elf.symbols
    except ElfError:  # the damage is reported when that object is relocated
        return None
