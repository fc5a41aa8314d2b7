"""Writes a plan's changes, all or nothing, and records how to take them back."""

import os
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import cache, cached_property, partial

from torchdoctor.core.changes import Change, EditElf, Link, MoveAside
from torchdoctor.core.errors import TorchDoctorError
from torchdoctor.core.paths import is_inside
from torchdoctor.core.text import command, count, size
from torchdoctor.core.values import frozen
from torchdoctor.elf.file import ElfStore
from torchdoctor.fs.view import FileView
from torchdoctor.store import STORE_NAME, conda, history
from torchdoctor.store.batch import Batch, batch
from torchdoctor.store.files import copy_metadata, make_link, write_new
from torchdoctor.store.journal import JournalEntry, Journals
from torchdoctor.store.layout import Store, has_name, is_reachable, stores_above
from torchdoctor.store.lock import HeldLocks, lock_stores
from torchdoctor.store.rewrite import Engine, check_edit, merge_caveats, write_edited
from torchdoctor.store.state import (
    ABSENT,
    OTHER,
    Crc32s,
    DigestMethod,
    PathState,
    Sha256,
    new_digest,
    open_descriptor,
    release_stamp,
    state_with_digest,
)
from torchdoctor.store.wheels import read_record, updated_record, wheel_folder_of

# One file has a state for each method that is needed.
_StatesByMethod = dict[DigestMethod, PathState]

# The arguments are a path, its bytes done and its bytes in all.
FileProgress = Callable[[str, int, int], None]


@frozen
class ReplaceFile:
    """This change replaces a file with what `write` creates at the path that it is given.

    If `write` creates nothing, the file stays. It returns caveats, and may keep scratch files under
    longer names beside that path.
    """

    path: str
    write: Callable[[str], Sequence[str]]


@frozen
class AppliedChanges:
    """A transaction ends with caveats for the user, and the size of this run's backups."""

    caveats: tuple[str, ...] = ()
    backup_bytes: int = 0


def has_interrupted_run(root: str) -> bool:
    """Tells whether a run on `root` was left unfinished, or is writing at this moment."""
    # A run on an install's libraries keeps its store in their folder.
    below = Store(os.path.join(root, "lib"))
    return any(store.is_unfinished() for store in (below, *stores_above(root)))


@contextmanager
def transaction(
    roots: Sequence[str], name: str = "fix", paths: Iterable[str] = ()
) -> Iterator["Transaction"]:
    """Waits for other runs in `roots` or around `paths`, and settles any that was interrupted."""
    paths, real_roots = list(paths), list(map(os.path.realpath, roots))
    prefixes = set(conda.listed_folders([*real_roots, *map(os.path.dirname, paths)]).values())
    homes = {root: _store_for(root, prefixes) for root in real_roots}
    with lock_stores(homes.values(), paths) as held:
        yield Transaction(held, homes, name)


class Transaction:
    """A transaction holds the locks for some roots, and may change only files below them."""

    def __init__(self, held: HeldLocks, homes: dict[str, Store], name: str) -> None:
        self.recovered = held.recovered
        self._locks = held
        self._homes = homes
        self._name = name

    def apply(
        self,
        changes: Sequence[Change | ReplaceFile],
        engine: Engine = "builtin",
        progress: FileProgress | None = None,
    ) -> AppliedChanges:
        """Makes all of the changes or none, passing over those that are in effect already."""
        changes = [change for change in changes if not _is_idle(change)]
        roots = {change.path: self._root_of(change.path) for change in changes}
        # A refusal should not wait for the changes before it to be copied.
        for change in changes[1:]:
            if isinstance(change, EditElf):
                check_edit(os.path.realpath(change.path), change.edit, engine)
        with batch(self._locks, self._name) as work:
            known = history.load_journals_for((self._homes[root] for root in roots.values()), roots)
            methods = history.digest_methods(known)
            by_conda = conda.listed_folders(map(os.path.dirname, roots))
            staging = _Staging(work, self._homes, methods, by_conda, engine, progress)
            for change in changes:
                staging.add(change, roots[change.path])
            if added := staging.finish():
                work.commit(_journals(work, known, added))
        caveats = (*merge_caveats(staging.file_caveats), *dict.fromkeys(work.caveats))
        return AppliedChanges(caveats, history.backup_bytes(added))

    def _root_of(self, path: str) -> str:
        holders = [root for root in self._homes if is_inside(os.path.dirname(path), root)]
        holders = holders or [r for r, store in self._homes.items() if is_inside(path, store.home)]
        if not holders or os.path.normpath(path) != path or STORE_NAME in path.split("/"):
            raise TorchDoctorError(
                f"{path} lies outside the install, so it will not be changed",
                "Name its folder on the command line to change it.",
            )
        return max(holders, key=len)


def _journals(work: Batch, known: Journals, added: Sequence[JournalEntry]) -> Journals:
    """Brings the journal of each store that gets entries up to date, and adds those entries."""
    earlier = {store: known[store] for store in sorted({entry.store for entry in added})}
    paths = {entry.step.path for entries in earlier.values() for entry in entries}
    related = [entry for own in known.values() for entry in own if entry.step.path in paths]
    histories = history.path_histories(related, quick=True, moved=history.moved_paths(related))
    journals = {
        store: history.refreshed_journal(entries, histories) for store, entries in earlier.items()
    }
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


def _store_for(root: str, conda_prefixes: Collection[str]) -> Store:
    # A store reaches only what lies below it, and conda's listings have to change with its files.
    prefix = conda.prefix_of(root) if conda_prefixes else None
    is_conda = prefix is not None and prefix in conda_prefixes and conda.is_writable(prefix)
    if prefix and is_conda and os.stat(prefix).st_dev == os.stat(root).st_dev:
        return Store(prefix)
    # Inside a package, a store would outlive `pip uninstall` and import as an empty namespace.
    packages = wheel_folder_of(root)
    return Store(packages.folder if packages else root)


def _is_idle(change: Change | ReplaceFile) -> bool:
    if isinstance(change, Link):
        return os.path.islink(change.path) and os.readlink(change.path) == change.target
    if isinstance(change, EditElf):
        elf = ElfStore(FileView()).find(change.path)
        return elf is not None and elf.linkage.after(change.edit) == elf.linkage
    return isinstance(change, MoveAside) and not has_name(change.path)


class _DigestThread:
    """Digests a file and its replacement on a second thread, while the replacement is written.

    It reads `old` by `method`, and `new` by each of `methods`. The thread ends with `stack`.

    SHA-256 is the slowest part of an edit and cannot be shared out, so the thread puts it first.
    The old file's CRCs fill its pauses, and the caller does those that are left. On two cores, a
    third busy thread would only hold the SHA-256 up.
    """

    def __init__(
        self,
        stack: ExitStack,
        old: str,
        method: DigestMethod,
        new: str,
        methods: Collection[DigestMethod],
    ) -> None:
        self._old, self._old_digest = old, new_digest(method)
        self._new, self._methods = new, methods
        # The files are entered first, so that they are closed after the thread has ended.
        self._files = stack.enter_context(ExitStack())
        self._thread = ThreadPoolExecutor(1)
        stack.callback(self._thread.shutdown, cancel_futures=True)
        self._hash = Sha256()
        # Only the last hashing job is kept, since it makes up for any that failed.
        self._hashing: Future[str] | None = None
        self._written: Sequence[range] | None = None
        if isinstance(self._old_digest, Crc32s) and os.path.isfile(old) and not os.path.islink(old):
            descriptor = self._files.enter_context(open_descriptor(old))
            self._in_pauses(self._old_digest.block_by_block(descriptor))

    def reached(self, length: int) -> None:
        """Lets the thread hash the first `length` bytes of the new file, which are final."""
        if "sha256" in self._methods:
            self._hashing = self._thread.submit(self._hash.up_to, self._new_descriptor, length)

    def written(self, spans: Sequence[range]) -> None:
        """Notes that outside `spans`, the verifier holds the new file equal to the old."""
        self._written = spans

    def states(self) -> tuple[PathState, _StatesByMethod]:
        """Returns the states of the old file and of the new one, which must be complete."""
        before, after = state_with_digest(self._old, self._old_digest), _StatesByMethod()
        if "crc32s" in self._methods:
            after["crc32s"] = state_with_digest(self._new, self._known_sums())
        if self._hashing:
            self._hashing.result()
        if "sha256" in self._methods:
            after["sha256"] = state_with_digest(self._new, self._hash)
        return before, after

    @cached_property
    def _new_descriptor(self) -> int:
        return self._files.enter_context(open_descriptor(self._new))

    def _in_pauses(self, steps: Iterator[int]) -> None:
        """Runs `steps` on the thread one at a time, so that other jobs can come between them.

        If a step fails, `states` does its work again and meets the error.
        """

        def step() -> None:
            if next(steps, None) is not None:
                self._in_pauses(steps)

        self._thread.submit(step)

    def _known_sums(self) -> Crc32s:
        if self._written is not None and isinstance(self._old_digest, Crc32s):
            return self._old_digest.for_copy(self._written)
        return Crc32s()


class _Staging:
    """Puts each change's replacement into a batch, and notes what is there before and after.

    `homes` has the store of each root. `method_of` says how the journal digests a path.
    `by_conda` has the environment of each folder in which conda has put files.
    """

    def __init__(
        self,
        work: Batch,
        homes: Mapping[str, Store],
        method_of: Callable[[str], DigestMethod],
        by_conda: Mapping[str, str],
        engine: Engine,
        progress: FileProgress | None,
    ) -> None:
        self.file_caveats: dict[str, Sequence[str]] = {}
        self._work = work
        self._homes = homes
        self._method_of = method_of
        self._by_conda = by_conda
        self._engine = engine
        self._progress = progress
        self._entries: list[JournalEntry] = []
        self._states: dict[str, PathState] = {}  # These are the new states that installers need.
        self._stamp_of = cache(release_stamp)
        self._wheel_folder_of = cache(wheel_folder_of)

    def add(self, change: Change | ReplaceFile, root: str) -> None:
        """Stages one change."""
        self._stage(change, root, self._record_of(change.path, self._homes[root]))

    def finish(self) -> list[JournalEntry]:
        """Stages what installers have recorded of the changed files, and returns all the changes.

        The RECORD files come first, since conda lists them too.
        """
        by_record: dict[str, list[JournalEntry]] = {}
        for entry in self._entries:
            if entry.record:
                by_record.setdefault(entry.record, []).append(entry)
        for path, own in by_record.items():
            states = {entry.step.path: self._states[entry.step.path] for entry in own}
            self._stage(ReplaceFile(path, partial(_write_record, path, states)), own[-1].root, path)
        folders = {os.path.dirname(entry.step.path): entry.root for entry in self._entries}
        roots = {self._by_conda[f]: root for f, root in folders.items() if f in self._by_conda}
        for prefix, root in roots.items():
            self._update_listings(prefix, root)
        return self._entries

    def _update_listings(self, prefix: str, root: str) -> None:
        listings = conda.updated_listings(prefix, self._states)
        if is_inside(prefix, self._homes[root].home) and conda.is_writable(prefix):
            for path, data in listings.items():
                self._stage(ReplaceFile(path, partial(_write_bytes, data)), root, None)
        elif listings:
            self._work.caveats.append(
                f"conda's records in {prefix} cannot be updated from here, "
                "so `conda doctor` will report these changes."
            )

    def _record_of(self, path: str, store: Store) -> str | None:
        packages = self._wheel_folder_of(os.path.dirname(path))
        found = packages.record_of(path) if packages else None
        if found and not (is_reachable(found) and is_inside(found, store.home)):
            self._work.caveats.append(f"{found} lies outside the install, so it is not updated.")
            return None
        return found

    def _stage(self, change: Change | ReplaceFile, root: str, listed_in: str | None) -> None:
        """Stages a replacement, unless the path would not change."""
        work, store, path = self._work, self._homes[root], change.path
        new, method = work.claim(store, path), self._method_of(path)
        is_recorded = listed_in is not None or os.path.dirname(path) in self._by_conda
        methods: set[DigestMethod] = {method, "sha256"} if is_recorded else {method}
        with ExitStack() as stack:
            digester = _DigestThread(stack, path, method, new, methods)
            self._write(change, new, digester)
            before, states = digester.states()
        after = states[method]
        if before == OTHER:
            raise TorchDoctorError(f"{path} is neither a file nor a symlink, so it is left alone")
        if before == after or (after == ABSENT and not isinstance(change, MoveAside)):
            return
        if after.kind == "file":
            copy_metadata(path, new)
        step, stamp = work.add(store, path, before, after), self._stamp_of(root)
        self._entries.append(JournalEntry(store, step, work.run, work.name, root, stamp, listed_in))
        if is_recorded:
            self._states[path] = states["sha256"]

    def _write(self, change: Change | ReplaceFile, new: str, digester: _DigestThread) -> None:
        if isinstance(change, EditElf):
            self._write_edited(change, new, digester)
        elif isinstance(change, Link):
            make_link(new, PathState("link", target=change.target))
        elif isinstance(change, ReplaceFile):
            self._work.caveats += change.write(new)

    def _write_edited(self, change: EditElf, new: str, digester: _DigestThread) -> None:
        def advance(done: int, total: int) -> None:
            digester.reached(done)
            if self._progress:
                self._progress(change.path, done, total)

        self.file_caveats[change.path] = write_edited(
            os.path.realpath(change.path), new, change.edit, self._engine, advance, digester.written
        )


def _write_bytes(data: bytes, destination: str) -> tuple[str, ...]:
    write_new(destination, data)
    return ()


def _write_record(path: str, states: Mapping[str, PathState], destination: str) -> tuple[str, ...]:
    packages = os.path.dirname(os.path.dirname(path))
    rows = {os.path.relpath(file, packages): state for file, state in states.items()}
    old = read_record(path)
    if (new := updated_record(old, rows)) != old:
        write_new(destination, new)
    return ()
