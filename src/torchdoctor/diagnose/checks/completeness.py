"""Checks that an install has all its parts (incomplete-install)."""

from collections.abc import Iterator
from os.path import basename

from torchdoctor.core.findings import Evidence, Finding, Remedy
from torchdoctor.core.names import is_torch_library
from torchdoctor.core.text import listing
from torchdoctor.diagnose import wording
from torchdoctor.diagnose.case import Case, Problem
from torchdoctor.elf.identify import describe_content
from torchdoctor.installs.plain import foreign_files
from torchdoctor.loader.faults import NotFound

_RULE = "incomplete-install"


def incomplete_installs(case: Case) -> Iterator[Finding]:
    """Reports the parts that an install lacks, and a TORCH_HOME that leads R away from it."""
    absences = case.simulation.absences
    absent = [absence.path for absence in absences if absence.role in ("main", "support")]
    absent += _missing_download(case, absent)
    opened = case.claim(NotFound, lambda problem: _is_own_dlopen(case, problem))
    absent += [problem.fault.lookup.name for problem in opened]
    if absent:
        yield (
            _closed_folder(case, absent)
            or _built_for_another_system(case)
            or _incomplete(case, absent)
        )
    else:
        yield from case.install.kind.remarks(case.simulation)
    yield from (
        _wrong_torch_home(case, absence.path) for absence in absences if absence.role == "home"
    )


def _missing_download(case: Case, absent: list[str]) -> list[str]:
    """Claims the libraries that are missing only because LibTorch was not downloaded."""
    libtorch = case.install.kind.missing_download(case.simulation)
    if libtorch is None:
        return []
    if not case.claim(NotFound, lambda p: p.fault.lookup.name == "libtorch.so") and not absent:
        return []
    case.claim(NotFound, lambda p: is_torch_library(p.fault.lookup.name))
    case.claim(NotFound, lambda p: case.rules.library(p.fault.lookup.name).vendor)
    return [libtorch]


def _is_own_dlopen(case: Case, problem: Problem[NotFound]) -> bool:
    lookup = problem.fault.lookup
    is_direct = problem.role == "torch" and lookup.kind == "dlopen"
    is_link = case.view.link_end(lookup.name) != lookup.name
    return is_direct and case.install.is_torch and not (is_link or case.view.exists(lookup.name))


def _closed_folder(case: Case, absent: list[str]) -> Finding | None:
    """Reports a file behind a folder that this user may not enter, since it may well be there."""
    for path in (path for path in absent if _is_behind_closed_folder(case, path)):
        message = f"{basename(path)} is in a folder that this user may not enter"
        return wording.unusable_file(path, message, wording.closed_folder_remedy(path))
    return None


def _built_for_another_system(case: Case) -> Finding | None:
    """Reports an install that has libraries for macOS or Windows, and none for Linux."""
    folder = case.install.lib_folder
    for path in [] if any(case.view.glob(folder, "*.so")) else foreign_files(case.world, [folder]):
        what = describe_content(case.world.store.open(path).image.head)
        message = f"{basename(path)} is {what}: this is not the build for Linux"
        remedy = case.reinstall(path) or Remedy("install the build for Linux in its place")
        return wording.unusable_file(path, message, remedy)
    return None


def _is_behind_closed_folder(case: Case, path: str) -> bool:
    try:
        case.view.stat(path)
    except OSError as error:
        return isinstance(error, PermissionError)
    return False


def _incomplete(case: Case, paths: list[str]) -> Finding:
    absent = list(dict.fromkeys(paths))
    names = [basename(path) for path in absent]
    why = case.install.kind.explain_absence(case.simulation, names)
    message = f"{listing(names)} {'is' if len(names) == 1 else 'are'} missing: {why.cause}"
    evidence = (*(Evidence("missing", path) for path in absent), *why.evidence)
    return Finding(_RULE, "error", case.install.root, names[0], message, evidence, (why.remedy,))


def _wrong_torch_home(case: Case, home: str) -> Finding:
    found = Evidence("found", case.install.main)
    likely = Evidence("likely", "it was set for PyTorch, which keeps its model cache there")
    remedy = Remedy("use the libraries in the package; look in .Renviron too", "unset TORCH_HOME")
    message = f"TORCH_HOME sends R to {home}, which holds no liblantern.so"
    return Finding(_RULE, "error", home, "TORCH_HOME", message, (found, likely), (remedy,))
