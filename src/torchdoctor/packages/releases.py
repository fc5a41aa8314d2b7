"""Chooses among the published builds of torch and its companions, which a table lists."""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property, lru_cache

from packaging.specifiers import InvalidSpecifier, SpecifierSet
from packaging.version import InvalidVersion

from torchdoctor.core.values import frozen
from torchdoctor.core.versions import dotted, natural_order, numbers
from torchdoctor.packages.indexes import index_url
from torchdoctor.rulebook.formats import Wheel

Release = tuple[int, ...]


@frozen
class Platform:
    """What a wheel has to be for. A Python or glibc that is not known rules nothing out."""

    machine: str
    python: str | None = None
    glibc: tuple[int, ...] | None = None  # It is empty under musl.

    def takes(self, wheel: Wheel) -> bool:
        """Tells whether one of an entry's wheels installs and loads here."""
        has_python = self.python is None or self.python in wheel.pythons
        has_glibc = self.glibc is None or self.glibc >= numbers(wheel.glibc)
        return wheel.machine == self.machine and has_python and has_glibc

    def __str__(self) -> str:
        libc = f"glibc {dotted(self.glibc)}" if self.glibc else "musl"
        parts = [self.python and f"Python {self.python}", self.glibc is not None and libc]
        known = " with ".join(part for part in parts if part)
        return f"{known} on {self.machine}" if known else self.machine


@frozen
class Build:
    """One build of one release, in one index."""

    wheel: Wheel
    label: str

    @property
    def release(self) -> Release:
        """Its three numbers."""
        return release_of(self.wheel.version)

    @property
    def version(self) -> str:
        """The version that its metadata has, which is what an installer goes by."""
        is_labelled = self.wheel.index and not self.wheel.unlabelled
        return f"{self.wheel.version}+{self.label}" if is_labelled else self.wheel.version

    @property
    def index(self) -> str | None:
        """The address of PyTorch's index that has it, or None for PyPI."""
        return index_url(self.label) if self.wheel.index else None

    @property
    def cuda(self) -> tuple[int, ...]:
        """Its CUDA version, if it is for CUDA."""
        return cuda_of(self.label)


@frozen
class Choice:
    """A build of torch, with the builds of the installed companions that go with it."""

    torch: Build
    companions: tuple[Build, ...] = ()
    left_out: tuple[str, ...] = ()  # These companions have no build for it.


@frozen
class Present:
    """The torch that is installed, and the versions of its companions by their names."""

    release: Release
    label: str  # Any torch for CUDA 12.6 has the label cu126, whoever built it.
    is_published: bool  # PyTorch built it, and not a site, conda or the user.
    companions: tuple[tuple[str, str], ...] = ()


@frozen
class Wanted:
    """What a build of torch has to do."""

    suits: Callable[[Build], bool]
    driver: tuple[int, ...] = ()  # The newest CUDA that the driver runs in full, if that is known.
    purpose: str = ""  # It completes "no published torch for this Python ...".
    gpu: tuple[int, ...] = ()  # The highest compute capability that it has to run on.
    is_about_release: bool = False  # Only some releases will do, whatever their builds.
    glibc: tuple[int, ...] = ()  # The node's glibc, where that is not this machine.
    companion: str = ""  # This companion must have a build for it.


class Releases:
    """The table, as it stands for one platform."""

    def __init__(self, wheels: Sequence[Wheel], platform: Platform) -> None:
        self._wheels = wheels
        self.platform = platform

    @cached_property
    def companion_names(self) -> list[str]:
        """The packages that the table has, apart from torch."""
        return sorted(self._by_package.keys() - {"torch"})

    def has(self, release: Release) -> bool:
        """Tells whether the table knows a release of torch."""
        return any(release_of(wheel.version) == release for wheel in self._of("torch"))

    @cached_property
    def newest_on_index(self) -> Release:
        """The last release whose builds on PyTorch's index are known."""
        return max((release_of(w.version) for w in self._of("torch") if w.index), default=())

    @cached_property
    def newest_gpu(self) -> tuple[int, ...]:
        """The highest compute capability that any build has code for."""
        codes = (number for w in self._of("torch") for gpu in w.gpus for number in numbers(gpu))
        return divmod(max(codes, default=0), 10)

    def has_ended(self, name: str) -> bool:
        """Tells whether each wheel of a companion is tied to a release that the table has."""
        return all(wheel.torch.startswith("==") for wheel in self._of(name))

    def torches(self) -> Iterator[Build]:
        """Yields every build of torch that can be installed."""
        for wheel in filter(self.platform.takes, self._of("torch")):
            yield from (Build(wheel, label) for label in wheel.builds)

    def companion(
        self, name: str, release: Release, label: str | None, on_index: bool, own: str = ""
    ) -> Build | None:
        """Finds a companion for a build of torch, or with no `label` for any build.

        It keeps the version that the user has, `own`, if it can, and else takes the newest.
        """
        version = dotted(release)
        suitable = (
            wheel
            for wheel in self._of(name)
            if (label in wheel.builds or not (label and wheel.builds))
            and allows(wheel.torch, version)
            and self.platform.takes(wheel)
        )

        def merit(wheel: Wheel) -> tuple[object, ...]:
            is_own = wheel.version == own.partition("+")[0]
            return is_own, natural_order(wheel.version), wheel.index == on_index

        best = max(suitable, key=merit, default=None)
        return Build(best, label or "") if best else None

    def choose(self, present: Present, wanted: Wanted) -> Choice | None:
        """Finds the build that does what is wanted and changes the least."""
        choices = [
            self._with_companions(build, present)
            for build in self.torches()
            if wanted.suits(build) and not (present.is_published and _is_the_same(build, present))
        ]
        usable = (choice for choice in choices if wanted.companion not in choice.left_out)
        return min(usable, key=lambda choice: self._cost(choice, present, wanted), default=None)

    def nearest_platform(self, present: Present, wanted: Wanted) -> tuple[Platform, Choice] | None:
        """Finds another Python, or else a newer glibc, under which some build would do."""
        here = self.platform
        pythons = {p for wheel in self._of("torch") for p in wheel.pythons if not p.endswith("t")}
        own = numbers(here.python or "")[-1:] or (0,)
        by_distance = sorted(pythons, key=lambda p: (abs(numbers(p)[-1] - own[0]), p))
        others = [replace(here, python=python) for python in by_distance]
        if here.glibc is not None:
            releases = sorted({numbers(wheel.glibc) for wheel in self._of("torch")})
            others += (replace(here, glibc=glibc) for glibc in releases if glibc > here.glibc)
        for platform in others:
            if choice := Releases(self._wheels, platform).choose(present, wanted):
                return platform, choice
        return None

    def _of(self, package: str) -> Sequence[Wheel]:
        return self._by_package.get(package, ())

    @cached_property
    def _by_package(self) -> dict[str, list[Wheel]]:
        groups: dict[str, list[Wheel]] = {}
        for wheel in self._wheels:
            groups.setdefault(wheel.package, []).append(wheel)
        return groups

    def _with_companions(self, torch: Build, present: Present) -> Choice:
        found = {
            name: self.companion(name, torch.release, torch.label, torch.wheel.index, own)
            for name, own in present.companions
        }
        left_out = tuple(name for name, build in found.items() if build is None)
        return Choice(torch, tuple(filter(None, found.values())), left_out)

    def _cost(self, choice: Choice, present: Present, wanted: Wanted) -> tuple[object, ...]:
        build, cuda = choice.torch, choice.torch.cuda
        # The table lists few of the other companions' builds, so their lack proves little.
        lost = [name for name in choice.left_out if name in self._built_beside_torch]
        is_ahead = bool(wanted.driver) and cuda > wanted.driver
        return (
            build.release != present.release,
            len(lost),
            abs(self._position(build.release) - self._position(present.release)),
            len(choice.left_out),
            [-number for number in build.release],
            build.label != present.label,
            cuda if is_ahead else (),
            build.wheel.index,
            # A driver that is not known is likelier to run an older CUDA.
            [*cuda] if cuda and not wanted.driver else [-n for n in numbers(build.label)],
        )

    @cached_property
    def _built_beside_torch(self) -> set[str]:
        return {wheel.package for wheel in self._wheels if wheel.index and not wheel.unlabelled}

    @cached_property
    def _minor_releases(self) -> set[Release]:
        return {release_of(wheel.version)[:2] for wheel in self._of("torch")}

    def _position(self, release: Release) -> int:
        """Counts minor releases, so that 1.13 is next to 2.0. No release counts as the newest."""
        return sum(not release or minor <= release[:2] for minor in self._minor_releases)


def release_of(version: str) -> Release:
    """Gives the three numbers of a version such as 2.7.1+cu126, 2.4.0a0 or 2.1.2.post4."""
    return numbers(version.partition("+")[0])[:3]


def cuda_of(label: str) -> tuple[int, ...]:
    """Gives the CUDA version that a label such as cu126 stands for, and nothing for any other."""
    match = re.fullmatch(r"cu([0-9]{1,2})([0-9])", label)
    return (int(match[1]), int(match[2])) if match else ()


def flavour_of(label: str) -> str:
    """Spells what a build is for, as in "CUDA 12.6" or "the CPU"."""
    if cuda := cuda_of(label):
        return f"CUDA {dotted(cuda)}"
    return label.replace("rocm", "ROCm ").replace("cpu", "the CPU").replace("xpu", "Intel's GPUs")


@lru_cache(maxsize=4096)
def allows(specifiers: str, version: str) -> bool:
    """Tells whether a version meets some specifiers. Text that is neither meets nothing."""
    try:
        return SpecifierSet(specifiers).contains(version, prereleases=True)
    except (InvalidSpecifier, InvalidVersion):
        return False


def _is_the_same(build: Build, present: Present) -> bool:
    return (build.release, build.label) == (present.release, present.label)
