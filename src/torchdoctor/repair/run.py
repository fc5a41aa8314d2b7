"""One run of `fix`: plan, lock, plan again, write, and look at the result."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from torchdoctor.checks.examine import examine
from torchdoctor.checks.survey import Survey
from torchdoctor.repair import automatic, fixing, writing
from torchdoctor.repair.outcome import Outcome
from torchdoctor.repair.planner import Plan
from torchdoctor.repair.proposals import describe
from torchdoctor.repair.requested import Edits
from torchdoctor.repair.rewrite import Engine
from torchdoctor.repair.store.transaction import FileProgress, transaction


def rehearse(survey: Survey, edits: Edits, engine: Engine) -> Outcome:
    plans = _plan(survey, edits)
    return replace(_forecast(plans), caveats=writing.foreseen_caveats(plans, engine))


def carry_out(
    survey: Survey,
    look: Callable[[], Survey],
    edits: Edits,
    engine: Engine,
    progress: FileProgress | None,
) -> Outcome:
    """`look` surveys the same paths afresh."""
    recovered = writing.settle_interrupted(survey.world, survey.installs)
    plans = _plan(survey if recovered is None else look(), edits)
    roots = writing.locked_roots(plans)
    if not roots:  # nothing is written, not even a lock
        return replace(_forecast(plans), caveats=recovered or ())
    with transaction(roots) as held:
        plans = _plan(look(), edits)  # another run may have come first
        forecast = _forecast(plans)
        applied = held.apply(writing.disk_changes(plans), engine, progress)
    world = look().world
    return replace(
        forecast,
        left=tuple(examine(world, plan.before.install, survey.inquiry) for plan in plans),
        caveats=(*(recovered or ()), *held.recovered, *applied.caveats),
        backup_bytes=applied.backup_bytes,
        undo_paths=tuple(roots),
    )


def _plan(survey: Survey, edits: Edits) -> list[Plan]:
    plans = fixing.plan_requested(survey, edits) if edits else fixing.plan_bare(survey, edits.force)
    fixing.refuse_read_only(plans, survey.inquiry, edits)
    return plans


def _forecast(plans: Sequence[Plan]) -> Outcome:
    return Outcome(
        left=tuple(plan.after for plan in plans),
        changes=tuple((c, describe(plan.before, c)) for plan in plans for c in plan.changes),
        follow_ups=tuple(filter(None, map(automatic.cmake_remedy, plans))),
    )
