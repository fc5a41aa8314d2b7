"""Checks for files that the loader cannot use (invalid-object)."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import replace
from os.path import basename

from torchdoctor.core.findings import Cure, Evidence, Finding, Relink, Remedy
from torchdoctor.core.text import command
from torchdoctor.diagnose import wording
from torchdoctor.diagnose.case import Case, Problem, grouped, severity
from torchdoctor.elf.identify import flattened_link
from torchdoctor.elf.image import ElfError
from torchdoctor.loader.candidates import Defect, DefectKind, Effect
from torchdoctor.loader.faults import BadFile, Fault, GlibcBuildOnMusl, NotFound
from torchdoctor.loader.objects import Attempt, Lookup

_RULE = "invalid-object"
_ADVICE = {
    DefectKind.TRUNCATED: "a download or copy stopped early, often at a full quota",
    DefectKind.FOREIGN: "get the build for this machine",
    DefectKind.MISALIGNED: "get a fresh copy, or a build for this page size",
}


def bad_files(case: Case) -> Iterator[Finding]:
    """Reports files that are damaged, unreadable, or built for another machine or libc."""
    yield from (_on_musl(problem.fault) for problem in case.claim(GlibcBuildOnMusl))
    for_musl: list[Problem[NotFound | BadFile]] = [
        *case.claim(NotFound, lambda p: _wants_musl(p.fault.lookup)),
        *case.claim(BadFile, lambda p: _wants_musl(p.fault.lookup)),
    ]
    yield from (_musl_build(case, p.fault.lookup, p) for p in for_musl if p.fault.lookup)
    foreign = case.claim(NotFound, lambda p: _foreign_attempt(p.fault.lookup))
    for attempt, own in grouped(foreign, lambda p: _foreign_attempt(p.fault.lookup)).items():
        if attempt and attempt.defect:
            yield _invalid(case, attempt.path, attempt.defect, own[0].fault.lookup, own)
    for problems in grouped(case.claim(BadFile), lambda p: case.view.real(p.fault.path)).values():
        fault = problems[0].fault
        yield _invalid(case, fault.path, fault.defect, fault.lookup, problems)


def _wants_musl(lookup: Lookup | None) -> bool:
    if lookup is None or lookup.kind != "needed":
        return False
    return lookup.name == "libc.so" or lookup.name.startswith(("libc.musl-", "ld-musl-"))


def _foreign_attempt(lookup: Lookup) -> Attempt | None:
    """Finds a library for another architecture, outside the system folders where that is normal."""
    own = (a for a in lookup.attempts if a.place.via not in ("cache", "default"))
    return next((a for a in own if a.defect and a.defect.kind is DefectKind.FOREIGN), None)


def _invalid(
    case: Case, path: str, defect: Defect, lookup: Lookup | None, problems: Sequence[Problem[Fault]]
) -> Finding:
    absolute, name = case.view.absolute(path), basename(path)
    evidence = [Evidence("file", absolute)]
    if lookup and lookup.kind != "dlopen":
        asker = "a preload" if lookup.kind == "preload" else lookup.requester.file_name
        evidence.append(Evidence("for", asker))
    if defect.loader_says:
        evidence.append(Evidence("seen as", defect.loader_says))
    if defect.effect is Effect.RISK:
        evidence.append(Evidence("outcome", "it loads, with zeros in place of the missing bytes"))
    is_skipped = lookup is not None and defect.effect is Effect.SKIP
    copies = case.finder.copies(name) if is_skipped else []
    cures: tuple[Cure, ...] = wording.provisions(name, copies)
    target = _flattened_link(case, path)
    if target and case.view.exists(os.path.join(os.path.dirname(path), target)):
        cures = (Relink(path, target),)
    return Finding(
        _RULE,
        severity(problems),
        path,
        name,
        f"{name} {defect.reason}",
        (*evidence, *wording.found_evidence(copies)),
        (_remedy(case, absolute, defect),),
        cures=cures,
        wanted=(lookup.name,) if lookup else (),
    )


def _remedy(case: Case, path: str, defect: Defect) -> Remedy:
    folder, advice = os.path.dirname(path), _ADVICE.get(defect.kind)
    if defect.is_lfs_pointer:
        return Remedy("fetch the real file", command("git", "-C", folder, "lfs", "pull"))
    if defect.kind is DefectKind.UNREADABLE:
        return wording.unreadable_remedy(case, path)
    if remedy := case.reinstall(path):
        return replace(remedy, text=f"{advice}; {remedy.text}") if advice else remedy
    if defect.kind is DefectKind.TRUNCATED:
        return Remedy(
            f"{advice}; check for space, then fetch it again", command("df", "-h", folder)
        )
    return _replace(path, advice or "replace it with a good copy")


def _replace(path: str, advice: str) -> Remedy:
    text = f"{advice}. To see what it is now"
    return Remedy(text, command("file", "-L", path), is_last_resort=True)


def _on_musl(fault: GlibcBuildOnMusl) -> Finding:
    text = "use a system or a container with glibc. To check an unpacked image"
    return Finding(
        _RULE,
        "error",
        fault.path,
        "musl",
        f"{basename(fault.path)} is a glibc build, and glibc builds will not load on a musl host",
        (Evidence("loader", f"{fault.interpreter} is musl's, as on Alpine Linux"),),
        (Remedy(text, command("torchdoctor", "scan", fault.path, "--sysroot", "IMAGE")),),
    )


def _musl_build(case: Case, lookup: Lookup, problem: Problem[Fault]) -> Finding:
    path = lookup.requester.path
    return Finding(
        _RULE,
        severity([problem]),
        path,
        basename(path),
        f"{basename(path)} was built for musl, and this host uses glibc",
        (Evidence("needs", lookup.name),),
        (case.reinstall(path) or _replace(path, "get the build for glibc"),),
    )


def _flattened_link(case: Case, path: str) -> str | None:
    try:
        return flattened_link(case.world.store.open(path).image.head)
    except (OSError, ElfError):
        return None
