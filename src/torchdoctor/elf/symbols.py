"""The dynamic symbol table, read in bulk: torch has over a hundred thousand symbols."""

from collections.abc import KeysView
from functools import cached_property
from typing import NamedTuple

from torchdoctor.elf import constants as c
from torchdoctor.elf.image import ElfError, ElfImage
from torchdoctor.elf.relocations import Relocations
from torchdoctor.elf.versions import Version, Versions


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


class SymbolTable:
    def __init__(self, image: ElfImage, versions: Versions, relocations: Relocations) -> None:
        tags, layout = image.tags, image.layout
        self._wide = layout.bits == 64
        self._record = layout.record("IBBHQQ" if self._wide else "IIIBBH")
        self._versions = versions.by_slot
        self.has_hash_table = c.DT_GNU_HASH in tags or c.DT_HASH in tags
        self._first_hashed, count = _extent(image, relocations)
        self._table = image.at(tags.get(c.DT_SYMTAB, 0), count * self._record.size, "symbols")

        # The loader ignores DT_VERSYM in a file that neither defines nor needs a version.
        self.is_versioned = c.DT_VERSYM in tags and bool(versions.defined or versions.needed)
        versyms = image.at(tags[c.DT_VERSYM], count * 2, "versions") if self.is_versioned else b""
        self._versyms = layout.integers("H", versyms)

        strings = image.at(tags.get(c.DT_STRTAB, 0), tags.get(c.DT_STRSZ, 0), "strings")
        end_of = strings.index
        starts = layout.integers("I", self._table)[:: self._record.size // 4]
        try:
            self._names = [strings[start : end_of(0, start)] for start in starts]
        except ValueError:
            # DT_STRSZ is wrong. The loader never reads it, so the file may still be good.
            self._names = [image.string(start) for start in starts]
        halves = layout.integers("H", self._table)
        self._sections = halves[3::12] if self._wide else halves[7::8]

    def __len__(self) -> int:
        return len(self._names)

    def __getitem__(self, number: int) -> Symbol:
        if number >= len(self._names):
            raise ElfError("has a relocation for a symbol that does not exist")
        fields = self._record.unpack_from(self._table, number * self._record.size)
        if self._wide:
            _, info, other, section, value, _ = fields
        else:
            _, value, _, info, other, section = fields
        versym = self._versyms[number] if self.is_versioned else 1
        version = self._versions.get(versym & 0x7FFF)
        name = self._names[number]
        return Symbol(number, name, info >> 4, info & 15, other, section, value, versym, version)

    @cached_property
    def undefined(self) -> list[Symbol]:
        symbols = (self[n] for n, section in enumerate(self._sections) if not section and n)
        return [symbol for symbol in symbols if symbol.binding != c.STB_LOCAL]

    @property
    def hashed_names(self) -> KeysView[bytes]:
        """The names that a lookup can reach, defined or not."""
        return self._last_by_name.keys()

    def hashed(self, name: bytes) -> list[Symbol]:
        """Every entry that a lookup of `name` reaches: one for each version."""
        if name not in self._last_by_name:
            return []
        return [self[n] for n in (*self._earlier.get(name, ()), self._last_by_name[name])]

    def named(self, name: bytes) -> list[Symbol]:
        unhashed = self._names[: self._first_hashed]
        return [self[n] for n, other in enumerate(unhashed) if other == name] + self.hashed(name)

    @cached_property
    def _last_by_name(self) -> dict[bytes, int]:
        numbers = range(self._first_hashed, len(self._names))
        return dict(zip(self._names[self._first_hashed :], numbers, strict=True))

    @cached_property
    def _earlier(self) -> dict[bytes, list[int]]:
        earlier: dict[bytes, list[int]] = {}
        if len(self._last_by_name) < len(self._names) - self._first_hashed:
            for number in range(self._first_hashed, len(self._names)):
                if self._last_by_name[self._names[number]] != number:
                    earlier.setdefault(self._names[number], []).append(number)
        return earlier


def _extent(image: ElfImage, relocations: Relocations) -> tuple[int, int]:
    """The first hashed symbol and the number of symbols, which only the hash table gives."""
    tags = image.tags

    def words(address: int, count: int) -> list[int]:
        return image.layout.integers("I", image.at(address, count * 4, "hash table")).tolist()

    if c.DT_SYMTAB not in tags:
        return 0, 0
    if c.DT_GNU_HASH in tags:
        bucket_count, first, bloom_words, _ = words(tags[c.DT_GNU_HASH], 4)
        buckets = tags[c.DT_GNU_HASH] + 16 + bloom_words * image.layout.bits // 8
        last = max(words(buckets, bucket_count), default=0)
        if last and last >= first:
            while not words(buckets + 4 * (bucket_count + last - first), 1)[0] & 1:
                last += 1
            return first, last + 1
    elif c.DT_HASH in tags:
        count = words(tags[c.DT_HASH], 2)[1]
        return min(1, count), count
    # Nothing is exported, and then GNU ld's table does not say how many symbols are imported.
    count = relocations.highest_symbol + 1
    return count, count
