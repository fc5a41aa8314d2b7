"""Decides what one run of `fix` will do, or why it will do nothing."""

import os
from collections.abc import Sequence

from torchdoctor.checks.examine import Diagnosis, Inquiry
from torchdoctor.checks.survey import Survey
from torchdoctor.core.errors import TorchDoctorError
from torchdoctor.core.text import count, listing
from torchdoctor.repair import automatic
from torchdoctor.repair.planner import Plan
from torchdoctor.repair.requested import Edits, has_folders_already, plan_edits

NOTHING_WRITTEN = "Nothing was changed."


def plan_bare(survey: Survey, force: bool) -> list[Plan]:
    """What is broken depends on the shell, so any doubt about the target stops the run."""
    inquiry = survey.inquiry
    plans = [automatic.plan_repairs(Plan(d, d), inquiry) for d in survey.diagnoses()]
    broken = [plan.before for plan in plans if plan.before.errors or plan.changes]
    if len(broken) > 1 and not survey.paths:
        raise TorchDoctorError(
            f"{count(len(broken), 'install')} have problems; repair each in the shell that runs it",
            *(automatic.fix_command(diagnosis, inquiry) for diagnosis in broken),
            NOTHING_WRITTEN,
        )
    for plan in plans:
        if plan.changes and not force and (doubt := automatic.host_doubt(plan.before)):
            fix = automatic.fix_command(plan.before, inquiry)
            program = "R" if plan.before.install.kind == "r-torch" else "python"
            raise TorchDoctorError(
                f"will not repair {plan.before.install.root} from this shell: {doubt}",
                f"Load the module or environment that you run it with, then: {fix}",
                f"Or name the program: {fix} --host /path/to/{program}",
                f"Or accept this shell's view: {fix} --force",
                NOTHING_WRITTEN,
            )
    return plans


def plan_requested(survey: Survey, edits: Edits) -> list[Plan]:
    view = survey.world.view
    folders = [path for path in survey.paths if view.is_folder(path)]
    files = [path for path in survey.paths if path not in folders]
    plans, diagnoses = [], survey.diagnoses()
    for diagnosis in diagnoses:
        root = diagnosis.install.root
        named = [
            path for path in files if diagnosis is diagnoses[-1] or _belongs_to(diagnosis, path)
        ]
        files = [path for path in files if path not in named]
        is_whole = not named or any(
            view.contains(f, root) or view.contains(root, f) for f in folders
        )
        plans.append(plan_edits(diagnosis, survey.inquiry, edits, named, is_whole))
    if edits.add and not edits.force and len(folders) == len(survey.paths):
        _refuse_if_useless(plans, edits)
    return plans


def _belongs_to(diagnosis: Diagnosis, path: str) -> bool:
    install, view = diagnosis.install, diagnosis.world.view
    if path == install.main or path in install.files:
        return True
    homes = () if install.kind == "plain" or install.is_program else install.homes
    return any(view.contains(home, os.path.dirname(path)) for home in homes)


def refuse_read_only(plans: Sequence[Plan], inquiry: Inquiry, edits: Edits) -> None:
    for plan in plans:
        if folder := automatic.read_only_folder(plan):
            workaround = automatic.plan_workaround(plan.before, inquiry, edits.add)
            lines = automatic.export_lines(workaround)
            outcome = "cure part of it" if workaround.after.errors else "make it load"
            advice = f"These lines {outcome}; run them before the program, and in job scripts:"
            raise TorchDoctorError(
                f"{folder} is read-only, so it cannot be repaired in place",
                *([advice, *lines] if lines else ["Copy the install to a folder of your own."]),
                NOTHING_WRITTEN,
            )


def _refuse_if_useless(plans: Sequence[Plan], edits: Edits) -> None:
    broken = [plan for plan in plans if plan.before.errors]
    if not broken or any(p.changes or has_folders_already(p.before, edits.add) for p in plans):
        return
    errors = [error for plan in broken for error in plan.before.errors]
    raise TorchDoctorError(
        f"adding {listing(edits.add)} would cure nothing",
        *(f"The error is: {error.message}" for error in errors[:3]),
        *(f"Tried {reason}" for plan in broken for reason in list(plan.rejected.values())[:3]),
        "To have a repair chosen, leave out --add-path. To add it anyway, use --force.",
        NOTHING_WRITTEN,
    )
