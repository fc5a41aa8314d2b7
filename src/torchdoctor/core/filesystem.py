"""The one view of the file system that every read of a scan goes through.

It asks the kernel about each path once, can be rooted in another folder, and can show planned
changes as if they had been made. It resolves paths itself, a component at a time, as the kernel
does: that is what keeps absolute symlinks inside a sysroot and makes `link/..` come out right.
"""

import codecs
import errno
import os
import stat
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from torchdoctor.core.changes import Change, EditElf, ElfEdit, Link, MoveAside
from torchdoctor.core.disk import Disk, Entry
from torchdoctor.core.names import matches

MAX_SYMLINKS = 40  # Linux's limit for one path
MAX_TEXT_BYTES = 16 << 20


@dataclass(frozen=True)
class File:
    """An existing file or folder, after every symlink has been followed."""

    real_path: str
    entry: Entry
    edit: ElfEdit | None = None

    @property
    def identity(self) -> object:
        # An edit is written to a new inode, so it parts the file from its hard links.
        return self.real_path if self.edit else (self.entry.device, self.entry.inode)

    @property
    def is_folder(self) -> bool:
        return stat.S_ISDIR(self.entry.mode)

    @property
    def is_regular(self) -> bool:
        return stat.S_ISREG(self.entry.mode)


class _Position(NamedTuple):
    """How far the resolution of a path has come."""

    real_path: str
    entry: Entry | int
    links_followed: int = 0
    edit: ElfEdit | None = None


class FileView:
    def __init__(
        self, disk: Disk | None = None, cwd: str | None = None, changes: Iterable[Change] = ()
    ) -> None:
        self.disk = disk or Disk()
        self.cwd = cwd or self.disk.working_folder()
        self.changes = tuple(changes)
        self._edits: dict[str, ElfEdit] = {}
        self._planned: dict[str, Link | MoveAside] = {}
        for change in self.changes:
            if isinstance(change, EditElf):
                earlier = self._edits.get(change.path, ElfEdit())
                self._edits[change.path] = earlier.then(change.edit)
            else:
                self._planned[change.path] = change
        self._resolved: dict[str, File | int] = {}
        self._folders: dict[str, _Position] = {}

    def with_changes(self, changes: Iterable[Change]) -> "FileView":
        return FileView(self.disk, self.cwd, (*self.changes, *changes))

    def absolute(self, path: str) -> str:
        """Drops `.` and doubled slashes, and those `..` that no symlink makes ambiguous."""
        result = "/"
        for part in os.path.join(self.cwd, path).split("/"):
            if part == "..":
                result = os.path.dirname(self.real(result) if self.is_link(result) else result)
            elif part not in ("", "."):
                result = f"{result.rstrip('/')}/{part}"
        return result

    def stat(self, path: str) -> File:
        """Raises OSError with the errno that opening `path` would give."""
        found = self._resolve(path)
        if isinstance(found, int):
            raise OSError(found, os.strerror(found), path)
        return found

    def find(self, path: str) -> File | None:
        found = self._resolve(path)
        return None if isinstance(found, int) else found

    def is_file(self, path: str) -> bool:
        found = self.find(path)
        return found is not None and found.is_regular

    def is_folder(self, path: str) -> bool:
        found = self.find(path)
        return found is not None and found.is_folder

    def is_link(self, path: str) -> bool:
        return self.link_target(path) is not None

    def link_target(self, path: str) -> str | None:
        folder, name = os.path.split(path)
        parent = self.find(folder or ".")
        if parent is None or name in ("", ".", ".."):
            return None
        entry = self._entry(os.path.join(parent.real_path, name))
        return None if isinstance(entry, int) else entry.link_target

    def real(self, path: str) -> str:
        """`path` with symlinks resolved, as far as it exists."""
        if found := self.find(path):
            return found.real_path
        folder, name = os.path.split(os.path.join(self.cwd, path).rstrip("/"))
        return os.path.normpath(os.path.join(self.real(folder), name)) if name else "/"

    def same(self, first: str, second: str) -> bool:
        one, other = self.find(first), self.find(second)
        return one is not None and other is not None and one.identity == other.identity

    def distinct(self, paths: Iterable[str]) -> list[str]:
        """The first spelling of each, in order."""
        firsts: dict[str, str] = {}
        for path in paths:
            firsts.setdefault(self.real(path), path)
        return list(firsts.values())

    def contains(self, folder: str, path: str) -> bool:
        return is_inside(self.real(path), self.real(folder))

    def names(self, folder: str) -> list[str]:
        """The sorted names in a folder; none if it cannot be listed."""
        found = self.find(folder)
        if found is None or not found.is_folder:
            return []
        names = set(self.disk.names(found.real_path))
        for path, change in self._planned.items():
            parent, name = os.path.split(path)
            if parent == found.real_path:
                (names.add if isinstance(change, Link) else names.discard)(name)
        return sorted(names)

    def glob(self, folder: str, pattern: str) -> Iterator[str]:
        """Existing paths below `folder`, which is literal, that match a relative pattern."""
        first, _, rest = pattern.partition("/")
        wild = any(character in first for character in "*?[")
        for name in [n for n in self.names(folder) if matches(n, first)] if wild else [first]:
            path = os.path.join(folder, name) if name not in ("", ".") else folder
            if self.find(path):
                yield from self.glob(path, rest) if rest else [path]

    def read(self, path: str, offset: int, length: int) -> bytes:
        found = self.stat(path)
        return self.disk.read(found.real_path, found.entry, offset, length)

    def text(self, path: str) -> str | None:
        """A text file with its BOM removed and its line ends made `\\n`; None if unreadable."""
        try:
            data = self.read(path, 0, MAX_TEXT_BYTES)
        except OSError:
            return None
        return decode_text(data)

    def raw_text(self, path: str) -> str:
        """A file as a C program reads it, with no tidying; empty if unreadable."""
        try:
            return os.fsdecode(self.read(path, 0, MAX_TEXT_BYTES))
        except OSError:
            return ""

    def _entry(self, real_path: str) -> Entry | int:
        planned = self._planned.get(real_path)
        if isinstance(planned, Link):
            return Entry(stat.S_IFLNK | 0o777, link_target=planned.target)
        return errno.ENOENT if planned else self.disk.entry(real_path)

    def _resolve(self, path: str) -> File | int:
        if path not in self._resolved:
            self._resolved[path] = self._walk(path)
        return self._resolved[path]

    def _walk(self, path: str) -> File | int:
        if not path or "\0" in path:
            return errno.ENOENT
        folder, _, name = os.path.join(self.cwd, path).rpartition("/")
        if folder not in self._folders:
            self._folders[folder] = self._follow(_Position("/", self.disk.entry("/")), folder)
        real_path, entry, _, edit = self._follow(self._folders[folder], name)
        return entry if isinstance(entry, int) else File(real_path, entry, edit)

    def _follow(self, start: _Position, relative: str) -> _Position:
        current, entry, links_followed, edit = start
        pending = relative.split("/")[::-1]
        while pending and not isinstance(entry, int):
            name = pending.pop()
            if not stat.S_ISDIR(entry.mode):
                return _Position(current, errno.ENOTDIR)
            if name in ("", "."):
                continue
            parent = current
            current = os.path.dirname(parent) if name == ".." else f"{parent.rstrip('/')}/{name}"
            entry = self._entry(current)
            edit = edit or self._edits.get(current)  # a link's edit is made to a copy of its target
            if not isinstance(entry, int) and entry.link_target is not None:
                links_followed += 1
                if links_followed > MAX_SYMLINKS:
                    return _Position(current, errno.ELOOP)
                pending += entry.link_target.split("/")[::-1]
                current = "/" if entry.link_target.startswith("/") else parent
                entry = self._entry(current)
        return _Position(current, entry, links_followed, edit)


def is_inside(path: str, folder: str) -> bool:
    return path == folder or path.startswith(folder.rstrip("/") + "/")


def ancestors(path: str) -> Iterator[str]:
    """An absolute path, then each folder above it."""
    yield path
    while (parent := os.path.dirname(path)) != path:
        yield (path := parent)


def decode_text(data: bytes) -> str:
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        text = data.decode("utf-16", "replace")
    else:
        text = data.decode("utf-8-sig", "surrogateescape")
    return text.replace("\r\n", "\n").replace("\r", "\n")
