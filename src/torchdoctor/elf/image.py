"""An ELF file as the loader sees it: the header, the program headers and what they map.

Section headers are never read here. A file loads without them, and patchers leave them stale.
"""

from collections.abc import Callable
from functools import cached_property

from torchdoctor.core import limits
from torchdoctor.elf import constants as c
from torchdoctor.elf.layout import Header, Layout, Segment

Read = Callable[[int, int], bytes]  # (offset, length) to at most that many bytes
Blocks = dict[tuple[Read, int], bytes]  # by file and number, oldest first

_BLOCK = 4096
_DYNAMIC = "dynamic section"


class ElfError(Exception):
    """The bytes are not a well-formed ELF file. The text completes "the file ..."."""


def past_limit(limit: int, what: str) -> ElfError:
    return ElfError(f"claims more than {limit:,} {what}, which is far beyond any real library")


class ElfImage:
    """Reads on first use, so that a file can be judged by its header alone."""

    def __init__(self, read: Read, size: int, blocks: Blocks | None = None) -> None:
        """`blocks` is a cache that the images of one scan share."""
        self._read = read
        self.size = size
        self._blocks = {} if blocks is None else blocks

    @cached_property
    def head(self) -> bytes:
        """The first bytes of the file, whatever it is."""
        return self._block(0)

    @cached_property
    def layout(self) -> Layout:
        if not self.head.startswith(c.ELF_MAGIC) or len(self.head) < 6:
            raise ElfError("is not an ELF file")
        elf_class, encoding = self.head[4:6]
        if elf_class not in (1, 2) or encoding not in (1, 2):
            raise ElfError("has a damaged ELF header")
        return Layout(32 * elf_class, "little" if encoding == 1 else "big")

    @cached_property
    def header(self) -> Header:
        record = self.layout.header
        return Header(*record.unpack(self.read(0, record.size, "ELF header")))

    @cached_property
    def segments(self) -> tuple[Segment, ...]:
        header, size = self.header, self.layout.segment.size
        if header.e_phnum and header.e_phentsize != size:
            raise ElfError("has program headers of the wrong size")
        if header.e_phnum > limits.PROGRAM_HEADERS:
            raise past_limit(limits.PROGRAM_HEADERS, "program headers")
        data = self.read(header.e_phoff, header.e_phnum * size, "program headers")
        return tuple(self.layout.unpack_segment(data, at) for at in range(0, len(data), size))

    @cached_property
    def loads(self) -> tuple[Segment, ...]:
        return tuple(segment for segment in self.segments if segment.p_type == c.PT_LOAD)

    def segment(self, p_type: int) -> Segment | None:
        """The last header of a type, which is the one that the loader keeps."""
        return next((s for s in reversed(self.segments) if s.p_type == p_type), None)

    @cached_property
    def dynamic(self) -> tuple[tuple[int, int], ...]:
        """The (tag, value) entries before the first DT_NULL."""
        segment = self.segment(c.PT_DYNAMIC)
        if segment is None or not segment.p_filesz:
            return ()
        # The loader goes by that DT_NULL, whatever size the segment claims.
        record, start = self.layout.dynamic_entry, self.offset_of(segment.p_vaddr, _DYNAMIC)
        entries: list[tuple[int, int]] = []
        while len(entries) <= limits.DYNAMIC_ENTRIES:
            at = start + len(entries) * record.size
            count = max(1, min(_BLOCK - at % _BLOCK, self.size - at) // record.size)
            for tag, value in record.iter_unpack(self.read(at, count * record.size, _DYNAMIC)):
                if tag == c.DT_NULL:
                    return tuple(entries)
                entries.append((tag, value))
        raise past_limit(limits.DYNAMIC_ENTRIES, "dynamic entries")

    @cached_property
    def tags(self) -> dict[int, int]:
        return dict(self.dynamic)

    def offset_of(self, address: int, what: str) -> int:
        for load in reversed(self.loads):
            if load.p_vaddr <= address < load.p_vaddr + load.p_filesz:
                return address - load.p_vaddr + load.p_offset
        raise ElfError(f"has its {what} outside every segment")

    def at(self, address: int, length: int, what: str) -> bytes:
        return self.read(self.offset_of(address, what), length, what) if length else b""

    def read(self, offset: int, length: int, what: str, *, exactly: bool = False) -> bytes:
        """A small piece is read with the block around it, unless `exactly`."""
        if offset + length > self.size:
            raise ElfError(f"ends before the end of its {what}")
        if length > limits.TABLE_BYTES:
            raise ElfError(f"claims more than {limits.TABLE_BYTES >> 20} MB for its {what}")
        index, start = divmod(offset, _BLOCK)
        if start + length <= _BLOCK and not exactly:
            data = self._block(index)[start : start + length]
        else:
            data = self._checked_read(offset, length)
        if len(data) < length:
            raise ElfError("was cut short while it was being read")
        return data

    def string(self, index: int, limit: int = limits.STRING_BYTES) -> bytes:
        """One string of the dynamic string table, without reading the whole table."""
        if c.DT_STRTAB not in self.tags:
            raise ElfError("has no string table")
        block, start = divmod(self.offset_of(self.tags[c.DT_STRTAB] + index, "strings"), _BLOCK)
        data = self._block(block)[start:]
        while (end := data.find(0)) < 0 and len(data) <= limit:
            block += 1
            if not (more := self._block(block)):
                raise ElfError("has a string with no end")
            data += more
        if not 0 <= end <= limit:
            raise past_limit(limit, "bytes for one name")
        return data[:end]

    def _block(self, index: int) -> bytes:
        key = self._read, index
        if key not in self._blocks:
            if len(self._blocks) >= limits.KEPT_BLOCKS:
                del self._blocks[next(iter(self._blocks))]
            offset = index * _BLOCK
            self._blocks[key] = self._checked_read(offset, _BLOCK) if offset < self.size else b""
        return self._blocks[key]

    def _checked_read(self, offset: int, length: int) -> bytes:
        try:
            return self._read(offset, length)
        except OSError as error:
            raise ElfError(f"cannot be read: {error.strerror}") from error
