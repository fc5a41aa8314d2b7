"""Answers for a folder from its listing, once several libraries have been missed in it.

With forty modules on LD_LIBRARY_PATH, the loader asks a file server for thousands of files that
are not there.
"""

from torchdoctor.core import limits
from torchdoctor.core.filesystem import FileView

_MISSES_BEFORE_LISTING = 3
_LARGEST_FOLDER = 1 << 17  # its own size in bytes: some thousands of names
_LONGEST_PATH = 900  # well short of where a path fails for its length instead


class Listings:
    def __init__(self, view: FileView) -> None:
        self._view = view
        self._misses: dict[str, int] = {}
        self._names: dict[str, set[str]] = {}  # in lower case, which some file systems ignore

    def rules_out(self, folder: str, name: str) -> bool:
        names = self._names.get(folder)
        is_ordinary = ".so" in name and name.isascii() and len(name) <= limits.FILE_NAME_BYTES
        return names is not None and is_ordinary and name.lower() not in names

    def note_miss(self, folder: str) -> None:
        self._misses[folder] = self._misses.get(folder, 0) + 1
        if self._misses[folder] == _MISSES_BEFORE_LISTING and len(folder) < _LONGEST_PATH:
            found = self._view.find(folder)
            # A folder that can be entered but not listed seems empty.
            if (
                found
                and found.entry.size <= _LARGEST_FOLDER
                and (names := self._view.names(folder))
            ):
                self._names[folder] = set(map(str.lower, names))
