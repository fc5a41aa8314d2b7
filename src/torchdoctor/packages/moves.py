"""Turns a choice of builds into the action that gets there from what is installed."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from torchdoctor.core.actions import Action, InTurn
from torchdoctor.packages.actions import PackageAction
from torchdoctor.packages.environment import Packages
from torchdoctor.packages.indexes import index_of, index_url
from torchdoctor.packages.installers import Installers
from torchdoctor.packages.releases import Build, Choice, allows
from torchdoctor.packages.wheels import Distribution
from torchdoctor.rulebook.formats import RuntimeWheel


class Moves:
    """The actions that put other builds in one environment. None of them starts by removing."""

    def __init__(
        self, packages: Packages, installers: Installers, runtimes: Sequence[RuntimeWheel]
    ) -> None:
        self._packages = packages
        self._installers = installers
        self._runtimes = runtimes

    def to(self, choice: Choice) -> Action:
        """Installs torch and its companions in one command, so that they resolve together."""
        torch, numpy = choice.torch, self._packages.named("numpy")
        builds = [torch, *(each for each in choice.companions if not self._is_installed(each))]
        requirements = [self._requirement(build) for build in builds]
        indexes = {build.index for build in builds}
        if numpy and not allows(torch.wheel.numpy, numpy.version):
            requirements.append(f"numpy{torch.wheel.numpy}")
            indexes.add(None)
        index = next(filter(None, indexes), None)
        is_mixed = len(indexes) > 1
        only, extra = (None, index) if is_mixed else (index, None)
        first = self._installers.install(*requirements, index=only, extra_index=extra)
        actions = [replace(first, replaces=self._overwritten_by(torch.label))]
        for build in builds:
            # An installer cannot tell two builds apart where neither has a label.
            if self._has_its_version(build) or (is_mixed and build.wheel.unlabelled):
                actions.append(self._again(build))
        return _in_turn(actions)

    def to_companions(self, builds: Sequence[Build]) -> Action:
        """Installs companions in place of builds that do not load, with one command to an index."""
        groups: dict[tuple[str | None, bool], list[str]] = {}
        for build in builds:
            key = (build.index, self._has_its_version(build))
            groups.setdefault(key, []).append(self._requirement(build))
        install = partial(self._installers.install, form="binary")
        return _in_turn(
            [install(*pins, index=i, again=again) for (i, again), pins in groups.items()]
        )

    def to_unlisted(self, release: str, label: str, companions: Sequence[str]) -> Action:
        """Has the installer find a torch that the table lacks, and companions that go with it."""
        torch = self._packages.named("torch")
        # Without a label of its own, the installed torch would meet any range that holds it.
        wanted = f"torch=={release}+{label}"
        if torch and "+" in torch.version:
            wanted = f"torch<={release},!={torch.version}"
        installed = filter(None, map(self._packages.named, companions))
        others = (f"{p.name}!={p.version}" if "+" in p.version else p.name for p in installed)
        action = self._installers.install(wanted, *others, index=index_url(label), upgrade=True)
        return replace(action, replaces=self._overwritten_by(label))

    def to_unlisted_companion(self, package: Distribution, torch: Distribution) -> Action:
        """Has the installer find a companion for the installed torch, where that torch is from."""
        index, pin = index_of("torch", torch.version), f"torch=={torch.version}"
        install = partial(self._installers.install, index=index, form="binary")
        if index is None:
            return install(f"{package.name}!={package.version}", pin)
        # The first step ends any preference for the installed build, and the second minds the pins.
        return InTurn((install(package.name, again=True), install(package.name, pin)))

    def _again(self, build: Build) -> PackageAction:
        wanted = self._requirement(build)
        return self._installers.install(wanted, index=build.index, form="binary", again=True)

    def _requirement(self, build: Build) -> str:
        """Spells a pin. 2.7.1+cpu meets `==2.7.1`, and only `===` makes it give way to PyPI's."""
        name = build.wheel.package
        installed = self._packages.named(name)
        is_shadowed = installed and installed.version.startswith(f"{build.version}+")
        return f"{name}{'===' if is_shadowed else '=='}{build.version}"

    def _has_its_version(self, build: Build) -> bool:
        installed = self._packages.named(build.wheel.package)
        return installed is not None and installed.version == build.version

    def _is_installed(self, build: Build) -> bool:
        return self._has_its_version(build) and not build.wheel.unlabelled

    def _overwritten_by(self, label: str) -> tuple[str, ...]:
        """Names the installed wheels whose files a build's own would overwrite, and those own.

        Removing the first takes the files of the second along, so both go, and the second return.
        """
        brought = [each for each in self._runtimes if label.startswith(each.builds)]
        names: list[str] = []
        for old in (each for each in self._runtimes if each not in brought):
            new = [each.name for each in brought if each.folder == old.folder]
            if new and self._packages.named(old.name):
                names += [old.name, *new]
        return tuple(dict.fromkeys(names))


def from_source(installers: Installers, package: Distribution) -> Action:
    """Compiles the same release of a package against the torch that is installed."""
    origin = package.origin
    if package.source_tree:
        return installers.build(package.source_tree, "editable")
    if origin and not origin.endswith(".whl"):
        again = installers.reinstall(package)
        if again.form == "folder":
            return again
        if "://" in origin and not again.installer.is_conda:
            return replace(again, form="source")
    wanted = f"{package.name}=={package.version.partition('+')[0]}"
    return installers.install(wanted, form="source", again=True)


def _in_turn(actions: Sequence[Action]) -> Action:
    return actions[0] if len(actions) == 1 else InTurn(tuple(actions))
