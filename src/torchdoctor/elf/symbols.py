"""The dynamic symbol table is read here, and searched for names as the loader searches it.

Torch has over a hundred thousand symbols, so few become objects, and the tables of one scan share a
memory budget.
"""

from array import array
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property, lru_cache
from itertools import chain, islice
from typing import NamedTuple

from torchdoctor.core import limits
from torchdoctor.elf import constants as c
from torchdoctor.elf.image import Blocks, ElfError, ElfImage, past_limit, positions
from torchdoctor.elf.linkage import SymbolVersion, SymbolVersions
from torchdoctor.elf.relocations import Relocations

# The memory budget


class MemoryBudget:
    """The files of one scan share one budget for their tables, however many files there are."""

    def __init__(self, scale: float = 1) -> None:
        self.symbols_left = int(limits.KEPT_SYMBOLS * scale)
        self.string_bytes_left = int(limits.KEPT_STRING_BYTES * scale)
        self.shares: dict[BudgetShare, None] = {}  # oldest first
        self.blocks: Blocks = {}


class BudgetShare:
    """A share is one symbol table's part of the budget.

    `forget` drops that table, which is read again if it is needed.
    """

    def __init__(self, budget: MemoryBudget, forget: Callable[[], object]) -> None:
        self._budget = budget
        self._forget = forget
        self._symbols = self._string_bytes = 0

    @property
    def fraction(self) -> float:
        """How much of one scan's budget it takes, in symbols or in strings, whichever is more."""
        symbols, strings = self._symbols, self._string_bytes
        return max(symbols / limits.KEPT_SYMBOLS, strings / limits.KEPT_STRING_BYTES)

    def take_symbols(self, count: int) -> None:
        """If the symbols do not fit, the oldest other tables are dropped for them."""
        budget = self._budget
        budget.shares[self] = None
        while count > budget.symbols_left and (oldest := next(iter(budget.shares))) is not self:
            oldest.give_back()
        budget.symbols_left -= count
        self._symbols += count

    def take_strings(self, length: int) -> bool:
        """Strings that do not fit are refused with False, and drop no other table."""
        if length > self._budget.string_bytes_left:
            return False
        self._budget.string_bytes_left -= length
        self._string_bytes = length
        return True

    def give_back(self) -> None:
        """The table is dropped, and all that it took returns to the budget."""
        self._budget.shares.pop(self, None)
        self._budget.symbols_left += self._symbols
        self._budget.string_bytes_left += self._string_bytes
        self._symbols = self._string_bytes = 0
        self._forget()


class _StringsOnDisk:
    """A string table that does not fit the memory budget is read one string at a time."""

    def __init__(self, image: ElfImage) -> None:
        self._image = image

    def startswith(self, prefix: bytes, at: int, /) -> bool:
        """The answer is as for bytes, but a string that cannot be read never matches."""
        try:
            return (self._image.string(at) + b"\0").startswith(prefix)
        except ElfError:
            return False


# Indexes from a name to its symbols


_LONGEST_CHAIN = 64  # linkers aim at two or three symbols to a bucket
_DIGITS = b"0123456789abcdefghijklmnopqrstuv"
_LOW_BITS = bytes(_DIGITS[byte & 31] for byte in range(256))
_HIGH_BITS = bytes(_DIGITS[byte >> 5] for byte in range(256))
_LOWEST_BIT = b"\0\1" * 128
_BIT = [1 << place for place in range(64)]
_SEED, _SEED_DIGITS = 5381, b"4v2"
_MOST_DIGITS = 600  # Python can be set to refuse longer numbers


@lru_cache(maxsize=1 << 14)
def gnu_hash(name: bytes) -> int:
    """DT_GNU_HASH files a name under this 32-bit code."""
    if len(name) > _MOST_DIGITS:
        code = _SEED
        for byte in name:
            code = (code * 33 + byte) & 0xFFFFFFFF
        return code
    # The loop above reads the name as a number in base 33, which int() does five times as fast.
    low = int(_SEED_DIGITS + name.translate(_LOW_BITS), 33)
    return (low + 32 * int(name.translate(_HIGH_BITS) or b"0", 33)) & 0xFFFFFFFF


def _too_many_symbols() -> ElfError:
    return past_limit(limits.SYMBOLS, "symbols")


class GnuHashTable:
    """DT_GNU_HASH is the index through which the loader finds a name among the symbols."""

    def __init__(self, image: ElfImage, address: int) -> None:
        layout = image.layout

        def table(start: int, length: int) -> bytes:
            return image.at(address + start, length, "hash table")

        bucket_count, self.first, words, shift = layout.integers("I", table(0, 16))
        if bucket_count > 2 * limits.SYMBOLS or words > limits.SYMBOLS:
            raise _too_many_symbols()
        buckets_at = 16 + words * layout.bits // 8
        chains_at = buckets_at + 4 * bucket_count
        self._buckets = layout.integers("I", table(buckets_at, 4 * bucket_count))
        last = max(self._buckets, default=0)
        self.is_empty = not last or last < self.first
        self.end = self.first  # one more than the number of the last symbol
        if self.is_empty:
            return
        if not words or words & (words - 1):
            raise ElfError("has a damaged hash table")
        for number in range(last, last + limits.HASH_CHAIN):
            if layout.integers("I", table(chains_at + 4 * (number - self.first), 4))[0] & 1:
                break
        else:
            raise past_limit(limits.HASH_CHAIN, "symbols in one hash chain")
        self.end = number + 1
        if self.end > limits.SYMBOLS:
            raise _too_many_symbols()
        chains = table(chains_at, 4 * (self.end - self.first))
        self._codes = layout.integers("I", chains)
        ends = chains[0 if layout.order == "little" else 3 :: 4].translate(_LOWEST_BIT)
        self.has_long_chain = bytes(_LONGEST_CHAIN) in ends
        self._filter = layout.integers(layout.word, table(16, buckets_at - 16))
        self._filter_shape = layout.bits, words, shift & 31

    def candidates(self, names: Iterable[bytes]) -> Iterator[tuple[bytes, int]]:
        """Each name comes with each symbol of its hash, in the loader's order."""
        words, (bits, word_count, shift) = self._filter, self._filter_shape
        word_shift, last_word, last_bit = bits.bit_length() - 1, word_count - 1, bits - 1
        buckets, codes, first = self._buckets, self._codes, self.first
        bucket_count = len(buckets)
        for name in names:
            code = gnu_hash(name)
            word = words[code >> word_shift & last_word]  # a word of the Bloom filter
            if not (word & _BIT[code & last_bit] and word & _BIT[code >> shift & last_bit]):
                continue
            number = buckets[code % bucket_count]
            while number and number >= first:
                stored = codes[number - first]
                if stored ^ code < 2:  # the lowest bit marks the end of the chain
                    yield name, number
                number = 0 if stored & 1 else number + 1


class NameIndex:
    """A name index serves a file that has only DT_HASH, or hash chains too long to walk.

    It keeps no names, because a dict of them would take twenty times the memory.
    """

    def __init__(self, names: Iterable[bytes], first: int, end: int) -> None:
        self._mask = mask = (2 << (end - first).bit_length()) - 1
        # `lasts` has each bucket's last symbol, and `earlier` the one before each. 0 means none.
        self._lasts = lasts = array("I", [0]) * (mask + 1)
        self._earlier = earlier = array("I", [0]) * end
        depths = bytearray(end)
        for number, name in enumerate(names, first):
            if not name:  # old linkers leave many nameless entries, for sections
                continue
            bucket = hash(name) & mask
            earlier[number] = other = lasts[bucket]
            lasts[bucket] = number
            if depths[other] == limits.NAMESAKES:
                raise past_limit(limits.NAMESAKES, "symbols of one name")
            depths[number] = depths[other] + 1

    def candidates(self, names: Iterable[bytes]) -> Iterator[tuple[bytes, int]]:
        """Each name comes with each symbol in its bucket, in the table's order."""
        for name in names:
            found, number = [], self._lasts[hash(name) & self._mask]
            while number:
                found.append(number)
                number = self._earlier[number]
            for number in reversed(found):
                yield name, number


# The table


_GROUP_SIZE = 1 << 14  # sets of names take many times the memory of the names
_LEAST_GLOBAL = (c.STB_LOCAL + 1) << 4  # a lower st_info is that of a local symbol
_IMPORT_WEIGHT = 4  # an import costs this many symbols, as its name and number become objects
_PLAIN_INFOS = frozenset(
    binding << 4 | kind
    for binding in (c.STB_GLOBAL, c.STB_WEAK, c.STB_GNU_UNIQUE)
    for kind in (c.STT_NOTYPE, c.STT_OBJECT, c.STT_FUNC, c.STT_TLS, c.STT_GNU_IFUNC)
)


class Symbol(NamedTuple):
    """A symbol is one entry of the dynamic table, with its name and version looked up."""

    number: int
    name: bytes
    binding: int
    type: int
    other: int
    section: int
    value: int
    versym: int
    version: SymbolVersion | None

    @property
    def visibility(self) -> int:
        """The visibility is an STV_ value from st_other, where 0 is the default."""
        return self.other & 3


class ImportGroup(NamedTuple):
    """A group holds undefined symbols that all ask for one version, or all for none."""

    version: SymbolVersion | None
    are_weak: bool
    numbers: list[int]
    names: list[bytes]


class SymbolTable:
    """A file's dynamic symbols are held as columns, with an index by name.

    Making a table can raise ElfError, and so can reading an entry or a name. A lookup cannot.
    """

    def __init__(
        self,
        image: ElfImage,
        versions: SymbolVersions,
        relocations: Relocations,
        share: BudgetShare,
    ) -> None:
        tags, layout = image.tags, image.layout
        self._image = image
        self._versions = versions.by_slot
        self.has_hash_table = c.DT_GNU_HASH in tags or c.DT_HASH in tags
        hash_table, self._first_hashed, count = _extent(image, relocations)
        if count > limits.SYMBOLS:
            raise _too_many_symbols()
        share.take_symbols(count)

        # Each field is kept as one column.
        wide = layout.bits == 64
        size, info_at = (24, 4) if wide else (16, 12)
        table = image.at(tags.get(c.DT_SYMTAB, 0), count * size, "symbols")
        self._starts = layout.column("I", table, 0, size)
        self._values = layout.column(layout.word, table, 8 if wide else 4, size)
        self._infos, self._others = table[info_at::size], table[info_at + 1 :: size]
        self._sections = layout.column("H", table, info_at + 2, size)
        del table

        # The loader ignores DT_VERSYM in a file that neither defines nor needs a version.
        self.is_versioned = c.DT_VERSYM in tags and bool(versions.defined or versions.needed)
        self._versyms = (
            layout.integers("H", image.at(tags[c.DT_VERSYM], count * 2, "versions"))
            if self.is_versioned
            else b"\1" * count
        )
        # The loader never reads DT_STRSZ, so a file may load although that size is wrong.
        last = max(self._starts, default=None)
        length = 0 if last is None else last + len(image.string(last)) + 1
        self._strings: bytes | _StringsOnDisk = (
            image.at(tags.get(c.DT_STRTAB, 0), length, "strings")
            if share.take_strings(length)
            else _StringsOnDisk(image)
        )
        self._undefined_numbers = self._find_undefined()
        share.take_symbols(_IMPORT_WEIGHT * len(self._undefined_numbers))
        self.imports = list(self._group_imports())
        self._index: GnuHashTable | NameIndex
        if hash_table and not hash_table.has_long_chain:
            self._index = hash_table
        else:
            names = self._names(range(self._first_hashed, count), limits.INDEXED_BYTES)
            self._index = NameIndex(names, self._first_hashed, count)
        self._plain_exports: dict[frozenset[int], set[bytes]] = {}
        # These files were last seen to supply all of the import group that has this index.
        self.suppliers: dict[int, set[ElfImage]] = {}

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
        """Every import becomes a Symbol here. The `imports` groups are cheaper."""
        return [self[number] for number in self._undefined_numbers]

    @property
    def imports_tls(self) -> bool:
        """A file that imports a thread-local variable has an undefined STT_TLS symbol."""
        infos = set(map(self._infos.__getitem__, self._undefined_numbers))
        return any(info & 15 == c.STT_TLS for info in infos)

    def hashed_names(self, prefix: bytes = b"") -> Iterator[bytes]:
        """The hashed names are those that a lookup can reach, defined or not."""
        numbers = self._starting_with(prefix, range(self._first_hashed, len(self)))
        return self._names(numbers, limits.INDEXED_BYTES)

    def hashed(self, names: Iterable[bytes]) -> dict[bytes, list[int]]:
        """Each name that a lookup reaches maps to its entries, one for each version."""
        entries: dict[bytes, list[int]] = {}
        for name, number in self._index.candidates(names):
            if self._strings.startswith(name + b"\0", self._starts[number]):
                entries.setdefault(name, []).append(number)
        return entries

    def named(self, name: bytes) -> list[Symbol]:
        """The entries include those, such as imports, that no lookup would reach."""
        unhashed = self._starting_with(name + b"\0", range(self._first_hashed))
        numbers = [*islice(unhashed, limits.NAMESAKES), *self.hashed([name]).get(name, [])]
        return [self[number] for number in numbers]

    def without_plain_exports(self, names: set[bytes], versyms: frozenset[int]) -> set[bytes]:
        """The names that remain are those that this table is not certain to supply.

        A name is supplied if it has an entry with one of `versyms`, and that entry and all before
        it are ordinary definitions.
        """
        known = self._plain_exports.setdefault(versyms, set())
        if len(known) > 2 * _GROUP_SIZE:
            known.clear()
        if not (names := names - known):
            return names
        infos, others, sections, values = self._infos, self._others, self._sections, self._values
        starts, is_at, own_versyms = self._starts, self._strings.startswith, self._versyms
        unusual = None  # a name's entries come one after another
        for name, n in self._index.candidates(names):
            if name == unusual or not is_at(name + b"\0", starts[n]):
                continue
            if not (infos[n] in _PLAIN_INFOS and sections[n] and values[n]) or others[n]:
                unusual = name
            elif own_versyms[n] in versyms:
                known.add(name)
        return names - known

    def _starting_with(self, prefix: bytes, numbers: range) -> Iterator[int]:
        starts, is_at = self._starts, self._strings.startswith
        return (number for number in numbers if is_at(prefix, starts[number]))

    def _names(self, numbers: Iterable[int], limit: int = limits.IMPORT_BYTES) -> Iterator[bytes]:
        strings, total = self._strings if isinstance(self._strings, bytes) else b"", 0
        for at in map(self._starts.__getitem__, numbers):
            name = strings[at : strings.find(0, at)] if strings else self._image.string(at)
            if (total := total + len(name)) > limit:
                raise past_limit(limit, "bytes for the names of its symbols")
            yield name

    def _find_undefined(self) -> list[int]:
        infos, sections = self._infos, self._sections
        # Linkers put all imports, and nothing else, before the hashed symbols.
        first = min(self._first_hashed, len(sections), limits.IMPORTS)
        if first < 1 or any(sections[1:first]) or min(infos[1:first], default=255) < _LEAST_GLOBAL:
            first = 1
        later = (first + number for number in positions(sections[first:], c.SHN_UNDEF))
        wanted = (number for number in later if infos[number] >= _LEAST_GLOBAL)
        numbers = [*range(1, first), *islice(wanted, limits.IMPORTS + 1)]
        if len(numbers) > limits.IMPORTS:
            raise past_limit(limits.IMPORTS, "undefined symbols")
        return numbers

    def _group_imports(self) -> Iterator[ImportGroup]:
        versyms, infos = self._versyms, self._infos
        by_kind: defaultdict[tuple[int, bool], list[int]] = defaultdict(list)
        for number in self._undefined_numbers:
            by_kind[versyms[number] & 0x7FFF, infos[number] >> 4 == c.STB_WEAK].append(number)
        names = self._names(chain.from_iterable(by_kind.values()))
        for (slot, are_weak), numbers in by_kind.items():
            for start in range(0, len(numbers), _GROUP_SIZE):
                group = numbers[start : start + _GROUP_SIZE]
                version = self._versions.get(slot)
                yield ImportGroup(version, are_weak, group, list(islice(names, len(group))))


def _extent(image: ElfImage, relocations: Relocations) -> tuple[GnuHashTable | None, int, int]:
    """The result is the GNU hash table, the first hashed symbol and the number of symbols.

    No dynamic entry gives that number, so it comes from a hash table or the relocations.
    """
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
