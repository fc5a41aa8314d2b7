"""What is fixed when a process starts: executable-stack, static-tls and cpu-unsupported."""

from collections.abc import Iterator

from torchdoctor.checks import wording
from torchdoctor.checks.case import Case, severity
from torchdoctor.core.cures import ClearStack
from torchdoctor.core.findings import Evidence, Finding, Remedy
from torchdoctor.elf.notes import align_up
from torchdoctor.loader.faults import CpuLevel, ExecutableStack, StaticTls


def executable_stacks(case: Case) -> Iterator[Finding]:
    process = case.session.process
    for problem in case.claim(ExecutableStack):
        loaded = problem.fault.requester
        text = "clear the flag; most libraries set it by mistake, and one that means it will crash"
        remedies = [Remedy(text, case.command("fix", "--clear-execstack"))]
        if process and process.settings.build.can_force_executable_stack:
            line = wording.export("GLIBC_TUNABLES", "glibc.rtld.execstack=2")
            remedies.append(Remedy("or allow executable stacks", line))
        yield Finding(
            "executable-stack",
            severity([problem]),
            loaded.path,
            loaded.file_name,
            f"{loaded.file_name} asks for an executable stack, which this loader refuses",
            (
                Evidence("loaded", wording.origin_of(case, loaded)),
                Evidence("seen as", "cannot enable executable stack as shared object requires"),
            ),
            tuple(remedies),
            cures=(ClearStack(loaded.path),),
        )


def static_tls(case: Case) -> Iterator[Finding]:
    process, problems = case.session.process, case.claim(StaticTls)
    total = align_up(sum(problem.fault.size for problem in problems) + 2048, 1024)
    for problem in problems:
        fault, owner = problem.fault, problem.fault.owner
        room = (
            "at an alignment that the process does not offer"
            if fault.over_aligned
            else f"and about {fault.free:,} are left"
        )
        remedies = [
            Remedy(
                "load it at start-up", wording.export("LD_PRELOAD", case.around.tidy(owner.path))
            )
        ]
        if process and process.settings.build.has_tls_tunable and not fault.over_aligned:
            line = wording.export("GLIBC_TUNABLES", f"glibc.rtld.optional_static_tls={total}")
            remedies.append(Remedy("or reserve more", line))
        evidence = [Evidence("seen as", "cannot allocate memory in static TLS block")]
        if not fault.fatal:
            evidence.append(Evidence("outcome", "that is too close to the limit to call"))
        yield Finding(
            "static-tls",
            severity([problem]),
            owner.path,
            owner.file_name,
            f"{owner.file_name} needs {fault.size:,} bytes of static thread-local storage, {room}",
            tuple(evidence),
            tuple(remedies),
        )


def cpu_levels(case: Case) -> Iterator[Finding]:
    for problem in case.claim(CpuLevel):
        fault, loaded = problem.fault, problem.fault.requester
        text = "rebuild it for an older CPU, or ask for a newer node; to list the nodes' features"
        yield Finding(
            "cpu-unsupported",
            severity([problem]),
            loaded.path,
            f"x86-64-v{fault.needed}",
            f"{loaded.file_name} needs an x86-64-v{fault.needed} CPU, and this one is v{fault.available}",
            (Evidence("seen as", "CPU ISA level is lower than required"),),
            (Remedy(text, "sinfo -o '%P %f'"),),
        )
