"""missing-library and late-library-missing."""

import os
from collections.abc import Iterator

from torchdoctor.checks import wording
from torchdoctor.checks.case import Case, Problem, grouped, name_of, severity
from torchdoctor.core.findings import Evidence, Finding, Remedy, Severity
from torchdoctor.core.text import command, count, listing
from torchdoctor.installs.libtorch import is_torch_library
from torchdoctor.loader.defects import Kind
from torchdoctor.loader.faults import NotFound
from torchdoctor.loader.objects import Lookup

_MAX_FOLDERS = 6


def missing_libraries(case: Case) -> Iterator[Finding]:
    for name, problems in grouped(case.claim(NotFound), lambda p: p.fault.lookup.name).items():
        problems.sort(key=lambda problem: not problem.stops_the_load)
        first = problems[0]
        if not (first.role == "late" and case.rules.library(name).driver):
            yield _finding(case, name, problems)


def _finding(case: Case, name: str, problems: list[Problem[NotFound]]) -> Finding:
    lookup, is_late = problems[0].fault.lookup, problems[0].role == "late"
    near = [a.place.folder for a in lookup.attempts if a.place.via in ("rpath", "runpath")]
    near = list(dict.fromkeys(case.around.tidy(f) for f in [*near, lookup.requester.origin]))
    copies = case.dossier.finder.copies(name, near)
    evidence = [
        *_searched(case, lookup),
        *_obstacles(case, lookup),
        *wording.found_evidence(copies),
    ]
    others = dict.fromkeys(p.fault.lookup.requester.file_name for p in problems)
    if len(others) > 1:
        evidence.insert(0, Evidence("also for", listing(list(others)[1:])))
    if not copies:
        for path in case.dossier.finder.other_majors(name, near)[:2]:
            evidence.append(Evidence("found", f"{path}, which is another major version"))
    level, remedies = severity(problems), list(_advice(case, lookup))
    if excuse := _excuse(case, problems):
        level, remedies = excuse
    remedies += wording.module_remedies(case, copies)
    if not (remedies or wording.provisions(name, copies)):
        remedies += wording.package_remedies(case, name)
        remedies += filter(None, [case.reinstall(lookup.requester.path)] * is_torch_library(name))
    return Finding(
        "late-library-missing" if is_late else "missing-library",
        level,
        lookup.requester.path,
        name,
        _message(lookup, problems[0]),
        tuple(evidence),
        tuple(remedies) or (case.inspect(name),),
        cures=wording.provisions(name, copies)
        if lookup.kind != "preload" and "/" not in name
        else (),
        wanted=(name,),
    )


def _message(lookup: Lookup, problem: Problem[NotFound]) -> str:
    ending = "does not exist" if "/" in lookup.name else "is not on its search path"
    if lookup.kind == "preload":
        return f"the preload {lookup.name} was not found, so the loader warns and goes on"
    verb = "opens" if lookup.kind == "dlopen" else "needs"
    text = f"{lookup.requester.file_name} {verb} {lookup.name}, which {ending}"
    return f"{text}; that will fail {problem.label}" if problem.role == "late" else text


def _excuse(case: Case, problems: list[Problem[NotFound]]) -> tuple[Severity, list[Remedy]] | None:
    """The misses that are no fault of the install's."""
    lookup = problems[0].fault.lookup
    if case.rules.library(lookup.name).driver:
        text = "this is the GPU driver, which only nodes with a GPU have; check on one of those"
        is_optional = all(problem.role in ("extension", "late") for problem in problems)
        remedy = Remedy(text, f"srun --gpus=1 {case.command('scan')}")
        return "note" if is_optional else severity(problems), [remedy]
    if (
        case.session.host is None
        and ".cpython-" in case.session.target
        and is_torch_library(lookup.name)
    ):
        text = "torch is imported first and supplies it; check the extension in its environment"
        return "note", [
            Remedy(text, f'torchdoctor scan "$VIRTUAL_ENV" {command(case.session.target)}')
        ]
    return None


def _searched(case: Case, lookup: Lookup) -> Iterator[Evidence]:
    places = list(dict.fromkeys(attempt.place for attempt in lookup.attempts))
    by_list: dict[str, list[str]] = {}
    for place in places:
        if place.via in ("rpath", "runpath", "ld_library_path"):
            folders = by_list.setdefault(wording.place_name(place, lookup.requester), [])
            folders.append(case.around.tidy(place.folder))
    for source, folders in by_list.items():
        yield Evidence("searched", f"{listing(folders, _MAX_FOLDERS)} ({source})")
    if any(place.via == "cache" for place in places):
        defaults = sum(place.via == "default" for place in places)
        yield Evidence("searched", f"the loader cache and {count(defaults, 'default folder')}")


def _obstacles(case: Case, lookup: Lookup) -> Iterator[Evidence]:
    repositories = []
    for attempt in lookup.attempts:
        if attempt.defect and attempt.defect.kind is not Kind.ABSENT:
            yield Evidence("skipped", f"{attempt.path}, which {attempt.defect.reason}")
        elif attempt.place.via == "cache" and attempt.path != lookup.name:
            yield Evidence("skipped", f"{attempt.path}, which the cache lists but which is gone")
        repositories.append(case.around.unmounted(case.around.link_target(attempt.path)))
    for repository in filter(None, dict.fromkeys(repositories)):
        yield Evidence("because", f"{repository} is not mounted on this node")


def _advice(case: Case, lookup: Lookup) -> Iterator[Remedy]:
    given: set[str] = set()
    for attempt in lookup.attempts:
        target, kind = case.around.link_target(attempt.path), attempt.defect and attempt.defect.kind
        site = case.around.site_of(target) or case.around.site_of(attempt.path)
        if repository := case.around.unmounted(target):
            text = (site and site.unmounted_advice) or "use a node that mounts it, or tell support"
            remedy = Remedy(text, command("cvmfs_config", "probe", name_of(repository)))
        elif kind is Kind.DANGLING and site and site.dangling_advice:
            remedy = Remedy(site.dangling_advice, command("ls", "-l", attempt.path))
        elif kind is Kind.UNREADABLE and case.around.exists(attempt.path):
            remedy = Remedy(
                "have its owner make it readable", command("chmod", "a+r", attempt.path)
            )
        elif kind is Kind.UNREADABLE:
            folder = os.path.dirname(attempt.path)
            remedy = Remedy("see which folder on the way is closed", command("namei", "-l", folder))
        else:
            continue
        if remedy.text not in given:
            given.add(remedy.text)
            yield remedy
