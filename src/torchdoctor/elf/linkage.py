"""A file asks the loader for dependencies, a search path, flags and symbol versions."""

import os
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from typing import Literal, NamedTuple

from torchdoctor.core import limits
from torchdoctor.core.changes import ElfEdit, SearchPath
from torchdoctor.core.values import frozen
from torchdoctor.elf import constants as c
from torchdoctor.elf.image import ElfError, ElfImage, past_limit

DependencyKind = Literal["needed", "filter", "auxiliary"]
_KINDS: dict[int, DependencyKind] = {
    c.DT_NEEDED: "needed",
    c.DT_FILTER: "filter",
    c.DT_AUXILIARY: "auxiliary",
}


class _LinkageNames:
    """The names of a file's dependencies or versions are read up to a limit on their sum.

    Names can overlap in the string table, so a small table can hold endless text.
    """

    def __init__(self, image: ElfImage) -> None:
        self._image = image
        self._bytes_left = limits.LINKAGE_BYTES

    def __call__(self, index: int, limit: int = limits.PATH_BYTES) -> str:
        name = self._image.string(index, limit)
        self._bytes_left -= len(name)
        if self._bytes_left < 0:
            raise past_limit(limits.LINKAGE_BYTES, "bytes for the names that it links by")
        return os.fsdecode(name)


# Dependencies, search path and flags


class Dependency(NamedTuple):
    """A dependency is one DT_NEEDED, DT_FILTER or DT_AUXILIARY entry."""

    name: str
    kind: DependencyKind = "needed"


@frozen
class Linkage:
    """A file's linkage is what it asks of the loader, apart from symbols and versions."""

    soname: str | None
    dependencies: tuple[Dependency, ...]
    rpath: str | None
    runpath: str | None
    interpreter: str | None
    flags_1: int
    binds_now: bool
    symbolic: bool
    wants_executable_stack: bool

    @property
    def needed(self) -> tuple[str, ...]:
        """The DT_NEEDED names are given in file order, without filtees or auxiliaries."""
        return tuple(name for name, kind in self.dependencies if kind == "needed")

    @property
    def search_path(self) -> SearchPath:
        """The path in force is the RUNPATH if there is one, and otherwise the RPATH.

        A file with neither gets an empty RPATH, as a RUNPATH would turn off inherited paths.
        """
        text = self.rpath if self.runpath is None else self.runpath
        entries = tuple(text.split(":")) if text else ()
        return SearchPath("rpath" if self.runpath is None else "runpath", entries)

    def after(self, edit: ElfEdit) -> "Linkage":
        """The result is the linkage that the file will have once `edit` is made."""
        result = self
        if path := edit.search_path:
            text = path.text if path.entries else None
            rpath, runpath = (text, None) if path.tag == "rpath" else (None, text)
            result = replace(result, rpath=rpath, runpath=runpath)
        added = tuple(Dependency(n) for n in dict.fromkeys(edit.add_needed) if n not in self.needed)
        return replace(
            result,
            dependencies=self.dependencies + added,
            interpreter=edit.interpreter or self.interpreter,
            wants_executable_stack=self.wants_executable_stack and not edit.clear_executable_stack,
        )


def read_linkage(image: ElfImage) -> Linkage:
    """Only headers and names are read, never symbols. Damage raises ElfError."""
    tags, name = image.tags, _LinkageNames(image)

    def text(tag: int, limit: int = limits.STRING_BYTES) -> str | None:
        return name(tags[tag], limit) if tag in tags else None

    flags, flags_1 = tags.get(c.DT_FLAGS, 0), tags.get(c.DT_FLAGS_1, 0)
    return Linkage(
        soname=text(c.DT_SONAME, limits.PATH_BYTES),
        dependencies=tuple(
            Dependency(name(value), _KINDS[tag]) for tag, value in image.dynamic if tag in _KINDS
        ),
        rpath=text(c.DT_RPATH),
        runpath=text(c.DT_RUNPATH),
        interpreter=_interpreter(image),
        flags_1=flags_1,
        binds_now=c.DT_BIND_NOW in tags or bool(flags & c.DF_BIND_NOW or flags_1 & c.DF_1_NOW),
        symbolic=c.DT_SYMBOLIC in tags or bool(flags & c.DF_SYMBOLIC),
        wants_executable_stack=_wants_executable_stack(image),
    )


def _interpreter(image: ElfImage) -> str | None:
    segment = image.segment(c.PT_INTERP)
    if segment is None or not segment.p_filesz:
        return None
    data = image.read(
        segment.p_offset, min(segment.p_filesz, limits.PATH_BYTES), "interpreter's name"
    )
    return os.fsdecode(data.partition(b"\0")[0])


def _wants_executable_stack(image: ElfImage) -> bool:
    if stack := image.segment(c.PT_GNU_STACK):
        return bool(stack.p_flags & c.PF_X)
    return image.header.e_machine != c.EM_AARCH64  # the default of an older architecture


# Symbol versions


class SymbolVersion(NamedTuple):
    """A symbol version, such as GLIBC_2.17, is matched by both its name and its hash."""

    name: str
    hash: int
    slot: int  # the number by which DT_VERSYM refers to this version
    flags: int
    file: str | None = None  # for a needed version, the library that should define it
    hidden: bool = False


@frozen
class SymbolVersions:
    """A file defines some symbol versions, and needs others from its dependencies."""

    defined: tuple[SymbolVersion, ...]
    needed: tuple[SymbolVersion, ...]

    @cached_property
    def by_slot(self) -> dict[int, SymbolVersion]:
        """Each number that DT_VERSYM can give a symbol maps to its version."""
        # The base definition only names the file: its symbols count as unversioned.
        named = [version for version in self.defined if not version.flags & c.VER_FLG_BASE]
        return {version.slot: version for version in (*self.needed, *named)}

    @cached_property
    def _keys(self) -> set[tuple[str, int]]:
        return {(version.name, version.hash) for version in self.defined}

    @cached_property
    def _versyms(self) -> dict[tuple[str, int], frozenset[int]]:
        slots: dict[tuple[str, int], list[int]] = {}
        for slot, version in self.by_slot.items():
            slots.setdefault((version.name, version.hash), []).extend(
                [slot, slot | c.VERSYM_HIDDEN]
            )
        return {key: frozenset(own) for key, own in slots.items()}

    def versyms_of(self, version: SymbolVersion) -> frozenset[int] | None:
        """These DT_VERSYM values, hidden or not, are how this file means another's version."""
        return self._versyms.get((version.name, version.hash))

    def defines(self, version: SymbolVersion) -> bool:
        """A definition must match exactly: a higher version does not stand in for a lower."""
        return (version.name, version.hash) in self._keys


def read_versions(image: ElfImage) -> SymbolVersions:
    """The versions come from DT_VERDEF and DT_VERNEED. Damage raises ElfError."""
    name = _LinkageNames(image)
    return SymbolVersions(tuple(_defined(image, name)), tuple(_needed(image, name)))


def _defined(image: ElfImage, name: _LinkageNames) -> Iterator[SymbolVersion]:
    for address, fields in _chain(image, image.tags.get(c.DT_VERDEF), "HHHHIII"):
        vd_version, vd_flags, vd_ndx, _, vd_hash, vd_aux, _ = fields
        _check_format(vd_version)
        (vda_name,) = image.layout.record("I").unpack(image.at(address + vd_aux, 4, "versions"))
        yield SymbolVersion(name(vda_name), vd_hash, vd_ndx & 0x7FFF, vd_flags)


def _needed(image: ElfImage, name: _LinkageNames) -> Iterator[SymbolVersion]:
    count = 0
    for address, fields in _chain(image, image.tags.get(c.DT_VERNEED), "HHIII"):
        vn_version, _, vn_file, vn_aux, _ = fields
        if not count:  # the loader checks the format of the first record only
            _check_format(vn_version)
        file = name(vn_file)
        for _, (vna_hash, flags, other, vna_name, _) in _chain(image, address + vn_aux, "IHHII"):
            count += 1
            if count > limits.VERSIONS:
                raise past_limit(limits.VERSIONS, "versions")
            hidden = bool(other & c.VERSYM_HIDDEN)
            yield SymbolVersion(name(vna_name), vna_hash, other & 0x7FFF, flags, file, hidden)


def _check_format(number: int) -> None:
    if number != 1:
        raise ElfError("has damaged version records")


def _chain(
    image: ElfImage, address: int | None, fields: str
) -> Iterator[tuple[int, tuple[int, ...]]]:
    """In a chain of records, the last field of each is the distance to the next."""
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
