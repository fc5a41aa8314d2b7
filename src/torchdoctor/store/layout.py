"""Says where a store lies, and names the files and folders inside it.

The functions of `os.path` take a failing disk for a missing file. A run that believed them would
report nothing to undo, or drop a backup that it needs, so the store looks with those here.
"""

import errno
import os
import stat
from dataclasses import dataclass

from torchdoctor.core.errors import TorchDoctorError, raise_if_system_failure
from torchdoctor.core.paths import ancestors
from torchdoctor.store import STORE_NAME


@dataclass(frozen=True, order=True)
class Store:
    """A store holds the journal and the backups for the files below `home`, a real path."""

    home: str

    @property
    def folder(self) -> str:
        """The store's own folder lies directly in `home`."""
        return os.path.join(self.home, STORE_NAME)

    @property
    def journal(self) -> str:
        """The journal file lists the changes of finished runs."""
        return f"{self.folder}/journal.json"

    @property
    def lock(self) -> str:
        """The lock file is where a run takes its POSIX record lock."""
        return f"{self.folder}/lock"

    @property
    def lease(self) -> str:
        """The lease folder stands in for the lock file where record locks do not work."""
        return f"{self.folder}/lease"

    @property
    def pending(self) -> str:
        """The pending folder exists only while a run is under way, or after one was killed."""
        return f"{self.folder}/pending"

    def backups(self, run: str) -> str:
        """Names the folder that holds the originals which a finished run replaced."""
        return f"{self.folder}/run-{run}"

    def relative(self, path: str) -> str:
        """Spells a path as it is stored: relative to `home`, so that an install can move."""
        return os.path.relpath(path, self.home)

    def absolute(self, path: str) -> str:
        """Turns a stored path back into a full one, without resolving symlinks."""
        return os.path.normpath(os.path.join(self.home, path))

    def exists(self) -> bool:
        """Tells whether the store's folder is there and can be trusted."""
        info = look_at(self.folder)
        return info is not None and self.is_sound(info)

    def is_sound(self, info: os.stat_result) -> bool:
        """Tells from `lstat` of the store's folder whether the store can be trusted.

        A symlink cannot be, and nor can a store that a stranger planted in a folder like /tmp.
        """
        home = os.stat(self.home)
        trusted = not home.st_mode & stat.S_ISVTX or info.st_uid in (0, os.geteuid(), home.st_uid)
        return trusted and stat.S_ISDIR(info.st_mode)

    def is_unfinished(self) -> bool:
        """Tells whether a run has begun to stage changes here, and has not been settled."""
        return has_name(self.pending) and self.exists()

    def is_busy(self) -> bool:
        """Tells whether a run is using the store, or was killed while it did."""
        # Every folder beside a store is asked this, and one that is a dead mount must not stop it.
        return any(map(os.path.lexists, (self.lock, self.lease, self.pending))) and self.exists()

    def is_writable(self) -> bool:
        """Tells whether this user may add and remove files in the store's folder."""
        return os.access(self.folder, os.W_OK | os.X_OK)


def stores_above(folder: str) -> list[Store]:
    """Lists the stores that exist in a folder and in each of its ancestors."""
    return [store for store in map(Store, ancestors(folder)) if store.exists()]


def look_at(path: str, *, through_links: bool = False) -> os.stat_result | None:
    """Calls `lstat` or `stat`, and gives None if there is nothing that this user may see."""
    try:
        return os.stat(path) if through_links else os.lstat(path)
    except OSError as error:
        raise_if_system_failure(error)
        return None


def has_name(path: str) -> bool:
    """Tells whether anything is at a path, even a symlink that leads nowhere."""
    return look_at(path) is not None


def is_folder(path: str, *, through_links: bool = False) -> bool:
    """Tells whether a path is a folder. A symlink to one counts only with `through_links`."""
    info = look_at(path, through_links=through_links)
    return info is not None and stat.S_ISDIR(info.st_mode)


def is_readable_file(path: str) -> bool:
    """Tells whether a path leads to a regular file that this user may read."""
    info = look_at(path, through_links=True)
    return info is not None and stat.S_ISREG(info.st_mode) and os.access(path, os.R_OK)


def listdir(folder: str) -> list[str]:
    """Lists the names in a folder in order, or none if it is gone or closed to this user."""
    try:
        return sorted(os.listdir(folder))
    except OSError as error:
        if error.errno != errno.ESTALE:  # On NFS, this says that another node has removed it.
            raise_if_system_failure(error, folder)
        return []


def real_path(path: str) -> str:
    """Resolves symlinks as `realpath` does, but refuses a loop or a lost working directory."""
    try:
        os.stat(path)
    except OSError as error:
        # In a loop of symlinks realpath would go on, and it recurses before Python 3.13.
        if error.errno == errno.ELOOP:
            raise
    try:
        return os.path.realpath(path)
    except FileNotFoundError:
        raise TorchDoctorError(
            "the working directory no longer exists", f"Give the full path in place of {path}"
        ) from None


def is_reachable(path: str) -> bool:
    """Tells whether the folder of `path` exists, with no symlink on the way to it."""
    return all(map(is_folder, ancestors(os.path.dirname(path))))


def require_plain_folder(folder: str) -> None:
    """Refuses a part of a store that exists but is no real folder, such as a symlink or a FIFO."""
    try:
        mode = os.lstat(folder).st_mode
    except (FileNotFoundError, NotADirectoryError):
        return
    if not stat.S_ISDIR(mode):
        what = "a symlink" if stat.S_ISLNK(mode) else "not a folder"
        raise TorchDoctorError(
            f"{folder} is {what}, so torchdoctor did not make it",
            "Remove it, or put the real folder in its place.",
        )


class PendingRun:
    """Names the files that the run under way keeps in a store's pending folder.

    The run's `plan` is renamed to `done` at the moment when the run counts as made.
    """

    def __init__(self, store: Store) -> None:
        self.folder = store.pending
        self.plan = f"{self.folder}/plan.json"
        self.done = f"{self.folder}/done.json"
        self.journal = f"{self.folder}/journal.json"
        self.backups = f"{self.folder}/old"

    def new(self, number: int) -> str:
        """Names the staged replacement of the step with that number."""
        return f"{self.folder}/{number}.new"

    def old(self, number: int) -> str:
        """Names the backup of the step with that number."""
        return f"{self.backups}/{number}.bak"
