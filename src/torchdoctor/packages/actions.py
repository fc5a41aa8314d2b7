"""Actions on packages are values: who installs what, from where, and in which form."""

import re
from dataclasses import replace
from typing import Literal

from torchdoctor.core.actions import Action
from torchdoctor.core.text import command, quote
from torchdoctor.core.values import frozen

Program = Literal["pip", "uv", "conda", "mamba", "micromamba"]
# "source" builds from the index's source archive, and the last two from a folder.
Form = Literal["any", "binary", "source", "folder", "editable"]
_CACHE = "CONDA_PKGS_DIRS"


@frozen
class Installer:
    """A program that changes the packages of one environment."""

    program: Program
    start: tuple[str, ...]  # The words that start it, as in `python -m pip`.
    destination: tuple[str, ...] = ()  # The options that lead it to the packages' folder.
    preparation: tuple[str, ...] = ()  # A command that makes it usable, as ensurepip does.
    obstacle: str | None = None  # Why it cannot be run as things are, and what to do first.

    @property
    def is_conda(self) -> bool:
        """Whether it installs conda's packages, rather than wheels."""
        return self.program not in ("pip", "uv")


@frozen
class PackageAction(Action):
    """Install some requirements, spelled as their installer takes them."""

    installer: Installer
    requirements: tuple[str, ...]
    index: str | None = None  # It takes the place of the usual index, or is conda's channel.
    extra_index: str | None = None  # It is searched as well as the usual one.
    form: Form = "any"
    again: bool = False  # The packages' own files are written even where they seem to be there.
    upgrade: bool = False
    skips_cache: bool = False
    into: str | None = None  # A folder of PYTHONPATH, which gets these packages and no others.
    only_fetches: bool = False  # conda stops once the packages are in its cache.
    replaces: tuple[str, ...] = ()  # These packages, which hold the same files, are removed.
    overwrites: bool = False  # pip cannot remove the old copy first, for lack of its RECORD.
    with_requirements: bool = False  # `again` also goes for all that the packages require.

    @property
    def line(self) -> str:
        """The commands, joined so that each runs only if the one before it has worked."""
        installer = self.installer
        install = self._with_conda() if installer.is_conda else self._with_pip()
        steps = [installer.preparation, install]
        if self.replaces:
            # The first install proves that the packages can be had, and the removal then takes
            # the shared files with it.
            steps += [Removal(installer, self.replaces).words, install]
        line = " && ".join(command(*step) for step in steps if step)
        if self.into and installer.program == "pip":
            # pip's own --upgrade would delete a whole folder that packages share, such as nvidia.
            copy = f'cp -R --remove-destination "$d/x/." {quote(self.into)}'
            return f'd=$(mktemp -d) && {line} --target "$d/x" && {copy}'
        is_mamba = installer.is_conda and installer.program != "conda"
        if is_mamba and self.again:
            # libmamba removes a package, and only then finds that its cache no longer has it.
            options = command(*self._channel, "--no-deps", "--download-only", *self.requirements)
            line = f'{command(*installer.start)} create -qy -p "${_CACHE}/x" {options} && {line}'
        if installer.is_conda and (self.skips_cache or (is_mamba and self.again)):
            return f'(export {_CACHE}="$(mktemp -d)" && {line})'
        return line

    def joined(self, other: Action) -> Action | None:
        """Reinstalls the packages of both, where nothing else differs."""
        if not (isinstance(other, PackageAction) and self.again and self.form == "any"):
            return super().joined(other)
        both = tuple(dict.fromkeys([*self.requirements, *other.requirements]))
        skips_cache = self.skips_cache or other.skips_cache
        own, others = (
            replace(a, requirements=both, skips_cache=skips_cache) for a in (self, other)
        )
        return own if own == others else None

    @property
    def caveat(self) -> str | None:
        """Says so if the installer is not to be found, or could not write."""
        return self.installer.obstacle

    def _with_pip(self) -> tuple[str, ...]:
        is_built = self.form in ("source", "folder", "editable")
        is_alone = self.again and not self.with_requirements
        options = [
            (self.again, ["--ignore-installed" if self.overwrites else "--force-reinstall"]),
            (is_alone or self.into or self.form == "editable", ["--no-deps"]),
            (self.into and self.installer.program == "uv", ["--target", self.into or ""]),
            (self.upgrade, self._upgrading),
            # A wheel in the cache may have been built against the torch that was here before.
            (self.skips_cache or self.form == "source", ["--no-cache-dir"]),
            (is_built, ["--no-build-isolation"]),
            (self.form == "source", ["--no-binary", self._first_name]),
            (self.form == "binary", ["--only-binary", ":all:"]),
            (self.index, ["--index-url", self.index or ""]),
            (self.extra_index, ["--extra-index-url", self.extra_index or ""]),
            # Unless it is told this, uv takes a package only from the first index that has it.
            (
                self.extra_index and self.installer.program == "uv",
                ["--index-strategy", "unsafe-best-match"],
            ),
            (self.form == "editable", ["-e"]),
        ]
        words = (word for is_wanted, words in options if is_wanted for word in words)
        installer = self.installer
        return (*installer.start, "install", *installer.destination, *words, *self.requirements)

    def _with_conda(self) -> tuple[str, ...]:
        installer = self.installer
        options = list(self._channel)
        if self.again:
            options.append("--force-reinstall")
        if self.only_fetches:
            options.append("--download-only")
        return (*installer.start, "install", *installer.destination, *options, *self.requirements)

    @property
    def _channel(self) -> tuple[str, ...]:
        return ("-c", self.index) if self.index else ()

    @property
    def _upgrading(self) -> list[str]:
        """uv's plain --upgrade would also move NumPy, and all else that these require."""
        if self.installer.program != "uv" or not all(map(_name_in, self.requirements)):
            return ["--upgrade"]
        return [word for text in self.requirements for word in ("-P", _name_in(text))]

    @property
    def _first_name(self) -> str:
        return _name_in(self.requirements[0]) if self.requirements else ""


@frozen
class Removal(Action):
    """Remove some packages."""

    installer: Installer
    names: tuple[str, ...]

    @property
    def line(self) -> str:
        """The command, which asks no question of pip's."""
        return command(*self.words)

    @property
    def words(self) -> tuple[str, ...]:
        """The command, before it is quoted."""
        installer = self.installer
        if installer.program == "pip":
            allowed = (word for word in installer.destination if word == "--break-system-packages")
            return (*installer.start, "uninstall", "-y", *allowed, *self.names)
        verb = "remove" if installer.is_conda else "uninstall"
        return (*installer.start, verb, *installer.destination, *self.names)


def _name_in(requirement: str) -> str:
    """Gives the name that a requirement starts with, which is empty for a path."""
    match = re.match(r"[A-Za-z0-9][\w.-]*(?=[=<>~!@[ ]|$)", requirement)
    return match[0] if match else ""
