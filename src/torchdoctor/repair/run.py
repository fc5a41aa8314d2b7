"""Carries out one run of `fix`: it plans, locks, plans again, writes, and scans the result."""

import gc
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Literal, NamedTuple

from torchdoctor.core.changes import Change, EditElf, Link, MoveAside
from torchdoctor.core.errors import TorchDoctorError, system_failures_explained
from torchdoctor.core.findings import Remedy
from torchdoctor.core.paths import is_inside
from torchdoctor.core.text import command
from torchdoctor.diagnose.examine import Diagnosis, examine
from torchdoctor.diagnose.selection import Selection
from torchdoctor.diagnose.summary import summarise
from torchdoctor.installs.model import Install
from torchdoctor.installs.world import World
from torchdoctor.repair import fixing
from torchdoctor.repair.advice import with_advice
from torchdoctor.repair.automatic import cmake_remedy
from torchdoctor.repair.plan import Plan
from torchdoctor.repair.proposals import describe
from torchdoctor.repair.requested import Edits
from torchdoctor.repair.scope import journal_roots
from torchdoctor.results import FileChange, FixReport
from torchdoctor.store.outcome import after_changes
from torchdoctor.store.rewrite import Engine, check_edit, merge_caveats
from torchdoctor.store.transaction import FileProgress, has_interrupted_run, transaction

_ACTIONS: dict[type, Literal["edit", "link", "move"]] = {
    EditElf: "edit",
    Link: "link",
    MoveAside: "move",
}


def rehearse(selection: Selection, edits: Edits, engine: Engine, strict: bool) -> FixReport:
    """Plans the changes and reports what they would leave. It writes nothing."""
    plans = _plan(selection, edits)
    caveats = _foreseen_caveats(plans, engine)
    remaining = [plan.after for plan in plans]
    report = _report(selection, edits, strict, _in_words(plans), remaining)
    return replace(report, dry_run=True, caveats=caveats)


def carry_out(
    select: Callable[[], Selection],
    edits: Edits,
    engine: Engine,
    strict: bool,
    progress: FileProgress | None,
) -> FixReport:
    """Makes the changes and reports what they left. Each `select()` reads the files afresh."""
    first = select()
    recovered = _settle_interrupted(first.world, first.installs)
    with after_changes(recovered):
        report = _repair(first, select, edits, engine, strict, progress)
    return replace(report, caveats=(*recovered, *report.caveats))


def _repair(
    first: Selection,
    select: Callable[[], Selection],
    edits: Edits,
    engine: Engine,
    strict: bool,
    progress: FileProgress | None,
) -> FixReport:
    plans = _plan(select(), edits)
    roots = _locked_roots(plans)
    if not roots:  # Nothing is written, not even a lock.
        remaining = [plan.after for plan in plans]
        return _report(first, edits, strict, _in_words(plans), remaining)
    paths = [change.path for change in _disk_changes(plans)]
    _release(plans)
    with transaction(roots, paths=paths) as held:
        plans = _plan(select(), edits)  # Another run may have come first.
        words, installs = _in_words(plans), [plan.install for plan in plans]
        changes = _disk_changes(plans)
        _release(plans)
        applied = held.apply(changes, engine, progress)
    with _after_the_changes(roots):
        now = select()
        remaining = [examine(now.world, install, now.settings) for install in installs]
        return replace(
            _report(first, edits, strict, words, remaining),
            caveats=(*held.recovered, *applied.caveats),
            backup_bytes=applied.backup_bytes,
            undo_paths=tuple(_undo_paths(first, changes, roots)),
        )


class _PlanInWords(NamedTuple):
    """A report keeps this much of the plans, which are released before the writing starts."""

    changes: tuple[FileChange, ...]
    follow_ups: tuple[Remedy, ...]


def _in_words(plans: Sequence[Plan]) -> _PlanInWords:
    changes = (
        FileChange(_ACTIONS[type(change)], change.path, describe(plan.world, change))
        for plan in plans
        for change in plan.changes
    )
    return _PlanInWords(tuple(changes), tuple(filter(None, map(cmake_remedy, plans))))


def _report(
    selection: Selection,
    edits: Edits,
    strict: bool,
    words: _PlanInWords,
    remaining: Sequence[Diagnosis],
) -> FixReport:
    advised = [with_advice(diagnosis, selection.settings) for diagnosis in remaining]
    follow_ups = (*words.follow_ups, *fixing.near_misses(selection, remaining, edits.add))
    report = summarise(FixReport, advised, strict)
    process = next((install.process for install in report.installs if install.process), None)
    if process and words.changes:
        text = f"restart {process.name}, since it keeps what it has loaded"
        follow_ups += (Remedy(text, is_additional=True),)
    elif words.changes:
        texts = dict.fromkeys(each.install.kind.after_a_change for each in remaining)
        follow_ups += tuple(Remedy(text, is_additional=True) for text in texts if text)
    return replace(report, changes=words.changes, follow_ups=follow_ups)


@contextmanager
def _after_the_changes(roots: Sequence[str]) -> Iterator[None]:
    try:
        with system_failures_explained():
            yield
    except TorchDoctorError as error:
        raise TorchDoctorError(
            f"the changes were made, but the scan after them failed: {error.message}",
            *error.hints,
            f"To take them back: {command('torchdoctor', 'undo', *roots)}",
        ) from error


def _release(plans: list[Plan]) -> None:
    """Frees the plans, since each holds all that a scan has read and they would add up."""
    is_large = any(plan.start.is_examined or plan.end.is_examined for plan in plans)
    plans.clear()
    if is_large:
        gc.collect()


def _plan(selection: Selection, edits: Edits) -> list[Plan]:
    plans = (
        fixing.plan_requested(selection, edits)
        if edits
        else fixing.plan_automatic(selection, edits.force)
    )
    fixing.refuse_read_only(plans, selection.settings, edits)
    return plans


def _undo_paths(
    selection: Selection, changes: Sequence[Change], roots: Sequence[str]
) -> Sequence[str]:
    """Picks the paths to give to `undo`, which are the changed files if the user named them all.

    Their folder would not do then, since it may hold other runs' changes.
    """
    view = selection.world.view
    named = {view.disk.sysroot + view.real(path) for path in selection.paths}
    changed = [change.path for change in changes]
    return changed if changed and named.issuperset(changed) else roots


def _settle_interrupted(world: World, installs: Iterable[Install]) -> tuple[str, ...]:
    """Finishes, rolls back or waits for a run that is under way, and says what it did."""
    roots = [
        r for install in installs for r in journal_roots(world, install) if has_interrupted_run(r)
    ]
    if not roots:
        return ()
    with transaction(roots) as held:
        return held.recovered


def _disk_changes(plans: Sequence[Plan]) -> list[Change]:
    changes: dict[str, Change] = {}
    for plan in plans:
        view = plan.world.view
        for change in plan.changes:
            if view.disk.sysroot and isinstance(change, EditElf) and view.is_link(change.path):
                raise TorchDoctorError(
                    f"{change.path} is a symlink inside the sysroot, so it will not be edited",
                    f"Name the file that it leads to: {view.real(change.path)}",
                )
            changes.setdefault(change.path, replace(change, path=view.disk.sysroot + change.path))
    return list(changes.values())


def _locked_roots(plans: Sequence[Plan]) -> list[str]:
    """Lists the fewest folders that must be locked, and written to, for the plans' changes."""
    needed = []
    for plan in plans:
        world, install = plan.world, plan.install
        own = journal_roots(world, install)
        # The wheels beside a torch share its journal.
        folders = install.kind.package_folders(install, None)
        sites = [world.view.disk.sysroot + world.view.real(folder) for folder in folders]
        for change in _disk_changes([plan]):
            holders = [root for root in own if is_inside(change.path, root)]
            if not holders and any(is_inside(change.path, site) for site in sites):
                holders = own
            needed.append(holders[0] if holders else os.path.dirname(change.path))
    return list(dict.fromkeys(needed))


def _foreseen_caveats(plans: Sequence[Plan], engine: Engine) -> tuple[str, ...]:
    """Gives the caveats that writing would give, or raises the refusal that it would raise."""
    by_file = {
        change.path: check_edit(os.path.realpath(change.path), change.edit, engine)
        for change in _disk_changes(plans)
        if isinstance(change, EditElf)
    }
    return tuple(merge_caveats(by_file))
