"""foreign-interpreter and unlinked-backend."""

from collections.abc import Iterator

from torchdoctor.checks.case import Case, name_of
from torchdoctor.core.cures import SetInterpreter
from torchdoctor.core.findings import Evidence, Finding, Remedy, Severity
from torchdoctor.core.text import command, listing
from torchdoctor.loader.faults import BadInterpreter, MissingVersion, NotFound, UnboundSymbol


def interpreters(case: Case) -> Iterator[Finding]:
    for problem in case.claim(BadInterpreter):
        fault = problem.fault
        message = f"{name_of(fault.program)} asks for the loader {fault.interpreter}, which {fault.reason}"
        evidence = [Evidence("seen as", '"No such file or directory", for a program that exists')]
        if repository := case.around.unmounted(fault.interpreter):
            evidence.append(Evidence("because", f"{repository} is not mounted on this node"))
        yield _foreign(case, fault.program, fault.interpreter, "error", message, evidence)
    yield from _outside_the_prefix(case)
    helper = f"{case.install.root}/bin/torch_shm_manager"
    loader = case.dossier.interpreter_of(helper) if case.install.kind == "python-torch" else None
    if loader and not case.around.exists(loader):
        message = f"torch_shm_manager asks for the loader {loader}, which does not exist"
        evidence = [Evidence("hits", "data loaders that share memory through files")]
        yield _foreign(case, helper, loader, "warning", message, evidence)


def unlinked_backends(case: Case) -> Iterator[Finding]:
    install, session = case.install, case.session
    if (
        not install.is_program
        or not session.objects
        or any(p.stops_the_load for p in case.all_problems)
    ):
        return
    for backend in ("libtorch_cuda.so", "libtorch_hip.so"):
        path = f"{install.lib_folder}/{backend}"
        if case.around.exists(path) and all(o.file_name != backend for o in session.objects):
            flags = "-DCMAKE_EXE_LINKER_FLAGS=-Wl,--no-as-needed"
            build = case.dossier.build_tree.folder if case.dossier.build_tree else "build"
            line = f"{command('cmake', flags, build)} && {command('cmake', '--build', build)}"
            yield Finding(
                "unlinked-backend",
                "warning",
                install.main,
                backend,
                f"{name_of(install.main)} does not load {backend}, so torch will say that it has no GPU",
                (
                    Evidence("unused", path),
                    Evidence("likely", "the linker's --as-needed dropped it"),
                ),
                (Remedy(f"link with -Wl,--no-as-needed before -l{backend[3:-3]}", line),),
            )


def _outside_the_prefix(case: Case) -> Iterator[Finding]:
    """A program that the machine's loader starts, but that takes libraries from a prefix."""
    process = case.session.process
    if process is None or process.program.elf.linkage.interpreter is None:
        return
    program, loader = process.program.path, process.settings.build.path
    own_site = case.around.site_of(loader)
    if own_site and own_site.own_loader:
        return
    sites = {
        o: case.around.site_of(o.path) for o in case.session.objects if o is not process.program
    }
    mixed = [loaded for loaded, site in sites.items() if site and site.own_loader]
    usual = case.around.usual_loader(process.settings.build.machine)
    usual_site = case.around.site_of(usual) if usual else None
    is_displaced = bool(usual_site and usual_site.own_loader)
    kinds = NotFound | MissingVersion | UnboundSymbol
    fails = any(p.stops_the_load and isinstance(p.fault, kinds) for p in case.all_problems)
    if mixed or (is_displaced and case.session.target == program):
        evidence = [Evidence("mixed in", listing([o.path for o in mixed], 2))] * bool(mixed)
        evidence += [Evidence("site's", usual)] if usual and is_displaced else []
        message = f"{name_of(program)} is started by {loader}, not by the software stack's loader"
        level: Severity = "warning" if mixed or fails else "note"
        yield _foreign(case, program, loader, level, message, evidence)


def _foreign(
    case: Case, program: str, loader: str, level: Severity, message: str, evidence: list[Evidence]
) -> Finding:
    machine = case.dossier.machine_of(program)
    usual = case.around.usual_loader(machine) if machine else None
    if usual and case.dossier.machine_of(usual) == machine and not case.around.same(usual, loader):
        line = command("torchdoctor", "fix", program, "--set-interpreter", usual)
        remedy = Remedy("use this system's loader", line)
        # A program of a software stack that is merely not mounted here is not broken.
        cures = () if case.around.unmounted(loader) else (SetInterpreter(program, usual),)
    else:
        remedy, cures = (
            Remedy("run it where its loader is, or rebuild it", command("file", "-L", program)),
            (),
        )
    return Finding(
        "foreign-interpreter", level, program, loader, message, tuple(evidence), (remedy,), cures
    )
