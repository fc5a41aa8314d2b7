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

from torchdoctor.core import limits
from torchdoctor.core.changes import Change, EditElf, ElfEdit, Link, MoveAside
from torchdoctor.core.disk import Disk, Entry
from torchdoctor.core.names import matches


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
        self._texts: dict[tuple[str, int], str] = {}
        self._text_room = limits.KEPT_TEXT
        self._folders = {"": _Position("/", self.disk.entry("/"))}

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
        position, names = self._folders[""], os.path.join(self.cwd, path).split("/")
        for number, name in enumerate(names):
            further = self._follow(position, name)
            if isinstance(further.entry, int):
                return os.path.normpath(os.path.join(position.real_path, *names[number:]))
            position = further
        return position.real_path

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
        parts = pattern.removesuffix("/").split("/")
        pending = [(path, 1) for path in self._matching(folder, parts[0])]
        for _ in range(limits.GLOB_STEPS):  # symlinks can lead a pattern round and round
            if not pending:
                return
            path, depth = pending.pop()
            if not self.find(path):
                continue
            if depth == len(parts):
                yield path
            else:
                pending += ((below, depth + 1) for below in self._matching(path, parts[depth]))

    def read(self, path: str, offset: int, length: int) -> bytes:
        found = self.stat(path)
        return self.disk.read(found.real_path, found.entry, offset, length)

    def text(self, path: str, limit: int = limits.TEXT_BYTES) -> str | None:
        """The start of a text file, with no BOM and only `\\n` line ends; None if unreadable."""
        if (found := self.find(path)) is None:
            return None
        key = found.real_path, limit
        if key not in self._texts:
            try:
                text = in_locale(decode_text(self.read(path, 0, limit)))
            except OSError:
                return None
            if len(text) > self._text_room:
                return text
            self._texts[key], self._text_room = text, self._text_room - len(text)
        return self._texts[key]

    def raw_text(self, path: str, limit: int = limits.TEXT_BYTES) -> str:
        """A file as a C program reads it, with no tidying; empty if unreadable."""
        try:
            return os.fsdecode(self.read(path, 0, limit))
        except OSError:
            return ""

    def _matching(self, folder: str, part: str) -> list[str]:
        """Last first."""
        if "*" in part or "?" in part or "[" in part:
            return [os.path.join(folder, n) for n in self.names(folder)[::-1] if matches(n, part)]
        return [folder if part in ("", ".") else os.path.join(folder, part)]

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
        if len(path) >= limits.PATH_BYTES:
            return errno.ENAMETOOLONG
        folder, _, name = os.path.join(self.cwd, path).rpartition("/")
        if folder not in self._folders:
            self._folders[folder] = self._reach(folder)
        real_path, entry, _, edit = self._follow(self._folders[folder], name)
        return entry if isinstance(entry, int) else File(real_path, entry, edit)

    def _reach(self, folder: str) -> _Position:
        """From the nearest folder above it that is known. Real ones on the way become known."""
        names = []
        while folder not in self._folders:
            folder, _, name = folder.rpartition("/")
            names.append(name)
        position = self._folders[folder]
        while names and not isinstance(position.entry, int):
            position = self._follow(position, names.pop())
            if not (position.links_followed or isinstance(position.entry, int)):
                self._folders.setdefault(position.real_path, position)
        return position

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
                if links_followed > limits.SYMLINKS:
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


def in_locale(text: str) -> str:
    """Text that was read as UTF-8, as Python spells a path of the same bytes in this locale."""
    return text if text.isascii() else os.fsdecode(text.encode("utf-8", "surrogateescape"))
