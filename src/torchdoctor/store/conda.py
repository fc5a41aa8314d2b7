"""Keeps conda's listings true when files change. There is one in conda-meta for each package.

`conda doctor` holds each file to its `sha256_in_prefix`, through any symlink, and conda removes
just the files that are listed. A row's `sha256` is of the file in the package, and stays.
"""

import json
import os
import re
import stat
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from torchdoctor.core import limits
from torchdoctor.core.paths import ancestors
from torchdoctor.store.layout import is_folder, is_reachable, listdir, look_at
from torchdoctor.store.state import ABSENT, PathState, state_of

_META = "conda-meta"

_NO_PATH = re.compile("[\\0\\ud800-\\udc7f\\udd00-\\udfff]")  # No file's name has one of these.

_Json = dict[str, Any]
States = Mapping[str, PathState]  # The keys are changed paths, and a file's digest is a SHA-256.


def prefix_of(folder: str) -> str | None:
    """Finds the conda environment that a folder lies in."""
    prefixes = (up for up in ancestors(folder) if is_folder(f"{up}/{_META}", through_links=True))
    return next(prefixes, None)


def is_listing(path: str) -> bool:
    """Tells by its name whether a file is one of conda's listings."""
    return path.endswith(".json") and os.path.basename(os.path.dirname(path)) == _META


def is_writable(prefix: str) -> bool:
    """Tells whether this user can keep a store in an environment, and replace its listings."""
    meta = f"{prefix}/{_META}"
    return is_reachable(f"{meta}/") and all(os.access(each, os.W_OK) for each in (prefix, meta))


def listed_folders(folders: Iterable[str]) -> dict[str, str]:
    """Picks the folders below which conda has put files, and gives each one's environment."""
    sought: dict[str, dict[bytes, str]] = {}
    for folder in set(folders):
        if prefix := prefix_of(folder):
            start = f"{folder}/"[len(prefix.rstrip("/")) + 1 :]
            for is_ascii in (True, False):
                spelling = os.fsencode(json.dumps(start, ensure_ascii=is_ascii)[:-1])
                sought.setdefault(prefix, {})[spelling] = folder
    found = {}
    for prefix, spellings in sought.items():
        for _, data in _listings(prefix):
            for spelling in [each for each in spellings if each in data]:
                found[spellings.pop(spelling)] = prefix
            if not spellings:
                break
    return found


def updated_listings(
    prefix: str, states: States, backups: Mapping[str, str] | None = None
) -> dict[str, bytes]:
    """Gives the new bytes of each listing that `states` would make untrue.

    A file that comes back gets its row from the listing's backup, if `backups` names one.
    """
    names = {os.path.relpath(path, prefix): path for path in states}
    new_links = {name: path for name, path in names.items() if states[path].kind == "link"}
    owners: dict[str, _Listing] = {}
    touched = []
    for path, data in _listings(prefix):
        if listing := _Listing.parse(path, data):
            backup = backups.get(path) if backups else None
            if backup and (earlier := _Listing.parse(backup, _read(backup))):
                listing.take_rows(earlier, {n for n in names if states[names[n]] != ABSENT})
            listing.update(prefix, states)
            for name in names.keys() & listing.files:
                new_links.pop(name, None)
            # A new link goes to the package of its target, so that the two are removed together.
            adopted = [
                name
                for name, link in new_links.items()
                if os.path.relpath(_next_hop(link, states[link].target), prefix) in listing.files
            ]
            owners |= dict.fromkeys(adopted, listing)
            if listing.is_changed or adopted:
                touched.append(listing)
    for name in sorted(owners.keys() & new_links.keys()):
        owners[name].add_link(name)
    return {listing.path: listing.encode() for listing in touched if listing.is_changed}


def _listings(prefix: str) -> Iterator[tuple[str, bytes]]:
    for name in listdir(meta := f"{prefix}/{_META}"):
        if is_listing(path := f"{meta}/{name}"):
            yield path, _read(path)


def _read(path: str) -> bytes:
    """Gives no bytes for what cannot be a listing that this user may read."""
    info = look_at(path)
    if not (info and stat.S_ISREG(info.st_mode) and os.access(path, os.R_OK)):
        return b""
    with open(path, "rb") as file:
        return file.read(min(info.st_size, limits.LISTING_BYTES))


class _Listing:
    """A listing names a package's files twice: in `files`, and with their digests in its rows."""

    def __init__(self, path: str, document: _Json, indent: int | None) -> None:
        self.path = path
        self.is_changed = False
        self._document, self._indent = document, indent
        self._names: list[str] = document["files"]
        self._rows: list[_Json] = document.get("paths_data", {}).get("paths", [])
        self.files = set(self._names)

    @classmethod
    def parse(cls, path: str, data: bytes) -> "_Listing | None":
        """Gives None for a damaged listing, of which conda itself can make no use."""
        try:
            document = json.loads(data)
        except (ValueError, RecursionError):
            return None
        match document:
            case {"files": list(names), "paths_data": {"paths": list(rows)}}:
                names = [*names, *(isinstance(row, dict) and row.get("_path") for row in rows)]
            case {"files": list(names)} if "paths_data" not in document:
                pass
            case _:
                return None
        indent = re.match(rb"\{\r?\n( {1,8})", data)
        is_sound = all(isinstance(name, str) and not _NO_PATH.search(name) for name in names)
        return cls(path, document, indent and len(indent[1])) if is_sound else None

    def update(self, prefix: str, states: States) -> None:
        """Rewrites or drops the rows of the changed paths, and of the links that lead to them."""
        top = prefix.rstrip("/")
        gone = {name for name in self.files if states.get(f"{top}/{name}") == ABSENT}
        if gone:
            self._names[:] = [name for name in self._names if name not in gone]
            self._rows[:] = [row for row in self._rows if row["_path"] not in gone]
            self.is_changed = True
        for row in self._rows:
            path = f"{top}/{row['_path']}"
            if path in states or (row.get("path_type") == "softlink" and "sha256_in_prefix" in row):
                changes = _true_values(row, path, states)
                self.is_changed |= not changes.items() <= row.items()
                row.update(changes)

    def take_rows(self, other: "_Listing", names: set[str]) -> None:
        """Lists those of `names` that it lacks as another listing does."""
        lacking = (names & other.files) - self.files
        self._names += sorted(lacking)
        self._rows += (row for row in other._rows if row["_path"] in lacking)
        self.files |= lacking
        self.is_changed |= bool(lacking)

    def add_link(self, name: str) -> None:
        """Lists a new symlink."""
        self._names.append(name)
        self._rows.append({"_path": name, "path_type": "softlink"})
        self.is_changed = True

    def encode(self) -> bytes:
        """Gives the listing's bytes, laid out as they were."""
        text = json.dumps(self._document, indent=self._indent, ensure_ascii=False)
        return text.encode("utf-8", "backslashreplace")


def _true_values(row: _Json, path: str, states: States) -> _Json:
    values: _Json = {}
    own, end = states.get(path), _end_of_links(path, states)
    if own and (own.kind == "link") != (row.get("path_type") == "softlink"):
        values["path_type"] = "softlink" if own.kind == "link" else "hardlink"
    has_digest = "sha256_in_prefix" in row or (own and own.kind == "file")
    content = states.get(end) or (state_of(end) if own and has_digest else ABSENT)
    if has_digest and content.kind == "file":
        values["sha256_in_prefix"] = content.digest
        if "size_in_bytes" in row:
            values["size_in_bytes"] = content.size
    return values


def _end_of_links(path: str, states: States) -> str:
    """Follows symlinks as they will be once `states` hold."""
    for _ in range(limits.SYMLINKS):
        if path in states:
            target = states[path].target
        else:
            info = look_at(path)
            target = os.readlink(path) if info and stat.S_ISLNK(info.st_mode) else ""
        if not target:
            break
        path = _next_hop(path, target)
    return path


def _next_hop(link: str, target: str) -> str:
    folder, name = os.path.split(os.path.join(os.path.dirname(link), target))
    return os.path.join(os.path.realpath(folder), name)
