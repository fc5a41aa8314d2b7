"""Sets aside, in bulk, the references that are certain to bind, which is nearly all of them.

Whether a reference binds does not depend on which object wins, so the likeliest is asked first.
Whatever is left gets the loader's own lookup.
"""

from collections.abc import Iterable, Iterator

from torchdoctor.elf import constants as c
from torchdoctor.elf.image import ElfError
from torchdoctor.elf.symbols import Symbol, SymbolTable
from torchdoctor.elf.versions import Version
from torchdoctor.loader.objects import LoadedObject

_BASE_VERSYMS = frozenset({0, 1, 2})  # what an unversioned reference takes at once


class Visible:
    """The objects that symbols can come from."""

    def __init__(self, scopes: list[list[LoadedObject]]) -> None:
        self.members = dict.fromkeys(member for scope in scopes for member in scope)
        self.first_named = {name: m for m in reversed(self.members) for name in m.names}


def in_doubt(requester: LoadedObject, visible: Visible) -> Iterator[Symbol]:
    symbols = requester.elf.symbols
    for version, numbers, names in symbols.imports:
        if version is None:
            left = _lacking(set(names), (d for d in requester.dependencies if d in visible.members))
        elif version.file in requester.names:
            left = set(names)
        else:
            left = _lacking_version(set(names), version, visible)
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


def _lacking_version(names: set[bytes], version: Version, visible: Visible) -> set[bytes]:
    """The lookup can stop early only at the file that the version names, so that one is asked."""
    provider = visible.first_named.get(version.file or "")
    table = _table(provider) if provider else None
    if provider is None or table is None or not table.is_versioned:
        return names
    slots = provider.elf.versions.slots_of(version)
    versyms = frozenset(slot | hidden for slot in slots for hidden in (0, c.VERSYM_HIDDEN))
    return table.without_plain_exports(names, versyms)


def _table(provider: LoadedObject) -> SymbolTable | None:
    try:
        return provider.elf.symbols
    except ElfError:  # reported when that object is bound
        return None
