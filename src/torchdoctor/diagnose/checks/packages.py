"""Checks for wheels that overwrite each other, break a pin or lost files (package-conflict)."""

import os
from collections.abc import Collection, Iterator
from dataclasses import replace
from os.path import basename

from torchdoctor.core.findings import Evidence, Finding, Remedy
from torchdoctor.core.text import count, listing
from torchdoctor.diagnose import wording
from torchdoctor.diagnose.case import Case, Problem, severity
from torchdoctor.loader.faults import Fault, Mismatch, NotFound
from torchdoctor.packages.environment import SharedFiles, UnmetPin
from torchdoctor.packages.wheels import Distribution

_MAX_NAMES = 12


def package_conflicts(case: Case) -> Iterator[Finding]:
    """Reports where the packages' metadata shows that torch lacks the wheels that it needs."""
    if case.install.job and not case.install.is_torch:
        return
    packages = case.simulation.packages
    for shared in packages.shared_files():
        yield _shared(case, shared)
    for distribution, gone in packages.lost_files():
        if lost := [path for path in gone if not _has_better_finding(case, path)]:
            yield _lost(case, distribution, lost)
    pins = list({pin.name: pin for pin in packages.unmet_pins()}.values())
    for pin in pins:
        if pin.installed:
            yield _wrong_version(case, pin, pin.installed)
    absent = [pin for pin in pins if not pin.installed and "triton" not in pin.name]
    # Where a library is missed as well, that finding says it all.
    if absent and not any(p.stops_the_load and _missing_name(p.fault) for p in case.all_problems):
        yield _not_installed(case, absent)


def _has_better_finding(case: Case, path: str) -> bool:
    """Tells whether a lost file has only moved, or another rule says what it was for."""
    name = basename(path)
    copies = case.finder.copies(name, [os.path.dirname(path)])
    has_moved = any(copy.source in ("twin", "install") for copy in copies)
    roles = {p.role for p in case.all_problems if _missing_name(p.fault) == name}
    return has_moved or roles == {"late"} or name.startswith(("_C.", "libtorch_global_deps"))


def _missing_name(fault: Fault) -> str | None:
    return fault.lookup.name if isinstance(fault, NotFound) else None


def _caused_by(case: Case, paths: Collection[str]) -> list[Problem[Fault]]:
    """Claims the faults that the wrong release of these files, or their absence, would explain."""

    def is_explained(problem: Problem[Fault]) -> bool:
        if isinstance(problem.fault, Mismatch) and (
            suspect := wording.suspect(case, problem.fault)
        ):
            return case.view.absolute(suspect.path) in paths
        return _missing_name(problem.fault) in set(map(basename, paths))

    return case.claim(Fault, is_explained)


def _shared(case: Case, shared: SharedFiles) -> Finding:
    packages, problems = case.simulation.packages, _caused_by(case, shared.paths)
    cuda = case.install.cuda_major
    keeper = max(
        shared.owners, key=lambda d: (packages.is_required(d.name), d.name.endswith(f"-cu{cuda}"))
    )
    names = listing([f"{owner.name} {owner.version}" for owner in shared.owners])
    others = tuple(owner.name for owner in shared.owners if owner.name != keeper.name)
    action = replace(case.simulation.installers.reinstall(keeper), replaces=others)
    return Finding(
        "package-conflict",
        severity(problems),
        shared.paths[0],
        keeper.name,
        f"{names} install the same files, so the one installed last overwrote the other",
        (Evidence("shared", listing(shared.paths, 2)), *wording.failure_evidence(problems)),
        (Remedy("keep the one that this torch needs, and put its files back", action=action),),
    )


def _lost(case: Case, distribution: Distribution, lost: list[str]) -> Finding:
    problems = _caused_by(case, lost)
    names = listing([basename(path) for path in lost], 3)
    return Finding(
        "package-conflict",
        severity(problems),
        lost[0],
        basename(lost[0]),
        f"{distribution.name} installed {names}, which {'is' if len(lost) == 1 else 'are'} gone",
        (
            *(Evidence("missing", path) for path in lost[:3]),
            Evidence("likely", "a scratch purge, or the removal of a wheel that shared the path"),
        ),
        (Remedy("reinstall it", action=case.simulation.installers.reinstall(distribution)),),
        wanted=tuple(map(basename, lost)),
    )


def _wrong_version(case: Case, pin: UnmetPin, installed: Distribution) -> Finding:
    problems = _caused_by(case, installed.libraries)
    return Finding(
        "package-conflict",
        severity(problems),
        installed.folder,
        pin.name,
        f"{pin.holder.name} needs {pin.wanted}, and {installed.version} is installed",
        (Evidence("package", installed.folder), *wording.failure_evidence(problems)),
        wording.version_remedies(case, "install that version", pin.wanted, installed),
    )


def left_out_wheels(case: Case) -> Iterator[Finding]:
    """Reports as one the libraries of several wheels that were left out, as by --no-deps."""
    if not (case.fails and wording.absent_wheels_that_fail(case)):
        return
    absent = (pin for pin in case.simulation.packages.unmet_pins() if not pin.installed)
    pins = {pin.name: pin for pin in absent if "triton" not in pin.name}
    if len(pins) < 2:
        return
    problems = case.claim(NotFound, lambda p: wording.wheel_of(case, p.fault.lookup.name) in pins)
    if stopping := [problem for problem in problems if problem.stops_the_load]:
        yield _left_out(case, list(pins.values()), stopping)


def _left_out(case: Case, pins: list[UnmetPin], problems: list[Problem[NotFound]]) -> Finding:
    # torch seeks some by a pattern, and only once it has missed another by its name.
    named = [p for p in problems if "*" not in p.fault.lookup.name] or problems
    needed = {problem.fault.lookup.name.partition(".*")[0]: problem for problem in named}
    copies = {name: case.finder.copies(name) for name in needed}
    cures = [wording.provisions(name, found) for name, found in copies.items()]
    name, first = next(iter(needed.items()))
    others = count(len(needed) - 1, "more library", "more libraries")
    lacking = f"{name} and {others}" if len(needed) > 1 else name
    return Finding(
        "missing-library",
        "error",
        first.fault.lookup.requester.path,
        name,
        f"torch needs {lacking}, and {count(len(pins), 'package')} that it requires "
        "are not installed",
        (
            Evidence("missing", listing(list(needed), _MAX_NAMES)),
            Evidence("packages", listing([pin.wanted for pin in pins])),
            Evidence("likely", "it was installed with --no-deps, or they were removed"),
            *wording.found_evidence(copies[name]),
        ),
        (wording.completion(case), *wording.module_remedies(case, copies[name])),
        # Other copies are a cure only if there is one of each.
        cures=cures[0] if all(cures) else (),
        wanted=tuple(needed),
    )


def _not_installed(case: Case, pins: list[UnmetPin]) -> Finding:
    wanted = [pin.wanted for pin in pins]
    return Finding(
        "package-conflict",
        "warning",
        case.install.root,
        pins[0].name,
        f"torch needs {count(len(pins), 'package')} that the environment does not have",
        (Evidence("missing", listing(wanted)),),
        (wording.completion(case),),
    )
