"""Locks every store that a run may touch, and settles what earlier runs left unfinished."""

import errno
import os
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cache, partial

from torchdoctor.core import memory
from torchdoctor.core.errors import TorchDoctorError
from torchdoctor.core.paths import ancestors
from torchdoctor.core.text import printable
from torchdoctor.core.values import frozen
from torchdoctor.repair.store.layout import Store, listdir
from torchdoctor.repair.store.lock import locked
from torchdoctor.repair.store.settle import partners, recover

# Record locks belong to the process, so they would not keep its threads apart.
_THREADS = threading.RLock()

_READ_ONLY = "Run the command as the owner of the files, or on a copy that you can write to."
_FULL = "Free some space or quota, and run the command again."
_HINTS = {
    errno.ENOSPC: _FULL,
    errno.EDQUOT: _FULL,
    errno.EROFS: "The file system is read-only. Run the command on a copy elsewhere.",
    errno.EACCES: _READ_ONLY,
    errno.EPERM: _READ_ONLY,
    errno.EXDEV: "That folder is a mount of its own. Name it by itself on the command line.",
    errno.EBUSY: "That file is a mount of its own. Change it where it is mounted from.",
}


@frozen
class Session:
    stores: tuple[Store, ...]
    recovered: tuple[str, ...]
    checks: tuple[Callable[[], None], ...]

    def confirm(self) -> None:
        """Raises if a lock has been lost."""
        for check in self.checks:
            check()


@contextmanager
def session(stores: Iterable[Store], paths: Iterable[str] = ()) -> Iterator[Session]:
    """`paths` are those that the run expects to change.

    Each run takes its own locks and then looks for other runs', so of two, one sees the other.
    """
    memory.stop_watching()  # a write is never cut short for it
    wanted, folders = set(stores), {os.path.dirname(path) for path in paths}
    announce = cache(_announce)
    with _THREADS:
        while True:
            with ExitStack() as stack:
                ordered, checks = sorted(wanted), []  # one order for all, so none can deadlock
                for store in ordered:
                    with explained(f"cannot write to {store.home}"):
                        checks.append(stack.enter_context(locked(store, partial(announce, store))))
                with explained("an interrupted run could not be finished or rolled back"):
                    if more := _entangled(ordered, folders) - wanted:
                        wanted |= more
                        continue
                    recovered = recover(ordered)
                yield Session(tuple(ordered), tuple(recovered), tuple(checks))
                return


@contextmanager
def explained(what: str, *hints: str) -> Iterator[None]:
    """Turns a failed system call into an error for the user."""
    try:
        yield
    except OSError as error:
        path = error.filename2 or error.filename
        where = f" ({path})" if isinstance(path, str) else ""
        advice = [_HINTS[error.errno]] if error.errno in _HINTS else []
        reason = error.strerror or str(error)
        raise TorchDoctorError(f"{what}: {reason}{where}", *hints, *advice) from error


def _entangled(stores: Sequence[Store], folders: Iterable[str]) -> set[Store]:
    """Stores of runs that reach the same files: from above, from just below, or from `folders`."""
    homes = [store.home for store in stores]
    near = {above for folder in (*homes, *folders) for above in ancestors(folder)}
    near.update(os.path.join(home, name) for home in homes for name in listdir(home))
    busy = (other for other in map(Store, near) if other.is_busy())
    found = {other for other in busy if other.is_writable() and not os.path.islink(other.home)}
    return found.union(*map(partners, stores))


def _announce(store: Store) -> None:
    message = f"Waiting for another torchdoctor to finish in {store.home} ..."
    print(printable(message), file=sys.stderr, flush=True)
