"""Installs, their hosts, and the record of loading one in the other."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Literal

from torchdoctor.core.changes import Change
from torchdoctor.core.filesystem import FileView
from torchdoctor.core.findings import Skipped
from torchdoctor.core.rules import Rules
from torchdoctor.core.values import frozen, frozen_by_identity
from torchdoctor.elf.file import ElfStore
from torchdoctor.loader.faults import Fault
from torchdoctor.loader.objects import LoadedObject, Lookup
from torchdoctor.loader.process import Load, Process
from torchdoctor.loader.settings import System

InstallKind = Literal["r-torch", "python-torch", "libtorch", "plain"]
HostKind = Literal["r", "python", "other"]
Role = Literal[
    "host",  # start-up, and what the host loads by itself
    "earlier",  # --after
    "torch",
    "extension",
    "optional",  # its failure is swallowed
    "late",  # opened at first use
]


@frozen
class World:
    """Everything outside an install that decides whether it loads."""

    system: System
    env: Mapping[str, str]
    rules: Rules

    @property
    def store(self) -> ElfStore:
        return self.system.store

    @property
    def view(self) -> FileView:
        return self.system.store.view

    def changed(self, changes: tuple[Change, ...], env: Mapping[str, str]) -> "World":
        store = self.store.seen_through(self.view.with_changes(changes))
        return World(replace(self.system, store=store), {**self.env, **env}, self.rules)


@frozen
class Install:
    kind: InstallKind
    root: str
    main: str  # the library or program that stands for it
    lib_folder: str
    version: str | None = None
    libtorch: str | None = None
    cuda: str | None = None
    rocm: str | None = None
    is_program: bool = False
    homes: tuple[str, ...] = ()  # folders whose files count as its own
    editable: tuple[str, ...] = ()  # files and folders that a repair may change
    files: tuple[str, ...] = ()  # plain files, or extensions that were named
    named: tuple[str, ...] = ()  # files of its own that were named
    package: str | None = None  # the R package's folder, as its library spells it
    shadowed: tuple[str, ...] = ()  # copies that its host would find later
    shadowed_by: str | None = None


@frozen
class Host:
    path: str
    kind: HostKind
    label: str
    env: Mapping[str, str]  # as its launcher leaves it
    version: str | None = None
    home: str | None = None  # R_HOME
    search_path: tuple[str, ...] = ()  # R's libraries, or sys.path
    doubt: str | None = None  # why it may not be the program that the user will run
    skipped: tuple[Skipped, ...] = ()


@frozen
class Absence:
    """A part of an install that is not there."""

    path: str
    role: Literal["main", "support", "home", "interpreter"] = "main"


@frozen_by_identity
class Step:
    role: Role
    load: Load
    faults: tuple[Fault, ...]
    label: str = ""  # an extension's package, or when a late load happens


@frozen_by_identity
class Session:
    """One modelled process."""

    install: Install
    host: Host | None
    target: str
    process: Process | None = None
    start_fault: Fault | None = None
    steps: tuple[Step, ...] = ()
    objects: tuple[LoadedObject, ...] = ()  # once the host has finished loading
    late_objects: tuple[LoadedObject, ...] = ()
    absences: tuple[Absence, ...] = ()
    skipped: tuple[Skipped, ...] = ()

    @property
    def all_objects(self) -> tuple[LoadedObject, ...]:
        return self.objects + self.late_objects

    @property
    def failing_roles(self) -> set[Role]:
        failed = {step.role for step in self.steps if not step.load.ok} - {"optional", "late"}
        return failed | ({"torch"} if self.start_fault or self.absences else set())

    def lookups(self) -> Iterator[tuple[Step, Lookup]]:
        for step in self.steps:
            if step.role != "optional" or step.load.ok:
                yield from ((step, lookup) for lookup in step.load.lookups)
