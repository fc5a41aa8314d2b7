"""One run of `fix`: plan, lock, plan again, write, and look at the result."""

import gc
from collections.abc import Callable, Sequence
from dataclasses import replace

from torchdoctor.checks.examine import Diagnosis, examine
from torchdoctor.checks.survey import Survey
from torchdoctor.core.changes import Change
from torchdoctor.core.errors import TorchDoctorError
from torchdoctor.core.text import command
from torchdoctor.installs.model import Install
from torchdoctor.repair import fixing, writing
from torchdoctor.repair.cmake import cmake_remedy
from torchdoctor.repair.descriptions import describe
from torchdoctor.repair.near_misses import near_misses
from torchdoctor.repair.outcome import Outcome
from torchdoctor.repair.plan import Plan
from torchdoctor.repair.requested import Edits
from torchdoctor.repair.rewrite import Engine
from torchdoctor.repair.store.staging import FileProgress
from torchdoctor.repair.store.transaction import transaction


def rehearse(survey: Survey, edits: Edits, engine: Engine) -> Outcome:
    plans = _plan(survey, edits)
    outcome = replace(_forecast(plans), caveats=writing.foreseen_caveats(plans, engine))
    return _with_near_misses(outcome, survey, edits)


def carry_out(
    survey: Survey,
    look: Callable[[], Survey],
    edits: Edits,
    engine: Engine,
    progress: FileProgress | None,
) -> Outcome:
    """`look` surveys the same paths afresh."""
    recovered = writing.settle_interrupted(survey.world, survey.installs)
    plans = _plan(look(), edits)
    roots = writing.locked_roots(plans)
    if not roots:  # nothing is written, not even a lock
        return _with_near_misses(replace(_forecast(plans), caveats=recovered), survey, edits)
    paths = [change.path for change in writing.disk_changes(plans)]
    _release(plans)
    with transaction(roots, paths=paths) as held:
        plans = _plan(look(), edits)  # another run may have come first
        outcome, installs = _in_words(plans), [plan.install for plan in plans]
        changes = writing.disk_changes(plans)
        _release(plans)
        applied = held.apply(changes, engine, progress)
    outcome = replace(
        outcome,
        left=_look_again(look, installs, roots),
        caveats=(*recovered, *held.recovered, *applied.caveats),
        backup_bytes=applied.backup_bytes,
        undo_paths=tuple(_undo_paths(survey, changes, roots)),
    )
    return _with_near_misses(outcome, survey, edits)


def _release(plans: list[Plan]) -> None:
    """A plan holds all that a scan has read, which would otherwise add up over the run."""
    is_large = any(plan.start.is_examined or plan.end.is_examined for plan in plans)
    plans.clear()
    if is_large:
        gc.collect()


def _plan(survey: Survey, edits: Edits) -> list[Plan]:
    plans = fixing.plan_requested(survey, edits) if edits else fixing.plan_bare(survey, edits.force)
    fixing.refuse_read_only(plans, survey.inquiry, edits)
    return plans


def _in_words(plans: Sequence[Plan]) -> Outcome:
    return Outcome(
        changes=tuple((c, describe(plan.world, c)) for plan in plans for c in plan.changes),
        follow_ups=tuple(filter(None, map(cmake_remedy, plans))),
    )


def _forecast(plans: Sequence[Plan]) -> Outcome:
    return replace(_in_words(plans), left=tuple(plan.after for plan in plans))


def _with_near_misses(outcome: Outcome, survey: Survey, edits: Edits) -> Outcome:
    misses = near_misses(survey, outcome.left, edits.add)
    return replace(outcome, follow_ups=(*outcome.follow_ups, *misses))


def _undo_paths(survey: Survey, changes: Sequence[Change], roots: Sequence[str]) -> Sequence[str]:
    """Files that were named stand for themselves: their folder may hold other runs' changes."""
    view = survey.world.view
    named = {view.disk.sysroot + view.real(path) for path in survey.paths}
    changed = [change.path for change in changes]
    return changed if changed and named.issuperset(changed) else roots


def _look_again(
    look: Callable[[], Survey], installs: Sequence[Install], roots: Sequence[str]
) -> tuple[Diagnosis, ...]:
    try:
        now = look()
        return tuple(examine(now.world, install, now.inquiry) for install in installs)
    except TorchDoctorError as error:
        raise TorchDoctorError(
            f"the changes were made, but the scan after them failed: {error.message}",
            *error.hints,
            f"To take them back: {command('torchdoctor', 'undo', *roots)}",
        ) from error
