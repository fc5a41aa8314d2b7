"""Shows a disk with files added and removed, as an installer would leave it. It writes nothing."""

import errno
import os
import stat
from collections.abc import Callable, Collection, Mapping
from typing import NamedTuple

from torchdoctor.core import memory
from torchdoctor.core.errors import TorchDoctorError
from torchdoctor.core.paths import ancestors
from torchdoctor.fs.disk import Disk, Entry

_DEVICE = -1  # No real file is on this device, so no added file is taken for a real one.
_CACHE = "__pycache__"


class AddedFile(NamedTuple):
    """A file that is not on the disk."""

    size: int
    read: Callable[[int, int], bytes]  # It takes an offset and a length.
    is_executable: bool = False


class OverlaidDisk(Disk):
    """Takes real paths, as a disk does. A folder goes with its last file, as under pip."""

    def __init__(
        self, sysroot: str, added: Mapping[str, AddedFile], removed: Collection[str]
    ) -> None:
        super().__init__(sysroot or None)
        self._added = added
        self._removed = removed
        self._inodes: dict[str, int] = {}
        self._new_names: dict[str, set[str]] = {}
        for path in added:
            memory.check()
            for below in ancestors(path):
                folder, name = os.path.split(below)
                if not name or name in self._new_names.setdefault(folder, set()):
                    break
                self._new_names[folder].add(name)
        if clash := next(filter(added.__contains__, self._new_names), None):
            raise TorchDoctorError(f"{clash} would have to be both a file and a folder")
        self._thinned = {
            f for above in set(map(os.path.dirname, removed)) for f in ancestors(above)
        }
        self._emptied: dict[str, bool] = {}

    def entry(self, path: str) -> Entry | int:
        """Gives what would have that name, or the errno that says why nothing would."""
        if file := self._added.get(path):
            return self._new(
                path, stat.S_IFREG | (0o755 if file.is_executable else 0o644), file.size
            )
        entry = errno.ENOENT if self._is_gone(path) else super().entry(path)
        if path in self._new_names and (isinstance(entry, int) or not stat.S_ISDIR(entry.mode)):
            return self._new(path, stat.S_IFDIR | 0o755, 0)
        return entry

    def names(self, folder: str) -> list[str]:
        """Lists a folder in no order."""
        folder = folder.rstrip("/") or "/"
        names = super().names(folder)
        if folder in self._thinned:
            names = [name for name in names if not self._is_gone(os.path.join(folder, name))]
        return list(self._new_names[folder].union(names)) if folder in self._new_names else names

    def lists_source(self, folder: str, name: str) -> bool:
        """A listing of the real folder says nothing of what an installer would leave."""
        return False

    def opened(self, path: str, entry: Entry) -> Entry:
        """Describes the file that `read` reads."""
        return entry if path in self._added else super().opened(path, entry)

    def read(self, path: str, entry: Entry, offset: int, length: int) -> bytes:
        """Reads up to `length` bytes."""
        if file := self._added.get(path):
            return file.read(offset, length)
        return super().read(path, entry, offset, length)

    def is_writable(self, folder: str) -> bool:
        """Goes by the folder in which a new one would be made."""
        return super().is_writable(self._nearest_on_disk(folder))

    def _flags(self, folder: str) -> int:
        return super()._flags(self._nearest_on_disk(folder))

    def _nearest_on_disk(self, folder: str) -> str:
        if folder not in self._new_names:
            return folder
        return next(f for f in ancestors(folder) if not isinstance(Disk.entry(self, f), int))

    def _new(self, path: str, mode: int, size: int) -> Entry:
        inode = self._inodes.setdefault(path, len(self._inodes))
        return Entry(mode, size, _DEVICE, inode, os.getuid(), os.getgid())

    def _is_gone(self, path: str) -> bool:
        if path in self._removed:
            return True
        if path not in self._thinned or path in self._new_names:
            return False
        if path not in self._emptied:
            left = (name for name in Disk.names(self, path) if name != _CACHE)
            self._emptied[path] = all(self._is_gone(os.path.join(path, name)) for name in left)
        return self._emptied[path]
