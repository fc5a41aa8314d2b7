"""Sets aside, in bulk, the references that are certain to bind, which is nearly all of them.

Whether a reference binds does not depend on which object wins, so the likeliest is asked first.
Whatever is left gets the loader's own lookup.
"""

from collections.abc import Iterable, Iterator

from torchdoctor.elf import constants as c
from torchdoctor.elf.image import ElfError
from torchdoctor.elf.symbols import Symbol, SymbolTable
from torchdoctor.elf.versions import Version
from torchdoctor.loader.build import LoaderBuild
from torchdoctor.loader.objects import LoadedObject

_BASE_VERSYMS = frozenset({0, 1, 2})  # what an unversioned reference takes at once


class Visible:
    """The objects that symbols can come from."""

    def __init__(self, scopes: list[list[LoadedObject]]) -> None:
        self.members = dict.fromkeys(member for scope in scopes for member in scope)
        self.named: dict[str | None, list[LoadedObject]] = {}
        for member in self.members:
            for name in member.names:
                self.named.setdefault(name, []).append(member)

    def dependencies_of(self, loaded: LoadedObject) -> list[LoadedObject]:
        return [dependency for dependency in loaded.dependencies if dependency in self.members]


def in_doubt(requester: LoadedObject, visible: Visible, build: LoaderBuild) -> Iterator[Symbol]:
    symbols = requester.elf.symbols
    for version, numbers, names in symbols.imports:
        if version is None:
            left = _lacking(set(names), visible.dependencies_of(requester))
        else:
            left = _lacking_version(set(names), version, visible, build)
        if left:
            references = (
                symbols[n] for n, name in zip(numbers, names, strict=True) if name in left
            )
            # A weak reference can fail only through its version.
            yield from (r for r in references if version or r.binding != c.STB_WEAK)


def _lacking(names: set[bytes], providers: Iterable[LoadedObject]) -> set[bytes]:
    for table in sorted(filter(None, map(_table, providers)), key=len, reverse=True):
        if names:
            names = table.without_plain_exports(names, _BASE_VERSYMS)
    return names


def _lacking_version(
    names: set[bytes], version: Version, visible: Visible, build: LoaderBuild
) -> set[bytes]:
    # A lookup can stop early only at the file that the version names.
    named = visible.named.get(version.file, [])
    table = _table(named[0]) if len(named) == 1 else None
    if table is None or not table.is_versioned:
        return names
    # What was in libpthread and libdl is now in their dependency, libc.
    further = [] if build.stops_at_version_file else visible.dependencies_of(named[0])
    for provider in named + further:
        if names and (table := _table(provider)) and table.is_versioned:
            slots = provider.elf.versions.slots_of(version)
            versyms = frozenset(slots + [slot | c.VERSYM_HIDDEN for slot in slots])
            names = table.without_plain_exports(names, versyms) if slots else names
    return names


def _table(provider: LoadedObject) -> SymbolTable | None:
    try:
        return provider.elf.symbols
    except ElfError:  # reported when that object is bound
        return None
