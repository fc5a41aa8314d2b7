"""Which symbols a file's relocations use, and for what."""

import enum
from array import array
from collections.abc import Iterator
from functools import cached_property

from torchdoctor.elf import constants as c
from torchdoctor.elf.image import ElfImage, positions


class Use(enum.Enum):
    DATA = enum.auto()  # anything that must be bound when the file is loaded
    CALL = enum.auto()  # through the PLT, so it may be bound at the first call
    COPY = enum.auto()
    STATIC_TLS = enum.auto()
    TLS_DESCRIPTOR = enum.auto()


_USES = {
    c.EM_X86_64: {7: Use.CALL, 5: Use.COPY, 18: Use.STATIC_TLS, 36: Use.TLS_DESCRIPTOR},
    c.EM_386: {7: Use.CALL, 5: Use.COPY, 14: Use.STATIC_TLS, 41: Use.TLS_DESCRIPTOR},
    c.EM_AARCH64: {1026: Use.CALL, 1024: Use.COPY, 1030: Use.STATIC_TLS, 1031: Use.TLS_DESCRIPTOR},
}


class Relocations:
    def __init__(self, image: ElfImage) -> None:
        self._image = image
        self._shift = 32 if image.layout.bits == 64 else 8
        self._types = _USES.get(image.header.e_machine, {})

    def uses(self, symbol_index: int) -> set[Use]:
        return self._by_symbol.get(symbol_index, set())

    def symbols(self, use: Use) -> list[int]:
        """Indexes of the symbols used in one way, other than DATA. 0 is the file itself."""
        infos, mask = self._infos, (1 << self._shift) - 1
        kinds = (number for number, kind in self._types.items() if kind is use)
        used = (infos[at] >> self._shift for kind in kinds for at in positions(infos, kind, mask))
        return list(dict.fromkeys(used))

    @property
    def highest_symbol(self) -> int:
        return max(self._infos, default=0) >> self._shift

    @cached_property
    def _by_symbol(self) -> dict[int, set[Use]]:
        mask = (1 << self._shift) - 1
        uses: dict[int, set[Use]] = {}
        for info in set(self._infos):
            if kind := info & mask:  # type 0 does nothing
                uses.setdefault(info >> self._shift, set()).add(self._types.get(kind, Use.DATA))
        return uses

    @cached_property
    def _infos(self) -> "array[int]":
        """The r_info values, in file order."""
        layout = self._image.layout
        infos, width = array(layout.word), layout.bits // 8
        for address, length, words in self._tables():
            data = self._image.at(address, length, "relocations")
            infos += layout.column(layout.word, data, width, words * width)
        return infos

    def _tables(self) -> Iterator[tuple[int, int, int]]:
        tags = self._image.tags
        for start, size, count, words in (
            (c.DT_RELA, c.DT_RELASZ, c.DT_RELACOUNT, 3),
            (c.DT_REL, c.DT_RELSZ, c.DT_RELCOUNT, 2),
        ):
            if start in tags:
                # The leading relative relocations name no symbol, and are most of the table.
                length = tags.get(size, 0)
                skipped = min(length, tags.get(count, 0) * words * self._image.layout.bits // 8)
                yield tags[start] + skipped, length - skipped, words
        if c.DT_JMPREL in tags:
            words = 2 if tags.get(c.DT_PLTREL) == c.DT_REL else 3
            yield tags[c.DT_JMPREL], tags.get(c.DT_PLTRELSZ, 0), words
