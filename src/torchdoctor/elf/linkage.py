"""What a file asks of the loader: its dependencies, search path and flags."""

import os
from dataclasses import replace
from typing import Literal, NamedTuple

from torchdoctor.core import limits
from torchdoctor.core.changes import ElfEdit, SearchPath
from torchdoctor.core.values import frozen
from torchdoctor.elf import constants as c
from torchdoctor.elf.image import ElfImage
from torchdoctor.elf.strings import LinkageNames

DependencyKind = Literal["needed", "filter", "auxiliary"]
_KINDS: dict[int, DependencyKind] = {
    c.DT_NEEDED: "needed",
    c.DT_FILTER: "filter",
    c.DT_AUXILIARY: "auxiliary",
}


class Dependency(NamedTuple):
    name: str
    kind: DependencyKind = "needed"


@frozen
class Linkage:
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
        return tuple(name for name, kind in self.dependencies if kind == "needed")

    @property
    def search_path(self) -> SearchPath:
        """The path in force. A new one is an RPATH: a RUNPATH would turn off inherited ones."""
        text = self.rpath if self.runpath is None else self.runpath
        entries = tuple(text.split(":")) if text else ()
        return SearchPath("rpath" if self.runpath is None else "runpath", entries)

    def after(self, edit: ElfEdit) -> "Linkage":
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
    tags, name = image.tags, LinkageNames(image)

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
