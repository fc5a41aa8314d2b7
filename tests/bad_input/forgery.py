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

    def add_numbered_names(self, count, width=7):
        """Gives their offsets into the strings."""
        start = self.add_string(b"\0".join(b"%0*d" % (width, number) for number in range(count)))
        return range(start, start + count * (width + 1), width + 1)

    def add_overlapping_names(self, count, longest):
        start = self.add_string(b"a" * longest)
        return range(start, start + count)

    def add_entries(self, entries):
        at, (_, _, offset, _, _, size, _, _) = next(mutate.segments(self.path, c.PT_DYNAMIC))
        old = self.path.read_bytes()[offset : offset + size]
        data = b"".join(struct.pack("<QQ", *entry) for entry in entries) + old
        mutate.poke(self.path, at + 8, struct.pack("<5Q", *[self.add(data)] * 3, *[len(data)] * 2))

    def add_needed(self, names):
        self.add_entries((c.DT_NEEDED, name) for name in names)

    def add_version_needs(self, library, names, name_hash=0):
        needs = b"".join(struct.pack("<IHHII", name_hash, 0, 2, name, 16) for name in names)
        table = struct.pack("<HHIII", 1, 1, library, 16, 0) + needs[:-4] + bytes(4)
        self.add_entries([(c.DT_VERNEED, self.add(table))])

    def set_called_symbols(self, names):
        self.set_symbols(names)
        calls = b"".join(struct.pack("<8xII8x", 7, number) for number in range(1, len(names)))
        self.set_tag(c.DT_JMPREL, self.add(calls))
        self.set_tag(c.DT_PLTRELSZ, len(calls))

    def set_symbols(self, names, count=None):
        """Undefined ones, from offsets into the strings."""
        self.set_tag(c.DT_HASH, self.add(struct.pack("<4I", 1, count or len(names), 0, 0)))
        table = b"".join(struct.pack("<IB19x", name, 0x10) for name in names)
        self.set_tag(c.DT_SYMTAB, self.add(table))
