"""Sorts the requirements of wheels into what an installer would add, and what it must not."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet

from torchdoctor.core.values import frozen
from torchdoctor.installs.python.wheels.request import WheelRequest
from torchdoctor.packages.wheel_files import WheelFile
from torchdoctor.packages.wheels import Distribution, canonical

_MOST_EXTRAS = 32  # No more than these are followed for one wheel.


class Need(NamedTuple):
    """A requirement of a wheel that is in force, and is not met."""

    wheel: WheelFile
    name: str
    wanted: str  # As an installer takes it.
    is_exact: bool  # It allows one release.
    present: str | None  # The release that is there instead.


@frozen
class Needs:
    """What some wheels ask for, beyond what the environment has."""

    awaited: tuple[Need, ...]  # An installer would add or replace these.
    # To meet one of these, it would have to replace torch, a part of it, or another of the wheels.
    conflicts: tuple[Need, ...]
    outdated: tuple[Distribution, ...]  # These would give way to the awaited ones.


def needs_of(request: WheelRequest, wheels: Sequence[WheelFile]) -> Needs:
    """Holds the requirements of wheels that are installed together against the environment."""
    packages = request.packages
    arriving = {wheel.name: wheel for wheel in wheels}
    held = set(arriving)
    if "torch" not in arriving and (torch := packages.named("torch")):
        held |= {"torch", *(each.name for each in _in_step_with(request, torch))}
    awaited, conflicts = list[Need](), list[Need]()
    for wheel in wheels:
        holders = [(wheel.name, "")]
        for holder, extra in holders:  # The list grows as extras are asked for.
            source = arriving.get(holder) or packages.named(holder)
            for requirement in _in_force(request, source.requirements if source else (), extra):
                name = canonical(requirement.name)
                own = arriving.get(name)
                present = str(own.stated.version) if own else _version_of(request, name)
                if present and _allows(requirement.specifier, present):
                    asked = ((name, each) for each in sorted(requirement.extras))
                    more = [each for each in asked if each not in holders]
                    holders += more[: _MOST_EXTRAS - len(holders)]
                    continue
                requirement.marker = None
                need = Need(wheel, name, str(requirement), _is_exact(requirement), present)
                is_held = name in held or (name == "torch" and present)
                (conflicts if is_held else awaited).append(need)
    replaced = [*filter(None, (packages.named(need.name) for need in awaited if need.present))]
    outdated = [*replaced, *(each for old in replaced for each in _in_step_with(request, old))]
    kept = {*held, "torch"}
    return Needs(tuple(awaited), tuple(conflicts), tuple(d for d in outdated if d.name not in kept))


def requires_torch(request: WheelRequest, wheel: WheelFile) -> bool:
    """Tells whether a wheel asks for torch, apart from its extras."""
    texts = [text for text in wheel.requirements if text.lower().startswith("torch")]
    return any(canonical(each.name) == "torch" for each in _in_force(request, texts))


def _version_of(request: WheelRequest, name: str) -> str | None:
    if installed := request.packages.named(name):
        return installed.version
    return (request.torch.version or "0") if name == "torch" and request.torch else None


def _in_step_with(request: WheelRequest, package: Distribution) -> list[Distribution]:
    """Lists what a package pins tightly, at any depth, as torch does NVIDIA's wheels."""
    found = [package]
    for holder in found:  # The list grows as packages are met.
        for requirement in _parsed([t for t in holder.requirements if "==" in t or "~=" in t]):
            pinned = request.packages.named(canonical(requirement.name))
            is_own_extra = holder is package and "extra" in str(requirement.marker)
            if is_own_extra and package.name != "cuda-toolkit":  # That package is all extras.
                continue
            is_tight = any(each.operator in ("==", "~=") for each in requirement.specifier)
            if pinned and pinned not in found and is_tight:
                found.append(pinned)
    return found[1:]


def _is_exact(requirement: Requirement) -> bool:
    return any(each.operator in ("==", "===") for each in requirement.specifier)


def _allows(specifiers: SpecifierSet, version: str) -> bool:
    # A site's own build, such as 2.7.1+computecanada, and conda's 2.1.2.post4 are that release.
    try:
        public = SpecifierSet(",".join(str(each).partition("+")[0] for each in specifiers))
        spellings = (version, version.partition(".post")[0])
        return any(public.contains(each, prereleases=True) for each in spellings)
    except ValueError:
        return True


def _in_force(
    request: WheelRequest, texts: Sequence[str], extra: str = ""
) -> Iterator[Requirement]:
    release = f"3.{request.target.minor}"
    setting = {
        "extra": extra,
        "python_version": release,
        "python_full_version": request.full_version or f"{release}.0",
        "platform_machine": request.target.machine,
        "platform_system": "Linux",
        "sys_platform": "linux",
    }
    for requirement in _parsed(texts):
        try:
            if requirement.marker is None or requirement.marker.evaluate(setting):
                yield requirement
        except (ValueError, KeyError, RecursionError):
            continue


def _parsed(texts: Sequence[str]) -> Iterator[Requirement]:
    for text in texts:
        try:
            yield Requirement(text)
        except (ValueError, RecursionError):
            continue
