"""Plans the cures that `fix` may not make: by variables, and by a link outside the install."""

import os
from collections.abc import Iterator, Sequence

from torchdoctor.core import findings as cures
from torchdoctor.core.actions import Prepend, separators_of
from torchdoctor.core.changes import Link
from torchdoctor.core.findings import Finding, Remedy
from torchdoctor.core.text import command
from torchdoctor.diagnose.examine import Diagnosis
from torchdoctor.installs.world import World
from torchdoctor.repair.harm import harm_of
from torchdoctor.repair.plan import Plan, Proposal
from torchdoctor.repair.planner import Planner
from torchdoctor.repair.scope import with_real_folder
from torchdoctor.repair.variables import VariableTrials

_MAX_LINKS = 4


def plan_workaround(trials: VariableTrials, folders: Sequence[str] = ()) -> Plan:
    """Plans the variables that cure an install's errors without changing a file.

    Taking an entry out is tried first, then `folders`, and then the copies that the checks found.
    """

    def propose(state: Diagnosis, finding: Finding) -> Iterator[Proposal]:
        if finding.severity != "error":
            return
        own = trials if state is trials.diagnosis else VariableTrials(state, trials.settings)
        if removal := own.removal(finding):
            yield Proposal(f"change {removal.variable}", variables=(removal,))
        places = (cures.Provide(n, f"{folder}/{n}") for folder in folders for n in finding.wanted)
        offered = [cure for cure in places if state.world.view.find(cure.copy)]
        for cure in (*offered, *finding.cures):
            yield from _proposals(state, cure)

    plan = Planner(propose).extend(trials.start)
    return trials.start if harm_of(plan.before, plan.after, is_for_an_error=True) else plan


def links_by_hand(start: Plan, finding: Finding) -> list[Remedy]:
    """Offers to put back a link that lies outside the install, if that cures on the model."""
    view, is_error = start.world.view, finding.severity == "error"
    for link in _links(start.world, finding):
        trial = start.then((finding.key, Proposal("", (link,))))
        if trial.cures(finding) and not harm_of(
            start.before, trial.after, is_for_an_error=is_error
        ):
            text = f"make {os.path.basename(link.path)} a link to {link.target} again"
            option = "-sf" if view.has_name(link.path) else "-s"
            return [Remedy(text, command("ln", option, "--", link.target, link.path))]
    return []


def _links(world: World, finding: Finding) -> Iterator[Link]:
    for cure in finding.cures[:_MAX_LINKS]:
        match cure:
            case cures.Relink(path, target):
                pass
            case cures.Provide(name, copy) if os.path.basename(copy).startswith(f"{name}."):
                path, target = f"{os.path.dirname(copy)}/{name}", os.path.basename(copy)
                if world.view.exists(path):
                    continue
            case _:
                continue
        if world.view.disk.is_writable(os.path.dirname(path)):
            yield Link(with_real_folder(world, path), target)


def _proposals(diagnosis: Diagnosis, cure: cures.Cure) -> Iterator[Proposal]:
    match cure:
        case cures.Provide(name, copy):
            if os.path.basename(copy) == name:
                yield from _setting("LD_LIBRARY_PATH", os.path.dirname(copy))
            yield from _setting("LD_PRELOAD", copy)
        case cures.Relink(path, target):
            yield from _setting("LD_PRELOAD", os.path.join(os.path.dirname(path), target))
        case cures.SetAside(paths):
            yield from _system_glibc(diagnosis, paths)
        case cures.ClearStack():
            yield from _setting("GLIBC_TUNABLES", "glibc.rtld.execstack=2")


def _setting(name: str, *values: str) -> Iterator[Proposal]:
    if values and set(separators_of(name)).isdisjoint("".join(values)):
        yield Proposal(f"set {name}", variables=(Prepend(name, ":".join(values)),))


def _system_glibc(diagnosis: Diagnosis, bundled: tuple[str, ...]) -> Iterator[Proposal]:
    """Proposes to preload the system's glibc, which then answers to the bundled pieces' names."""
    view = diagnosis.world.view
    for simulation in diagnosis.simulations[:1]:
        folders = simulation.process.settings.build.default_folders if simulation.process else ()
        names = [o.name for o in simulation.objects if any(view.same(o.path, p) for p in bundled)]
        copies = (next((f + n for f in folders if view.is_file(f + n)), None) for n in names)
        yield from _setting("LD_PRELOAD", *filter(None, copies))
