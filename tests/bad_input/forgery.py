"""Libraries whose tables say whatever a test wants."""

import struct

from fixtures import mutate
from torchdoctor.elf import constants as c

GIGABYTE = 1 << 30


class Forgery:
    """A library that maps a further gigabyte of its own file, which is a hole until it is used."""

    def __init__(self, path):
        self.path = path
        self._next = 1 << 20
        at, _ = next(mutate.segments(path, mutate.PT_GNU_STACK))
        header = struct.pack("<II6Q", c.PT_LOAD, 6, *[self._next] * 3, GIGABYTE, GIGABYTE, 4096)
        mutate.poke(path, at, header)

    def finish(self):
        mutate.cut(self.path, 2 * GIGABYTE)

    def add(self, data):
        """Gives the address, which is also the offset."""
        mutate.poke(self.path, address := self._next, data)
        self._next += len(data) + -len(data) % 8
        return address

    def tag(self, tag):
        return mutate.dynamic_entry(self.path, tag)[1]

    def set_tag(self, tag, value):
        at, _ = mutate.dynamic_entry(self.path, tag)
        mutate.poke(self.path, at + 8, struct.pack("<Q", value))

    def add_string(self, text):
        return self.add(text + b"\0") - self.tag(c.DT_STRTAB)

    def add_entries(self, entries):
        at, (_, _, offset, _, _, size, _, _) = next(mutate.segments(self.path, c.PT_DYNAMIC))
        old = self.path.read_bytes()[offset : offset + size]
        data = b"".join(struct.pack("<QQ", *entry) for entry in entries) + old
        mutate.poke(self.path, at + 8, struct.pack("<5Q", *[self.add(data)] * 3, *[len(data)] * 2))

    def set_symbols(self, names, count=None):
        """Undefined ones, from offsets into the strings."""
        self.set_tag(c.DT_HASH, self.add(struct.pack("<4I", 1, count or len(names), 0, 0)))
        table = b"".join(struct.pack("<IB19x", name, 0x10) for name in names)
        self.set_tag(c.DT_SYMTAB, self.add(table))
