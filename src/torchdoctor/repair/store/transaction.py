"""Writes a plan's changes, all or nothing, and records how to take them back."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, partial

from torchdoctor.core.changes import Change, EditElf, Link, MoveAside
from torchdoctor.core.errors import TorchDoctorError
from torchdoctor.core.filesystem import FileView, is_inside
from torchdoctor.core.text import command, count, size
from torchdoctor.elf.file import ElfStore
from torchdoctor.repair.rewrite import Engine, check_edit
from torchdoctor.repair.store import STORE_NAME, history, record
from torchdoctor.repair.store.batch import Batch, batch
from torchdoctor.repair.store.caveats import merged
from torchdoctor.repair.store.files import write_new
from torchdoctor.repair.store.journal import Entry, Journals
from torchdoctor.repair.store.layout import Store, is_reachable, stores_above
from torchdoctor.repair.store.session import Session, session
from torchdoctor.repair.store.staging import FileProgress, Rewrite, Stager
from torchdoctor.repair.store.state import State, release_stamp


@dataclass(frozen=True)
class Applied:
    caveats: tuple[str, ...] = ()
    backup_bytes: int = 0  # of this run
    stores: tuple[str, ...] = ()  # the folders that hold its backups
    changed: tuple[str, ...] = ()


def has_interrupted_run(root: str) -> bool:
    """Also true while another run is writing."""
    below = Store(os.path.join(root, "lib"))  # where a run on an install's libraries keeps it
    return any(store.is_unfinished() for store in (below, *stores_above(root)))


@contextmanager
def transaction(
    roots: Sequence[str], name: str = "fix", paths: Iterable[str] = ()
) -> Iterator["Transaction"]:
    """Waits for other runs in `roots` or around `paths`, and settles any that was interrupted."""
    homes = {root: _store_for(root) for root in map(os.path.realpath, roots)}
    with session(homes.values(), paths) as held:
        yield Transaction(held, homes, name)


class Transaction:
    def __init__(self, held: Session, homes: dict[str, Store], name: str) -> None:
        self.recovered = held.recovered
        self._session = held
        self._homes = homes
        self._name = name
        self._packages_around = cache(record.packages_around)

    def apply(
        self,
        changes: Sequence[Change | Rewrite],
        engine: Engine = "builtin",
        progress: FileProgress | None = None,
    ) -> Applied:
        changes = [change for change in changes if not _is_made(change)]
        roots = {change.path: self._root_of(change.path) for change in changes}
        for change in changes[1:]:  # a refusal should not wait for gigabytes to be copied
            if isinstance(change, EditElf):
                check_edit(os.path.realpath(change.path), change.edit, engine)
        with batch(self._session, self._name) as work:
            known = history.load_around((self._homes[root] for root in roots.values()), roots)
            added = self._stage(Stager(work, engine, progress), changes, roots, known)
            if added:
                work.commit(_journals(work, known, added))
        return Applied(
            (*merged(work.file_caveats), *dict.fromkeys(work.caveats)),
            history.backup_bytes(added),
            tuple(sorted({entry.store.folder for entry in added})),
            tuple(entry.step.path for entry in added if entry.step.path != entry.record),
        )

    def _root_of(self, path: str) -> str:
        holders = [root for root in self._homes if is_inside(os.path.dirname(path), root)]
        holders = holders or [r for r, store in self._homes.items() if is_inside(path, store.home)]
        if not holders or os.path.normpath(path) != path or STORE_NAME in path.split("/"):
            raise TorchDoctorError(
                f"{path} lies outside the install, so it will not be changed",
                "Name its folder on the command line to change it.",
            )
        return max(holders, key=len)

    def _stage(
        self,
        stager: Stager,
        changes: Sequence[Change | Rewrite],
        roots: Mapping[str, str],
        known: Journals,
    ) -> list[Entry]:
        """Stages the changes, and then the RECORD of each wheel that they touch."""
        entries: list[Entry] = []
        rows: dict[str, dict[str, State]] = {}
        method_of, stamp_of = history.methods(known), cache(release_stamp)

        def stage(change: Change | Rewrite, root: str, listed_in: str | None) -> None:
            store, methods = self._homes[root], [method_of(change.path)]
            if staged := stager.stage(
                store, change, [*methods, "sha256"] if listed_in else methods
            ):
                run, stamp = stager.work.run, stamp_of(root)
                entries.append(Entry(store, staged.step, run, self._name, root, stamp, listed_in))
                if listed_in and listed_in != change.path:
                    rows.setdefault(listed_in, {})[change.path] = staged.after["sha256"]

        for change in changes:
            root = roots[change.path]
            stage(change, root, self._record_of(stager.work, change.path, self._homes[root]))
        for path, states in rows.items():
            stage(Rewrite(path, partial(_write_record, path, states)), roots[min(states)], path)
        return entries

    def _record_of(self, work: Batch, path: str, store: Store) -> str | None:
        packages = self._packages_around(os.path.dirname(path))
        found = packages.record_of(path) if packages else None
        if found and not (is_reachable(found) and is_inside(found, store.home)):
            work.caveats.append(f"{found} lies outside the install, so it is now out of date.")
            return None
        return found


def _journals(work: Batch, known: Journals, added: Sequence[Entry]) -> Journals:
    """The journal of each store that gets entries, brought up to date."""
    earlier = {store: known[store] for store in sorted({entry.store for entry in added})}
    paths = {entry.step.path for entries in earlier.values() for entry in entries}
    related = (entry for own in known.values() for entry in own if entry.step.path in paths)
    traces = history.trace(related, quick=True)
    journals = {store: history.refreshed(entries, traces) for store, entries in earlier.items()}
    for store, entries in journals.items():
        if stale := [entry for entry in entries if entry.stale]:
            work.caveats.append(
                f"{count(len(stale), 'earlier change')} in {store.home} can no longer be "
                "undone, since the files were reinstalled or replaced. Their backups take "
                f"{size(history.backup_bytes(stale))}; "
                f"{command('torchdoctor', 'undo', '--forget', store.home)} drops all backups."
            )
        entries += [entry for entry in added if entry.store == store]
    return journals


def _store_for(root: str) -> Store:
    # Inside a package, a store would outlive `pip uninstall` and import as an empty namespace.
    packages = record.packages_around(root)
    return Store(packages.folder if packages else root)


def _is_made(change: Change | Rewrite) -> bool:
    if isinstance(change, Link):
        return os.path.islink(change.path) and os.readlink(change.path) == change.target
    if isinstance(change, EditElf):
        elf = ElfStore(FileView()).find(change.path)
        return elf is not None and elf.linkage.after(change.edit) == elf.linkage
    return isinstance(change, MoveAside) and not os.path.lexists(change.path)


def _write_record(path: str, states: Mapping[str, State], destination: str) -> tuple[str, ...]:
    packages = os.path.dirname(os.path.dirname(path))
    rows = {os.path.relpath(file, packages): state for file, state in states.items()}
    old = record.read(path)
    if (new := record.updated(old, rows)) != old:
        write_new(destination, new)
    return ()
