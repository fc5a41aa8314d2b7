"""invalid-object and unmappable."""

import os
from collections.abc import Iterator

from torchdoctor.checks import wording
from torchdoctor.checks.case import Case, Problem, grouped, name_of, severity
from torchdoctor.core.cures import Cure, Relink
from torchdoctor.core.findings import Evidence, Finding, Remedy
from torchdoctor.core.text import command, size
from torchdoctor.loader.defects import Defect, Effect, Kind
from torchdoctor.loader.faults import AddressSpace, BadFile, Fault, GlibcBuildOnMusl, NotFound
from torchdoctor.loader.objects import Attempt, Lookup

_ADVICE = {
    Kind.TRUNCATED: "a download or copy stopped early, often at a full quota",
    Kind.FOREIGN: "get the build for this machine",
    Kind.MISALIGNED: "get a fresh copy, or a build for this page size",
}


def bad_files(case: Case) -> Iterator[Finding]:
    yield from (_on_musl(case, problem.fault) for problem in case.claim(GlibcBuildOnMusl))
    musl: list[Problem[NotFound | BadFile]] = [
        *case.claim(NotFound, lambda p: _wants_musl(p.fault.lookup)),
        *case.claim(BadFile, lambda p: _wants_musl(p.fault.lookup)),
    ]
    for problem in musl:
        yield from _musl_build(case, problem)
    foreign = case.claim(NotFound, lambda p: _foreign_attempt(p.fault.lookup))
    for attempt, own in grouped(foreign, lambda p: _foreign_attempt(p.fault.lookup)).items():
        if attempt and attempt.defect:
            yield _invalid(case, attempt.path, attempt.defect, own[0].fault.lookup, list(own))
    noexec = case.claim(BadFile, lambda p: p.fault.defect.kind is Kind.NOEXEC)
    if noexec:
        yield _noexec(case, noexec)
    for problems in grouped(case.claim(BadFile), lambda p: case.around.real(p.fault.path)).values():
        fault = problems[0].fault
        yield _invalid(case, fault.path, fault.defect, fault.lookup, list(problems))
    if crowded := case.claim(AddressSpace):
        yield _address_space(crowded)


def _wants_musl(lookup: Lookup | None) -> bool:
    if lookup is None or lookup.kind != "needed":
        return False
    return lookup.name == "libc.so" or lookup.name.startswith(("libc.musl-", "ld-musl-"))


def _foreign_attempt(lookup: Lookup) -> Attempt | None:
    """A system folder may hold libraries for other architectures. The install's own may not."""
    own = (a for a in lookup.attempts if a.place.via not in ("cache", "default"))
    return next((a for a in own if a.defect and a.defect.kind is Kind.FOREIGN), None)


def _invalid(
    case: Case, path: str, defect: Defect, lookup: Lookup | None, problems: list[Problem[Fault]]
) -> Finding:
    tidy = case.around.tidy(path)
    evidence = [Evidence("file", tidy)]
    if lookup and lookup.kind != "dlopen":
        evidence.append(
            Evidence("for", "a preload" if lookup.kind == "preload" else lookup.requester.file_name)
        )
    if defect.loader_says:
        evidence.append(Evidence("seen as", defect.loader_says))
    if defect.effect is Effect.RISK:
        evidence.append(Evidence("outcome", "it loads, with zeros in place of the missing bytes"))
    cures: tuple[Cure, ...] = ()
    if (target := case.dossier.flattened_link(path)) and case.around.exists(
        os.path.join(os.path.dirname(path), target)
    ):
        cures = (Relink(path, target),)
    copies = (
        case.dossier.finder.copies(lookup.name) if lookup and defect.effect is Effect.SKIP else []
    )
    return Finding(
        "invalid-object",
        severity(problems),
        path,
        name_of(path),
        f"{name_of(path)} {defect.reason}",
        (*evidence, *wording.found_evidence(copies)),
        tuple(_remedies(case, tidy, defect)),
        cures=cures or wording.provisions(name_of(path), copies),
        wanted=(lookup.name,) if lookup else (),
    )


def _remedies(case: Case, path: str, defect: Defect) -> Iterator[Remedy]:
    if "Git LFS" in defect.reason:
        yield Remedy(
            "fetch the real file", command("git", "-C", os.path.dirname(path), "lfs", "pull")
        )
    elif remedy := case.reinstall(path):
        advice = _ADVICE.get(defect.kind)
        yield Remedy(f"{advice}: {remedy.text}" if advice else remedy.text, remedy.command)
    elif defect.kind is Kind.TRUNCATED:
        text = f"{_ADVICE[defect.kind]}: check for space, then copy or download it again"
        yield Remedy(text, command("df", "-h", os.path.dirname(path)))
    else:
        text = _ADVICE.get(defect.kind, "replace it with a good copy")
        yield Remedy(f"{text}; to see what it is now", command("file", "-L", path))


def _on_musl(case: Case, fault: GlibcBuildOnMusl) -> Finding:
    return Finding(
        "invalid-object",
        "error",
        fault.path,
        "musl",
        f"{name_of(fault.path)} is a glibc build, and glibc builds will not load on a musl host",
        (Evidence("loader", f"{fault.interpreter} is musl's, as on Alpine Linux"),),
        (
            Remedy(
                "use a system or container with glibc, and check it",
                case.command("scan", "--sysroot", "IMAGE"),
            ),
        ),
    )


def _musl_build(case: Case, problem: Problem[NotFound | BadFile]) -> Iterator[Finding]:
    if lookup := problem.fault.lookup:
        path = lookup.requester.path
        yield Finding(
            "invalid-object",
            severity([problem]),
            path,
            name_of(path),
            f"{name_of(path)} was built for musl, and this host uses glibc",
            (Evidence("needs", lookup.name),),
            (
                case.reinstall(path)
                or Remedy("get the glibc build; this one is", command("file", "-L", path)),
            ),
        )


def _noexec(case: Case, problems: list[Problem[BadFile]]) -> Finding:
    path = problems[0].fault.path
    text = "move it to a file system that allows execution; to see this one's options"
    return Finding(
        "unmappable",
        severity(problems),
        path,
        "noexec",
        f"{name_of(path)} is on a file system that is mounted noexec",
        (Evidence("seen as", "failed to map segment from shared object"),),
        (Remedy(text, command("findmnt", "--target", case.around.tidy(path))),),
    )


def _address_space(problems: list[Problem[AddressSpace]]) -> Finding:
    worst = max(
        (p for p in problems if p.stops_the_load), key=lambda p: p.fault.size, default=problems[-1]
    ).fault
    largest = worst.largest
    return Finding(
        "unmappable",
        severity(problems),
        largest.path,
        "ulimit -v",
        f"the libraries take {size(worst.size)} of address space, and `ulimit -v` allows {size(worst.limit)}",
        (
            Evidence("largest", largest.path),
            Evidence("seen as", "failed to map segment from shared object"),
        ),
        (Remedy("raise the limit; if that is refused, work inside a job", "ulimit -v unlimited"),),
    )
