"""The system calls behind the file view, each made once, and the descriptors that they leave open.

An OSError or errno from here is a fact about a path. A call that merely failed raises CannotCheck.
"""

import errno
import os
import stat
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar

from torchdoctor.core import limits
from torchdoctor.core.errors import TorchDoctorError, changed_meanwhile, raise_if_system_failure
from torchdoctor.core.values import frozen

DELETED_FOLDER = "/(a working folder that has been deleted)"  # No relative path is found below it.
# Opening a FIFO would hang, and a device may act, so none of these is opened.
_NOT_REGULAR = {
    stat.S_IFDIR: (errno.EISDIR, "it is a folder"),
    stat.S_IFSOCK: (errno.ENXIO, "it is a socket"),
}
_PIPE_OR_DEVICE = (errno.EINVAL, "it is a pipe or a device")
_LARGE_FILE = 1 << 20
_SPARE_DESCRIPTORS = 32  # These are left for imports, pipes and the caller's own work.

_disks_in_scope: ContextVar["weakref.WeakSet[Disk]"] = ContextVar("disks_in_scope")


@contextmanager
def closing_files() -> Iterator[None]:
    """Closes, at its end, the descriptors of every file view that was made in the block."""
    disks: weakref.WeakSet[Disk] = weakref.WeakSet()
    token = _disks_in_scope.set(disks)
    try:
        yield
    finally:
        _disks_in_scope.reset(token)
        for disk in list(disks):
            disk.close()


@frozen
class Entry:
    """What lstat says of one name, or fstat of an open file."""

    mode: int
    size: int = 0
    device: int = 0
    inode: int = 0
    owner: int = 0
    group: int = 0
    link_target: str | None = None


class Disk:
    """Takes absolute paths whose folders are real, and looks for them below `sysroot`."""

    def __init__(self, sysroot: str | None = None) -> None:
        if sysroot is not None and not os.path.isdir(sysroot):
            raise TorchDoctorError(f"the sysroot {sysroot} is not a folder")
        self.sysroot = os.path.realpath(sysroot).rstrip("/") if sysroot else ""
        self._entries: dict[str, Entry | int] = {}
        self._listings: dict[str, list[str]] = {}
        self._sources: dict[str, dict[str, os.DirEntry[str]]] = {}
        self._entered: set[str] = set()
        self._mount_flags: dict[str, int] = {}
        self._descriptors: dict[str, int] = {}
        self._opened: dict[str, Entry] = {}
        self._descriptor_limit = os.sysconf("SC_OPEN_MAX")
        self._most_open = min(limits.OPEN_FILES, max(1, self._descriptor_limit // 4))
        # A command's views come and go, and each then closes its files at once.
        weakref.finalize(self, _close_all, self._descriptors)
        if (scope := _disks_in_scope.get(None)) is not None:
            scope.add(self)

    def close(self) -> None:
        """Closes every descriptor. A later read opens its file again."""
        _close_all(self._descriptors)

    def release(self, path: str) -> None:
        """Closes one file, so that it does not push out those that are read again and again."""
        if path in self._descriptors:
            os.close(self._descriptors.pop(path))

    def working_folder(self) -> str:
        """Gives the working directory as it is spelled inside the sysroot."""
        try:
            return self.inside(os.getcwd()) or "/"
        except OSError as error:
            raise_if_system_failure(error, "the working directory")
            return DELETED_FOLDER

    def inside(self, path: str) -> str | None:
        """Spells a path of this machine as it is inside the sysroot, if it lies there."""
        try:
            host_path = os.path.abspath(path)
        except OSError:  # The path is relative to a folder that has been deleted.
            return None
        if (host_path + "/").startswith(self.sysroot + "/"):
            return host_path[len(self.sysroot) :] or "/"
        return None

    def entry(self, path: str) -> Entry | int:
        """Gives what has that name, or the errno that says why nothing does."""
        if path not in self._entries:
            self._entries[path] = entry = _lstat(self.sysroot + path)
            if not isinstance(entry, int) and (folder := path.rpartition("/")[0]) in self._sources:
                self._entered.add(folder)
        return self._entries[path]

    def names(self, folder: str) -> list[str]:
        """Lists a folder in no order. One that may not be listed is empty."""
        if folder not in self._listings:
            try:
                with os.scandir(self.sysroot + folder) as listing:
                    listed = list(listing)
            except OSError as error:
                raise_if_system_failure(error)
                listed = []
            self._listings[folder] = [each.name for each in listed]
            self._sources[folder] = {e.name: e for e in listed if e.name.endswith(".py")}
        return self._listings[folder]

    def lists_source(self, folder: str, name: str) -> bool:
        """Tells whether a listing has shown a regular Python file, which spares its `lstat`.

        A job has thousands of them. A folder may be listed and yet not be entered, so one name in
        it has to have been asked about.
        """
        listed = self._sources[folder].get(name) if folder in self._sources else None
        try:
            return bool(
                listed and folder in self._entered and listed.is_file(follow_symlinks=False)
            )
        except OSError:
            return False

    def opened(self, path: str, entry: Entry) -> Entry:
        """Describes the file that `read` reads, which may have replaced that of `entry` since."""
        if path not in self._opened:
            self._open(path, entry)
        return self._opened[path]

    def read(self, path: str, entry: Entry, offset: int, length: int) -> bytes:
        """Reads up to `length` bytes. It never maps the file: one cut short would then kill us."""
        descriptor = self._open(path, entry)
        if size := self._opened[path].size:  # Files in /proc claim to be empty.
            length = min(length, size - offset)
        chunks = []
        try:
            while length > 0 and (chunk := os.pread(descriptor, length, offset)):
                chunks.append(chunk)
                offset += len(chunk)
                length -= len(chunk)
            # Files in /sys claim more than they hold, so only a new size shows a change.
            if size and length > 0 and os.fstat(descriptor).st_size != size:
                raise changed_meanwhile(self.sysroot + path)
        except OSError as error:
            raise_if_system_failure(error, self.sysroot + path)
            raise
        return b"".join(chunks)

    def forbids_execution(self, folder: str) -> bool:
        """Tells whether a folder is mounted noexec. A sysroot's own mount says nothing of that."""
        return not self.sysroot and bool(self._flags(folder) & getattr(os, "ST_NOEXEC", 0))

    def is_writable(self, folder: str) -> bool:
        """Tells whether this user may add a file to a folder."""
        return os.access(self.sysroot + folder, os.W_OK | os.X_OK)

    def has_capabilities(self, path: str) -> bool:
        """Tells whether a program gains capabilities, which makes its loader distrust variables."""
        try:
            return bool(os.getxattr(self.sysroot + path, "security.capability"))
        except (OSError, AttributeError):
            return False

    def honours_setuid(self, folder: str) -> bool:
        """Tells whether a folder's mount lets a program gain rights."""
        return not self._flags(folder) & os.ST_NOSUID

    def _flags(self, folder: str) -> int:
        if folder not in self._mount_flags:
            try:
                self._mount_flags[folder] = os.statvfs(self.sysroot + folder).f_flag
            except OSError:  # Some file systems cannot say, and no flag means no finding.
                self._mount_flags[folder] = 0
        return self._mount_flags[folder]

    def _open(self, path: str, entry: Entry) -> int:
        if path in self._descriptors:
            return self._descriptors[path]
        _require_regular(path, entry)
        if len(self._descriptors) >= self._most_open:
            os.close(self._descriptors.pop(next(iter(self._descriptors))))
        try:
            descriptor, actual = _open_regular(self.sysroot + path)
        except OSError as error:
            raise_if_system_failure(error, self.sysroot + path)
            if path in self._opened:
                raise changed_meanwhile(self.sysroot + path) from error
            raise
        # The kernel gives the lowest free number, so a high one means that few are left.
        if descriptor > self._descriptor_limit - _SPARE_DESCRIPTORS:
            self._most_open = 1
            self.close()
        first = self._opened.setdefault(path, actual)
        if (first.inode, first.size) != (actual.inode, actual.size):
            os.close(descriptor)
            raise changed_meanwhile(self.sysroot + path)
        if actual.size > _LARGE_FILE:  # Read-ahead would fetch the code around each header.
            with suppress(OSError, AttributeError):
                os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_RANDOM)
        self._descriptors[path] = descriptor
        return descriptor


def _open_regular(path: str) -> tuple[int, Entry]:
    descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY)
    try:
        _require_regular(path, entry := _entry(os.fstat(descriptor)))
    except BaseException:
        os.close(descriptor)
        raise
    return descriptor, entry


def _require_regular(path: str, entry: Entry) -> None:
    if not stat.S_ISREG(entry.mode):
        raise OSError(*_NOT_REGULAR.get(stat.S_IFMT(entry.mode), _PIPE_OR_DEVICE), path)


def _lstat(path: str) -> Entry | int:
    try:
        info = os.lstat(path)
        return _entry(info, os.readlink(path) if stat.S_ISLNK(info.st_mode) else None)
    except OSError as error:
        raise_if_system_failure(error)
        return error.errno or errno.ENOENT
    except ValueError:  # No file can have that name.
        return errno.ENOENT


def _entry(info: os.stat_result, target: str | None = None) -> Entry:
    return Entry(
        info.st_mode, info.st_size, info.st_dev, info.st_ino, info.st_uid, info.st_gid, target
    )


def _close_all(descriptors: dict[str, int]) -> None:
    while descriptors:
        os.close(descriptors.popitem()[1])
