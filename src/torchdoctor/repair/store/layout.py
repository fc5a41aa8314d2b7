"""Where a store lies, and what is where inside it."""

import errno
import os
import stat
from dataclasses import dataclass

from torchdoctor.core.errors import TorchDoctorError
from torchdoctor.core.paths import ancestors
from torchdoctor.repair.store import STORE_NAME


@dataclass(frozen=True, order=True)
class Store:
    """The journal and backups for files below `home`, which is a real path."""

    home: str

    @property
    def folder(self) -> str:
        return os.path.join(self.home, STORE_NAME)

    @property
    def journal(self) -> str:
        return f"{self.folder}/journal.json"

    @property
    def lock(self) -> str:
        return f"{self.folder}/lock"

    @property
    def lease(self) -> str:
        return f"{self.folder}/lease"

    @property
    def pending(self) -> str:
        return f"{self.folder}/pending"

    def backups(self, run: str) -> str:
        return f"{self.folder}/run-{run}"

    def relative(self, path: str) -> str:
        return os.path.relpath(path, self.home)

    def absolute(self, path: str) -> str:
        return os.path.normpath(os.path.join(self.home, path))

    def exists(self) -> bool:
        try:
            return self.is_sound(os.lstat(self.folder))
        except OSError:
            return False

    def is_sound(self, info: os.stat_result) -> bool:
        """Not a symlink, nor a store that a stranger planted in a folder like /tmp."""
        home = os.stat(self.home)
        trusted = not home.st_mode & stat.S_ISVTX or info.st_uid in (0, os.geteuid(), home.st_uid)
        return trusted and stat.S_ISDIR(info.st_mode)

    def is_unfinished(self) -> bool:
        return os.path.lexists(self.pending) and self.exists()

    def is_busy(self) -> bool:
        """A run is using it, or was killed while it did."""
        return self.exists() and any(map(os.path.lexists, (self.lock, self.lease, self.pending)))

    def is_writable(self) -> bool:
        return os.access(self.folder, os.W_OK | os.X_OK)


def stores_above(folder: str) -> list[Store]:
    return [store for store in map(Store, ancestors(folder)) if store.exists()]


def listdir(folder: str) -> list[str]:
    try:
        return sorted(os.listdir(folder))
    except OSError:
        return []


def real_path(path: str) -> str:
    try:
        os.stat(path)
    except OSError as error:
        if error.errno == errno.ELOOP:  # realpath would go on, and recurse before Python 3.13
            raise
    try:
        return os.path.realpath(path)
    except FileNotFoundError:
        raise TorchDoctorError(
            "the working directory no longer exists", f"Give the full path in place of {path}"
        ) from None


def is_reachable(path: str) -> bool:
    """Whether the folder of `path` exists, with no symlink on the way to it."""
    folder = os.path.dirname(path)
    return os.path.isdir(folder) and os.path.realpath(folder) == folder


def require_plain_folder(folder: str) -> None:
    """A part of a store that is there must be a real folder: not a way out, nor a FIFO."""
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
