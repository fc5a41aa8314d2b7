"""Plans what `fix` does to an install when no edit is named, and says whether it may."""

from collections.abc import Iterator

from torchdoctor.core.changes import EditElf
from torchdoctor.core.findings import ClearStack, Finding, Remedy
from torchdoctor.core.text import command
from torchdoctor.diagnose.cmake import build_tree
from torchdoctor.diagnose.examine import CheckSettings, Diagnosis
from torchdoctor.repair.plan import Plan, Proposal
from torchdoctor.repair.planner import Planner
from torchdoctor.repair.proposals import file_proposals


def plan_repairs(plan: Plan) -> Plan:
    """Extends a plan with each cure that works on the model and is safe to make unasked."""

    def propose(diagnosis: Diagnosis, finding: Finding) -> Iterator[Proposal]:
        for cure in finding.cures:
            # Clearing the flag would crash a library that does need an executable stack.
            if not isinstance(cure, ClearStack):
                yield from file_proposals(diagnosis, cure)

    return Planner(propose).extend(plan)


def host_doubt(diagnosis: Diagnosis) -> str | None:
    """Says why the process that was modelled may not be the one that the user will start."""
    for simulation in diagnosis.simulations:
        if simulation.host and simulation.host.doubt:
            return simulation.host.doubt
        if simulation.host and simulation.host.defect:
            return simulation.host.defect.cause
        if any(absence.role == "interpreter" for absence in simulation.absences):
            return "this torch was built for another Python"
    return None


def fix_command(diagnosis: Diagnosis, settings: CheckSettings) -> str:
    """Spells the `fix` command for an install, with the options of the present command."""
    install = diagnosis.install
    return command("torchdoctor", "fix", *install.arguments, *install.options, *settings.options)


def cmake_remedy(plan: Plan) -> Remedy | None:
    """Says how to keep a new search path across rebuilds, for a file in a CMake build tree."""
    world = plan.world
    for change in plan.changes:
        tree = build_tree(world.view, change.path)
        if tree and isinstance(change, EditElf) and change.edit.search_path:
            old, new = world.store.open(change.path).linkage.search_path, change.edit.search_path
            added = [entry for entry in new.entries if entry not in old.entries]
            if not added and new.tag == old.tag:  # CMAKE_BUILD_RPATH can take nothing away.
                continue
            settings = [f"-DCMAKE_BUILD_RPATH={';'.join(added or new.entries)}"]
            if new.tag == "rpath":
                settings.append("-DCMAKE_EXE_LINKER_FLAGS=-Wl,--disable-new-dtags")
            text = "a rebuild erases the patch, so tell CMake too"
            return Remedy(text, command("cmake", *settings, tree.folder), is_additional=True)
    return None
