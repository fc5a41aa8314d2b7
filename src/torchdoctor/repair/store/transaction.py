"""Writes a plan's changes, all or nothing, and records how to take them back."""

import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cache, partial

from torchdoctor.core.changes import Change, EditElf, Link, MoveAside
from torchdoctor.core.errors import TorchDoctorError
from torchdoctor.core.filesystem import FileView, is_inside
from torchdoctor.core.text import command, count, size
from torchdoctor.elf.file import ElfStore
from torchdoctor.repair.rewrite import Engine, check_edit, write_edited
from torchdoctor.repair.store import STORE_NAME, history, record
from torchdoctor.repair.store.batch import Batch, batch
from torchdoctor.repair.store.caveats import merged
from torchdoctor.repair.store.files import make_link, write_new
from torchdoctor.repair.store.journal import Entry
from torchdoctor.repair.store.layout import Store, is_reachable, stores_above
from torchdoctor.repair.store.metadata import copy_metadata
from torchdoctor.repair.store.session import Session, session
from torchdoctor.repair.store.state import ABSENT, OTHER, State, release_stamp, state_of

FileProgress = Callable[[str, int, int], None]  # path, bytes done, bytes in all


@dataclass(frozen=True)
class Rewrite:
    """Replace a file with what `write` creates at the path it is given, if it creates anything.

    `write` returns caveats. It may keep scratch files under longer names beside that path.
    """

    path: str
    write: Callable[[str], Sequence[str]]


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
def transaction(roots: Sequence[str], name: str = "fix") -> Iterator["Transaction"]:
    """Waits for other runs in `roots`, and settles any that was interrupted."""
    homes = {root: _store_for(root) for root in map(os.path.realpath, roots)}
    with session(homes.values()) as held:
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
        roots = [self._root_of(change.path) for change in changes]
        for change in changes:  # a refusal should not wait for gigabytes to be copied
            if isinstance(change, EditElf):
                check_edit(os.path.realpath(change.path), change.edit, engine)
        added: list[Entry] = []
        with batch(self._session, self._name) as work:
            for change, root in zip(changes, roots, strict=True):
                added += self._stage(work, change, root, engine, progress)
            added = self._with_records(work, added)
            if added:
                work.commit(self._journals(work, added))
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
        work: Batch,
        change: Change | Rewrite,
        root: str,
        engine: Engine = "builtin",
        progress: FileProgress | None = None,
    ) -> list[Entry]:
        store, path = self._homes[root], change.path
        staged = work.claim(store, path)
        with ThreadPoolExecutor(1) as pool:  # hashing the original takes as long as copying it
            original = pool.submit(state_of, path)
            if isinstance(change, Link):
                make_link(staged, State("link", target=change.target))
            elif isinstance(change, EditElf):
                source, report = os.path.realpath(path), progress and partial(progress, path)
                work.file_caveats[path] = write_edited(source, staged, change.edit, engine, report)
            elif isinstance(change, Rewrite):
                work.caveats += change.write(staged)
            after = state_of(staged)
            before = original.result()
        if before == OTHER:
            raise TorchDoctorError(f"{path} is neither a file nor a symlink, so it is left alone")
        if before == after or (after == ABSENT and not isinstance(change, MoveAside)):
            return []
        if after.kind == "file":
            copy_metadata(path, staged)
        step = work.add(store, path, before, after)
        return [Entry(store, step, work.run, self._name, root, release_stamp(root))]

    def _with_records(self, work: Batch, entries: list[Entry]) -> list[Entry]:
        """Stages the RECORD of each wheel that `entries` touch, and ties them to it."""
        wheels: dict[str | None, list[Entry]] = {}
        for entry in entries:
            packages = self._packages_around(os.path.dirname(entry.step.path))
            path = packages.record_of(entry.step.path) if packages else None
            if path and not (is_reachable(path) and is_inside(path, entry.store.home)):
                work.caveats.append(f"{path} lies outside the install, so it is now out of date.")
                path = None
            wheels.setdefault(path, []).append(replace(entry, record=path))
        for path, own in wheels.items():
            if path:
                rewrite = Rewrite(path, partial(_write_record, path, tuple(own)))
                own.extend(replace(e, record=path) for e in self._stage(work, rewrite, own[0].root))
        return [entry for own in wheels.values() for entry in own]

    def _journals(self, work: Batch, added: list[Entry]) -> dict[Store, list[Entry]]:
        stores = sorted({entry.store for entry in added})
        known = history.load(stores)
        traces = history.trace((e for own in known.values() for e in own), quick=True)
        journals = {store: history.refreshed(known[store], traces) for store in stores}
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


def _write_record(path: str, entries: Sequence[Entry], destination: str) -> tuple[str, ...]:
    packages = os.path.dirname(os.path.dirname(path))
    states = {os.path.relpath(entry.step.path, packages): entry.step.after for entry in entries}
    old = record.read(path)
    if (new := record.updated(old, states)) != old:
        write_new(destination, new)
    return ()
