"""Writes a plan's changes, all or nothing, and records how to take them back."""

import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

from torchdoctor.core.changes import Change, EditElf, Link, MoveAside
from torchdoctor.core.errors import TorchDoctorError
from torchdoctor.core.filesystem import FileView
from torchdoctor.core.paths import is_inside
from torchdoctor.core.text import command, count, size
from torchdoctor.core.values import frozen
from torchdoctor.elf.file import ElfStore
from torchdoctor.repair.rewrite import Engine, check_edit
from torchdoctor.repair.store import STORE_NAME, history
from torchdoctor.repair.store.batch import Batch, batch
from torchdoctor.repair.store.caveats import merged
from torchdoctor.repair.store.journal import Entry, Journals
from torchdoctor.repair.store.layout import Store, stores_above
from torchdoctor.repair.store.packages import packages_around
from torchdoctor.repair.store.session import Session, session
from torchdoctor.repair.store.staging import FileProgress, Rewrite, Staging


@frozen
class Applied:
    caveats: tuple[str, ...] = ()
    backup_bytes: int = 0  # of this run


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

    def apply(
        self,
        changes: Sequence[Change | Rewrite],
        engine: Engine = "builtin",
        progress: FileProgress | None = None,
    ) -> Applied:
        changes = [change for change in changes if not _is_idle(change)]
        roots = {change.path: self._root_of(change.path) for change in changes}
        # A refusal should not wait for the changes before it to be copied.
        for change in changes[1:]:
            if isinstance(change, EditElf):
                check_edit(os.path.realpath(change.path), change.edit, engine)
        with batch(self._session, self._name) as work:
            known = history.load_around((self._homes[root] for root in roots.values()), roots)
            staging = Staging(work, self._homes, history.methods(known), engine, progress)
            for change in changes:
                staging.add(change, roots[change.path])
            if added := staging.finish():
                work.commit(_journals(work, known, added))
        caveats = (*merged(staging.file_caveats), *dict.fromkeys(work.caveats))
        return Applied(caveats, history.backup_bytes(added))

    def _root_of(self, path: str) -> str:
        holders = [root for root in self._homes if is_inside(os.path.dirname(path), root)]
        holders = holders or [r for r, store in self._homes.items() if is_inside(path, store.home)]
        if not holders or os.path.normpath(path) != path or STORE_NAME in path.split("/"):
            raise TorchDoctorError(
                f"{path} lies outside the install, so it will not be changed",
                "Name its folder on the command line to change it.",
            )
        return max(holders, key=len)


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
    packages = packages_around(root)
    return Store(packages.folder if packages else root)


def _is_idle(change: Change | Rewrite) -> bool:
    if isinstance(change, Link):
        return os.path.islink(change.path) and os.readlink(change.path) == change.target
    if isinstance(change, EditElf):
        elf = ElfStore(FileView()).find(change.path)
        return elf is not None and elf.linkage.after(change.edit) == elf.linkage
    return isinstance(change, MoveAside) and not os.path.lexists(change.path)
