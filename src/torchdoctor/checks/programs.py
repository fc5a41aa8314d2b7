"""foreign-interpreter and unlinked-backend."""

from collections.abc import Iterator

from torchdoctor.checks.case import Case, name_of
from torchdoctor.core.cures import Cure, SetInterpreter
from torchdoctor.core.findings import Evidence, Finding, Remedy, Severity
from torchdoctor.core.text import command, listing
from torchdoctor.loader.faults import BadInterpreter

_BACKENDS = ("libtorch_cuda.so", "libtorch_hip.so")


def interpreters(case: Case) -> Iterator[Finding]:
    for problem in case.claim(BadInterpreter):
        program, loader = problem.fault.program, problem.fault.interpreter
        message = f"{name_of(program)} asks for the loader {loader}, which {problem.fault.reason}"
        evidence = [Evidence("seen as", '"No such file or directory", for a program that exists')]
        if repository := case.around.unmounted(loader):
            evidence.append(Evidence("because", f"{repository} is not mounted on this node"))
        yield _foreign(case, program, loader, "error", message, evidence)
    yield from _outside_the_prefix(case)
    yield from _shared_memory_manager(case)


def unlinked_backends(case: Case) -> Iterator[Finding]:
    if not case.install.is_program or case.fails:
        return
    loaded = {member.file_name for member in case.session.objects}
    for backend in _BACKENDS:
        path = f"{case.install.lib_folder}/{backend}"
        if loaded and backend not in loaded and case.around.exists(path):
            yield _unlinked(case, path)


def _unlinked(case: Case, path: str) -> Finding:
    program, backend, tree = case.install.main, name_of(path), case.dossier.build_tree
    build = tree.folder if tree else "build"
    configure = command("cmake", "-DCMAKE_EXE_LINKER_FLAGS=-Wl,--no-as-needed", build)
    text = f"link with -Wl,--no-as-needed before -l{backend[3:-3]}"
    return Finding(
        "unlinked-backend",
        "warning",
        program,
        backend,
        f"{name_of(program)} does not load {backend}, so torch will say that it has no GPU",
        (Evidence("unused", path), Evidence("likely", "the linker's --as-needed dropped it")),
        (Remedy(text, f"{configure} && {command('cmake', '--build', build)}"),),
    )


def _shared_memory_manager(case: Case) -> Iterator[Finding]:
    manager = f"{case.install.root}/bin/torch_shm_manager"
    loader = case.dossier.interpreter_of(manager) if case.install.kind == "python-torch" else None
    if loader and not case.around.exists(loader):
        message = f"torch_shm_manager asks for the loader {loader}, which does not exist"
        evidence = [Evidence("hits", "data loaders that share memory through files")]
        yield _foreign(case, manager, loader, "warning", message, evidence)


def _outside_the_prefix(case: Case) -> Iterator[Finding]:
    """A program that the machine's loader starts, where a software stack has its own."""

    def is_in_prefix(path: str | None) -> bool:
        site = case.around.site_of(path) if path else None
        return bool(site and site.own_loader)

    process = case.session.process
    loader = process.program.elf.linkage.interpreter if process else None
    if process is None or loader is None or is_in_prefix(loader):
        return
    program, usual = process.program.path, case.around.usual_loader(process.settings.build.machine)
    mixed = [o.path for o in case.session.objects if o.path != program and is_in_prefix(o.path)]
    evidence = [Evidence("mixed in", listing(mixed, 2))] if mixed else []
    if usual and is_in_prefix(usual) and (mixed or case.session.target == program):
        evidence.append(Evidence("site's", usual))
    if evidence:
        message = f"{name_of(program)} is started by {loader}, not by the software stack's loader"
        level: Severity = "warning" if mixed or case.fails else "note"
        yield _foreign(case, program, loader, level, message, evidence)


def _foreign(
    case: Case, program: str, loader: str, level: Severity, message: str, evidence: list[Evidence]
) -> Finding:
    machine = case.dossier.machine_of(program)
    usual = case.around.usual_loader(machine) if machine else None
    remedy = Remedy("run it where its loader is, or rebuild it", command("file", "-L", program))
    cures: tuple[Cure, ...] = ()
    if usual and case.dossier.machine_of(usual) == machine and not case.around.same(usual, loader):
        line = command("torchdoctor", "fix", program, "--set-interpreter", usual)
        remedy = Remedy("use this system's loader", line, is_last_resort=True)
        # A program of a software stack that is merely not mounted here is not broken.
        cures = () if case.around.unmounted(loader) else (SetInterpreter(program, usual),)
    return Finding(
        "foreign-interpreter", level, program, loader, message, tuple(evidence), (remedy,), cures
    )
