"""shadowed-library, mixed-family and duplicate-runtime: the wrong copy, or one too many."""

import os
from collections.abc import Iterable, Iterator

from torchdoctor.checks import wording
from torchdoctor.checks.case import Case, Problem, severity
from torchdoctor.core.cures import Provide
from torchdoctor.core.findings import Evidence, Finding, Remedy, Severity
from torchdoctor.core.names import major, stem
from torchdoctor.core.text import command, listing
from torchdoctor.evidence.glibc import is_glibc_part
from torchdoctor.loader import trace
from torchdoctor.loader.faults import Fault, MissingVersion, UnboundSymbol
from torchdoctor.loader.objects import LoadedObject, Lookup

_TORCH_CORE = ("libtorch_cpu.so", "libc10.so")


def two_torches(case: Case) -> Iterator[Finding]:
    """A second torch in a process gets the first one's libraries, since the names are equal."""
    install = case.install
    for step in case.session.steps if install.kind != "plain" else ():
        for loaded in step.load.objects if step.role == "earlier" else ():
            own = f"{install.lib_folder}/{loaded.file_name}"
            is_other = case.around.exists(own) and not case.around.same(own, loaded.path)
            if loaded.file_name in _TORCH_CORE and is_other:
                problems = case.claim(
                    Fault, lambda p: p.role != "earlier" and _is_about_torch(case, p.fault)
                )
                text = "use the two in separate processes, or install matching releases"
                yield Finding(
                    "duplicate-runtime",
                    severity(problems),
                    own,
                    "libtorch",
                    "two builds of torch share this process, and the second gets the first one's libraries",
                    (
                        Evidence("loaded", wording.origin_of(case, loaded)),
                        Evidence("unused", own),
                        *wording.failure_evidence(problems),
                    ),
                    (Remedy(text, case.command("why", loaded.file_name)),),
                )
                return


def shadowed_libraries(case: Case) -> Iterator[Finding]:
    for winner, (lookup, bundled) in _shadows(case).items():
        problems = case.claim(Fault, lambda p: _would_cure(case, p.fault, winner, bundled))  # noqa: B023
        if case.rules.library(winner.path).interchangeable and not problems:
            continue
        entry, module = winner.place.entry, case.around.module_of(winner.path)
        variable = "LD_LIBRARY_PATH" if winner.place.via == "ld_library_path" else "LD_PRELOAD"
        evidence = [
            Evidence("loaded", wording.origin_of(case, winner)),
            Evidence("bundled", bundled),
        ]
        evidence += [Evidence("entry", entry or "an empty one")] * (variable == "LD_LIBRARY_PATH")
        remedy = Remedy(
            f"run without {variable}, or take that entry out of it", f"unset {variable}"
        )
        if module and module.variable:
            remedy = Remedy("unload its module", command("module", "unload", module.name))
        yield Finding(
            "shadowed-library",
            severity(problems),
            winner.path,
            lookup.name,
            f"{variable} replaces the bundled {lookup.name} that {lookup.requester.file_name} needs",
            (*evidence, *wording.failure_evidence(problems)),
            (remedy,),
            cures=(Provide(lookup.name, bundled),),
            wanted=(lookup.name,),
        )


def mixed_families(case: Case) -> Iterator[Finding]:
    families: dict[tuple[str, str], list[LoadedObject]] = {}
    for loaded in case.session.all_objects:
        if family := case.rules.library(loaded.path).family:
            families.setdefault((family, major(loaded.name)), []).append(loaded)
    for (family, _), members in families.items():
        homes: dict[str, list[LoadedObject]] = {}
        for member in members:
            homes.setdefault(_home(case, member), []).append(member)
        if len(homes) > 1 and not (family == "torch" and case.session.earlier):
            yield _mixed(case, family, members, homes)


def duplicate_runtimes(case: Case) -> Iterator[Finding]:
    runtimes: dict[str, list[LoadedObject]] = {}
    for loaded in case.session.all_objects:
        if runtime := case.rules.library(loaded.path).runtime:
            runtimes.setdefault(runtime, []).append(loaded)
    for runtime, copies in runtimes.items():
        if len(copies) < 2:
            continue
        names = [copy.elf.linkage.soname or copy.file_name for copy in copies]
        # Wheels bundle private copies of one runtime on purpose, and that is known to work.
        is_usual = runtime != "libtorch" and len({(stem(n), major(n)) for n in names}) == 1
        level: Severity = "note" if is_usual else "warning"
        ending = (
            "of one kind, which is usually harmless"
            if is_usual
            else "which can hang or give wrong results"
        )
        yield Finding(
            "duplicate-runtime",
            level,
            copies[-1].path,
            runtime,
            f"the process has {len(copies)} copies of {runtime}, {ending}",
            tuple(Evidence("loaded", wording.origin_of(case, copy)) for copy in copies),
            (Remedy("see what brings in the last one", case.command("why", copies[-1].file_name)),),
        )


def _shadows(case: Case) -> dict[LoadedObject, tuple[Lookup, str]]:
    """Outsiders that the environment put in, and the install's own copies that they displace."""
    process, shadows = case.session.process, {}
    preloads = {request.found for request in process.startup.requests} if process else set()
    for step, lookup in case.session.lookups() if process else ():
        winner = lookup.found
        if (
            winner is None
            or winner in shadows
            or step.role == "earlier"
            or is_glibc_part(winner.elf)
        ):
            continue
        is_imposed = winner.place.via == "ld_library_path" or winner in preloads
        if (
            process
            and is_imposed
            and lookup.kind != "preload"
            and not case.around.is_own(winner.path)
        ):
            for attempt in trace.passed_over(process, lookup):
                is_bundled = case.around.is_own(attempt.path) or attempt.place.entry.startswith(
                    ("$ORIGIN", "${ORIGIN")
                )
                if attempt.place.owner and attempt.defect is None and is_bundled:
                    shadows[winner] = lookup, case.around.tidy(attempt.path)
                    break
    return shadows


def _would_cure(case: Case, fault: Fault, winner: LoadedObject, bundled: str) -> bool:
    if not isinstance(fault, MissingVersion | UnboundSymbol):
        return False
    need = fault.version if isinstance(fault, MissingVersion) else fault.symbol
    return fault.requester is winner or (
        fault.provider in (winner, None) and case.dossier.supplies(bundled, [need])
    )


def _is_about_torch(case: Case, fault: Fault) -> bool:
    if not isinstance(fault, MissingVersion | UnboundSymbol):
        return False
    return fault.provider is None or case.rules.library(fault.provider.path).family != ""


def _home(case: Case, member: LoadedObject) -> str:
    # torch's own libraries may be spread over a package and its prefix.
    if case.rules.library(member.path).family == "torch" and case.around.is_own(member.path):
        return case.install.lib_folder
    return os.path.dirname(case.around.real(member.path))


def _between(
    problems: Iterable[Problem[Fault]], members: list[LoadedObject]
) -> list[Problem[Fault]]:
    return [problem for problem in problems if _is_between(problem.fault, members)]


def _is_between(fault: Fault, members: list[LoadedObject]) -> bool:
    is_mismatch = isinstance(fault, MissingVersion | UnboundSymbol)
    return is_mismatch and fault.requester in members and fault.provider in (*members, None)  # type: ignore[attr-defined]


def _mixed(
    case: Case, family: str, members: list[LoadedObject], homes: dict[str, list[LoadedObject]]
) -> Finding:
    problems = _between(case.all_problems, members)
    case.claim(Fault, lambda problem: _is_between(problem.fault, members))
    ranked = sorted(homes.values(), key=lambda own: not case.around.is_own(own[0].path))
    cures = [
        Provide(stray.name, path)
        for keepers in ranked
        for stray in members
        if stray not in keepers
        and case.around.exists(
            path := os.path.join(case.around.tidy(keepers[0].origin), stray.name)
        )
    ]
    evidence = [
        Evidence(
            "loaded",
            f"{listing([m.file_name for m in own], 3)} from {os.path.dirname(wording.origin_of(case, own[0]).partition(' (')[0])}",
        )
        for own in ranked
    ]
    stray = ranked[-1][0]
    return Finding(
        "mixed-family",
        severity(problems),
        stray.path,
        family,
        f"the parts of {family} come from {len(homes)} installs, and only matching parts work together",
        (
            *evidence,
            Evidence("stray", wording.origin_of(case, stray)),
            *wording.failure_evidence(problems),
        ),
        (
            Remedy(
                "make one install supply them all; to see why the stray one wins",
                case.command("why", stray.file_name),
            ),
        ),
        cures=tuple(cures),
        wanted=tuple(member.name for own in ranked[1:] for member in own),
    )
