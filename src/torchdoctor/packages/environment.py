"""What Python's package metadata says of torch and the wheels that it needs.

`packaging` takes a tenth of a scan to import, so that is left until a pin can matter: until its
package is absent, or of a version that its numbers alone do not show to be allowed.
"""

import re
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from typing import TYPE_CHECKING

from torchdoctor.core.values import frozen
from torchdoctor.fs.view import FileView
from torchdoctor.packages.wheels import Distribution, canonical, distributions

if TYPE_CHECKING:
    from packaging.requirements import Requirement

_NATIVE = ("nvidia-", "cuda-toolkit", "triton", "pytorch-triton", "rocm")
_NAME_EXTRAS_VERSIONS = re.compile(r"([\w.-]+)\b ?(?:\[([\w, .-]*)\])? ?\(?([^;()]*)\)? ?(?:;|$)")
_NUMBERS = r"([0-9]{1,9}(?:\.[0-9]{1,9}){0,7})"
_PLAIN_PIN = re.compile(rf"(==|>=|~=|<){_NUMBERS} {_NUMBERS}(\.post[0-9]+)?")


@frozen
class UnmetPin:
    """A requirement that the environment does not meet."""

    holder: Distribution
    name: str
    wanted: str  # The requirement as pip takes it.
    installed: Distribution | None


@frozen
class SharedFiles:
    """Libraries that several wheels have installed under the same paths."""

    owners: tuple[Distribution, ...]
    paths: tuple[str, ...]


# A holder is a distribution, with the extra that was asked of it.
_Holder = tuple[Distribution, str]


class Packages:
    """The distributions in the folders of one interpreter's search path."""

    def __init__(
        self,
        view: FileView,
        folders: Sequence[str],
        python_version: str | None,
        machine: str | None,
    ) -> None:
        self.folders = folders
        self._view = view
        self._python_version = python_version
        self._machine = machine

    @cached_property
    def all(self) -> list[Distribution]:
        """Every distribution that the interpreter would see, in search order."""
        return distributions(self._view, self.folders)

    def named(self, name: str) -> Distribution | None:
        """Finds a distribution by its canonical name."""
        return self._by_name.get(name)

    @cached_property
    def _by_name(self) -> dict[str, Distribution]:
        return {each.name: each for each in reversed(self.all)}

    def owner(self, path: str) -> Distribution | None:
        """Finds the distribution that installed a library."""
        path = self._view.absolute(path)
        return next((d for d in [*self._native, *self.all] if path in d.libraries), None)

    def unmet_pins(self) -> Iterator[UnmetPin]:
        """Yields the unmet pins on the packages with libraries that torch needs, at any depth."""
        for holder, requirement in self._pins if self._can_any_pin_matter() else ():
            if pin := self._unmet(holder, requirement):
                yield pin

    def unmet_torch_pin(self, name: str) -> UnmetPin | None:
        """Finds a requirement of one package that this torch does not meet."""
        holder = self.named(name)
        if holder is None or self.named("torch") is None:
            return None
        doubtful = [text for text in holder.requires("torch") if self._met(text) is None]
        requirements = self._in_force(doubtful, "")
        return next(filter(None, (self._unmet(holder, r) for r in requirements)), None)

    def unmet_pins_of(self, holder: Distribution, name: str | None = None) -> list[UnmetPin]:
        """Lists a package's unmet pins on those without libraries, or on one, without extras."""
        asked = holder.requires(name) if name else holder.requirements
        texts = (text for text in asked if not text.lower().startswith(_NATIVE))
        needed = (text for text in texts if "extra" not in text.partition(";")[2])
        doubtful = [text for text in needed if self._met(text) is None]
        return list(filter(None, (self._unmet(holder, r) for r in self._in_force(doubtful, ""))))

    def first_unmet(self, texts: list[str]) -> str | None:
        """Names a package that some requirements lead to, and that is absent or not allowed."""
        requirements, seen = list(self._in_force(texts, "")), set[_Holder]()
        for requirement in requirements:  # The list grows as packages are met.
            installed = self.named(canonical(requirement.name))
            if installed is None or self._unmet(installed, requirement):
                return requirement.name
            for extra in {"", *requirement.extras}:
                if (installed, extra) not in seen:
                    seen.add((installed, extra))
                    requirements += self._in_force(installed.requirements, extra)
        return None

    def is_required(self, name: str) -> bool:
        """Tells whether torch needs a package with libraries, directly or through another."""
        return any(canonical(requirement.name) == name for _, requirement in self._pins)

    def shared_files(self) -> Iterator[SharedFiles]:
        """Yields each group of torch's and NVIDIA's wheels that overwrite each other."""
        owners: dict[str, list[Distribution]] = {}
        for distribution in self._native:
            for path in dict.fromkeys(distribution.libraries):
                owners.setdefault(path, []).append(distribution)
        for group in dict.fromkeys(tuple(own) for own in owners.values() if len(own) > 1):
            yield SharedFiles(group, tuple(p for p, own in owners.items() if tuple(own) == group))

    def lost_files(self) -> Iterator[tuple[Distribution, list[str]]]:
        """Yields each wheel that torch needs with the libraries of its RECORD that are gone."""
        for distribution in (d for d in self._native if "triton" not in d.name):
            lost = [path for path in distribution.libraries if not self._view.find(path)]
            is_needed = lost and (
                distribution.name == "torch" or self.is_required(distribution.name)
            )
            if is_needed and distribution.installer != "conda":  # conda moves them to its prefix.
                yield distribution, lost

    @cached_property
    def _native(self) -> list[Distribution]:
        return [d for d in self.all if d.name == "torch" or d.name.startswith(_NATIVE)]

    def _first_holders(self) -> list[_Holder]:
        torch = self.named("torch")
        # conda's own solver keeps its packages in step, and leaves the metadata behind.
        return [(torch, "")] if torch and torch.installer != "conda" else []

    @cached_property
    def _pins(self) -> list[tuple[Distribution, "Requirement"]]:
        waiting, pins = self._first_holders(), []
        for holder, extra in waiting:
            for requirement in self._in_force(_native_requirements(holder, extra), extra):
                pins.append((holder, requirement))
                self._follow(requirement.name, requirement.extras, waiting)
        return pins

    def _can_any_pin_matter(self) -> bool:
        """Tells whether any pin may be unmet. One that is met needs no look at its marker."""
        waiting = self._first_holders()
        for holder, extra in waiting:
            for text in _native_requirements(holder, extra):
                if (met := self._met(text)) is None:
                    return True
                self._follow(*met, waiting)
        return False

    def _met(self, text: str) -> tuple[str, list[str]] | None:
        """Gives a requirement's name and extras, if the installed version is one that it allows."""
        parts = _NAME_EXTRAS_VERSIONS.match(text)
        installed = self.named(canonical(parts[1])) if parts else None
        if parts and installed and _allows(parts[3], installed.version):
            return parts[1], (parts[2] or "").replace(",", " ").split()
        return None

    def _follow(self, name: str, extras: Iterable[str], waiting: list[_Holder]) -> None:
        needed = self.named(canonical(name))
        more = [(needed, extra) for extra in sorted(extras) if needed]
        waiting += (item for item in more if item not in waiting)

    def _in_force(self, texts: list[str], extra: str) -> Iterator["Requirement"]:
        if not texts:
            return
        from packaging.requirements import Requirement

        setting = {"extra": extra}
        if self._python_version:
            version = self._python_version.rstrip("t")
            setting |= {"python_version": version, "python_full_version": f"{version}.0"}
        if self._machine:
            setting["platform_machine"] = self._machine
        for text in texts:
            try:
                requirement = Requirement(text)
                if requirement.marker is None or requirement.marker.evaluate(setting):
                    yield requirement
            except (ValueError, KeyError, RecursionError):
                continue

    def _unmet(self, holder: Distribution, requirement: "Requirement") -> UnmetPin | None:
        name = canonical(requirement.name)
        installed = self.named(name)
        if installed and _allows(str(requirement.specifier), installed.version) is not False:
            return None
        return UnmetPin(holder, name, f"{name}{requirement.specifier}", installed)


def _allows(specifiers: str, version: str) -> bool | None:
    """Tells whether a version meets a pin, or gives None where either cannot be understood."""
    if all(_plainly_allows(each.strip(), version) for each in specifiers.split(",")):
        return True
    from packaging.specifiers import SpecifierSet

    # A site's own build, such as 2.7.1+computecanada, meets a pin on 2.7.1+cu126 well enough.
    public = ",".join(part.partition("+")[0] for part in specifiers.split(","))
    try:
        return SpecifierSet(public).contains(version, prereleases=True)
    except ValueError:
        return None


def _plainly_allows(specifier: str, version: str) -> bool:
    """Passes the pins that are met by numbers alone, which spares the import of `packaging`."""
    if specifier in ("", f"=={version}", f"=={version}.*"):
        return True
    if not (plain := _PLAIN_PIN.fullmatch(f"{specifier} {version}")):
        return False
    given = plain[2].split(".")
    limit, installed = (
        [*map(int, each), *[0] * (8 - len(each))] for each in (given, plain[3].split("."))
    )
    if plain[1] == "~=":
        return installed >= limit and installed[: len(given) - 1] == limit[: len(given) - 1] != []
    is_equal = installed == limit and not plain[4]
    return {"==": is_equal, ">=": installed >= limit, "<": installed < limit}[plain[1]]


def _native_requirements(holder: Distribution, extra: str) -> list[str]:
    """Lists the requirements on packages with libraries that may be in force for an extra."""
    texts = (text for text in holder.requirements if text.lower().startswith(_NATIVE))
    return [text for text in texts if not extra or extra in text.partition(";")[2]]
