"""The symbol versions that a file defines and needs."""

from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple

from torchdoctor.core import limits
from torchdoctor.core.values import frozen
from torchdoctor.elf import constants as c
from torchdoctor.elf.image import ElfError, ElfImage, past_limit
from torchdoctor.elf.strings import LinkageNames


class Version(NamedTuple):
    name: str
    hash: int
    slot: int  # what DT_VERSYM calls it
    flags: int
    file: str | None = None  # for a needed version, the library that should define it
    hidden: bool = False


@frozen
class Versions:
    defined: tuple[Version, ...]
    needed: tuple[Version, ...]

    @cached_property
    def by_slot(self) -> dict[int, Version]:
        # The base definition only names the file: its symbols count as unversioned.
        named = [version for version in self.defined if not version.flags & c.VER_FLG_BASE]
        return {version.slot: version for version in (*self.needed, *named)}

    @cached_property
    def _keys(self) -> set[tuple[str, int]]:
        return {(version.name, version.hash) for version in self.defined}

    @cached_property
    def _slots(self) -> dict[tuple[str, int], list[int]]:
        slots: dict[tuple[str, int], list[int]] = {}
        for slot, version in self.by_slot.items():
            slots.setdefault((version.name, version.hash), []).append(slot)
        return slots

    def slots_of(self, version: Version) -> list[int]:
        """What this file's symbols call another file's version."""
        return self._slots.get((version.name, version.hash), [])

    def defines(self, version: Version) -> bool:
        return (version.name, version.hash) in self._keys


def read_versions(image: ElfImage) -> Versions:
    name = LinkageNames(image)
    return Versions(tuple(_defined(image, name)), tuple(_needed(image, name)))


def _defined(image: ElfImage, name: LinkageNames) -> Iterator[Version]:
    for address, fields in _chain(image, image.tags.get(c.DT_VERDEF), "HHHHIII"):
        vd_version, vd_flags, vd_ndx, _, vd_hash, vd_aux, _ = fields
        _check_format(vd_version)
        (vda_name,) = image.layout.record("I").unpack(image.at(address + vd_aux, 4, "versions"))
        yield Version(name(vda_name), vd_hash, vd_ndx & 0x7FFF, vd_flags)


def _needed(image: ElfImage, name: LinkageNames) -> Iterator[Version]:
    count = 0
    for address, fields in _chain(image, image.tags.get(c.DT_VERNEED), "HHIII"):
        vn_version, _, vn_file, vn_aux, _ = fields
        if not count:  # the loader looks at the first only
            _check_format(vn_version)
        file = name(vn_file)
        for _, (vna_hash, flags, other, vna_name, _) in _chain(image, address + vn_aux, "IHHII"):
            count += 1
            if count > limits.VERSIONS:
                raise past_limit(limits.VERSIONS, "versions")
            hidden = bool(other & c.VERSYM_HIDDEN)
            yield Version(name(vna_name), vna_hash, other & 0x7FFF, flags, file, hidden)


def _check_format(number: int) -> None:
    if number != 1:
        raise ElfError("has damaged version records")


def _chain(
    image: ElfImage, address: int | None, fields: str
) -> Iterator[tuple[int, tuple[int, ...]]]:
    """Records whose last field is the distance to the next one."""
    if address is None:
        return
    record = image.layout.record(fields)
    for _ in range(limits.VERSIONS):
        values = record.unpack(image.at(address, record.size, "versions"))
        yield address, values
        if not values[-1]:
            return
        address += values[-1]
    raise past_limit(limits.VERSIONS, "versions")
