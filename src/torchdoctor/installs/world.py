"""The world is everything outside an install that decides whether it loads."""

import os
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import cached_property

from torchdoctor.core.changes import Change
from torchdoctor.core.errors import TorchDoctorError
from torchdoctor.core.options import Options, texts
from torchdoctor.core.values import frozen
from torchdoctor.elf.file import ElfStore
from torchdoctor.fs.disk import Disk
from torchdoctor.fs.view import FileView
from torchdoctor.loader.settings import System
from torchdoctor.machine.facts import LiveProcess, SavedNode
from torchdoctor.machine.local import read_node, with_home
from torchdoctor.machine.modules import Modules
from torchdoctor.machine.saved import read_document, recorded_variables
from torchdoctor.machine.sites import site_of
from torchdoctor.machine.variables import with_loading_variables
from torchdoctor.rulebook.formats import Site
from torchdoctor.rulebook.rules import Rules


@frozen
class Arrival:
    """The wheels that a world shows as installed, although they are not."""

    records: tuple[str, ...]  # Their .dist-info folders.
    files: frozenset[str]  # The real paths that their files would have.
    awaited: tuple[str, ...]  # An installer would add these packages, which the world lacks.


@frozen
class World:
    """The files, the machine, the variables and the rules that a process is modelled with."""

    system: System
    env: Mapping[str, str]
    rules: Rules
    process: LiveProcess | None = None  # The one that --pid names.
    arrival: Arrival | None = None

    @property
    def store(self) -> ElfStore:
        """The ELF files, each parsed once."""
        return self.system.store

    @property
    def view(self) -> FileView:
        """The one view of the file system that all reads go through."""
        return self.system.store.view

    @cached_property
    def modules(self) -> Modules:
        """The environment modules that the variables show."""
        return Modules(self.view, self.env, tuple(self.rules.sites.values()))

    def site_of(self, path: str) -> Site | None:
        """Finds the software stack that a path lies in."""
        return site_of(self.view.absolute(path), self.rules.sites.values())

    def is_arriving(self, path: str) -> bool:
        """Tells whether a file is one of a wheel that is not installed."""
        return self.arrival is not None and self.view.real(path) in self.arrival.files

    def changed(self, changes: tuple[Change, ...]) -> "World":
        """Shows the world as it would be after some changes to files."""
        store = self.store.seen_through(self.view.with_changes(changes))
        return replace(self, system=replace(self.system, store=store))

    def in_folder(self, cwd: str) -> "World":
        """Shows the world to a process that has another working folder."""
        if cwd == self.view.cwd:
            return self
        store = self.store.seen_through(FileView(self.view.disk, cwd, self.view.changes))
        return replace(self, system=replace(self.system, store=store))


def make_world(options: Options, saved: SavedNode | None = None) -> World:
    """Builds the world that the options describe, on this machine or on a saved one."""

    def adjusted(env: Mapping[str, str]) -> dict[str, str]:
        return {**{name: env[name] for name in env if name not in options.unset}, **options.env}

    env = adjusted(os.environ)
    rules = Rules(texts(options.rules), env)
    if options.pid is not None:
        process = _named_process(options.pid, options)
        node = replace(read_node(), address_space_limit=process.address_space_limit)
        return World(System(ElfStore(FileView()), node), adjusted(process.env), rules, process)
    if options.env_from is not None:
        recorded = recorded_variables(read_document(os.fspath(options.env_from)))
        env = adjusted(with_loading_variables(os.environ, recorded, rules))
    disk = Disk(None if options.sysroot is None else os.fspath(options.sysroot))
    return World(System(ElfStore(FileView(disk)), saved.node if saved else read_node()), env, rules)


def _named_process(pid: int, options: Options) -> LiveProcess:
    from torchdoctor.machine.process import read_process

    if type(pid) is not int or pid < 1:
        raise TorchDoctorError(f"--pid takes the number of a process, not {pid!r}")
    for name in ("host", "env_from", "sysroot", "node"):
        if getattr(options, name) is not None:
            raise TorchDoctorError(
                f"--pid cannot go with --{name.replace('_', '-')}",
                "A process has its own program, variables, files and node.",
            )
    return read_process(pid)


def on_path(world: World, name: str) -> Iterator[str]:
    """Yields each executable of this name in the folders of PATH, in order."""
    for folder in world.env.get("PATH", "").split(":"):
        path = os.path.join(folder or ".", name)
        if world.view.is_executable(path):
            yield world.view.absolute(path)


def expand_home(world: World, path: str) -> str:
    """Replaces a leading ~ with the world's HOME, which need not be this process's."""
    return with_home(world.env, path)
