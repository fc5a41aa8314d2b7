"""Checks for libraries that are not found (missing-library and late-library-missing)."""

import os
from collections.abc import Iterator
from dataclasses import replace
from os.path import basename

from torchdoctor.core.actions import Prepend
from torchdoctor.core.findings import Evidence, Finding, Remedy
from torchdoctor.core.names import is_torch_library, stem
from torchdoctor.core.text import command, count, listing
from torchdoctor.diagnose import wording
from torchdoctor.diagnose.case import Case, Problem, grouped, severity
from torchdoctor.diagnose.copies import LibraryCopy
from torchdoctor.loader.candidates import DefectKind
from torchdoctor.loader.faults import NotFound
from torchdoctor.loader.objects import Lookup
from torchdoctor.machine.sites import unmounted_repository

_MAX_FOLDERS = 6


def missing_libraries(case: Case) -> Iterator[Finding]:
    """Reports each library that was not found, with the places searched and any copies."""
    for name, problems in grouped(case.claim(NotFound), lambda p: p.fault.lookup.name).items():
        problems.sort(key=lambda problem: not problem.stops_the_load)
        first = problems[0]
        if not (first.role == "late" and case.rules.library(name).driver):
            yield _finding(case, name, problems)


def absent_preloads(case: Case) -> Iterator[Finding]:
    """Reports each library that torch's own code insists on, by a pattern, and does not find."""

    def is_pattern(problem: Problem[NotFound]) -> bool:
        lookup = problem.fault.lookup
        return lookup.kind == "dlopen" and "*" in lookup.name and "/" not in lookup.name

    for problem in case.claim(NotFound, is_pattern):
        pattern = problem.fault.lookup.name
        name = pattern.partition(".*")[0]
        because = "NVIDIA's libraries are not where torch expects them, so it seeks them all itself"
        yield Finding(
            "missing-library",
            severity([problem]),
            case.install.main,
            name,
            f"torch preloads {name} from NVIDIA's wheels, and none on Python's path has it",
            (
                Evidence("because", because),
                Evidence("seen as", f"{pattern} not found in the system path"),
            ),
            tuple(wording.package_remedies(case, name)) or (case.inspect(name),),
        )


def _finding(case: Case, name: str, problems: list[Problem[NotFound]]) -> Finding:
    lookup = problems[0].fault.lookup
    own = [a.place.folder for a in lookup.attempts if a.place.owner]
    near = list(dict.fromkeys(map(case.view.absolute, [*own, lookup.requester.origin])))
    copies = case.finder.copies(name, near)
    _, *others = dict.fromkeys(p.fault.lookup.requester.file_name for p in problems)
    evidence = [Evidence("also for", listing(others))] if others else []
    evidence += [*_searched(case, lookup), *_obstacles(case, lookup)]
    evidence += wording.found_evidence(copies)
    for path in [] if copies else case.finder.other_majors(name, near)[:2]:
        evidence.append(Evidence("found", f"{path}, which is another major version"))
    is_searched_for = lookup.kind != "preload" and "/" not in name
    return Finding(
        "late-library-missing" if problems[0].role == "late" else "missing-library",
        "note" if _is_excused(case, problems) else severity(problems),
        lookup.requester.path,
        name,
        _message(lookup, problems[0]),
        tuple(evidence),
        tuple(_remedies(case, lookup, copies)) or (case.inspect(name),),
        cures=wording.provisions(name, copies) if is_searched_for else (),
        wanted=(name,),
    )


def _message(lookup: Lookup, problem: Problem[NotFound]) -> str:
    ending = "does not exist" if "/" in lookup.name else "is not on its search path"
    if lookup.kind == "preload":
        return f"the preload {lookup.name} was not found, so the loader warns and goes on"
    verb = "opens" if lookup.kind == "dlopen" else "needs"
    text = f"{lookup.requester.file_name} {verb} {lookup.name}, which {ending}"
    return f"{text}; that will fail {problem.label}" if problem.role == "late" else text


def _is_excused(case: Case, problems: list[Problem[NotFound]]) -> bool:
    """Tells whether a library is missing through no fault of the install's."""
    name = problems[0].fault.lookup.name
    torch_loads = all(problem.role in ("extension", "module", "late") for problem in problems)
    return (case.rules.library(name).driver and torch_loads) or _comes_with_import(case, name)


def _comes_with_import(case: Case, name: str) -> bool:
    is_lone_extension = case.simulation.host is None and ".cpython-" in case.simulation.target
    return is_lone_extension and is_torch_library(name)


def _remedies(case: Case, lookup: Lookup, copies: list[LibraryCopy]) -> list[Remedy]:
    name = lookup.name
    if _comes_with_import(case, name):
        text = "torch is imported first and supplies it; check the extension in its environment"
        return [Remedy(text, f'torchdoctor scan "$VIRTUAL_ENV" {command(case.simulation.target)}')]
    if driver := next((copy for copy in copies if copy.source == "driver"), None):
        change = Prepend("LD_LIBRARY_PATH", os.path.dirname(driver.path))
        return [Remedy("put the driver's folder back on the search path", action=change)]
    if case.rules.library(name).driver:
        text = "this is the GPU driver, which only nodes with a GPU have; check on one of those"
        return [Remedy(text, f"srun --gpus=1 {case.command('scan')}")]
    remedies = list(
        dict.fromkeys([*_obstacle_remedies(case, lookup), *wording.module_remedies(case, copies)])
    )
    if remedies:
        return remedies
    reinstall = (
        _reinstall(case, lookup) if is_torch_library(name) or lookup.kind == "dlopen" else None
    )
    supplying = [reinstall] if reinstall else list(wording.package_remedies(case, name))
    if "/" in name or lookup.kind == "preload":
        return supplying
    # A copy that no file may point at can still be used for now, on this node.
    here = [copy for copy in copies if copy.unfit and not copy.is_wrong and copy.source != "host"]
    for copy in [copy for copy in here if basename(copy.path) == name][:1]:
        change = Prepend("LD_LIBRARY_PATH", os.path.dirname(copy.path))
        supplying.append(Remedy("for this node only, use the copy that is here", action=change))
    if any(remedy.action for remedy in supplying):
        is_cured = bool(wording.provisions(name, copies))
        return [replace(remedy, is_last_resort=is_cured) for remedy in supplying]
    return [replace(each, is_last_resort=True) for each in _ways_to_find(case, name, supplying)]


def _reinstall(case: Case, lookup: Lookup) -> Remedy | None:
    """Gets back a library that belongs beside the file that asks for it."""
    simulation, asker = case.simulation, lookup.requester.path
    if remedy := case.install.kind.reinstall(simulation, asker):
        return remedy
    owner = simulation.packages.owner(asker)
    listed = (p for p in (owner.libraries if owner else ()) if basename(p) == basename(lookup.name))
    lost = next((path for path in listed if not case.view.exists(path)), None)
    return case.reinstall(lost) if lost else None


def _ways_to_find(case: Case, name: str, modules: list[Remedy]) -> list[Remedy]:
    """Gives the next steps for a library of which no copy and no package is known."""
    pointing = _point_at_folder(case, name)
    asking = case.ask_for_help(f"install the package that has {name}, or ask your help desk to")
    if case.world.modules.are_in_use:
        text = f"find a module with {name}, load it, and scan again"
        search = Remedy(text, command("module", "keyword", stem(name).removeprefix("lib")))
        return [*(modules or [search]), pointing, asking]
    return [pointing, *modules] if modules else [asking, pointing, case.inspect(name)]


def _point_at_folder(case: Case, name: str) -> Remedy:
    """Asks for the folder of a library that lies where only the user knows."""
    what = "LibTorch's lib folder" if is_torch_library(name) else f"the folder of {name}"
    line = f"{case.command('fix')} --add-path FOLDER"
    return Remedy(f"if you have it, give {what} as FOLDER", line, is_last_resort=True)


def _searched(case: Case, lookup: Lookup) -> Iterator[Evidence]:
    places = list(dict.fromkeys(attempt.place for attempt in lookup.attempts))
    by_list: dict[str, list[str]] = {}
    for place in places:
        if place.via in ("rpath", "runpath", "ld_library_path"):
            folders = by_list.setdefault(wording.place_name(place, lookup.requester), [])
            folders.append(case.view.absolute(place.folder))
    for source, folders in by_list.items():
        yield Evidence("searched", f"{listing(folders, _MAX_FOLDERS)} ({source})")
    if any(place.via == "cache" for place in places):
        defaults = sum(place.via == "default" for place in places)
        yield Evidence("searched", f"the loader cache and {count(defaults, 'default folder')}")


def _obstacles(case: Case, lookup: Lookup) -> Iterator[Evidence]:
    repositories = []
    for attempt in lookup.attempts:
        if attempt.defect and attempt.defect.kind is not DefectKind.ABSENT:
            yield Evidence("skipped", f"{attempt.path}, which {attempt.defect.reason}")
        elif attempt.place.via == "cache" and attempt.path != lookup.name:
            yield Evidence("skipped", f"{attempt.path}, which the cache lists but which is gone")
        repositories.append(unmounted_repository(case.view, case.view.link_end(attempt.path)))
    for repository in filter(None, dict.fromkeys(repositories)):
        yield Evidence("because", f"{repository} is not mounted on this node")


def _obstacle_remedies(case: Case, lookup: Lookup) -> Iterator[Remedy]:
    """Yields a remedy for each obstacle that the search met."""
    for attempt in lookup.attempts:
        path, kind = attempt.path, attempt.defect and attempt.defect.kind
        target = case.view.link_end(path)
        site = case.world.site_of(target) or case.world.site_of(path)
        if repository := unmounted_repository(case.view, target):
            text = (site and site.unmounted_advice) or "use a node that mounts it, or tell support"
            yield Remedy(text, command("cvmfs_config", "probe", basename(repository)))
        elif kind is DefectKind.DANGLING and site and site.dangling_advice:
            yield Remedy(site.dangling_advice, command("ls", "-l", path))
        elif kind is DefectKind.UNREADABLE and case.view.exists(path):
            yield wording.unreadable_remedy(case, path)
        elif kind is DefectKind.UNREADABLE:
            yield wording.closed_folder_remedy(path)
