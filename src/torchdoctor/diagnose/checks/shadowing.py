"""Checks for outside copies that displace the right library (shadowed-library and mixed-family)."""

import os
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from torchdoctor.core import limits
from torchdoctor.core.actions import Prepend, Unload
from torchdoctor.core.findings import Evidence, Finding, Provide, Remedy, Severity
from torchdoctor.core.names import major
from torchdoctor.core.text import listing
from torchdoctor.diagnose import wording
from torchdoctor.diagnose.bundled_glibc import is_glibc_part
from torchdoctor.diagnose.case import Case, Problem, severity
from torchdoctor.diagnose.checks.runtimes import displaced_torch
from torchdoctor.elf.constants import PF_X
from torchdoctor.elf.image import ElfError, ElfImage
from torchdoctor.loader.faults import Fault, Mismatch
from torchdoctor.loader.objects import Attempt, LoadedObject


class _Swap(NamedTuple):
    """A variable has put `winner` in the place of the file `bundled`."""

    winner: LoadedObject
    bundled: str
    variable: str


def shadowed_libraries(case: Case) -> Iterator[Finding]:
    """Reports each bundled library that LD_LIBRARY_PATH or LD_PRELOAD replaces with another.

    The parts of torch that one variable replaces are reported together.
    """
    causes: dict[tuple[str, str], list[_Swap]] = {}
    for swap in _swaps(case):
        what = "torch" if _is_torch(case, swap.winner) else swap.winner.path
        causes.setdefault((swap.variable, what), []).append(swap)
    for swaps in causes.values():
        yield from _shadowed(case, swaps)


def mixed_families(case: Case) -> Iterator[Finding]:
    """Reports each family of libraries whose loaded parts come from more than one install."""
    families: dict[tuple[str, str], dict[str, list[LoadedObject]]] = {}
    for loaded in case.simulation.all_objects:
        if family := case.rules.library(loaded.path).family:
            homes = families.setdefault((family, major(loaded.name)), {})
            homes.setdefault(_home(case, loaded), []).append(loaded)
    opened_earlier = {
        o for s in case.simulation.calls if s.role == "earlier" for o in s.load.objects
    }
    for (family, _), homes in families.items():
        is_second_torch = family == "torch" and any(
            own[0] in opened_earlier for own in homes.values()
        )
        # A second torch is reported as a duplicate runtime instead.
        if len(homes) < 2 or is_second_torch or (family == "torch" and displaced_torch(case)):
            continue
        # Where a variable brings in another torch, that is the cause, and has been reported.
        if family != "torch" or not any(_is_torch(case, swap.winner) for swap in _swaps(case)):
            yield _mixed(case, family, list(homes.values()))


def _swaps(case: Case) -> Iterator[_Swap]:
    process = case.simulation.process
    preloads = {request.found for request in process.startup.requests} if process else set()
    for winner in case.simulation.all_objects:
        is_imposed = winner.place.via == "ld_library_path" or winner in preloads
        if not is_imposed or case.simulation.is_own(winner.path) or is_glibc_part(winner.elf):
            continue
        if loser := next((a for a in case.passed_over(winner) if _is_bundled(case, a)), None):
            variable = "LD_PRELOAD" if winner in preloads else "LD_LIBRARY_PATH"
            yield _Swap(winner, case.view.absolute(loser.path), variable)


def _is_torch(case: Case, loaded: LoadedObject) -> bool:
    return case.rules.library(loaded.path).family == "torch"


def _of_another_build(case: Case) -> list[LoadedObject]:
    """Lists the loaded parts of torch whose code is not that of the install's own copies."""
    return [
        loaded
        for loaded in case.simulation.objects
        if _is_torch(case, loaded)
        and not case.simulation.is_own(loaded.path)
        and (own := case.world.store.find(f"{case.install.lib_folder}/{loaded.file_name}"))
        and _code_sample(own.image) != _code_sample(loaded.elf.image)
    ]


def _code_sample(image: ElfImage) -> tuple[int, bytes]:
    """Gives the length and the end of a file's code, which stripping and new paths leave alone."""
    code = max((s for s in image.loads if s.p_flags & PF_X), key=lambda s: s.p_filesz, default=None)
    if code is None:
        return 0, b""
    length = min(code.p_filesz // 2, limits.CODE_SAMPLE_BYTES)  # Its start may hold the headers.
    try:
        return code.p_filesz, image.read(code.p_offset + code.p_filesz - length, length, "code")
    except ElfError:
        return code.p_filesz, b""


def _rate_stray_torch(
    case: Case, problems: Sequence[Problem[Fault]]
) -> tuple[Severity, list[Evidence]]:
    """Rates parts of torch from elsewhere. They work only with the rest of their own build."""
    # A program may have been built for whichever LibTorch it is given.
    if not case.install.is_torch or case.install.is_program:
        return severity(problems), []
    if foreign := _of_another_build(case):
        names = listing([loaded.file_name for loaded in foreign], 3)
        text = (
            f"another build of torch supplies {names}, and builds do not mix even if symbols bind"
        )
        return "error", [Evidence("outcome", text)]
    if problems:
        return severity(problems), []
    return "note", [Evidence("outcome", "the copies have the same code as the install's own")]


def _is_bundled(case: Case, attempt: Attempt) -> bool:
    owner = attempt.place.owner
    if owner is None or attempt.defect:
        return False
    is_relative = attempt.place.entry.startswith(("$ORIGIN", "${ORIGIN}"))
    return case.simulation.is_own(attempt.path) or (
        is_relative and case.simulation.is_own(owner.path)
    )


def _shadowed(case: Case, swaps: list[_Swap]) -> Iterator[Finding]:
    def would_cure(problem: Problem[Mismatch]) -> bool:
        fault, need = problem.fault, [wording.need_of(problem.fault)]
        return (is_torch and _is_between_torches(case, fault)) or any(
            fault.requester is swap.winner
            or (fault.provider in (swap.winner, None) and case.supplies(swap.bundled, need))
            for swap in swaps
        )

    winner, bundled, variable = swaps[0]
    is_torch = _is_torch(case, winner)
    problems, name = case.claim(Mismatch, would_cure), os.path.basename(bundled)
    if case.rules.library(name).interchangeable and not problems:
        return
    rating, outcome = _rate_stray_torch(case, problems) if is_torch else (severity(problems), [])
    cures = tuple(Provide(os.path.basename(swap.bundled), swap.bundled) for swap in swaps)
    evidence = [Evidence("loaded", wording.origin_of(case, winner)), Evidence("bundled", bundled)]
    if others := [cure.name for cure in cures[1:]]:
        evidence.append(Evidence("likewise", listing(others)))
    if variable == "LD_LIBRARY_PATH":
        evidence.append(Evidence("entry", winner.place.entry or "an empty one"))
    remedies = []
    # The entry itself is taken out by the advice that every finding gets, once that is tried.
    if (module := case.world.modules.holding(winner.path)) and module.variable:
        remedies.append(Remedy("unload its module", action=Unload(module.name, module.root)))
    if variable == "LD_LIBRARY_PATH":
        preload = Prepend("LD_PRELOAD", ":".join(swap.bundled for swap in swaps))
        remedies.append(Remedy("load the bundled one first", action=preload, is_last_resort=True))
    yield Finding(
        "shadowed-library",
        rating,
        winner.path,
        name,
        f"{variable} puts another {name} in place of the bundled one",
        (*evidence, *outcome, *wording.failure_evidence(problems)),
        tuple(remedies),
        cures=cures,
        wanted=tuple(cure.name for cure in cures),
    )


def _is_between_torches(case: Case, fault: Mismatch) -> bool:
    suspect = wording.suspect(case, fault)
    return suspect is not None and _is_torch(case, suspect) and _is_torch(case, fault.requester)


def _home(case: Case, member: LoadedObject) -> str:
    # torch's own libraries may be spread over a package and its prefix.
    if _is_torch(case, member) and case.simulation.is_own(member.path):
        return case.install.lib_folder
    return os.path.dirname(case.view.real(member.path))


def _mixed(case: Case, family: str, groups: list[list[LoadedObject]]) -> Finding:
    members = [member for group in groups for member in group]

    def is_between(fault: Fault) -> bool:
        if not isinstance(fault, Mismatch):
            return False
        return fault.requester in members and wording.suspect(case, fault) in members

    problems = [problem for problem in case.all_problems if is_between(problem.fault)]
    case.claim(Fault, lambda problem: is_between(problem.fault))
    groups.sort(key=lambda group: not case.simulation.is_own(group[0].path))
    evidence = []
    for group in groups:
        names = listing([member.file_name for member in group], 3)
        evidence.append(Evidence("loaded", f"{names} from {case.view.absolute(group[0].origin)}"))
    strays = [os.path.basename(member.name) for group in groups[1:] for member in group]
    cures = [cure for name in strays for cure in _cures_from_same_folder(case, name, groups[0][0])]
    stray = groups[-1][0]
    text = "make one install supply them all; to see why the stray one wins"
    is_foreign = family == "torch" and bool(_of_another_build(case))
    rating, outcome = _rate_stray_torch(case, problems) if is_foreign else (severity(problems), [])
    return Finding(
        "mixed-family",
        rating,
        stray.path,
        family,
        f"the parts of {family} come from {len(groups)} installs, and may not work together",
        (
            *evidence,
            Evidence("stray", wording.origin_of(case, stray)),
            *outcome,
            *wording.failure_evidence(problems),
        ),
        (Remedy(text, case.why(stray.file_name), is_last_resort=True),),
        cures=tuple(cures),
        wanted=tuple(strays),
    )


def _cures_from_same_folder(case: Case, name: str, keeper: LoadedObject) -> tuple[Provide, ...]:
    folder, finder = case.view.absolute(keeper.origin), case.finder
    copies = [finder.copy_at(f"{folder}/{name}", "beside the others")]
    if (short := f"{name.partition('.so.')[0]}.so.{major(name)}") != name:
        copies.append(finder.copy_at(f"{folder}/{short}", "beside the others"))
    copies += (copy for copy in finder.copies(name, [folder]) if copy.source == "twin")
    return wording.provisions(name, (copy for copy in copies if case.view.exists(copy.path)))
