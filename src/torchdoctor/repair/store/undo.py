"""Puts back what runs have changed, all or nothing, or drops their backups."""

import errno
import os
from collections.abc import Sequence

from torchdoctor.core.errors import TorchDoctorError
from torchdoctor.core.paths import is_inside
from torchdoctor.core.text import command, count, listing
from torchdoctor.core.values import frozen
from torchdoctor.repair.store import history
from torchdoctor.repair.store.batch import Batch, batch
from torchdoctor.repair.store.files import clone, make_link, remove
from torchdoctor.repair.store.history import Trace
from torchdoctor.repair.store.journal import Entry, Journals, Step
from torchdoctor.repair.store.layout import Store, listdir
from torchdoctor.repair.store.selection import Scope, scope_of, select
from torchdoctor.repair.store.session import Session, explained, session
from torchdoctor.repair.store.state import is_in_state


@frozen
class Undone:
    recovered: tuple[str, ...] = ()
    restored: tuple[Step, ...] = ()
    already_original: tuple[str, ...] = ()
    stale: tuple[Entry, ...] = ()  # left in the journal, with their backups
    forgotten: tuple[Entry, ...] = ()
    caveats: tuple[str, ...] = ()


def undo(paths: Sequence[str], *, forget: bool = False, nearby: Sequence[str] = ()) -> Undone:
    """`paths` are searched to any depth; of `nearby`, only what they directly hold."""
    if "" in paths:
        raise TorchDoctorError("a path is empty", "Check for a variable that is not set.")
    with explained("nothing was changed"):
        scopes = [scope_of(path, deep=False) for path in nearby]
        scopes += map(_named_scope, paths)
        stores = set[Store]()
        while True:
            chosen = _choose(scopes)[1]
            stores |= _concerned(scopes, chosen)
            if not stores:
                return Undone()
            with session(stores, (entry.step.path for entry in chosen)) as held:
                journals, chosen = _choose(scopes)  # another run may have come first
                if _concerned(scopes, chosen) <= set(held.stores):
                    return (_forget if forget else _restore)(held, journals, chosen)


def _named_scope(path: str) -> Scope:
    """One may well name a file that was moved aside, or an uninstalled package."""
    scope = scope_of(path, deep=True)
    if os.path.lexists(path) or any(store.is_unfinished() for store in scope.stores):
        return scope
    changed = (entry.step.path for entry in _choose([scope])[1])
    if any(is_inside(file, place) for file in changed for place in scope.paths):
        return scope
    raise TorchDoctorError(f"{path} does not exist")


def _choose(scopes: Sequence[Scope]) -> tuple[Journals, list[Entry]]:
    journals: dict[Store, list[Entry]] = {}
    chosen = []
    for scope in scopes:
        journals |= (seen := history.load(scope.stores))
        chosen += select(scope, [entry for own in seen.values() for entry in own])
    return journals, list(dict.fromkeys(chosen))


def _concerned(scopes: Sequence[Scope], chosen: Sequence[Entry]) -> set[Store]:
    """The stores to lock. With none, even a read-only install has nothing to undo."""
    stores = {entry.store for entry in chosen}
    for scope in scopes:
        for store in scope.stores:
            within = any(is_inside(store.home, path) for path in scope.paths)
            abandoned = store.is_busy() or not listdir(store.folder)
            if store.exists() and abandoned and (within or store.is_writable()):
                stores.add(store)
    return stores


def _without(journals: Journals, gone: Sequence[Entry]) -> Journals:
    dropped = set(gone)
    stores = sorted({entry.store for entry in gone})
    return {store: [e for e in journals[store] if e not in dropped] for store in stores}


def _forget(held: Session, journals: Journals, chosen: list[Entry]) -> Undone:
    def commit() -> tuple[str, ...]:
        with batch(held, "undo --forget") as work:
            work.commit(_without(journals, chosen))
        return tuple(work.caveats)

    try:
        caveats = commit()
    except TorchDoctorError as error:
        if getattr(error.__cause__, "errno", None) not in (errno.ENOSPC, errno.EDQUOT):
            raise
        # A full quota is the usual reason to forget, and only the backups can make room.
        with explained("the backups could not all be dropped"):
            for backup in filter(None, (entry.backup for entry in chosen)):
                remove(backup)
        caveats = commit()
    return Undone(held.recovered, forgotten=tuple(chosen), caveats=caveats)


def _restore(held: Session, journals: Journals, chosen: list[Entry]) -> Undone:
    restored, original = [], []
    with batch(held, "undo") as work:
        traces = history.trace(chosen)
        _refuse_changed(traces)
        for past in traces:
            if past.chain and past.chain[-1].step.before != past.now:
                restored.append(_stage(work, past))
            elif past.chain or past.reverted:
                original.append(past.path)
        work.commit(_without(journals, [e for t in traces for e in (*t.chain, *t.reverted)]))
    stale = tuple(entry for past in traces for entry in past.lost)
    return Undone(
        held.recovered, tuple(restored), tuple(original), stale, caveats=tuple(work.caveats)
    )


def _refuse_changed(traces: Sequence[Trace]) -> None:
    changed = [t for t in traces if not t.chain and any(not entry.stale for entry in t.lost)]
    if not changed:
        return
    names = listing([past.path for past in changed])
    if any(past.reinstalled for past in changed):
        cause = f"the install was reinstalled or removed, so the backups are stale for {names}"
    else:
        cause = f"{count(len(changed), 'file')} changed after torchdoctor wrote there: {names}"
    roots = sorted({entry.root for past in changed for entry in past.lost})
    backups = [
        f"{e.backup} is the original of {t.path}" for t in changed for e in t.lost if e.backup
    ]
    raise TorchDoctorError(
        f"nothing was undone: {cause}",
        *backups[:4],
        "To keep the files as they are and drop the backups: "
        + command("torchdoctor", "undo", "--forget", *roots),
    )


def _stage(work: Batch, past: Trace) -> Step:
    first = past.chain[-1]
    original = first.step.before
    staged = work.claim(first.store, past.path)
    if not is_in_state(past.path, past.now, quick=True):  # reading the others took time
        raise TorchDoctorError(f"something else is changing {past.path}", "Run the command again.")
    if first.backup:
        if not is_in_state(first.backup, original):
            raise TorchDoctorError(
                f"nothing was undone: the backup of {past.path} is missing or has been altered",
                f"It should be {first.backup}",
                "Reinstall to get the original, then drop the backups: "
                + command("torchdoctor", "undo", "--forget", first.root),
            )
        clone(first.backup, staged)
    elif original.kind == "link":
        make_link(staged, original)
    return work.add(first.store, past.path, past.now, original)
