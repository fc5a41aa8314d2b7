"""What Python's package metadata says of torch and the wheels that it needs."""

import os
from collections.abc import Iterable, Iterator
from functools import cached_property
from typing import TYPE_CHECKING

from torchdoctor.core.text import command
from torchdoctor.core.values import frozen
from torchdoctor.evidence.plain_pins import PlainPin, plain_pin
from torchdoctor.installs.model import Session, World
from torchdoctor.installs.python.distributions import Distribution, canonical, distributions
from torchdoctor.installs.sessions import package_folders

if TYPE_CHECKING:
    from packaging.requirements import Requirement

_NATIVE = ("nvidia-", "cuda-toolkit", "triton", "pytorch-triton", "rocm")


@frozen
class UnmetPin:
    holder: Distribution
    name: str
    wanted: str  # as pip takes it
    installed: Distribution | None


@frozen
class SharedFiles:
    owners: tuple[Distribution, ...]
    paths: tuple[str, ...]


class Packages:
    def __init__(self, world: World, session: Session) -> None:
        self._world = world
        self._session = session
        self._view = world.view

    @cached_property
    def all(self) -> list[Distribution]:
        install = self._session.install
        folders = package_folders(install, self._session.host)
        return distributions(self._view, folders) if install.kind == "python-torch" else []

    def named(self, name: str) -> Distribution | None:
        return next((d for d in self.all if d.name == name), None)

    def owner(self, path: str) -> Distribution | None:
        path = self._view.absolute(path)
        return next((d for d in [*self._native, *self.all] if path in d.libraries), None)

    def unmet_pins(self) -> Iterator[UnmetPin]:
        """Among the packages with libraries that torch needs, at any depth."""
        for holder, requirement in () if self._are_pins_plainly_met() else self._pins:
            if pin := self._unmet(holder, requirement):
                yield pin

    def unmet_torch_pin(self, name: str) -> UnmetPin | None:
        holder = self.named(name)
        if holder is None or self.named("torch") is None:
            return None
        doubtful = [text for text in holder.requires("torch") if not self._plainly_met(text)]
        requirements = self._in_force(doubtful, "")
        return next(filter(None, (self._unmet(holder, r) for r in requirements)), None)

    def is_required(self, name: str) -> bool:
        return any(canonical(requirement.name) == name for _, requirement in self._pins)

    def shared_files(self) -> Iterator[SharedFiles]:
        owners: dict[str, list[Distribution]] = {}
        for distribution in self._native:
            for path in dict.fromkeys(distribution.libraries):
                owners.setdefault(path, []).append(distribution)
        for group in dict.fromkeys(tuple(own) for own in owners.values() if len(own) > 1):
            yield SharedFiles(group, tuple(p for p, own in owners.items() if tuple(own) == group))

    def lost_files(self) -> Iterator[tuple[Distribution, list[str]]]:
        for distribution in (d for d in self._native if "triton" not in d.name):
            lost = [path for path in distribution.libraries if not self._view.find(path)]
            is_needed = lost and (
                distribution.name == "torch" or self.is_required(distribution.name)
            )
            if is_needed and distribution.installer != "conda":  # conda moves them into its prefix
                yield distribution, lost

    def install_command(self, *wanted: str, force: bool = False) -> str:
        if self._installer == "conda":
            prefix = os.path.dirname(os.path.dirname(self._python))
            names = ["py" * w.startswith("torch=") + w for w in wanted if not w.startswith("-")]
            return command("conda", "install", "-p", prefix, *["--force-reinstall"] * force, *names)
        return self._pip("install", *["--force-reinstall", "--no-deps"] * force, *wanted)

    def uninstall_command(self, *names: str) -> str:
        return self._pip("uninstall", *["-y"] * (self._installer != "uv"), *names)

    def _pip(self, verb: str, *arguments: str) -> str:
        if self._installer == "uv":
            return command("uv", "pip", verb, "--python", self._python, *arguments)
        return command(self._python, "-m", "pip", verb, *arguments)

    @property
    def _python(self) -> str:
        host = self._session.host
        return host.path if host and host.kind == "python" and not host.doubt else "python"

    @property
    def _installer(self) -> str:
        torch = self.named("torch")
        return torch.installer if torch else "pip"

    @cached_property
    def _native(self) -> list[Distribution]:
        return [d for d in self.all if d.name == "torch" or d.name.startswith(_NATIVE)]

    @property
    def _first_holders(self) -> list[tuple[Distribution, str]]:
        torch = self.named("torch")
        # conda's own solver keeps its packages in step, and leaves the metadata behind.
        return [(torch, "")] if torch and torch.installer != "conda" else []

    @cached_property
    def _pins(self) -> list[tuple[Distribution, "Requirement"]]:
        waiting, pins = self._first_holders, []
        for holder, extra in waiting:
            for requirement in self._in_force(_native_requirements(holder, extra), extra):
                pins.append((holder, requirement))
                self._follow(requirement.name, requirement.extras, waiting)
        return pins

    def _are_pins_plainly_met(self) -> bool:
        waiting = self._first_holders
        for holder, extra in waiting:
            for text in _native_requirements(holder, extra):
                if (pin := self._plainly_met(text)) is None:
                    return False
                self._follow(pin.name, pin.extras, waiting)
        return True

    def _plainly_met(self, text: str) -> PlainPin | None:
        pin = plain_pin(text)
        installed = self.named(canonical(pin.name)) if pin else None
        return pin if pin and installed and pin.is_met_by(installed.version) else None

    def _follow(
        self, name: str, extras: Iterable[str], waiting: list[tuple[Distribution, str]]
    ) -> None:
        needed = self.named(canonical(name))
        more = [(needed, extra) for extra in sorted(extras) if needed]
        waiting += (item for item in more if item not in waiting)

    def _in_force(self, texts: list[str], extra: str) -> Iterator["Requirement"]:
        if not texts:
            return
        from packaging.requirements import Requirement

        host, process = self._session.host, self._session.process
        setting = {"extra": extra}
        if host and host.kind == "python" and host.version:
            version = host.version.rstrip("t")
            setting |= {"python_version": version, "python_full_version": f"{version}.0"}
        setting |= {"platform_machine": process.settings.build.machine} if process else {}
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
        # A site's own build, such as 2.7.1+computecanada, meets a pin on 2.7.1+cu126 well enough.
        specifier = type(requirement.specifier)(
            ",".join(str(part).partition("+")[0] for part in requirement.specifier)
        )
        try:
            if installed and specifier.contains(installed.version, prereleases=True):
                return None
        except ValueError:
            return None
        return UnmetPin(holder, name, f"{name}{requirement.specifier}", installed)


def _native_requirements(holder: Distribution, extra: str) -> list[str]:
    """Those that may be in force."""
    texts = (text for text in holder.requirements if text.lower().startswith(_NATIVE))
    return [text for text in texts if not extra or extra in text.partition(";")[2]]
