"""Turns the remedies that suit any library into those that suit an R user."""

import os
from collections.abc import Iterator
from dataclasses import replace

from torchdoctor.core.actions import Prepend, Together, VariableChange
from torchdoctor.core.findings import Evidence, Finding, Provide, Remedy
from torchdoctor.core.text import listing
from torchdoctor.core.versions import numbers
from torchdoctor.installs.model import Install, Simulation
from torchdoctor.installs.r.advice.actions import Download, InstallPackages
from torchdoctor.installs.r.advice.installing import Advice
from torchdoctor.installs.r.host import default_r
from torchdoctor.installs.r.jobs.acts import Session
from torchdoctor.installs.r.jobs.run import follow
from torchdoctor.installs.r.lantern import has_other_libtorch
from torchdoctor.installs.simulate import Earlier, HostChoice, simulate
from torchdoctor.installs.world import World
from torchdoctor.packages.r import built_with, description, package_holding
from torchdoctor.packages.r_installed import read_package

_OF_LINKING = ("missing-library", "missing-version", "undefined-symbol")
# A package's compiled code breaks these rules where it was built for other libraries than it meets.
_OF_A_STALE_BUILD = (*_OF_LINKING, "extension-mismatch")
_MOST_LOADED_FIRST = 16

# People try to cure the faults of these rules with each variable.
_MEANT_FOR = {
    "LD_LIBRARY_PATH": (*_OF_LINKING, "shadowed-library"),
    "LD_PRELOAD": (*_OF_LINKING, "symbol-clash"),
}
_TOO_LATE = "but the loader reads that only as R starts, before any of R's files"


def in_r_terms(simulation: Simulation, advice: Advice, finding: Finding) -> Finding:
    """Rewords the remedies of one finding."""
    if finding.subject == "TORCH_HOME":
        remedy = advice.start_up.unset_variable("TORCH_HOME", "use the libraries in the package")
        return replace(finding, remedies=(remedy,))
    if finding.remedies and isinstance(finding.remedies[0].action, Download):
        return _after_the_packages(simulation, finding)
    package = _package_of(simulation, finding.object)
    if package and finding.rule in _OF_A_STALE_BUILD:
        return _by_reinstalling(simulation, advice, finding, package)
    if simulation.install.is_torch and finding.object == simulation.install.main:
        finding = _about_lantern(simulation, advice, finding)
    remedies = (each for r in finding.remedies for each in _with_profile(simulation, advice, r))
    return replace(finding, remedies=tuple(remedies))


def with_vain_attempts(finding: Finding, session: Session) -> Finding:
    """Adds to a finding the lines of R's files that seem to cure it, and cannot."""
    evidence = [
        Evidence("too late", f"{session.origins[name]} sets {name}, {_TOO_LATE}")
        for name, rules in _MEANT_FOR.items()
        if finding.rule in rules and name in session.origins
    ]
    if finding.severity == "error":
        reason = "has no line break at its end, so R does not run its last line"
        evidence += (Evidence("ignored", f"{path} {reason}") for path in session.cut_profiles)
    return replace(finding, evidence=(*finding.evidence, *evidence))


def reinstalling(simulation: Simulation, advice: Advice, path: str) -> Remedy | None:
    """Says how to get a good copy of a package's compiled code, or of one of the downloads."""
    folder = _package_of(simulation, path)
    if folder is None:
        text = "download LibTorch and lantern again"
        return advice.download(text, is_again=True) if simulation.is_own(path) else None
    package = read_package(simulation.world.view, folder)
    if "torch" in package.declared:
        downloads = package.code is not None and "TORCH_INSTALL" in package.code.strings
        return advice.install_extension(package.name, folder, downloads)
    text = f"install {package.name} again"
    return advice.install_packages(text, package.name, folder, is_damaged=True)


def by_profile(simulation: Simulation, advice: Advice, change: VariableChange) -> Remedy | None:
    """Has R itself load what a variable would bring, if torch then loads on the model."""
    host, install = simulation.host, simulation.install
    if not (host and host.kind == "r" and simulation.failing_roles):
        return None
    paths, last = [path for path in _entries(change, "LD_PRELOAD") if "/" in path], simulation
    folders = list(_entries(change, "LD_LIBRARY_PATH"))
    while len(paths) <= _MOST_LOADED_FIRST:
        if paths:
            earlier = tuple(Earlier(path, is_global=True) for path in paths)
            fresh = replace(install, importer=host, live=None)
            last = next(simulate(simulation.world, fresh, HostChoice(None, earlier)))
            if last.failing_roles <= {"extension"}:
                return advice.start_up.load_first(paths)
        missing = (lookup.name for _, lookup in last.lookups() if not lookup.found)
        copies = (f"{folder}/{name}" for name in missing for folder in folders)
        more = [p for p in dict.fromkeys(copies) if p not in paths and last.world.view.is_file(p)]
        if not more:
            break
        paths = [*more, *paths]  # What the earlier ones lack has to come before them.
    return None


def after_an_upgrade(world: World, install: Install) -> list[str]:
    """Gives the hints for a torch that another release of R has installed."""
    host = default_r(world)
    built = built_with(world.view, install.package) if install.package else None
    if not (host and host.version and built) or _is_same_release(built, host.version):
        return []
    advice = Advice(world, None, host, follow(world, host).session)
    library = os.path.dirname(install.package or "")
    return [
        f"The torch in {library} is for R {built}, and this is {host.label}.",
        "Load that R, or install torch for this one:",
        f"  {advice.install_packages('', 'torch').command}",
    ]


def _after_the_packages(simulation: Simulation, finding: Finding) -> Finding:
    """install_torch() runs only once the packages that R refuses have been installed."""
    download, *rest = finding.remedies
    sure = (step for step in simulation.failed_imports if step.occasion.certainty == "certain")
    actions = (step.finding.remedies[0].action for step in sure if step.finding)
    installs = [action for action in actions if isinstance(action, InstallPackages)]
    if not installs or download.action is None:
        return finding
    # A new copy of torch's own package gets its downloads in any case.
    action = next((each for each in installs if each.then), None)
    action = action or replace(installs[0], then=(download.action,))
    text = f"install {listing(action.names)}; {download.text}"
    return replace(finding, remedies=(replace(download, text=text, action=action), *rest))


def _package_of(simulation: Simulation, path: str) -> str | None:
    """Finds the package that install.packages has put a file in, as R's library spells it."""
    view, host = simulation.world.view, simulation.host
    folder = package_holding(view, view.absolute(path))
    is_compiled = os.path.basename(os.path.dirname(path)) == "libs"
    if folder is None or host is None or (simulation.is_own(path) and not is_compiled):
        return None
    name = os.path.basename(folder)
    if description(view, folder).get("Priority") == "base":  # It is a part of R itself.
        return None
    session = follow(simulation.world, host, simulation.install.job).session
    spellings = (f"{library}/{name}" for library in session.libraries)
    return next((each for each in spellings if view.same(each, folder)), folder)


def _by_reinstalling(
    simulation: Simulation, advice: Advice, finding: Finding, folder: str
) -> Finding:
    """No path is added to a build for another R. Otherwise a cure that is at hand stays first."""
    world, host = simulation.world, simulation.host
    again = reinstalling(simulation, advice, finding.object)
    assert host is not None
    assert again is not None
    built = built_with(world.view, folder)
    if built and host.version and not _is_same_release(built, host.version):
        text = f"it was built for R {built}, so {again.text}"
        remedies = (replace(again, text=text), advice.update_library(os.path.dirname(folder)))
        return replace(finding, remedies=remedies)
    copies = [cure.copy for cure in finding.cures if isinstance(cure, Provide)]
    own = [r for r in finding.remedies if not r.is_last_resort and r.command != again.command]
    if finding.rule == "extension-mismatch" or not (copies or any(map(_removes, own))):
        return replace(finding, remedies=(again,))
    is_at_hand = any(map(world.modules.holding, copies)) or any(map(_removes, own))
    return replace(finding, remedies=(*own, again) if is_at_hand else (again, *own))


def _removes(remedy: Remedy) -> bool:
    return isinstance(remedy.action, VariableChange) and remedy.action.removes


def _about_lantern(simulation: Simulation, advice: Advice, finding: Finding) -> Finding:
    install = simulation.install
    if finding.rule == "missing-library" and (remedy := advice.unchosen_toolkit(finding.subject)):
        return replace(finding, remedies=(remedy, *finding.remedies))
    if finding.rule == "undefined-symbol" and has_other_libtorch(simulation.world, install):
        return replace(finding, evidence=(*finding.evidence, *advice.both_releases()))
    return finding


def _with_profile(simulation: Simulation, advice: Advice, remedy: Remedy) -> list[Remedy]:
    """A job script can set a variable, and RStudio cannot."""
    change = remedy.action
    line = by_profile(simulation, advice, change) if isinstance(change, VariableChange) else None
    if line is None:
        return [remedy]
    is_in_a_shell = simulation.install.job is not None and simulation.install.live is None
    return [remedy, line] if is_in_a_shell else [line, remedy]


def _entries(change: VariableChange, variable: str) -> Iterator[str]:
    for each in change.changes if isinstance(change, Together) else (change,):
        if isinstance(each, Prepend) and each.variable == variable:
            yield from each.entry.split(":")


def _is_same_release(one: str, other: str) -> bool:
    """Each minor release of R has a library of its own."""
    return numbers(one)[:2] == numbers(other)[:2]
