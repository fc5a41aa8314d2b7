"""incomplete-install, wrong-host and shadowed-install."""

import os
from collections.abc import Iterator

from torchdoctor.checks.case import Case, name_of, r_install
from torchdoctor.core.findings import Evidence, Finding, Remedy
from torchdoctor.core.text import command, listing
from torchdoctor.installs.libtorch import is_torch_library
from torchdoctor.installs.model import Absence
from torchdoctor.installs.python.package import built_for
from torchdoctor.loader.faults import Fault, NotFound


def incomplete_installs(case: Case) -> Iterator[Finding]:
    install = case.install
    absent = [a.path for a in case.session.absences if a.role in ("main", "support")]
    if install.kind == "r-torch" and not case.around.exists(f"{install.lib_folder}/libtorch.so"):
        # Without LibTorch's download, each of its libraries is missing for the same reason.
        knock_on = case.claim(
            NotFound,
            lambda p: (
                is_torch_library(p.fault.lookup.name)
                and (absent or p.fault.lookup.name == "libtorch.so")
            ),
        )
        absent += [f"{install.lib_folder}/libtorch.so"] * bool(knock_on)
        case.claim(NotFound, lambda p: absent and _is_part_of_libtorch(case, p.fault.lookup.name))
    opened = case.claim(NotFound, lambda p: _is_own_dlopen(case, p.role, p.fault))
    absent += [problem.fault.lookup.name for problem in opened]
    if absent:
        yield _incomplete(case, list(dict.fromkeys(absent)))
    for absence in case.session.absences:
        if absence.role == "home":
            yield _misdirected(case, absence)
    if (
        install.kind == "r-torch"
        and not absent
        and not install.cuda
        and (module := _cuda_module(case))
    ):
        if not case.around.exists(f"{install.lib_folder}/libtorch_cuda.so"):
            yield _cpu_build(case, module)


def hosts(case: Case) -> Iterator[Finding]:
    host, install = case.session.host, case.install
    for absence in case.session.absences:
        if absence.role == "interpreter" and host:
            case.claim(Fault, lambda problem: problem.role != "host")
            wanted = built_for(absence.path)
            yield Finding(
                "wrong-host",
                "error",
                absence.path,
                host.path,
                f"this torch was built for Python {wanted}, and {host.label} cannot import it",
                (Evidence("host", host.path),),
                (
                    Remedy(
                        "use that Python",
                        command("torchdoctor", "scan", install.root, "--host", f"python{wanted}"),
                    ),
                ),
            )
            return
    if host and host.doubt:
        program = "R" if install.kind == "r-torch" else "python"
        text = f"load the module or environment that you run it with, or name its {program}"
        yield Finding(
            "wrong-host",
            "note",
            install.root,
            host.path,
            f"{host.doubt}, so the verdict may differ where you run it",
            (Evidence("host", host.path),),
            (Remedy(text, command("torchdoctor", "scan", install.root, "--host", program)),),
        )


def shadowed_installs(case: Case) -> Iterator[Finding]:
    install = case.install
    pairs = [(other, install.root) for other in install.shadowed]
    if install.shadowed_by and all(absence.role != "home" for absence in case.session.absences):
        pairs.append((install.root, install.shadowed_by))
    for loser, winner in pairs:
        other = winner if loser == install.root else loser
        yield Finding(
            "shadowed-install",
            "note",
            loser,
            name_of(loser),
            f"the torch in {loser} is not the one that is loaded",
            (Evidence("first", winner),),
            (Remedy("check the other one too", command("torchdoctor", "scan", other)),),
        )


def _is_part_of_libtorch(case: Case, name: str) -> bool:
    return is_torch_library(name) or case.rules.library(name).vendor


def _is_own_dlopen(case: Case, role: str, fault: NotFound) -> bool:
    lookup = fault.lookup
    is_direct = role == "torch" and lookup.kind == "dlopen" and case.install.kind != "plain"
    return is_direct and case.around.link_target(lookup.name) == lookup.name


def _cuda_module(case: Case) -> str | None:
    """The module to load so that the installer picks a CUDA build, on a machine with modules."""
    loaded = next((m for m in case.around.modules if m.name.lower().startswith("cuda")), None)
    if loaded:
        return case.around.name_to_load(loaded)
    return "cuda" if any(site.software for site in case.around.sites) else None


def _incomplete(case: Case, absent: list[str]) -> Finding:
    install, names = case.install, listing([name_of(path) for path in absent])
    evidence = [Evidence("missing", path) for path in absent]
    if install.kind == "r-torch":
        has_part = any(
            case.around.exists(f"{install.lib_folder}/{n}")
            for n in ("liblantern.so", "libtorch.so")
        )
        cause = (
            "one of install_torch()'s two downloads failed"
            if has_part
            else "install_torch() has not been run"
        )
        for path in (f"{install.root}/{f}/{name_of(p)}" for f in ("lib64", "bin") for p in absent):
            if case.around.exists(path):
                cause = "R loads from lib only"
                evidence.append(Evidence("found", path))
        text = "on a node with internet access; without a CUDA toolkit in sight it installs the CPU build"
        remedy = r_install(text, reinstall=has_part, module=_cuda_module(case))
    else:
        cause = "the install is damaged or unfinished"
        torch = case.dossier.packages.named("torch")
        wanted = f"torch=={torch.version}" if torch else "torch"
        remedy = Remedy("reinstall it", case.dossier.packages.install_command(wanted, force=True))
        if install.kind == "libtorch":
            remedy = Remedy(
                "check for space, then unzip LibTorch again", command("df", "-h", install.root)
            )
    message = f"{names} {'is' if len(absent) == 1 else 'are'} missing: {cause}"
    return Finding(
        "incomplete-install",
        "error",
        install.root,
        name_of(absent[0]),
        message,
        tuple(evidence),
        (remedy,),
    )


def _misdirected(case: Case, absence: Absence) -> Finding:
    return Finding(
        "incomplete-install",
        "error",
        absence.path,
        "TORCH_HOME",
        f"TORCH_HOME sends R to {absence.path}, which holds no liblantern.so",
        (
            Evidence("found", case.install.main),
            Evidence("note", "PyTorch uses the same variable for its model cache"),
        ),
        (Remedy("use the libraries in the package; look in .Renviron too", "unset TORCH_HOME"),),
    )


def _cpu_build(case: Case, module: str) -> Finding:
    return Finding(
        "incomplete-install",
        "note",
        case.install.root,
        "libtorch_cuda.so",
        "this is the CPU build, which install_torch() picks when no cuda module is loaded",
        (Evidence("missing", os.path.join(case.install.lib_folder, "libtorch_cuda.so")),),
        (r_install("if you want to use a GPU", reinstall=True, module=module),),
    )
