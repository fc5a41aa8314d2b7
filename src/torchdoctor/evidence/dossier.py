"""Everything that a check may ask about one process, each part gathered on first use."""

from collections.abc import Iterable
from functools import cached_property

from torchdoctor.elf.identify import describe_content, flattened_link
from torchdoctor.elf.image import ElfError
from torchdoctor.elf.symbols import Symbol
from torchdoctor.elf.versions import Version
from torchdoctor.evidence.cmake import BuildTree, build_tree
from torchdoctor.evidence.copies import CopyFinder
from torchdoctor.evidence.glibc import BundledGlibc, bundled_glibc
from torchdoctor.evidence.packages import Packages
from torchdoctor.evidence.surroundings import Surroundings
from torchdoctor.installs.model import Session, World
from torchdoctor.installs.plain import foreign_files
from torchdoctor.loader.binding import definition


class Dossier:
    def __init__(self, world: World, session: Session) -> None:
        self._world = world
        self._session = session
        self.around = Surroundings(world, session)
        self.finder = CopyFinder(self.around, session)
        self.packages = Packages(world, session)

    @cached_property
    def bundled_glibc(self) -> BundledGlibc | None:
        return bundled_glibc(self._world, self._session)

    @cached_property
    def build_tree(self) -> BuildTree | None:
        return build_tree(self._world.view, self._session.target)

    def supplies(self, path: str, needs: Iterable[Symbol | Version]) -> bool:
        """Whether a file defines every one of some symbols and versions."""
        elf = self._world.store.find(path)
        try:
            return elf is not None and all(
                elf.versions.defines(need)
                if isinstance(need, Version)
                else definition(elf.symbols, need.name, need.version)
                for need in needs
            )
        except ElfError:
            return False

    def machine_of(self, path: str) -> str | None:
        elf = self._world.store.find(path)
        return elf.machine if elf else None

    def interpreter_of(self, path: str) -> str | None:
        elf = self._world.store.find(path)
        return elf.linkage.interpreter if elf else None

    def is_behind_closed_folder(self, path: str) -> bool:
        try:
            self._world.view.stat(path)
        except OSError as error:
            return isinstance(error, PermissionError)
        return False

    def library_of_another_system(self) -> tuple[str, str] | None:
        """Its path and what it is, where the install has such libraries and none for Linux."""
        world, folder = self._world, self._session.install.lib_folder
        for path in [] if any(world.view.glob(folder, "*.so")) else foreign_files(world, [folder]):
            return path, describe_content(world.store.open(path).image.head)
        return None

    def flattened_link(self, path: str) -> str | None:
        try:
            return flattened_link(self._world.store.open(path).image.head)
        except (OSError, ElfError):
            return None
