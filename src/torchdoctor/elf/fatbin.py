"""The architectures of the GPU code in a file, from its headers alone.

nvcc makes one container for each source file, with one entry for each target. The driver picks
an entry from each container by itself. NVIDIA does not document the layout.
"""

import struct
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from torchdoctor.core import limits
from torchdoctor.elf.image import ElfError, ElfImage
from torchdoctor.elf.named_sections import named_sections

_MAGIC = 0xBA55ED50
_CONTAINER = struct.Struct("<I2xHQ")  # magic, header size, size of the entries
# Kind, header size, payload size, version, architecture, flags, and size when unpacked.
_ENTRY = struct.Struct("<H2xIQ8xHHI8xQ8xQ")
_EMPTY_CUBIN = range(512, 2048)  # seen: 872 to 1,640 bytes, and from 2,600 with a kernel
_PTX, _CUBIN = 1, 2
_ARCH_SPECIFIC, _FAMILY_SPECIFIC = 0x100000, 0x200000
_MAX_PADDING = 4096


class Target(NamedTuple):
    capability: tuple[int, int]
    suffix: str = ""  # "a" for that capability alone, "f" for its family
    ptx: tuple[int, int] | None = None  # the version of its language; None for machine code

    def __str__(self) -> str:
        major, minor = self.capability
        return f"{'compute' if self.ptx else 'sm'}_{major}{minor}{self.suffix}"


Containers = Counter[frozenset[Target]]  # how many containers have each set of targets


def read_containers(image: ElfImage) -> Containers:
    """Empty for a file with no GPU code. Raises ElfError if it cannot be made out."""
    section = named_sections(image).get(".nv_fatbin")
    if section is None:
        return Counter()
    found: list[dict[Target, int]] = []
    walk = _Walk(image)
    at, end = section.sh_offset, section.sh_offset + section.sh_size
    while (at := walk.past_padding(at, end)) < end:
        magic, header_size, size = walk.header(_CONTAINER, at, end)
        if magic != _MAGIC or header_size < _CONTAINER.size or at + header_size + size > end:
            raise _unknown()
        start, at = at + header_size, at + header_size + size
        if sizes := dict(walk.entries(start, at)):
            found.append(sizes)
    # When nvcc links, it puts a container with no kernels first, often for its default target.
    if found and all(not target.ptx and size in _EMPTY_CUBIN for target, size in found[0].items()):
        del found[0]
    return Counter(map(frozenset, found))


class _Walk:
    def __init__(self, image: ElfImage) -> None:
        self._image = image
        self._reads_left = limits.FATBIN_HEADERS

    def header(self, record: struct.Struct, at: int, end: int) -> tuple[int, ...]:
        if at + record.size > end:
            raise _unknown()
        return record.unpack(self._read(at, record.size))

    def past_padding(self, start: int, end: int) -> int:
        # In steps of a container's header, so that no payload is read.
        for at in range(start, min(end, start + _MAX_PADDING), _CONTAINER.size):
            data = self._read(at, min(_CONTAINER.size, end - at))
            if rest := data.lstrip(b"\0"):
                return at + len(data) - len(rest)
        if end - start > _MAX_PADDING:
            raise _unknown()
        return end

    def entries(self, at: int, end: int) -> Iterator[tuple[Target, int]]:
        while at < end:
            fields = self.header(_ENTRY, at, end)
            kind, header_size, size, minor, major, arch, flags, unpacked = fields
            at += header_size + size
            if header_size < _ENTRY.size or at > end:
                raise _unknown()
            if kind in (_PTX, _CUBIN):
                suffix = "a" if flags & _ARCH_SPECIFIC else "f" if flags & _FAMILY_SPECIFIC else ""
                ptx = (major, minor) if kind == _PTX else None
                yield Target(divmod(arch, 10), suffix, ptx), unpacked or size

    def _read(self, at: int, length: int) -> bytes:
        self._reads_left -= 1
        if self._reads_left < 0:
            raise ElfError(f"has more than {limits.FATBIN_HEADERS:,} pieces of GPU code")
        return self._image.read(at, length, "GPU code", exactly=True)


def _unknown() -> ElfError:
    return ElfError("has GPU code that is damaged, or in an unknown format")
