"""Checks how programs were linked (foreign-interpreter and unlinked-backend)."""

from collections.abc import Iterator
from os.path import basename

from torchdoctor.core.findings import Cure, Evidence, Finding, Remedy, SetInterpreter, Severity
from torchdoctor.core.text import command, listing
from torchdoctor.diagnose.case import Case
from torchdoctor.diagnose.cmake import build_tree
from torchdoctor.loader.faults import BadInterpreter
from torchdoctor.loader.process import system_loader
from torchdoctor.machine.sites import unmounted_repository

_BACKENDS = ("libtorch_cuda.so", "libtorch_hip.so")


def interpreters(case: Case) -> Iterator[Finding]:
    """Reports programs whose loader is unusable here, or is not the software stack's."""
    for problem in case.claim(BadInterpreter):
        program, loader = problem.fault.program, problem.fault.interpreter
        message = f"{basename(program)} asks for the loader {loader}, which {problem.fault.reason}"
        evidence = [Evidence("seen as", '"No such file or directory", for a program that exists')]
        if repository := unmounted_repository(case.view, loader):
            evidence.append(Evidence("because", f"{repository} is not mounted on this node"))
        yield _foreign_interpreter(case, program, loader, "error", message, evidence)
    yield from _outside_the_prefix(case)
    yield from _helper_programs(case)


def unlinked_backends(case: Case) -> Iterator[Finding]:
    """Reports a program that does not load the GPU backend that its LibTorch has."""
    if not case.install.is_program or case.fails:
        return
    loaded = {member.file_name for member in case.simulation.objects}
    for backend in _BACKENDS:
        path = f"{case.install.lib_folder}/{backend}"
        if loaded and backend not in loaded and case.view.exists(path):
            yield _unlinked(case, path)


def _unlinked(case: Case, path: str) -> Finding:
    program, backend = case.install.main, basename(path)
    tree = build_tree(case.view, case.simulation.target)
    build = tree.folder if tree else "build"
    configure = command("cmake", "-DCMAKE_EXE_LINKER_FLAGS=-Wl,--no-as-needed", build)
    text = f"link with -Wl,--no-as-needed before -l{backend[3:-3]}"
    return Finding(
        "unlinked-backend",
        "warning",
        program,
        backend,
        f"{basename(program)} does not load {backend}, so torch will say that it has no GPU",
        (Evidence("unused", path), Evidence("likely", "the linker's --as-needed dropped it")),
        (Remedy(text, f"{configure} && {command('cmake', '--build', build)}"),),
    )


def _outside_the_prefix(case: Case) -> Iterator[Finding]:
    """Reports a program that the machine's loader starts, where a software stack has its own."""

    def is_in_prefix(path: str | None) -> bool:
        site = case.world.site_of(path) if path else None
        return bool(site and site.own_loader)

    process = case.simulation.process
    loader = process.program.elf.linkage.interpreter if process else None
    if process is None or loader is None or is_in_prefix(loader):
        return
    program = process.program.path
    usual = system_loader(case.world.system, case.world.env, process.settings.build.machine)
    mixed = [o.path for o in case.simulation.objects if o.path != program and is_in_prefix(o.path)]
    evidence = [Evidence("mixed in", listing(mixed, 2))] if mixed else []
    if usual and is_in_prefix(usual) and (mixed or case.simulation.target == program):
        evidence.append(Evidence("site's", usual))
    if evidence:
        message = f"{basename(program)} is started by {loader}, not by the software stack's loader"
        level: Severity = "warning" if mixed or case.fails else "note"
        yield _foreign_interpreter(case, program, loader, level, message, evidence)


def _foreign_interpreter(
    case: Case, program: str, loader: str, level: Severity, message: str, evidence: list[Evidence]
) -> Finding:
    machine = _machine_of(case, program)
    usual = system_loader(case.world.system, case.world.env, machine) if machine else None
    remedy = Remedy("run it where its loader is, or rebuild it", command("file", "-L", program))
    cures: tuple[Cure, ...] = ()
    if usual and _machine_of(case, usual) == machine and not case.view.same(usual, loader):
        line = command("torchdoctor", "fix", program, "--set-interpreter", usual)
        remedy = Remedy("use this system's loader", line, is_last_resort=True)
        # A program of a software stack that is merely not mounted here is not broken.
        cures = () if unmounted_repository(case.view, loader) else (SetInterpreter(program, usual),)
    return Finding(
        "foreign-interpreter", level, program, loader, message, tuple(evidence), (remedy,), cures
    )


def _helper_programs(case: Case) -> Iterator[Finding]:
    for program, work in case.install.kind.helper_programs(case.install).items():
        elf = case.world.store.find(program)
        loader = elf.linkage.interpreter if elf else None
        if loader and not case.view.exists(loader):
            message = f"{basename(program)} asks for the loader {loader}, which does not exist"
            yield _foreign_interpreter(
                case, program, loader, "warning", message, [Evidence("hits", work)]
            )


def _machine_of(case: Case, path: str) -> str | None:
    elf = case.world.store.find(path)
    return elf.machine if elf else None
