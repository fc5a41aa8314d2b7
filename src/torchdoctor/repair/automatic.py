"""What a bare `fix` would do, and how findings tell of it."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import replace

from torchdoctor.checks.case import spelling
from torchdoctor.checks.examine import Diagnosis, Inquiry
from torchdoctor.checks.wording import export
from torchdoctor.core.changes import EditElf
from torchdoctor.core.cures import ClearStack, Provide
from torchdoctor.core.findings import Evidence, Finding, Remedy
from torchdoctor.core.text import command
from torchdoctor.evidence.cmake import build_tree
from torchdoctor.repair.plan import Plan, Proposal
from torchdoctor.repair.planner import Planner
from torchdoctor.repair.proposals import file_proposals
from torchdoctor.repair.workarounds import environment_proposals


def plan_repairs(plan: Plan) -> Plan:
    def propose(diagnosis: Diagnosis, finding: Finding) -> Iterator[Proposal]:
        for cure in finding.cures:
            if not isinstance(cure, ClearStack):  # a library that means it would crash
                yield from file_proposals(diagnosis, cure)

    return Planner(propose).extend(plan)


def plan_workaround(diagnosis: Diagnosis, inquiry: Inquiry, folders: Sequence[str] = ()) -> Plan:
    """`folders` are tried before the copies that the checks found."""

    def propose(state: Diagnosis, finding: Finding) -> Iterator[Proposal]:
        offered = [
            Provide(name, f"{folder}/{name}") for folder in folders for name in finding.wanted
        ]
        offered = [cure for cure in offered if state.world.view.find(cure.copy)]
        for cure in (*offered, *finding.cures) if finding.severity == "error" else ():
            yield from environment_proposals(state, cure)

    return Planner(propose).extend(Plan.following(diagnosis, inquiry))


def read_only_folder(plan: Plan) -> str | None:
    disk = plan.world.view.disk
    folders = dict.fromkeys(os.path.dirname(change.path) for change in plan.changes)
    return next((folder for folder in folders if not disk.is_writable(folder)), None)


def host_doubt(diagnosis: Diagnosis) -> str | None:
    """Why the process that was modelled may not be the one that the user will start."""
    for session in diagnosis.sessions:
        if session.host and session.host.doubt:
            return session.host.doubt
        if any(absence.role == "interpreter" for absence in session.absences):
            return "this torch was built for another Python"
    return None


def fix_command(diagnosis: Diagnosis, inquiry: Inquiry) -> str:
    return command("torchdoctor", "fix", *spelling(diagnosis.install), *inquiry.options)


def export_lines(plan: Plan) -> list[str]:
    return [export(name, value) for name, value in plan.variables]


def cmake_remedy(plan: Plan) -> Remedy | None:
    """A rebuild erases a patch, so the build should learn the same folders."""
    world = plan.world
    for change in plan.changes:
        tree = build_tree(world.view, change.path)
        if tree and isinstance(change, EditElf) and change.edit.search_path:
            old, new = world.store.open(change.path).linkage.search_path, change.edit.search_path
            added = [entry for entry in new.entries if entry not in old.entries] or new.entries
            settings = [f"-DCMAKE_BUILD_RPATH={';'.join(added)}"]
            if new.tag == "rpath":
                settings.append("-DCMAKE_EXE_LINKER_FLAGS=-Wl,--disable-new-dtags")
            text = "a rebuild erases the patch, so tell CMake too"
            return Remedy(text, command("cmake", *settings, tree.folder), is_additional=True)
    return None


def with_advice(diagnosis: Diagnosis, inquiry: Inquiry) -> Diagnosis:
    """Puts first among each finding's remedies the one that has worked on the model."""
    plan = plan_repairs(Plan.following(diagnosis, inquiry))
    is_read_only = read_only_folder(plan) is not None
    # What no edit of the install's own files can cure, a variable still may.
    needs_workaround = is_read_only or any(f.cures for f in plan.after.errors)
    workaround = plan_workaround(diagnosis, inquiry) if needs_workaround else None
    fix, findings = fix_command(diagnosis, inquiry), []
    for finding in diagnosis.findings:
        first: list[Remedy] = []
        evidence = finding.evidence
        if plan.cures(finding) and not is_read_only:
            steps = [proposal.text for key, proposal in plan.steps if key == finding.key]
            text = steps[0] if steps else "the same repair cures this too"
            first += [Remedy(text, fix, automatic=not host_doubt(diagnosis))]
            first += filter(None, [cmake_remedy(plan) if steps else None])
        elif workaround and workaround.cures(finding):
            why = "the install is read-only, so " if is_read_only else ""
            lines = "; ".join(export_lines(workaround))
            if is_read_only or all(
                r.command != lines or r.is_last_resort for r in finding.remedies
            ):
                first += [Remedy(f"{why}set this before starting", lines)]
        elif finding.key in plan.rejected:
            evidence += (Evidence("tried", plan.rejected[finding.key]),)
        replaced = {fix, *(remedy.command for remedy in first)} if first else set()
        rest = [remedy for remedy in finding.remedies if remedy.command not in replaced]
        if first:
            rest = [remedy for remedy in rest if not remedy.is_last_resort]
        if diagnosis.world.rules.is_reworded(finding.rule):
            rest.append(Remedy(diagnosis.world.rules.rule(finding.rule).remedy, is_additional=True))
        findings.append(replace(finding, evidence=evidence, remedies=(*first, *rest)))
    return replace(diagnosis, findings=tuple(findings))
