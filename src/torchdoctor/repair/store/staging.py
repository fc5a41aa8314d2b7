"""Puts the replacement for one path into a batch, and reads what is there before and after."""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial

from torchdoctor.core.changes import Change, EditElf, Link, MoveAside
from torchdoctor.core.errors import TorchDoctorError
from torchdoctor.repair.rewrite import Engine, write_edited
from torchdoctor.repair.store.batch import Batch
from torchdoctor.repair.store.digests import Method
from torchdoctor.repair.store.files import make_link
from torchdoctor.repair.store.journal import Step
from torchdoctor.repair.store.layout import Store
from torchdoctor.repair.store.metadata import copy_metadata
from torchdoctor.repair.store.state import ABSENT, OTHER, State, state_of

FileProgress = Callable[[str, int, int], None]  # path, bytes done, bytes in all


@dataclass(frozen=True)
class Rewrite:
    """Replace a file with what `write` creates at the path it is given, if it creates anything.

    `write` returns caveats. It may keep scratch files under longer names beside that path.
    """

    path: str
    write: Callable[[str], Sequence[str]]


@dataclass(frozen=True)
class Staged:
    step: Step
    after: dict[Method, State]  # by each method that was asked for


@dataclass(frozen=True)
class Stager:
    work: Batch
    engine: Engine = "builtin"
    progress: FileProgress | None = None

    def stage(
        self, store: Store, change: Change | Rewrite, methods: Sequence[Method]
    ) -> Staged | None:
        """None if nothing would change. The first of `methods` is the journal's."""
        path, new = change.path, self.work.claim(store, change.path)
        reading: dict[Method, Future[State]] = {}
        # The original is read while it is copied, and the copy while it is checked and synced.
        with ThreadPoolExecutor(1 + len(methods)) as pool:

            def read_new() -> None:
                reading.update({m: pool.submit(state_of, new, m) for m in dict.fromkeys(methods)})

            original = pool.submit(state_of, path, methods[0])
            self._write(change, new, read_new)
        states = {method: future.result() for method, future in reading.items()}
        before, after = original.result(), states[methods[0]]
        if before == OTHER:
            raise TorchDoctorError(f"{path} is neither a file nor a symlink, so it is left alone")
        if before == after or (after == ABSENT and not isinstance(change, MoveAside)):
            return None
        if after.kind == "file":
            copy_metadata(path, new)
        return Staged(self.work.add(store, path, before, after), states)

    def _write(self, change: Change | Rewrite, new: str, on_written: Callable[[], None]) -> None:
        if isinstance(change, EditElf):
            source = os.path.realpath(change.path)
            progress = self.progress and partial(self.progress, change.path)
            caveats = write_edited(source, new, change.edit, self.engine, progress, on_written)
            self.work.file_caveats[change.path] = caveats
            return
        if isinstance(change, Link):
            make_link(new, State("link", target=change.target))
        elif isinstance(change, Rewrite):
            self.work.caveats += change.write(new)
        on_written()
