"""The one view of the file system that every read of a scan goes through.

It asks the kernel about each path once, can be rooted in another folder, and can show planned
changes as if they had been made.
"""

import os
import re
import stat
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar, cast

from torchdoctor.core import limits
from torchdoctor.core.changes import Change
from torchdoctor.core.names import matches_any
from torchdoctor.core.paths import is_inside
from torchdoctor.core.text import decode_text, in_locale
from torchdoctor.fs.disk import Disk, Entry
from torchdoctor.fs.resolver import File, Resolver

_WILDCARD = re.compile(r"[*?[]")
_REGULAR = Entry(stat.S_IFREG)
_T = TypeVar("_T")


class FileView:
    """Answers questions about paths. A relative path starts at `cwd`."""

    def __init__(
        self, disk: Disk | None = None, cwd: str | None = None, changes: Iterable[Change] = ()
    ) -> None:
        self.disk = disk or Disk()
        self.cwd = cwd or self.disk.working_folder()
        self.changes = tuple(changes)
        self._resolver = Resolver(self.disk, self.cwd, self.changes)
        self._texts: dict[tuple[str, int], str] = {}
        self._text_room = limits.KEPT_TEXT
        self._readers: dict[tuple[object, str], object] = {}

    def with_changes(self, changes: Iterable[Change]) -> "FileView":
        """Gives a view that shows more changes as made, and shares what has been read."""
        return FileView(self.disk, self.cwd, (*self.changes, *changes))

    def shared(self, reader: "Callable[[FileView, str], _T]", path: str) -> _T:
        """Gives the one reader of a path for this view, so that nobody parses it a second time."""
        if (reader, path) not in self._readers:
            self._readers[reader, path] = reader(self, path)
        return cast(_T, self._readers[reader, path])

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
        found = self._resolver.resolve(path)
        if isinstance(found, int):
            raise OSError(found, os.strerror(found), path)
        return found

    def find(self, path: str) -> File | None:
        """Gives the file that a path leads to, or None."""
        found = self._resolver.resolve(path)
        return None if isinstance(found, int) else found

    def exists(self, path: str) -> bool:
        """Tells whether a path leads to anything."""
        return self.find(path) is not None

    def is_file(self, path: str) -> bool:
        """Tells whether a path leads to a regular file."""
        found = self._listed_source(path) or self.find(path)
        return found is not None and found.is_regular

    def is_executable(self, path: str) -> bool:
        """Tells whether a path leads to a regular file that somebody may run."""
        found = self.find(path)
        return found is not None and found.is_regular and bool(found.entry.mode & 0o111)

    def is_folder(self, path: str) -> bool:
        """Tells whether a path leads to a folder."""
        found = self.find(path)
        return found is not None and found.is_folder

    def has_name(self, path: str) -> bool:
        """Tells whether anything has that name, even a symlink that leads nowhere."""
        return self.find(path) is not None or self.is_link(path)

    def is_link(self, path: str) -> bool:
        """Tells whether a path's last name is itself a symlink."""
        return self.link_target(path) is not None

    def link_target(self, path: str) -> str | None:
        """Gives what a symlink holds, or None for anything else."""
        folder, name = os.path.split(path)
        parent = self.find(folder or ".")
        if parent is None or name in ("", ".", ".."):
            return None
        entry = self._resolver.entry(os.path.join(parent.real_path, name))
        return None if isinstance(entry, int) else entry.link_target

    def link_end(self, path: str) -> str:
        """Follows a chain of symlinks to its end, whether or not anything is there."""
        for _ in range(8):
            if (target := self.link_target(path)) is None:
                break
            path = self.absolute(os.path.join(os.path.dirname(path), target))
        return path

    def real(self, path: str) -> str:
        """Resolves the symlinks in a path, as far as it exists."""
        if found := self.find(path):
            return found.real_path
        return self._resolver.nearest_real(path)

    def same(self, first: str, second: str) -> bool:
        """Tells whether two paths lead to one file."""
        one, other = self.find(first), self.find(second)
        return one is not None and other is not None and one.identity == other.identity

    def distinct(self, paths: Iterable[str]) -> list[str]:
        """Keeps the first spelling of each real path, in order."""
        firsts: dict[str, str] = {}
        for path in paths:
            firsts.setdefault(self.real(path), path)
        return list(firsts.values())

    def contains(self, folder: str, path: str) -> bool:
        """Tells whether a path really lies in a folder, whatever links lead there."""
        return is_inside(self.real(path), self.real(folder))

    def names(self, folder: str) -> tuple[str, ...]:
        """Lists a folder in sorted order. One that cannot be listed is empty."""
        found = self.find(folder)
        if found is None or not found.is_folder:
            return ()
        return self._resolver.names(found.real_path)

    def absent_from(self, folder: str, names: set[str]) -> set[str]:
        """Picks the names that a folder does not list, in one request if there are none."""
        if not self.disk.sysroot and names.issubset(self.disk.names(folder)):
            return set()
        return names.difference(self.names(folder))

    def names_starting(self, folder: str, prefix: str) -> tuple[str, ...]:
        """Finds names by bisection, since a folder may be asked once for each file in it."""
        names = self.names(folder)
        start = bisect_left(names, prefix)
        return names[start : bisect_right(names, prefix, start, key=lambda n: n[: len(prefix)])]

    def glob(self, folder: str, pattern: str) -> Iterator[str]:
        """Yields the paths that match a relative pattern. `folder` is taken literally."""
        parts = pattern.removesuffix("/").split("/")
        pending = [(path, 1) for path in self._matching(folder, parts[0])]
        for _ in range(limits.GLOB_STEPS):  # Symlinks can lead a pattern round and round.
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
        """Reads bytes of a regular file, and raises OSError if there is none to read."""
        found = self.stat(path)
        return self.disk.read(found.real_path, found.entry, offset, length)

    def read_once(self, path: str, limit: int) -> bytes:
        """Reads the start of a file that will not be read again, and keeps no descriptor for it."""
        found = self._listed_source(path) or self.stat(path)
        try:
            return self.disk.read(found.real_path, found.entry, 0, limit)
        finally:
            self.disk.release(found.real_path)

    def text(self, path: str, limit: int = limits.TEXT_BYTES) -> str | None:
        """Reads the start of a text file, with no BOM and plain line ends, or gives None."""
        if (found := self.find(path)) is None:
            return None
        key = found.real_path, limit
        if key not in self._texts:
            try:
                text = in_locale(decode_text(self.read_once(path, limit)))
            except OSError:
                return None
            if len(text) > self._text_room:
                return text
            self._texts[key], self._text_room = text, self._text_room - len(text)
        return self._texts[key]

    def raw_text(self, path: str, limit: int = limits.TEXT_BYTES) -> str:
        """Reads a file as a C program does, with no tidying. It is empty if unreadable."""
        try:
            return os.fsdecode(self.read(path, 0, limit))
        except OSError:
            return ""

    def kept_raw_text(self, path: str, limit: int) -> str:
        """Reads a long file as `raw_text` does, and only once if there is room to keep it."""
        key = path, -limit
        if (text := self._texts.get(key)) is None:
            text = self.raw_text(path, limit)
            if len(text) <= self._text_room:
                self._texts[key], self._text_room = text, self._text_room - len(text)
        return text

    def _listed_source(self, path: str) -> File | None:
        """Gives a Python file that its folder's listing vouches for, with no size or identity."""
        folder, _, name = path.rpartition("/")
        parent = self.find(folder) if name.endswith(".py") and not self.changes else None
        if parent and self.disk.lists_source(parent.real_path, name):
            return File(f"{parent.real_path}/{name}", _REGULAR)
        return None

    def _matching(self, folder: str, part: str) -> list[str]:
        """Lists the matches in reverse order, since the caller takes them from a stack."""
        if wildcard := _WILDCARD.search(part):
            names = self.names_starting(folder, part[: wildcard.start()])
            return [
                os.path.join(folder, name) for name in reversed(names) if matches_any(name, [part])
            ]
        return [folder if part in ("", ".") else os.path.join(folder, part)]
