"""Decides what one run of `fix` will do, or why it will do nothing."""

import os
from collections.abc import Iterable, Iterator, Sequence
from itertools import product

from torchdoctor.core.actions import together
from torchdoctor.core.errors import TorchDoctorError
from torchdoctor.core.findings import Remedy
from torchdoctor.core.names import is_torch_library
from torchdoctor.core.text import command, count, listing
from torchdoctor.diagnose.examine import CheckSettings, Diagnosis
from torchdoctor.diagnose.selection import Selection
from torchdoctor.fs.view import FileView
from torchdoctor.installs.model import Install
from torchdoctor.installs.simulate import choose_host
from torchdoctor.repair.automatic import fix_command, host_doubt, plan_repairs
from torchdoctor.repair.harm import harm_to_loads
from torchdoctor.repair.named import plan_files, plan_install
from torchdoctor.repair.plan import Plan
from torchdoctor.repair.requested import Edits
from torchdoctor.repair.scope import Scope
from torchdoctor.repair.variables import VariableTrials
from torchdoctor.repair.workarounds import plan_workaround
from torchdoctor.store.outcome import NOTHING_WRITTEN


def plan_automatic(selection: Selection, force: bool) -> list[Plan]:
    """Plans the repairs of each install, where the user named no edit.

    What is broken depends on the shell, so any doubt about the target stops the run.
    """
    settings = selection.settings
    plans = [plan_repairs(plan) for plan in _empty_plans(selection)]
    broken = [plan.before for plan in plans if plan.before.errors or plan.changes]
    if len(broken) > 1 and not selection.paths:
        raise TorchDoctorError(
            f"{count(len(broken), 'install')} have problems; repair each in the shell that runs it",
            *(fix_command(diagnosis, settings) for diagnosis in broken),
            NOTHING_WRITTEN,
        )
    for plan in plans:
        if plan.changes and not force:
            _refuse_doubtful_host(plan.before, settings)
    return plans


def plan_requested(selection: Selection, edits: Edits) -> list[Plan]:
    """Plans the edits that the user named, for the named files and for whole installs."""
    view = selection.world.view
    folders = [path for path in selection.paths if view.is_folder(path)]
    files = [path for path in selection.paths if path not in folders]
    plans = []
    for plan in _empty_plans(selection):
        install = plan.install
        is_last = install is selection.installs[-1]
        named = [path for path in files if is_last or _belongs_to(view, install, path)]
        files = [path for path in files if path not in named]
        is_whole = not named or any(_overlap(view, install.root, folder) for folder in folders)
        with_files = plan_files(plan, edits, named)
        plans.append(plan_install(with_files, edits) if is_whole else with_files)
    if edits.add and not edits.force and len(folders) == len(selection.paths):
        _refuse_if_useless(selection, plans, edits)
    # Other edits of named files are made unexamined, since that takes a scan for each file.
    if not edits.force and any(view.find(f"{folder}/libc10.so") for folder in edits.add):
        _refuse_another_torch(plans, edits)
    return plans


def refuse_read_only(plans: Sequence[Plan], settings: CheckSettings, edits: Edits) -> None:
    """Raises an error if a plan would write to a read-only folder, and offers a way round it."""
    for plan in plans:
        if folder := plan.read_only_folder:
            workaround = plan_workaround(VariableTrials(plan.before, settings), edits.add)
            lines = [change.line for change in workaround.variables]
            outcome = "cure part of it" if workaround.after.errors else "make it load"
            advice = f"These lines {outcome}; run them before the program, and in job scripts:"
            raise TorchDoctorError(
                f"{folder} is read-only, so it cannot be repaired in place",
                *_from_within(workaround),
                *([advice, *lines] if lines else ["Copy the install to a folder of your own."]),
                NOTHING_WRITTEN,
            )


def _from_within(workaround: Plan) -> list[str]:
    simulation, changes = workaround.before.simulations[0], workaround.variables
    remedy = changes and workaround.install.kind.from_within(simulation, together(*changes))
    if not remedy:
        return []
    return [f"{remedy.text[0].upper()}{remedy.text[1:]}:", *filter(None, [remedy.command])]


def near_misses(
    selection: Selection, diagnoses: Iterable[Diagnosis], folders: Iterable[str]
) -> Iterator[Remedy]:
    """Suggests the lib or lib64 below an added folder, where that holds a missing library."""
    missing = sorted({name for d in diagnoses for error in d.errors for name in error.wanted})
    view = selection.world.view
    for folder, below in product(folders, ("lib", "lib64")):
        better = f"{folder}/{below}"
        found = [n for n in missing if view.is_file(f"{better}/{n}")]
        if names := [name for name in found if not view.find(f"{folder}/{name}")]:
            words = (*selection.paths, *selection.settings.options, "--add-path", better)
            text = f"look for {listing(names)} in {better}, not in {folder}"
            yield Remedy(text, command("torchdoctor", "fix", *words), is_additional=True)


def _refuse_doubtful_host(diagnosis: Diagnosis, settings: CheckSettings) -> None:
    if doubt := host_doubt(diagnosis):
        fix = fix_command(diagnosis, settings)
        program = diagnosis.install.kind.host_program
        raise TorchDoctorError(
            f"will not repair {diagnosis.install.root} from this shell: {doubt}",
            f"Load the module or environment that you run it with, then: {fix}",
            f"Or name the program: {fix} --host /path/to/{program}",
            f"Or accept this shell's view: {fix} --force",
            NOTHING_WRITTEN,
        )


def _empty_plans(selection: Selection) -> Iterator[Plan]:
    for install in selection.installs:
        # A plan may be written without being examined, and a wrong --host must stop it first.
        if host := selection.settings.host_choice.host:
            choose_host(selection.world, install, host)
        yield Plan.empty(selection.world, install, selection.settings)


def _belongs_to(view: FileView, install: Install, path: str) -> bool:
    if path == install.main or path in install.files:
        return True
    homes = install.homes if install.is_torch and not install.is_program else ()
    return any(view.contains(home, os.path.dirname(path)) for home in homes)


def _overlap(view: FileView, first: str, second: str) -> bool:
    return view.contains(first, second) or view.contains(second, first)


def _refuse_if_useless(selection: Selection, plans: Sequence[Plan], edits: Edits) -> None:
    broken = [plan for plan in plans if plan.before.errors]
    if not broken or any(p.changes or _has_folders(p.before, edits.add) for p in plans):
        return
    errors = [error for plan in broken for error in plan.before.errors]
    misses = near_misses(selection, (plan.before for plan in broken), edits.add)
    raise TorchDoctorError(
        f"adding {listing(edits.add)} would cure nothing",
        *(f"The error is: {error.message}" for error in errors[:3]),
        *(f"Tried {reason}" for plan in broken for reason in list(plan.rejected.values())[:3]),
        *(f"To {remedy.text}: {remedy.command}" for remedy in misses),
        "To have a repair chosen, leave out --add-path. To add it anyway, use --force.",
        NOTHING_WRITTEN,
    )


def _refuse_another_torch(plans: Sequence[Plan], edits: Edits) -> None:
    """Examines what is to be pointed at a torch, other than that torch's own libraries."""
    for plan in plans:
        names = (os.path.basename(change.path) for change in plan.changes)
        if not all(map(is_torch_library, names)) and (
            harm := harm_to_loads(plan.before, plan.after)
        ):
            raise TorchDoctorError(
                f"the torch in {listing(edits.add)} is not the one that is needed: {harm}",
                "Name the LibTorch that it was built with. To add this one anyway, use --force.",
                NOTHING_WRITTEN,
            )


def _has_folders(diagnosis: Diagnosis, folders: Sequence[str]) -> bool:
    scope = Scope(diagnosis.world, diagnosis.install)
    own = (loaded for loaded in diagnosis.all_objects() if scope.editable(loaded.path))
    entries = {entry for loaded in own for entry in loaded.elf.linkage.search_path.entries}
    return entries.issuperset(folders)
