"""The records of ELF, in each class and byte order."""

import struct
from array import array
from collections.abc import Iterator
from functools import cache
from sys import byteorder
from typing import Literal, NamedTuple


class Header(NamedTuple):
    e_ident: bytes
    e_type: int
    e_machine: int
    e_version: int
    e_entry: int
    e_phoff: int
    e_shoff: int
    e_flags: int
    e_ehsize: int
    e_phentsize: int
    e_phnum: int
    e_shentsize: int
    e_shnum: int
    e_shstrndx: int


class Segment(NamedTuple):
    p_type: int
    p_flags: int
    p_offset: int
    p_vaddr: int
    p_paddr: int
    p_filesz: int
    p_memsz: int
    p_align: int


class Layout:
    """The record formats of one ELF class and byte order."""

    def __init__(self, bits: int, order: Literal["little", "big"]) -> None:
        self.bits = bits
        self.order = order
        self.prefix = "<" if order == "little" else ">"
        self.word: Literal["Q", "I"] = "Q" if bits == 64 else "I"
        self.header = self.record("16sHHIWWWIHHHHHH")
        self.segment = self.record("IIWWWWWW")
        self.dynamic_entry = self.record("WW")

    def record(self, fields: str) -> struct.Struct:
        """A struct format in which W stands for an address-sized word."""
        return _struct(self.prefix + fields.replace("W", self.word))

    def integers(self, code: Literal["H", "I", "Q"], data: bytes) -> "array[int]":
        values = array(code)
        values.frombytes(data[: len(data) - len(data) % values.itemsize])
        if self.order != byteorder:
            values.byteswap()
        return values

    def column(
        self, code: Literal["H", "I", "Q"], table: bytes, at: int, size: int
    ) -> "array[int]":
        """The field that lies `at` bytes into each record of a table."""
        width = array(code).itemsize
        whole = memoryview(table)[: len(table) - len(table) % width]
        return self.integers(code, whole.cast(code)[at // width :: size // width].tobytes())

    def unpack_segment(self, data: bytes, offset: int) -> Segment:
        fields = self.segment.unpack_from(data, offset)
        if self.bits == 32:  # ELF32 keeps p_flags next to last
            fields = (fields[0], fields[6], *fields[1:6], fields[7])
        return Segment(*fields)


_struct = cache(struct.Struct)


def positions(values: "array[int]", wanted: int, mask: int = -1) -> Iterator[int]:
    """Where a column's masked values equal `wanted`. A search of its lowest bytes comes first."""
    width = values.itemsize
    lowest = values.tobytes()[0 if byteorder == "little" else width - 1 :: width]
    at = -1
    while (at := lowest.find(wanted & 255, at + 1)) >= 0:
        if values[at] & mask == wanted:
            yield at
