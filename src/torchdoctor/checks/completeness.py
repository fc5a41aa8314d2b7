"""incomplete-install."""

from collections.abc import Iterator

from torchdoctor.checks.case import Case, Problem, name_of, r_install
from torchdoctor.core.findings import Evidence, Finding, Remedy
from torchdoctor.core.text import command, listing
from torchdoctor.installs.libtorch import is_torch_library
from torchdoctor.loader.faults import NotFound

_RULE = "incomplete-install"


def incomplete_installs(case: Case) -> Iterator[Finding]:
    absences = case.session.absences
    absent = [absence.path for absence in absences if absence.role in ("main", "support")]
    absent += _missing_download(case, absent)
    opened = case.claim(NotFound, lambda problem: _is_own_dlopen(case, problem))
    absent += [problem.fault.lookup.name for problem in opened]
    if absent:
        yield _closed(case, absent) or _foreign(case) or _incomplete(case, absent)
    elif case.install.kind == "r-torch" and case.around.has_modules and _is_cpu_build(case):
        yield _cpu_build(case)
    yield from (_misdirected(case, absence.path) for absence in absences if absence.role == "home")


def _missing_download(case: Case, absent: list[str]) -> list[str]:
    """Without LibTorch's download, each of its libraries is missing for that one reason."""
    libtorch = f"{case.install.lib_folder}/libtorch.so"
    if case.install.kind != "r-torch" or case.around.exists(libtorch):
        return []
    if not case.claim(NotFound, lambda p: p.fault.lookup.name == "libtorch.so") and not absent:
        return []
    case.claim(NotFound, lambda p: is_torch_library(p.fault.lookup.name))
    case.claim(NotFound, lambda p: case.rules.library(p.fault.lookup.name).vendor)
    return [libtorch]


def _is_own_dlopen(case: Case, problem: Problem[NotFound]) -> bool:
    lookup = problem.fault.lookup
    is_direct = problem.role == "torch" and lookup.kind == "dlopen"
    is_link = case.around.link_target(lookup.name) != lookup.name
    return (
        is_direct
        and case.install.kind != "plain"
        and not (is_link or case.around.exists(lookup.name))
    )


def _has(case: Case, name: str) -> bool:
    return case.around.exists(f"{case.install.lib_folder}/{name}")


def _is_cpu_build(case: Case) -> bool:
    return not case.install.cuda and not _has(case, "libtorch_cuda.so")


def _cuda_module(case: Case) -> str | None:
    """The module to load so that the installer picks a CUDA build, on a machine with modules."""
    for module in case.around.modules:
        if module.name.lower().startswith("cuda"):
            return case.around.name_to_load(module)
    return "cuda" if case.around.has_modules else None


def _closed(case: Case, absent: list[str]) -> Finding | None:
    """What cannot be seen may well be there."""
    for path in filter(case.dossier.is_behind_closed_folder, absent):
        message = f"{name_of(path)} is in a folder that this user may not enter"
        remedy = Remedy("see which folder on the way is closed", command("namei", "-l", path))
        evidence = (Evidence("file", path),)
        return Finding("invalid-object", "error", path, name_of(path), message, evidence, (remedy,))
    return None


def _foreign(case: Case) -> Finding | None:
    if not (found := case.dossier.library_of_another_system()):
        return None
    path, what = found
    message = f"{name_of(path)} is {what}: this is not the build for Linux"
    remedy = case.reinstall(path) or Remedy("install the build for Linux in its place")
    evidence = (Evidence("file", path),)
    return Finding("invalid-object", "error", path, name_of(path), message, evidence, (remedy,))


def _incomplete(case: Case, paths: list[str]) -> Finding:
    absent = list(dict.fromkeys(paths))
    root, names = case.install.root, [name_of(path) for path in absent]
    evidence = [Evidence("missing", path) for path in absent]
    cause = "the install is damaged or unfinished"
    if case.install.kind == "r-torch":
        has_part = _has(case, "liblantern.so") or _has(case, "libtorch.so")
        cause = "one of install_torch()'s two downloads failed"
        cause = cause if has_part else "install_torch() has not been run"
        for path in (f"{root}/{folder}/{name}" for folder in ("lib64", "bin") for name in names):
            if case.around.exists(path):
                cause = "R loads from lib only"
                evidence.append(Evidence("found", path))
        text = (
            "run this where there is internet access; unless it finds CUDA, it gets the CPU build"
        )
        remedy = r_install(text, reinstall=has_part, module=_cuda_module(case))
    elif case.install.kind == "libtorch":
        remedy = Remedy("check for space, then unzip LibTorch again", command("df", "-h", root))
    else:
        torch = case.dossier.packages.named("torch")
        wanted = f"torch=={torch.version}" if torch else "torch"
        remedy = Remedy("reinstall it", case.dossier.packages.install_command(wanted, force=True))
    message = f"{listing(names)} {'is' if len(names) == 1 else 'are'} missing: {cause}"
    return Finding(_RULE, "error", root, names[0], message, tuple(evidence), (remedy,))


def _misdirected(case: Case, home: str) -> Finding:
    found = Evidence("found", case.install.main)
    likely = Evidence("likely", "it was set for PyTorch, which keeps its model cache there")
    remedy = Remedy("use the libraries in the package; look in .Renviron too", "unset TORCH_HOME")
    message = f"TORCH_HOME sends R to {home}, which holds no liblantern.so"
    return Finding(_RULE, "error", home, "TORCH_HOME", message, (found, likely), (remedy,))


def _cpu_build(case: Case) -> Finding:
    return Finding(
        _RULE,
        "note",
        case.install.root,
        "libtorch_cuda.so",
        "this is the CPU build, which install_torch() picks when no cuda module is loaded",
        (Evidence("missing", f"{case.install.lib_folder}/libtorch_cuda.so"),),
        (r_install("if you want to use a GPU", reinstall=True, module=_cuda_module(case)),),
    )
