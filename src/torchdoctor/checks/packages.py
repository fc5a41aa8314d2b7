"""package-conflict: wheels that overwrite each other, break a pin or have lost files."""

from collections.abc import Collection, Iterator

from torchdoctor.checks import wording
from torchdoctor.checks.case import Case, Problem, name_of, severity
from torchdoctor.core.findings import Evidence, Finding, Remedy
from torchdoctor.core.text import count, listing
from torchdoctor.evidence.packages import SharedFiles, UnmetPin
from torchdoctor.installs.python.distributions import Distribution
from torchdoctor.loader.faults import Fault, MissingVersion, NotFound, UnboundSymbol


def package_conflicts(case: Case) -> Iterator[Finding]:
    packages = case.dossier.packages
    for shared in packages.shared_files():
        yield _shared(case, shared)
    for distribution, lost in packages.lost_files():
        # A file that has only moved is a missing library, which a repair can point at.
        lost = [p for p in lost if not _has_moved(case, p) and not _is_reported(case, p)]  # noqa: PLW2901
        if lost:
            yield _lost(case, distribution, lost)
    pins = list({pin.name: pin for pin in packages.unmet_pins()}.values())
    for pin in pins:
        if pin.installed:
            yield _wrong_version(case, pin, pin.installed)
    if absent := [pin for pin in pins if not pin.installed and "triton" not in pin.name]:
        yield from _not_installed(case, absent)


def _has_moved(case: Case, path: str) -> bool:
    return any(c.source in ("twin", "install") for c in case.dossier.finder.copies(name_of(path)))


def _is_reported(case: Case, path: str) -> bool:
    """As an incomplete install, or as a late load that will fail."""
    late = [
        p.fault for p in case.all_problems if p.role == "late" and isinstance(p.fault, NotFound)
    ]
    is_late = any(fault.lookup.name == name_of(path) for fault in late)
    is_early = any(
        isinstance(p.fault, NotFound) and p.stops_the_load and p.fault.lookup.name == name_of(path)
        for p in case.all_problems
    )
    return (is_late and not is_early) or name_of(path).startswith(("_C.", "libtorch_global_deps"))


def _caused_by(case: Case, paths: Collection[str]) -> list[Problem[Fault]]:
    """The faults that the wrong release of these files, or their absence, would explain."""

    def is_explained(problem: Problem[Fault]) -> bool:
        fault = problem.fault
        if isinstance(fault, NotFound):
            return fault.lookup.name in map(name_of, paths)
        if not isinstance(fault, MissingVersion | UnboundSymbol):
            return False
        suspect = (
            fault.provider if isinstance(fault, MissingVersion) else wording.suspect(case, fault)
        )
        return suspect is not None and case.around.tidy(suspect.path) in paths

    return case.claim(Fault, is_explained)


def _shared(case: Case, shared: SharedFiles) -> Finding:
    packages, problems = case.dossier.packages, _caused_by(case, shared.paths)
    cuda = (case.install.cuda or "").partition(".")[0]
    keeper = max(
        shared.owners, key=lambda d: (packages.is_required(d.name), d.name.endswith(f"-cu{cuda}"))
    )
    names = listing([f"{owner.name} {owner.version}" for owner in shared.owners])
    again = packages.install_command(f"{keeper.name}=={keeper.version}", force=True)
    others = [owner.name for owner in shared.owners if owner.name != keeper.name]
    removal = f"{packages.uninstall_command(*others)} && " if others else ""
    return Finding(
        "package-conflict",
        severity(problems),
        shared.paths[0],
        keeper.name,
        f"{names} install the same files, so the one installed last overwrote the other",
        (Evidence("shared", listing(shared.paths, 2)), *wording.failure_evidence(problems)),
        (Remedy("keep the one that this torch needs, and put its files back", removal + again),),
    )


def _lost(case: Case, distribution: Distribution, lost: list[str]) -> Finding:
    problems = _caused_by(case, lost)
    names = listing([name_of(path) for path in lost], 3)
    wanted = f"{distribution.name}=={distribution.version}"
    return Finding(
        "package-conflict",
        severity(problems),
        lost[0],
        name_of(lost[0]),
        f"{distribution.name} installed {names}, which {'is' if len(lost) == 1 else 'are'} gone",
        (
            *(Evidence("missing", path) for path in lost[:3]),
            Evidence("likely", "a scratch purge, or the removal of a wheel that shared the path"),
        ),
        (Remedy("reinstall it", case.dossier.packages.install_command(wanted, force=True)),),
        wanted=tuple(map(name_of, lost)),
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
        (Remedy("install that version", case.dossier.packages.install_command(pin.wanted)),),
    )


def _not_installed(case: Case, pins: list[UnmetPin]) -> Iterator[Finding]:
    # Where a library is missed as well, that finding says it all.
    if not any(isinstance(p.fault, NotFound) and p.stops_the_load for p in case.all_problems):
        yield Finding(
            "package-conflict",
            "warning",
            case.install.root,
            pins[0].name,
            f"torch needs {count(len(pins), 'package')} that the environment does not have",
            (Evidence("missing", listing([pin.wanted for pin in pins])),),
            (
                Remedy(
                    "install them", case.dossier.packages.install_command(*(p.wanted for p in pins))
                ),
            ),
        )
