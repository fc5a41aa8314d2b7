"""The dynamic symbol table. Torch has over a hundred thousand symbols, so few become objects."""

from collections.abc import Iterable, Iterator
from functools import cached_property
from typing import NamedTuple

from torchdoctor.elf import constants as c
from torchdoctor.elf.gnu_hash import GnuHashTable
from torchdoctor.elf.image import ElfError, ElfImage, positions
from torchdoctor.elf.relocations import Relocations
from torchdoctor.elf.versions import Version, Versions

_PLAIN_INFOS = frozenset(
    binding << 4 | kind
    for binding in (c.STB_GLOBAL, c.STB_WEAK, c.STB_GNU_UNIQUE)
    for kind in (c.STT_NOTYPE, c.STT_OBJECT, c.STT_FUNC, c.STT_TLS, c.STT_GNU_IFUNC)
)


class Symbol(NamedTuple):
    number: int
    name: bytes
    binding: int
    type: int
    other: int
    section: int
    value: int
    versym: int
    version: Version | None

    @property
    def visibility(self) -> int:
        return self.other & 3


class Imports(NamedTuple):
    """The undefined symbols that ask for one version, or for none."""

    version: Version | None
    numbers: list[int]
    names: list[bytes]


class SymbolTable:
    """Only making one can raise ElfError, or asking for a number that it does not have."""

    def __init__(self, image: ElfImage, versions: Versions, relocations: Relocations) -> None:
        tags, layout = image.tags, image.layout
        self._versions = versions.by_slot
        self.has_hash_table = c.DT_GNU_HASH in tags or c.DT_HASH in tags
        self._index, self._first_hashed, count = _extent(image, relocations)

        # One column for each field.
        wide = layout.bits == 64
        size, info_at = (24, 4) if wide else (16, 12)
        table = image.at(tags.get(c.DT_SYMTAB, 0), count * size, "symbols")
        self._starts = layout.column("I", table, 0, size)
        self._values = layout.column(layout.word, table, 8 if wide else 4, size)
        self._infos, self._others = table[info_at::size], table[info_at + 1 :: size]
        self._sections = layout.column("H", table, info_at + 2, size)

        # The loader ignores DT_VERSYM in a file that neither defines nor needs a version.
        self.is_versioned = c.DT_VERSYM in tags and bool(versions.defined or versions.needed)
        self._versyms = (
            layout.integers("H", image.at(tags[c.DT_VERSYM], count * 2, "versions"))
            if self.is_versioned
            else b"\1" * count
        )
        # The loader never reads DT_STRSZ, so a file may be good although that is wrong.
        last = max(self._starts, default=None)
        length = 0 if last is None else last + len(image.string(last)) + 1
        self._strings = image.at(tags.get(c.DT_STRTAB, 0), length, "strings")
        self._plain_exports: dict[frozenset[int], set[bytes]] = {}

    def __len__(self) -> int:
        return len(self._starts)

    def __getitem__(self, number: int) -> Symbol:
        if number >= len(self):
            raise ElfError("has a relocation for a symbol that does not exist")
        (name,), info, versym = self._names([number]), self._infos[number], self._versyms[number]
        place = self._others[number], self._sections[number], self._values[number]
        version = self._versions.get(versym & 0x7FFF)
        return Symbol(number, name, info >> 4, info & 15, *place, versym, version)

    @cached_property
    def undefined(self) -> list[Symbol]:
        return [self[number] for number in self._undefined_numbers]

    @cached_property
    def imports(self) -> list[Imports]:
        by_slot: dict[int, list[int]] = {}
        for number in self._undefined_numbers:
            by_slot.setdefault(self._versyms[number] & 0x7FFF, []).append(number)
        return [
            Imports(self._versions.get(slot), numbers, self._names(numbers))
            for slot, numbers in by_slot.items()
        ]

    @property
    def imports_tls(self) -> bool:
        return any(self._infos[number] & 15 == c.STT_TLS for number in self._undefined_numbers)

    @cached_property
    def hashed_names(self) -> list[bytes]:
        """The names that a lookup can reach, defined or not."""
        return self._names(range(self._first_hashed, len(self)))

    def hashed(self, names: Iterable[bytes]) -> Iterator[tuple[bytes, list[int]]]:
        """Each of the names that a lookup reaches, with its entries: one for each version."""
        index, starts, is_at = self._index, self._starts, self._strings.startswith
        for name in index.admitted(names) if index else names:
            numbers = index.numbers(name) if index else None
            if numbers is None:
                numbers = self._by_name.get(name)
            elif len(numbers) != 1 or not is_at(name + b"\0", starts[numbers[0]]):
                numbers = [n for n in numbers if is_at(name + b"\0", starts[n])]
            if numbers:
                yield name, numbers

    def named(self, name: bytes) -> list[Symbol]:
        unhashed = enumerate(self._names(range(self._first_hashed)))
        numbers = [number for number, other in unhashed if other == name]
        return [self[n] for n in numbers + dict(self.hashed([name])).get(name, [])]

    def without_plain_exports(self, names: set[bytes], versyms: frozenset[int]) -> set[bytes]:
        """Drops each name whose entries are ordinary definitions, up to one with such a versym."""
        known = self._plain_exports.setdefault(versyms, set())
        if names <= known:
            return set()
        infos, others, sections, values = self._infos, self._others, self._sections, self._values
        for name, numbers in self.hashed(names - known):
            for n in numbers:
                if not (infos[n] in _PLAIN_INFOS and sections[n] and values[n]) or others[n]:
                    break
                if self._versyms[n] in versyms:
                    known.add(name)
                    break
        return names - known

    def _names(self, numbers: Iterable[int]) -> list[bytes]:
        strings, end_of = self._strings, self._strings.find
        return [strings[at : end_of(0, at)] for at in map(self._starts.__getitem__, numbers)]

    @cached_property
    def _undefined_numbers(self) -> list[int]:
        infos = self._infos
        numbers = positions(self._sections, c.SHN_UNDEF)
        return [number for number in numbers if number and infos[number] >> 4 != c.STB_LOCAL]

    @cached_property
    def _by_name(self) -> dict[bytes, list[int]]:
        by_name: dict[bytes, list[int]] = {}
        for number, name in enumerate(self.hashed_names, self._first_hashed):
            by_name.setdefault(name, []).append(number)
        return by_name


def _extent(image: ElfImage, relocations: Relocations) -> tuple[GnuHashTable | None, int, int]:
    """With the first hashed symbol and the number of symbols, which only the hash table gives."""
    tags = image.tags
    if c.DT_SYMTAB not in tags:
        return None, 0, 0
    if c.DT_GNU_HASH in tags:
        index = GnuHashTable(image, tags[c.DT_GNU_HASH])
        if not index.is_empty:
            return index, index.first, index.end
    elif c.DT_HASH in tags:
        count = image.layout.integers("I", image.at(tags[c.DT_HASH], 8, "hash table"))[1]
        return None, min(1, count), count
    # Nothing is exported, and then GNU ld's table does not say how many symbols are imported.
    count = relocations.highest_symbol + 1
    return None, count, count
