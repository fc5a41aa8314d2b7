"""A wheel's RECORD: which one lists a file, and its text after the file has changed."""

import base64
import csv
import io
import os
from collections.abc import Mapping
from functools import cached_property
from itertools import islice

from torchdoctor.core.filesystem import ancestors
from torchdoctor.repair.store.layout import listdir
from torchdoctor.repair.store.state import ABSENT, State

_PACKAGE_FOLDERS = ("site-packages", "dist-packages")
_TARGET_DEPTH = 3  # as in nvidia/cudnn/lib


class Packages:
    """A folder that wheels are installed in."""

    def __init__(self, folder: str) -> None:
        self.folder = folder

    @cached_property
    def _records(self) -> dict[str, bytes]:
        paths = [
            os.path.join(self.folder, name, "RECORD")
            for name in listdir(self.folder)
            if name.endswith(".dist-info")
        ]
        return {p: b"\n" + read(p) for p in paths if os.path.isfile(p) and os.access(p, os.R_OK)}

    def holds(self, name: str) -> bool:
        """Whether a wheel has put files in the subfolder."""
        return any(_count(text, f"{name}/") for text in self._records.values())

    def record_of(self, path: str) -> str | None:
        """The RECORD that lists `path`; for a new name, the one that fills its folder."""
        name = os.path.relpath(path, self.folder)
        folder = os.path.dirname(name)
        starts = [f"{name},", name.replace('"', '""') + '",']
        for start in starts + ([f"{folder}/"] if folder else []):
            counts = {record: _count(text, start) for record, text in self._records.items()}
            if any(counts.values()):
                return max(counts, key=counts.__getitem__)
        return None


def packages_around(folder: str) -> Packages | None:
    """The site-packages, or the target of `pip install --target`, that `folder` is in."""
    for above in ancestors(folder):
        if os.path.basename(above) in _PACKAGE_FOLDERS:
            return Packages(above)
    for above in islice(ancestors(folder), _TARGET_DEPTH):
        parent, name = os.path.split(above)
        if name and (packages := Packages(parent)).holds(name):
            return packages
    return Packages(folder) if any(n.endswith(".dist-info") for n in listdir(folder)) else None


def read(path: str) -> bytes:
    with open(path, "rb") as file:
        return file.read()


def updated(record: bytes, changes: Mapping[str, State]) -> bytes:
    """Rewrites, drops or adds the rows for `changes`. Every other byte stays."""
    ending = b"\r\n" if b"\r\n" in record else b"\n"
    lines, seen = [], set()
    for line in record.splitlines(keepends=True):
        name = _name(line)
        if name in changes:
            seen.add(name)
            lines.append(_row(name, changes[name], line[len(line.rstrip(b"\r\n")) :]))
        else:
            lines.append(line)
    # A new link is listed so that uninstalling removes it, and with it the package's folder.
    added = [_row(n, s, ending) for n, s in changes.items() if n not in seen and s.kind == "link"]
    if added and lines and not lines[-1].endswith(b"\n"):
        lines.append(ending)
    return b"".join(lines + added)


def _count(record: bytes, start: str) -> int:
    return sum(record.count(lead + os.fsencode(start)) for lead in (b"\n", b'\n"'))


def _name(line: bytes) -> str:
    try:
        return os.path.normpath(next(csv.reader([os.fsdecode(line).lstrip("\ufeff")]))[0])
    except (csv.Error, IndexError, StopIteration):
        return ""


def _row(name: str, state: State, ending: bytes) -> bytes:
    if state == ABSENT:
        return b""
    digest = base64.urlsafe_b64encode(bytes.fromhex(state.digest)).rstrip(b"=").decode()
    text = io.StringIO()
    csv.writer(text).writerow([name, *([f"sha256={digest}", state.size] if digest else ["", ""])])
    return os.fsencode(text.getvalue().removesuffix("\r\n")) + ending
