"""When two spellings of a search-path entry mean one folder."""

import os
import re
from collections.abc import Collection, Sequence

from torchdoctor.core.changes import entry_key
from torchdoctor.core.filesystem import FileView

_ORIGIN = re.compile(r"\$(ORIGIN|\{ORIGIN\})(/|$)")


def is_origin_relative(entry: str) -> bool:
    return _ORIGIN.match(entry) is not None


def expanded(entry: str, origin: str) -> str:
    return entry.replace("${ORIGIN}", origin).replace("$ORIGIN", origin)


def without_entries(entries: Sequence[str], origin: str, gone: Collection[str]) -> tuple[str, ...]:
    """Drops `gone` in every spelling. The loader reports only the first, and would use the next."""

    def folder_of(entry: str) -> str:
        return entry_key(expanded(entry, origin)) or "."

    folders = set(map(folder_of, gone))
    return tuple(entry for entry in entries if folder_of(entry) not in folders)


def entries_meaning(view: FileView, entries: Sequence[str], origin: str, folder: str) -> list[str]:
    """The entries that a folder on the command line stands for."""
    same_text = [entry for entry in entries if entry_key(entry) == entry_key(folder)]
    # To remove the entry "." is not to remove $ORIGIN, even from inside that folder.
    if not folder or is_origin_relative(folder) or (same_text and not os.path.isabs(folder)):
        return same_text
    wanted = view.absolute(folder)
    places = {entry: expanded(entry, origin) for entry in entries}
    return [
        e for e, place in places.items() if os.path.isabs(place) and view.absolute(place) == wanted
    ]
