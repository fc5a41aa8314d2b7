"""A job may never import a broken extension, so that is an error only where it is required."""

import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from torchdoctor.checks.examine import Diagnosis
from torchdoctor.core.findings import Evidence, Finding, Remedy, Skipped
from torchdoctor.evidence.packages import Packages
from torchdoctor.installs.model import Session, Step, World
from torchdoctor.installs.python.distributions import canonical, distributions
from torchdoctor.installs.sessions import package_folders
from torchdoctor.loader.faults import BadFile


def for_job(diagnosis: Diagnosis, required: Sequence[str]) -> Diagnosis:
    findings, skipped = list(diagnosis.findings), list(diagnosis.skipped)
    for session in diagnosis.sessions if diagnosis.install.kind == "python-torch" else ():
        findings = list(_weighed(session, findings, spare_steps(session, required)))
    for session in diagnosis.sessions[:1]:
        modelled = {name for step in _extensions(session) for name in _names(session, step)}
        for name in (n for n in required if canonical(n) not in {"torch", *modelled}):
            if _is_installed(diagnosis.world, session, name) is False:
                findings.append(_absent(diagnosis.world, session, name))
            else:
                reason = "none of its compiled code is loaded with torch or linked to it"
                skipped.append(Skipped(name, reason))
    return replace(diagnosis, findings=tuple(findings), skipped=tuple(skipped))


def spare_steps(session: Session, required: Sequence[str]) -> list[Step]:
    """The loads that the job can do without. R torch cannot do without what it imports."""
    wanted = set(map(canonical, required))
    steps = _extensions(session) if session.install.kind == "python-torch" else []
    return [step for step in steps if not wanted & _names(session, step)]


def _weighed(session: Session, findings: list[Finding], spare: list[Step]) -> Iterator[Finding]:
    vital = [s for s in session.steps if s.role not in ("optional", "late") and s not in spare]
    is_doomed = bool(session.failing_roles - {"extension"}) or any(not s.load.ok for s in vital)
    for finding in findings:
        owners = [step.label for step in spare if _concerns(finding, [step])]
        # An error that cannot be pinned on an extension stays one wherever it could be the cause.
        if finding.severity != "error" or _concerns(finding, vital) or (is_doomed and not owners):
            yield finding
        else:
            name = owners[0] if owners else "PACKAGE"
            text = f"only a job that imports it fails; --require {name} makes this an error"
            evidence = (*finding.evidence, Evidence("outcome", text))
            yield replace(finding, severity="warning", evidence=evidence)


def _concerns(finding: Finding, steps: Iterable[Step]) -> bool:
    for step in steps:
        paths = {loaded.path for loaded in step.load.objects}
        paths |= {fault.path for fault in step.faults if isinstance(fault, BadFile)}
        unmet = {lookup.name for lookup in step.load.lookups if not lookup.found}
        is_cause = not step.load.ok or (step.role == "extension" and finding.object in paths)
        if is_cause and (finding.object in paths or finding.subject in {step.label, *unmet}):
            return True
    return False


def _extensions(session: Session) -> list[Step]:
    return [step for step in session.steps if step.role == "extension"]


def _names(session: Session, step: Step) -> set[str]:
    """The name that it is installed under, and the one that it is imported under."""
    site = os.path.dirname(session.install.root) + "/"
    paths = [lookup.name for lookup in step.load.requests if lookup.name.startswith(site)]
    tops = [path.removeprefix(site).split("/")[0].partition(".")[0] for path in paths]
    return set(map(canonical, [step.label, *tops]))


def _is_installed(world: World, session: Session, name: str) -> bool | None:
    """None where the install has no packages to look through."""
    view, host = world.view, session.host
    if host and (session.install.kind, host.kind) == ("python-torch", "python"):
        folders = package_folders(session.install, host)
        names = {distribution.name for distribution in distributions(view, folders)}
        entries = (entry for folder in (view.cwd, *folders) for entry in view.names(folder))
        return canonical(name) in names | {canonical(e.partition(".")[0]) for e in entries}
    if host and (session.install.kind, host.kind) == ("r-torch", "r"):
        folders = [*host.search_path, os.path.dirname(session.install.package or "")]
        return any(view.is_file(f"{folder}/{name}/DESCRIPTION") for folder in folders)
    return None


def _absent(world: World, session: Session, name: str) -> Finding:
    root, is_python = session.install.root, session.install.kind == "python-torch"
    line = Packages(world, session).install_command(name) if is_python else None
    return Finding(
        "missing-package",
        "error",
        root,
        name,
        f"the job requires {name}, which is not installed with this torch",
        remedies=(Remedy("install it, or correct its name after --require", line),),
        install=root,
    )
