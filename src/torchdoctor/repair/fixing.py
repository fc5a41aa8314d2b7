"""Decides what one run of `fix` will do, or why it will do nothing."""

from collections.abc import Sequence

from torchdoctor.checks.examine import Diagnosis, Inquiry
from torchdoctor.core.errors import TorchDoctorError
from torchdoctor.core.text import count, listing
from torchdoctor.repair import automatic
from torchdoctor.repair.planner import Plan
from torchdoctor.repair.requested import Edits, has_folders_already, plan_edits
from torchdoctor.repair.scope import Scope

NOTHING_WRITTEN = "Nothing was changed."


def plan_bare(
    diagnoses: Sequence[Diagnosis], inquiry: Inquiry, *, were_named: bool, force: bool
) -> list[Plan]:
    """What is broken depends on the shell, so any doubt about the target stops the run."""
    plans = [automatic.plan_repairs(Plan(d, d), inquiry) for d in diagnoses]
    broken = [plan.before for plan in plans if plan.before.errors or plan.changes]
    if len(broken) > 1 and not were_named:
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


def plan_requested(
    diagnoses: Sequence[Diagnosis], inquiry: Inquiry, edits: Edits, paths: Sequence[str]
) -> list[Plan]:
    """`paths` are those on the command line, made absolute."""
    plans, whole = [], []
    for diagnosis in diagnoses:
        view, install = diagnosis.world.view, diagnosis.install
        scope = Scope(diagnosis.world, install)
        files = [path for path in paths if not view.is_folder(path)]
        own = [p for p in files if p == install.main or p in install.files or scope.editable(p)]
        own += [
            p
            for p in files
            if p not in own
            and any(view.contains(h, p) for h in install.homes if install.kind != "plain")
        ]
        folders = [path for path in paths if view.is_folder(path)]
        is_whole = not own or any(
            view.contains(f, install.root) or view.contains(install.root, f) for f in folders
        )
        plans.append(plan_edits(diagnosis, inquiry, edits, own, is_whole))
        whole += [plans[-1]] * (not own)
    if edits.add and not edits.force and len(whole) == len(plans):
        _refuse_if_useless(plans, edits)
    return plans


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
