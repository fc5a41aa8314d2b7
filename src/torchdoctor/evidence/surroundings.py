"""The site and the modules around a process, and what they say of a path."""

import os
import stat
from functools import cached_property

from torchdoctor.core.paths import is_inside
from torchdoctor.core.rule_formats import Site
from torchdoctor.installs.model import Session, World
from torchdoctor.loader.start import system_loader
from torchdoctor.node.modules import Module, loaded_modules, module_of, name_to_load
from torchdoctor.node.sites import active_sites, site_of, unmounted_repository


class Surroundings:
    def __init__(self, world: World, session: Session) -> None:
        self.world = world
        self._view = world.view
        self._session = session

    @cached_property
    def sites(self) -> list[Site]:
        process = self._session.process
        paths = [process.settings.build.path, process.program.path] if process else []
        return active_sites(self.world.rules.sites.values(), self.world.env, paths)

    @cached_property
    def modules(self) -> list[Module]:
        return loaded_modules(self.world.env)

    def site_of(self, path: str) -> Site | None:
        return site_of(self._view.absolute(path), self.world.rules.sites.values())

    def module_of(self, path: str) -> Module | None:
        return module_of(self._view, path, self.modules, self.world.rules.sites.values())

    @property
    def has_modules(self) -> bool:
        return bool(self.modules or self.world.env.get("MODULEPATH"))

    def is_from_conda(self, path: str) -> bool:
        prefix = self.world.env.get("CONDA_PREFIX")
        return bool(prefix and self._view.contains(prefix, path))

    def name_to_load(self, module: Module) -> str:
        return name_to_load(module, self.site_of(module.root))

    def unmounted(self, path: str) -> str | None:
        return unmounted_repository(self._view, path)

    def link_target(self, path: str) -> str:
        """Where a chain of symlinks ends, whether or not anything is there."""
        for _ in range(8):
            if (target := self._view.link_target(path)) is None:
                break
            path = self._view.absolute(os.path.join(os.path.dirname(path), target))
        return path

    def usual_loader(self, machine: str) -> str | None:
        return system_loader(self.world.system, self.world.env, machine)

    def is_own(self, path: str) -> bool:
        """Whether a file is part of the install."""
        view, homes = self._view, self._session.install.homes
        spellings = [view.real(os.path.dirname(path)), view.real(path)]
        return any(is_inside(spelling, view.real(home)) for spelling in spellings for home in homes)

    def tidy(self, path: str) -> str:
        return self._view.absolute(path)

    def real(self, path: str) -> str:
        return self._view.real(path)

    def exists(self, path: str) -> bool:
        return self._view.find(path) is not None

    def same(self, first: str, second: str) -> bool:
        return self._view.same(first, second)

    def is_world_writable(self, folder: str) -> bool:
        found = self._view.find(folder)
        return bool(found and found.is_folder and found.entry.mode & stat.S_IWOTH)
