"""Picks the installer that owns a package and is present, and makes the actions that it takes."""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import cast

from torchdoctor.core.actions import entries_of
from torchdoctor.core.values import frozen
from torchdoctor.fs.view import FileView
from torchdoctor.machine.local import python_user_base, with_home
from torchdoctor.packages.actions import Form, Installer, PackageAction, Program, Removal
from torchdoctor.packages.conda import CondaEnvironment, CondaPackage, environment_of
from torchdoctor.packages.environment import Packages
from torchdoctor.packages.indexes import index_of
from torchdoctor.packages.wheels import Distribution, canonical, requirement_name

_CONDAS = ("conda", "mamba", "micromamba")
_NAME_AND_REST = re.compile(r"([A-Za-z0-9][\w.-]*)(\[[^]]*\])?([=<>~!].*)?", re.S)


@frozen
class Python:
    """The interpreter whose packages are to change."""

    path: str
    standard: tuple[str, ...] = ()  # The folders of its standard library.


class Installers:
    """The installers of one environment. With no `python`, they use the one on the user's PATH."""

    def __init__(
        self, view: FileView, env: Mapping[str, str], packages: Packages, python: Python | None
    ) -> None:
        self._view = view
        self._env = env
        self._packages = packages
        self._python = python

    def install(
        self,
        *requirements: str,
        beside: Distribution | None = None,
        index: str | None = None,
        extra_index: str | None = None,
        form: Form = "any",
        upgrade: bool = False,
        again: bool = False,
    ) -> PackageAction:
        """Installs requirements, spelled as for pip, with the installer of the first.

        A package that is absent goes by `beside`, or else by torch. conda gets only what it has: a
        path, an index or a build from source goes to pip or uv.
        """
        owner = self._packages.named(requirement_name(requirements[0])) or beside or self._torch
        is_plain = form == "any" and not (index or extra_index)
        if is_plain and (conda := self._conda_of(owner)):
            specs = [self._conda_spec(conda, text) for text in requirements]
            if all(specs):
                return self.with_conda(conda, *filter(None, specs), like=owner, again=again)
        installer = self._for_wheels(owner)
        return PackageAction(installer, requirements, index, extra_index, form, again, upgrade)

    def with_conda(
        self,
        conda: CondaEnvironment,
        *specs: str,
        like: Distribution | None = None,
        again: bool = False,
    ) -> PackageAction:
        """Installs requirements, spelled as for conda, from the channel that `like` came from."""
        model = conda.owner(f"{like.folder}/METADATA") if like else None
        model = model or conda.named("python")
        installer = conda_installer(self._view, self._env, conda)
        return PackageAction(installer, specs, model.channel if model else None, again=again)

    @property
    def conda_of_torch(self) -> CondaEnvironment | None:
        """The conda environment, if conda is what installed torch."""
        return self._conda_of(self._torch)

    def complete_torch(self) -> PackageAction:
        """Asks for the torch that is there, which makes an installer add what it requires."""
        torch = self._torch
        if torch is None:
            return self.install("torch")
        if torch.source_tree or self.hiding_entries(torch.site):
            # Such a torch is not the installer's own, which would fetch another in its place.
            pins = (*self._packages.unmet_pins(), *self._packages.unmet_pins_of(torch))
            wanted = dict.fromkeys(pin.wanted for pin in pins) or ["torch"]
            return self.install(*wanted, beside=torch)
        extra_index = index_of(torch.name, torch.version) if ".dev" in torch.version else None
        return self.install(f"torch=={torch.version}", extra_index=extra_index)

    def reinstall(self, package: Distribution, path: str | None = None) -> PackageAction:
        """Gets the same build again from where it came. `path` is the file that is at fault."""
        if package.source_tree:  # A wheel would take the place of the user's own build.
            return self.build(package.source_tree, "editable")
        # uv and conda link files to their caches, so what was damaged here is damaged there too.
        is_damaged = bool(path and self._view.exists(path))
        if conda := self._conda_of(package):
            # conda's torch has links to libraries that another package holds.
            paths = [self._view.link_end(path), path] if path else []
            owners = map(conda.owner, [*paths, f"{package.folder}/METADATA"])
            if owner := next(filter(None, owners), None):
                return relink(self._view, self._env, conda, owner, is_damaged)
        origin = package.origin
        if origin and "://" in origin:
            wanted, index = f"{package.name} @ {origin}", None
        elif origin and self._view.exists(origin):
            wanted, index = origin, None
        else:
            wanted = f"{package.name}=={package.version}"
            index = index_of(package.name, package.version)
        installer = self._for_wheels(package)
        into = package.site if self.hiding_entries(package.site) else None
        skips_cache = is_damaged and installer.program == "uv"
        form: Form = "folder" if origin and self._view.is_folder(origin) else "any"
        action = PackageAction(
            installer, (wanted,), index, form=form, again=True, skips_cache=skips_cache, into=into
        )
        return self._past_a_lost_record(package, action)

    def reinstall_file(self, path: str) -> tuple[str, PackageAction] | None:
        """Names the package that installed a library, and reinstalls it."""
        if package := self._packages.owner(path):
            return package.name, self.reinstall(package, path)
        conda = environment_of(self._view, os.path.dirname(path))
        if conda and (owner := conda.owner(self._view.link_end(path)) or conda.owner(path)):
            return owner.name, relink(self._view, self._env, conda, owner, self._view.exists(path))
        return None

    def is_as_installed(self, path: str) -> bool:
        """Tells whether a library has the size on record, which a reinstall would keep."""
        view, file = self._view, self._view.find(path)
        package = self._packages.owner(path)
        if package and package.installer != "conda":
            recorded = package.recorded_size(view.absolute(path))
        else:
            conda = environment_of(view, os.path.dirname(view.real(path)))
            recorded = conda.recorded_size(view.real(path)) if conda else None
        return file is not None and file.entry.size == recorded

    def remove(self, package: Distribution) -> Removal:
        """Removes a package with the installer that owns it."""
        conda = self._conda_of(package)
        if conda and (owner := conda.owner(f"{package.folder}/METADATA")):
            return Removal(conda_installer(self._view, self._env, conda), (owner.name,))
        return Removal(self._for_wheels(package), (package.name,))

    def build(self, tree: str, form: Form = "folder") -> PackageAction:
        """Builds a project against the packages that are installed."""
        return PackageAction(self._for_wheels(self._torch), (tree,), form=form)

    def hiding_entries(self, site: str) -> tuple[str, ...]:
        """Lists the entries of PYTHONPATH through which a folder hides what would be installed."""
        own = [f"{self._prefix}/{lib}" for lib in ("lib", "lib64")] if self._prefix else []
        if any(self._view.contains(folder, site) for folder in own):
            return ()
        entries = filter(None, entries_of(self._env, "PYTHONPATH"))
        return tuple(entry for entry in entries if self._view.same(entry, site))

    @cached_property
    def _torch(self) -> Distribution | None:
        return self._packages.named("torch")

    @cached_property
    def _prefix(self) -> str | None:
        return os.path.dirname(os.path.dirname(self._python.path)) if self._python else None

    def _conda_of(self, package: Distribution | None) -> CondaEnvironment | None:
        if package and package.installer == "conda":
            return environment_of(self._view, package.site)
        if package is None or not self._is_purged(package):
            return None
        conda = environment_of(self._view, package.site)
        return conda if conda and conda.owner(f"{package.folder}/METADATA") else None

    def _is_purged(self, package: Distribution) -> bool:
        """Tells whether its .dist-info is empty, as a purge of scratch space leaves it."""
        paths = (f"{package.folder}/{name}" for name in ("METADATA", "RECORD"))
        return package.folder.endswith(".dist-info") and not any(map(self._view.exists, paths))

    def _past_a_lost_record(self, package: Distribution, again: PackageAction) -> PackageAction:
        """Adapts a reinstall to what is left of the package's .dist-info."""
        is_pip = again.installer.program == "pip"
        if not self._is_purged(package):
            return replace(again, overwrites=is_pip and package.has_lost_record)
        if package.name != "torch":
            return again
        # What torch requires is as old as torch. pip takes a purged package for an absent one, and
        # uv stops at it unless it is forced.
        return replace(again, again=not is_pip, with_requirements=True)

    def _conda_spec(self, conda: CondaEnvironment, requirement: str) -> str | None:
        parts = _NAME_AND_REST.fullmatch(requirement)
        if parts is None or parts[2] or requirement.endswith(".whl"):
            return None
        name, installed = parts[1], self._packages.named(canonical(parts[1]))
        if installed and installed.installer != "conda":
            return None
        if owner := conda.owner(f"{installed.folder}/METADATA") if installed else None:
            name = owner.name
        # A wheel's local version, as in 2.1.2+cpu, and its .post4 are no part of conda's.
        return name + re.sub(r"\+[\w.]+|\.post\d+", "", parts[3] or "").replace("===", "==")

    def _for_wheels(self, owner: Distribution | None) -> Installer:
        """Picks uv or pip: the one that installed the package, or else whichever is present."""
        if self._python is None:
            return Installer("pip", ("python", "-m", "pip"))
        prefers_uv = owner.installer == "uv" if owner else self._is_made_by_uv
        is_personal = owner is not None and self._is_user_site(owner.site)
        uv, pip = self._uv(self._python), self._pip(self._python)
        # uv has no --user.
        order = [uv, pip] if prefers_uv and not is_personal else [pip, uv]
        chosen = next(filter(None, order), None) or self._borrowed_pip(self._python)
        destination = chosen.destination
        if is_personal and chosen.program == "pip":
            destination += ("--user",)
        if self._is_externally_managed(self._python):
            destination += ("--break-system-packages",)
        # Outside a virtual environment, pip turns to the user's own folder by itself.
        closed = _read_only(self._view, self._prefix) if self._prefix and self._is_virtual else None
        return replace(chosen, destination=destination, obstacle=chosen.obstacle or closed)

    def _pip(self, python: Python) -> Installer | None:
        has_pip = any(self._view.is_file(f"{f}/pip/__main__.py") for f in self._packages.folders)
        return Installer("pip", (python.path, "-m", "pip")) if has_pip else None

    def _uv(self, python: Python) -> Installer | None:
        # uv's own installer puts it in ~/.local/bin, which a batch job's PATH may lack.
        places = [f"{self._prefix}/bin/uv", with_home(self._env, "~/.local/bin/uv")]
        uv = _program(self._view, self._env, "uv", places)
        return Installer("uv", (uv, "pip"), ("--python", python.path)) if uv else None

    def _borrowed_pip(self, python: Python) -> Installer:
        """Gets pip from the standard library, for an environment that was made without it."""
        pip = Installer("pip", (python.path, "-m", "pip"))
        if any(self._view.is_file(f"{f}/ensurepip/__init__.py") for f in python.standard):
            return replace(pip, preparation=(python.path, "-m", "ensurepip"))
        if not python.standard:
            return pip
        obstacle = "this Python has no pip and no uv is on PATH, so install uv first"
        return Installer("uv", ("uv", "pip"), ("--python", python.path), obstacle=obstacle)

    @property
    def _is_virtual(self) -> bool:
        return self._view.is_file(f"{self._prefix}/pyvenv.cfg")

    @property
    def _is_made_by_uv(self) -> bool:
        return bool(re.search(r"(?m)^uv ?=", self._view.text(f"{self._prefix}/pyvenv.cfg") or ""))

    def _is_externally_managed(self, python: Python) -> bool:
        marked = any(self._view.exists(f"{f}/EXTERNALLY-MANAGED") for f in python.standard)
        return marked and not self._is_virtual

    def _is_user_site(self, site: str) -> bool:
        base = python_user_base(self._env)
        is_own = self._prefix is not None and self._view.contains(f"{self._prefix}/lib", site)
        return not (is_own or self._is_virtual) and self._view.contains(f"{base}/lib", site)


def relink(
    view: FileView,
    env: Mapping[str, str],
    conda: CondaEnvironment,
    package: CondaPackage,
    skips_cache: bool = False,
) -> PackageAction:
    """Has conda write the very same build again, from the channel that it came from."""
    installer, specs = conda_installer(view, env, conda), (package.exact,)
    return PackageAction(installer, specs, package.channel, again=True, skips_cache=skips_cache)


def conda_installer(view: FileView, env: Mapping[str, str], conda: CondaEnvironment) -> Installer:
    """Picks the conda, mamba or micromamba that made an environment, or else any that is there."""
    makers = [maker for maker in conda.makers if os.path.basename(maker) in _CONDAS]
    names = list(dict.fromkeys([*map(os.path.basename, makers), *_CONDAS]))
    # An environment lies at the root of its installation, or in that root's `envs`.
    roots = [conda.prefix, os.path.dirname(os.path.dirname(conda.prefix))]
    known = [*filter(None, map(env.get, ("CONDA_EXE", "MAMBA_EXE"))), *makers]
    destination = ("-p", conda.prefix)
    for name in names:
        places = [p for p in known if p.endswith(f"/{name}")]
        places += (f"{root}/bin/{name}" for root in roots)
        if found := _program(view, env, name, places):
            obstacle = _read_only(view, conda.prefix)
            return Installer(cast(Program, name), (found,), destination, obstacle=obstacle)
    obstacle = f"no {names[0]} is on PATH, so load its module or install it first"
    return Installer(cast(Program, names[0]), (names[0],), destination, obstacle=obstacle)


def _program(
    view: FileView, env: Mapping[str, str], name: str, places: Sequence[str]
) -> str | None:
    """Spells a program by its name if PATH has it, and else by the first other place that has."""
    if any(view.is_executable(f"{f}/{name}") for f in env.get("PATH", "").split(":") if f):
        return name
    return next(filter(view.is_executable, places), None)


def _read_only(view: FileView, prefix: str) -> str | None:
    is_writable = view.disk.is_writable(prefix)
    return None if is_writable else "the environment is read-only to you, so this is for its owner"
