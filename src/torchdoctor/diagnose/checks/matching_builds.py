"""Says how to make an extension and torch match: by another build of the one, or of the other."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING

from torchdoctor.core.actions import Action, Drop, InTurn
from torchdoctor.core.findings import Remedy
from torchdoctor.core.text import listing
from torchdoctor.core.versions import dotted, numbers
from torchdoctor.installs.model import Simulation
from torchdoctor.packages.conda import CondaEnvironment
from torchdoctor.packages.environment import UnmetPin
from torchdoctor.packages.indexes import index_of
from torchdoctor.packages.moves import from_source
from torchdoctor.packages.releases import (
    Build,
    Present,
    Wanted,
    allows,
    cuda_of,
    flavour_of,
    release_of,
)
from torchdoctor.packages.wheels import Distribution

if TYPE_CHECKING:
    from torchdoctor.installs.python.other_builds import OtherBuilds


class MatchingBuilds:
    """The advice for the extensions of one environment. Those in `mismatched` share a command."""

    def __init__(self, simulation: Simulation, mismatched: Sequence[str] = ()) -> None:
        self._mismatched = mismatched
        self._simulation = simulation
        self._packages = simulation.packages
        self._installers = simulation.installers
        self._torch = self._packages.named("torch")

    def for_mismatch(self, name: str, pin: UnmetPin | None, cuda: str | None) -> list[Remedy]:
        """Advises on an extension that asks for another torch, or needs another major CUDA."""
        package = self._packages.named(name)
        if package is None:
            text = f"in the folder of its sources, build it again for {self._this_torch}"
            return [Remedy(text, action=self._installers.build("."))]
        if package.source_tree or self._is_users_own:
            return [self._from_source(package)]
        conda, is_companion = self._installers.conda_of_torch, name in self._companions
        if conda and (is_companion or package.installer == "conda"):
            return [self._from_conda(conda, package), *self._asked_for(pin)]
        if is_companion:
            return [*self._companion(package), *self._asked_for(pin, name)]
        if pin:
            return [self._by_its_pin(package), *self._asked_for(pin)]
        switches = self._torch_for_cuda([cuda]) if cuda else []
        if self._is_built_apart(package):
            return [self._from_source(package), *switches]
        # Its index may have no sources, and would only give the same wheel again.
        return [*switches, self._from_source(package), self._later_release(package)]

    def for_unmatched(
        self, name: str, axis: str, releases: Sequence[str], is_needed: bool
    ) -> list[Remedy]:
        """Advises on a package that ships builds for these releases of torch, CUDA or ROCm."""
        package = self._packages.named(name)
        own = release_of(self._own_release(axis))
        is_ahead = bool(own) and own < numbers(releases[0])
        others = [self._later_release(package, is_ahead)] if package else []
        if axis == "ROCm" or not is_needed:
            return others
        if axis == "CUDA":
            # Such a package is tied to no release of torch, so any of its own will do.
            switches = self._torch_for_cuda(releases)
            return [*others, *switches] if own else switches
        known = [numbers(release) for release in releases]
        wanted = self._like_this_one(lambda b: any(b.release[: len(k)] == k for k in known))
        return [*self._other_torch(wanted), *others]

    @cached_property
    def _builds(self) -> "OtherBuilds":
        """The table of builds is slow to read, and a note on a healthy job does without it."""
        from torchdoctor.installs.python.other_builds import OtherBuilds

        return OtherBuilds(self._simulation)

    @property
    def _present(self) -> Present:
        return self._builds.present

    @cached_property
    def _this_torch(self) -> str:
        version = self._simulation.install.version
        return f"torch {version}" if version else "this torch"

    @cached_property
    def _companions(self) -> list[str]:
        return self._builds.releases.companion_names

    @cached_property
    def _is_users_own(self) -> bool:
        """Whether torch is built from the user's sources, which no wheel may overwrite."""
        return self._torch is None or bool(self._torch.source_tree)

    def _is_built_apart(self, package: Distribution) -> bool:
        """Tells whether a package cannot be a wheel from PyPI, which takes only manylinux ones."""
        tags = self._simulation.world.view.text(f"{package.folder}/WHEEL")
        return "manylinux" not in (tags or "")

    def _own_release(self, axis: str) -> str:
        install = self._simulation.install
        if axis == "torch":
            return install.version or (self._torch.version if self._torch else "")
        return (install.cuda if axis == "CUDA" else install.rocm) or ""

    def _companion(self, package: Distribution) -> Iterator[Remedy]:
        releases, present, name = self._builds.releases, self._present, package.name
        assert self._torch
        is_nightly = ".dev" in self._torch.version
        if is_nightly or not (releases.has(present.release) or releases.has_ended(name)):
            text = f"let the installer find the {name} for {self._this_torch}"
            yield self._replacing(
                package, text, self._builds.moves.to_unlisted_companion(package, self._torch)
            )
            return
        build = self._build_of(package)
        text = f"install the {name} that was made for {self._this_torch}"
        if build and present.is_published:
            names = (each for each in self._companions if each == name or each in self._mismatched)
            found = filter(None, map(self._packages.named, names))
            together = [
                each for each in found if each.site == package.site and not each.source_tree
            ]
            builds = list(filter(None, map(self._build_of, together)))
            if len(builds) > 1:
                all_names = listing([each.wheel.package for each in builds])
                text = f"install the {all_names} that were made for {self._this_torch}"
            yield self._replacing(package, text, self._builds.moves.to_companions(builds))
        elif build and package.version.partition("+")[0] != build.wheel.version:
            action = self._installers.install(f"{name}=={build.wheel.version}", self._same_torch)
            yield self._replacing(package, text, action)
        elif build:
            yield Remedy(f"get {name} {build.wheel.version} from where this torch came")
            yield self._from_source(package)
        else:
            yield from self._for_a_companion_without_a_build(package)

    def _build_of(self, package: Distribution) -> Build | None:
        present, torch = self._present, self._torch
        on_index = bool(torch and index_of("torch", torch.version))
        # A site that builds torch builds these too, so only the release is the table's to name.
        label = present.label if present.is_published else None
        releases = self._builds.releases
        return releases.companion(package.name, present.release, label, on_index, package.version)

    def _for_a_companion_without_a_build(self, package: Distribution) -> Iterator[Remedy]:
        present, name = self._present, package.name
        wanted = self._like_this_one(lambda _: True, name)
        lack = f"no {name} is published for torch {dotted(present.release)}"
        if not self._builds.releases.has_ended(name):
            lack += f" with {flavour_of(present.label)}"
        if remedies := self._other_torch(wanted):
            yield from (Remedy(f"{lack}, so {r.text}", action=r.action) for r in remedies)
        else:
            yield self._builds.why_none(replace(wanted, purpose=f"has a {name} made for it"))
        yield Remedy(f"do without {name}", action=self._installers.remove(package))

    def _by_its_pin(self, package: Distribution) -> Remedy:
        action = self._installers.install(package.name, self._same_torch, beside=self._torch)
        text = f"let the installer find a {package.name} that allows {self._this_torch}"
        return self._replacing(package, text, action)

    def _from_conda(self, conda: CondaEnvironment, package: Distribution) -> Remedy:
        """Has conda's solver find the package, as it was built against conda's own torch."""
        assert self._torch
        pytorch = conda.owner(f"{self._torch.folder}/METADATA")
        own = conda.owner(f"{package.folder}/METADATA")
        specs = [own.name if own else package.name, *([pytorch.exact] if pytorch else [])]
        action = self._installers.with_conda(conda, *specs, like=self._torch)
        text = f"install conda's {package.name}, which is made for conda's torch"
        if package.installer == "conda":
            return Remedy(text, action=action)
        # The wheel holds the same paths. It goes only once its replacement has been fetched.
        steps = (replace(action, only_fetches=True), self._installers.remove(package), action)
        return Remedy(text, action=InTurn(steps))

    def _from_source(self, package: Distribution) -> Remedy:
        text = f"build {package.name} from its source, for {self._this_torch}"
        return self._replacing(package, text, from_source(self._installers, package))

    def _later_release(self, package: Distribution, is_ahead: bool = False) -> Remedy:
        """Moves the package in one direction only, so that the advice cannot go round."""
        word, operator = ("an earlier", "<") if is_ahead else ("a later", ">")
        wanted = f"{package.name}{operator}{package.version.partition('+')[0]}"
        action = self._installers.install(wanted, self._same_torch)
        text = f"install {word} {package.name}, if there is one for this torch"
        return self._replacing(package, text, action)

    def _replacing(self, package: Distribution, text: str, action: Action) -> Remedy:
        """Allows for a package in a folder of PYTHONPATH, which would hide what is installed."""
        site = package.site
        imposed = self._installers.hiding_entries(site)
        if not imposed or package.source_tree or (self._torch and self._torch.site == site):
            return Remedy(text, action=action)
        if any(other.site == site and other is not package for other in self._packages.all):
            return Remedy(f"{text}, and delete the one in {site}, which hides it", action=action)
        text += ", and take the folder of this one out of PYTHONPATH"
        return Remedy(text, action=InTurn((Drop("PYTHONPATH", imposed), action)))

    @property
    def _same_torch(self) -> str:
        return f"torch=={self._torch.version.partition('+')[0]}" if self._torch else "torch"

    def _asked_for(self, pin: UnmetPin | None, companion: str = "") -> list[Remedy]:
        """Installs the torch that a pin allows, and for the same device as this one."""
        if pin is None:
            return []
        specifiers = ",".join(p.partition("+")[0] for p in pin.wanted[len("torch") :].split(","))
        wanted = self._like_this_one(lambda b: allows(specifiers, b.wheel.version), companion)
        plain = Remedy(
            "install the torch that it asks for", action=self._installers.install(pin.wanted)
        )
        if self._installers.conda_of_torch:
            return [plain]
        return self._other_torch(wanted) or [plain]

    def _torch_for_cuda(self, releases: Sequence[str]) -> list[Remedy]:
        """Keeps torch's release, and takes its build for one of these versions of CUDA."""
        known = [numbers(release) for release in releases]

        def suits(build: Build) -> bool:
            is_for_one = any(build.cuda[: len(cuda)] == cuda for cuda in known)
            return is_for_one and build.release == self._present.release

        if self._present.label.startswith("rocm"):
            return []
        return self._other_torch(Wanted(suits, is_about_release=True))

    def _other_torch(self, wanted: Wanted) -> list[Remedy]:
        return [] if self._is_users_own else self._builds.remedies(wanted)

    def _like_this_one(self, test: Callable[[Build], bool], companion: str = "") -> Wanted:
        """Wants a build for the same kind of device, and for no newer CUDA if there is one."""
        own = self._present.label
        device = own.rstrip("0123456789.")

        def suits(build: Build) -> bool:
            return build.label.rstrip("0123456789.") == device and test(build)

        return Wanted(suits, cuda_of(own), is_about_release=True, companion=companion)
